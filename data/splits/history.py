"""Which prompts a drafter was trained on, the drafters that it continues included.

A drafter's folder keeps them as hashes in a file of their own, which no export copies.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from drafthead.configs.loader import read_recipe
from drafthead.configs.schema import Recipe
from drafthead.data.chat.conversation import Conversation
from drafthead.data.reader.paths import source_files
from drafthead.data.shards import DataFolder
from drafthead.data.skipped import Skipped
from drafthead.data.splits import first_release
from drafthead.data.splits.duplicates import CommonTexts, Integers, Mask, Texts, no_integers
from drafthead.data.splits.pool import Indices, Pool
from drafthead.data.splits.splitter import evaluation_prompts
from drafthead.errors import InputError
from drafthead.models.drafters.checkpoint import CONFIG, HISTORY, Record, TrainedDrafter, Training, read_model
from drafthead.run_dir import RunFolder


@dataclass(frozen=True)
class History:
    keys: Integers = field(default_factory=no_integers)  # of every text that was given in training
    common: CommonTexts = field(default_factory=CommonTexts)  # in the sources that it was drawn from
    word_keys: Integers = field(default_factory=no_integers)  # of user messages that only shards tell of, with repeats
    complete: bool = True  # false if it continues a drafter whose prompts are unknown

    @staticmethod
    def of_pool(pool: Pool, usable: Indices, trained: Indices) -> "History":
        return History(np.unique(pool.texts.keys[pool.texts.owned_by(trained)]), pool.texts.common(usable))

    def __or__(self, other: "History") -> "History":
        return History(
            np.union1d(self.keys, other.keys),
            self.common | other.common,
            np.concatenate([self.word_keys, other.word_keys]),
            self.complete and other.complete,
        )

    @property
    def is_empty(self) -> bool:
        return not (len(self.keys) or len(self.word_keys))

    @property
    def fingerprint(self) -> str:
        return sha256(self.keys.tobytes() + self.word_keys.tobytes()).hexdigest()[:16]

    def search(self, texts: Texts, conversations: Iterable[Conversation]) -> tuple[Mask, Mask]:
        """Mark the conversations whose prompt was trained on, and then those whose prompt may have been."""
        sharers = (self.common | texts.common()).count(texts.keys)
        known_words = np.zeros(len(texts.keys), bool)
        if len(self.word_keys):
            words = np.fromiter((key for found in conversations for key in found.prompt_keys), np.int64)
            word_sharers = CommonTexts.among(self.word_keys, len(self.word_keys)).count(words)
            sharers[texts.from_user] = np.maximum(sharers[texts.from_user], word_sharers)
            known_words[texts.from_user] = np.isin(words, self.word_keys)
        is_prompt = texts.prompts(sharers)
        certain = texts.any(is_prompt & (known_words | np.isin(texts.keys, self.keys)))
        # Word keys say nothing of a document in the system message.
        undecided = texts.any(is_prompt & ~texts.from_user) & ~texts.any(texts.from_user & ~known_words)
        return certain, certain | undecided

    def as_json(self) -> dict[str, Any]:
        arrays = {"keys": self.keys, "common_keys": self.common.keys, "common_counts": self.common.counts}
        arrays["word_keys"] = self.word_keys
        return {"complete": self.complete} | {name: array.tolist() for name, array in arrays.items()}

    @staticmethod
    def read(path: Path) -> "History":
        stored = read_model(_StoredHistory, path)
        arrays = {name: np.array(value, np.int64) for name, value in stored if name != "complete"}
        common = CommonTexts(arrays["common_keys"], arrays["common_counts"])
        return History(arrays["keys"], common, arrays["word_keys"], stored.complete)


class _StoredHistory(BaseModel):
    complete: bool
    keys: list[int]
    common_keys: list[int]
    common_counts: list[int]
    word_keys: list[int]


UNKNOWN = History(complete=False)


def trained_on(drafter: TrainedDrafter, prompts: Sequence[Conversation]) -> list[bool] | None:
    """Say of each prompt whether the drafter, or one that it continues, was trained on it.

    Return None if that is unknown. Where only a part of its training is known, that part is enough to say yes.
    """
    history = history_of(drafter)
    certain, possible = history.search(Texts.of(prompts), prompts)
    if certain.any() or (history.complete and not possible.any()):
        return list(map(bool, certain))
    return None


def history_of(drafter: TrainedDrafter) -> History:
    training = drafter.record.training
    return history_at(drafter.folder, training.id) if drafter.folder and training else UNKNOWN


def history_at(place: Path, training_id: str | None = None) -> History:
    """Return the history of the drafter in this folder, or of the run that the folder is or lies in."""
    if (place / HISTORY).exists():
        return History.read(place / HISTORY)
    run = RunFolder.holding(place)
    training = read_model(Record, run.drafter / CONFIG).training if (run.drafter / CONFIG).exists() else None
    if training is None or training_id not in (None, training.id):
        return UNKNOWN
    if (run.drafter / HISTORY).exists():
        return History.read(run.drafter / HISTORY)
    return _recovered(run, training)


def _recovered(run: RunFolder, training: Training) -> History:
    """The first release kept no history. Its sources tell it exactly, and its shards by their words."""
    recipe = own = None
    with suppress(InputError):  # the recipe or a file that it names may be gone
        recipe = read_recipe(run.recipe)
        own = _from_sources(recipe, training)
    own = own or _from_shards(DataFolder(run.data), training)
    return own | _of_parent(run, recipe, training) if training.init else own


def _from_sources(recipe: Recipe, training: Training) -> History | None:
    sources, made_with = recipe.data.sources, training.settings
    if not (first_release.made_by_it(made_with) and sources and all(map(source_files, sources))):
        return None
    keys = ("regenerate", "max_samples", "validation_samples", "held_out_samples", "seed")
    settings = recipe.data.changed(**{key: made_with[f"data.{key}"] for key in keys})
    pool = Pool.of_sources(settings, Skipped())
    splitter = first_release.WordSplitter(evaluation_prompts(recipe.eval.prompts))
    usable = splitter.usable(pool, Skipped())
    if pool.fingerprint(usable, settings) != made_with["data.sources"]:
        return None
    split = splitter.split(pool, usable, settings, Skipped(), seen=np.zeros(len(pool), bool))
    return History.of_pool(pool, usable, split.train)


def _from_shards(data: DataFolder, training: Training) -> History:
    settings, shards = data.settings(), data.shards("train")
    if not (settings and shards and settings.items() <= training.settings.items()):
        return UNKNOWN
    return History(word_keys=np.array([key for shard in shards for key in shard.prompt_keys()], np.int64))


def _of_parent(run: RunFolder, recipe: Recipe | None, training: Training) -> History:
    if recipe is None or not recipe.drafter.init:
        return UNKNOWN
    folder = RunFolder.holding(Path(recipe.drafter.init)).drafter
    if folder.resolve() == run.drafter.resolve() or not (folder / CONFIG).exists():
        # A draft model starts from a language model, which has drafted for nothing.
        return replace(UNKNOWN, complete=recipe.drafter.method == "draft_model")
    parent = TrainedDrafter.load(folder)
    return history_of(parent) if parent.fingerprint == training.settings["drafter.init"] else UNKNOWN
