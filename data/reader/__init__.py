"""Read sources of prompts or conversations, and account for the rows that cannot be used.

A source goes through three steps, each with its own modules:

1. `paths` lists its files.
2. `files` reads their records, through `json_records`, `csv_records` or `arrow_records`.
3. `rows` turns a record into a conversation. `columns` applies the user's column names, and `apis` brings a logged
   request into OpenAI's chat shape. `schemas` tells the layouts of records apart, and `messages` reads each message of
   a chat: its role, its parts and its tool calls.

A run keeps what it has read. So if a change makes the same file read differently, raise `CACHE_VERSION` in
`data/splits/source_cache.py`.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from drafthead.configs.sections.base import without_secret
from drafthead.configs.sections.data import SourceSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.rendering import Rendering
from drafthead.data.reader.column_hints import as_override, guess_columns
from drafthead.data.reader.columns import Columns
from drafthead.data.reader.files import numbered_rows, read_records
from drafthead.data.reader.media import describe_media
from drafthead.data.reader.paths import list_source
from drafthead.data.reader.rows import RowReader
from drafthead.data.reader.unusable import BAD_ROLE, CURES, NO_LAYOUT, NOT_TEXT, Gap, UnappliedField, Unusable
from drafthead.data.reader.values import is_blank
from drafthead.data.skipped import Skipped
from drafthead.errors import InputError, join_names
from drafthead.files import user_path
from drafthead.wording import count_of

SEED_PROMPTS = Path(__file__).parents[1] / "prompts" / "seeds.jsonl"
EVALUATION_PROMPTS = Path(__file__).parents[1] / "prompts" / "evaluation.jsonl"
MAX_UNUSABLE = 0.05
# Reading stops early once the unusable rows exceed their allowed share by this many. A stream's rows come slowly.
PATIENCE = 50_000
STREAM_PATIENCE = 1000
FILES_NAMED = 5  # in one warning
_log = logging.getLogger(__name__)


def read_conversations(path: str | Path, rendering: Rendering | None = None) -> list[Conversation]:
    """Return all conversations of a file of prompts to measure on, and log a warning about unusable rows."""
    source = SourceSettings.model_construct(path=without_secret(str(path)))
    skipped = Skipped()
    conversations = list(stream_conversations(source, skipped, in_recipe=False, rendering=rendering))
    if skipped.counts:
        _log.warning("Left out: %s.", skipped)
    if skipped.media:
        _log.warning("%s: %s", source.path, describe_media(skipped.media))
    return conversations


def stream_conversations(
    source: SourceSettings,
    skipped: Skipped,
    max_unusable: float = MAX_UNUSABLE,
    in_recipe: bool = True,
    *,
    rendering: Rendering | None = None,
    asks_plain_text: bool = False,
) -> Iterator[Conversation]:
    """Yield a source's conversations in its own order, and count its unusable rows and its media in `skipped`.

    If their share is above `max_unusable` at the source's end or its `limit`, InputError is raised. Its cure names
    recipe keys only if the source is `in_recipe`. A row that asks for another `rendering` than this is unusable.
    `asks_plain_text` says that the target will answer a plain text, which therefore must not be rendered already.
    """
    reader = RowReader(Columns(source.columns), rendering or Rendering(), asks_plain_text)
    remarks = Skipped()
    gap = Gap(source.path)
    tally = _Tally(source, max_unusable)
    for place, record in _source_records(source, reader, gap):
        if _is_blank_record(record):
            continue
        try:
            if isinstance(record, Unusable):
                raise record
            row = reader.read(record, origin=place)
        except Unusable as error:
            skipped.add(error.reason, place)
            tally.add_unusable(error, place, record)
            if tally.is_hopeless():
                break
        else:
            tally.num_usable += 1
            skipped.media.update(row.media)
            for remark in row.remarks:
                remarks.add(remark, place)
            gap.close(place)
            yield row.conversation
            if tally.num_usable == source.limit:
                break
    tally.require_enough_usable(in_recipe)
    for remark, count in remarks.counts.items():
        _log.warning("In %s (first at %s), %s.", count_of(count, "row"), remarks.places[remark][0], remark)
    for path in sorted(reader.columns.unseen_paths):
        _log.warning("No row of %s has `%s`, which `columns` names.", source.path, path)


class _Tally:
    """The usable and the unusable rows of one source so far."""

    def __init__(self, source: SourceSettings, max_unusable: float) -> None:
        self.num_usable = 0
        self._source = source
        self._max_unusable = max_unusable
        self._unusable: Counter[str] = Counter()
        self._first_examples: dict[str, tuple[Unusable, str, object]] = {}  # with a place and a record, by reason

    def add_unusable(self, error: Unusable, place: str, record: object) -> None:
        self._unusable[error.reason] += 1
        self._first_examples.setdefault(error.reason, (error, place, record))

    def is_hopeless(self) -> bool:
        """Return whether so many rows are unusable that the rest of the source is not worth reading."""
        if self._max_unusable == 0:
            return True
        patience = STREAM_PATIENCE if self._source.streaming else PATIENCE
        num_unusable = self._unusable.total()
        return num_unusable > self._max_unusable * (self.num_usable + num_unusable) + patience

    def require_enough_usable(self, in_recipe: bool) -> None:
        """Raise InputError, with the commonest reason, if the source is empty or too much of it is unusable."""
        path = self._source.path
        num_unusable = self._unusable.total()
        num_rows = self.num_usable + num_unusable
        if not num_rows:
            raise InputError(f"{path} is empty", "Give it at least one prompt.")
        if self.num_usable and num_unusable / num_rows <= self._max_unusable:
            return
        reason, count = self._unusable.most_common(1)[0]
        error, place, record = self._first_examples[reason]
        cause = f"{place}: {reason}. Of {count_of(num_rows, 'row')} read from {path}, {num_unusable} cannot be used"
        if len(self._unusable) > 1:
            cause += f", {count} of them for this reason"
        cure = error.cure if isinstance(error, UnappliedField) else _cure(reason, record, in_recipe)
        if in_recipe and self.num_usable:
            cure += " To go on without such rows, raise data.max_unusable."
        raise InputError(cause, cure)


def _source_records(source: SourceSettings, reader: RowReader, gap: Gap) -> Iterator[tuple[str, object]]:
    """Yield the place and the record of each row in the source's files, or in its hub dataset."""
    files, unread_files = list_source(source)
    _warn_of_unread(unread_files)
    if not files:
        from drafthead.data.reader.arrow_records import hub_rows

        yield from numbered_rows(source.path, hub_rows(source), gap)
        return
    # In a folder or a glob, `split` has chosen the files. In a single JSON file, it chooses the array.
    split = source.split if files == [user_path(source.path)] else None
    header_names = reader.columns.header_names
    for file in files:
        yield from read_records(file, header_names=header_names, is_record=reader.is_record, split=split, gap=gap)


def _warn_of_unread(reasons: dict[Path, str]) -> None:
    names_by_reason: dict[str, list[str]] = {}
    for path, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(str(path))
    for reason, names in names_by_reason.items():
        _log.warning("Not read (%s): %s. To read one, name it.", reason, join_names(names, FILES_NAMED))


def _is_blank_record(record: object) -> bool:
    if isinstance(record, dict):
        return all(map(is_blank, record.values()))
    return is_blank(record)


def _cure(reason: str, record: object, in_recipe: bool) -> str:
    """Return what to do about an unusable record, with a guess at its columns if that guess does read it."""
    guess = guess_columns(record) if reason in (NO_LAYOUT, NOT_TEXT, BAD_ROLE) else {}
    if not guess:
        return CURES[reason]
    try:
        RowReader(Columns(guess), Rendering()).read(record)
    except UnappliedField:  # the guess has found a request, whose fields are judged once it is followed
        pass
    except Unusable:
        return CURES[reason]
    if in_recipe:
        return f"Say where the text is. If this guess is right, add: {as_override(guess)}"
    if any("." in path for path in guess.values()):  # no renaming brings a nested value to the top
        return CURES[reason]
    renames = ", ".join(f"`{path}` to `{key}`" for key, path in guess.items())
    return f"If this guess is right, rename {renames}."
