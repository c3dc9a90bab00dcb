"""Attention in the unroll: an anchor sees its document up to itself, and its own entry of each later depth.

A fused causal kernel knows only the first part. So each document begins with a sink, one slot that stands for all of an
anchor's own entries. In spare dimensions, the anchor's query gives the sink the score that those entries have together,
and the sink's value reports the share of attention that it got; that share is then divided among them. This is exact,
and needs no kernel of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from drafthead.models.batch import Batch
from drafthead.models.device import upload
from drafthead.models.target.varlen import Sequences, flash_attention, has_flash

SPARE = 8  # two are used, but CUDA's kernels want a multiple of eight
UNSEEN = -1e4  # a score that draws no attention

KeysValues = tuple[Tensor, Tensor]  # each [n, key-value heads, head size]


@dataclass(frozen=True)
class Context:
    """The first depth's keys and values, which all depths read: for each document, a sink and then its rows."""

    keys: Tensor
    values: Tensor
    slots: Sequences  # of each document
    asking: Sequences  # the last of those, which get a query
    anchors: Tensor  # their places among the queries

    @staticmethod
    def of(rows: KeysValues, batch: Batch) -> "Context":
        lengths, asking, places = [length + 1 for length in batch.lengths], [], []
        queries = 0
        for span, length in zip(batch.spans, lengths, strict=True):
            anchors = batch.anchor_rows[span.anchors]
            prompt = anchors[0] - span.rows.start + 1 if anchors else 0
            idle = prompt if 2 * prompt > length else 0  # leaving them out takes a mask on a CPU, which costs too
            asking.append(length - idle)
            queries += length - idle
            places += [row - span.rows.stop + queries for row in anchors]
        slots = ((batch.positions == 0) + 1).cumsum(0) - 1
        keys, values = (_behind_sinks(own.to(rows[1].dtype), slots, sum(lengths)) for own in rows)
        anchor_places = upload(torch.tensor(places, dtype=torch.long), keys.device)
        return Context(keys, values, Sequences(lengths), Sequences(asking), anchor_places)

    def attend(self, queries: Tensor, chain: Sequence[KeysValues], window: int | None) -> Tensor:
        """`queries` [anchors, heads, head size] also see their own entry of each step of the `chain`."""
        scale, reach = queries.shape[-1] ** -0.5, window and window - len(chain)
        chain = chain[-window:] if window else chain
        queries = queries.to(self.values.dtype)  # a norm may have undone autocast, which a causal bias bypasses
        widened, shares = _with_sink_score(queries, [keys for keys, _ in chain])
        placed = widened.new_zeros(sum(self.asking.lengths), *widened.shape[1:]).index_copy_(0, self.anchors, widened)
        # The kernel's own window would hide the sink.
        unlimited = reach is None or reach >= self.slots.longest - 1
        if unlimited and has_flash(placed.device, placed.dtype, placed.shape[-1]):
            attended, _ = flash_attention(placed, self.keys, self.values, self.asking, self.slots, scale)
        else:
            attended = self._attend_by_document(placed, reach, scale)
        return _share_out(attended.index_select(0, self.anchors), shares, [values for _, values in chain])

    def _attend_by_document(self, queries: Tensor, reach: int | None, scale: float) -> Tensor:
        documents = [states.split(self.slots.lengths) for states in (self.keys, self.values)]
        outputs = []
        for asking, keys, values in zip(queries.split(self.asking.lengths), *documents, strict=True):
            outputs.append(attend(asking, keys, values, _causal(len(asking), keys, reach), scale))
        return torch.cat(outputs)


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float | None = None) -> Tensor:
    """All but the mask are [n, heads, head size], and keys and values may have fewer heads. No mask means causal."""
    grouped = queries.is_cpu  # CUDA's kernels take grouped heads only in half precision and without a mask
    if not grouped:
        keys, values = (states.repeat_interleave(queries.shape[1] // states.shape[1], 1) for states in (keys, values))
    queries, keys, values = (states.transpose(0, 1).unsqueeze(0) for states in (queries, keys, values))
    output = scaled_dot_product_attention(
        queries, keys, values, visible, is_causal=visible is None, scale=scale, enable_gqa=grouped
    )
    return output.squeeze(0).transpose(0, 1)


def _behind_sinks(states: Tensor, slots: Tensor, count: int) -> Tensor:
    sinks = states.new_zeros(count, states.shape[1], states.shape[2] + SPARE)
    sinks[..., -2:] = 1
    return sinks.index_copy_(0, slots, pad(states, (0, SPARE)))


def _with_sink_score(queries: Tensor, own_keys: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The widened queries, and how an anchor's own entries divide the sink's share: [anchors, heads, entries]."""
    scale, spare = queries.shape[-1] ** -0.5, queries.new_zeros(*queries.shape[:2], SPARE)
    if not own_keys:
        spare[..., -1] = UNSEEN / scale
        return torch.cat([queries, spare], dim=-1), spare[..., :0]
    grouped = queries.unflatten(1, (own_keys[0].shape[1], -1))
    products = [(grouped * keys[:, :, None]).sum(-1, dtype=torch.float32).flatten(1) for keys in own_keys]
    scores = torch.stack(products, dim=-1) * scale
    together = scores.logsumexp(-1) / scale
    spare[..., -1] = rounded = together.to(queries.dtype)
    spare[..., -2] = together - rounded  # one bfloat16 is too coarse for a score
    return torch.cat([queries, spare], dim=-1), scores.softmax(-1)


def _causal(asking: int, keys: Tensor, reach: int | None) -> Tensor | None:
    """What the last slots see. Unless a sliding window cuts into the document, CUDA's kernels need no mask for it."""
    before, unlimited = len(keys) - asking, reach is None or reach >= len(keys) - 1
    if unlimited and (keys.is_cuda or not before):
        return causal_lower_right(asking, len(keys)) if before else None
    visible = keys.new_ones(asking, len(keys), dtype=torch.bool).tril_(before)
    if reach is not None:
        visible.triu_(before + 1 - reach)[:, 0] = True
    return visible


def _share_out(attended: Tensor, shares: Tensor, own_values: Sequence[Tensor]) -> Tensor:
    output, spare = torch.split(attended, [attended.shape[-1] - SPARE, SPARE], dim=-1)
    weights = (shares * spare[..., -1:].clone()).to(output.dtype)  # a view would keep all of `attended`
    for weight, values in zip(weights.unbind(-1), own_values, strict=True):
        groups = values.shape[1], -1
        output = output.unflatten(1, groups).addcmul(weight.unflatten(1, groups)[..., None], values[:, :, None])
        output = output.flatten(1, 2)
    return output
