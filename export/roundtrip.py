"""Show that a drafter read back from an export proposes what the trained one does."""

import copy

import torch

from drafthead.errors import CheckError
from drafthead.export.state_dict.vocabulary import full_head
from drafthead.models.batch import Document, Features, pack
from drafthead.models.drafters.base import Drafter

PROBE_TOKENS = 48
TOLERANCE = 1e-3  # of the largest logit; folding a scale into a weight changes the rounding


@torch.no_grad()
def require_same_proposals(trained: Drafter, read_back: Drafter) -> None:
    """Both run on random features, so an export never loads the target."""
    config, generator = trained.config, torch.Generator().manual_seed(0)

    def noise(rows: int) -> torch.Tensor:
        return torch.randn(rows, config.hidden_size, generator=generator)

    taps = {layer: noise(PROBE_TOKENS - 1) for layer in sorted({*config.taps, *read_back.config.taps})}
    document = Document.of_reply([0], range(1, PROBE_TOKENS))
    batch = pack([document], [Features(noise(PROBE_TOKENS - 1), taps)], config.depth, torch.device("cpu"))
    # Where the export has a copy of the target's embedding or head, both use that.
    embedding = getattr(read_back, "own_embedding", noise(PROBE_TOKENS))
    owners = [found for found in (read_back, trained) if not found.config.borrows_head]
    if len(owners) == 1:
        head = full_head(owners[0].head(0), owners[0].vocabulary, config.vocab_size).cpu()
    else:
        head = noise(PROBE_TOKENS)
    # A copy, which leaves the caller's drafter on its device; the memo spares copying the largest tensors.
    shared = [getattr(trained, name, None) for name in ("embedding", "target_head", "own_embedding")]
    trained = copy.deepcopy(trained, {id(tensor): tensor for tensor in shared}).tie_to_target(embedding, head)
    ours, theirs = trained.unroll(batch), read_back.tie_to_target(embedding, head).unroll(batch)
    for level in range(config.depth):
        expected, found = trained.logits(ours[:, level], level), read_back.logits(theirs[:, level], level)
        # The same logit for each token of the export, and the same best one.
        kept = trained.draft_ids(read_back.vocabulary[: found.shape[1]])
        # A trained token may be absent only if its logit is the mean, as that of a scattered row is.
        lost = read_back.draft_ids(trained.vocabulary[: expected.shape[1]]) < 0
        gaps = [expected[:, kept] - found, found.amax(1) - expected.amax(1), expected[:, lost] - found.mean(1)[:, None]]
        error = torch.cat([gap.flatten() for gap in gaps]).abs().max()
        if (kept < 0).any() or not error <= TOLERANCE * expected.abs().max():
            raise CheckError(
                f"Read back, the export proposes other tokens than the drafter at depth {level + 1}, "
                "so it was not written",
                "The drafter itself is untouched. Please report this to drafthead.",
            )
