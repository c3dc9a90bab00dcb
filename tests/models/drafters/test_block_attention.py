"""The fused attention of many blocks, beside a softmax for each slot."""

import pytest
import torch
from torch.testing import assert_close

from drafthead.models.batch import Document, pack
from drafthead.models.drafters import block_attention
from drafthead.models.drafters.block_attention import GroupedAttention
from drafthead.models.drafters.block_config import Visibility
from support.twins import joined

BLOCK_SIZE = 4
HEADS = 4
KEY_HEADS = 2
HEAD_SIZE = 8


def plain_attention(batch, visibility, queries, context, blocks):
    """Take one slot at a time, and list the keys that it sees by their positions in its document."""
    outputs = []
    for block, anchor in enumerate(batch.anchor_rows):
        root_position = int(batch.positions[anchor]) + 1
        rows = slice(anchor + 1 - root_position, anchor + 1)
        slots = slice(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
        keys, values = (torch.cat([old[rows], new[slots]]) for old, new in zip(context, blocks, strict=True))
        for position, query in enumerate(queries[slots], start=root_position):
            seen = range(position + 1 if visibility.causal else len(keys))
            seen = [other for other in seen if abs(position - other) < (visibility.window or 99)]
            seen_keys, seen_values = (each[seen].repeat_interleave(HEADS // KEY_HEADS, 1) for each in (keys, values))
            shares = (torch.einsum("hd,khd->hk", query, seen_keys) / HEAD_SIZE**0.5).softmax(-1)
            outputs.append(torch.einsum("hk,khd->hd", shares, seen_values))
    return torch.stack(outputs)


@pytest.mark.parametrize("group_slots", [1, 12, 1000])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 3, 7])
def test_groups_equal_a_softmax_for_each_slot_gradients_too(monkeypatch, window, causal, group_slots):
    monkeypatch.setattr(block_attention, "CPU_GROUP_SLOTS", group_slots)
    turn = Document.of_reply(range(6), range(7))
    without_anchors = Document.of_reply(range(3), [1])
    batch = pack([turn, without_anchors, joined(turn, turn)], None, 3, torch.device("cpu"))
    batch = batch.select_anchors([0, 1, 2, 5, 6, 9, 10, 12, 17])
    num_slots = len(batch.anchors) * BLOCK_SIZE
    torch.manual_seed(0)
    sizes = [(num_slots, HEADS), *[(len(batch.tokens), KEY_HEADS)] * 2, *[(num_slots, KEY_HEADS)] * 2]
    inputs = [torch.randn(*size, HEAD_SIZE, dtype=torch.float64, requires_grad=True) for size in sizes]
    arguments = (inputs[0], inputs[1:3], inputs[3:])
    visibility = Visibility(window, causal)

    fused = GroupedAttention(batch, BLOCK_SIZE, visibility)(*arguments)
    plain = plain_attention(batch, visibility, *arguments)
    assert_close(fused, plain)
    with torch.no_grad():
        assert_close(GroupedAttention(batch, BLOCK_SIZE, visibility)(*arguments), plain)
    direction = torch.randn_like(plain)
    assert_close(torch.autograd.grad(fused, inputs, direction), torch.autograd.grad(plain, inputs, direction))
