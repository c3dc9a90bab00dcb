"""The data stage: split the conversations, write their replies into shards, and make the hidden states ready.

Each shard is written whole, by one rank, so a second run does only what is missing.
"""

import time
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from drafthead.data.chat.conversation import Conversation
from drafthead.data.context import RunContext, inherited_history_file
from drafthead.data.dataset import PreparedDataset
from drafthead.data.hidden_states.choice import prepare_source, should_cache_while_generating
from drafthead.data.hidden_states.source import HiddenStateSource
from drafthead.data.output_dir import prepare_output_dir
from drafthead.data.reader import read_conversations
from drafthead.data.regenerate.jobs import ShardJob, write_shards
from drafthead.data.regenerate.magpie import Magpie
from drafthead.data.regenerate.own_prompts import write_prompts
from drafthead.data.shards import Counts, DataFolder, write_prompts_file
from drafthead.data.skipped import Skipped
from drafthead.data.splits.duplicates import TextTable
from drafthead.data.splits.history import History
from drafthead.data.splits.lengths import LengthLosses
from drafthead.data.splits.pool import Indices, Pool
from drafthead.data.splits.selection import seen_by_ancestors
from drafthead.data.splits.splitter import Split, measured_count
from drafthead.errors import InputError
from drafthead.files import digest, write_versioned
from drafthead.models import ranks
from drafthead.models.device import explaining_out_of_memory
from drafthead.progress import SILENT, Progress
from drafthead.run_dir import locked

SELF_WRITTEN_SAMPLES = 2000  # the training prompts that a run makes if there is no source and no data.max_samples
LESS_MEMORY = "Lower data.batch_size, or set data.features=live, target.device_map or data.server."


@dataclass(frozen=True, kw_only=True)
class PreparedData:
    """The result of the data stage, which is what training reads."""

    train: PreparedDataset
    validation: PreparedDataset
    hidden_states: HiddenStateSource  # of both datasets
    counts: Counts  # of the training set
    history: History  # the prompts that a drafter has seen once it is trained on this
    written_replies: int = 0  # by this call. The others were stored already


def prepare_data(context: RunContext, force: bool = False, progress: Progress = SILENT) -> PreparedData:
    """Prepare the run's data in its output folder, or finish doing so, and return it. All ranks must call this.

    `force` allows setting aside a training that was made from other data.
    """
    with locked(context.recipe.output), explaining_out_of_memory("preparing the data", LESS_MEMORY):
        folder = prepare_output_dir(context, force, progress)
        _require_shared_disk(folder, contents=folder.settings())
        if ranks.is_first():
            context.selection.parsed.keep_in(folder.root)
        if context.note:
            progress.note(context.note)
        written = context.target.run_with_whole_target(lambda: _write_data(context, folder, progress))
    hidden_states = written.source_class(context)
    train = PreparedDataset(folder.shards("train"), hidden_states)
    validation = PreparedDataset(folder.shards("validation"), hidden_states)
    _require_shared_disk(folder, contents=[train.lengths, validation.lengths])
    return PreparedData(
        train=train,
        validation=validation,
        hidden_states=hidden_states,
        counts=written.counts,
        history=written.history,
        written_replies=written.num_replies,
    )


class _WrittenData(NamedTuple):
    """What the ranks that hold the target tell the others. It is pickled, so it holds a source's class."""

    counts: Counts
    history: History
    source_class: type[HiddenStateSource]
    num_replies: int


class _SplitPool(NamedTuple):
    """The conversations of a run, and what becomes of each."""

    pool: Pool
    usable: Indices
    split: Split
    skipped: Skipped


def _write_data(context: RunContext, folder: DataFolder, progress: Progress) -> _WrittenData:
    settings = context.recipe.data
    selection = context.selection
    ancestors = selection.ancestors
    if context.init_drafter and not ancestors.is_empty and ranks.is_first():
        write_versioned(inherited_history_file(context.init_drafter, folder), ancestors.as_json())

    conversations = _conversations(context, folder, progress)
    pool = conversations.pool
    split = conversations.split
    _note_missing_splits(context, split, progress)
    _note_trained_evaluation_prompts(context, progress)
    _note_source_shares(context, pool, split, progress)
    for path, indices in [(folder.held_out, split.held_out), (folder.validation, split.validation)]:
        if len(indices) and ranks.is_first():
            write_prompts_file(path, pool.read(indices))

    jobs = _jobs_of(context, folder, conversations)
    max_rows = sum(pool.most_tokens(job.indices, settings) for job in jobs)
    keep_features = should_cache_while_generating(context, folder, max_rows)
    started = time.monotonic()
    new_replies = write_shards(context, pool, jobs, keep_features=keep_features, progress=progress)
    counts = _checked_counts(context, folder, conversations, progress)
    source_class = prepare_source(context, folder, progress)
    if new_replies.tokens and settings.regenerate and ranks.is_first():
        context.reply_store().add_timing(context.reply_conditions, new_replies.tokens, time.monotonic() - started)

    return _WrittenData(
        counts=counts,
        history=History.of_pool(pool, conversations.usable, split.train) | ancestors,
        source_class=source_class,
        num_replies=new_replies.number,
    )


def planned_shards(context: RunContext) -> tuple[Pool, list[ShardJob]]:
    """Return the conversations of data that has been prepared, and which of them each shard was made from."""
    folder = DataFolder(context.target.folder)
    conversations = _conversations(context, folder, SILENT)
    return conversations.pool, _jobs_of(context, folder, conversations)


def _conversations(context: RunContext, folder: DataFolder, progress: Progress) -> _SplitPool:
    if not context.recipe.data.sources:
        return _self_written_conversations(context, folder, progress)
    selection = context.selection
    return _SplitPool(selection.pool, selection.usable, selection.split, selection.skipped)


def _jobs_of(context: RunContext, folder: DataFolder, conversations: _SplitPool) -> list[ShardJob]:
    pool, split = conversations.pool, conversations.split
    shard_size = context.settings["data.batch_size"]
    jobs = _shard_jobs(folder, "train", pool, indices=split.train, shard_size=shard_size)
    return jobs + _shard_jobs(folder, "validation", pool, indices=split.validation, shard_size=shard_size)


def _shard_jobs(folder: DataFolder, split: str, pool: Pool, *, indices: Indices, shard_size: int) -> list[ShardJob]:
    """Cut a split into shards of prompts of similar length, which batch well."""
    by_length = indices[pool.rows["opening"][indices].argsort(kind="stable")]
    jobs = []
    for number, start in enumerate(range(0, len(by_length), shard_size)):
        shard = folder.shard(split, number)
        jobs.append(ShardJob(shard, by_length[start : start + shard_size], measured=split == "validation"))
    return jobs


def _checked_counts(context: RunContext, folder: DataFolder, conversations: _SplitPool, progress: Progress) -> Counts:
    """Return the counts of the written training set, or raise if too little of it is left."""
    counts = Counts.of(conversations.skipped) + folder.counts("train")
    if not counts.samples:
        raise InputError(f"Nothing is left to train on ({counts.left_out})", "Change that setting, or give other data.")
    losses = LengthLosses.counted(counts, len(conversations.split.train))
    if refusal := context.selection.refusal_after(losses):
        raise refusal
    validation_counts = folder.counts("validation")
    if validation_counts.skipped:
        progress.note(f"Skipped in validation: {validation_counts.left_out}.")
    return counts


def _self_written_conversations(context: RunContext, folder: DataFolder, progress: Progress) -> _SplitPool:
    """Return the prompts of a run that has no sources. They are made once, and later starts read them."""
    settings = context.recipe.data
    selection = context.selection
    if ranks.is_first() and not folder.written_prompts.exists():
        write_prompts_file(folder.written_prompts, _generate_prompts(context, progress))
    ranks.wait()
    pool = Pool.of_conversations(read_conversations(folder.written_prompts), settings)
    if num_shared := selection.splitter.asks_evaluation_prompt(pool).sum():
        raise InputError(
            f"{num_shared} prompts of eval.prompts are already training data in {folder.written_prompts}",
            "Pass output=ANOTHER_FOLDER, where they will be left out, or evaluate on other prompts.",
        )
    skipped = selection.skipped.copy()  # splitting adds to it, and the context may be used again
    usable = selection.splitter.usable(pool, skipped)
    split = selection.splitter.split(pool, usable, settings, skipped, seen_by_ancestors(pool, selection.ancestors))
    return _SplitPool(pool, usable, split, skipped)


def _generate_prompts(context: RunContext, progress: Progress) -> list[Conversation]:
    """Make enough prompts for training and validation, and return those that are not evaluated on."""
    settings = context.recipe.data
    selection = context.selection
    num_train = settings.max_samples or SELF_WRITTEN_SAMPLES
    # With its ancestors' seed, the target would write their prompts again, and leave none to validate on.
    seed_offset = 0 if selection.ancestors.is_empty else int(selection.ancestors.fingerprint, 16)
    magpie = Magpie(
        context.whole_target(), context.chat, settings.changed(seed=settings.seed + seed_offset), context.reply_store()
    )
    prompts = write_prompts(
        magpie,
        seeds=selection.pool.read(selection.usable),
        count=num_train + measured_count(settings.validation_samples, num_train),
        progress=progress,
    )
    is_evaluated = selection.splitter.asks_evaluation_prompt(Pool.of_conversations(prompts, settings))
    return list(compress(prompts, ~is_evaluated))


def _note_missing_splits(context: RunContext, split: Split, progress: Progress) -> None:
    settings = context.recipe.data
    missing = []
    if settings.validation_samples != 0 and not len(split.validation):
        missing.append("validation")
    if settings.sources and settings.held_out_samples != 0 and not len(split.held_out):
        missing.append("held-out")
    if not missing:
        return
    if context.selection.ancestors.is_empty:
        prompts = "different prompts"
    else:
        prompts = f"prompts that {context.recipe.drafter.init} was not trained on"
    progress.note(f"There is no {' and no '.join(missing)} set, as the data has too few {prompts}.")


def _note_trained_evaluation_prompts(context: RunContext, progress: Progress) -> None:
    ancestors = context.selection.ancestors
    if not context.recipe.eval.prompts or ancestors.is_empty:
        return
    prompts = context.selection.splitter.evaluation
    is_trained_on = ancestors.search(TextTable.of(prompts), prompts).certain
    if count := is_trained_on.sum():
        init = context.recipe.drafter.init
        progress.note(f"{init} was trained on {count} prompts of eval.prompts. The evaluation will count them.")


def _note_source_shares(context: RunContext, pool: Pool, split: Split, progress: Progress) -> None:
    sources = context.recipe.data.sources
    if not any(source.weight for source in sources):
        return
    source_of_row = pool.rows["source"]
    num_taken = np.bincount(source_of_row[split.train], minlength=len(sources))
    num_available = np.bincount(source_of_row, minlength=len(sources))
    shares = [f"{taken:,} of {available:,}" for taken, available in zip(num_taken, num_available, strict=True)]
    progress.note(f"By their weights, and with no repeats, the sources give {', '.join(shares)} conversations.")


def _require_shared_disk(folder: DataFolder, contents: object) -> None:
    """Raise unless every rank has read the same contents from the folder."""
    if len(set(ranks.gather([digest(contents)]))) > 1:
        raise InputError(f"The ranks see different files in {folder.root}", "Put `output` on a disk that all share.")
