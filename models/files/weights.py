"""A checkpoint in any of the usual files, whose tensors are read one at a time."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.errors import InputError, first_line
from drafthead.files import digest, unreadable_file_error
from drafthead.models.files.hub import Repository
from drafthead.models.files.tensors import open_tensors, read_tensors
from drafthead.models.target.fingerprint import sample_values

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MODEL_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
BYTE_TYPES = ("F8", "I8", "U8")  # In safetensors, the names of the 8-bit types begin with these.
# Copies in other layouts, which are published beside transformers' own: Mistral's, an adapter's, other precisions.
OTHER_LAYOUTS = ("consolidated", "adapter_model", "model.fp16", "model.bf16", "model.fp32")


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    is_8_bit: bool


class Weights(Mapping[str, Tensor]):
    """The tensors of a checkpoint by name, whether it is safetensors or a pickle, and one file or many shards."""

    def __init__(self, repository: Repository, files: Sequence[str] = MODEL_FILES) -> None:
        """Open the first of `files` that exists. If none does, the mapping is empty."""
        self._repository = repository
        # These are cached for each file. On the Hub, even finding a file is a request.
        self._find = cache(repository.find)
        self._header = cache(self._read_header)
        self._unpickled = cache(_unpickle)
        self.file = next((file for file in files if self._find(file)), "")
        self._shards = self._read_shard_map()

    def _read_shard_map(self) -> dict[str, str]:
        """Return the file that holds each tensor."""
        if not self.file:
            return {}
        if not self.file.endswith(".json"):
            return dict.fromkeys(self._header(self.file), self.file)
        shards = self._repository.json_object(self.file).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
            raise unreadable_file_error(Path(self._repository.name, self.file), "it has no weight_map")
        return shards

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)

    def __contains__(self, name: object) -> bool:
        return name in self._shards

    def __getitem__(self, name: str) -> Tensor:
        self._entry(name)  # This refuses a tensor that the index lists and its shard lacks.
        shard = self._shards[name]
        path = self._path(shard)
        if not shard.endswith(".safetensors"):
            return self._unpickled(path)[name]
        with open_tensors(path, unreadable_file_error) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def shape(self, name: str) -> tuple[int, ...]:
        """Return a tensor's shape, without reading its values."""
        return self._entry(name).shape

    def is_8_bit(self, name: str) -> bool:
        """Return whether a tensor is stored with one byte for each value."""
        return self._entry(name).is_8_bit

    def passed_over(self) -> dict[str, list[str]]:
        """Return the tensors of each file in a local folder that vLLM would read and transformers would not.

        vLLM reads the files of the index, or without one all that it finds. transformers prefers the single file.
        """
        if self.file != SINGLE_FILE or not self._repository.is_local:
            return {}
        files = {path.name for path in Path(self._repository.name).glob("[!.]*.safetensors")} - {self.file}
        if self._find(INDEX_FILE):
            files &= set(Weights(self._repository, [INDEX_FILE])._shards.values())
        return {file: list(self._header(file)) for file in sorted(files) if not file.startswith(OTHER_LAYOUTS)}

    def absent_shards(self) -> list[str]:
        """Return the shards that the index of a local folder lists, and that the folder lacks."""
        shards = set(self._shards.values()) if self._repository.is_local else set()
        return sorted(shard for shard in shards if not self._find(shard))

    def size_in_bytes(self) -> int:
        """Return the size of all the checkpoint's files."""
        return sum(self._path(shard).stat().st_size for shard in set(self._shards.values()))

    def fingerprint(self) -> str:
        """Return a hash of a few values of every tensor, for which little needs to be read.

        A shard that is absent is passed over, as a copy for use with a server needs none of the layers'.
        """
        samples: dict[str, list[float]] = {}
        for path in filter(None, map(self._find, set(self._shards.values()))):
            tensors = read_tensors(path) if path.suffix == ".safetensors" else self._unpickled(path)
            samples |= {name: sample_values(tensor, 16) for name, tensor in tensors.items() if tensor.numel()}
        return digest(samples)

    def _entry(self, name: str) -> _Entry:
        header = self._header(self._shards[name])
        if name not in header:
            raise unreadable_file_error(self._path(self._shards[name]), f"its index lists {name}, which it lacks")
        return header[name]

    def _read_header(self, shard: str) -> dict[str, _Entry]:
        path = self._path(shard)
        if not shard.endswith(".safetensors"):
            tensors = self._unpickled(path)
            return {name: _Entry(tuple(tensor.shape), tensor.itemsize == 1) for name, tensor in tensors.items()}
        header = {}
        with open_tensors(path, unreadable_file_error) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                view = file.get_slice(name)
                header[name] = _Entry(tuple(view.get_shape()), view.get_dtype().startswith(BYTE_TYPES))
        return header

    def _path(self, shard: str) -> Path:
        if path := self._find(shard):
            return path
        raise unreadable_file_error(Path(self._repository.name, self.file), f"its shard {shard} is missing")


def unpickled(path: Path) -> object:
    """Read a file that `torch.save` wrote, without running any code in it."""
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, whose loading could run code",
            "Copy it again, or have its author save the tensors alone.",
        ) from None
    except Exception as error:  # A cut file fails in the zip reader, or anywhere in the unpickler.
        raise unreadable_file_error(path, first_line(error).partition(". ")[0]) from None


def _unpickle(path: Path) -> dict[str, Tensor]:
    """Return the tensors of such a file by name."""
    stored = unpickled(path)
    tensors = stored.get("draft_state_dict", stored) if isinstance(stored, dict) else {}  # SpecForge nests them.
    if not isinstance(tensors, dict) or not any(isinstance(value, Tensor) for value in tensors.values()):
        raise unreadable_file_error(path, "it holds no named tensors")
    return {str(name): value.detach() for name, value in tensors.items() if isinstance(value, Tensor)}
