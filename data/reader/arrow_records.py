"""Read the rows of Parquet files, Arrow files and hub datasets as JSON-like values. Importing this loads pyarrow.

Local files are streamed with pyarrow itself. `datasets` refuses a file that has a map or a UUID column, and holds a
whole Parquet row group in memory.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from drafthead.configs.sections.data import SourceSettings
from drafthead.data.reader.paths import chosen_split
from drafthead.errors import InputError, first_line
from drafthead.files import unreadable_file_error

BATCH_ROWS = 256
PARQUET_BUFFER_BYTES = 1 << 20  # without a buffer, a whole row group would be read at once


def parquet_rows(path: Path, file: IO[bytes], is_packed: bool) -> Iterator[object]:
    """Yield the rows of an open Parquet file."""
    if is_packed:  # Parquet is read from its end, which a compressed stream cannot seek to
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(file, unpacked)
            yield from parquet_rows(path, unpacked, is_packed=False)
        return
    with _reporting_damage(path):
        parquet = pq.ParquetFile(file, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)
        yield from _rows(parquet.iter_batches(BATCH_ROWS, use_threads=False))


def arrow_rows(path: Path, file: IO[bytes]) -> Iterator[object]:
    """Yield the rows of an open Arrow stream."""
    with _reporting_damage(path):
        yield from _rows(pa.ipc.open_stream(file))


def hub_rows(source: SourceSettings) -> Iterator[object]:
    """Yield the rows of a dataset on the Hugging Face Hub. From version 4 on, `datasets` runs no dataset's script."""
    import datasets  # type: ignore[import-untyped]

    try:
        dataset = datasets.load_dataset(
            source.path, source.config, split=source.split, revision=source.revision, streaming=source.streaming
        )
        if isinstance(dataset, dict):
            dataset = dataset[chosen_split(source, list(dataset))]
        yield from _rows(dataset.with_format("arrow").iter(BATCH_ROWS))  # as Arrow, no image or sound is decoded
    except InputError:
        raise
    except Exception as error:  # the hub, its HTTP client and each file format raise types of their own
        detail = " ".join(str(error).split())[:400]
        detail = detail.partition("?")[0] or type(error).__name__  # a signed address has its key behind the "?"
        raise InputError(
            f"{source.path}: no such file, and the Hugging Face Hub did not give it ({detail})",
            "Check the name, `config`, `split` and `revision`; a gated or private dataset needs `hf auth login`.",
        ) from None


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError, OverflowError, RecursionError) as error:
        raise unreadable_file_error(path, first_line(error)) from None


def _rows(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[object]:
    for batch in batches:
        converters = {field.name: _converter(field.type) for field in batch.schema}
        for start in range(0, batch.num_rows, BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                yield {key: None if value is None else converters[key](value) for key, value in row.items()}


def _converter(arrow_type: pa.DataType) -> Callable[..., object]:
    """Return a function that turns a value of this type into the value that JSON would hold."""
    if getattr(arrow_type, "extension_name", "") == "arrow.json":
        return json.loads
    if pa.types.is_struct(arrow_type):
        # A struct has the fields of all rows, with null for those that this row lacks.
        converters = {field.name: _converter(field.type) for field in arrow_type}
        return lambda struct: {key: converters[key](value) for key, value in struct.items() if value is not None}
    if pa.types.is_map(arrow_type):
        return dict
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        convert_item = _converter(arrow_type.value_type)
        return lambda items: [None if item is None else convert_item(item) for item in items]
    return lambda value: value
