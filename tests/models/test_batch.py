import torch
from hypothesis import given
from hypothesis import strategies as st

from drafthead.models.batch import Document, Features, pack


def triples(documents, depth):
    """Each trained (position, depth, label)."""
    features = [Features(torch.zeros(len(document) - 1, 1), {}) for document in documents]
    batch = pack(documents, features, depth, torch.device("cpu"))
    return [
        (int(batch.positions[batch.anchors[anchor]]), level + 1, int(batch.labels[anchor, level]))
        for anchor, level in batch.valid.nonzero().tolist()
    ]


def test_a_three_token_answer_at_depth_three():
    assert triples([Document.of_reply([10, 11], [12, 13, 14])], 3) == [(1, 1, 13), (1, 2, 14), (2, 1, 14)]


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
