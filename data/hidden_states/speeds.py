"""Measure how fast the ranks compute, and how fast they write and read a run's disk."""

import os
import tempfile
import time
from pathlib import Path

import psutil
import torch
from pydantic import BaseModel

from drafthead.data.shards import DataFolder
from drafthead.files import read_versioned, write_versioned
from drafthead.models import ranks
from drafthead.models.costs.flops import matmul_flops
from drafthead.models.device import process_state

PROBE_BYTES = 2**27  # that each rank writes and reads
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
MATMUL_SHARE = 0.5  # of `torch.mm`'s speed, which whole passes are taken to reach


class Speeds(BaseModel, frozen=True):
    """What the hardware does in a second, with all ranks together, and how much memory it has."""

    flops: float
    write: float  # bytes
    read: float  # bytes
    host_memory: float  # bytes, of the machine that has least. Files that fit are read without the disk


def measured_speeds(folder: DataFolder, dtype: torch.dtype) -> Speeds:
    """Return the speeds of this hardware. All ranks must call this.

    They are stored in the folder, so that a resumed run on the same hardware decides as the first one did.
    """
    hardware = _hardware_name()
    stored = read_versioned(folder.speeds) if folder.speeds.exists() else {}
    if all(ranks.gather([stored.get("hardware") == hardware])):
        return Speeds.model_validate(stored)
    slowest_rank_flops = min(ranks.gather([matmul_flops(process_state().device, dtype)]))
    write_speed, read_speed = disk_speeds(folder.root)
    speeds = Speeds(
        flops=MATMUL_SHARE * process_state().num_processes * slowest_rank_flops,
        write=write_speed,
        read=read_speed,
        host_memory=min(ranks.gather([host_memory()])),
    )
    if ranks.is_first():
        write_versioned(folder.speeds, {"hardware": hardware, **speeds.model_dump()})
    ranks.wait()
    return speeds


def host_memory() -> int:
    """Return this machine's memory, or its container's limit, which bounds the files that are kept in memory too."""
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return int(psutil.virtual_memory().total if limit == "max" else limit)


def disk_speeds(folder: Path) -> tuple[float, float]:
    """Return the bytes a second that all ranks together write to the folder's disk, and read from it."""
    content = os.urandom(PROBE_BYTES)  # random, as some file systems compress
    with tempfile.TemporaryFile(dir=folder) as file:
        ranks.wait()
        started = time.perf_counter()
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        writing_seconds = _seconds_of_slowest_rank(started)

        if hasattr(os, "posix_fadvise"):  # macOS has no such call
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # or the file is read from memory
        file.seek(0)
        started = time.perf_counter()
        file.read()
        reading_seconds = _seconds_of_slowest_rank(started)
    total_bytes = ranks.count() * PROBE_BYTES
    return total_bytes / writing_seconds, total_bytes / reading_seconds


def _hardware_name() -> str:
    """Return the number of ranks and the first one's device, as in `8 x NVIDIA H100`."""
    device = process_state().device
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{process_state().num_processes} x {ranks.gather([device_name])[0]}"


def _seconds_of_slowest_rank(started: float) -> float:
    return max(ranks.gather([time.perf_counter() - started]))
