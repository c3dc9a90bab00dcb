"""The `replies` of a data folder: a journal for each target, author and sampling, which any number of runs may share.

replies/day-2026-01-31           the day that a chat template prints, so that all runs render the same prompts
replies/DIGEST/WRITER/*.jsonl    the replies that one kind of writer added
replies/DIGEST/timing-*.json     how long some of them took
"""

import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.claims import Claims, claims_in
from drafthead.data.regenerate.journal import WRITERS, Journal
from drafthead.errors import InputError
from drafthead.files import digest, read_versioned, staged, write_versioned

FOLDER = "replies"


class Conditions(NamedTuple):
    """All that a reply depends on, beside the target and the prompt."""

    author: str
    generation: GenerationSettings
    seed: int
    stop_tokens: frozenset[int]


class ReplyStore:
    """The replies that one run can find and add to. Any thread may use it."""

    def __init__(self, data_folder: Path, target: object, other_data_folders: Sequence[Path] = ()) -> None:
        """Write to `data_folder`, and read the others too. `target` is anything that identifies it in JSON."""
        self.root = data_folder / FOLDER
        self._roots = list(dict.fromkeys([self.root, *(folder / FOLDER for folder in other_data_folders)]))
        self._target = target
        self._journals: dict[tuple[str, str], Journal] = {}
        self._lock = threading.Lock()

    @property
    def claims(self) -> Claims:
        """The claims of the runs that share this store."""
        return claims_in(self.root)

    def journal(self, conditions: Conditions, writer: str) -> Journal:
        """Return the journal in which this kind of writer adds replies. It finds those of all `WRITERS`."""
        name = self._name(conditions)
        read_folders = [root / name / other_writer for root in self._roots for other_writer in WRITERS]
        with self._lock:
            journal = Journal(self.folder_of(conditions, writer), read_folders, self.claims, name)
            return self._journals.setdefault((name, writer), journal)

    def folder_of(self, conditions: Conditions, writer: str) -> Path:
        """Return the folder of the files that this kind of writer adds under these conditions."""
        return self.root / self._name(conditions) / writer

    def added(self) -> tuple[int, int]:
        """Return how many new replies this object's journals have added, and how many tokens those have."""
        journals = self._journals.values()
        return sum(journal.num_added for journal in journals), sum(journal.tokens_added for journal in journals)

    def copy_other_folders(self) -> None:
        """Copy the replies of the other data folders into this one, so that all who share it find them."""
        for root in self._roots[1:]:
            for path in root.glob("*/*/*.jsonl"):
                copy = self.root / path.relative_to(root)
                with self.claims.holding(path.name):
                    if not copy.exists() or copy.stat().st_size < path.stat().st_size:
                        with staged(copy) as partial:
                            shutil.copyfile(path, partial)

    def keep_day(self, day: datetime) -> None:
        """Record the day for which prompts are rendered, unless an earlier run has."""
        if stored_day(self.root.parent) is None:
            self.root.mkdir(parents=True, exist_ok=True)
            (self.root / f"day-{day.date().isoformat()}").touch()

    def add_timing(self, conditions: Conditions, tokens: int, seconds: float) -> None:
        """Record how long it took to write so many reply tokens, with any cache of their hidden states."""
        path = self.root / self._name(conditions) / f"timing-{uuid4().hex}.json"
        write_versioned(path, {"tokens": tokens, "seconds": seconds})

    def seconds_per_token(self, conditions: Conditions) -> float | None:
        """Return the speed of the largest batch of work that was timed, or None if none was."""
        timings = []
        for root in self._roots:
            for path in (root / self._name(conditions)).glob("timing-*.json"):
                with suppress(InputError, KeyError):  # a damaged one is only a figure less
                    timing = read_versioned(path)
                    timings.append((timing["tokens"], timing["seconds"] / timing["tokens"]))
        return float(max(timings)[1]) if timings else None

    def _name(self, conditions: Conditions) -> str:
        generation = conditions.generation
        # Template arguments act only through the prompt, but a server's chat route is sent them too.
        sampling = [generation.model_dump(), conditions.seed] if generation.temperature else generation.template_args
        return digest([self._target, conditions.author, sampling, sorted(conditions.stop_tokens)])


def stored_day(data_folder: Path) -> datetime | None:
    """Return the day for which the replies in a data folder were written, or None if there are none."""
    days = sorted((data_folder / FOLDER).glob("day-[0-9][0-9][0-9][0-9]-[01][0-9]-[0-3][0-9]"))
    return datetime.fromisoformat(days[0].name.removeprefix("day-")) if days else None
