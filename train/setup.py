"""A drafter that is ready for the first step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from drafthead.configs.schema import Recipe
from drafthead.data.corpus import Corpus
from drafthead.data.plan import DataPlan
from drafthead.models.batch import Document, fill
from drafthead.models.drafter import Drafter
from drafthead.models.methods import build
from drafthead.train.warm_start import continued

SAMPLE_TOKENS = 8192


def new_drafter(recipe: Recipe, plan: DataPlan, corpus: Corpus) -> tuple[Drafter, Tensor]:
    """With the tokens that it is taught. It proposes only those, unless its head is the target's."""
    target, config, settings = plan.target.ends, plan.drafter, recipe.drafter
    torch.manual_seed(recipe.train.seed)
    known = plan.start.network.vocabulary.cpu() if plan.start else None
    taught = draft_vocabulary(corpus, config.vocab_size, settings.vocab_size or config.vocab_size, known)
    if plan.start:
        rebuilt = taught if settings.rebuild_vocabulary else None
        drafter = continued(plan.start.network, settings.depth, rebuilt, target)
    else:
        drafter = build(config)
        if not config.borrows_head:
            drafter.vocabulary.copy_(taught)
    drafter.borrow(target.embedding, target.teacher.weight)
    taught = taught.to(target.device) if config.borrows_head else drafter.vocabulary
    lengths = corpus.lengths
    sample = corpus.batch(next(fill(torch.randperm(len(lengths)).tolist(), lengths, SAMPLE_TOKENS)), settings.depth)
    if plan.start:
        drafter.condition(sample)
    else:
        drafter.initialize(target.teacher.weight[taught].float() * target.teacher.scale, sample)
    return drafter, taught


def draft_vocabulary(documents: Iterable[Document], vocab_size: int, size: int, known: Tensor | None = None) -> Tensor:
    """The most frequent reply tokens, ascending. Ties go to `known` ones, then to low ids, which are common pieces."""
    counts = torch.zeros(vocab_size, dtype=torch.int64)
    for document in documents:
        written = document.tokens[document.supervised]
        counts.index_add_(0, written, torch.ones_like(written))
    if known is not None:
        counts = 2 * counts + known.bincount(minlength=vocab_size)
    return counts.argsort(descending=True, stable=True)[:size].sort().values
