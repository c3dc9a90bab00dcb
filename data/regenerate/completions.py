"""What to send an OpenAI-compatible server, how to read its answer as token ids, and what a given one understands."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Message
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.local import Reply, Request
from drafthead.data.regenerate.openai_client import Endpoint, Failure
from drafthead.files import digest

COMPLETIONS, CHAT = "/completions", "/chat/completions"
NO_ROUTE = (404, 405, 501)
EMPTY = "its reply is empty"
PROBE = "Seven quick zebras jumped over 12 lazy foxes, and after that they"


class Choice(NamedTuple):
    text: str
    ids: list[int]  # empty if the server gives none
    stopped: bool
    stop: object  # the token or string that it stopped at, if the server says
    whole: bool  # the text is all that was written: no reasoning or tool call was parsed out of it

    @staticmethod
    def of(answer: Any) -> "Choice":
        choice = answer["choices"][0]
        reason, ids, message = choice["finish_reason"], choice.get("token_ids") or [], choice.get("message") or {}
        text = message.get("content") or "" if message else choice["text"]
        if reason in (None, "abort", "error") or type(text) is not str or any(type(token) is not int for token in ids):
            raise ValueError
        if reason == "content_filter":
            raise Failure("its content filter ended the reply", 400)
        stop = choice.get("stop_reason", choice.get("matched_stop"))  # vLLM's name, and SGLang's
        whole = not any(map(message.get, ("reasoning", "reasoning_content", "tool_calls")))
        return Choice(text, ids, reason in ("stop", "eos", "eos_token", "tool_calls"), stop, whole)


@dataclass(frozen=True)
class Dialect:
    chat: Chat
    generation: GenerationSettings
    seed: int
    model: str
    route: str = COMPLETIONS
    left_out: tuple[str, ...] = ()  # fields that the server refuses
    token_ids: bool = False  # it gives them

    @property
    def probe(self) -> Request:
        return Request(self.chat.tokenizer.encode(PROBE), 8, (Message("user", PROBE),))

    def body(self, request: Request) -> dict[str, Any]:
        """It spells out all that a server would otherwise take from its model's generation config."""
        body = {key: value for key, value in self._optional(request).items() if key not in self.left_out}
        body |= {"model": self.model, "max_tokens": request.max_new_tokens}
        body |= self.generation.model_dump(include={"temperature", "top_p"})
        body |= {"top_k": self.generation.top_k} if self.generation.top_k else {}
        if self.route == COMPLETIONS:
            return body | {"prompt": request.prompt}
        given = {"tools": request.tools and json.loads(request.tools), "chat_template_kwargs": self.chat.arguments}
        body["messages"] = [message.as_openai() for message in request.history]
        return body | {key: value for key, value in given.items() if value}

    def reply(self, request: Request, choice: Choice) -> Reply:
        stops = self.chat.stop_tokens
        if not (choice.ids or choice.whole):
            raise Failure("it parses reasoning or tool calls out of a reply, and gives no token ids", 400)
        tokens = choice.ids or self._encode(request.prompt[-4:], choice.text)
        if not self._known(tokens):
            raise Failure("it wrote an id outside the target's vocabulary", 400)
        if choice.stopped and choice.stop is None:  # then the token with which the template ends its turns
            ends = [token for token in (self.chat.end_of_turn, self.chat.tokenizer.eos_token_id) if token in stops]
            tokens = tokens + ends[:1]
        elif choice.stopped and isinstance(choice.stop, int) and choice.stop in stops:
            tokens = [*tokens, choice.stop]
        end = next((i + 1 for i, token in enumerate(tokens) if token in stops), len(tokens))
        tokens = tokens[: min(end, request.max_new_tokens)]
        if self.is_empty(tokens):
            raise Failure(EMPTY, 400)
        return Reply(tokens, finished=not stops.isdisjoint(tokens[-1:]), features=None)

    def is_empty(self, tokens: list[int]) -> bool:
        """Return whether a reply is missing. Only a base model may stop at once, as its text may be complete."""
        return not self.chat.is_base and self.chat.stop_tokens.issuperset(tokens)

    async def agreed_with(self, endpoint: Endpoint) -> "Dialect":
        """Offer less and less, until the server answers."""
        failures = []
        for route in (COMPLETIONS, CHAT):
            dialect, offered = replace(self, route=route), list(self._optional(self.probe))
            while True:
                try:
                    choice = await endpoint.call(route, dialect.body(self.probe) | {"temperature": 0}, Choice.of)
                except Failure as failure:
                    if failure.may_pass:
                        raise
                    failures.append(failure)
                    if re.search("out.of.vocab", str(failure)):
                        raise _other_tokenizer(endpoint, str(failure)) from None
                    if failure.status in NO_ROUTE or not offered:
                        break
                    named = [name for name in offered if name in str(failure)] or offered
                    dialect = replace(dialect, left_out=(*dialect.left_out, *named))
                    offered = [name for name in offered if name not in named]
                else:
                    await dialect._check_tokenizer(endpoint, choice)
                    return replace(dialect, token_ids=bool(choice.ids))
        raise max(reversed(failures), key=lambda failure: failure.status not in NO_ROUTE)

    async def _check_tokenizer(self, endpoint: Endpoint, choice: Choice) -> None:
        if not self._known(choice.ids):
            raise _other_tokenizer(endpoint, "it writes ids outside the vocabulary")
        ours = self._decode(choice.ids)
        if choice.ids and _letters(choice.text) not in _letters(ours):
            raise _other_tokenizer(endpoint, f"its ids for {choice.text!r} read as {ours!r}")
        if self.route == COMPLETIONS:
            with suppress(Failure):  # not every server can echo; vLLM does so only when it returns no ids
                body = replace(self, left_out=(*self.left_out, "return_token_ids")).body(self.probe)
                echo = (await endpoint.call(self.route, body | {"echo": True, "max_tokens": 1}, Choice.of)).text
                if len(echo) > len(PROBE) / 2 and _letters(PROBE) not in _letters(echo):
                    raise _other_tokenizer(endpoint, f"it reads the ids of {PROBE!r} as {echo!r}")

    def _optional(self, request: Request) -> dict[str, Any]:
        """Fields that a strict server may refuse, and without which a reply still follows the recipe."""
        neutral = {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        return (neutral if self.generation.top_k else neutral | {"top_k": -1}) | {
            "seed": int(digest([self.seed, request.prompt]), 16) % 2**31,
            "stop_token_ids": sorted(self.chat.stop_tokens),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "return_token_ids": True,
        }

    def _encode(self, before: list[int], text: str) -> list[int]:
        """SentencePiece puts a space before a text on its own; behind a line break it does not."""
        options = []
        for lead in ("", "\n"):
            head, whole = (self.chat.tokenizer.encode(part, add_special_tokens=False) for part in (lead, lead + text))
            options.append(list(whole[len(head) :]))
        return next((ids for ids in options if self._decode(before + ids) == self._decode(before) + text), options[0])

    def _decode(self, tokens: list[int]) -> str:
        return str(self.chat.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _known(self, tokens: list[int]) -> bool:
        return not tokens or 0 <= min(tokens) <= max(tokens) < len(self.chat.tokenizer)


def _letters(text: str) -> str:
    """Servers differ in spacing, and in how they show a character that is cut in two."""
    return re.sub("[^0-9A-Za-z]", "", text)


def _other_tokenizer(endpoint: Endpoint, evidence: str) -> Exception:
    cure = "Serve target.model there, or name the right one in data.server.model."
    return endpoint.error(f"has another tokenizer than the target: {evidence}", cure)
