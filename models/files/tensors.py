"""Safetensors files, written atomically and read with errors that name the file."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from drafthead.errors import InputError, first_line
from drafthead.files import damaged_file_error, staged

# A cache may hold terabytes, and is checked whenever a run starts. So its checksums cover only so much of a tensor.
CHECKED_BLOCKS = 32
BLOCK_BYTES = 2**15
TYPE_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file that transformers and the engines can load."""
    _write(path, tensors, {"format": "pt"})


def write_cache(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write tensors that can be computed again, with a checksum by which `is_intact` finds damage."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    _write(path, on_host, {"checksum": _checksum(path.name, on_host)})


def write_cache_in_parts(path: Path, rows: int, parts: Iterable[Mapping[str, Tensor]]) -> None:
    """Write a cache of matrices with so many `rows`, from `parts` that each hold the next rows of every matrix.

    Only one part at a time is in memory. The safetensors library can write only whole tensors, so this lays out
    the format itself: a header, and then the bytes of each tensor in turn.
    """
    remaining_parts = iter(parts)
    first_part = next(remaining_parts)
    entries = _header_entries(first_part, rows)
    with staged(path) as partial:
        with partial.open("wb") as file:
            header_bytes = file.write(_header(entries, checksum="0" * 8))  # The real checksum is as long.
            next_offsets = {name: header_bytes + entry["data_offsets"][0] for name, entry in entries.items()}
            for part in chain([first_part], remaining_parts):
                for name, tensor in part.items():
                    file.seek(next_offsets[name])
                    next_offsets[name] += file.write(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
        checksum = _checksum(path.name, read_tensors(partial))
        with partial.open("r+b") as written:
            written.write(_header(entries, checksum))


def _header_entries(part: Mapping[str, Tensor], rows: int) -> dict[str, Any]:
    """Return safetensors' description of matrices that are like those of `part`, but have so many rows."""
    entries = {}
    start = 0
    for name, tensor in part.items():
        end = start + rows * tensor[0].nbytes
        shape = [rows, tensor.shape[1]]
        entries[name] = {"dtype": TYPE_NAMES[tensor.dtype], "shape": shape, "data_offsets": [start, end]}
        start = end
    return entries


def _header(entries: dict[str, Any], checksum: str) -> bytes:
    text = json.dumps({"__metadata__": {"checksum": checksum}} | entries).encode()
    text += b" " * (-len(text) % 8)  # This aligns the tensors.
    return len(text).to_bytes(8, "little") + text


def is_intact(path: Path) -> bool:
    """Return whether the file is there and whole, and matches its checksum if it has one."""
    try:
        with open_tensors(path) as file:
            expected = (file.metadata() or {}).get("checksum")
        return expected is None or expected == _checksum(path.name, read_tensors(path))
    except InputError:
        return False


def _checksum(file_name: str, tensors: Mapping[str, Tensor]) -> str:
    """Sum the names, types and shapes, and blocks that are spread from each tensor's first byte to its last."""
    total = zlib.crc32(file_name.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        raw = tensor.flatten().view(torch.uint8).numpy()
        last_start = max(0, len(raw) - BLOCK_BYTES)
        for start in sorted({last_start * block // (CHECKED_BLOCKS - 1) for block in range(CHECKED_BLOCKS)}):
            total = zlib.crc32(raw[start : start + BLOCK_BYTES].tobytes(), total)
    return f"{total:08x}"


def _write(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with staged(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors makes files that only their owner can read.
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise OSError(None, first_line(error), str(path)) from None
        partial.chmod(mode)


@contextmanager
def open_tensors(path: Path, refusal: Callable[[Path, str], Exception] = damaged_file_error) -> Iterator[Any]:
    """Open a safetensors file memory-mapped. `refusal` makes the error for one that is missing or damaged."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise refusal(path, first_line(error)) from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return all the tensors of a safetensors file that drafthead wrote."""
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
