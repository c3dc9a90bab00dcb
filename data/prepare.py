"""The data stage. Each shard is written whole, by one rank, so a second run does only what is missing."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from drafthead.data.context import RunContext, inherited_file
from drafthead.data.dataset import PreparedDataset
from drafthead.data.hidden_states.cache import cache_features, keeps_written_features
from drafthead.data.hidden_states.source import CachedHiddenStates, HiddenStateSource, LiveHiddenStates
from drafthead.data.output_dir import claim_folder
from drafthead.data.reader import read_conversations
from drafthead.data.regenerate.jobs import Job, write_shards
from drafthead.data.regenerate.magpie import write_prompts
from drafthead.data.shards import Counts, DataFolder, write_prompts_file
from drafthead.data.skipped import Skipped
from drafthead.data.splits.duplicates import Texts
from drafthead.data.splits.history import History
from drafthead.data.splits.lengths import Losses
from drafthead.data.splits.pool import Pool
from drafthead.data.splits.selection import seen_in
from drafthead.data.splits.splitter import Split, measured_count
from drafthead.errors import InputError
from drafthead.files import digest, write_versioned
from drafthead.models import ranks
from drafthead.models.device import if_out_of_memory
from drafthead.progress import SILENT, Progress
from drafthead.run_dir import locked

SELF_WRITTEN_SAMPLES = 2000
LESS_MEMORY = "Lower data.batch_size, or set data.features=live, target.device_map or data.server."


@dataclass(frozen=True)
class PreparedData:
    train: PreparedDataset
    validation: PreparedDataset
    hidden_states: HiddenStateSource  # of both
    counts: Counts  # of the training set
    history: History  # of a drafter that has been trained on it


def prepare_data(plan: RunContext, force: bool = False, progress: Progress = SILENT) -> PreparedData:
    with locked(plan.recipe.output), if_out_of_memory("preparing the data", LESS_MEMORY):
        folder = claim_folder(plan, force, progress)
        _require_shared(folder, folder.settings())
        if plan.note:
            progress.note(plan.note)
        counts, history, cached = plan.target.on_holders(lambda: _prepare(plan, folder, progress))
    hidden_states = CachedHiddenStates(plan) if cached else LiveHiddenStates(plan)
    train = PreparedDataset(folder.shards("train"), hidden_states)
    validation = PreparedDataset(folder.shards("validation"), hidden_states)
    _require_shared(folder, [train.lengths, validation.lengths])
    return PreparedData(train, validation, hidden_states, counts, history)


def _prepare(plan: RunContext, folder: DataFolder, progress: Progress) -> tuple[Counts, History, bool]:
    settings, selection, ancestors = plan.recipe.data, plan.selection, plan.selection.ancestors
    if plan.start and not ancestors.is_empty and ranks.is_first():
        write_versioned(inherited_file(plan.start, folder), ancestors.as_json())
    pool, usable, parts = selection.pool, selection.usable, selection.split
    skipped = selection.skipped + Skipped()  # a copy, as the plan may be used again
    if not settings.sources:
        pool = _own_prompts(plan, folder, progress)
        usable = selection.splitter.usable(pool, skipped)
        parts = selection.splitter.split(pool, usable, settings, skipped, seen_in(pool, ancestors))
    _explain_split(plan, parts, progress)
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
    most_rows = sum(pool.most_tokens(job.indices, settings) for job in jobs)
    write_shards(plan, pool, jobs, keeps_written_features(plan, folder, most_rows), progress)
    counts, checked = map(folder.counts, folder.PARTS)
    counts = Counts.of(skipped) + counts
    if not counts.samples:
        raise InputError(f"Nothing is left to train on ({counts.left_out})", "Change that setting, or give other data.")
    if refusal := selection.refusal_after(Losses.counted(counts, len(parts.train))):
        raise refusal
    if checked.skipped:
        progress.note(f"Skipped in validation: {checked.left_out}.")
    history = History.of_pool(pool, usable, parts.train) | ancestors
    return counts, history, cache_features(plan, folder, progress)


def _explain_split(plan: RunContext, parts: Split, progress: Progress) -> None:
    """Say why a measured set is missing, or cannot be trusted."""
    settings, selection, init = plan.recipe.data, plan.selection, plan.recipe.drafter.init
    missing = ["validation"] * (settings.validation_samples != 0 and not len(parts.validation))
    missing += ["held-out"] * (bool(settings.sources) and settings.held_out_samples != 0 and not len(parts.held_out))
    if missing:
        prompts = "different prompts" if selection.ancestors.is_empty else f"prompts that {init} was not trained on"
        progress.note(f"There is no {' and no '.join(missing)} set, as the data has too few {prompts}.")
    if plan.recipe.eval.prompts and not selection.ancestors.is_empty:
        evaluation = selection.splitter.evaluation
        if count := selection.ancestors.search(Texts.of(evaluation), evaluation)[0].sum():
            progress.note(f"{init} was trained on {count} prompts of eval.prompts. The evaluation will count them.")


def _require_shared(folder: DataFolder, seen: object) -> None:
    if len(set(ranks.gather([digest(seen)]))) > 1:
        raise InputError(f"The ranks see different files in {folder.root}", "Put `output` on a disk that all share.")


def _own_prompts(plan: RunContext, folder: DataFolder, progress: Progress) -> Pool:
    settings, selection, ancestors = plan.recipe.data, plan.selection, plan.selection.ancestors
    if ranks.is_first() and not folder.written_prompts.exists():
        samples, seeds = settings.max_samples or SELF_WRITTEN_SAMPLES, selection.pool.read(selection.usable)
        count = samples + measured_count(settings.validation_samples, samples)
        # With its ancestors' seed, it would write their prompts again, and leave none to validate on.
        seed_offset = 0 if ancestors.is_empty else int(ancestors.fingerprint, 16)
        seeded = settings.changed(seed=settings.seed + seed_offset)
        prompts = write_prompts(plan.target.whole(), plan.chat, seeds, count, seeded, progress)
        is_measured = selection.splitter.asks_evaluation_prompt(Pool.of_conversations(prompts, settings))
        write_prompts_file(folder.written_prompts, list(compress(prompts, ~is_measured)))
    ranks.wait()
    pool = Pool.of_conversations(read_conversations(folder.written_prompts), settings)
    if shared := selection.splitter.asks_evaluation_prompt(pool).sum():
        raise InputError(
            f"{shared} prompts of eval.prompts are already training data in {folder.written_prompts}",
            "Pass output=ANOTHER_FOLDER, where they will be left out, or evaluate on other prompts.",
        )
    return pool
