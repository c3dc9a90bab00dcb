"""How much text a run will train on: counted if its data is prepared, and else estimated from a sample."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from drafthead.configs.loader import is_saved_recipe, read_recipe
from drafthead.configs.schema import Recipe
from drafthead.data.conversation import Conversation, Message
from drafthead.data.plan import open_sources
from drafthead.data.prepare import SELF_WRITTEN_SAMPLES
from drafthead.data.skipped import Skipped
from drafthead.data.split import MOST_MEASURED, measured_count, measured_counts
from drafthead.data.store import Counts, DataFolder
from drafthead.errors import InputError
from drafthead.layout import RunFolder
from drafthead.models.target_files import TargetFiles, has_tokenizer, load_tokenizer

SAMPLED = 500  # conversations of each source
CHARACTERS_PER_TOKEN, TOKENS_PER_MESSAGE = 3, 8  # generous, for a target without its tokenizer


class Workload(NamedTuple):
    train: Counts
    validation: Counts
    longest: int  # the tokens of a document
    turns: float  # the mean replies of a conversation
    basis: str  # how it is known, in words


def workload(recipe: Recipe, files: TargetFiles, reply_tokens: int | None = None) -> Workload:
    """`reply_tokens` is the mean length of a reply that the target writes."""
    run = RunFolder(recipe.output)
    folder = DataFolder(run.data)
    if folder.shards("validation") and is_saved_recipe(run.recipe) and _same_text(read_recipe(run.recipe), recipe):
        train, validation = map(folder.counts, folder.PARTS)
        if train.samples:
            longest = max(length for shard in folder.shards("train") for length in shard.lengths().tolist())
            prompts = sum(len(shard.prompt_keys()) for shard in folder.shards("validation"))
            turns = prompts / max(1, validation.samples)
            return Workload(train, validation, longest, turns, f"counted in {folder.root}")
    return _estimated(recipe, files, reply_tokens)


def _same_text(saved: Recipe, recipe: Recipe) -> bool:
    """By their settings: telling the sources' content would mean reading all of it."""
    data = recipe.data.changed(features=saved.data.features, server=saved.data.server, batch_size=saved.data.batch_size)
    return (saved.target.model, saved.generation, saved.data) == (recipe.target.model, recipe.generation, data)


def _estimated(recipe: Recipe, files: TargetFiles, reply_tokens: int | None) -> Workload:
    data, limit = recipe.data, min(recipe.data.max_length, files.facts.max_positions)
    tokenizer = load_tokenizer(files.repository) if has_tokenizer(files.repository) else None
    reply, longest = min(reply_tokens or data.max_new_tokens, data.max_new_tokens), 0
    rows: list[tuple[float, ...]] = []  # a conversation's share of the mix, and then its sizes
    enough = data.max_samples and data.max_samples + 2 * MOST_MEASURED + SAMPLED
    samples_and_counts = [_sample(stream, enough) for stream in open_sources(data, Skipped())]
    counts, weights = [count for _, count in samples_and_counts], [source.weight for source in data.sources]
    shares = [weight or 1 for weight in weights] if any(weights) else counts
    pool = round(sum(shares) * min(count / share for count, share in zip(counts, shares, strict=True)))
    for (sample, _), share in zip(samples_and_counts, shares, strict=True):
        for found in sample:
            (prompt, given), turns = _lengths(found, tokenizer, recipe), len(found.answer_indices)
            if (room := limit - prompt) > 1:
                written, given = min(turns * reply, room), min(given, room)
                rows.append((share / len(sample), prompt, written, written if data.regenerate else given, turns))
                longest = max(longest, prompt + (min(turns * data.max_new_tokens, room) if data.regenerate else given))
    whole = sum(row[0] for row in rows)
    if not any(row[3] for row in rows):
        cure = "Raise data.max_length; and with data.regenerate=false, give data that has answers."
        raise InputError("No sampled conversation has a reply to train on", cure)
    prompts, validated, trained, replies = (sum(row[0] * row[i] for row in rows) / whole for i in range(1, 5))
    if data.sources:
        held_out, validation = measured_counts(data, pool)
        samples = min(pool - held_out - validation, data.max_samples or pool)
    else:
        samples = data.max_samples or SELF_WRITTEN_SAMPLES
        validation = measured_count(data.validation_samples, samples)
    basis = f"estimated from the {'tokens' if tokenizer else 'characters'} of {len(rows):,} conversations"
    if data.regenerate:
        bound = " (their limit, so this is an upper bound: --reply-tokens sets the mean)"
        basis += f", with replies of {reply:,} tokens" + bound * (reply == data.max_new_tokens)
    parts = (
        Counts(samples=count, tokens=round(count * (prompts + mean)), supervised_tokens=round(count * mean))
        for count, mean in [(samples, trained), (validation, validated)]
    )
    return Workload(next(parts), next(parts), longest, replies, basis)


def _sample(source: Iterator[Conversation], enough: int | None) -> tuple[list[Conversation], int]:
    """Its first conversations, and how many it has, counted no further than `enough`."""
    stream = islice(source, enough)
    first = list(islice(stream, SAMPLED))
    return first, len(first) + sum(1 for _ in stream)


def _lengths(found: Conversation, tokenizer: PreTrainedTokenizerBase | None, recipe: Recipe) -> tuple[int, int]:
    """The tokens of all but its answers, and those of its answers."""
    if found.plain and not recipe.data.regenerate:  # all of it is learnt
        found = Conversation((Message("user", ""), Message("assistant", found.messages[0].content)))
    answers = found.answer_indices
    asked = [one._replace(content="") if i in answers else one for i, one in enumerate(found.messages)][:-1]
    texts = "".join(one.content for one in asked), "".join(found.messages[i].content for i in answers)
    prompt, given = (
        len(tokenizer.tokenize(text)) if tokenizer else len(text) // CHARACTERS_PER_TOKEN for text in texts
    )
    prompt += TOKENS_PER_MESSAGE * len(found.messages)
    if tokenizer:
        with suppress(Exception):  # it may have no template, and a template may raise anything
            options = recipe.generation.template_args | {"add_generation_prompt": True, "return_dict": False}
            prompt = len(tokenizer.apply_chat_template([one.as_openai() for one in asked], **options))  # type: ignore[arg-type]
    return prompt + len(found.tools) // CHARACTERS_PER_TOKEN, given and given + len(answers)  # with their stop tokens
