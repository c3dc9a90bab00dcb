"""A drafter and its optimiser, ready for the first step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.configs.schema import Recipe, TrainSettings
from drafthead.data.corpus import Corpus
from drafthead.models.batch import Document
from drafthead.models.drafter import Drafter
from drafthead.models.methods import build, configure
from drafthead.train.schedule import fill

SAMPLE_TOKENS = 8192


def new_drafter(recipe: Recipe, corpus: Corpus) -> tuple[Drafter, Tensor]:
    """With the tokens that it is taught. It proposes only those, unless its head is the target's."""
    target, config = corpus.target, configure(recipe.drafter, corpus.target)
    torch.manual_seed(recipe.train.seed)
    drafter = build(config).borrow(target.embedding, target.teacher.weight)
    size = recipe.drafter.vocab_size or config.vocab_size
    taught = draft_vocabulary(corpus.documents, config.vocab_size, size).to(target.device)
    if not config.borrows_head:
        drafter.vocabulary.copy_(taught)
    lengths = [len(document) for document in corpus.documents]
    sample = next(fill(torch.randperm(len(lengths)).tolist(), lengths, SAMPLE_TOKENS))
    head = target.teacher.weight[taught].float() * target.teacher.scale
    drafter.initialize(head, corpus.batch(sample, config.depth))
    return drafter, taught


def draft_vocabulary(documents: Sequence[Document], vocab_size: int, size: int) -> Tensor:
    """The most frequent reply tokens, ascending. Ties go to low ids, which tokenizers give to common pieces."""
    counts = torch.cat([document.tokens[document.supervised] for document in documents]).bincount(minlength=vocab_size)
    return counts.argsort(descending=True, stable=True)[:size].sort().values


def new_optimizer(drafter: Drafter, settings: TrainSettings) -> torch.optim.Optimizer:
    weights = list(drafter.parameters())
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
