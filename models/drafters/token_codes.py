"""Short codes for tokens, which are the main components of their embeddings."""

import math

import torch
from torch import Tensor

from drafthead.models.drafters.regression import principal_axes, ridge_regression

CODE_SAMPLE = 16384  # the most rows of an embedding that are held in float32 at once


def token_codes(embedding: Tensor, code_size: int) -> Tensor:
    """Return a short code [vocabulary, code size] for each token, so that similar tokens get similar codes."""
    sample = thinned(embedding).float()
    encoder = token_encoder(sample, code_size)
    mean = sample.mean(0)
    return torch.cat([(rows.float() - mean) @ encoder.T for rows in embedding.split(CODE_SAMPLE)])


def thinned(rows: Tensor) -> Tensor:
    """Return at most `CODE_SAMPLE` of these rows, evenly spaced."""
    return rows[:: math.ceil(len(rows) / CODE_SAMPLE)]


def token_encoder(embeddings: Tensor, code_size: int) -> Tensor:
    """Return the map [code size, hidden] from an embedding to its main components, each with mean 0 and variance 1."""
    centred = embeddings - embeddings.mean(0)
    components = principal_axes(centred.T @ centred).T[:, : len(embeddings) - 1]
    components = components[:, torch.arange(code_size) % components.shape[1]]  # repeated, if there are too few
    codes = centred @ components
    return ridge_regression(embeddings, codes / codes.std(0).clamp(min=1e-6), ridge=1e-3)
