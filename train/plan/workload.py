"""How much text a run will train on: counted if its data is prepared, and else estimated from a sample."""

from statistics import fmean
from typing import NamedTuple

import numpy as np

from drafthead.configs.loader import is_saved_recipe, read_recipe
from drafthead.configs.schema import Recipe
from drafthead.data.prepare import SELF_WRITTEN_SAMPLES
from drafthead.data.regenerate.turns import SHORTEST_REPLY
from drafthead.data.shards import Counts, DataFolder
from drafthead.data.splits.lengths import Losses
from drafthead.data.splits.selection import Selection
from drafthead.data.splits.splitter import measured_count
from drafthead.errors import InputError
from drafthead.run_dir import RunFolder

READ_BEYOND = 10_000  # conversations of each source beyond data.max_samples, for the measured sets and repeats


class Workload(NamedTuple):
    train: Counts
    validation: Counts
    longest: int  # the tokens of a document
    turns: float  # the mean replies of a conversation
    basis: str  # how it is known, in words
    too_long: int = 0  # conversations that lose a turn, or all, to data.max_length
    note: str | None = None  # why the run would stop for that, or might


def most_read(recipe: Recipe) -> int | None:
    """Return how many conversations of each source a plan needs. To recognise a run's stored work takes them all."""
    if recipe.data.max_samples is None or is_saved_recipe(RunFolder(recipe.output).recipe):
        return None
    return recipe.data.max_samples + READ_BEYOND


def workload(selection: Selection, reply_tokens: int | None = None) -> Workload:
    """`reply_tokens` is the mean length of a reply that the target writes."""
    data, survey, refusal = selection.recipe.data, selection.survey, selection.refusal()
    if work := _counted(selection):
        conversations = len(survey.indices) if data.sources else work.train.samples
        losses = Losses.counted(work.train, conversations)
        refusal = refusal or selection.refusal_after(losses)
        note = None
    else:
        work, losses = _estimated(selection, reply_tokens), survey.losses(data.max_length)
        note = _crowding(selection, min(reply_tokens or data.max_new_tokens, data.max_new_tokens))
    if refusal:
        note = f"The run would be refused. {refusal}"
    return work._replace(too_long=losses.conversations, note=note)


def _crowding(selection: Selection, reply: int) -> str | None:
    data = selection.recipe.data
    if not data.regenerate or (share := selection.survey.crowded_out(data.max_length, reply)) <= data.max_unusable:
        return None
    return (
        f"If replies take {reply:,} tokens, later turns do not fit data.max_length. That would lose {share:.0%} of "
        "the data, which is more than data.max_unusable, and the run would stop once the replies are written."
    )


def _counted(selection: Selection) -> Workload | None:
    run = RunFolder(selection.recipe.output)
    folder = DataFolder(run.data)
    if not (folder.shards("validation") and is_saved_recipe(run.recipe)):
        return None
    train, validation = map(folder.counts, folder.PARTS)
    if not (train.samples and _same_text(run, selection)):
        return None
    longest = max(length for shard in folder.shards("train") for length in shard.lengths().tolist())
    prompts = sum(len(shard.prompt_keys()) for shard in folder.shards("validation"))
    return Workload(train, validation, longest, prompts / max(1, validation.samples), f"counted in {folder.root}")


def _same_text(run: RunFolder, selection: Selection) -> bool:
    """A plan does not open the target's weights, so it knows the target by its name."""
    stored = DataFolder(run.data).settings() or {}
    same_data = all(stored.get(key) == value for key, value in selection.settings.items() if key != "data.batch_size")
    return same_data and read_recipe(run.recipe).target.model == selection.recipe.target.model


def _estimated(selection: Selection, reply_tokens: int | None) -> Workload:
    data, survey = selection.recipe.data, selection.survey
    reply, longest = min(reply_tokens or data.max_new_tokens, data.max_new_tokens), 0
    prompts, written, trained, turns = [], [], [], []
    for length in survey.lengths:
        if (room := data.max_length - length.prompts) >= SHORTEST_REPLY:
            replies, given = len(length.answers), min(sum(length.answers), room)
            prompts.append(length.prompts)
            written.append(min(replies * reply, room))
            trained.append(written[-1] if data.regenerate else given)
            turns.append(replies)
            most = min(replies * data.max_new_tokens, room) if data.regenerate else given
            longest = max(longest, length.prompts + most)
    if not any(trained):
        cure = "Raise data.max_length; and with data.regenerate=false, give data that has answers."
        raise selection.refusal() or InputError("No sampled conversation has a reply to train on", cure)
    if data.sources:
        samples = round(len(selection.split.train) * len(prompts) / len(survey.lengths))
        validation = len(selection.split.validation)
    else:
        samples = data.max_samples or SELF_WRITTEN_SAMPLES
        validation = measured_count(data.validation_samples, samples)
    unit = "tokens" if survey.ruler.tokenizer else "characters"
    basis = f"estimated from the {unit} of {len(survey.lengths):,} conversations"
    if (cap := most_read(selection.recipe)) in np.bincount(selection.pool.rows["source"]).tolist():
        basis += f" among the first {cap:,} of each source"
    if data.regenerate:
        bound = " (their limit, so this is an upper bound: --reply-tokens sets the mean)"
        basis += f", with replies of {reply:,} tokens" + bound * (reply == data.max_new_tokens)

    def counts(count: int, replies: list[int]) -> Counts:
        tokens, supervised = round(count * (fmean(prompts) + fmean(replies))), round(count * fmean(replies))
        return Counts(samples=count, tokens=tokens, supervised_tokens=supervised)

    return Workload(counts(samples, trained), counts(validation, written), longest, fmean(turns), basis)
