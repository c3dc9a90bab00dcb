"""The file in which some DFlash checkpoints keep a trained embedding for their mask token."""

from pathlib import Path

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.state_dict.adapter import RESTORE
from drafthead.export.state_dict.block_keys import MASK_EMBEDDING
from drafthead.export.state_dict.embed_head import with_embedding
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.block_config import BlockConfig
from drafthead.models.drafters.registry import build
from drafthead.models.files.weights import unpickled
from drafthead.models.target.files import TargetFiles


def with_mask_embedding(network: Drafter, artifact: Artifact, target: TargetFiles) -> Drafter:
    """Return the drafter with an embedding of its own that holds this file's row, or as it is without such a file."""
    path = artifact.repository.find(MASK_EMBEDDING)
    if path is None or not isinstance(network.config, BlockConfig):
        return network
    row = _read_row(path, network.config)
    config, state_dict = with_embedding(network.config, network.state_dict(), lambda: target)
    stored = state_dict["own_embedding"]
    embedding = stored.to(torch.promote_types(stored.dtype, row.dtype), copy=True)
    embedding[config.mask_token_id] = row
    drafter = build(config)
    drafter.load_state_dict(state_dict | {"own_embedding": embedding}, assign=True)
    return drafter.eval()


def _read_row(path: Path, config: BlockConfig) -> Tensor:
    """Return the mask token's embedding [hidden]. The file holds it alone, or in a dict with the token's id."""
    stored = unpickled(path)
    entries = stored if isinstance(stored, dict) else {"embedding": stored}
    token = entries.get("mask_token_id", config.mask_token_id)
    if token != config.mask_token_id:
        raise InputError(f"{path} is for token {token}, and the config's mask token is {config.mask_token_id}", RESTORE)
    row = entries.get("embedding")
    if not isinstance(row, Tensor) or row.numel() != config.hidden_size or not row.isfinite().all():
        raise InputError(f"{path} does not hold an embedding of {config.hidden_size} finite values", RESTORE)
    return row.detach().flatten()
