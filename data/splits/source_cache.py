"""Read the sources once: one rank builds the pool for its whole machine, and the run folder keeps it for later starts.

The kept copy is used only if the sources' bytes and the settings that read them are the same, and its own checksum
holds. Anything else, such as a copy that a kill cut short, is simply built again. The copy only saves time, so it is
left out wherever it would take room that the run may need.
"""

import hashlib
import json
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from drafthead import __version__
from drafthead.configs.sections.data import DataSettings
from drafthead.data.chat.rendering import Rendering
from drafthead.data.reader.paths import source_files
from drafthead.data.shards import SOURCE_CACHE_FILE, SOURCE_RECORD_FILE
from drafthead.data.skipped import Skipped
from drafthead.data.splits.pool import Pool
from drafthead.errors import InputError
from drafthead.files import digest, remove, staged, write_text
from drafthead.models import ranks
from drafthead.models.device import process_state

# No copy is kept if the sources or the pool exceed this. A copy holds every prompt, however few the run trains on.
MAX_BYTES = 2e9
# A copy takes at most this share of the free disk. That is within the error of `drafthead plan`, which ignores it.
MAX_DISK_SHARE = 0.01
# Raise this when a change to the reader or to the pool's file makes the same source give another pool.
CACHE_VERSION = 6


class _Record(BaseModel):
    """What the kept pool was made from."""

    key: str
    checksum: str  # of the pool's file
    skipped: dict[str, int]
    skipped_at: dict[str, list[str]]
    dropped_media: dict[str, int]


class _Handover(NamedTuple):
    """What the rank that has read the sources tells the others on its machine."""

    path: Path
    unreadable: Skipped
    key: str | None


@dataclass(frozen=True)
class ParsedSources:
    """The pool of a recipe's sources, and the rows that could not be read."""

    pool: Pool
    unreadable: Skipped
    key: str | None  # names all that the pool depends on, or is None if the pool is not to be kept

    def keep_in(self, folder: Path) -> None:
        """Leave a copy in a run's data folder if there is room, in place of any older one. One rank calls this."""
        if self.key is not None and _matching_record(folder, self.key):
            return
        with suppress(OSError):  # a full or read-only disk stops nothing here
            remove(folder / SOURCE_RECORD_FILE)
            remove(folder / SOURCE_CACHE_FILE)
            if self.key is not None and _has_room(folder, self.pool.file.num_bytes):
                self._write_copy(folder, self.key)

    def _write_copy(self, folder: Path, key: str) -> None:
        """Write the copy and its record. The copy gets its name last, so that a failure leaves none unrecorded."""
        with staged(folder / SOURCE_CACHE_FILE) as partial:
            self.pool.file.copy_to(partial)
            record = _Record(
                key=key,
                checksum=_checksum(partial),
                skipped=self.unreadable.counts,
                skipped_at=self.unreadable.places,
                dropped_media=self.unreadable.media,
            )
            write_text(folder / SOURCE_RECORD_FILE, json.dumps(record.model_dump()))


def parse_sources(settings: DataSettings, folder: Path, rendering: Rendering | None = None) -> ParsedSources:
    """Return the pool of the sources, from its copy in a run's data folder if that is current.

    All ranks call this together. Nothing is written to the folder.
    """
    rendering = rendering or Rendering()
    if ranks.count() == 1:
        return _open_or_read(settings, folder, rendering)
    local_rank = process_state().local_process_index
    if local_rank == 0:
        return _read_for_this_machine(settings, folder, rendering)
    handover: _Handover | None = ranks.gather([None])[ranks.index() - local_rank]
    if handover is not None and handover.path.exists():
        parsed = ParsedSources(Pool.open(handover.path), handover.unreadable, handover.key)
    else:  # the reading failed, and this rank is to meet the same error; or it has another temporary folder
        parsed = _open_or_read(settings, folder, rendering)
    ranks.wait()
    return parsed


def _read_for_this_machine(settings: DataSettings, folder: Path, rendering: Rendering) -> ParsedSources:
    """Read the sources, and give the pool's file a name until the machine's other ranks have opened it."""
    from drafthead.data.splits.pool_file import naming_temporary_folder

    handover = None
    with ExitStack() as stack:
        try:
            parsed = _open_or_read(settings, folder, rendering)
            path = parsed.pool.file.path
            if path is None:
                with naming_temporary_folder():
                    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), SOURCE_CACHE_FILE)
                    parsed.pool.file.copy_to(path)
                parsed = ParsedSources(Pool.open(path), parsed.unreadable, parsed.key)  # which frees the first file
            handover = _Handover(path, parsed.unreadable, parsed.key)
        finally:
            ranks.gather([handover])
        ranks.wait()
    return parsed


def _open_or_read(settings: DataSettings, folder: Path, rendering: Rendering) -> ParsedSources:
    key = _cache_key(settings, rendering)
    record = _matching_record(folder, key) if key else None
    if record:
        unreadable = Skipped(Counter(record.skipped), record.skipped_at, Counter(record.dropped_media))
        return ParsedSources(Pool.open(folder / SOURCE_CACHE_FILE), unreadable, key)
    unreadable = Skipped()
    pool = Pool.of_sources(settings, unreadable, rendering)
    if key and key != _cache_key(settings, rendering):  # a source was edited while it was read
        key = None
    return ParsedSources(pool, unreadable, key)


def _cache_key(settings: DataSettings, rendering: Rendering) -> str | None:
    """Return a hash of all that the pool depends on, or None if the sources must be read at each start.

    That is so for a hub dataset and a pipe, whose content is only known by reading it; for a source with a `limit`,
    of which far less may be read than would have to be hashed; and for sources beyond `MAX_BYTES`.
    """
    if not settings.sources or any(source.limit for source in settings.sources):
        return None
    try:
        files_by_source = [source_files(source) for source in settings.sources]
        all_files = list(chain.from_iterable(files_by_source))
        has_hub_dataset = not all(files_by_source)
        has_pipe = not all(file.is_file() for file in all_files)
        if has_hub_dataset or has_pipe:
            return None
        if sum(file.stat().st_size for file in all_files) > MAX_BYTES:
            return None
        checksums = []
        for files in files_by_source:
            checksums.append([(str(file), _checksum(file)) for file in files])
    except (InputError, OSError):  # the reader will explain it
        return None
    reading = settings.model_dump(include={"sources", "columns", "max_unusable", "regenerate", "seed"})
    return digest([__version__, CACHE_VERSION, reading, rendering.key, checksums])


def _matching_record(folder: Path, key: str) -> _Record | None:
    """Return the record of the kept pool, if that pool is whole and was made for this key."""
    with suppress(OSError, ValueError):
        record = _Record.model_validate(json.loads((folder / SOURCE_RECORD_FILE).read_bytes()))
        if record.key == key and record.checksum == _checksum(folder / SOURCE_CACHE_FILE):
            return record
    return None


def _has_room(folder: Path, num_bytes: int) -> bool:
    return num_bytes <= min(MAX_BYTES, MAX_DISK_SHARE * shutil.disk_usage(folder).free)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
