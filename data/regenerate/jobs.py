"""Write the shards that are missing: with the target's replies, a server's, or the data's own."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch

from drafthead.data.context import RunContext
from drafthead.data.output_dir import trained_with
from drafthead.data.regenerate.author import AUTHOR, author_key
from drafthead.data.regenerate.journal import Journal, JournaledGenerator
from drafthead.data.regenerate.local import LocalGenerator
from drafthead.data.regenerate.served_model import identify, immediate_stop
from drafthead.data.regenerate.server import Server
from drafthead.data.regenerate.turns import TOO_SHORT, Dialogue, ReplyGenerator, answer, is_fault, written_turns
from drafthead.data.shards import Counts, DataFolder, Shard
from drafthead.data.skipped import Skipped
from drafthead.data.splits.pool import Indices, Pool
from drafthead.errors import InputError
from drafthead.models import ranks
from drafthead.progress import Progress
from drafthead.run_dir import RunFolder


class Job(NamedTuple):
    shard: Shard
    indices: Indices  # of its conversations in the pool
    measured: bool  # only text that the loaded target wrote has an acceptance length


def write_shards(plan: RunContext, pool: Pool, jobs: Sequence[Job], keep_features: bool, progress: Progress) -> None:
    """It stops as soon as it is sure that too many conversations cannot be used."""
    settings = plan.recipe.data
    if ranks.is_first():
        _ask_again(plan, pool, jobs, progress)
    ranks.wait()
    served = [job for job in jobs if settings.regenerate and settings.server and not job.measured]
    written = [job for job in jobs if job.measured or (settings.regenerate and not settings.server)]
    kept = [job for job in jobs if not (job.measured or settings.regenerate)]
    # All ranks look before any writes, and so agree on what is missing.
    kept = [job for job in kept if not job.shard.done]
    if not _hold_only_empty_replies(served):
        served = [job for job in served if not job.shard.done]
    begun = {job.shard: job for job in written if job.shard.journal.exists() and not job.shard.done}  # by a server
    groups = _unfinished_groups([job for job in written if job.shard not in begun], plan.target.ends.device)
    ranks.wait()
    served = served if ranks.is_first() else []  # it only waits for the server, and one rank is enough for that
    own_kept, own_begun, own_groups = ranks.share(kept), ranks.share(list(begun.values())), ranks.share(groups)
    if total := sum(len(job.indices) for job in chain(served, own_kept, own_begun, *own_groups)):
        with progress.task("Writing replies" if settings.regenerate else "Tokenizing", total) as advance:
            write = partial(_write, plan, pool, lambda done: advance(done, ""))
            write_group = partial(_write_group, plan, pool, lambda done: advance(done, ""), keep_features)
            with closing(_write_by_server(plan, served, write, progress)) as by_server:
                tokenized = (write(job, None) for job in own_kept)
                continued = (write(job, _continuing_writer(plan, job)) for job in own_begun)
                by_target = chain.from_iterable(map(write_group, own_groups))
                _require_usable(chain(by_server, tokenized, continued, by_target), jobs, settings.max_unusable)
    ranks.wait()
    _require_usable(jobs, jobs, settings.max_unusable)


def shards_per_group(device: torch.device) -> int:
    """Return how many shards at most share one continuous batch.

    The batch drains at the end of each group, which costs a GPU more than a CPU. On a CPU, a stop costs a group.
    """
    return 2 if device.type == "cpu" else 16


def _ask_again(plan: RunContext, pool: Pool, jobs: Sequence[Job], progress: Progress) -> None:
    """Ask for the replies that a server refused or left empty, unless a training already rests on the data."""
    gaps = [job for job in jobs if job.shard.may_gain_replies]
    if not gaps or trained_with(RunFolder(plan.recipe.output)) is not None:
        return
    with progress.task("Asking again for missing replies", sum(len(job.indices) for job in gaps)) as advance:
        write = partial(_write, plan, pool, lambda done: advance(done, ""))
        if plan.recipe.data.server is None:
            for job in gaps:
                write(job, _continuing_writer(plan, job))
            return
        try:
            list(_write_by_server(plan, gaps, write, progress))
        except InputError as error:  # the data can be used as it is, so the server may have been shut down
            progress.note(f"The missing replies stay missing: {error.cause}.")


def _hold_only_empty_replies(jobs: Sequence[Job]) -> bool:
    """Return whether a server's empty replies left nothing to train on. It is asked again then."""
    if not all(job.shard.done for job in jobs):
        return False
    counts = sum((job.shard.counts() for job in jobs), Counts())
    return not counts.samples and TOO_SHORT in counts.skipped


def _continuing_writer(plan: RunContext, job: Job) -> ReplyGenerator:
    settings = plan.recipe.data
    writer = LocalGenerator(plan.target.whole(), plan.recipe.generation, settings.seed, settings.batch_size)
    return JournaledGenerator(writer, Journal(job.shard.journal))


def _unfinished_groups(jobs: Sequence[Job], device: torch.device) -> list[Sequence[Job]]:
    """Cut the jobs into even groups, of which every rank gets as many, and return those that have work left.

    Rounding depends on which rows share a step. So a CPU runs a stopped group again from its start, which gives the
    very numbers of an uninterrupted run. A GPU cannot repeat its rounding anyway, and runs only what is missing.
    """
    if device.type != "cpu":
        jobs = [job for job in jobs if not job.shard.done]
    count = ranks.count() * math.ceil(len(jobs) / ranks.count() / shards_per_group(device))
    groups = (jobs[len(jobs) * i // count : len(jobs) * (i + 1) // count] for i in range(count))
    return [group for group in groups if not all(job.shard.done for job in group)]


def _require_usable(written: Iterable[Job], jobs: Sequence[Job], max_unusable: float) -> None:
    total, left_out = sum(len(job.indices) for job in jobs if not job.measured), Skipped()
    for job in written:
        left_out += Skipped() if job.measured else job.shard.counts().left_out
        faults = Counter({reason: count for reason, count in left_out.counts.items() if is_fault(reason)})
        if faults.total() > max_unusable * total:
            for other in jobs if ranks.is_first() else ():
                other.shard.reopen_if_refused()
            raise InputError(
                f"At least {faults.total()} of {total} conversations cannot be used: "
                f"{Skipped(faults, left_out.places)}",
                "Mend that, or go on without them: data.max_unusable=1.",
            )


def _write_group(
    plan: RunContext, pool: Pool, advance: Callable[[float], None], keep_features: bool, jobs: Sequence[Job]
) -> Iterator[Job]:
    """Have the target answer several shards in one continuous batch, and store each as soon as it is whole.

    A shard that was stored before stays as it is.
    """
    settings, taps = plan.recipe.data, plan.drafter.taps if keep_features else None
    writer = LocalGenerator(plan.target.whole(), plan.recipe.generation, settings.seed, settings.batch_size, taps)
    unfinished = [(job, [Dialogue(found, job.measured) for found in pool.read(job.indices)]) for job in jobs]
    dialogues = [dialogue for _, own in unfinished for dialogue in own]
    each = len(dialogues) / sum(len(dialogue.conversation.answer_indices) for dialogue in dialogues)

    def store_finished() -> Iterator[Job]:
        for job, own in list(unfinished):
            if all(dialogue.done for dialogue in own):
                unfinished[:] = [other for other in unfinished if other[0] is not job]
                if not job.shard.done:
                    job.shard.write(own)
                for dialogue in own:
                    dialogue.features.clear()
                yield job

    for i, _, request, reply in written_turns(dialogues, plan.chat, writer, settings, lambda n: advance(n * each)):
        dialogues[i].add(request.prompt, reply)
        yield from store_finished()
    yield from store_finished()


def _write(
    plan: RunContext, pool: Pool, advance: Callable[[float], None], job: Job, author: ReplyGenerator | None
) -> Job:
    conversations, settings = pool.read(job.indices), plan.recipe.data
    each = len(conversations) / sum(len(found.answer_indices) for found in conversations)
    dialogues = answer(conversations, plan.chat, author, settings, lambda n: advance(n * each))
    tokens = sum(len(document) for dialogue in dialogues for document in dialogue.documents)
    if not (job.shard.done and job.shard.counts().tokens == tokens):  # writing it again would cost its features
        job.shard.write(dialogues)
    return job


def _has_unknown_author(plan: RunContext) -> bool:
    """Return whether the first release began the data. It names no author, and so goes on with its server's model."""
    return DataFolder(plan.target.folder).counts("train").written_tokens is None


def _write_by_server(
    plan: RunContext, jobs: Sequence[Job], write: Callable[[Job, ReplyGenerator], Job], progress: Progress
) -> Generator[Job, None, None]:
    settings = plan.recipe.data
    if not (jobs and settings.server):
        return
    model = identify(plan.recipe, settings.server, plan.chat, plan.target.whole)
    asked, stop = settings.server.changed(model=model.listed.name), partial(immediate_stop, plan.target.whole())
    server = Server(asked, plan.recipe.generation, settings.seed, plan.chat, stop)
    if model.key != author_key(plan.settings) and not _has_unknown_author(plan):
        begun_by = plan.settings.get(AUTHOR, "the target")
        raise server.error(
            f"serves, as `{model.listed.name}`, another model than {begun_by}, with which this data was begun",
            "Serve that one again. To start anew with this one, name it in data.server.model or pass another output.",
        )
    # Several shards at once, so that the server stays full while the last replies of one come in.
    threads = ThreadPoolExecutor(2 + 2 * settings.server.concurrency // settings.batch_size)
    try:
        with server:
            progress.note(server.note)
            if not model.is_target:
                progress.note(f"{model.public_name} is not the target: {model.evidence}. Acceptance may be lower.")
            started = [
                threads.submit(lambda job: write(job, server.writer(job.shard.journal, model.key)), job) for job in jobs
            ]
            yield from (finished.result() for finished in as_completed(started))
    finally:
        threads.shutdown(cancel_futures=True)
        if server.refusal:
            progress.note(f"{server.refusal}.")
