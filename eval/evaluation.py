"""The evaluation stage: the target answers the prompts once, and each drafter is scored on those answers."""

from collections.abc import Sequence
from typing import NamedTuple

from drafthead.configs.schema import GenerationSettings
from drafthead.data.conversation import Conversation
from drafthead.errors import InputError
from drafthead.eval.acceptance import paired_gain, summarize
from drafthead.eval.breakdown import Walked, breakdown, by_prompt, samples
from drafthead.eval.lookup import lookup_rounds
from drafthead.eval.replay import Rounds
from drafthead.eval.replies import ReplyStore, Turn
from drafthead.eval.result import ChainScore, Evaluation, LookupScore, TreeScore
from drafthead.eval.scorer import Options, Scorer
from drafthead.eval.tables import Table, walk_chain, walk_tree
from drafthead.models.target import Target
from drafthead.models.trained import TrainedDrafter
from drafthead.models.tree import Tree
from drafthead.progress import SILENT, Progress

__all__ = ["Options", "compare", "evaluate"]


class _Lookup(NamedTuple):
    rounds: list[Rounds]
    drafts_per_round: float


def evaluate(
    drafter: TrainedDrafter,
    target: Target,
    prompts: Sequence[Conversation],
    *,
    depth: int | None = None,
    generation: GenerationSettings | None = None,
    max_new_tokens: int = 128,
    decode: bool = False,
    prompt_set: str | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """`compare`, for one drafter and chains of greedy drafts."""
    options = Options(
        depth=depth, generation=generation, max_new_tokens=max_new_tokens, decode=decode, prompt_set=prompt_set
    )
    return compare([drafter], target, prompts, options, progress=progress)[0]


def compare(
    drafters: Sequence[TrainedDrafter],
    target: Target,
    prompts: Sequence[Conversation],
    options: Options,
    store: ReplyStore | None = None,
    progress: Progress = SILENT,
) -> list[Evaluation]:
    """Score drafters on the same text, each against the first. Replies are taken from `store`, and added to it."""
    scorer = Scorer(drafters, target, options, store or ReplyStore(), progress)
    trees, tables = scorer.search_trees(prompts), scorer.tabulate("Evaluating", prompts)
    if not tables[0]:
        raise InputError(f"No prompt fits the target's {target.max_positions} positions", "Give shorter ones.")
    lookup = _lookup([table.turn for table in tables[0]], scorer.depth)
    scored = [_evaluation(scorer, *parts, lookup, len(prompts)) for parts in zip(drafters, tables, trees, strict=True)]
    (first, baseline), *others = scored
    if first.skipped_prompts:
        progress.note(f"{first.skipped_prompts} prompts were left out: too long, or refused by the chat template.")
    answered = {table.turn.conversation for table in tables[0]}
    if unanswered := sum(len(prompts[i].answer_indices[: options.turns]) for i in answered) - first.replies:
        progress.note(f"{unanswered} later turns were left out: too long, or refused by the chat template.")
    return [first, *(found.model_copy(update={"gain": paired_gain(baseline, rounds)}) for found, rounds in others)]


def _evaluation(
    scorer: Scorer, drafter: TrainedDrafter, tables: list[Table], trees: dict[int, Tree], lookup: _Lookup, asked: int
) -> tuple[Evaluation, list[Rounds]]:
    network, options, training = drafter.network, scorer.options, drafter.record.training
    tree = trees[options.tree] if options.tree else Tree.chain(scorer.depth)
    if options.decode:
        walked = scorer.decode(network, tables, tree)
    else:
        walked = walk_tree(tables, tree) if options.tree else walk_chain(tables, scorer.depth)
    turns, rounds = [table.turn for table in tables], by_prompt(walked)
    chains = {depth: by_prompt(walk_chain(tables, depth)) for depth in range(1, scorer.reach(network) + 1)}
    evaluation = Evaluation(
        **summarize(rounds, tree.depth).model_dump(),
        **breakdown(walked, tree.depth),
        depth=tree.depth,
        tree=list(map(list, tree.paths)) if options.tree else None,
        drafts="sampled" if scorer.samples(network) else "greedy",
        mode="decode" if options.decode else "replay",
        method=network.config.method,
        drafter=drafter.fingerprint,
        target=scorer.target.identity.model,
        prompt_set=options.prompt_set,
        dtype=str(scorer.target.model.dtype).removeprefix("torch."),
        generation=scorer.generation,
        max_new_tokens=options.max_new_tokens,
        replies=len(turns),
        prompt_tokens=sum(len(turn.request.prompt) for turn in turns),
        skipped_prompts=asked - len(rounds),
        trained_tokens=training and training.supervised_tokens,
        trained_depth=network.config.depth,
        trained_length=training and training.longest_sample,
        longest_context=max(len(turn.request.prompt) + len(turn.reply) for turn in turns),
        drift=drafter.drift,
        vocabulary_coverage=sum(table.covered for table in tables) / sum(len(turn.reply) for turn in turns),
        by_depth=[
            ChainScore(**summarize(found, depth).model_dump(), depth=depth, beyond_trained=depth > network.config.depth)
            for depth, found in chains.items()
        ],
        trees=[_tree_score(tables, each, chains[each.depth]) for each in dict.fromkeys(trees.values())],
        ngram=LookupScore(
            **summarize(lookup.rounds, scorer.depth).model_dump(),
            drafts_per_round=lookup.drafts_per_round,
            drafter_gain=paired_gain(lookup.rounds, rounds),
        ),
        samples=samples(walked, scorer.answers.chat),
    )
    return evaluation, rounds


def _tree_score(tables: list[Table], tree: Tree, chain: list[Rounds]) -> TreeScore:
    rounds = by_prompt(walk_tree(tables, tree))
    return TreeScore(
        **summarize(rounds, tree.depth).model_dump(),
        depth=tree.depth,
        nodes=len(tree),
        paths=list(map(list, tree.paths)),
        over_chain=paired_gain(chain, rounds),
    )


def _lookup(turns: list[Turn], depth: int) -> _Lookup:
    found = [lookup_rounds(turn.request.prompt, turn.reply, depth) for turn in turns]
    rounds = by_prompt([Walked(turn, own) for turn, (own, _) in zip(turns, found, strict=True)])
    return _Lookup(rounds, sum(drafted for _, drafted in found) / max(sum(map(len, rounds)), 1))
