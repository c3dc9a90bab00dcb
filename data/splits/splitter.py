"""Choose from a pool what is trained on and what is measured. No prompt is both."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drafthead.configs.sections.data import DataSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
from drafthead.data.skipped import PLACES_KEPT, Skipped
from drafthead.data.splits.duplicates import Integers, Mask, Texts, firsts, most_sharers
from drafthead.data.splits.pool import Indices, Pool

VERSION = 2  # of these rules, which prepared data records
# Unless the recipe gives a number, each of the two measured sets takes a tenth, up to this many.
MOST_MEASURED = 256
REPEAT = "repeats an evaluation or validation prompt"


@dataclass(frozen=True)
class Split:
    train: Indices
    validation: Indices  # picks the best checkpoint
    held_out: Indices  # the default for evaluation

    @property
    def measured(self) -> Indices:
        return np.concatenate([self.held_out, self.validation])


class Splitter:
    def __init__(self, evaluation: Sequence[Conversation]) -> None:
        """The prompts of `evaluation` are never trained on."""
        self.evaluation = evaluation

    def asks_evaluation_prompt(self, pool: Pool) -> Mask:
        evaluation = Texts.of(self.evaluation)
        return pool.texts.hold(evaluation.prompt_keys(pool.texts.common() | evaluation.common()))

    def usable(self, pool: Pool, skipped: Skipped) -> Indices:
        """Return each conversation once, but none that asks an evaluation prompt."""
        indices = without(pool, np.arange(len(pool)), self.asks_evaluation_prompt(pool), REPEAT, skipped)
        return without(pool, indices, ~firsts(pool.rows["rank"][indices]), "duplicate", skipped)

    def split(self, pool: Pool, usable: Indices, settings: DataSettings, skipped: Skipped, seen: Mask) -> Split:
        """`seen` marks the conversations that the drafter has been trained on before. Those are not measured."""
        texts, order = pool.texts, shuffled(pool, usable, settings)
        is_prompt = texts.prompts(texts.common(usable).count(texts.keys))
        # To measure a prompt that many conversations ask would cost them all, so those come last.
        costly = _askers(texts, is_prompt, order) > most_sharers(len(order))
        candidates = order[costly[order].argsort(kind="stable")]
        first_prompts = texts.keys[is_prompt][firsts(texts.owners[is_prompt])]
        held_out, validation = measured_counts(settings, len(np.unique(first_prompts[order])))
        candidates = candidates[~seen[candidates]]
        candidates = candidates[firsts(first_prompts[candidates])]
        if (wanted := held_out + validation) > len(candidates):
            validation = validation * len(candidates) // wanted
            held_out = len(candidates) - validation
        groups = _groups(pool, settings)
        held = _in_proportion(candidates, held_out, groups, order)
        validating = _in_proportion(candidates[~np.isin(candidates, held)], validation, groups, order)
        measured = np.concatenate([held, validating])
        rest = order[~np.isin(order, measured)]
        repeating = texts.hold(texts.keys[is_prompt & texts.owned_by(measured)])
        train = without(pool, rest, repeating[rest], REPEAT, skipped)
        return Split(train[: settings.max_samples], validating, held)


def evaluation_prompts(path: str | None) -> list[Conversation]:
    """Return the shipped evaluation prompts, and those of this file."""
    return read_conversations(EVALUATION_PROMPTS) + (read_conversations(path) if path else [])


def measured_count(requested: int | None, samples: int) -> int:
    return requested if requested is not None else min(MOST_MEASURED, max(1, samples // 10))


def measured_counts(settings: DataSettings, prompts: int) -> tuple[int, int]:
    """How many of these are held out, and how many validate. Most of a small source is trained on."""
    samples, most = min(prompts, settings.max_samples or prompts), prompts // 4
    held_out = measured_count(settings.held_out_samples, samples) if settings.sources else 0
    return min(held_out, most), min(measured_count(settings.validation_samples, samples), most)


def shuffled(pool: Pool, indices: Indices, settings: DataSettings) -> Indices:
    """With weights, every beginning of the result has their proportions, and it ends when a source runs out."""
    order = indices[pool.rows["rank"][indices].argsort()]
    if not any(source.weight for source in settings.sources):
        return order
    sources, due, ends = pool.rows["source"][order], np.zeros(len(order)), []
    for index in np.unique(sources):
        weight, count = settings.sources[index].weight or 1, int((sources == index).sum())
        due[sources == index] = (np.arange(count) + 0.5) / weight
        ends.append(count / weight)
    return order[due.argsort(kind="stable")][: (due < min(ends)).sum()]


def without(pool: Pool, indices: Indices, unwanted: Mask, reason: str, skipped: Skipped) -> Indices:
    dropped = np.sort(indices[unwanted])
    for index in dropped[:PLACES_KEPT]:
        skipped.add(reason, pool[index].origin)
    if len(dropped) > PLACES_KEPT:
        skipped.counts[reason] += len(dropped) - PLACES_KEPT
    return indices[~unwanted]


def _askers(texts: Texts, is_prompt: Mask, among: Indices) -> Integers:
    """Return for each conversation how often those `among` the pool hold the commonest of its prompts."""
    kinds = np.unique(texts.keys, return_inverse=True)[1]
    counts = np.bincount(kinds[texts.owned_by(among)], minlength=len(kinds))
    return texts.most(counts[kinds] * is_prompt)


def _groups(pool: Pool, settings: DataSettings) -> Integers:
    """Number the groups that are measured in proportion: by source if they have weights, by use of tools, by task."""
    rows, weighted = pool.rows, any(source.weight for source in settings.sources)
    tasks = np.unique(rows["task"], return_inverse=True)[1]
    kinds = 2 * rows["source"].astype(np.int64) * weighted + rows["uses_tools"]
    return np.unique(kinds * len(rows) + tasks, return_inverse=True)[1]


def _in_proportion(candidates: Indices, count: int, groups: Integers, population: Indices) -> Indices:
    """Take the first candidates of each group, as many as its share of the population. Others fill what is missing."""
    # Evenly spaced places in the sorted population give each group its share, rounded up or down.
    places = (2 * np.arange(count) + 1) * len(population) // max(2 * count, 1)
    quotas = np.bincount(np.sort(groups[population])[places], minlength=len(groups))
    own = groups[candidates]
    by_group = own.argsort(kind="stable")
    turns = np.empty(len(candidates), np.int64)
    turns[by_group] = np.arange(len(candidates)) - own[by_group].searchsorted(own[by_group])
    chosen = (turns >= quotas[own]).argsort(kind="stable")[:count]
    return candidates[np.sort(chosen)]
