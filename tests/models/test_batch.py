"""Which rows a batch trains, and where they lie."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from drafthead.models.batch import Document, Features, pack


def triples(documents, depth):
    """Return each trained (position, depth, label)."""
    features = [Features(torch.zeros(len(document) - 1, 1), {}) for document in documents]
    batch = pack(documents, features, depth, torch.device("cpu"))
    return [
        (int(batch.positions[batch.anchors[anchor]]), depth_index + 1, int(batch.labels[anchor, depth_index]))
        for anchor, depth_index in batch.valid.nonzero().tolist()
    ]


def test_a_three_token_answer_at_depth_three():
    assert triples([Document.of_reply([10, 11], [12, 13, 14])], 3) == [(1, 1, 13), (1, 2, 14), (2, 1, 14)]


def test_neighbouring_anchors_share_slots_and_anchors_with_gaps_do_not():
    batch = pack([Document.of_reply([0], range(19))], None, 3, torch.device("cpu"))
    assert batch.pieces(3)[0].slot_rows().tolist() == [1, 2, 3, 4, 5]
    with_gaps = batch.select_anchors([0, 4, 9])
    assert with_gaps.slot_rows().tolist() == [1, 2, 3, 5, 6, 7, 10, 11, 12]
    assert with_gaps.slot_rows()[with_gaps.slots(1)].tolist() == [2, 6, 11]


@given(st.lists(st.lists(st.booleans(), min_size=2, max_size=9), min_size=1, max_size=4), st.integers(1, 5))
def test_no_chain_leaves_its_reply_or_its_document(masks, depth):
    documents = [Document(100 * i + torch.arange(len(mask)), torch.tensor(mask)) for i, mask in enumerate(masks)]
    assert triples(documents, depth) == [
        (t, k, 100 * i + t + k + 1)
        for i, mask in enumerate(masks)
        for t in range(len(mask))
        for k in range(1, depth + 1)
        if t + k + 1 < len(mask) and all(mask[t + 1 : t + k + 2])
    ]
