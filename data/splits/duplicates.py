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
    return np.zeros(0, np.int64)


def most_sharers(conversations: int) -> int:
    """Return how many of so many conversations may share a text that is still their prompt."""
    return min(max(conversations // 200, 3), 20)


def firsts(values: NDArray[np.integer]) -> Mask:
    """Mark the first occurrence of each value."""
    marked = np.zeros(len(values), bool)
    marked[np.unique(values, return_index=True)[1]] = True
    return marked


@dataclass(frozen=True)
class CommonTexts:
    """The texts that many conversations share, by ascending key, and how many share each."""

    keys: Integers = field(default_factory=no_integers)
    counts: Integers = field(default_factory=no_integers)

    @staticmethod
    def among(keys: Integers, conversations: int) -> "CommonTexts":
        distinct, counts = np.unique(keys, return_counts=True)
        common = counts > most_sharers(conversations)
        return CommonTexts(distinct[common], counts[common])

    def __or__(self, other: "CommonTexts") -> "CommonTexts":
        keys = np.union1d(self.keys, other.keys)
        return CommonTexts(keys, np.maximum(self.count(keys), other.count(keys)))

    def count(self, keys: Integers) -> Integers:
        """Return how many share each of these texts, and 0 for one that is not common."""
        counts, known = np.zeros(len(keys), np.int64), np.isin(keys, self.keys)
        counts[known] = self.counts[self.keys.searchsorted(keys[known])]
        return counts


@dataclass(frozen=True)
class Texts:
    """The given texts of many conversations in one table. Each conversation has at least one."""

    owners: Integers  # the index of each text's conversation, ascending
    keys: Integers
    characters: Integers
    from_user: Mask

    @staticmethod
    def of(conversations: Iterable[Conversation]) -> "Texts":
        numbers = array("q")
        for owner, conversation in enumerate(conversations):
            for text in conversation.given_texts:
                numbers.extend((owner, *text))
        owners, keys, characters, from_user = np.frombuffer(numbers, np.int64).reshape(-1, 4).T
        return Texts(owners, keys, characters, from_user.astype(bool))

    def __len__(self) -> int:
        """Return the number of conversations."""
        return int(self.owners[-1]) + 1 if len(self.owners) else 0

    def owned_by(self, indices: Integers) -> Mask:
        return np.isin(self.owners, indices)

    def any(self, marked: Mask) -> Mask:
        """Say of each conversation whether one of its texts is marked."""
        return np.bincount(self.owners[marked], minlength=len(self)) > 0

    def most(self, values: Integers) -> Integers:
        """Return the largest of each conversation's values."""
        return np.maximum.reduceat(values, self._starts()) if len(self) else values

    def hold(self, keys: Integers) -> Mask:
        """Say of each conversation whether it holds one of these texts, in any turn."""
        return self.any(np.isin(self.keys, keys))

    def prompts(self, sharers: Integers) -> Mask:
        """Mark the texts that are prompts, given how many share each text that is common."""
        rarest = sharers == -self.most(-sharers)[self.owners]
        eligible = rarest & (self.from_user | ~self.any(rarest & self.from_user)[self.owners])
        longest = self.most(self.characters * eligible)[self.owners]
        is_prompt: Mask = eligible & (self.characters >= np.minimum(longest, PROMPT_CHARACTERS))
        return is_prompt

    def prompt_keys(self, common: CommonTexts) -> Integers:
        return self.keys[self.prompts(common.count(self.keys))]

    def common(self, indices: Integers | None = None) -> CommonTexts:
        """Return the texts that many of these conversations share, or many of all."""
        indices = np.arange(len(self)) if indices is None else indices
        counted = self.owned_by(self._longest_versions(indices))
        pairs = np.unique(np.stack([self.owners[counted], self.keys[counted]], axis=1), axis=0)
        return CommonTexts.among(pairs[:, 1], len(indices))

    def _longest_versions(self, indices: Integers) -> Integers:
        """Leave out each conversation that another one repeats or continues, as logs hold a chat once for each turn."""
        starts = self._starts()
        places = np.arange(len(self.keys)) - starts[self.owners]
        # A hash of each text with all that precede it. The sums may overflow.
        terms = self.keys * (2 * places + 1)
        sums = terms.cumsum()
        beginnings = sums - (sums - terms)[starts][self.owners]
        is_last = np.diff(self.owners, append=len(self)) > 0
        wholes = beginnings[is_last][indices]
        continued = np.isin(wholes, beginnings[self.owned_by(indices) & ~is_last])
        return indices[firsts(wholes) & ~continued]

    def _starts(self) -> Integers:
        return self.owners.searchsorted(np.arange(len(self)))


def repeats(conversations: Sequence[Conversation], others: Sequence[Conversation]) -> list[bool]:
    """Say of each conversation whether it holds a prompt of the others."""
    ours, theirs = Texts.of(conversations), Texts.of(others)
    return list(map(bool, ours.hold(theirs.prompt_keys(ours.common() | theirs.common()))))
