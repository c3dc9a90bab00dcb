"""Make prompts from the shipped templates, which cost the target no writing.

They ask for many kinds of text, and some hold a passage or a long document to quote, summarise or edit. A drafter
learns from those to copy from its context.
"""

import json
import random
import re
import tomllib
from collections.abc import Iterator, Sequence

from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.reader import SEED_PROMPTS

TEMPLATES = SEED_PROMPTS.with_name("templates.toml")
PASSAGES = SEED_PROMPTS.with_name("passages.jsonl")

NUMBERS = {"small": range(2, 13), "large": range(20, 401)}
PASSAGES_PER_DOCUMENT = range(3, 8)
USES_PER_PASSAGE = 4  # on average, as a drafter would learn by heart one that it sees more often
FOLLOW_UP_SHARE = 0.08  # of the conversations have a second turn
_SLOT = re.compile(r"\{(\w+)\}")


def shipped_passages() -> list[str]:
    """Return the model-written passages: news, reference articles, letters, data and code."""
    return [json.loads(line)["text"] for line in PASSAGES.read_text(encoding="utf-8").splitlines()]


class PromptTemplates:
    """An endless source of conversations, which follow from the seed and the new passages alone."""

    def __init__(self, seed: int, new_passages: Iterator[str]) -> None:
        """Read the templates. `new_passages` is drawn on only once the shipped ones have been used often enough."""
        stored = tomllib.loads(TEMPLATES.read_text(encoding="utf-8"))
        self._rng = random.Random(f"{seed} templates")
        tasks = stored["tasks"]
        self._tasks = self._deck([name for name, task in tasks.items() for _ in range(task["share"])])
        self._templates = {name: self._deck(_entries(task["templates"])) for name, task in tasks.items()}
        self._slots = {name: self._deck(_entries(entries)) for name, entries in stored["slots"].items()}
        self._follow_ups = self._deck(_entries(stored["follow_ups"]))
        self._passages = self._passage_deck(new_passages)

    def conversation(self) -> Conversation:
        """Return the next conversation. It may be one that has been returned before."""
        prompt = self._filled(next(self._templates[next(self._tasks)]))
        messages = Conversation.of_prompt(prompt).messages
        if self._rng.random() < FOLLOW_UP_SHARE:
            messages += (Message("user", self._filled(next(self._follow_ups))), Message("assistant", ""))
        return Conversation(messages)

    def _filled(self, template: str) -> str:
        return _SLOT.sub(lambda slot: self._entry(slot[1]), template)

    def _entry(self, slot: str) -> str:
        if slot in NUMBERS:
            return str(self._rng.choice(NUMBERS[slot]))
        if slot == "passage":
            return next(self._passages)
        if slot == "document":
            return "\n\n".join(next(self._passages) for _ in range(self._rng.choice(PASSAGES_PER_DOCUMENT)))
        return next(self._slots[slot])

    def _deck(self, entries: Sequence[str]) -> Iterator[str]:
        """Yield all entries in a random order, again and again, so that a small run uses as many as it can."""
        while True:
            yield from self._rng.sample(entries, len(entries))

    def _passage_deck(self, new_passages: Iterator[str]) -> Iterator[str]:
        """Yield each shipped passage several times, and then as many new ones in the same way, and so on."""
        passages = shipped_passages()
        while True:
            for _ in range(USES_PER_PASSAGE):
                yield from self._rng.sample(passages, len(passages))
            # A target that has nothing more to write leaves the last ones in use.
            passages = [next(new_passages, passage) for passage in passages]


def _entries(lines: str) -> list[str]:
    return [line.replace(r"\n", "\n") for line in lines.splitlines()]
