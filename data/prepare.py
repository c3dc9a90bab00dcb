"""The data stage. Each shard is written whole, by one rank, so a second run does only what is missing."""

from dataclasses import dataclass

import numpy as np

from drafthead.data.claim import claim_folder
from drafthead.data.corpus import Corpus
from drafthead.data.feature_cache import cache_features, keeps_written_features
from drafthead.data.plan import DataPlan
from drafthead.data.pool import Pool
from drafthead.data.reader import read_conversations
from drafthead.data.self_prompts import write_prompts
from drafthead.data.skipped import Skipped
from drafthead.data.split import measured_count, split, usable
from drafthead.data.store import Counts, DataFolder, write_prompts_file
from drafthead.data.writing import Job, write_shards
from drafthead.errors import InputError
from drafthead.files import digest
from drafthead.lock import locked
from drafthead.models import ranks
from drafthead.models.device import if_out_of_memory
from drafthead.progress import SILENT, Progress

SELF_WRITTEN_SAMPLES = 2000
LESS_MEMORY = "Lower data.batch_size, or set data.features=live, target.device_map or data.server."


@dataclass(frozen=True)
class PreparedData:
    train: Corpus
    validation: Corpus
    counts: Counts  # of the training set


def prepare_data(plan: DataPlan, force: bool = False, progress: Progress = SILENT) -> PreparedData:
    with locked(plan.recipe.output), if_out_of_memory("preparing the data", LESS_MEMORY):
        folder = claim_folder(plan, force, progress)
        _require_shared(folder, folder.settings())
        if plan.note:
            progress.note(plan.note)
        counts, cached = plan.target.on_holders(lambda: _prepare(plan, folder, progress))
    train, validation = (Corpus(folder.shards(part), plan.target, plan.drafter.taps, cached) for part in folder.PARTS)
    _require_shared(folder, [train.lengths, validation.lengths])
    return PreparedData(train, validation, counts)


def _prepare(plan: DataPlan, folder: DataFolder, progress: Progress) -> tuple[Counts, bool]:
    settings, skipped = plan.recipe.data, plan.skipped + Skipped()
    pool = plan.pool if settings.sources else _own_prompts(plan, folder, progress)
    parts = split(pool, plan.usable if settings.sources else usable(pool, (), skipped), settings, skipped)
    for path, indices in [(folder.held_out, parts.held_out), (folder.validation, parts.validation)]:
        if len(indices) and ranks.is_first():
            write_prompts_file(path, pool.read(indices))
    if any(source.weight for source in settings.sources):
        sources = pool.rows["source"]
        taken, there = (np.bincount(own, minlength=len(settings.sources)) for own in (sources[parts.train], sources))
        shares = (f"{count:,} of {whole:,}" for count, whole in zip(taken, there, strict=True))
        progress.note(f"By their weights, and with no repeats, the sources give {', '.join(shares)} conversations.")
    jobs, size = [], plan.settings["data.batch_size"]
    for part, indices in zip(folder.PARTS, (parts.train, parts.validation), strict=True):
        by_length = indices[pool.rows["opening"][indices].argsort(kind="stable")]
        for number, start in enumerate(range(0, len(by_length), size)):
            own = by_length[start : start + size]
            jobs.append(Job(folder.shard(part, number), own, measured=part == "validation"))
    most_rows = sum(int(pool.rows["tokens"][job.indices].sum()) for job in jobs)
    write_shards(plan, pool, jobs, keeps_written_features(plan, folder, most_rows), progress)
    counts, checked = map(folder.counts, folder.PARTS)
    counts = Counts.of(skipped) + counts
    if not counts.samples:
        raise InputError(f"Nothing is left to train on ({counts.left_out})", "Change that setting, or give other data.")
    if checked.skipped:
        progress.note(f"Skipped in validation: {checked.left_out}.")
    return counts, cache_features(plan, folder, progress)


def _require_shared(folder: DataFolder, seen: object) -> None:
    if len(set(ranks.gather([digest(seen)]))) > 1:
        raise InputError(f"The ranks see different files in {folder.root}", "Put `output` on a disk that all share.")


def _own_prompts(plan: DataPlan, folder: DataFolder, progress: Progress) -> Pool:
    settings = plan.recipe.data
    if ranks.is_first() and not folder.written_prompts.exists():
        samples, seeds = settings.max_samples or SELF_WRITTEN_SAMPLES, plan.pool.read(plan.usable)
        count = samples + measured_count(settings.validation_samples, samples)
        prompts = write_prompts(plan.target.whole(), plan.chat, seeds, count, settings, progress)
        write_prompts_file(folder.written_prompts, [own for own in prompts if own.key not in plan.evaluation_keys])
    ranks.wait()
    pool = Pool([read_conversations(folder.written_prompts)], settings)
    if shared := pool.asks(plan.evaluation_keys).sum():
        raise InputError(
            f"{shared} prompts of eval.prompts are already training data in {folder.written_prompts}",
            "Pass output=ANOTHER_FOLDER, where they will be left out, or evaluate on other prompts.",
        )
    return pool
