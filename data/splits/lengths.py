"""Measure conversations in tokens, choose a sample length that holds them, and stop if too many would be lost."""

import math
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from drafthead.configs.schema import Recipe
from drafthead.configs.sections.data import DataSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.chat.long_text import first_tokens
from drafthead.data.chat.template import THINK_CLOSE, THINK_OPEN, TemplateRefusal, apply_template
from drafthead.data.regenerate.turns import SHORTEST_REPLY, TOO_LONG
from drafthead.data.shards import Counts
from drafthead.data.splits.pool import CHARACTERS_PER_TOKEN, Indices, Pool
from drafthead.errors import InputError

SAMPLED = 1000  # conversations that stand for all
LONGEST = 20  # conversations that are measured beside those, as a sample would miss them
TOKENS_PER_MESSAGE = 8  # generous, for a target without a template
ROUNDING = 1024
# Memory follows the longest sample. So this share of the longest conversations raises the default length only to
# MOST_FOR_OUTLIERS times the usual one.
OUTLIER_SHARE = 0.01
MOST_FOR_OUTLIERS = 4


def begins_with_thinking(tokenizer: PreTrainedTokenizerBase | None, generation: GenerationSettings) -> bool:
    """Return whether replies begin with thinking: the template knows of it, and these settings do not turn it off."""
    if tokenizer is None or THINK_OPEN not in str(tokenizer.chat_template):
        return False
    prompt = _render_prompt(tokenizer, generation, [Message("user", "Hello")])
    return prompt is not None and not prompt.rstrip().endswith(THINK_CLOSE)


def _render_prompt(
    tokenizer: PreTrainedTokenizerBase, generation: GenerationSettings, messages: list[Message], tools: str = ""
) -> str | None:
    """Return the prompt under the tokenizer's own template, or None if it has none or that refuses the messages."""
    records = [message.as_openai() for message in messages]
    with suppress(TemplateRefusal):
        return apply_template(tokenizer, records, tools=tools, arguments=generation.template_args, as_prompt=True)
    return None


class Length(NamedTuple):
    """The tokens of a conversation, each number counted no further than just past the target's limit."""

    prompts: int  # all but its answers
    answers: list[int]  # those that are given, with their stop token, and 0 for one that is to be written
    divisible: bool  # a plain text that is cut to fit, and so never lost

    @property
    def last_prompt(self) -> int:
        """The fewest tokens that the target reads before the last answer."""
        return 0 if self.divisible else self.prompts + sum(self.answers[:-1])

    @property
    def num_unwritten(self) -> int:
        """The number of answers that the target is yet to write."""
        return self.answers.count(0)

    def fits(self, max_length: int) -> bool:
        """Return whether a sample of this length has room for the shortest last answer."""
        return self.last_prompt + SHORTEST_REPLY <= max_length


@dataclass(frozen=True)
class TokenCounter:
    """Counts the tokens of conversations.

    It needs no more of the target than a tokenizer, so that `plan` can use it. Without one, it goes by characters.
    """

    recipe: Recipe
    tokenizer: PreTrainedTokenizerBase | None
    max_positions: int  # of the target

    def measure(self, conversation: Conversation) -> Length:
        """Return the tokens of a conversation's prompts and of each of its answers."""
        if conversation.plain and not self.recipe.data.regenerate:  # all of it is learnt
            num_tokens = self._count(conversation.messages[0].content, self.max_positions)
            return Length(prompts=1, answers=[num_tokens + 1], divisible=True)
        messages = list(conversation.messages)
        answers = []
        room = self.max_positions
        for index in conversation.answer_indices:
            answer = messages[index]
            # The reasoning and the calls of an earlier answer count as prompt, if the template prints them.
            text = self._full_text(answer) if index == len(messages) - 1 else answer.content
            num_tokens = self._count(text, room) + 1 if text else 0
            answers.append(num_tokens)
            room = max(room - num_tokens, 0)
            messages[index] = answer._replace(content="")
        is_base_model = self.tokenizer is not None and not self.tokenizer.chat_template
        prompts = self._count_prompt(messages[:-1], conversation.tools)
        return Length(prompts, answers, divisible=conversation.plain and is_base_model)

    def lost_share(self, conversation: Conversation, max_length: int) -> float:
        """Return the share of a conversation's turns whose prompt leaves no room for an answer."""

        def is_lost(answer_index: int) -> bool:
            beginning = replace(conversation, messages=conversation.messages[: answer_index + 1])
            return not self.measure(beginning).fits(max_length)

        answer_indices = conversation.answer_indices
        num_kept = bisect_left(answer_indices, True, key=is_lost)
        return 1 - num_kept / len(answer_indices)

    def _full_text(self, answer: Message) -> str:
        keeps_reasoning = self.tokenizer is None or "think" in str(self.tokenizer.chat_template)
        reasoning = answer.reasoning if keeps_reasoning else ""
        calls = "".join(call.name + call.arguments for call in answer.tool_calls)
        return reasoning + answer.content + calls

    def _count_prompt(self, messages: list[Message], tools: str) -> int:
        if self.tokenizer is not None:
            prompt = _render_prompt(self.tokenizer, self.recipe.generation, messages, tools)
            if prompt:
                return self._count(prompt, self.max_positions)
        text = tools + "".join(message.content for message in messages)
        return self._count(text, self.max_positions) + TOKENS_PER_MESSAGE * (len(messages) + 1)

    def _count(self, text: str, limit: int) -> int:
        """Return the number of tokens in a text, but no more than `limit + 1`."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            return min(len(text) // CHARACTERS_PER_TOKEN, limit + 1)

        def encode(part: str) -> list[int]:
            return list(tokenizer.encode(part, add_special_tokens=False, verbose=False))

        return len(first_tokens(encode, text, limit + 1))


class LengthSurvey:
    """The lengths of a sample of the conversations to train on, whose `indices` come in a random order."""

    def __init__(self, token_counter: TokenCounter, pool: Pool, indices: Indices) -> None:
        self.token_counter = token_counter
        self.pool = pool
        self.indices = indices
        self.lengths = [token_counter.measure(pool[index]) for index in indices[:SAMPLED]]

    def fitting_length(self, usual_length: int, max_new_tokens: int) -> int:
        """Return a sample length of at least `usual_length` that holds the conversations, within the target's limit."""
        sampled = sorted(self._needed_length(length, max_new_tokens) for length in self.lengths) or [0]
        num_outliers = int(OUTLIER_SHARE * (len(sampled) - 1))
        for_all_but_outliers = sampled[-1 - num_outliers]
        longest = [self._needed_length(length, max_new_tokens) for length in self._longest_unsampled()]
        affordable = [needed for needed in sampled + longest if needed <= MOST_FOR_OUTLIERS * usual_length]
        length = max(usual_length, for_all_but_outliers, *affordable)
        return min(math.ceil(length / ROUNDING) * ROUNDING, self.token_counter.max_positions)

    def losses(self, max_length: int) -> "LengthLosses":
        """Return an estimate of what this sample length loses of all the conversations."""
        lost_shares = []
        first_place = ""
        for index, length in zip(self.indices, self.lengths, strict=False):
            if not length.fits(max_length):
                conversation = self.pool[index]
                lost_shares.append(self.token_counter.lost_share(conversation, max_length))
                first_place = first_place or conversation.origin
        scale = len(self.indices) / max(len(self.lengths), 1)
        return LengthLosses(
            conversations=round(len(lost_shares) * scale),
            amount=sum(lost_shares) * scale,
            total=len(self.indices),
            first_place=first_place,
        )

    def crowded_out(self, max_length: int, reply_tokens: int) -> float:
        """Return the share of the data that earlier replies leave no room for, if each takes `reply_tokens`."""
        lost = 0.0
        for length in self.lengths:
            if length.fits(max_length):
                room = max_length - length.last_prompt - SHORTEST_REPLY
                num_earlier_replies = length.num_unwritten - 1
                lost += max(num_earlier_replies - room // reply_tokens, 0) / len(length.answers)
        return lost / max(len(self.lengths), 1)

    def _longest_unsampled(self) -> list[Length]:
        unsampled = self.indices[SAMPLED:]
        longest_first = np.argsort(-self.pool.rows["tokens"][unsampled], kind="stable")
        return [self.token_counter.measure(self.pool[index]) for index in unsampled[longest_first[:LONGEST]]]

    def _needed_length(self, length: Length, max_new_tokens: int) -> int:
        """Return the sample length that a conversation asks for. One that no length can hold asks for none."""
        if length.divisible or not length.fits(self.token_counter.max_positions):
            return 0
        if self.token_counter.recipe.data.regenerate:
            return length.last_prompt + max_new_tokens * max(length.num_unwritten, 1)
        whole = length.prompts + sum(length.answers)
        return whole if whole <= self.token_counter.max_positions else length.last_prompt + max_new_tokens


class LengthLosses(NamedTuple):
    """How much of the data does not fit a sample length."""

    conversations: int  # that lose a turn, or all
    amount: float  # their sum, each counted by the share of its turns that it loses
    total: int  # all conversations
    first_place: str  # the file and line of one that loses a turn

    @staticmethod
    def counted(counts: Counts, total: int) -> "LengthLosses":
        """Return the losses of prepared data. Only these tell which turns the target's own replies crowd out."""
        num_conversations = 0
        places = []
        for reason, count in counts.skipped.items():
            if reason.endswith(TOO_LONG):
                num_conversations += count
                places += counts.skipped_at.get(reason, [])
        return LengthLosses(num_conversations, counts.lost_to_length, total, first_place=places[0] if places else "")

    def refusal(self, settings: DataSettings, max_positions: int) -> InputError | None:
        """Return the error that stops the run, if it would lose everything or more than `data.max_unusable`."""
        loses_everything = 0 < self.total <= self.amount
        if self.amount <= settings.max_unusable * self.total and not loses_everything:
            return None
        if settings.max_length < max_positions:
            cure = (
                f"Raise data.max_length from {settings.max_length:,}, at most to the target's {max_positions:,} tokens"
            )
        else:
            cure = f"The target reads at most {max_positions:,} tokens: shorten them"
        place = f" (one is at {self.first_place})" if self.first_place else ""
        if loses_everything:
            cause = f"Nothing is left to train on: in all {self.total:,} conversations, the {TOO_LONG}{place}"
            return InputError(cause, f"{cure}.")
        return InputError(
            f"{self.conversations:,} of {self.total:,} conversations are too long{place}. "
            f"That loses {self.amount / self.total:.0%} of the data, which is more than data.max_unusable",
            f"{cure}, or go on without them: data.max_unusable=1.",
        )
