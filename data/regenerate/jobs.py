"""Write the shards that are missing: with the target's replies, a server's, or the answers in the data."""

import math
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import torch

from drafthead.configs.sections.data import ServerSettings
from drafthead.configs.stored_keys import AUTHOR_NAME_KEY
from drafthead.data.chat.conversation import Conversation
from drafthead.data.context import RunContext
from drafthead.data.output_dir import trained_settings
from drafthead.data.regenerate.author import author_id
from drafthead.data.regenerate.journal import LOADED, TARGET_AUTHOR
from drafthead.data.regenerate.journaled import JournaledGenerator
from drafthead.data.regenerate.local import LocalGenerator, OnProgress
from drafthead.data.regenerate.served_model import ServedModel, identify_model, immediate_stop
from drafthead.data.regenerate.server import Server
from drafthead.data.regenerate.store import ReplyStore
from drafthead.data.regenerate.turns import (
    TOO_SHORT,
    Dialogue,
    ReplyGenerator,
    answer_conversations,
    is_fault,
    written_turns,
)
from drafthead.data.shards import Counts, DataFolder, Shard
from drafthead.data.skipped import Skipped
from drafthead.data.splits.pool import Indices, Pool
from drafthead.data.states_server.remote_target import RemoteTarget
from drafthead.errors import InputError
from drafthead.files import digest
from drafthead.models import ranks
from drafthead.progress import Advance, Progress
from drafthead.run_dir import RunFolder


class ShardJob(NamedTuple):
    """A shard, and the conversations that go into it."""

    shard: Shard
    indices: Indices  # of its conversations in the pool
    measured: bool  # its acceptance length is measured, so the target itself must write all its replies


class NewReplies(NamedTuple):
    """How many replies had to be written, as the store lacked them, and how many tokens those have."""

    number: int
    tokens: int


def write_shards(
    context: RunContext, pool: Pool, jobs: Sequence[ShardJob], *, keep_features: bool, progress: Progress
) -> NewReplies:
    """Write every shard that is not done, sharing the work among the ranks.

    Raise `InputError` as soon as it is certain that too many conversations cannot be used.
    """
    settings = context.recipe.data
    store = context.reply_store()
    if ranks.is_first():
        _ask_again_for_refused_replies(context, store, pool, jobs, progress)
    ranks.wait()
    work = _work_of_this_rank(context, jobs)
    if work.num_conversations:
        title = "Writing replies" if settings.regenerate else "Tokenizing"
        with progress.task(title, work.num_conversations) as advance:
            writer = _ShardWriter(context, store, pool, progress, advance)
            with (
                closing(writer.write_by_server(work.by_server, keep_features)) as written_by_server,
                closing(writer.write_by_target(work.groups_by_target, keep_features)) as written_by_target,
            ):
                # All of this is lazy, so that each shard is checked before the next is written.
                written = chain(written_by_server, map(writer.tokenize, work.to_tokenize), written_by_target)
                _require_usable(written, jobs, settings.max_unusable)
    num_replies, num_tokens = map(sum, zip(*ranks.gather([store.added()]), strict=True))
    _require_usable(jobs, jobs, settings.max_unusable)
    return NewReplies(num_replies, num_tokens)


def shards_per_group(device: torch.device) -> int:
    """Return how many shards at most share one continuous batch.

    The batch drains at the end of each group, which costs a GPU more than a CPU.
    """
    return 2 if device.type == "cpu" else 16


@dataclass(frozen=True)
class _Work:
    """The shards that one rank must write, by where their replies come from."""

    by_server: Sequence[ShardJob]
    to_tokenize: Sequence[ShardJob]  # they keep the answers in the data
    groups_by_target: Sequence[Sequence[ShardJob]]

    @property
    def num_conversations(self) -> int:
        jobs = chain(self.by_server, self.to_tokenize, *self.groups_by_target)
        return sum(len(job.indices) for job in jobs)


def _work_of_this_rank(context: RunContext, jobs: Sequence[ShardJob]) -> _Work:
    """Return this rank's share of the unfinished jobs. All ranks must call this together."""
    settings = context.recipe.data
    by_server = []
    to_tokenize = []
    by_target = []
    for job in jobs:
        if not job.measured and not settings.regenerate:
            to_tokenize.append(job)
        elif context.remote_target or (not job.measured and settings.server):
            by_server.append(job)
        else:
            by_target.append(job)
    to_tokenize = _unfinished(to_tokenize)
    if not _hold_only_empty_replies(by_server):
        by_server = _unfinished(by_server)
    groups = _groups(_unfinished(by_target), context.target.embed_head.device)
    ranks.wait()  # all ranks look before any writes, and so agree on what is missing
    return _Work(
        by_server=by_server if ranks.is_first() else [],  # one rank is enough to wait for a server
        to_tokenize=ranks.share(to_tokenize),
        groups_by_target=ranks.share(groups),
    )


def _unfinished(jobs: Sequence[ShardJob]) -> list[ShardJob]:
    return [job for job in jobs if not job.shard.done]


def _hold_only_empty_replies(jobs: Sequence[ShardJob]) -> bool:
    """Return whether the shards are done, but a server's empty replies left nothing in them to train on."""
    if _unfinished(jobs):
        return False
    counts = sum((job.shard.counts() for job in jobs), Counts())
    return not counts.samples and TOO_SHORT in counts.skipped


def _groups(jobs: Sequence[ShardJob], device: torch.device) -> list[Sequence[ShardJob]]:
    """Cut the jobs into even groups, of which every rank gets as many."""
    if not jobs:
        return []
    groups_per_rank = math.ceil(len(jobs) / ranks.count() / shards_per_group(device))
    num_groups = ranks.count() * groups_per_rank
    boundaries = [len(jobs) * i // num_groups for i in range(num_groups + 1)]
    groups = [jobs[start:stop] for start, stop in pairwise(boundaries)]
    return [group for group in groups if group]


def _ask_again_for_refused_replies(
    context: RunContext, store: ReplyStore, pool: Pool, jobs: Sequence[ShardJob], progress: Progress
) -> None:
    """Ask for the replies that a server refused or left empty, unless a training already rests on the data."""
    incomplete = [job for job in jobs if job.shard.may_gain_replies]
    if not incomplete or trained_settings(RunFolder(context.recipe.output)) is not None:
        return
    num_conversations = sum(len(job.indices) for job in incomplete)
    with progress.task("Asking again for missing replies", num_conversations) as advance:
        writer = _ShardWriter(context, store, pool, progress, advance)
        if context.recipe.data.server is None:
            for job in incomplete:
                writer.finish_by_target(job)
            return
        try:
            list(writer.write_by_server(incomplete, keep_features=False))
        except InputError as error:  # the data can be used as it is, so the server may have been shut down
            progress.note(f"The missing replies stay missing: {error.cause}.")


def _require_usable(written: Iterable[ShardJob], all_jobs: Sequence[ShardJob], max_unusable: float) -> None:
    """Go through the written shards, and raise once their faults exceed `max_unusable` of all training data."""
    num_conversations = sum(len(job.indices) for job in all_jobs if not job.measured)
    skipped = Skipped()
    for job in written:
        if job.measured:
            continue
        skipped += job.shard.counts().left_out
        faults = Counter({reason: count for reason, count in skipped.counts.items() if is_fault(reason)})
        if faults.total() > max_unusable * num_conversations:
            _reopen_refused_shards(all_jobs)
            raise InputError(
                f"At least {faults.total()} of {num_conversations} conversations cannot be used: "
                f"{Skipped(faults, skipped.places)}",
                "Fix that, or go on without them: data.max_unusable=1.",
            )


def _reopen_refused_shards(jobs: Sequence[ShardJob]) -> None:
    if ranks.is_first():
        for job in jobs:
            job.shard.reopen_if_refused()


@dataclass(frozen=True)
class _ShardWriter:
    """The four ways to write shards. Each returns or yields a job once its shard is stored."""

    context: RunContext
    store: ReplyStore
    pool: Pool
    progress: Progress
    advance: Advance  # by conversations

    def tokenize(self, job: ShardJob) -> ShardJob:
        """Write a shard with the answers that its conversations already have."""
        return self._write(job, generator=None)

    def finish_by_target(self, job: ShardJob) -> ShardJob:
        """Write a shard again, with the loaded target's replies where a server gave none."""
        return self._write(job, self._target_generator(taps=None))

    def write_by_target(
        self, groups: Sequence[Sequence[ShardJob]], keep_features: bool
    ) -> Generator[ShardJob, None, None]:
        """Have the target answer each group. One that another run is at comes last, so the two share the work."""

        def name_of(group: Sequence[ShardJob]) -> str:
            conversations = [self.pool.rows["content_hash"][job.indices].tolist() for job in group]
            return digest([self.context.settings, conversations])

        with closing(self.store.claims.each(groups, name_of)) as claimed_groups:
            for group in claimed_groups:
                yield from self._write_group(group, keep_features)

    def _write_group(self, jobs: Sequence[ShardJob], keep_features: bool) -> Iterator[ShardJob]:
        """Have the target answer several shards in one continuous batch, and store each as soon as it is whole."""
        taps = self.context.drafter.taps if keep_features else None
        generator = self._target_generator(taps)
        pending: dict[int, list[Dialogue]] = {}  # by the index of their job
        for index, job in enumerate(jobs):
            pending[index] = [Dialogue(conversation, job.measured) for conversation in self.pool.read(job.indices)]
        dialogues = list(chain.from_iterable(pending.values()))

        def store_finished_shards() -> Iterator[ShardJob]:
            for index in list(pending):
                if all(dialogue.done for dialogue in pending[index]):
                    _store_and_free(jobs[index].shard, pending.pop(index))
                    yield jobs[index]

        advance = self._advance_by_turns([dialogue.conversation for dialogue in dialogues])
        for turn in written_turns(dialogues, self.context.chat, generator, self.context.recipe.data, advance):
            dialogues[turn.dialogue_index].add(turn.request.prompt, turn.reply)
            yield from store_finished_shards()
        yield from store_finished_shards()

    def write_by_server(self, jobs: Sequence[ShardJob], keep_features: bool) -> Generator[ShardJob, None, None]:
        """Have the recipe's server answer the shards. Closing the generator abandons the requests in flight."""
        settings = self.context.recipe.data
        if not jobs or settings.server is None:
            return
        # Several shards are open at once, so that the server stays full while the last replies of one come in.
        shard_threads = ThreadPoolExecutor(2 + 2 * settings.server.concurrency // settings.batch_size)
        with ExitStack() as stack:
            stack.callback(shard_threads.shutdown, cancel_futures=True)  # leaving the server releases the running ones
            if remote_target := self.context.remote_target:
                server, author = stack.enter_context(self._server_of_states(remote_target, keep_features))
            else:
                server, author = stack.enter_context(self._server_of_replies(settings.server))

            def write(job: ShardJob) -> ShardJob:
                return self._write(job, server.generator(self.store, author, job.shard.journal))

            try:
                for future in as_completed([shard_threads.submit(write, job) for job in jobs]):
                    yield future.result()
            finally:
                if server.latest_refusal:
                    self.progress.note(f"{server.latest_refusal}.")

    @contextmanager
    def _server_of_states(self, target: RemoteTarget, keep_features: bool) -> Iterator[tuple[Server, str]]:
        """Give the server that runs the target's layers, and the id of its replies' author."""
        recipe = self.context.recipe
        taps = self.context.drafter.taps if keep_features else None
        server = target.connect().for_stage(recipe.generation, recipe.data.seed, taps, num_ranks=1)
        self.progress.note(server.note)
        try:
            yield server, TARGET_AUTHOR
        except BaseException:
            target.disconnect()
            raise

    @contextmanager
    def _server_of_replies(self, settings: ServerSettings) -> Iterator[tuple[Server, str]]:
        """Give a server that the loaded target has compared with itself, and the id of its replies' author."""
        context = self.context
        model = identify_model(context.recipe, settings, context.chat, context.target.whole)
        server = Server(
            settings.changed(model=model.listed.name),
            generation=context.recipe.generation,
            seed=context.recipe.data.seed,
            chat=context.chat,
            immediate_stop=partial(immediate_stop, context.target.whole()),
        )
        self._require_same_author(server, model)
        with server:
            self.progress.note(server.note)
            if not model.is_target:
                self.progress.note(f"{model.public_name} is not the target: {model.evidence}. Acceptance may be lower.")
            yield server, model.stored_author

    def _require_same_author(self, server: Server, model: ServedModel) -> None:
        if model.author_id == author_id(self.context.settings):
            return
        # Data that the first release began names no author, and so goes on with its server's model.
        if DataFolder(self.context.target.folder).counts("train").written_tokens is None:
            return
        first_author = self.context.settings.get(AUTHOR_NAME_KEY, "the target")
        raise server.endpoint.error(
            f"serves, as `{model.listed.name}`, another model than {first_author}, with which this data was begun",
            "Serve that one again. To start anew with this one, name it in data.server.model or pass another output.",
        )

    def _write(self, job: ShardJob, generator: ReplyGenerator | None) -> ShardJob:
        conversations = self.pool.read(job.indices)
        advance = self._advance_by_turns(conversations)
        dialogues = answer_conversations(
            conversations, self.context.chat, generator, self.context.recipe.data, advance, measured=job.measured
        )
        num_tokens = sum(dialogue.num_tokens for dialogue in dialogues)
        is_unchanged = job.shard.done and job.shard.counts().tokens == num_tokens
        if not is_unchanged:  # writing a shard again drops its cached hidden states
            job.shard.write(dialogues)
        return job

    def _target_generator(self, taps: Sequence[int] | None) -> JournaledGenerator:
        recipe = self.context.recipe
        target = self.context.target.whole()
        generator = LocalGenerator(
            target, recipe.generation, seed=recipe.data.seed, batch_size=recipe.data.batch_size, taps=taps
        )
        conditions = self.context.reply_conditions._replace(author=TARGET_AUTHOR)
        return JournaledGenerator(generator, self.store.journal(conditions, LOADED))

    def _advance_by_turns(self, conversations: Sequence[Conversation]) -> OnProgress:
        """Return a callback that takes finished turns of these conversations, for a bar that counts conversations."""
        num_turns = sum(len(conversation.answer_indices) for conversation in conversations)
        conversations_per_turn = len(conversations) / num_turns
        return lambda turns: self.advance(turns * conversations_per_turn, "")


def _store_and_free(shard: Shard, dialogues: Sequence[Dialogue]) -> None:
    """Write a shard, and free its dialogues' hidden states."""
    shard.write(dialogues)
    for dialogue in dialogues:
        dialogue.features.clear()
