"""Turn messages into token ids, and back, with the tokenizer's own chat template."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from itertools import chain

from transformers import PreTrainedTokenizerBase

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Message
from drafthead.data.chat.long_text import first_tokens
from drafthead.data.chat.stop_tokens import ClosingTokens, Ending
from drafthead.data.chat.template import MARKER, PROBE_TOOLS, Closing, Template, with_fixed_date
from drafthead.data.regenerate.local import Request
from drafthead.errors import InputError
from drafthead.models.target.embed_head import TargetEmbedHead

# The template of a base model, which has none of its own and simply continues the text.
PLAIN_TEXT = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{% if add_generation_prompt or not loop.last %}{{ '\n\n' }}{% endif %}{% endfor %}"
)
SET_A_TEMPLATE = "Set target.chat_template to a Jinja file that writes each message's content."
CACHED_TURNS = 128
PROMPT_END_TOKENS = 8  # enough to show whether a prompt ends in <think>
_MATCHES_NOWHERE = "(?!)"


class Chat:
    """A target's tokenizer together with its chat templates. Threads may share it, as nothing in it changes.

    A template that prints the date is given `today`, if that is set.
    """

    def __init__(self, target: TargetEmbedHead, settings: GenerationSettings, today: datetime | None = None) -> None:
        tokenizer = target.tokenizer
        self.tokenizer = tokenizer
        self.stop_tokens = target.stop_tokens
        self.max_positions = target.max_positions
        self.template_args = settings.template_args
        self.is_base = not tokenizer.chat_template

        sources = _template_sources(tokenizer)
        self.template = sources["default"]
        self.tool_template = sources.get("tool_use")
        self._default = Template(tokenizer, with_fixed_date(self.template, today), self.template_args)
        self._for_tools = self._default
        if self.tool_template:
            source = with_fixed_date(self.tool_template, today)
            self._for_tools = Template(tokenizer, source, self.template_args, probe_tools=PROBE_TOOLS)

        # The tokens around a plain text: one each, or none.
        adds_bos = tokenizer.encode(MARKER)[:1] == [tokenizer.bos_token_id]
        self.bos: list[int] = [tokenizer.bos_token_id] if adds_bos else []
        self.eos: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

        added_tokens = tokenizer.added_tokens_decoder
        self._special_tokens = {token_id: token for token_id, token in added_tokens.items() if token.special}
        self._answer_endings: dict[Template, Ending] = {}
        self._call_endings: dict[Template, Ending] = {}
        for template in {self._default, self._for_tools}:
            ending = Ending.of(self._encode_closing(template.answer_closing()), self.stop_tokens, self._special_tokens)
            call_closing = self._encode_closing(template.call_closing())
            self._answer_endings[template] = ending
            self._call_endings[template] = ending.for_calls(call_closing, self._special_tokens)
        self.end_of_turn = self._answer_endings[self._default].end_token

        self._turn_boundary = self._find_turn_boundary()
        self._encode_cached = lru_cache(CACHED_TURNS)(self.encode)

    def check(self) -> None:
        """Raise InputError for a template that cannot work, so that it fails once and not for every prompt."""
        if MARKER not in self._default.render([Message("user", MARKER)], as_prompt=True):
            raise InputError("The chat template leaves out the user's message", SET_A_TEMPLATE)

    def template_for(self, tools: str) -> Template:
        """Return the template that renders a conversation with these tool definitions, or with none."""
        return self._for_tools if tools else self._default

    def ending(self, template: Template, is_call: bool) -> Ending:
        """Return how an ordinary answer, or a tool call, ends under one of this chat's templates."""
        return self._call_endings[template] if is_call else self._answer_endings[template]

    def request(self, history: Sequence[Message], tools: str, max_new_tokens: int, max_length: int) -> Request:
        """Return the request for the next answer, with as many new tokens as there is room for.

        A prompt that leaves no room is cut at `max_length`.
        """
        template = self.template_for(tools)
        messages = template.fit(history)
        prompt = first_tokens(self.encode_turns, template.render(messages, tools, as_prompt=True), max_length)
        return Request(prompt, min(max_new_tokens, max_length - len(prompt)), tuple(messages), tools)

    def reply_as_message(self, request: Request, reply: Sequence[int]) -> Message:
        """Return a written reply as a client would send it back: its reasoning apart, and with no special token."""
        tokens = self._without_stop_tokens(reply)
        prompt_end = self._decode(request.prompt[-PROMPT_END_TOKENS:])
        reasoning, content = self.template_for(request.tools).split_reply(self._decode(tokens), prompt_end)
        for token_id in sorted(self._special_tokens.keys() & tokens):
            special_text = self._special_tokens[token_id].content
            reasoning = reasoning.replace(special_text, "")
            content = content.replace(special_text, "")
        return Message("assistant", content, reasoning)

    def user_opening(self, words: str) -> list[int]:
        """Return the tokens of a user turn that is left open after these words, for the target to continue."""
        before_content = self._default.render([Message("user", MARKER)]).rpartition(MARKER)[0]
        return self.encode(before_content + words)

    def display_text(self, tokens: Sequence[int]) -> str:
        """Return the text of a reply as it is shown to a person."""
        return str(self.tokenizer.decode(self._without_stop_tokens(tokens), skip_special_tokens=True))

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a rendered text. No special token is added, as the template has written them."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_turns(self, text: str) -> list[int]:
        """Return the same tokens as `encode`, but encode each turn only once for all the prompts that it is in."""
        turns = self._turn_boundary.split(text)
        return list(chain.from_iterable(map(self._encode_cached, turns)))

    def encode_answer(self, text: str, prompt_end: list[int], max_tokens: int) -> list[int]:
        """Return the first `max_tokens` tokens of an answer, given the last token of its prompt.

        Encoded alone, the text may gain a leading space. So it is encoded behind that token, or behind a marker if
        it would merge with that token.
        """
        for prefix in (self._decode(prompt_end), MARKER):
            if not prefix:
                continue
            prefix_tokens = self._encode_cached(prefix)
            tokens = first_tokens(self.encode, prefix + text, len(prefix_tokens) + max_tokens)
            if tokens[: len(prefix_tokens)] == prefix_tokens:
                return tokens[len(prefix_tokens) :]
        return first_tokens(self.encode, text, max_tokens)

    def _find_turn_boundary(self) -> re.Pattern[str]:
        """Return a pattern that matches before each special token that ends a turn. No token spans such a place."""
        patterns = []
        for token_id, token in self._special_tokens.items():
            ends_turn = token_id in self.stop_tokens or token_id == self.end_of_turn
            depends_on_context = token.lstrip or token.normalized or token.single_word
            if ends_turn and not depends_on_context:
                patterns.append(re.escape(token.content))
        return re.compile(f"(?={'|'.join(patterns) or _MATCHES_NOWHERE})")

    def _encode_closing(self, closing: Closing) -> ClosingTokens:
        """Encode both texts behind a marker, where they gain no leading space."""
        num_marker_tokens = len(self.encode(MARKER))
        return ClosingTokens(
            as_last=self.encode(MARKER + closing.as_last)[num_marker_tokens:],
            before_next=self.encode(MARKER + closing.before_next)[num_marker_tokens:],
        )

    def _without_stop_tokens(self, tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if token not in self.stop_tokens]

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def _template_sources(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    """Return the Jinja text of the tokenizer's chat templates by name. One of them is named "default"."""
    templates = tokenizer.chat_template or PLAIN_TEXT
    if not isinstance(templates, dict):
        return {"default": templates}
    if "default" not in templates:
        raise InputError(f"None of the target's chat templates ({', '.join(templates)}) is the default", SET_A_TEMPLATE)
    return templates
