"""Show that a drafter read back from an export proposes what the trained one does."""

import copy

import torch

from drafthead.errors import CheckError
from drafthead.models.batch import Document, pack
from drafthead.models.drafter import Drafter
from drafthead.models.features import Features

PROBE_TOKENS = 48
TOLERANCE = 1e-3  # of the largest logit; folding a scale into a weight changes the rounding


@torch.no_grad()
def require_same_proposals(trained: Drafter, read_back: Drafter) -> None:
    """Both run on random features and embeddings, so an export never needs the target's weights."""
    config, generator = trained.config, torch.Generator().manual_seed(0)

    def noise(rows: int) -> torch.Tensor:
        return torch.randn(rows, config.hidden_size, generator=generator)

    taps = {layer: noise(PROBE_TOKENS - 1) for layer in sorted({*config.taps, *read_back.config.taps})}
    document = Document.of_reply([0], range(1, PROBE_TOKENS))
    batch = pack([document], [Features(noise(PROBE_TOKENS - 1), taps)], config.depth, torch.device("cpu"))
    embedding = noise(PROBE_TOKENS)
    # A copy, which leaves the caller's drafter on its device; the memo keeps the target's table out of it.
    trained = copy.deepcopy(trained, {id(getattr(trained, "embedding", None)): None}).borrow(embedding)
    ours, theirs = trained.unroll(batch), read_back.borrow(embedding).unroll(batch)
    kept = read_back.draft_ids(trained.vocabulary)
    for level in range(config.depth):
        expected, found = trained.logits(ours[:, level], level), read_back.logits(theirs[:, level], level)
        # The same logit for each trained token, and no other token above the best of them.
        error = max((found[:, kept] - expected).abs().max(), (found.amax(1) - expected.amax(1)).abs().max())
        if (kept < 0).any() or not error <= TOLERANCE * expected.abs().max():
            raise CheckError(
                f"Read back, the export proposes other tokens than the drafter at depth {level + 1}, "
                "so it was not written",
                "The drafter itself is untouched. Please report this to drafthead.",
            )
