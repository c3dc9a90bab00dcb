"""Stand-ins for what SGLang needs beyond a CPU's torch: the packages with its kernels, and its attention backends."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

# They are imported, but the code that runs here computes nothing with them.
ABSENT = ("compressed_tensors", "flashinfer", "sgl_kernel", "torchvision")


class Placeholder(type):
    """A class to subclass, call or index. It never gives a tensor, so a model that computes with one fails."""

    def __getattr__(cls, name):
        return placeholder(name)

    def __call__(cls, *arguments, **keywords):
        return super().__call__(*arguments, **keywords) if cls.__base__ is not object else cls  # subclasses are real


def placeholder(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Placeholder(name, (), {})


class Importer:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ABSENT:
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = placeholder


def plain_attention(layer, queries, keys, values, forward_batch, **_):
    """Attend within one sequence. The new keys replace all that were cached from their first position on."""
    positions = forward_batch.positions
    first = int(positions[0])
    new = torch.stack([keys.reshape(len(positions), -1), values.reshape(len(positions), -1)])
    layer.cached = torch.cat([layer.cached[:, :first], new], dim=1) if first else new
    keys, values = layer.cached.unflatten(2, (layer.tp_k_head_num, -1)).transpose(1, 2)
    queries = queries.reshape(len(positions), layer.tp_q_head_num, -1).transpose(0, 1)
    distances = positions[:, None] - torch.arange(keys.shape[1])
    mask = (distances >= 0) | (layer.attn_type.name == "ENCODER_ONLY")
    if layer.sliding_window_size not in (None, -1):
        mask &= distances.abs() <= layer.sliding_window_size  # its backends pass this on as the kernels' window
    attended = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, scale=layer.scaling, enable_gqa=True
    )
    return attended.transpose(0, 1).flatten(1)


class Pool:
    """Takes the place of the pool into which a block drafter's context is written, for `plain_attention` to read."""

    @property
    def layer_router(self):
        return self

    def layer(self, layer_id):
        return self

    def store(self, layer, places, keys, values, *scales):
        layer.cached = torch.stack([keys.flatten(1), values.flatten(1)])


def install():
    """Call this before importing SGLang."""
    from transformers.utils import is_torchvision_available

    assert not is_torchvision_available()  # it remembers the answer, and so never uses the stand-in
    sys.meta_path.insert(0, Importer())

    from sglang.kernels.fused_op import BaseFusedOp
    from sglang.srt.layers.radix_attention import RadixAttention

    BaseFusedOp.forward = lambda operator, *arguments, **keywords: operator.forward_native(*arguments, **keywords)
    RadixAttention.forward = plain_attention
