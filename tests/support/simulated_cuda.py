"""A simulated CUDA machine inside a CPU-only torch. Import it before anything else, in a process of its own.

Its tensors have CUDA's device and dispatch key, so the `is_cuda` branches, CUDA's autocast table and autograd's device
checks all apply. Their values live in a CPU tensor inside, or in a meta tensor where only sizes matter.

It raises where a GPU would fail or race: on mixed devices, on arguments that a fused kernel refuses, and on a tensor
that is used before its stream was waited for. It counts launches, waits and bytes. It says nothing about real kernels,
their speed, or NCCL.

    python -m support.simulated_cuda [--devices N] [--valueless] MODULE_OR_SCRIPT [ARGUMENT ...]
"""

import argparse
import ctypes
import os
import runpy
import sys
import threading
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.attention.bias
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten
CPU = torch.device("cpu")
MEMORY = 85_029_158_912  # of an H100
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
READING = {"_local_scalar_dense", "nonzero", "equal", "_unique2", "masked_select", "bincount"}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "record_stream"}

machine = SimpleNamespace(devices=1, values=CPU, allocated=0, peak=0, sync_debug_mode="default")
_thread = threading.local()  # the current device and stream belong to a thread
_storages, _pinned = weakref.WeakSet(), weakref.WeakSet()
_downloads = []
_unfinished = weakref.WeakKeyDictionary()  # what a side stream has written, with the event that follows it


@dataclass
class Tally:
    """What the device was asked to do."""

    operators: Counter = field(default_factory=Counter)  # launches by name
    waits: Counter = field(default_factory=Counter)  # by cause and calling line
    threads: set = field(default_factory=set)
    devices: set = field(default_factory=set)  # that computed a matrix product
    flops: float = 0  # of matrix products
    overlapped_bytes: int = 0  # uploaded on a side stream
    largest_mask: int = 0  # the elements of an attention mask
    unfused_attention: int = 0  # calls with a mask that no fused kernel takes as it is

    @property
    def launches(self):
        return self.operators.total()


tally = Tally()


@contextmanager
def counting():
    """Count the block's work in a new tally."""
    global tally
    tally = Tally()
    try:
        yield tally
    finally:
        tally = Tally()


def _waited(cause):
    frame = sys._getframe()
    while frame.f_back and "drafthead." not in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    wait = f"{cause} at {frame.f_globals.get('__name__')}:{frame.f_lineno}"
    if machine.sync_debug_mode == "error":
        raise RuntimeError(f"The host waits for the device: {wait}")
    tally.waits[wait] += 1


def _each(change, value):
    if isinstance(value, list | tuple):
        return type(value)([_each(change, part) for part in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _current_device():
    return getattr(_thread, "device", 0)


def _allocate(storage):
    if storage not in _storages:
        _storages.add(storage)
        machine.allocated += storage.nbytes()
        machine.peak = max(machine.peak, machine.allocated)
        weakref.finalize(storage, _free, storage.nbytes())


def _free(size):
    machine.allocated -= size


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device=None, requires_grad=False):
        if device is None:  # Accelerate rebuilds an offloaded weight from its type
            return torch.nn.Parameter(held, requires_grad)
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        self.held = held
        _allocate(held.untyped_storage())
        return self

    def __tensor_flatten__(self):  # so that Module.to swaps weights in place, and tied ones stay tied
        return ["held"], self.device

    @staticmethod
    def __tensor_unflatten__(parts, device, *_):
        return CudaTensor(parts["held"], device)

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def __deepcopy__(self, memo):
        copy = CudaTensor(self.held.clone(), self.device)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def record_stream(self, stream):
        assert isinstance(stream, Stream)

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        return _dispatch(operator, *args, **kwargs or {})


def _dispatch(operator, *args, **kwargs):
    """Run an operator on the values inside its arguments, and wrap its results."""
    tensors = []

    def unwrap(tensor):
        tensors.append(tensor)
        return getattr(tensor, "held", tensor)

    inner_args, inner_values = _each(unwrap, (args, list(kwargs.values())))
    inner_kwargs = dict(zip(kwargs, inner_values, strict=True))
    device = _result_device(operator, args, kwargs, tensors)
    if device.type == "cuda" and "device" in kwargs:
        inner_kwargs["device"] = machine.values
    _count(operator, args, kwargs, device)
    stream = getattr(_thread, "stream", None)
    if not stream and any(tensor.is_cuda and tensor.untyped_storage() in _unfinished for tensor in tensors):
        raise RuntimeError(f"{operator} reads what another stream may still be writing")
    with torch._C._DisableAutocast():
        result = _compute(operator, inner_args, inner_kwargs, device)
    if device.type != "cuda":
        return _late(result) if kwargs.get("non_blocking") else result
    result = _each(lambda held: CudaTensor(held, device), result)
    if stream:
        _each(stream.wrote, result)
    if (out := kwargs.get("out")) is not None and out.shape != result.shape:  # it was resized
        out.data = result
    if operator.is_view or operator._schema.is_mutable:
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return result


def _late(result):
    """Return a download that was not waited for. It holds zeros until the device is synchronised."""
    _downloads.append((late := torch.zeros_like(result), result))
    return late


def _synchronize(*_):
    _waited("synchronize")
    while _downloads:
        late, values = _downloads.pop()
        late.copy_(values)


def _result_device(operator, args, kwargs, tensors):
    """Refuse mixed devices, except in copies, scalars and indices."""
    if operator in INDEXING:
        tensors = [tensor for tensor in tensors if not (tensor.is_cpu and any(tensor is index for index in args[1]))]
    devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    if operator is aten.copy_.default:
        return args[0].device
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {devices}")
    device = kwargs.get("device") or next(iter(devices), CPU)
    return torch.device("cuda", _current_device()) if device == torch.device("cuda") else device


def _count(operator, args, kwargs, device):
    name = operator.overloadpacket.__name__
    tally.threads.add(threading.current_thread().name)
    if not operator.is_view and name not in NO_KERNEL:
        tally.operators[name] += 1
    if name in ("mm", "addmm", "addmm_", "bmm"):
        tally.devices.add(str(device))
        tally.flops += 2 * args[-2].numel() * args[-1].shape[-1]
    if name in READING:
        _waited(name)
    if operator in INDEXING and any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1]):
        _waited("index")
    if name in ("copy_", "_to_copy"):
        source = args[1] if name == "copy_" else args[0]
        non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        if source.is_cpu and device.type == "cuda":
            if not (non_blocking and source.is_pinned()):
                _waited("upload")
            elif getattr(_thread, "stream", None):
                tally.overlapped_bytes += source.nbytes
        elif source.is_cuda and device == CPU and not non_blocking:
            _waited("download")


def _compute(operator, args, kwargs, device):
    if operator in KERNELS:
        return KERNELS[operator](*args, **kwargs)
    if machine.values.type == "meta":
        # Without values, every number reads as 0 and every test as passed.
        if operator is aten._local_scalar_dense.default:
            return True if args[0].dtype == torch.bool else 0
        if operator is aten._to_copy.default and device == CPU:
            dtype = kwargs.get("dtype") or args[0].dtype
            return torch.full(args[0].shape, dtype == torch.bool, dtype=dtype)
        if operator.overloadpacket is aten._fused_adamw_:
            return None
    return operator(*args, **kwargs)


# Attention. Each kernel checks the rules of its namesake on an H100, and then lets the CPU compute.


def _sdpa(query, key, value, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    """It refuses types and strides that no fused kernel takes, and records the size of a mask."""
    assert not torch.backends.cuda.cudnn_sdp_enabled(), "cuDNN's attention makes a plan for each new length"
    assert query.dtype == key.dtype == value.dtype, (query.dtype, key.dtype, value.dtype)
    assert all(states.ndim == 4 and states.stride(-1) == 1 for states in (query, key, value))
    assert enable_gqa or query.shape[1] == key.shape[1]
    if mask is not None:
        assert mask.dtype in (torch.bool, query.dtype), (mask.dtype, query.dtype)
        tally.largest_mask = max(tally.largest_mask, mask.numel())
        tally.unfused_attention += not _suits_masked_kernel(query, key, mask)
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    options = {"attn_mask": mask, "scale": scale}
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, causal, **options)[0]


def _suits_masked_kernel(query, key, mask):
    """Return whether the memory-efficient kernel, the only one that takes a mask, takes these without a copy of it."""
    heads_suit = query.shape[1] == key.shape[1] and query.shape[-1] * query.itemsize % 16 == 0
    is_aligned = mask.stride(-1) == 1 and all(stride % 16 == 0 for stride in mask.stride()[:-1])
    return heads_suit and is_aligned and mask.dtype == query.dtype


def _lower_right(query, key, value, scale):
    queries, keys = query.shape[2], key.shape[2]
    mask = query.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)[0]


def _dense_flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    assert causal
    _require_flash(query, key, value)
    unused = [query.new_empty(0)] * 3
    return _lower_right(query, key, value, scale), *unused, 0, 0, *unused


def _efficient(query, key, value, *rest, scale=None, **_):
    assert rest[6] == 2, "only the lower right causal mask is simulated"
    output = _lower_right(*(states.transpose(1, 2) for states in (query, key, value)), scale)
    return output.transpose(1, 2), *[query.new_empty(0)] * 3, 0, 0


def _require_flash(query, key, value):
    assert query.dtype == key.dtype == value.dtype
    assert query.dtype in (torch.bfloat16, torch.float16)
    assert query.shape[-1] == key.shape[-1] == value.shape[-1]
    assert query.shape[-1] % 8 == 0
    assert query.shape[-1] <= 256
    assert all(states.stride(-1) == 1 for states in (query, key, value))


def _varlen_scores(query, key, layout, causal, scale=None, window_size_left=None, seqused_k=None, **_):
    """Yield each sequence's queries and keys as slices, with its masked scores [heads, queries, keys]."""
    query_offsets, key_offsets, max_query, max_key = layout
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    pairs = zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    for i, ((first, last), (start, stop)) in enumerate(pairs):
        stop = stop if seqused_k is None else start + int(seqused_k[i])
        assert 0 < last - first <= max_query
        assert 0 < stop - start <= max_key
        assert stop <= len(key)
        scores = torch.einsum("qhd,khd->hqk", query[first:last].float(), key[start:stop].float())
        distance = torch.arange(first - last, 0)[:, None] - torch.arange(start - stop, 0)
        hidden = (distance < 0) & causal
        if window_size_left is not None and window_size_left >= 0:
            hidden |= distance > window_size_left
        scores = scores * (scale or query.shape[-1] ** -0.5)
        yield slice(first, last), slice(start, stop), scores.masked_fill(hidden, -torch.inf)


def _varlen_forward(query, key, value, query_offsets, key_offsets, max_query, max_key, _, causal, __, **options):
    _require_flash(query, key, value)
    assert query.ndim == key.ndim == value.ndim == 3
    for counts in (query_offsets, key_offsets, options.get("seqused_k")):
        assert counts is None or (counts.dtype == torch.int32 and counts.is_contiguous())
    output = torch.empty_like(query)
    logsumexp = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    if not query.is_meta:
        assert query_offsets[-1] == len(query)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        layout = query_offsets, key_offsets, max_query, max_key
        for queries, keys, scores in _varlen_scores(query, key, layout, causal, **options):
            output[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[keys].float())
            logsumexp[:, queries] = scores.logsumexp(-1)
    return output, logsumexp, *(query.new_empty(0) for _ in range(3))


def _varlen_backward(pull, query, key, value, output, logsumexp, *rest, scale=None, **options):
    grads = [torch.zeros_like(states, dtype=torch.float32) for states in (query, key, value)]
    group = query.shape[1] // key.shape[1]
    sequences = () if query.is_meta else _varlen_scores(query, key, rest[:4], rest[5], scale, **options)
    for queries, keys, scores in sequences:
        own_keys, own_values = (states[keys].float().repeat_interleave(group, 1) for states in (key, value))
        shares, own_pull = scores.softmax(-1), pull[queries].float()
        at_shares = torch.einsum("qhd,khd->hqk", own_pull, own_values)
        at_scores = shares * (at_shares - (shares * at_shares).sum(-1, keepdim=True))
        at_scores *= scale or query.shape[-1] ** -0.5
        grads[0][queries] = torch.einsum("hqk,khd->qhd", at_scores, own_keys)
        grads[1][keys] = (
            torch.einsum("hqk,qhd->khd", at_scores, query[queries].float()).unflatten(1, (-1, group)).sum(2)
        )
        grads[2][keys] = torch.einsum("hqk,qhd->khd", shares, own_pull).unflatten(1, (-1, group)).sum(2)
    return tuple(grad.to(query.dtype) for grad in grads)


KERNELS = {
    aten._flash_attention_forward.default: _varlen_forward,
    aten._flash_attention_backward.default: _varlen_backward,
}


# Streams and pinned memory. All work is done at once, and only the order in which it was asked for is checked.


class Stream:
    def __init__(self, device=None):
        self.writes = 0

    def wrote(self, tensor):
        self.writes += 1
        _unfinished[tensor.untyped_storage()] = self, self.writes

    def record_event(self):
        return self, self.writes

    def wait_event(self, event):
        for storage, (stream, number) in list(_unfinished.items()):
            if stream is event[0] and number <= event[1]:
                del _unfinished[storage]


@contextmanager
def _on_stream(stream):
    _thread.stream = stream
    try:
        yield
    finally:
        _thread.stream = None


def _pin(tensor):
    assert tensor.is_cpu
    if tensor.is_pinned():
        return tensor
    copy = tensor.clone()
    _pinned.add(copy.untyped_storage())
    return copy


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        pass


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self):
        return torch._C._autograd.DeviceType.CUDA


_kept = []  # what C++ holds pointers to


def _announce_device():
    """Give C++ a device guard for CUDA, and the hooks that autograd asks. This depends on torch's binary layout."""
    guard = _Guard()
    torch._C._acc.register_python_privateuseone_device_guard(guard)
    c10, core = (
        ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)) for name in ("libc10.so", "libtorch_cpu.so")
    )
    guards = (ctypes.c_void_p * 21).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1], guards[20] = guards[20], None  # from PrivateUse1's slot to CUDA's
    core._ZN2at6detail12getCUDAHooksEv.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    hooks = core._ZN2at6detail12getCUDAHooksEv()
    yes = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table = (ctypes.c_void_p * 96)(*hooks[0][:96])
    table[2] = table[4] = table[5] = ctypes.cast(yes, ctypes.c_void_p)  # isBuilt, hasPrimaryContext, init
    hooks[0] = ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))
    torch.autograd.set_multithreading_enabled(False)
    _kept.extend([guard, yes, table])


def _register_kernels():
    everything, some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_dispatch, "CUDA")  # factories have no tensor argument, so they arrive by the CUDA key
    some.impl("scaled_dot_product_attention", _sdpa, "AutogradCUDA")
    some.impl("_scaled_dot_product_flash_attention", _dense_flash, "AutogradCUDA")
    some.impl("_efficient_attention_forward", _efficient, "AutogradCUDA")
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then copies through the dispatcher
    bias = torch.nn.attention.bias
    bias.can_use_flash_attention = lambda given: given.query.dtype != torch.float32 and given.query.shape[-1] <= 256
    bias.can_use_efficient_attention = lambda _: True
    _kept.extend([everything, some])


def _answer_for_torch_cuda():
    card = SimpleNamespace(total_memory=MEMORY, major=9, minor=0, name="Simulated H100", multi_processor_count=132)
    card.memory_clock_rate, card.memory_bus_width = 2619000, 5120
    constants = dict.fromkeys(["_lazy_init", "empty_cache", "manual_seed_all", "set_rng_state"])
    constants |= dict.fromkeys(["_exchange_device", "_maybe_exchange_device"], 0)
    constants |= {"is_available": True, "is_bf16_supported": True, "is_current_stream_capturing": False}
    constants |= {"get_device_properties": card, "get_device_name": card.name, "get_device_capability": (9, 0)}
    constants |= {"get_rng_state": torch.zeros(1), "current_stream": Stream(), "device_count": machine.devices}
    for name, answer in constants.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.mem_get_info = lambda *_: (MEMORY - machine.allocated // machine.devices, MEMORY)
    torch.cuda.memory_allocated = torch.cuda.memory_reserved = lambda *_: machine.allocated
    torch.cuda.max_memory_allocated = lambda *_: machine.peak
    torch.cuda.reset_peak_memory_stats = lambda *_: setattr(machine, "peak", machine.allocated)
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(machine, "sync_debug_mode", mode)
    torch.cuda.synchronize = _synchronize
    torch.cuda.current_device = torch.accelerator.current_device_index = _current_device
    torch.cuda.set_device = lambda device: setattr(_thread, "device", getattr(device, "index", device) or 0)
    torch.cuda.Stream, torch.cuda.stream = Stream, _on_stream
    torch.accelerator.empty_cache = lambda: None
    torch.backends.cuda.is_flash_attention_available = lambda: True
    torch.Tensor.pin_memory = _pin
    torch.Tensor.is_pinned = lambda tensor: tensor.untyped_storage() in _pinned
    torch.Generator = Generator


def install(devices=1, valueless=False):
    """Turn this process into a CUDA machine, for good."""
    machine.devices, machine.values = devices, torch.device("meta") if valueless else CPU
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.modules["bitsandbytes"] = None  # peft would import its CUDA library
    _announce_device()
    _register_kernels()
    _answer_for_torch_cuda()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--valueless", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    sys.modules["support.simulated_cuda"] = sys.modules[__name__]
    install(given.devices, given.valueless)
    sys.argv, code = given.command, 0
    try:
        if sys.argv[0].endswith(".py"):
            sys.path.insert(0, str(Path(sys.argv[0]).parent))
            runpy.run_path(sys.argv[0], run_name="__main__")
        else:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        code = stop.code
    except BaseException:
        traceback.print_exc()
        code = 1
    if isinstance(code, str):
        print(code, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1 if isinstance(code, str) else int(code or 0))  # Python's own clean-up crashes on the borrowed guard


if __name__ == "__main__":
    main()
