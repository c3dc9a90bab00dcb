"""The process in which one trainer's steps are timed. It runs in the peers' environments too, without drafthead.

A worker reads one JSON request a line, runs one step, and answers with one line of JSON. That lets `steps.py` have the
trainers take turns, so that a slow moment of the machine hits all alike.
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

# These are file descriptors.
STDOUT = 1
STDERR = 2


class Case:
    """The inputs of a training step, as `cases.py` has written them.

    `folder` holds the documents and their features. `target` is a folder with the target's config, embedding, last
    norm and head. `block` is the shape of a block drafter, from `cases.block_shape`, or None for EAGLE-3. `config`
    is the drafter's config, which only drafthead reads.
    """

    def __init__(self, folder, target, device, precision, depth, block=None, config=None):
        self.folder = Path(folder)
        self.target = target
        self.depth = depth
        self.block = block
        self.config = config
        self.device = torch.device(device)
        self.dtype = getattr(torch, precision)

    @cached_property
    def tensors(self):
        """The case's tensors on the device, by name.

        `tokens` and `supervised` are [documents, length], and `taps` and `final` are their features. `vocabulary` holds
        the target's id of each draft token.
        """
        stored = load_file(self.folder / "features.safetensors")
        return {name: tensor.to(self.device, copy=True) for name, tensor in stored.items()}

    def document_file(self, index):
        """Return the file of one document of a training, whose features together might not fit in memory."""
        return self.folder / f"document-{index}.safetensors"

    def target_weight(self, name):
        """Return the weight of one of the target's modules."""
        return _load_weight(self.target, name, self.device)

    def token_maps(self, vocab_size):
        """Return the draft vocabulary as both peers store it: `d2t` and `t2d`."""
        target_ids = self.tensors["vocabulary"].cpu()
        d2t = target_ids - torch.arange(len(target_ids))  # what to add to a draft id to get the target's
        t2d = torch.zeros(vocab_size, dtype=torch.bool)  # whether a token of the target is in the draft vocabulary
        t2d[target_ids] = True
        return d2t, t2d

    def autocast(self):
        """Return a context that computes in the case's precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


@lru_cache(maxsize=3)  # all modes share one copy of a target's embedding, last norm and head
def _load_weight(target_folder, name, device):
    weights = load_file(Path(target_folder, "model.safetensors"))
    return weights[f"{name}.weight"].to(device, copy=True)


def timed(work, device):
    """Return the seconds that `work()` takes, until the device has finished."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def watch_memory(device):
    """Return a function that gives the peak of memory from now on, in bytes above what is held now."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held_bytes = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - held_bytes
    # Give freed memory back to the system, or this step would reuse an earlier step's and seem to need none.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Linux's code for resetting the peak resident size
    held_bytes = _peak_resident_bytes()
    return lambda: _peak_resident_bytes() - held_bytes


def _peak_resident_bytes():
    status = Path("/proc/self/status").read_text()
    kibibytes = int(re.search(r"VmHWM:\s+(\d+)", status)[1])
    return 1024 * kibibytes


def serve(prepare):
    """Answer the requests on standard input until it closes.

    `prepare(case, mode)` returns the trained weights, and a function that runs one step.
    """
    # The peers print, so keep the real standard output for the answers, and send all else to standard error.
    answers = os.fdopen(os.dup(STDOUT), "w", buffering=1)
    os.dup2(STDERR, STDOUT)
    prepared = {}  # what `prepare` has returned for the current case, by mode
    current_folder = None
    for line in sys.stdin:
        request = json.loads(line)
        case = Case(**request["case"])
        mode = request["mode"]
        if case.folder != current_folder:
            prepared.clear()  # this frees the models of the case before
            current_folder = case.folder
        try:
            if mode not in prepared:
                torch.manual_seed(0)
                prepared[mode] = prepare(case, mode)
            answer = _measure(*prepared[mode], case.device, with_memory=request["memory"])
        except Exception as error:  # that a mode does not run here is a result too
            first_line = str(error).strip().partition("\n")[0]
            answer = {"error": f"{type(error).__name__}: {first_line}"}
        torch.cuda.empty_cache()  # the other workers share the GPU
        print(json.dumps(answer), file=answers)


def _measure(weights, step, device, with_memory):
    """Run a step, and return its `seconds`, the number of `trained` weights and, if asked for, its `bytes`."""
    if device.type == "cuda":  # allocating the memory that was given back is slow, so an untimed step does that
        step()
        _drop_gradients(weights)
    memory_growth = watch_memory(device) if with_memory else None
    seconds = timed(step, device)
    answer = {"seconds": seconds, "trained": sum(weight.numel() for weight in weights)}
    if with_memory:
        gradient_bytes = sum(weight.grad.nbytes for weight in weights)
        answer["bytes"] = memory_growth() - gradient_bytes
    if not all(_has_usable_gradient(weight) for weight in weights):
        raise RuntimeError("A trained weight got no usable gradient")
    _drop_gradients(weights)
    return answer


def _has_usable_gradient(weight):
    gradient = weight.grad
    return gradient is not None and gradient.isfinite().all() and gradient.any()


def _drop_gradients(weights):
    for weight in weights:
        weight.grad = None
