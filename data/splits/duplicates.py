"""Tell which conversations repeat a prompt. A prompt is what differs between conversations.

A text that many conversations share, such as a few-shot example or a fixed instruction, is therefore no prompt. Of
the texts that remain, the user's messages are the prompt. If none of those remains, it is the context: a document in
the system message, or a tool's result.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from drafthead.data.chat.conversation import Conversation

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
# A shorter text, such as "Go on", is a prompt only if its conversation has no longer one.
PROMPT_CHARACTERS = 24


def no_integers() -> Integers:
    """Return an empty array of integers."""
    return np.zeros(0, np.int64)


def max_sharers(num_conversations: int) -> int:
    """Return how many of so many conversations may share a text that is still their prompt."""
    return min(max(num_conversations // 200, 3), 20)


def is_first_occurrence(values: NDArray[np.integer]) -> Mask:
    """Return a mask of the first occurrence of each value."""
    _, first_indices = np.unique(values, return_index=True)
    mask = np.zeros(len(values), bool)
    mask[first_indices] = True
    return mask


@dataclass(frozen=True)
class CommonTexts:
    """The texts that many conversations share, by ascending key, and how many share each."""

    keys: Integers = field(default_factory=no_integers)
    counts: Integers = field(default_factory=no_integers)

    @staticmethod
    def among(keys: Integers, num_conversations: int) -> "CommonTexts":
        """Return the common ones among these keys, which hold a text once for each conversation that has it."""
        distinct_keys, counts = np.unique(keys, return_counts=True)
        is_common = counts > max_sharers(num_conversations)
        return CommonTexts(distinct_keys[is_common], counts[is_common])

    def __or__(self, other: "CommonTexts") -> "CommonTexts":
        keys = np.union1d(self.keys, other.keys)
        return CommonTexts(keys, np.maximum(self.num_sharers(keys), other.num_sharers(keys)))

    def num_sharers(self, keys: Integers) -> Integers:
        """Return how many conversations share each of these texts, and 0 for a text that is not common."""
        counts = np.zeros(len(keys), np.int64)
        is_common = np.isin(keys, self.keys)
        counts[is_common] = self.counts[self.keys.searchsorted(keys[is_common])]
        return counts


@dataclass(frozen=True)
class TextTable:
    """A table of the texts that many conversations give the target, with one row a text.

    Each conversation has at least one text. Methods return an array by text or by conversation, and say which.
    """

    owners: Integers  # the index of each text's conversation, ascending
    keys: Integers
    characters: Integers
    from_user: Mask

    @staticmethod
    def of(conversations: Iterable[Conversation]) -> "TextTable":
        """Return the table of these conversations."""
        numbers = array("q")
        for owner, conversation in enumerate(conversations):
            for text in conversation.given_texts:
                numbers.extend((owner, text.key, text.characters, text.from_user))
        owners, keys, characters, from_user = np.frombuffer(numbers, np.int64).reshape(-1, 4).T
        return TextTable(owners, keys, characters, from_user.astype(bool))

    @staticmethod
    def concatenate(tables: Sequence["TextTable"]) -> "TextTable":
        """Return one table, in which the conversations of these tables follow each other."""
        if not tables:
            return TextTable.of([])
        owners = []
        offset = 0
        for table in tables:
            owners.append(table.owners + offset)
            offset += table.num_conversations
        return TextTable(
            owners=np.concatenate(owners),
            keys=np.concatenate([table.keys for table in tables]),
            characters=np.concatenate([table.characters for table in tables]),
            from_user=np.concatenate([table.from_user for table in tables]),
        )

    @property
    def num_conversations(self) -> int:
        """The number of conversations whose texts the table holds."""
        return int(self.owners[-1]) + 1 if len(self.owners) else 0

    def is_owned_by(self, indices: Integers) -> Mask:
        """Return for each text whether it belongs to one of the conversations at these indices."""
        return np.isin(self.owners, indices)

    def any_by_conversation(self, text_mask: Mask) -> Mask:
        """Return for each conversation whether the mask marks one of its texts."""
        return np.bincount(self.owners[text_mask], minlength=self.num_conversations) > 0

    def max_by_conversation(self, text_values: Integers) -> Integers:
        """Return for each conversation the largest value among its texts."""
        if not self.num_conversations:
            return text_values
        return np.maximum.reduceat(text_values, self._first_rows())

    def holds_any(self, keys: Integers) -> Mask:
        """Return for each conversation whether it holds one of these texts, in any turn."""
        return self.any_by_conversation(np.isin(self.keys, keys))

    def is_prompt(self, num_sharers: Integers) -> Mask:
        """Return for each text whether it is a prompt. `num_sharers` is by text, and 0 for one that is not common."""
        fewest_sharers = -self.max_by_conversation(-num_sharers)
        is_rarest = num_sharers == fewest_sharers[self.owners]
        has_rare_user_text = self.any_by_conversation(is_rarest & self.from_user)
        is_eligible = is_rarest & (self.from_user | ~has_rare_user_text[self.owners])
        longest = self.max_by_conversation(np.where(is_eligible, self.characters, 0))
        is_long_enough = self.characters >= np.minimum(longest[self.owners], PROMPT_CHARACTERS)
        is_prompt: Mask = is_eligible & is_long_enough
        return is_prompt

    def prompt_keys(self, common: CommonTexts) -> Integers:
        """Return the keys of all texts that are prompts, given the texts that are common."""
        return self.keys[self.is_prompt(common.num_sharers(self.keys))]

    def common(self, indices: Integers | None = None) -> CommonTexts:
        """Return the texts that are common among the conversations at these indices, or among all."""
        if indices is None:
            indices = np.arange(self.num_conversations)
        is_counted = self.is_owned_by(self._longest_versions(indices))
        owner_key_pairs = np.stack([self.owners[is_counted], self.keys[is_counted]], axis=1)
        distinct_pairs = np.unique(owner_key_pairs, axis=0)
        return CommonTexts.among(distinct_pairs[:, 1], len(indices))

    def _longest_versions(self, indices: Integers) -> Integers:
        """Leave out each conversation that another one repeats or continues, as logs hold a chat once for each turn."""
        first_rows = self._first_rows()
        positions = np.arange(len(self.keys)) - first_rows[self.owners]
        # Hash each text together with all that precede it in its conversation. The sums may overflow.
        terms = self.keys * (2 * positions + 1)
        running_sums = terms.cumsum()
        sums_before_conversation = (running_sums - terms)[first_rows]
        prefix_hashes = running_sums - sums_before_conversation[self.owners]
        is_last = np.diff(self.owners, append=self.num_conversations) > 0
        whole_hashes = prefix_hashes[is_last][indices]
        is_continued = np.isin(whole_hashes, prefix_hashes[self.is_owned_by(indices) & ~is_last])
        return indices[is_first_occurrence(whole_hashes) & ~is_continued]

    def _first_rows(self) -> Integers:
        """Return for each conversation the row of its first text."""
        return self.owners.searchsorted(np.arange(self.num_conversations))


def asks_prompt_of(texts: TextTable, others: TextTable) -> Mask:
    """Return for each conversation of `texts` whether it holds a prompt of the others."""
    return texts.holds_any(others.prompt_keys(texts.common() | others.common()))


def find_repeats(conversations: Sequence[Conversation], others: Sequence[Conversation]) -> list[bool]:
    """Return for each conversation whether it holds a prompt of the others."""
    return list(map(bool, asks_prompt_of(TextTable.of(conversations), TextTable.of(others))))
