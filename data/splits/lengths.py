"""Measure conversations in tokens, choose a sample length that holds them, and stop if too many would be lost."""

import json
import math
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from drafthead.configs.schema import Recipe
from drafthead.configs.sections.data import DataSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.chat.long_text import first_tokens
from drafthead.data.chat.template import CLOSE, OPEN
from drafthead.data.regenerate.turns import SHORTEST_REPLY, TOO_LONG
from drafthead.data.shards import Counts
from drafthead.data.splits.pool import CHARACTERS_PER_TOKEN, Indices, Pool
from drafthead.errors import InputError

SAMPLED = 1000  # conversations that stand for all
LONGEST = 20  # conversations that are measured beside those, as a sample would miss them
TOKENS_PER_MESSAGE = 8  # generous, for a target without a template
ROUNDING = 1024
# The longest hundredth raises the default only to so many times the usual length, since memory follows the longest.
OUTLIERS, MOST_FOR_OUTLIERS = 0.01, 4


def thinks(tokenizer: PreTrainedTokenizerBase | None, generation: GenerationSettings) -> bool:
    """Say whether replies begin with thinking: the template knows of it, and these settings do not turn it off."""
    if tokenizer is None or OPEN not in str(tokenizer.chat_template):
        return False
    prompt = _rendered(tokenizer, [Message("user", "Hello").as_openai()], "", generation)
    return prompt is not None and not prompt.rstrip().endswith(CLOSE)


def _rendered(
    tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]], tools: str, generation: GenerationSettings
) -> str | None:
    options: dict[str, Any] = generation.template_args | {"tokenize": False, "add_generation_prompt": True}
    options |= {"tools": json.loads(tools)} if tools else {}
    with suppress(Exception):  # it may have no template, and a template may raise anything
        return str(tokenizer.apply_chat_template(messages, **options))
    return None


class Length(NamedTuple):
    """The tokens of a conversation, each number counted no further than just past the target's limit."""

    prompts: int  # all but its answers
    answers: list[int]  # those that are given, with their stop token, and 0 for one that is to be written
    divisible: bool  # a plain text that is cut to fit, and so never lost

    @property
    def last_prompt(self) -> int:
        """Return the least that the target reads before the last answer."""
        return 0 if self.divisible else self.prompts + sum(self.answers[:-1])


@dataclass(frozen=True)
class Ruler:
    """It needs only a tokenizer, so that a plan can use it. Without one, it goes by characters."""

    recipe: Recipe
    tokenizer: PreTrainedTokenizerBase | None
    limit: int  # the target's positions

    def measure(self, conversation: Conversation) -> Length:
        if conversation.plain and not self.recipe.data.regenerate:  # all of it is learnt
            return Length(1, [self._count(conversation.messages[0].content) + 1], divisible=True)
        answers, messages = [], list(conversation.messages)
        room = self.limit
        for index in conversation.answer_indices:
            # The reasoning and the calls of an earlier answer count as prompt, if the template prints them.
            text = self._whole_text(messages[index]) if index == len(messages) - 1 else messages[index].content
            answers.append(self._count(text, room) + 1 if text else 0)
            messages[index], room = messages[index]._replace(content=""), max(room - answers[-1], 0)
        is_base = self.tokenizer is not None and not self.tokenizer.chat_template
        prompts = self._count_prompt([message.as_openai() for message in messages[:-1]], conversation.tools)
        return Length(prompts, answers, divisible=conversation.plain and is_base)

    def lost_share(self, conversation: Conversation, max_length: int) -> float:
        """Return the share of its turns whose prompt leaves no room for an answer."""

        def is_lost(answer: int) -> bool:
            beginning = replace(conversation, messages=conversation.messages[: answer + 1])
            return self.measure(beginning).last_prompt + SHORTEST_REPLY > max_length

        answers = conversation.answer_indices
        return 1 - bisect_left(answers, True, key=is_lost) / len(answers)

    def _whole_text(self, answer: Message) -> str:
        keeps_reasoning = self.tokenizer is None or "think" in str(self.tokenizer.chat_template)
        calls = "".join(call.name + call.arguments for call in answer.tool_calls)
        return answer.reasoning * keeps_reasoning + answer.content + calls

    def _count_prompt(self, messages: list[dict[str, Any]], tools: str) -> int:
        if self.tokenizer and (prompt := _rendered(self.tokenizer, messages, tools, self.recipe.generation)):
            return self._count(prompt)
        text = tools + "".join(message["content"] for message in messages)
        return self._count(text) + TOKENS_PER_MESSAGE * (len(messages) + 1)

    def _count(self, text: str, most: int | None = None) -> int:
        most = (self.limit if most is None else most) + 1
        if (tokenizer := self.tokenizer) is None:
            return min(len(text) // CHARACTERS_PER_TOKEN, most)
        return len(
            first_tokens(lambda part: tokenizer.encode(part, add_special_tokens=False, verbose=False), text, most)
        )


class Survey:
    """The lengths of a sample of the conversations to train on, which come in a random order."""

    def __init__(self, ruler: Ruler, pool: Pool, indices: Indices) -> None:
        self.ruler, self.pool, self.indices = ruler, pool, indices
        self.lengths = [ruler.measure(pool[index]) for index in indices[:SAMPLED]]

    def fitting_length(self, usual: int, max_new_tokens: int) -> int:
        """Return a sample length of at least `usual` that holds the conversations, within the target's limit."""
        others = self.indices[SAMPLED:]
        longest = others[np.argsort(-self.pool.rows["tokens"][others], kind="stable")[:LONGEST]]
        needs = sorted(self._need(length, max_new_tokens) for length in self.lengths) or [0]
        rare = (self._need(self.ruler.measure(self.pool[index]), max_new_tokens) for index in longest)
        outliers = [need for need in (*needs, *rare) if need <= MOST_FOR_OUTLIERS * usual]
        most_need = needs[-1 - int(OUTLIERS * (len(needs) - 1))]
        return min(math.ceil(max(usual, most_need, *outliers) / ROUNDING) * ROUNDING, self.ruler.limit)

    def losses(self, max_length: int) -> "Losses":
        shares, first = [], ""
        for index, length in zip(self.indices, self.lengths, strict=False):
            if length.last_prompt + SHORTEST_REPLY > max_length:
                shares.append(self.ruler.lost_share(self.pool[index], max_length))
                first = first or self.pool[index].origin
        scale = len(self.indices) / max(len(self.lengths), 1)
        return Losses(round(len(shares) * scale), sum(shares) * scale, len(self.indices), first)

    def crowded_out(self, max_length: int, reply: int) -> float:
        """Return the share of the data that is lost if every reply takes `reply` tokens."""
        lost = 0.0
        for length in self.lengths:
            if (room := max_length - length.last_prompt - SHORTEST_REPLY) >= 0:
                lost += max(length.answers.count(0) - 1 - room // reply, 0) / len(length.answers)
        return lost / max(len(self.lengths), 1)

    def _need(self, length: Length, max_new_tokens: int) -> int:
        """Return the sample length that a conversation asks for. One that no length can hold asks for none."""
        if length.divisible or length.last_prompt + SHORTEST_REPLY > self.ruler.limit:
            return 0
        if self.ruler.recipe.data.regenerate:
            return length.last_prompt + max_new_tokens * max(length.answers.count(0), 1)
        whole = length.prompts + sum(length.answers)
        return whole if whole <= self.ruler.limit else length.last_prompt + max_new_tokens


class Losses(NamedTuple):
    """What a sample length costs."""

    conversations: int  # that lose a turn, or all
    amount: float  # their sum, each counted by the share of its turns that it loses
    total: int
    first: str  # the file and line of one

    @staticmethod
    def counted(counts: Counts, total: int) -> "Losses":
        """Return the losses of prepared data. Only these tell which turns the target's own replies crowd out."""
        reasons = [reason for reason in counts.skipped if reason.endswith(TOO_LONG)]
        places = (place for reason in reasons for place in counts.skipped_at.get(reason, ()))
        return Losses(sum(counts.skipped[reason] for reason in reasons), counts.lost_to_length, total, next(places, ""))

    def refusal(self, settings: DataSettings, limit: int) -> InputError | None:
        """Say why the run must not go on, if it would lose more than `data.max_unusable`."""
        everything = 0 < self.total <= self.amount
        if self.amount <= settings.max_unusable * self.total and not everything:
            return None
        if settings.max_length < limit:
            cure = f"Raise data.max_length from {settings.max_length:,}, at most to the target's {limit:,} tokens"
        else:
            cure = f"The target reads at most {limit:,} tokens: shorten them"
        place = f" (one is at {self.first})" if self.first else ""
        if everything:
            return InputError(f"Nothing is left to train on: {self.total} {TOO_LONG}{place}", f"{cure}.")
        return InputError(
            f"{self.conversations:,} of {self.total:,} conversations are too long{place}. "
            f"That loses {self.amount / self.total:.0%} of the data, which is more than data.max_unusable",
            f"{cure}, or go on without them: data.max_unusable=1.",
        )
