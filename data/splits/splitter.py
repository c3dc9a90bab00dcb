"""Divide a pool into what is trained on and what is measured. No prompt is both."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drafthead.configs.sections.data import DataSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.rendering import Rendering
from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
from drafthead.data.skipped import PLACES_KEPT, Skipped
from drafthead.data.splits.duplicates import Integers, Mask, TextTable, asks_prompt_of, is_first_occurrence, max_sharers
from drafthead.data.splits.pool import Indices, Pool

VERSION = 2  # of these rules, which prepared data records
# Unless the recipe gives a number, each of the two measured sets takes a tenth, up to this many.
MAX_MEASURED = 256
REPEAT = "repeats an evaluation or validation prompt"
DUPLICATE = "duplicate"


@dataclass(frozen=True)
class Split:
    """The indices of a pool's conversations in each of the three sets."""

    train: Indices
    validation: Indices  # picks the best checkpoint
    held_out: Indices  # the default for evaluation

    @property
    def measured(self) -> Indices:
        """The held-out and the validation conversations together."""
        return np.concatenate([self.held_out, self.validation])


class Splitter:
    """The rules by which pools are split. The prompts of `evaluation` are never trained on."""

    def __init__(self, evaluation: Sequence[Conversation]) -> None:
        self.evaluation = evaluation

    def asks_evaluation_prompt(self, pool: Pool) -> Mask:
        """Return for each conversation of the pool whether it holds an evaluation prompt."""
        return asks_prompt_of(pool.texts, TextTable.of(self.evaluation))

    def usable(self, pool: Pool, skipped: Skipped) -> Indices:
        """Return each conversation once, but none that asks an evaluation prompt. `skipped` counts the others."""
        indices = np.arange(len(pool))
        indices = leave_out(pool, indices, self.asks_evaluation_prompt(pool), reason=REPEAT, skipped=skipped)
        is_duplicate = ~is_first_occurrence(pool.rows["content_hash"][indices])
        return leave_out(pool, indices, is_duplicate, reason=DUPLICATE, skipped=skipped)

    def split(self, pool: Pool, usable: Indices, settings: DataSettings, skipped: Skipped, seen: Mask) -> Split:
        """Split the usable conversations, and count in `skipped` those that repeat a measured prompt.

        `seen` marks the conversations that the drafter has been trained on before. Those are not measured.
        """
        texts = pool.texts
        order = shuffled(pool, usable, settings)
        is_prompt = texts.is_prompt(texts.common(usable).num_sharers(texts.keys))
        first_prompts = texts.keys[is_prompt][is_first_occurrence(texts.owners[is_prompt])]  # by conversation

        # To measure a prompt that many conversations ask would cost them all, so those come last.
        is_costly = _num_askers(texts, is_prompt, order) > max_sharers(len(order))
        candidates = order[is_costly[order].argsort(kind="stable")]
        candidates = candidates[~seen[candidates]]
        candidates = candidates[is_first_occurrence(first_prompts[candidates])]

        num_held_out, num_validation = measured_counts(settings, len(np.unique(first_prompts[order])))
        num_wanted = num_held_out + num_validation
        if num_wanted > len(candidates):
            num_validation = num_validation * len(candidates) // num_wanted
            num_held_out = len(candidates) - num_validation

        strata = _strata(pool, settings)
        held_out = _stratified_sample(candidates, num_held_out, strata, population=order)
        candidates = candidates[~np.isin(candidates, held_out)]
        validation = _stratified_sample(candidates, num_validation, strata, population=order)

        measured = np.concatenate([held_out, validation])
        repeats_measured = texts.holds_any(texts.keys[is_prompt & texts.is_owned_by(measured)])
        rest = order[~np.isin(order, measured)]
        train = leave_out(pool, rest, repeats_measured[rest], reason=REPEAT, skipped=skipped)
        return Split(train=train[: settings.max_samples], validation=validation, held_out=held_out)


def evaluation_prompts(path: str | None, rendering: Rendering) -> list[Conversation]:
    """Return the shipped evaluation prompts, and those of this file."""
    prompts = read_conversations(EVALUATION_PROMPTS)
    if path:
        prompts += read_conversations(path, rendering)
    return prompts


def measured_count(requested: int | None, num_samples: int) -> int:
    """Return the size of one measured set: as the recipe asks, or else the default for so many samples."""
    if requested is not None:
        return requested
    return min(MAX_MEASURED, max(1, num_samples // 10))


def measured_counts(settings: DataSettings, num_prompts: int) -> tuple[int, int]:
    """Return how many of so many different prompts are held out, and how many validate."""
    num_samples = min(num_prompts, settings.max_samples or num_prompts)
    num_held_out = measured_count(settings.held_out_samples, num_samples) if settings.sources else 0
    num_validation = measured_count(settings.validation_samples, num_samples)
    quarter = num_prompts // 4  # so that most of a small source is trained on
    return min(num_held_out, quarter), min(num_validation, quarter)


def shuffled(pool: Pool, indices: Indices, settings: DataSettings) -> Indices:
    """Return the indices in a random order that depends only on the conversations and the seed.

    If the sources have weights, every beginning of the result has their proportions, and it ends when one runs out.
    """
    order = indices[pool.rows["content_hash"][indices].argsort()]
    if not _has_weights(settings):
        return order
    # Each source hands in its conversations at a steady rate, its weight. They are taken in the order of arrival.
    source_indices = pool.rows["source"][order]
    arrival_times = np.zeros(len(order))
    exhaustion_times = []
    for source_index in np.unique(source_indices):
        weight = settings.sources[source_index].weight or 1
        is_of_source = source_indices == source_index
        count = int(is_of_source.sum())
        arrival_times[is_of_source] = (np.arange(count) + 0.5) / weight
        exhaustion_times.append(count / weight)
    num_taken = (arrival_times < min(exhaustion_times)).sum()
    return order[arrival_times.argsort(kind="stable")][:num_taken]


def leave_out(pool: Pool, indices: Indices, is_unwanted: Mask, *, reason: str, skipped: Skipped) -> Indices:
    """Return the indices without the unwanted ones, which are counted in `skipped` under this reason."""
    unwanted = np.sort(indices[is_unwanted])
    for conversation in pool.read(unwanted[:PLACES_KEPT]):
        skipped.add(reason, conversation.origin)
    if len(unwanted) > PLACES_KEPT:
        skipped.counts[reason] += len(unwanted) - PLACES_KEPT
    return indices[~is_unwanted]


def _has_weights(settings: DataSettings) -> bool:
    return any(source.weight for source in settings.sources)


def _num_askers(texts: TextTable, is_prompt: Mask, indices: Indices) -> Integers:
    """Return for each conversation how often the commonest of its prompts occurs in those at these indices."""
    _, text_ids = np.unique(texts.keys, return_inverse=True)
    occurrences = np.bincount(text_ids[texts.is_owned_by(indices)], minlength=len(text_ids))
    return texts.max_by_conversation(np.where(is_prompt, occurrences[text_ids], 0))


def _strata(pool: Pool, settings: DataSettings) -> Integers:
    """Number each conversation's stratum: its source if the sources have weights, its use of tools, and its task."""
    rows = pool.rows
    _, task_ids = np.unique(rows["task_hash"], return_inverse=True)
    source_and_tools = rows["uses_tools"].astype(np.int64)
    if _has_weights(settings):
        source_and_tools += 2 * rows["source"].astype(np.int64)
    _, strata = np.unique(source_and_tools * len(rows) + task_ids, return_inverse=True)
    return strata


def _stratified_sample(candidates: Indices, count: int, strata: Integers, population: Indices) -> Indices:
    """Take the first candidates of each stratum, as many as its share of the population. Others fill any gap."""
    # Evenly spaced positions in the sorted population give each stratum its share, rounded up or down.
    positions = (2 * np.arange(count) + 1) * len(population) // max(2 * count, 1)
    quotas = np.bincount(np.sort(strata[population])[positions], minlength=len(strata))

    candidate_strata = strata[candidates]
    by_stratum = candidate_strata.argsort(kind="stable")
    sorted_strata = candidate_strata[by_stratum]
    position_in_stratum = np.empty(len(candidates), np.int64)
    position_in_stratum[by_stratum] = np.arange(len(candidates)) - sorted_strata.searchsorted(sorted_strata)

    is_beyond_quota = position_in_stratum >= quotas[candidate_strata]
    chosen = is_beyond_quota.argsort(kind="stable")[:count]
    return candidates[np.sort(chosen)]
