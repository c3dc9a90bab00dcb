"""Read sources of prompts or conversations, and account for the rows that cannot be used."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from drafthead.configs.sections.base import without_secret
from drafthead.configs.sections.data import SourceSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.reader.columns import Columns, as_override, guess_columns
from drafthead.data.reader.files import placed_rows, read_records
from drafthead.data.reader.paths import list_source
from drafthead.data.reader.schemas import as_record, is_chat, to_conversation
from drafthead.data.reader.unusable import BAD_ROLE, BLANK_PROMPT, CURES, NO_LAYOUT, NOT_TEXT, Gap, Unusable
from drafthead.data.reader.values import is_blank
from drafthead.data.skipped import Skipped
from drafthead.errors import InputError
from drafthead.files import user_path

SEED_PROMPTS = Path(__file__).parents[1] / "prompts" / "seeds.jsonl"
EVALUATION_PROMPTS = Path(__file__).parents[1] / "prompts" / "evaluation.jsonl"
MAX_UNUSABLE = 0.05
# Unusable rows beyond the share, at which the rest of a source is not waited for. A stream's rows come slowly.
PATIENCE, STREAM_PATIENCE = 50_000, 1000
FILES_NAMED = 5
_log = logging.getLogger(__name__)


def read_conversations(path: str | Path) -> list[Conversation]:
    """For prompts to measure on. Unusable rows are reported in a warning."""
    source, skipped = SourceSettings.model_construct(path=without_secret(str(path))), Skipped()
    conversations = list(stream_conversations(source, skipped, in_recipe=False))
    if skipped.counts:
        _log.warning("Left out: %s.", skipped)
    return conversations


def stream_conversations(
    source: SourceSettings, skipped: Skipped, max_unusable: float = MAX_UNUSABLE, in_recipe: bool = True
) -> Iterator[Conversation]:
    """In the source's own order. The share of unusable rows is judged for good at its end or its `limit`."""
    columns, usable = Columns(source.columns), 0
    unusable: Counter[str] = Counter()
    examples: dict[str, tuple[str, object]] = {}
    gap = Gap(source.path)
    patience = STREAM_PATIENCE if source.streaming else PATIENCE
    for place, record in _records(source, columns, gap):
        if all(map(is_blank, record.values())) if isinstance(record, dict) else is_blank(record):
            continue
        try:
            if isinstance(record, Unusable):
                raise record
            conversation = to_conversation(columns.apply(record), place)
        except Unusable as error:
            reason = error.args[0]
            skipped.add(reason, place)
            unusable[reason] += 1
            examples.setdefault(reason, (place, record))
            if not max_unusable or unusable.total() > max_unusable * (usable + unusable.total()) + patience:
                break
        else:
            usable += 1
            gap.close(place)
            yield conversation
            if usable == source.limit:
                break
    rows = usable + unusable.total()
    if not rows:
        raise InputError(f"{source.path} is empty", "Give it at least one prompt.")
    if not usable or unusable.total() / rows > max_unusable:
        ((reason, count),) = unusable.most_common(1)
        place, record = examples[reason]
        allow = " To go on without such rows, raise data.max_unusable." if in_recipe and usable else ""
        raise InputError(
            f"{place}: {reason}. Of {rows} rows read from {source.path}, {unusable.total()} cannot be used"
            + (f", {count} of them for this reason" if len(unusable) > 1 else ""),
            _cure(reason, record, in_recipe) + allow,
        )
    for path in sorted(columns.unseen):
        _log.warning("No row of %s has `%s`, which `columns` names.", source.path, path)


def _records(source: SourceSettings, columns: Columns, gap: Gap) -> Iterator[tuple[str, object]]:
    def is_record(value: object) -> bool:
        try:
            return bool(to_conversation(columns.apply(value)))
        except Unusable as error:
            return error.args[0] == BLANK_PROMPT or any(map(is_chat, as_record(value).values()))

    files, passed_over = list_source(source)
    for reason in dict.fromkeys(passed_over.values()):
        names = [str(path) for path, why in passed_over.items() if why == reason]
        more = f" and {len(names) - FILES_NAMED:,} more" if len(names) > FILES_NAMED else ""
        _log.warning("Not read (%s): %s%s. To read one, name it.", reason, ", ".join(names[:FILES_NAMED]), more)
    split = source.split if files == [user_path(source.path)] else None  # in a folder, it has chosen the files
    for file in files:
        yield from read_records(file, columns.header_names, is_record, split, gap)
    if not files:
        from drafthead.data.reader.arrow_records import hub_rows

        yield from placed_rows(source.path, hub_rows(source), gap)


def _cure(reason: str, record: object, in_recipe: bool) -> str:
    """A guess is offered only if it does read the record."""
    guess = guess_columns(record) if reason in (NO_LAYOUT, NOT_TEXT, BAD_ROLE) else {}
    try:
        to_conversation(Columns(guess).apply(record))
    except Unusable:
        guess = {}
    if not guess:
        return CURES[reason]
    if in_recipe:
        return f"Say where the text is. If this guess is right, add: {as_override(guess)}"
    if any("." in path for path in guess.values()):
        return CURES[reason]
    return f"If this guess is right, rename {', '.join(f'`{path}` to `{key}`' for key, path in guess.items())}."
