"""A drafter that is ready for the first step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from drafthead.configs.schema import Recipe
from drafthead.data.context import RunContext
from drafthead.data.dataset import PreparedDataset
from drafthead.errors import InputError
from drafthead.models.batch import Document, fill
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.registry import build
from drafthead.progress import Progress
from drafthead.train.warm_start import continued

SAMPLE_TOKENS = 8192
# A kept vocabulary is refused, or remarked on, below these shares of what a new one of its size would cover.
LEAST_COVERAGE, GOOD_COVERAGE = 0.75, 0.95


def new_drafter(recipe: Recipe, plan: RunContext, corpus: PreparedDataset) -> tuple[Drafter, Tensor]:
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
    drafter.tie_to_target(target.embedding, target.teacher.weight)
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
    counts = _token_counts(documents, vocab_size)
    if known is not None:
        counts = 2 * counts + known.bincount(minlength=vocab_size)
    return counts.argsort(descending=True, stable=True)[:size].sort().values


def check_coverage(plan: RunContext, documents: Iterable[Document], progress: Progress) -> None:
    """Refuse a warm start whose vocabulary misses the replies: it could neither learn nor propose those tokens."""
    if plan.start is None or plan.drafter.borrows_head or plan.recipe.drafter.rebuild_vocabulary:
        return
    kept, counts = plan.start.network.vocabulary.cpu(), _token_counts(documents, plan.drafter.vocab_size)
    covered, possible = (int(part.sum()) / int(counts.sum()) for part in (counts[kept], counts.topk(len(kept)).values))
    finding = (
        f"The vocabulary of {plan.recipe.drafter.init} covers {covered:.0%} of the reply tokens, "
        f"and a new one of its size would cover {possible:.0%}"
    )
    if covered < LEAST_COVERAGE * possible:
        raise InputError(finding, "The replies are kept. Run again with drafter.rebuild_vocabulary=true.")
    if covered < GOOD_COVERAGE * possible:
        progress.note(f"{finding}: drafter.rebuild_vocabulary=true chooses one.")


def _token_counts(documents: Iterable[Document], vocab_size: int) -> Tensor:
    counts = torch.zeros(vocab_size, dtype=torch.int64)
    for document in documents:
        written = document.tokens[document.supervised]
        counts.index_add_(0, written, torch.ones_like(written))
    return counts
