"""Choose from a pool what is trained on and what is measured. No prompt is both."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from drafthead.configs.schema import DataSettings
from drafthead.data.pool import Indices, Pool
from drafthead.data.skipped import PLACES_KEPT, Skipped

# Unless the recipe gives a number, each of the two measured sets takes a tenth, up to this many.
MOST_MEASURED = 256
FEW = 3
REPEAT = "repeats an evaluation or validation prompt"


@dataclass(frozen=True)
class Split:
    train: Indices
    validation: Indices  # picks the best checkpoint
    held_out: Indices  # the default for evaluation


def usable(pool: Pool, evaluation_keys: Iterable[int], skipped: Skipped) -> Indices:
    """Each conversation once, but none that asks an evaluation prompt."""
    indices = _without(pool, np.arange(len(pool)), pool.asks(evaluation_keys), REPEAT, skipped)
    return _without(pool, indices, ~_firsts(pool.rows["rank"][indices]), "duplicate", skipped)


def measured_count(requested: int | None, samples: int) -> int:
    return requested if requested is not None else min(MOST_MEASURED, max(1, samples // 10))


def measured_counts(settings: DataSettings, prompts: int) -> tuple[int, int]:
    """How many of these are held out, and how many validate. Most of a small source is trained on."""
    samples, most = min(prompts, settings.max_samples or prompts), prompts // 4
    held_out = measured_count(settings.held_out_samples, samples) if settings.sources else 0
    return min(held_out, most), min(measured_count(settings.validation_samples, samples), most)


def split(pool: Pool, indices: Indices, settings: DataSettings, skipped: Skipped) -> Split:
    order = _mixed(pool, indices[pool.rows["rank"][indices].argsort()], settings)
    # To measure a prompt that many conversations ask would cost them all, so those come last.
    common = pool.askers(order) > max(FEW, len(order) // 10_000)
    prompts = order[common.argsort(kind="stable")]
    prompts = prompts[_firsts(pool.keys[prompts])]
    held_out, validation = measured_counts(settings, len(prompts))
    measured = prompts[: held_out + validation]
    rest = order[~np.isin(order, measured)]
    keys = (key for conversation in pool.read(measured) for key in conversation.telling_keys)
    train = _without(pool, rest, pool.asks(keys)[rest], REPEAT, skipped)
    return Split(train[: settings.max_samples], validation=measured[held_out:], held_out=measured[:held_out])


def _mixed(pool: Pool, order: Indices, settings: DataSettings) -> Indices:
    """With weights, every beginning of the result has their proportions, and it ends when a source runs out."""
    if not any(source.weight for source in settings.sources):
        return order
    sources, due, ends = pool.rows["source"][order], np.zeros(len(order)), []
    for index in np.unique(sources):
        weight, count = settings.sources[index].weight or 1, int((sources == index).sum())
        due[sources == index] = (np.arange(count) + 0.5) / weight
        ends.append(count / weight)
    return order[due.argsort(kind="stable")][: (due < min(ends)).sum()]


def _firsts(values: NDArray[np.integer]) -> NDArray[np.bool_]:
    firsts = np.zeros(len(values), bool)
    firsts[np.unique(values, return_index=True)[1]] = True
    return firsts


def _without(pool: Pool, indices: Indices, unwanted: NDArray[np.bool_], reason: str, skipped: Skipped) -> Indices:
    dropped = np.sort(indices[unwanted])
    for conversation in pool.read(dropped[:PLACES_KEPT]):
        skipped.add(reason, conversation.origin)
    if len(dropped) > PLACES_KEPT:
        skipped.counts[reason] += len(dropped) - PLACES_KEPT
    return indices[~unwanted]
