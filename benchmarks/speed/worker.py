"""What each trainer's process shares. It runs in the peers' environments too, so it knows only torch.

A worker reads one request a line, and answers with one line of JSON. So the steps of all trainers can be interleaved.
"""

import ctypes
import gc
import json
import os
import re
import sys
import time
from functools import cached_property, lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file


class Case:
    """The work of one step. `target` is a folder with the target's config, embedding, last norm and head."""

    def __init__(self, folder, target, device, precision, depth):
        self.folder = Path(folder)
        self.target = target
        self.depth = depth
        self.device = torch.device(device)
        self.dtype = getattr(torch, precision)

    @cached_property
    def tensors(self):
        """The `tokens` and `supervised` [documents, length], their features `taps` and `final`, and `vocabulary`."""
        stored = load_file(self.folder / "features.safetensors")
        return {name: tensor.to(self.device, copy=True) for name, tensor in stored.items()}

    def target_weight(self, name):
        """Return the weight of one of the target's modules."""
        return _weight(self.target, name, self.device)

    def token_maps(self, vocab_size):
        """Return the draft vocabulary as both peers store it: `d2t` and `t2d`."""
        ids = self.tensors["vocabulary"].cpu()
        return ids - torch.arange(len(ids)), torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, ids, True)

    def autocast(self):
        """Return the context of the case's precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


@lru_cache(maxsize=3)  # all modes share a target's three
def _weight(target, name, device):
    return load_file(Path(target, "model.safetensors"))[f"{name}.weight"].to(device, copy=True)


def timed(work, device):
    """Return the seconds that `work()` takes, until the device has finished."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def watch_memory(device):
    """Return a function that tells how far memory has risen, at its highest, above what is held now."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - held
    ctypes.CDLL(None).malloc_trim(0)  # or what an earlier step has freed would hide this one's needs
    Path("/proc/self/clear_refs").write_text("5")
    held = _peak_resident()
    return lambda: _peak_resident() - held


def _peak_resident():
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def serve(prepare):
    """Answer requests. `prepare(case, mode)` returns the trained weights, and a function that runs one step."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the peers print
    steps = {}
    for line in sys.stdin:
        request = json.loads(line)
        case = Case(**request["case"])
        mode = request["mode"]
        try:
            steps = {key: step for key, step in steps.items() if key[0] == case.folder}
            if (case.folder, mode) not in steps:
                torch.manual_seed(0)
                steps[case.folder, mode] = prepare(case, mode)
            answer = _measure(*steps[case.folder, mode], case.device, request["memory"])
        except Exception as error:  # a mode that does not run here is a finding
            first_line = str(error).strip().partition("\n")[0]
            answer = {"error": f"{type(error).__name__}: {first_line}"}
        torch.cuda.empty_cache()
        print(json.dumps(answer), file=answers)


def _measure(weights, step, device, memory):
    if device.type == "cuda":  # its memory went back to the other workers, and taking it again is slow
        step()
        _drop_gradients(weights)
    memory_growth = watch_memory(device) if memory else None
    answer = {"seconds": timed(step, device), "trained": sum(weight.numel() for weight in weights)}
    if memory_growth:
        answer["bytes"] = memory_growth() - sum(weight.grad.nbytes for weight in weights)
    if not all(weight.grad is not None and weight.grad.isfinite().all() and weight.grad.any() for weight in weights):
        raise RuntimeError("A trained weight got no usable gradient")
    _drop_gradients(weights)
    return answer


def _drop_gradients(weights):
    for weight in weights:
        weight.grad = None
