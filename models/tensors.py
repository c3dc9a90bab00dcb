"""Safetensors files, written atomically and read with errors that name the file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from drafthead.errors import first_line
from drafthead.files import damaged, staged


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with staged(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors makes files that only their owner can read
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(None, first_line(error), str(path)) from None
        partial.chmod(mode)


@contextmanager
def open_tensors(path: Path, refusal: Callable[[Path, str], Exception] = damaged) -> Iterator[Any]:
    """A memory-mapped file from which slices can be read."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise refusal(path, first_line(error)) from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
