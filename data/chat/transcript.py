"""The prompts of one conversation, turn after turn, without rendering all of it again for each.

A template only takes whole conversations. So a long one is rendered through a window: its opening and its latest
turns. The text and the tokens of the turns that have left the window are kept.
"""

from bisect import bisect_left
from contextlib import suppress
from os.path import commonprefix
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.chat.long_text import CONTEXT, all_tokens, first_tokens, last_cut
from drafthead.data.chat.template import TemplateRefusal
from drafthead.data.chat.tokenization import Chat
from drafthead.data.chat.tool_calls import has_result
from drafthead.data.regenerate.local import Request

FEWEST_SHOWN, MOST_SHOWN = 3, 8  # answers in the window
ALWAYS_COMPARED = 16  # turns


class _Window(NamedTuple):
    start: int  # the first message that is shown behind the opening, which is an answer
    head: str = ""  # how the window's text begins
    past: str = ""  # what the whole prompt has in the place of `head`
    cut: int = 0  # how much of `past` is tokenized
    tokens: Tensor = torch.zeros(0, dtype=torch.int64)

    def whole_text(self, shown: str) -> str:
        return self.past + shown[len(self.head) :]


class Transcript:
    """Ask it for the turns in order. Nothing beyond `max_length` tokens is tokenized."""

    def __init__(self, chat: Chat, conversation: Conversation, max_length: int) -> None:
        self._chat, self._tools, self._max_length = chat, conversation.tools, max_length
        self._template = chat.template_for(conversation.tools)
        self._messages = self._template.fit(conversation.messages)
        self._answers = conversation.answer_indices
        self._whole = _Window(self._answers[0])
        self._window = self._before_calls = self._whole
        self._may_slide = True

    def request(self, index: int, max_new_tokens: int) -> Request:
        """Return the request for the answer at `index`, with as many new tokens as there is room for."""
        prompt, _ = self._prompt(index)
        room = min(max_new_tokens, self._max_length - len(prompt))
        return Request(prompt.tolist(), room, tuple(self._messages[:index]), self._tools)

    def given(self, index: int) -> tuple[Tensor, list[int]]:
        """Return the prompt of the answer at `index`, and that answer. Of a long one, one token more than fits."""
        prompt, shown = self._prompt(index)
        text = self._template.answer(self._shown(self._window.start, index + 1), self._tools, shown)
        if not text:
            return prompt, []
        is_call = bool(self._messages[index].tool_calls) or has_result(self._messages, index)
        count = self._max_length - len(prompt) + 1
        ending = self._chat.endings[self._template, is_call]
        tokens = self._chat.encode_behind(prompt[-1:].tolist(), text, count + len(ending.surplus))
        return prompt, ending.close(tokens)[:count]

    def replace(self, index: int, answer: Message) -> None:
        """Put a written answer into the history of the later turns."""
        (self._messages[index],) = self._template.fit([answer])

    def _prompt(self, index: int) -> tuple[Tensor, str]:
        """Return the prompt's tokens, and the text of the window as it then stands."""
        number = bisect_left(self._answers, index)
        # Templates drop the reasoning of a series of calls once it is over, so it is rendered again then.
        previous = self._messages[self._answers[number - 1]]
        calls_are_over = self._messages[index - 1].role != "tool" or not previous.tool_calls
        if calls_are_over:
            self._window = self._before_calls
        shown = self._checked_text(index, number)
        window = self._window
        room = self._max_length - len(window.tokens)
        latest = first_tokens(self._chat.encode_turns, window.whole_text(shown), room, window.cut)
        prompt = torch.cat([window.tokens, torch.tensor(latest, dtype=torch.int64)])
        is_full = number - bisect_left(self._answers, window.start) >= MOST_SHOWN
        if self._may_slide and is_full and len(latest) < room:
            shown = self._slide(index, number, shown)
            if self._messages[index - 1].role == "user" and not previous.tool_calls:
                self._before_calls = self._window
        return prompt, shown

    def _checked_text(self, index: int, number: int) -> str:
        """Render the window. If the template turns out to look beyond it, all turns from now on are rendered whole."""
        window = self._window
        if window is self._whole:
            return self._render(window.start, index)
        is_compared = number <= ALWAYS_COMPARED or number.bit_count() == 1 or index == self._answers[-1]
        with suppress(TemplateRefusal):
            shown = self._render(window.start, index)
            agrees = not is_compared or window.whole_text(shown) == self._render(self._whole.start, index)
            if agrees and shown.startswith(window.head):
                return shown
        self._window = self._before_calls = self._whole
        self._may_slide = False
        return self._render(self._whole.start, index)

    def _slide(self, index: int, number: int, shown: str) -> str:
        """Leave out the window's early turns if that does not change the later ones. Return the window's text."""
        window, encode = self._window, self._chat.encode_turns
        text = window.whole_text(shown)
        start, second = self._answers[number - FEWEST_SHOWN : number - FEWEST_SHOWN + 2]
        with suppress(TemplateRefusal):
            narrow = self._render(start, index)
            # The first turn that is shown now follows the opening, so it may look different. It joins the head.
            head = commonprefix([narrow, self._render(start, second)])  # noqa: RUF071, as these are no paths
            past = text.removesuffix(narrow[len(head) :])
            if len(window.past) <= len(past) < len(text):
                cut = last_cut(encode, past, window.cut, len(past) - CONTEXT) or window.cut
                more = torch.tensor(list(all_tokens(encode, past[:cut], window.cut)), dtype=torch.int64)
                self._window = _Window(start, head, past, cut, torch.cat([window.tokens, more]))
                return narrow
        self._may_slide = False
        return shown

    def _render(self, start: int, end: int) -> str:
        return self._template.render(self._shown(start, end), self._tools, prompt=True)

    def _shown(self, start: int, end: int) -> list[Message]:
        return self._messages[: self._whole.start] + self._messages[start:end]
