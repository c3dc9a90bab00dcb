"""The evaluation stage: the target answers the prompts once, and each drafter is scored on those replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.splits.history import trained_on
from drafthead.data.states_server.remote_target import AnyTarget
from drafthead.errors import InputError
from drafthead.eval.acceptance.breakdown import ReplyRounds, breakdown, group_by_prompt, pick_sample_replies
from drafthead.eval.acceptance.loops import is_looping, is_numbered_loop
from drafthead.eval.acceptance.ngram import NgramRounds, lookup_rounds
from drafthead.eval.acceptance.rank_tables import RankTable, walk_chain, walk_tree
from drafthead.eval.acceptance.rejections import count_rejections
from drafthead.eval.acceptance.replay import Rounds
from drafthead.eval.acceptance.statistics import paired_gain, summarize
from drafthead.eval.references import ReplyStore, Turn
from drafthead.eval.result import ChainScore, Evaluation, NgramScore, Scores, TreeScore
from drafthead.eval.scorer import Options, Scorer, TreesByBudget
from drafthead.eval.trees import servings_with_trees
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.progress import SILENT, Progress
from drafthead.wording import count_of

__all__ = ["Options", "compare", "evaluate"]


class _ScoredReply(NamedTuple):
    """What one drafter did on one of the target's replies."""

    table: RankTable
    headline: ReplyRounds  # with the chain or tree of the headline score
    ngram: NgramRounds
    is_looping: bool


@dataclass(frozen=True)
class _DrafterReplies:
    """What one drafter did on all the replies, and the trees that were searched for it."""

    drafter: TrainedDrafter
    trees: TreesByBudget
    replies: list[_ScoredReply]

    @property
    def tables(self) -> list[RankTable]:
        return [reply.table for reply in self.replies]

    @property
    def headline_replies(self) -> list[ReplyRounds]:
        return [reply.headline for reply in self.replies]

    @property
    def headline_rounds(self) -> list[Rounds]:
        return group_by_prompt(self.headline_replies)

    def without_loops(self) -> "_DrafterReplies":
        return replace(self, replies=[reply for reply in self.replies if not reply.is_looping])


def evaluate(
    drafter: TrainedDrafter,
    target: AnyTarget,
    prompts: Sequence[Conversation],
    *,
    depth: int | None = None,
    generation: GenerationSettings | None = None,
    max_new_tokens: int | None = None,
    decode: bool = False,
    prompt_set: str | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """Score one drafter with chains of greedy drafts. `compare` has more options, and `predict` adds the speed-up."""
    options = Options(
        depth=depth, generation=generation, max_new_tokens=max_new_tokens, decode=decode, prompt_set=prompt_set
    )
    (evaluation,) = compare([drafter], target, prompts, options, progress=progress)
    return evaluation


def compare(
    drafters: Sequence[TrainedDrafter],
    target: AnyTarget,
    prompts: Sequence[Conversation],
    options: Options,
    store: ReplyStore | None = None,
    progress: Progress = SILENT,
) -> list[Evaluation]:
    """Score drafters on the same replies, each against the first. Replies are taken from `store`, and added to it."""
    scorer = Scorer(drafters, target, options, store or ReplyStore(), progress)
    # A repeated prompt gets the same reply, and would pass for more evidence.
    distinct_prompts = list(dict.fromkeys(prompts))
    _note_left_out(progress, len(prompts) - len(distinct_prompts), "prompt", "the same as an earlier one")

    trees_by_drafter = scorer.search_trees(distinct_prompts)
    depths = [
        scorer.scored_depths(network, trees.values())
        for network, trees in zip(scorer.networks, trees_by_drafter, strict=True)
    ]
    tables_by_drafter = scorer.tabulate(distinct_prompts, depths, task_name="Evaluating")
    all_turns = [table.turn for table in tables_by_drafter[0]]
    answered_prompts = _answered_prompts(scorer, distinct_prompts, all_turns)
    num_skipped = len(distinct_prompts) - len(answered_prompts)

    tables_by_drafter = [_without_repeated_turns(tables) for tables in tables_by_drafter]
    turns = [table.turn for table in tables_by_drafter[0]]
    _note_left_out(progress, len(all_turns) - len(turns), "turn", "the same as in another prompt")

    # These two depend on the replies alone, so the drafters share them.
    ngram = [lookup_rounds(turn.request.prompt, turn.reply, scorer.depth) for turn in turns]
    looping = [
        is_looping(turn.reply) or is_numbered_loop(scorer.references.chat.display_text(turn.reply)) for turn in turns
    ]

    results = []
    for drafter, tables, trees in zip(drafters, tables_by_drafter, trees_by_drafter, strict=True):
        headline = _run_headline(scorer, drafter, tables, trees)
        replies = [_ScoredReply(*fields) for fields in zip(tables, headline, ngram, looping, strict=True)]
        results.append(_DrafterReplies(drafter, trees, replies))

    first = results[0]
    return [
        _evaluation(scorer, result, None if result is first else first, answered_prompts, num_skipped)
        for result in results
    ]


def _note_left_out(progress: Progress, count: int, noun: str, reason: str) -> None:
    if count:
        progress.note(f"Left out {count_of(count, noun)}: {reason}.")


def _answered_prompts(scorer: Scorer, prompts: list[Conversation], turns: list[Turn]) -> list[Conversation]:
    """Return the prompts of which the target answered at least one turn, and tell the user what it did not answer."""
    if not turns:
        raise InputError(f"No prompt fits the target's {scorer.target.max_positions} positions", "Give shorter ones.")
    answered = [prompts[index] for index in sorted({turn.prompt_index for turn in turns})]
    num_asked_turns = sum(len(prompt.answer_indices[: scorer.options.turns]) for prompt in answered)
    reason = "too long, or refused by the chat template"
    _note_left_out(scorer.progress, len(prompts) - len(answered), "prompt", reason)
    _note_left_out(scorer.progress, num_asked_turns - len(turns), "later turn", reason)
    return answered


def _without_repeated_turns(tables: list[RankTable]) -> list[RankTable]:
    """Keep the first of the turns that ask the same. A few-shot example would otherwise be scored with every prompt."""
    first_by_prompt: dict[tuple[int, ...], RankTable] = {}
    for table in tables:
        first_by_prompt.setdefault(tuple(table.turn.request.prompt), table)
    return list(first_by_prompt.values())


def _run_headline(
    scorer: Scorer, drafter: TrainedDrafter, tables: list[RankTable], trees: TreesByBudget
) -> list[ReplyRounds]:
    """Return the rounds of each reply with the chain or tree of the headline score, replayed or really decoded."""
    tree = scorer.headline_tree(trees)
    if scorer.options.decode:
        return scorer.decode(drafter.network, [table.turn for table in tables], tree)
    if scorer.options.tree:
        return walk_tree(tables, tree)
    return walk_chain(tables, scorer.depth)


def _evaluation(
    scorer: Scorer,
    result: _DrafterReplies,
    baseline: _DrafterReplies | None,
    prompts: list[Conversation],
    num_skipped_prompts: int,
) -> Evaluation:
    """Return one drafter's scores, with the conditions that they hold under."""
    drafter = result.drafter
    config = drafter.network.config
    training = drafter.record.training
    trained_length = training.longest_sample if training else None
    target = scorer.target
    tree = scorer.headline_tree(result.trees)
    turns = [table.turn for table in result.tables]

    num_looping = sum(reply.is_looping for reply in result.replies)
    without_loops = None
    if num_looping:
        without_loops = _scores(scorer, result.without_loops(), baseline.without_loops() if baseline else None)

    was_trained_on = trained_on(drafter, prompts)
    num_draftable_tokens = sum(sum(table.draftable) for table in result.tables)
    num_reply_tokens = sum(len(turn.reply) for turn in turns)
    with_trees = servings_with_trees(scorer.options.export, config, target.identity, scorer.generation)
    return Evaluation(
        **dict(_scores(scorer, result, baseline)),
        **breakdown(result.headline_replies, tree.depth),
        depth=tree.depth,
        tree=_paths_as_lists(tree) if scorer.options.tree else None,
        drafts="sampled" if scorer.samples_drafts(drafter.network) else "greedy",
        mode="decode" if scorer.options.decode else "replay",
        method=config.method,
        drafter=drafter.fingerprint,
        target=target.identity.model,
        target_fingerprint=target.identity.fingerprint,
        prompt_set=scorer.options.prompt_set,
        dtype=target.precision,
        generation=scorer.generation,
        max_new_tokens=scorer.max_new_tokens,
        replies=len(turns),
        prompt_tokens=sum(len(turn.request.prompt) for turn in turns),
        skipped_prompts=num_skipped_prompts,
        looping_replies=num_looping,
        without_loops=without_loops,
        trained_on_prompts=None if was_trained_on is None else sum(was_trained_on),
        trained_tokens=training.supervised_tokens if training else None,
        trained_depth=config.depth,
        depths_interact=config.depths_interact,
        trained_length=trained_length,
        longest_context=max(len(turn.request.prompt) + len(turn.reply) for turn in turns),
        drift=drafter.drift,
        vocabulary_coverage=num_draftable_tokens / num_reply_tokens,
        rejections=count_rejections(result.without_loops().tables, scorer.depth, trained_length),
        trees_served=bool(with_trees),
        tree_engines=[serving.engine.name for serving in with_trees],
        samples=pick_sample_replies(result.headline_replies, scorer.references.chat),
    )


def _scores(scorer: Scorer, result: _DrafterReplies, baseline: _DrafterReplies | None) -> Scores:
    """Return the headline score, and those of every chain, every searched tree and n-gram lookup."""
    network = result.drafter.network
    depths = scorer.scored_depths(network).chains
    chain_rounds = {depth: group_by_prompt(walk_chain(result.tables, depth)) for depth in depths}
    distinct_trees = dict.fromkeys(result.trees.values())  # two budgets may give the same tree
    headline = summarize(result.headline_rounds, scorer.headline_tree(result.trees).depth)
    return Scores(
        **headline.model_dump(),
        by_depth=[_chain_score(chain_rounds[depth], depth, network.config.depth) for depth in depths],
        trees=[_tree_score(result.tables, tree, chain_rounds[tree.depth]) for tree in distinct_trees],
        ngram=_ngram_score(result, scorer.depth),
        gain=paired_gain(baseline.headline_rounds, result.headline_rounds) if baseline else None,
    )


def _chain_score(rounds: list[Rounds], depth: int, trained_depth: int) -> ChainScore:
    return ChainScore(**summarize(rounds, depth).model_dump(), depth=depth, beyond_trained=depth > trained_depth)


def _tree_score(tables: list[RankTable], tree: Tree, chain_rounds: list[Rounds]) -> TreeScore:
    rounds = group_by_prompt(walk_tree(tables, tree))
    return TreeScore(
        **summarize(rounds, tree.depth).model_dump(),
        depth=tree.depth,
        nodes=len(tree),
        paths=_paths_as_lists(tree),
        over_chain=paired_gain(chain_rounds, rounds),
    )


def _ngram_score(result: _DrafterReplies, depth: int) -> NgramScore:
    rounds = group_by_prompt([ReplyRounds(reply.table.turn, reply.ngram.rounds) for reply in result.replies])
    acceptance = summarize(rounds, depth)
    num_drafted = sum(reply.ngram.num_drafted for reply in result.replies)
    return NgramScore(
        **acceptance.model_dump(),
        drafts_per_round=num_drafted / max(acceptance.rounds, 1),
        drafter_gain=paired_gain(rounds, result.headline_rounds),
    )


def _paths_as_lists(tree: Tree) -> list[list[int]]:
    return [list(path) for path in tree.paths]
