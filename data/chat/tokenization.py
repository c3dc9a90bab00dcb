"""Turn messages into token ids, and back, with the tokenizer's own chat template."""

import re
import sys
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from itertools import chain

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Message
from drafthead.data.chat.long_text import first_tokens
from drafthead.data.chat.stop_tokens import Ending
from drafthead.data.chat.template import MARKER, TOOLS, Template, dated
from drafthead.data.regenerate.local import Request
from drafthead.errors import InputError
from drafthead.models.target.embed_head import TargetEmbedHead

# For a base model, which has no template and simply continues the text.
PLAIN_TEXT = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{% if add_generation_prompt or not loop.last %}{{ '\n\n' }}{% endif %}{% endfor %}"
)
SET_A_TEMPLATE = "Set target.chat_template to a Jinja file that writes each message's content."
PIECES_KEPT = 128


class Chat:
    """Nothing changes once it is made, so threads may share it."""

    def __init__(self, target: TargetEmbedHead, settings: GenerationSettings, today: datetime | None = None) -> None:
        self.tokenizer, self.stop_tokens = target.tokenizer, target.stop_tokens
        self.arguments, self.max_positions = settings.template_args, target.max_positions
        own = self.tokenizer.chat_template
        named = own if own and isinstance(own, dict) else {"default": own or PLAIN_TEXT}
        if "default" not in named:
            raise InputError(f"None of the target's chat templates ({', '.join(named)}) is the default", SET_A_TEMPLATE)
        self.is_base = not own
        self.template: str = named["default"]
        self.tool_template: str | None = named.get("tool_use")
        self._usual = self._for_tools = Template(self.tokenizer, dated(self.template, today), self.arguments)
        if self.tool_template:
            self._for_tools = Template(self.tokenizer, dated(self.tool_template, today), self.arguments, TOOLS)
        self.bos = [token for token in self.tokenizer.encode(MARKER)[:1] if token == self.tokenizer.bos_token_id]
        self.eos = [token for token in [self.tokenizer.eos_token_id] if token is not None]
        special = {i: token for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        self._special = {i: token.content for i, token in special.items()}
        self.endings = {
            (template, of_call): self._ending(template, of_call)
            for template in {self._usual, self._for_tools}
            for of_call in (False, True)
        }
        self.end_of_turn = self.endings[self._usual, False].token
        # No token spans a special one, so the turns between them are encoded once for all the prompts they are in.
        ends = [special[token] for token in {*self.stop_tokens, self.end_of_turn} if token in special]
        cuts = [re.escape(end.content) for end in ends if not (end.lstrip or end.normalized or end.single_word)]
        self._cut, self._piece = re.compile(f"(?={'|'.join(cuts) or '(?!)'})"), lru_cache(PIECES_KEPT)(self.encode)

    def check(self) -> None:
        """Fail once for a template that cannot work, and not for every prompt."""
        if MARKER not in self._usual.render([Message("user", MARKER)], prompt=True):
            raise InputError("The chat template leaves out the user's message", SET_A_TEMPLATE)

    def template_for(self, tools: str) -> Template:
        return self._for_tools if tools else self._usual

    def prompt(self, history: Sequence[Message], tools: str = "") -> list[int]:
        """What the target sees when it begins the next answer."""
        return self.request(history, tools, 0, sys.maxsize).prompt

    def request(self, history: Sequence[Message], tools: str, max_new_tokens: int, max_length: int) -> Request:
        """Ask for the next answer, with as many new tokens as there is room for.

        A prompt that leaves no room is cut at `max_length`.
        """
        template = self.template_for(tools)
        messages = template.fit(history)
        prompt = first_tokens(self.encode_turns, template.render(messages, tools, prompt=True), max_length)
        return Request(prompt, min(max_new_tokens, max_length - len(prompt)), tuple(messages), tools)

    def message(self, request: Request, reply: Sequence[int]) -> Message:
        """A written reply as a client would send it back: reasoning apart, and no special token."""
        template = self.template_for(request.tools)
        kept = [token for token in reply if token not in self.stop_tokens]
        reasoning, content = template.split(self._decode(kept), self._decode(request.prompt[-8:]))
        for mark in (self._special[token] for token in sorted(self._special.keys() & kept)):
            reasoning, content = reasoning.replace(mark, ""), content.replace(mark, "")
        return Message("assistant", content, reasoning)

    def user_opening(self, words: str) -> list[int]:
        """A user turn left open after these words, for the target to continue."""
        return self.encode(self._usual.render([Message("user", MARKER)]).rpartition(MARKER)[0] + words)

    def text(self, tokens: Sequence[int]) -> str:
        """A reply as it is shown."""
        kept = [token for token in tokens if token not in self.stop_tokens]
        return str(self.tokenizer.decode(kept, skip_special_tokens=True))

    def encode(self, text: str) -> list[int]:
        # The template has written the special tokens; adding them again would double the first.
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_turns(self, text: str) -> list[int]:
        """Return what `encode` does, and remember the tokens of the latest turns."""
        return list(chain.from_iterable(map(self._piece, self._cut.split(text))))

    def encode_behind(self, prompt_end: list[int], text: str, most: int) -> list[int]:
        """Return the `most` first tokens of an answer, given the last token of its prompt.

        Alone, the text may gain a leading space. Behind its prompt, it may merge with that token.
        """
        for anchor in filter(None, (self._decode(prompt_end), MARKER)):
            known = self._piece(anchor)
            tokens = first_tokens(self.encode, anchor + text, len(known) + most)
            if tokens[: len(known)] == known:
                return tokens[len(known) :]
        return first_tokens(self.encode, text, most)

    def _ending(self, template: Template, of_call: bool) -> Ending:
        last, earlier = map(self._encode_closing, template.closing())
        usual = Ending.of(last, earlier, self.stop_tokens, self._special)
        if not of_call:
            return usual
        last, earlier = map(self._encode_closing, template.closing(of_call=True))
        return usual.for_calls(last, earlier, self._special)

    def _encode_closing(self, text: str) -> list[int]:
        return self.encode(MARKER + text)[len(self.encode(MARKER)) :]

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
