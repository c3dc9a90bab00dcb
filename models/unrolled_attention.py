"""Attention in the unroll: an anchor sees its document up to itself, and its own entry of each later depth.

A fused causal kernel knows only the first part. So each document begins with a sink, one slot that stands for all of an
anchor's own entries. In spare dimensions, the anchor's query gives the sink the score that those entries have together,
and the sink's value reports the share of attention that it got; that share is then divided among them. This is exact,
needs no mask and no kernel of its own, and keeps nothing that grows faster than the text.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from drafthead.models.batch import Batch

SPARE = 8  # two are used, but CUDA's kernels want a multiple of eight
UNSEEN = -1e4  # a score that draws no attention

KeysValues = tuple[Tensor, Tensor]  # each [n, key-value heads, head size]


@dataclass(frozen=True)
class Context:
    """The first depth's keys and values, which all depths read: for each document, a sink and then its rows."""

    keys: Sequence[Tensor]
    values: Sequence[Tensor]
    anchors: Tensor  # their slots

    @staticmethod
    def of(rows: KeysValues, batch: Batch) -> "Context":
        lengths = [span.rows.stop - span.rows.start + 1 for span in batch.spans]
        slots = ((batch.positions == 0) + 1).cumsum(0) - 1
        keys, values = (_behind_sinks(states, slots, sum(lengths)).split(lengths) for states in rows)
        return Context(keys, values, slots[batch.anchors])

    def attend(self, queries: Tensor, chain: Sequence[KeysValues], window: int | None) -> Tensor:
        """`queries` [anchors, heads, head size] also see their own entry of each step of the `chain`."""
        size, lengths = queries.shape[-1], [len(keys) for keys in self.keys]
        reach = window and window - len(chain)
        chain = chain[-window:] if window else chain
        widened, shares = _with_sink_score(queries, [keys for keys, _ in chain])
        placed = widened.new_zeros(sum(lengths), *widened.shape[1:]).index_copy_(0, self.anchors, widened)
        documents = zip(placed.split(lengths), self.keys, self.values, strict=True)
        attended = torch.cat([_causal(*document, size**-0.5, reach) for document in documents])
        return _share_out(attended.index_select(0, self.anchors), shares, [values for _, values in chain])


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float | None = None) -> Tensor:
    """All are [n, heads, head size]. Without a mask it is causal."""
    if visible is not None:  # CUDA's fused kernels take a mask or grouped heads, but not both
        keys, values = (states.repeat_interleave(queries.shape[1] // keys.shape[1], 1) for states in (keys, values))
    heads = (states.transpose(0, 1).unsqueeze(0) for states in (queries, keys, values))
    options = {"is_causal": True, "enable_gqa": True} if visible is None else {"attn_mask": visible}
    return nn.functional.scaled_dot_product_attention(*heads, scale=scale, **options).squeeze(0).transpose(0, 1)  # type: ignore[arg-type]


def _behind_sinks(states: Tensor, slots: Tensor, count: int) -> Tensor:
    sinks = states.new_zeros(count, states.shape[1], states.shape[2] + SPARE)
    sinks[..., -2:] = 1
    return sinks.index_copy_(0, slots, nn.functional.pad(states, (0, SPARE)))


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


def _causal(queries: Tensor, keys: Tensor, values: Tensor, scale: float, reach: int | None) -> Tensor:
    """Only a sliding window that is shorter than the document needs a mask."""
    if reach is None or reach >= len(keys) - 1:
        return attend(queries, keys, values, None, scale)
    visible = keys.new_ones(len(keys), len(keys), dtype=torch.bool).tril_().triu_(1 - reach)
    visible[:, 0] = True
    return attend(queries, keys, values, visible, scale)


def _share_out(attended: Tensor, shares: Tensor, own_values: Sequence[Tensor]) -> Tensor:
    output, spare = attended.split([attended.shape[-1] - SPARE, SPARE], dim=-1)
    weights = (shares * spare[..., -1:].clone()).to(output.dtype)  # a view would keep all of `attended`
    for weight, values in zip(weights.unbind(-1), own_values, strict=True):
        groups = values.shape[1], -1
        output = output.unflatten(1, groups).addcmul(weight.unflatten(1, groups)[..., None], values[:, :, None])
        output = output.flatten(1, 2)
    return output
