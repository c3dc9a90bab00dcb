"""Tell which prompts a drafter was trained on, the drafters that it continues included.

A drafter's folder keeps them as hashes in a file of their own, which no export copies.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from drafthead.configs.loader import read_recipe
from drafthead.configs.schema import Recipe
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.rendering import BareRendering
from drafthead.data.reader.paths import source_files
from drafthead.data.shards import DataFolder
from drafthead.data.skipped import Skipped
from drafthead.data.splits.duplicates import CommonTexts, Integers, Mask, TextTable, no_integers
from drafthead.data.splits.first_release import WordSplitter, is_from_first_release
from drafthead.data.splits.pool import Indices, Pool
from drafthead.data.splits.splitter import evaluation_prompts
from drafthead.errors import InputError
from drafthead.models.drafters.checkpoint import CONFIG, HISTORY, Record, TrainedDrafter, Training, read_model
from drafthead.run_dir import RunFolder


class Matches(NamedTuple):
    """For each of some conversations, whether its prompt was trained on."""

    certain: Mask
    possible: Mask  # includes the certain ones


class _StoredHistory(BaseModel):
    complete: bool
    keys: list[int]
    common_keys: list[int]
    common_counts: list[int]
    word_keys: list[int]


@dataclass(frozen=True)
class History:
    """The hashes of the texts that a drafter was trained on. `History()` is that of an untrained drafter."""

    keys: Integers = field(default_factory=no_integers)  # of every text that the target was given in training
    common: CommonTexts = field(default_factory=CommonTexts)  # in the sources that those were drawn from
    # Of the user messages that are known only from the first release's shards, with repeats.
    word_keys: Integers = field(default_factory=no_integers)
    complete: bool = True  # false if the drafter continues one whose prompts are unknown

    @staticmethod
    def of_pool(pool: Pool, usable: Indices, trained: Indices) -> "History":
        """Return the history of a drafter that was trained on these of a pool's usable conversations."""
        texts = pool.texts
        return History(keys=np.unique(texts.keys[texts.is_owned_by(trained)]), common=texts.common(usable))

    @staticmethod
    def read(path: Path) -> "History":
        """Read a history from a file that holds its `as_json`."""
        stored = read_model(_StoredHistory, path)
        return History(
            keys=np.array(stored.keys, np.int64),
            common=CommonTexts(np.array(stored.common_keys, np.int64), np.array(stored.common_counts, np.int64)),
            word_keys=np.array(stored.word_keys, np.int64),
            complete=stored.complete,
        )

    def as_json(self) -> dict[str, Any]:
        """Return the history as it is stored."""
        return {
            "complete": self.complete,
            "keys": self.keys.tolist(),
            "common_keys": self.common.keys.tolist(),
            "common_counts": self.common.counts.tolist(),
            "word_keys": self.word_keys.tolist(),
        }

    def __or__(self, other: "History") -> "History":
        return History(
            keys=np.union1d(self.keys, other.keys),
            common=self.common | other.common,
            word_keys=np.concatenate([self.word_keys, other.word_keys]),
            complete=self.complete and other.complete,
        )

    @property
    def is_empty(self) -> bool:
        """Whether the history holds no prompt."""
        return len(self.keys) == 0 and len(self.word_keys) == 0

    @property
    def fingerprint(self) -> str:
        """A short hash of the prompts in the history."""
        return sha256(self.keys.tobytes() + self.word_keys.tobytes()).hexdigest()[:16]

    def search(self, texts: TextTable, conversations: Iterable[Conversation]) -> Matches:
        """Return which of the conversations ask a prompt of the history. `texts` is the table of their texts."""
        num_sharers = (self.common | texts.common()).num_sharers(texts.keys)
        matches_by_words = np.zeros(len(texts.keys), bool)
        if len(self.word_keys):
            word_keys = _word_keys(conversations)  # one for each of the user's texts
            num_word_sharers = CommonTexts.among(self.word_keys, len(self.word_keys)).num_sharers(word_keys)
            num_sharers[texts.from_user] = np.maximum(num_sharers[texts.from_user], num_word_sharers)
            matches_by_words[texts.from_user] = np.isin(word_keys, self.word_keys)
        is_prompt = texts.is_prompt(num_sharers)
        matches = matches_by_words | np.isin(texts.keys, self.keys)
        is_certain = texts.any_by_conversation(is_prompt & matches)
        # Word keys say nothing of a prompt that is a document in the system message.
        prompt_is_context = texts.any_by_conversation(is_prompt & ~texts.from_user)
        has_new_user_text = texts.any_by_conversation(texts.from_user & ~matches_by_words)
        is_undecided = prompt_is_context & ~has_new_user_text
        return Matches(certain=is_certain, possible=is_certain | is_undecided)


UNKNOWN = History(complete=False)


def trained_on(drafter: TrainedDrafter, prompts: Sequence[Conversation]) -> list[bool] | None:
    """Return for each prompt whether the drafter, or one that it continues, was trained on it.

    Return None if that is unknown. Where only a part of its training is known, that part is enough to say yes.
    """
    history = history_of(drafter)
    matches = history.search(TextTable.of(prompts), prompts)
    is_surely_none = history.complete and not matches.possible.any()
    if matches.certain.any() or is_surely_none:
        return list(map(bool, matches.certain))
    return None


def history_of(drafter: TrainedDrafter) -> History:
    """Return the history of a drafter, which is unknown unless drafthead trained it."""
    training = drafter.record.training
    if drafter.folder is None or training is None:
        return UNKNOWN
    return history_at(drafter.folder, training.id)


def history_at(folder: Path, training_id: str | None = None) -> History:
    """Return the history of the drafter in this folder, or of the run that the folder is or lies in.

    With a `training_id`, a run counts only if its drafter is of that training.
    """
    if (folder / HISTORY).exists():
        return History.read(folder / HISTORY)
    run = RunFolder.containing(folder)
    if not (run.drafter / CONFIG).exists():
        return UNKNOWN
    training = read_model(Record, run.drafter / CONFIG).training
    if training is None or training_id not in (None, training.id):
        return UNKNOWN
    if (run.drafter / HISTORY).exists():
        return History.read(run.drafter / HISTORY)
    return _recover(run, training)


def _word_keys(conversations: Iterable[Conversation]) -> Integers:
    return np.fromiter(chain.from_iterable(conversation.prompt_keys for conversation in conversations), np.int64)


def _recover(run: RunFolder, training: Training) -> History:
    """Work out the history of a run of the first release, which stored none."""
    recipe = None
    history = None
    with suppress(InputError):  # the recipe or a file that it names may be gone
        recipe = read_recipe(run.recipe)
        history = _recover_from_sources(recipe, training)
    if history is None:
        history = _recover_from_shards(DataFolder(run.data), training)
    if training.init:
        history |= _parent_history(run, recipe, training)
    return history


def _recover_from_sources(recipe: Recipe, training: Training) -> History | None:
    """Split the sources again, which tells the history exactly. Return None if they are not local or have changed."""
    sources = recipe.data.sources
    if not (is_from_first_release(training.settings) and sources and all(map(source_files, sources))):
        return None
    deciding_keys = ("regenerate", "max_samples", "validation_samples", "held_out_samples", "seed")
    settings = recipe.data.changed(**{key: training.settings[f"data.{key}"] for key in deciding_keys})
    pool = Pool.of_sources(settings, Skipped(), BareRendering())
    splitter = WordSplitter(evaluation_prompts(recipe.eval.prompts, BareRendering()))
    usable = splitter.usable(pool, Skipped())
    if pool.fingerprint(usable, settings) != training.settings["data.sources"]:
        return None
    split = splitter.split(pool, usable, settings, Skipped(), seen=np.zeros(len(pool), bool))
    return History.of_pool(pool, usable, split.train)


def _recover_from_shards(data: DataFolder, training: Training) -> History:
    """Return what the shards tell, which is only the words of the user's messages."""
    settings = data.settings()
    shards = data.shards("train")
    if not settings or not shards:
        return UNKNOWN
    was_trained_on_them = settings.items() <= training.settings.items()
    if not was_trained_on_them:
        return UNKNOWN
    return History(word_keys=np.fromiter(chain.from_iterable(shard.prompt_keys() for shard in shards), np.int64))


def _parent_history(run: RunFolder, recipe: Recipe | None, training: Training) -> History:
    """Return the history of the drafter that a run of the first release continued."""
    if recipe is None or not recipe.drafter.init:
        return UNKNOWN
    folder = RunFolder.containing(Path(recipe.drafter.init)).drafter
    if folder.resolve() == run.drafter.resolve() or not (folder / CONFIG).exists():
        # A plain language model has drafted for nothing, so its history is empty.
        return History() if recipe.drafter.spec.starts_from_language_model else UNKNOWN
    parent = TrainedDrafter.load(folder)
    return history_of(parent) if training.settings["drafter.init"] in parent.fingerprints else UNKNOWN
