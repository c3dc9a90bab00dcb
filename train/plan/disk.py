"""What a run writes to its output folder, in bytes by part, and the room that it has there.

The names of the parts are keys of the plan's JSON.
"""

import math
import shutil
from pathlib import Path

from drafthead.configs.engines.fit import planned_serving
from drafthead.configs.schema import Recipe
from drafthead.errors import InputError
from drafthead.files import user_path
from drafthead.models.costs.sizes import served_drafter_size
from drafthead.run_dir import RunFolder
from drafthead.train.plan.duration import num_rows
from drafthead.train.plan.memory import FLOAT32_BYTES
from drafthead.train.plan.meta_run import MetaRun
from drafthead.train.plan.server import PlannedServer

TOKEN_BYTES = 5  # an id and a mask


def disk_parts(run: MetaRun) -> dict[str, int]:
    """Return the size of everything in the run folder when it is at its largest."""
    train = run.recipe.train
    # Beside the latest checkpoints, there are the best and one that is being saved.
    num_checkpoints = min(train.keep_checkpoints + 2, math.ceil(run.num_steps / train.save_every))
    cache = cache_parts(run)
    if not run.cached:
        cache = dict.fromkeys(cache, 0)
    return {
        "tokens": TOKEN_BYTES * (run.workload.train.tokens + run.workload.validation.tokens),
        **cache,
        **_server_parts(run),
        "checkpoints": num_checkpoints * checkpoint_bytes(run),
        "drafter": _saved_bytes(run, run.drafter_weights) + _buffer_bytes(run),
        "exports": sum(_export_bytes(run, engine) for engine in run.recipe.export.engines),
    }


def cache_parts(run: MetaRun) -> dict[str, int]:
    """Return the size of a cache of hidden states, and of the target's embedding and head that are stored with it."""
    rows = num_rows(run.workload.train + run.workload.validation)
    # With a server, the target's own files are as quick to read as a copy.
    return {"features": rows * run.hidden_state_bytes, "ends": 0 if run.served else run.embed_head_bytes}


def _server_parts(run: MetaRun) -> dict[str, int]:
    if not run.served:
        return {}
    server = PlannedServer(run)
    return {"server": server.folder_bytes if server.writes_to_output_disk else 0}


def checkpoint_bytes(run: MetaRun) -> int:
    """Return the size of one checkpoint."""
    return FLOAT32_BYTES * (run.trained.total + run.trained.moments) + _buffer_bytes(run)


def free_disk_bytes(output: str) -> int:
    """Return the room for a run. What it has written already counts as room, as the plan counts that again."""
    run_folder = RunFolder(output)
    nearest = _nearest_folder(run_folder.root, key="output")
    written = [*run_folder.data.rglob("*"), *run_folder.checkpoints.rglob("*")]
    return shutil.disk_usage(nearest).free + sum(path.stat().st_size for path in written if path.is_file())


def free_bytes_of_other_disk(recipe: Recipe) -> int | None:
    """Return the room for cached hidden states in a `data.folder` on another disk than the run's, or else None."""
    if recipe.data.folder is None:
        return None
    shared = _nearest_folder(user_path(recipe.data.folder), key="data.folder")
    own = _nearest_folder(RunFolder(recipe.output).root, key="output")
    return None if shared.stat().st_dev == own.stat().st_dev else shutil.disk_usage(shared).free


def _nearest_folder(path: Path, key: str) -> Path:
    """Return the folder that the recipe's key names, or else the nearest one above it that exists."""
    nearest = next(candidate for candidate in (path, *path.resolve().parents) if candidate.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file", f"Pass {key}=A_FOLDER.")
    return nearest


def _export_bytes(run: MetaRun, engine: str) -> int:
    serving = planned_serving(run.recipe, engine, run.files.facts, run.drafter.config.shape)
    size = _saved_bytes(run, served_drafter_size(run.drafter, reduced_head=serving.keeps_reduced_head).stored)
    if run.recipe.train.joint or run.recipe.target.adapter:  # the target, with its adapter merged into it
        size += run.target_size.stored * run.value_bytes
    if serving.copies_embed_head and run.drafter.config.reads_embedding:
        size += run.embed_head_bytes
    return size


def _saved_bytes(run: MetaRun, num_weights: int) -> int:
    """Return the size on disk of a drafter that has this many weights while it trains."""
    if run.recipe.train.lora:  # the drafter's own adapter is merged into it
        num_weights -= run.trained.total
    return FLOAT32_BYTES * (num_weights + run.trained.target_adapter)  # the target's is stored beside it


def _buffer_bytes(run: MetaRun) -> int:
    """Return the size of the drafter's own buffers, such as its vocabulary. Those of its layers are not saved."""
    return sum(buffer.nbytes for buffer in run.drafter.buffers(recurse=False))
