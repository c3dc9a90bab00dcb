"""How much text a run will train on: counted if its data is prepared, and otherwise estimated from a sample."""

from statistics import fmean
from typing import NamedTuple

import numpy as np

from drafthead.configs.loader import is_saved_recipe, read_recipe
from drafthead.configs.schema import Recipe
from drafthead.data.prepare import SELF_WRITTEN_SAMPLES
from drafthead.data.regenerate.own_prompts import example_prompts
from drafthead.data.regenerate.turns import SHORTEST_REPLY
from drafthead.data.shards import Counts, DataFolder
from drafthead.data.splits.lengths import Length, LengthLosses
from drafthead.data.splits.selection import Selection
from drafthead.data.splits.splitter import measured_count
from drafthead.errors import InputError
from drafthead.run_dir import RunFolder

# A plan reads this many conversations of each source beyond data.max_samples, for the measured sets and for repeats.
READ_BEYOND = 10_000


class Workload(NamedTuple):
    """The amount of text in a run."""

    train: Counts
    validation: Counts
    longest: int  # the tokens of the longest document
    mean_turns: float  # the replies in a conversation
    basis: str  # how these figures are known, in words
    too_long: int = 0  # the conversations that lose some or all of their turns to data.max_length
    note: str | None = None  # why the run would stop for those losses, or might


class _ExpectedLengths(NamedTuple):
    """The tokens that one sampled conversation is expected to have in the prepared data."""

    prompt_tokens: int
    written_reply_tokens: int  # if the target writes the replies, as it always does for validation
    trained_reply_tokens: int
    max_tokens: int  # of the whole document, if every reply reaches its limit
    num_turns: int


def read_limit(recipe: Recipe) -> int | None:
    """Return how many conversations of each source a plan reads, or None for all of them.

    All are needed to recognise the work that a run has stored.
    """
    if recipe.data.max_samples is None or is_saved_recipe(RunFolder(recipe.output).recipe):
        return None
    return recipe.data.max_samples + READ_BEYOND


def measure_workload(selection: Selection, reply_tokens: int | None = None) -> Workload:
    """Return the text that a run will train on. `reply_tokens` is the mean length of a reply that the target writes."""
    data = selection.recipe.data
    refusal = selection.refusal()
    note = None
    if workload := _counted_workload(selection):
        num_conversations = len(selection.survey.indices) if data.sources else workload.train.samples
        losses = LengthLosses.counted(workload.train, num_conversations)
        refusal = refusal or selection.refusal_after(losses)
    else:
        mean_reply = min(reply_tokens or data.max_new_tokens, data.max_new_tokens)
        workload = _estimated_workload(selection, mean_reply)
        losses = selection.survey.losses(data.max_length)
        note = _later_turns_warning(selection, mean_reply)
    if refusal:
        note = f"The run would be refused. {refusal}"
    return workload._replace(too_long=losses.conversations, note=note)


def _later_turns_warning(selection: Selection, mean_reply: int) -> str | None:
    """Return a warning if replies of this length would leave too little room for the turns after them."""
    data = selection.recipe.data
    if not data.regenerate:
        return None
    lost_share = selection.survey.crowded_out(data.max_length, mean_reply)
    if lost_share <= data.max_unusable:
        return None
    return (
        f"If replies take {mean_reply:,} tokens, later turns do not fit data.max_length. That would lose "
        f"{lost_share:.0%} of the data, which is more than data.max_unusable, and the run would stop once the replies "
        "are written."
    )


def _counted_workload(selection: Selection) -> Workload | None:
    """Return the workload of the prepared data in the run folder, or None if it has none with these settings."""
    run = RunFolder(selection.recipe.output)
    folder = DataFolder(run.data)
    if not (folder.shards("validation") and is_saved_recipe(run.recipe)):
        return None
    train = folder.counts("train")
    validation = folder.counts("validation")
    if not (train.samples and _has_same_text(run, selection)):
        return None
    lengths = [length for shard in folder.shards("train") for length in shard.lengths().tolist()]
    num_turns = sum(len(shard.prompt_keys()) for shard in folder.shards("validation"))
    return Workload(
        train=train,
        validation=validation,
        longest=max(lengths),
        mean_turns=num_turns / max(1, validation.samples),
        basis=f"counted in {folder.root}",
    )


def _has_same_text(run: RunFolder, selection: Selection) -> bool:
    """Return whether the run's data was made as this one would be. A plan knows the target only by its name."""
    stored = DataFolder(run.data).settings() or {}
    for key, value in selection.settings.items():
        if key != "data.batch_size" and stored.get(key) != value:
            return False
    return read_recipe(run.recipe).target.model == selection.recipe.target.model


def _estimated_workload(selection: Selection, mean_reply: int) -> Workload:
    data = selection.recipe.data
    sampled = _sampled_lengths(selection)
    usable = _expected_lengths(selection, sampled, mean_reply)
    if not any(lengths.trained_reply_tokens for lengths in usable):
        raise selection.refusal() or InputError(
            "No sampled conversation has a reply to train on",
            "Raise data.max_length; and with data.regenerate=false, give data that has answers.",
        )
    if data.sources:
        num_train = round(len(selection.split.train) * len(usable) / len(selection.survey.lengths))
        num_validation = len(selection.split.validation)
    else:
        num_train = data.max_samples or SELF_WRITTEN_SAMPLES
        num_validation = measured_count(data.validation_samples, num_train)
    mean_prompt = fmean(lengths.prompt_tokens for lengths in usable)
    mean_trained = fmean(lengths.trained_reply_tokens for lengths in usable)
    mean_written = fmean(lengths.written_reply_tokens for lengths in usable)
    return Workload(
        train=_counts(num_train, prompt_tokens=mean_prompt, reply_tokens=mean_trained),
        validation=_counts(num_validation, prompt_tokens=mean_prompt, reply_tokens=mean_written),
        longest=max(lengths.max_tokens for lengths in usable),
        mean_turns=fmean(lengths.num_turns for lengths in usable),
        basis=_describe_estimate(selection, len(sampled), mean_reply),
    )


def _expected_lengths(selection: Selection, sampled: list[Length], mean_reply: int) -> list[_ExpectedLengths]:
    """Return the lengths of each sampled conversation that leaves room for a reply."""
    data = selection.recipe.data
    usable = []
    for conversation in sampled:
        room = data.max_length - conversation.prompts
        if room < SHORTEST_REPLY:
            continue
        num_turns = len(conversation.answers)
        written_tokens = min(num_turns * mean_reply, room)
        if data.regenerate:
            trained_tokens = written_tokens
            max_reply_tokens = min(num_turns * data.max_new_tokens, room)
        else:
            trained_tokens = min(sum(conversation.answers), room)
            max_reply_tokens = trained_tokens
        lengths = _ExpectedLengths(
            prompt_tokens=conversation.prompts,
            written_reply_tokens=written_tokens,
            trained_reply_tokens=trained_tokens,
            max_tokens=conversation.prompts + max_reply_tokens,
            num_turns=num_turns,
        )
        usable.append(lengths)
    return usable


def _sampled_lengths(selection: Selection) -> list[Length]:
    """Return the lengths of conversations like the run's: some of its sources', or else of those that it will make."""
    if selection.recipe.data.sources:
        return selection.survey.lengths
    examples = example_prompts(selection.pool.read(selection.usable))
    return [selection.survey.token_counter.measure(conversation) for conversation in examples]


def _counts(num_samples: int, prompt_tokens: float, reply_tokens: float) -> Counts:
    return Counts(
        samples=num_samples,
        tokens=round(num_samples * (prompt_tokens + reply_tokens)),
        supervised_tokens=round(num_samples * reply_tokens),
    )


def _describe_estimate(selection: Selection, num_sampled: int, mean_reply: int) -> str:
    data = selection.recipe.data
    unit = "tokens" if selection.survey.token_counter.tokenizer else "characters"
    basis = f"estimated from the {unit} of {num_sampled:,} conversations"
    limit = read_limit(selection.recipe)
    conversations_by_source = np.bincount(selection.pool.rows["source"]).tolist()
    if limit in conversations_by_source:
        basis += f" among the first {limit:,} of each source"
    if data.regenerate:
        basis += f", with replies of {mean_reply:,} tokens"
        if mean_reply == data.max_new_tokens:
            basis += " (their limit, so this is an upper bound: --reply-tokens sets the mean)"
    return basis
