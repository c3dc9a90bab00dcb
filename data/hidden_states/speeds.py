"""How fast the ranks compute, and how fast they write and read a run's disk."""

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
from drafthead.models.device import process

PROBE_BYTES = 2**27  # for each rank
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
MATMUL_SHARE = 0.5  # of `torch.mm`'s speed, which whole passes are taken to reach


class Speeds(BaseModel, frozen=True):
    """Each rate is for a second of all ranks together."""

    flops: float
    write: float  # bytes
    read: float
    host_memory: float  # of the machine that has least. Files that it holds are read without the disk


def measured_speeds(folder: DataFolder, dtype: torch.dtype) -> Speeds:
    """Return the speeds of this hardware. They are kept, so that a resumed run decides as the first one did."""
    device, rank_count = process().device, process().num_processes
    name = ranks.gather([torch.cuda.get_device_name(device) if device.type == "cuda" else device.type])[0]
    hardware = f"{rank_count} x {name}"
    stored = read_versioned(folder.speeds) if folder.speeds.exists() else {}
    if all(ranks.gather([stored.get("hardware") == hardware])):
        return Speeds.model_validate(stored)
    flops = MATMUL_SHARE * rank_count * min(ranks.gather([matmul_flops(device, dtype)]))
    write, read = disk_speeds(folder.root)
    speeds = Speeds(flops=flops, write=write, read=read, host_memory=min(ranks.gather([host_memory()])))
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
    content = os.urandom(PROBE_BYTES)  # some file systems compress
    with tempfile.TemporaryFile(dir=folder) as file:
        ranks.wait()
        started = time.perf_counter()
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        writing = max(ranks.gather([time.perf_counter() - started]))
        if hasattr(os, "posix_fadvise"):  # or the file is read from memory. macOS has no such call
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        started = time.perf_counter()
        file.read()
        reading = max(ranks.gather([time.perf_counter() - started]))
    return ranks.count() * PROBE_BYTES / writing, ranks.count() * PROBE_BYTES / reading
