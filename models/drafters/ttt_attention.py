"""Attention in an EAGLE's unroll (its "training-time test").

An anchor sees its document up to itself, and its own entry of each later depth, which together are its *chain*.

A fused causal kernel knows only the first part. So each document begins with a *sink*, one key that stands for the
whole chain. In spare dimensions, the anchor's query gives the sink the score that the chain's entries have together,
and the sink's value reports the share of attention that it got. That share is then divided among the entries. This is
exact, and needs no kernel of its own.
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

SPARE = 8  # dimensions that are added to each head; two are used, but CUDA's kernels want a multiple of eight
UNSEEN = -1e4  # a score that draws no attention

KeysValues = tuple[Tensor, Tensor]  # each [n, key-value heads, head size]


@dataclass(frozen=True)
class Context:
    """The first depth's keys and values, which all depths read: for each document, a sink and then its rows."""

    keys: Tensor
    values: Tensor
    key_sequences: Sequences  # how many keys each document has
    query_sequences: Sequences  # how many of its last keys get a query, which is zero unless an anchor lies there
    anchors: Tensor  # the index of each anchor among the queries

    @staticmethod
    def of(rows: KeysValues, batch: Batch) -> "Context":
        """Return the context of a batch, given the keys and values of all its rows."""
        key_lengths = [length + 1 for length in batch.lengths]
        query_lengths = []
        anchor_indices = []
        queries_end = 0
        for span, num_keys in zip(batch.spans, key_lengths, strict=True):
            anchor_rows = batch.anchor_rows[span.anchors]
            num_queries = _count_queries(span.rows, anchor_rows, num_keys)
            query_lengths.append(num_queries)
            queries_end += num_queries
            # A document's queries end with its last row, so an anchor is counted back from there.
            anchor_indices += [queries_end - (span.rows.stop - row) for row in anchor_rows]

        keys, values = rows
        # A row takes one key, and a document's first row takes two: the sink and its own.
        keys_per_row = (batch.positions == 0) + 1
        key_indices = keys_per_row.cumsum(0) - 1
        return Context(
            keys=_with_sinks(keys.to(values.dtype), key_indices, sum(key_lengths)),
            values=_with_sinks(values, key_indices, sum(key_lengths)),
            key_sequences=Sequences(key_lengths),
            query_sequences=Sequences(query_lengths),
            anchors=upload(torch.tensor(anchor_indices, dtype=torch.long), values.device),
        )

    def attend(self, queries: Tensor, chain: Sequence[KeysValues], window: int | None) -> Tensor:
        """Return what `queries` [anchors, heads, head size] draw from the context and from their entries in `chain`."""
        scale = queries.shape[-1] ** -0.5
        context_window = None
        if window:
            context_window = window - len(chain)
            chain = chain[-window:]
        queries = queries.to(self.values.dtype)  # a norm may have undone autocast, which a causal bias bypasses
        wide_queries, chain_shares = _with_sink_score(queries, [keys for keys, _ in chain])
        all_queries = wide_queries.new_zeros(sum(self.query_sequences.lengths), *wide_queries.shape[1:])
        all_queries.index_copy_(0, self.anchors, wide_queries)

        # The kernel's own window would hide the sink.
        sees_all = context_window is None or context_window >= self.key_sequences.longest - 1
        if sees_all and has_flash(all_queries.device, all_queries.dtype, all_queries.shape[-1]):
            attended, _ = flash_attention(
                all_queries, self.keys, self.values, self.query_sequences, self.key_sequences, scale
            )
        else:
            attended = self._attend_by_document(all_queries, context_window, scale)
        return _add_chain(attended.index_select(0, self.anchors), chain_shares, [values for _, values in chain])

    def _attend_by_document(self, all_queries: Tensor, window: int | None, scale: float) -> Tensor:
        keys_by_document = self.keys.split(self.key_sequences.lengths)
        values_by_document = self.values.split(self.key_sequences.lengths)
        queries_by_document = all_queries.split(self.query_sequences.lengths)
        outputs = []
        for queries, keys, values in zip(queries_by_document, keys_by_document, values_by_document, strict=True):
            outputs.append(attend(queries, keys, values, _causal_mask(len(queries), keys, window), scale))
        return torch.cat(outputs)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, scale: float | None = None
) -> Tensor:
    """Run scaled dot-product attention on tensors [n, heads, head size]. Without a mask it is causal.

    Keys and values may have fewer heads than the queries.
    """
    takes_groups = queries.is_cpu  # CUDA's kernels take grouped heads only in half precision and without a mask
    if not takes_groups:
        group_size = queries.shape[1] // keys.shape[1]
        keys = keys.repeat_interleave(group_size, 1)
        values = values.repeat_interleave(group_size, 1)
    queries, keys, values = (states.transpose(0, 1).unsqueeze(0) for states in (queries, keys, values))
    output = scaled_dot_product_attention(
        queries, keys, values, attention_mask, is_causal=attention_mask is None, scale=scale, enable_gqa=takes_groups
    )
    return output.squeeze(0).transpose(0, 1)


def _count_queries(rows: slice, anchor_rows: Sequence[int], num_keys: int) -> int:
    """Return how many of a document's last keys get a query: all, or only those from its first anchor on.

    A causal kernel wants a query for each key. Having fewer takes a mask on a CPU, which pays only if most are spared.
    """
    if not anchor_rows:
        return num_keys
    from_first_anchor = rows.stop - anchor_rows[0]
    return from_first_anchor if 2 * from_first_anchor < num_keys else num_keys


def _with_sinks(states: Tensor, indices: Tensor, num_keys: int) -> Tensor:
    """Widen keys or values by zeros and put them at these indices. The rest are sinks, whose last two values are 1."""
    sinks = states.new_zeros(num_keys, states.shape[1], states.shape[2] + SPARE)
    sinks[..., -2:] = 1
    return sinks.index_copy_(0, indices, pad(states, (0, SPARE)))


def _with_sink_score(queries: Tensor, chain_keys: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the widened queries, and how each chain divides the sink's share: [anchors, heads, entries]."""
    scale = queries.shape[-1] ** -0.5
    spare = queries.new_zeros(*queries.shape[:2], SPARE)
    if not chain_keys:
        spare[..., -1] = UNSEEN / scale
        return torch.cat([queries, spare], dim=-1), spare[..., :0]
    grouped = queries.unflatten(1, (chain_keys[0].shape[1], -1))
    products = [(grouped * keys[:, :, None]).sum(-1, dtype=torch.float32).flatten(1) for keys in chain_keys]
    scores = torch.stack(products, dim=-1) * scale
    sink_score = scores.logsumexp(-1) / scale
    # One bfloat16 is too coarse for a score, so a second holds what the first rounds away.
    rounded = sink_score.to(queries.dtype)
    spare[..., -1] = rounded
    spare[..., -2] = sink_score - rounded
    return torch.cat([queries, spare], dim=-1), scores.softmax(-1)


def _causal_mask(num_queries: int, keys: Tensor, window: int | None) -> Tensor | None:
    """Return the mask for queries at a document's last keys. CUDA's kernels need a real one only for a window."""
    num_skipped = len(keys) - num_queries
    sees_all = window is None or window >= len(keys) - 1
    if sees_all and not num_skipped:
        return None
    if sees_all and keys.is_cuda:
        return causal_lower_right(num_queries, len(keys))
    mask = keys.new_ones(num_queries, len(keys), dtype=torch.bool).tril_(num_skipped)
    if window is not None:
        mask.triu_(num_skipped + 1 - window)
        mask[:, 0] = True  # the sink
    return mask


def _add_chain(attended: Tensor, chain_shares: Tensor, chain_values: Sequence[Tensor]) -> Tensor:
    """Drop the spare dimensions, and add the chain's values in the share of attention that the sink got."""
    output, spare = torch.split(attended, [attended.shape[-1] - SPARE, SPARE], dim=-1)
    sink_share = spare[..., -1:].clone()  # a view would keep all of `attended`
    weights = (chain_shares * sink_share).to(output.dtype)
    for weight, values in zip(weights.unbind(-1), chain_values, strict=True):
        groups = (values.shape[1], -1)
        output = output.unflatten(1, groups).addcmul(weight.unflatten(1, groups)[..., None], values[:, :, None])
        output = output.flatten(1, 2)
    return output
