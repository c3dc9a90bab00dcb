"""Show that a drafter which is read back from an export proposes what the trained one does."""

import copy

import torch
from torch import Tensor

from drafthead.errors import CheckError
from drafthead.export.state_dict.block import method_fields
from drafthead.export.state_dict.vocabulary import full_head
from drafthead.models.batch import Document, Features, pack
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.block_config import BlockConfig

PROBE_TOKENS = 48
TOLERANCE = 1e-3  # as a share of the largest logit; folding a scale into a weight changes the rounding
# What a block drafter applies after its head. A probe would reach only a few of their rows, so they are compared whole.
BLOCK_HEADS = ("candidate_selector.", "markov_head.", "confidence_head.")


@torch.no_grad()
def require_same_proposals(trained: Drafter, read_back: Drafter) -> None:
    """Raise CheckError unless both drafters give the same logits. They run on random features, without the target."""
    config = trained.config
    is_block = isinstance(config, BlockConfig)
    if is_block:
        _require_same_block_parts(trained, read_back)
    generator = torch.Generator().manual_seed(0)

    def random_rows(count: int) -> Tensor:
        return torch.randn(count, config.hidden_size, generator=generator)

    def random_table() -> Tensor:
        """Return a row for each token. The rows overlap in memory, so that a large vocabulary costs nothing."""
        return torch.randn(config.vocab_size + config.hidden_size, generator=generator).unfold(0, config.hidden_size, 1)

    taps = {layer: random_rows(PROBE_TOKENS - 1) for layer in sorted({*config.taps, *read_back.config.taps})}
    features = Features(random_rows(PROBE_TOKENS - 1), taps)
    document = Document.of_reply([0], range(1, PROBE_TOKENS))
    batch = pack([document], [features], config.depth, torch.device("cpu"))

    # Where only one of them has a copy of the target's embedding or head, the other borrows that.
    embedding = getattr(read_back, "own_embedding", random_table())
    if config.borrows_head == read_back.config.borrows_head:
        head = random_rows(PROBE_TOKENS)
    else:
        owner = read_back if config.borrows_head else trained
        head = full_head(owner.head(0), owner.vocabulary, config.vocab_size).cpu()
    trained = _copy(trained).tie_to_target(embedding, head)
    read_back.tie_to_target(embedding, head)

    trained_states = trained.unroll(batch)
    read_back_states = read_back.unroll(batch)
    for depth_index in range(config.depth):
        previous_tokens = None if is_block else batch.previous_tokens[:, depth_index]
        expected = trained.logits(trained_states[:, depth_index], depth_index, previous_tokens)
        actual = read_back.logits(read_back_states[:, depth_index], depth_index, previous_tokens)
        if not _logits_agree(trained, expected, read_back, actual):
            raise _not_written(f"proposes other tokens than the drafter at depth {depth_index + 1}")


def _require_same_block_parts(trained: Drafter, read_back: Drafter) -> None:
    """Raise CheckError unless two block drafters agree in all that a short probe of their logits cannot show."""

    def parts(drafter: Drafter) -> dict[str, object]:
        config = drafter.config
        assert isinstance(config, BlockConfig)
        tensors = {name: tensor for name, tensor in drafter.state_dict().items() if name.startswith(BLOCK_HEADS)}
        return {"window or causality": config.visibility, **method_fields(config), **tensors}

    expected, actual = parts(trained), parts(read_back)
    for name in expected | actual:
        if not _are_equal(expected.get(name), actual.get(name)):
            raise _not_written(f"has another {name} than the drafter")


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.cpu(), second.cpu())
    return bool(first == second)


def _not_written(difference: str) -> CheckError:
    return CheckError(
        f"Read back, the export {difference}, so it was not written",
        "The drafter itself is untouched. Please report this to drafthead.",
    )


def _copy(drafter: Drafter) -> Drafter:
    """Copy a drafter, so that the caller's stays on its device. The largest tensors are shared, and not copied."""
    shared = [getattr(drafter, name, None) for name in ("embedding", "target_head", "own_embedding")]
    return copy.deepcopy(drafter, memo={id(tensor): tensor for tensor in shared})


def _logits_agree(trained: Drafter, expected: Tensor, read_back: Drafter, actual: Tensor) -> bool:
    """Return whether the export has the trained logit for each of its tokens, and the same best logit."""
    trained_ids = trained.draft_ids(read_back.vocabulary[: actual.shape[1]])
    if (trained_ids < 0).any():
        return False
    # A trained token may be absent only if its logit is the mean, as that of a row which an export fills in is.
    is_absent = read_back.draft_ids(trained.vocabulary[: expected.shape[1]]) < 0
    differences = [
        expected[:, trained_ids] - actual,
        expected.amax(1) - actual.amax(1),
        expected[:, is_absent] - actual.mean(1, keepdim=True),
    ]
    error = torch.cat([difference.flatten() for difference in differences]).abs().max()
    return bool(error <= TOLERANCE * expected.abs().max())
