"""Make the prompts of one conversation, turn after turn, without rendering all of it again for each.

A template only takes whole conversations. So a long one is rendered through a window: its opening and its latest
turns. The text and the tokens of the turns that have left the window are kept, and are put back into each prompt:

    the window's text:  | head               | latest turns |
    the whole prompt:   | past               | latest turns |
                        | past_tokens  |
                                       ^ num_tokenized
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

# Once the window holds the larger number of answers, it slides on to hold the smaller.
MAX_WINDOW_ANSWERS = 8
MIN_WINDOW_ANSWERS = 3
# Up to this turn, every prompt from the window is compared with the whole rendering.
ALWAYS_COMPARED_TURNS = 16


class _Window(NamedTuple):
    start: int  # the index of the first message behind the opening, which is an answer
    head: str = ""  # how the window's text begins
    past: str = ""  # what the whole prompt has in the place of `head`
    num_tokenized: int = 0  # the characters of `past` that `past_tokens` stand for
    past_tokens: Tensor = torch.zeros(0, dtype=torch.int64)

    def whole_text(self, window_text: str) -> str:
        return self.past + window_text[len(self.head) :]


class Transcript:
    """One conversation, whose turns are asked for in order. Nothing beyond `max_length` tokens is tokenized.

    An `index` is an answer's position among the messages, and a `turn` its position among the answers.
    """

    def __init__(self, chat: Chat, conversation: Conversation, max_length: int) -> None:
        self._chat = chat
        self._tools = conversation.tools
        self._max_length = max_length
        self._template = chat.template_for(conversation.tools)
        self._messages = self._template.fit(conversation.messages)
        self._answer_indices = conversation.answer_indices
        self._full_window = _Window(start=self._answer_indices[0])  # leaves nothing out
        self._window = self._full_window
        self._window_before_calls = self._full_window
        self._may_slide = True

    def request(self, index: int, max_new_tokens: int) -> Request:
        """Return the request for the answer at `index`, with as many new tokens as there is room for."""
        prompt, _ = self._advance_to(index)
        room = min(max_new_tokens, self._max_length - len(prompt))
        return Request(prompt.tolist(), room, tuple(self._messages[:index]), self._tools)

    def tokenize_logged_turn(self, index: int) -> tuple[Tensor, list[int]]:
        """Return the tokens of the prompt and of the source's own answer at `index`.

        Of an answer that is too long, one token more than fits is returned.
        """
        prompt, window_text = self._advance_to(index)
        messages = self._window_messages(self._window.start, index + 1)
        text = self._template.render_answer(messages, self._tools, prompt=window_text)
        if not text:
            return prompt, []
        is_call = bool(self._messages[index].tool_calls) or has_result(self._messages, index)
        ending = self._chat.ending(self._template, is_call)
        max_tokens = self._max_length - len(prompt) + 1
        tokens = self._chat.encode_answer(text, prompt[-1:].tolist(), max_tokens + len(ending.surplus))
        return prompt, ending.close(tokens)[:max_tokens]

    def replace(self, index: int, answer: Message) -> None:
        """Put a written answer into the history of the later turns."""
        self._messages[index] = self._template.fit([answer])[0]

    def _advance_to(self, index: int) -> tuple[Tensor, str]:
        """Move the window on to the answer at `index`. Return the tokens of its prompt, and the window's text."""
        turn = bisect_left(self._answer_indices, index)
        follows_call = turn > 0 and bool(self._messages[self._answer_indices[turn - 1]].tool_calls)
        preceding_role = self._messages[index - 1].role

        # Templates drop the reasoning of a series of calls once it is over. What the window has left behind during
        # the series is then out of date, so it goes back to where it stood before.
        is_within_calls = follows_call and preceding_role == "tool"
        if not is_within_calls:
            self._window = self._window_before_calls

        window_text = self._render_checked(index, turn)
        prompt = self._tokenize(window_text)

        if self._may_slide and self._is_window_full(turn) and len(prompt) < self._max_length:
            window_text = self._slide(index, turn, window_text)
            if preceding_role == "user" and not follows_call:
                self._window_before_calls = self._window
        return prompt, window_text

    def _tokenize(self, window_text: str) -> Tensor:
        """Return the tokens of the whole prompt, up to `max_length`."""
        window = self._window
        room = self._max_length - len(window.past_tokens)
        text = window.whole_text(window_text)
        new_tokens = first_tokens(self._chat.encode_turns, text, room, start=window.num_tokenized)
        return torch.cat([window.past_tokens, torch.tensor(new_tokens, dtype=torch.int64)])

    def _is_window_full(self, turn: int) -> bool:
        first_turn = bisect_left(self._answer_indices, self._window.start)
        return turn - first_turn >= MAX_WINDOW_ANSWERS

    def _render_checked(self, index: int, turn: int) -> str:
        """Render the window. If the template turns out to look beyond it, all turns from now on are rendered whole."""
        if self._window is not self._full_window:
            with suppress(TemplateRefusal):
                window_text = self._render(self._window.start, index)
                if self._is_faithful(window_text, index, turn):
                    return window_text
            self._window = self._full_window
            self._window_before_calls = self._full_window
            self._may_slide = False
        return self._render(self._full_window.start, index)

    def _is_faithful(self, window_text: str, index: int, turn: int) -> bool:
        """Return whether the window gives the true prompt. Only some turns are compared, to keep the work linear."""
        if not window_text.startswith(self._window.head):
            return False
        is_power_of_two = turn.bit_count() == 1
        is_last = index == self._answer_indices[-1]
        if turn <= ALWAYS_COMPARED_TURNS or is_power_of_two or is_last:
            return self._window.whole_text(window_text) == self._render(self._full_window.start, index)
        return True

    def _slide(self, index: int, turn: int, window_text: str) -> str:
        """Leave out the window's early turns if that does not change the later ones. Return the window's text."""
        whole_text = self._window.whole_text(window_text)
        start = self._answer_indices[turn - MIN_WINDOW_ANSWERS]
        second_answer = self._answer_indices[turn - MIN_WINDOW_ANSWERS + 1]
        with suppress(TemplateRefusal):
            narrow_text = self._render(start, index)
            # The window's first turn now follows the opening, so it may look different. It joins the head.
            head = commonprefix([narrow_text, self._render(start, second_answer)])  # noqa: RUF071, as these are no paths
            past = whole_text.removesuffix(narrow_text[len(head) :])
            if len(self._window.past) <= len(past) < len(whole_text):
                self._window = self._window_with_past(start, head, past)
                return narrow_text
        self._may_slide = False
        return window_text

    def _window_with_past(self, start: int, head: str, past: str) -> _Window:
        """Return the next window, with as much of its past tokenized as no later text can change."""
        encode = self._chat.encode_turns
        num_tokenized = self._window.num_tokenized
        cut = last_cut(encode, past, num_tokenized, len(past) - CONTEXT) or num_tokenized
        new_tokens = torch.tensor(list(all_tokens(encode, past[:cut], start=num_tokenized)), dtype=torch.int64)
        past_tokens = torch.cat([self._window.past_tokens, new_tokens])
        return _Window(start, head=head, past=past, num_tokenized=cut, past_tokens=past_tokens)

    def _render(self, start: int, end: int) -> str:
        return self._template.render(self._window_messages(start, end), self._tools, as_prompt=True)

    def _window_messages(self, start: int, end: int) -> list[Message]:
        opening = self._messages[: self._full_window.start]
        return opening + self._messages[start:end]
