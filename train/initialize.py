"""The drafter as it is before the first step: its first weights, and its draft vocabulary."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from drafthead.configs.schema import Recipe
from drafthead.data.context import RunContext
from drafthead.data.dataset import PreparedDataset
from drafthead.errors import InputError
from drafthead.models.batch import Batch, Document, group_by_budget
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.registry import build
from drafthead.progress import SILENT, Progress
from drafthead.train.warm_start import continued_drafter

SAMPLE_TOKENS = 8192  # of the data that a drafter sees to set its first weights
FITTING_BATCH_TOKENS = 4096  # of the data that it is then fitted to, at once
MAX_TOKENS_PER_REPLY_TOKEN = 16  # which bounds the fit's time if the prompts are long
# A warm start's vocabulary should cover these shares of the reply tokens that a new one of its size would cover.
MIN_COVERAGE = 0.75  # below this, the run is refused
GOOD_COVERAGE = 0.95  # below this, the user is told


def initial_drafter(
    recipe: Recipe,
    context: RunContext,
    dataset: PreparedDataset,
    *,
    fitting_budget: float = math.inf,
    progress: Progress = SILENT,
) -> tuple[Drafter, Tensor]:
    """Return the drafter to train, and the ids of the tokens that its loss covers.

    The drafter proposes only those tokens, unless it uses the target's head. Its first weights are fitted to at most
    `fitting_budget` tokens. This seeds torch's global generator.
    """
    torch.manual_seed(recipe.train.seed)
    target = context.target.embed_head
    config = context.drafter
    settings = recipe.drafter
    start = context.init_drafter.network if context.init_drafter else None
    loss_vocab = draft_vocabulary(
        dataset,
        vocab_size=config.vocab_size,
        size=config.loss_vocab_size(settings),
        preferred=start.vocabulary.cpu() if start else None,
    )
    if start:
        new_vocabulary = loss_vocab if settings.rebuild_vocabulary else None
        drafter = continued_drafter(start, settings, new_vocabulary, target)
    else:
        drafter = build(config)
        if not config.borrows_head:
            drafter.vocabulary.copy_(loss_vocab)
    drafter.tie_to_target(target.embedding, target.teacher.weight)
    loss_vocab = loss_vocab.to(target.device) if config.borrows_head else drafter.vocabulary

    sample = _random_batch(dataset, settings.depth)
    if start:
        drafter.prepare_warm_start(sample)
    else:
        head = target.teacher.weight[loss_vocab].float() * target.teacher.scale
        drafter.initialize(head, sample)
        if drafter.fitting_tokens and fitting_budget:
            documents = fitting_sample(dataset, drafter.fitting_tokens, fitting_budget)
            drafter.fit(head, _passes_over(dataset, documents, progress))
    return drafter, loss_vocab


def draft_vocabulary(
    documents: Iterable[Document], vocab_size: int, size: int, preferred: Tensor | None = None
) -> Tensor:
    """Return the ids of the `size` most frequent reply tokens, ascending.

    Ties go to the `preferred` ids, and then to low ids, which tokenizers give to common pieces.
    """
    scores = _reply_token_counts(documents, vocab_size)
    if preferred is not None:
        scores = 2 * scores + preferred.bincount(minlength=vocab_size)
    most_frequent = scores.argsort(descending=True, stable=True)[:size]
    return most_frequent.sort().values


def check_coverage(context: RunContext, documents: Iterable[Document], progress: Progress) -> None:
    """Refuse a warm start whose vocabulary misses many reply tokens, as it could neither learn nor propose them."""
    if context.init_drafter is None or context.drafter.borrows_head or context.recipe.drafter.rebuild_vocabulary:
        return
    vocabulary = context.init_drafter.network.vocabulary.cpu()
    counts = _reply_token_counts(documents, context.drafter.vocab_size)
    num_tokens = int(counts.sum())
    coverage = int(counts[vocabulary].sum()) / num_tokens
    best_coverage = int(counts.topk(len(vocabulary)).values.sum()) / num_tokens
    finding = (
        f"The vocabulary of {context.recipe.drafter.init} covers {coverage:.0%} of the reply tokens, "
        f"and a new one of its size would cover {best_coverage:.0%}"
    )
    if coverage < MIN_COVERAGE * best_coverage:
        raise InputError(finding, "The replies are kept. Run again with drafter.rebuild_vocabulary=true.")
    if coverage < GOOD_COVERAGE * best_coverage:
        progress.note(f"{finding}: drafter.rebuild_vocabulary=true chooses one.")


def _random_batch(dataset: PreparedDataset, depth: int) -> Batch:
    order = torch.randperm(len(dataset)).tolist()
    indices = next(group_by_budget(order, dataset.lengths, SAMPLE_TOKENS))
    return dataset.batch(indices, depth)


def fitting_sample(dataset: PreparedDataset, reply_tokens: int, budget: float) -> list[int]:
    """Return the indices of random documents that together have so many reply tokens.

    The sample ends sooner once it has `budget` tokens in all, or too many for each reply token that is wanted.
    """
    tokens_left = min(budget, MAX_TOKENS_PER_REPLY_TOKEN * reply_tokens)
    chosen = []
    for index in torch.randperm(len(dataset)).tolist():
        chosen.append(index)
        reply_tokens -= int(dataset[index].supervised.sum())
        tokens_left -= dataset.lengths[index]
        if reply_tokens <= 0 or tokens_left <= 0:
            break
    return chosen


def _passes_over(
    dataset: PreparedDataset, documents: list[int], progress: Progress
) -> Callable[[int], Iterator[Batch]]:
    """Return a function that reads these documents once more with each call, and shows how far it has come."""
    groups = list(group_by_budget(documents, dataset.lengths, FITTING_BATCH_TOKENS))
    pass_numbers = itertools.count(1)

    def read(depth: int) -> Iterator[Batch]:
        with progress.task(f"Fitting, pass {next(pass_numbers)}", len(groups)) as advance:
            for indices in groups:
                yield dataset.batch(indices, depth)
                advance(1, "")

    return read


def _reply_token_counts(documents: Iterable[Document], vocab_size: int) -> Tensor:
    counts = torch.zeros(vocab_size, dtype=torch.int64)
    for document in documents:
        reply_tokens = document.tokens[document.supervised]
        counts.index_add_(0, reply_tokens, torch.ones_like(reply_tokens))
    return counts
