"""The evaluation stage: the target answers the prompts once, and each drafter is scored on those answers."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from drafthead.configs.engines import Serving
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.splits.history import trained_on
from drafthead.errors import InputError
from drafthead.eval.acceptance.breakdown import Walked, breakdown, by_prompt, samples
from drafthead.eval.acceptance.loops import is_looping, is_numbered_loop
from drafthead.eval.acceptance.ngram import lookup_rounds
from drafthead.eval.acceptance.rank_tables import Table, walk_chain, walk_tree
from drafthead.eval.acceptance.replay import Rounds
from drafthead.eval.acceptance.statistics import paired_gain, summarize
from drafthead.eval.references import ReplyStore
from drafthead.eval.result import ChainScore, Evaluation, NgramScore, Scores, TreeScore
from drafthead.eval.scorer import Options, Scorer
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.target.model import Target
from drafthead.progress import SILENT, Progress

__all__ = ["Options", "compare", "evaluate"]


class _Replies(NamedTuple):
    """What one drafter did on some of the target's replies. Each list has an entry for each reply."""

    tables: list[Table]
    walked: list[Walked]  # with the chain or tree of the headline figure
    lookup: list[tuple[Rounds, int]]  # n-gram lookup's rounds, and the tokens that it drafted
    looping: list[bool]

    def without_loops(self) -> "_Replies":
        kept = [not looping for looping in self.looping]
        return _Replies(
            tables=list(compress(self.tables, kept)),
            walked=list(compress(self.walked, kept)),
            lookup=list(compress(self.lookup, kept)),
            looping=[False] * sum(kept),
        )


def evaluate(
    drafter: TrainedDrafter,
    target: Target,
    prompts: Sequence[Conversation],
    *,
    depth: int | None = None,
    generation: GenerationSettings | None = None,
    max_new_tokens: int | None = None,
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
    distinct = list(dict.fromkeys(prompts))  # a repeat gets the same reply, and would pass for more evidence
    if len(distinct) < len(prompts):
        progress.note(f"{len(prompts) - len(distinct)} prompts repeat others and were left out.")
    trees, tables = scorer.search_trees(distinct), scorer.tabulate("Evaluating", distinct)
    turns = [table.turn for table in tables[0]]
    if not turns:
        raise InputError(f"No prompt fits the target's {target.max_positions} positions", "Give shorter ones.")
    answered = [distinct[index] for index in sorted({turn.conversation for turn in turns})]
    if skipped := len(distinct) - len(answered):
        progress.note(f"{skipped} prompts were left out: too long, or refused by the chat template.")
    if unanswered := sum(len(found.answer_indices[: options.turns]) for found in answered) - len(turns):
        progress.note(f"{unanswered} later turns were left out: too long, or refused by the chat template.")
    tables = list(map(_without_repeats, tables))
    if repeated := len(turns) - len(tables[0]):
        progress.note(f"{repeated} turns repeat those of other prompts, and were left out.")
    lookup = [lookup_rounds(table.turn.request.prompt, table.turn.reply, scorer.depth) for table in tables[0]]
    written = [table.turn.reply for table in tables[0]]
    looping = [is_looping(reply) or is_numbered_loop(scorer.answers.chat.text(reply)) for reply in written]
    evaluations, baseline = [], None
    for drafter, own_tables, own_trees in zip(drafters, tables, trees, strict=True):
        replies = _Replies(own_tables, _walk(scorer, drafter, own_tables, own_trees), lookup, looping)
        evaluations.append(_evaluation(scorer, drafter, own_trees, replies, baseline, answered, skipped))
        baseline = baseline or replies
    return evaluations


def _without_repeats(tables: list[Table]) -> list[Table]:
    """Keep one of the turns that ask the same. A few-shot example would otherwise be scored with every prompt."""
    firsts: dict[tuple[int, ...], Table] = {}
    for table in tables:
        firsts.setdefault(tuple(table.turn.request.prompt), table)
    return list(firsts.values())


def _headline_tree(scorer: Scorer, trees: dict[int, Tree]) -> Tree:
    return trees[scorer.options.tree] if scorer.options.tree else Tree.chain(scorer.depth)


def _walk(scorer: Scorer, drafter: TrainedDrafter, tables: list[Table], trees: dict[int, Tree]) -> list[Walked]:
    tree = _headline_tree(scorer, trees)
    if scorer.options.decode:
        return scorer.decode(drafter.network, tables, tree)
    return walk_tree(tables, tree) if scorer.options.tree else walk_chain(tables, scorer.depth)


def _evaluation(
    scorer: Scorer,
    drafter: TrainedDrafter,
    trees: dict[int, Tree],
    replies: _Replies,
    baseline: _Replies | None,
    prompts: list[Conversation],
    skipped_prompts: int,
) -> Evaluation:
    network, options, training = drafter.network, scorer.options, drafter.record.training
    tree, turns = _headline_tree(scorer, trees), [table.turn for table in replies.tables]
    sound, without_loops = replies.without_loops(), None
    if looping := len(turns) - len(sound.tables):
        without_loops = _scores(scorer, drafter, trees, sound, baseline and baseline.without_loops())
    trained = trained_on(drafter, prompts)
    return Evaluation(
        **dict(_scores(scorer, drafter, trees, replies, baseline)),
        **breakdown(replies.walked, tree.depth),
        depth=tree.depth,
        tree=list(map(list, tree.paths)) if options.tree else None,
        drafts="sampled" if scorer.samples(network) else "greedy",
        mode="decode" if options.decode else "replay",
        method=network.config.method,
        drafter=drafter.fingerprint,
        target=scorer.target.identity.model,
        target_fingerprint=scorer.target.identity.fingerprint,
        prompt_set=options.prompt_set,
        dtype=str(scorer.target.model.dtype).removeprefix("torch."),
        generation=scorer.generation,
        max_new_tokens=scorer.max_new_tokens,
        replies=len(turns),
        prompt_tokens=sum(len(turn.request.prompt) for turn in turns),
        skipped_prompts=skipped_prompts,
        looping_replies=looping,
        without_loops=without_loops,
        trained_on_prompts=None if trained is None else sum(trained),
        trained_tokens=training and training.supervised_tokens,
        trained_depth=network.config.depth,
        trained_length=training and training.longest_sample,
        longest_context=max(len(turn.request.prompt) + len(turn.reply) for turn in turns),
        drift=drafter.drift,
        vocabulary_coverage=sum(table.covered for table in replies.tables) / sum(len(turn.reply) for turn in turns),
        trees_served=_serves_trees(scorer, drafter),
        samples=samples(replies.walked, scorer.answers.chat),
    )


def _scores(
    scorer: Scorer, drafter: TrainedDrafter, trees: dict[int, Tree], replies: _Replies, baseline: _Replies | None
) -> Scores:
    network, rounds = drafter.network, by_prompt(replies.walked)
    chains = {depth: by_prompt(walk_chain(replies.tables, depth)) for depth in range(1, scorer.reach(network) + 1)}
    return Scores(
        **summarize(rounds, _headline_tree(scorer, trees).depth).model_dump(),
        by_depth=[
            ChainScore(**summarize(found, depth).model_dump(), depth=depth, beyond_trained=depth > network.config.depth)
            for depth, found in chains.items()
        ],
        trees=[_tree_score(replies.tables, each, chains[each.depth]) for each in dict.fromkeys(trees.values())],
        ngram=_lookup_score(replies, scorer.depth),
        gain=paired_gain(by_prompt(baseline.walked), rounds) if baseline else None,
    )


def _tree_score(tables: list[Table], tree: Tree, chain: list[Rounds]) -> TreeScore:
    rounds = by_prompt(walk_tree(tables, tree))
    return TreeScore(
        **summarize(rounds, tree.depth).model_dump(),
        depth=tree.depth,
        nodes=len(tree),
        paths=list(map(list, tree.paths)),
        over_chain=paired_gain(chain, rounds),
    )


def _lookup_score(replies: _Replies, depth: int) -> NgramScore:
    pairs = zip(replies.tables, replies.lookup, strict=True)
    rounds = by_prompt([Walked(table.turn, own) for table, (own, _) in pairs])
    return NgramScore(
        **summarize(rounds, depth).model_dump(),
        drafts_per_round=sum(drafted for _, drafted in replies.lookup) / max(sum(map(len, rounds)), 1),
        drafter_gain=paired_gain(rounds, by_prompt(replies.walked)),
    )


def _serves_trees(scorer: Scorer, drafter: TrainedDrafter) -> bool:
    """Only NxDI verifies trees: for some methods and targets, and only greedily."""
    config = drafter.network.config
    serving = Serving("nxdi", ExportSettings(), config.method, scorer.target.identity, config.shape)
    if scorer.generation.temperature or not (serving.mode and serving.mode.trees):
        return False
    return serving.obstacle(trained=True) is None
