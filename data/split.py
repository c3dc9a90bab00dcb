"""Divide conversations by their first prompt, so that no prompt is both trained on and measured."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from drafthead.configs.schema import DataSettings
from drafthead.data.conversation import Conversation
from drafthead.files import digest

# Unless the recipe gives a number, each of the two measured sets takes a tenth, up to this many.
MOST_MEASURED = 256


@dataclass(frozen=True)
class Split:
    train: list[Conversation]
    validation: list[Conversation]  # picks the best checkpoint
    held_out: list[Conversation]  # the default for evaluation


def without(prompts: Iterable[Conversation], pool: Sequence[Conversation], skipped: Counter[str]) -> list[Conversation]:
    """The pool, less each conversation that asks one of these prompts in any turn."""
    keys = {prompt.key for prompt in prompts}
    kept = [conversation for conversation in pool if keys.isdisjoint(conversation.prompt_keys)]
    skipped["repeats an evaluation or validation prompt"] += len(pool) - len(kept)
    return kept


def measured_count(requested: int | None, samples: int) -> int:
    return requested if requested is not None else min(MOST_MEASURED, max(1, samples // 10))


def split(pool: Sequence[Conversation], settings: DataSettings, hold_out: bool, skipped: Counter[str]) -> Split:
    distinct = list({conversation.messages: conversation for conversation in pool}.values())
    skipped["duplicate"] += len(pool) - len(distinct)
    # Ordered by a hash of the prompt: a shuffle that the order of the file does not change.
    distinct.sort(key=lambda conversation: digest([settings.seed, conversation.key, conversation.messages]))
    prompts = list({conversation.key: conversation for conversation in distinct}.values())
    samples = min(len(prompts), settings.max_samples or len(prompts))
    held_out, validation = (
        min(measured_count(requested, samples), len(prompts) // 4)  # most of a small source is trained on
        for requested in (settings.held_out_samples if hold_out else 0, settings.validation_samples)
    )
    measured = prompts[: held_out + validation]
    taken = set(measured)
    train = without(measured, [conversation for conversation in distinct if conversation not in taken], skipped)
    return Split(train[: settings.max_samples], validation=measured[held_out:], held_out=measured[:held_out])
