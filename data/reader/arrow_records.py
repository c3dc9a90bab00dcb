"""The rows of Parquet and Arrow files and of hub datasets. Importing this loads pyarrow."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from drafthead.configs.sections.data import SourceSettings
from drafthead.data.reader.paths import chosen_split
from drafthead.errors import InputError, first_line
from drafthead.files import unreadable

BATCH_ROWS = 256


def file_rows(path: Path, file: IO[bytes], parquet: bool) -> Iterator[object]:
    try:
        if parquet:  # unbuffered, a whole row group would be read at once
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from _rows(table.iter_batches(BATCH_ROWS, use_threads=False))
        else:
            yield from _rows(pa.ipc.open_stream(file))
    except (pa.ArrowException, ValueError, OverflowError, RecursionError) as error:
        raise unreadable(path, first_line(error)) from None


def hub_rows(source: SourceSettings) -> Iterator[object]:
    """From version 4 on, `datasets` runs no dataset's script."""
    import datasets  # type: ignore[import-untyped]

    try:
        found = datasets.load_dataset(
            source.path, source.config, split=source.split, revision=source.revision, streaming=source.streaming
        )
        dataset = found[chosen_split(source, list(found))] if isinstance(found, dict) else found
        yield from _rows(dataset.with_format("arrow").iter(BATCH_ROWS))  # as Arrow, no image or sound is decoded
    except InputError:
        raise
    except Exception as error:  # the hub, its HTTP client and each file format raise types of their own
        said = " ".join(str(error).split())[:400].partition("?")[0]  # a signed address ends in its key
        raise InputError(
            f"{source.path}: no such file, and the Hugging Face Hub did not give it ({said or type(error).__name__})",
            "Check the name, `config`, `split` and `revision`; a gated or private dataset needs `hf auth login`.",
        ) from None


def _rows(batches: Iterable[Any]) -> Iterator[object]:
    for batch in batches:
        columns = {field.name: _converter(field.type) for field in batch.schema}
        for start in range(0, batch.num_rows, BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                yield {key: value if value is None else columns[key](value) for key, value in row.items()}


def _converter(kind: Any) -> Callable[[Any], object]:
    """To the value that JSON would hold. A struct has the fields of all rows, and null for those that this lacks."""
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads
    if pa.types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda struct: {key: fields[key](value) for key, value in struct.items() if value is not None}
    if pa.types.is_map(kind):
        return dict
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        convert = _converter(kind.value_type)
        return lambda items: [item if item is None else convert(item) for item in items]
    return lambda value: value
