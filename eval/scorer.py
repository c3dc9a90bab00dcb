"""Run drafters over the replies of the target that they share, by replay or by real speculative decoding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from drafthead.configs.defaults import evaluation_length
from drafthead.configs.engines.registry import any_engine_samples_drafts
from drafthead.configs.sections.eval import Drafts
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.splits.duplicates import find_repeats
from drafthead.data.splits.lengths import begins_with_thinking
from drafthead.data.states_server.remote_target import AnyTarget, require_loaded
from drafthead.errors import InputError
from drafthead.eval.acceptance.breakdown import ReplyRounds
from drafthead.eval.acceptance.rank_tables import Depths, RankTable, tabulate
from drafthead.eval.acceptance.tree_search import best_packed_tree, best_tree, count_paths
from drafthead.eval.decoding import decode, require_decodable
from drafthead.eval.references import ReferenceWriter, ReplyStore, Turn
from drafthead.eval.trees import TreeSearch, plan_tree_search
from drafthead.models import ranks
from drafthead.models.batch import Features
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.target.model import Target
from drafthead.progress import Progress

EXTRA_DEPTHS = 2  # that are scored beyond the trained depth, unless a depth is given
MAX_SEARCH_PROMPTS = 64

TreesByBudget = dict[int, Tree]  # the best tree for each number of nodes


@dataclass(frozen=True, kw_only=True)
class Options:
    """What an evaluation drafts, and how the target answers."""

    depth: int | None = None  # default: the first drafter's trained depth
    generation: GenerationSettings | None = None  # default: what the first drafter was trained with
    drafts: Drafts = "greedy"
    max_new_tokens: int | None = None  # default: by the target's size
    turns: int | None = None  # of each conversation; default: all
    tree: int | None = None  # a number of nodes, to make the headline score that tree's and not a chain's
    # The numbers of nodes of further trees to score. None stands for the usual ones, if a chosen engine takes a tree.
    trees: Sequence[int] | None = ()
    tree_prompts: Sequence[Conversation] = ()  # on which the trees are searched
    export: ExportSettings = field(default_factory=ExportSettings)  # whose engines the trees are for
    decode: bool = False  # really decode, instead of replaying
    prompt_set: str | None = None  # a name for the prompts in the result

    @property
    def tree_sizes(self) -> list[int] | None:
        """The numbers of nodes of all the trees that are asked for, or None if that is left to the engines."""
        if self.tree:
            return [self.tree, *(self.trees or ())]
        return None if self.trees is None else list(self.trees)


class Scorer:
    """Attaches drafters to their target, fills in the options' defaults, and runs the drafters over its replies."""

    def __init__(
        self,
        drafters: Sequence[TrainedDrafter],
        target: AnyTarget,
        options: Options,
        store: ReplyStore,
        progress: Progress,
    ) -> None:
        self.target = target
        self.options = options
        self.progress = progress
        self.networks = [drafter.network for drafter in drafters]
        self.depth = common_depth(drafters, options.depth)
        self.generation = options.generation or drafters[0].record.generation
        default_length = evaluation_length(
            target.identity.hidden_size, begins_with_thinking(target.tokenizer, self.generation)
        )
        self.max_new_tokens = options.max_new_tokens or default_length
        taps = sorted({tap for network in self.networks for tap in network.config.taps})
        self.references = ReferenceWriter(target, self.generation, self.max_new_tokens, taps, store)
        self._note_options_not_followed()
        for drafter in drafters:
            if warning := drafter.attach(target):
                progress.note(warning)

    def samples_drafts(self, drafter: Drafter) -> bool:
        """Return whether this drafter's drafts are sampled, which needs a chain and an engine that can do so."""
        return self._wants_sampled_drafts and not self.options.tree and any_engine_samples_drafts(drafter.config.method)

    def max_scored_depth(self, drafter: Drafter) -> int:
        """Return the depth of the deepest chain or tree that is scored for this drafter."""
        if self.options.depth:
            return self.options.depth
        wanted = max(self.depth, drafter.config.depth + EXTRA_DEPTHS)
        return min(wanted, drafter.config.max_depth)

    def headline_tree(self, trees: TreesByBudget) -> Tree:
        """Return what the headline score drafts: the tree that the options ask for, or else a chain."""
        return trees[self.options.tree] if self.options.tree else Tree.chain(self.depth)

    def scored_depths(self, drafter: Drafter, trees: Iterable[Tree] = ()) -> Depths:
        """Return the depths of all the chains that are scored for this drafter, and those of these trees."""
        return Depths(chains=range(1, self.max_scored_depth(drafter) + 1), trees={tree.depth for tree in trees})

    def tabulate(
        self, prompts: Sequence[Conversation], depths: Sequence[Depths], *, task_name: str
    ) -> list[list[RankTable]]:
        """Return, for each drafter and its `depths`, the rank table of every reply.

        The ranks share the work, and each gets all tables.
        """
        try:
            tables_by_turn = ranks.failing_together(lambda: self._tabulate_share(prompts, depths, task_name))
        except InputError:  # A server has failed, and the first rank is to save every rank's replies.
            self._share_replies()
            raise
        self._share_replies()
        tables_by_turn = ranks.gather(tables_by_turn)
        tables_by_turn.sort(key=lambda tables: (tables[0].turn.prompt_index, tables[0].turn.number))
        return [[tables[index] for tables in tables_by_turn] for index in range(len(self.networks))]

    def search_trees(self, scored_prompts: Sequence[Conversation]) -> list[TreesByBudget]:
        """Return each drafter's best trees. No prompt that they will be scored on takes part in the search."""
        options = self.options
        searches = [self._tree_search(drafter) for drafter in self.networks]
        if not any(search.sizes for search in searches):
            return [{} for _ in self.networks]
        if prompts := _without_repeats_of(scored_prompts, options.tree_prompts)[:MAX_SEARCH_PROMPTS]:
            depths = [
                Depths(trees=[self.max_scored_depth(drafter)] if search.sizes else [])
                for drafter, search in zip(self.networks, searches, strict=True)
            ]
            tables_by_drafter = self.tabulate(prompts, depths, task_name="Searching trees")
            if any(tables_by_drafter):
                return [_best_trees(search, tables) for search, tables in zip(searches, tables_by_drafter, strict=True)]

        if options.tree:
            raise InputError(
                "There is no prompt to search the tree on",
                "Give --tree-prompts that fit the target and differ from the evaluation's prompts.",
            )
        if options.tree_prompts:
            self.progress.note("No tree is searched, because the prompts for that are also evaluated on, or too long.")
        return [{} for _ in self.networks]

    def decode(self, drafter: Drafter, turns: Sequence[Turn], tree: Tree) -> list[ReplyRounds]:
        """Answer each turn again by real speculative decoding, and return its rounds. The ranks share the work."""
        target = require_loaded(self.target, "Decoding")
        require_decodable(target, drafter, tree)
        local_turns = ranks.share(list(enumerate(turns)))
        decoded = {}
        with self.progress.task("Decoding", len(local_turns)) as advance:
            for index, turn in local_turns:
                decoded[index] = self._decode_turn(target, drafter, turn, tree)
                advance(1, "")
        decoded = dict(ranks.gather(list(decoded.items())))
        return [decoded[index] for index in range(len(turns))]

    @property
    def _wants_sampled_drafts(self) -> bool:
        """At temperature 0, sampling the drafts would change nothing."""
        return self.options.drafts == "sampled" and self.generation.temperature > 0

    def _tree_search(self, drafter: Drafter) -> TreeSearch:
        options = self.options
        return plan_tree_search(
            options.tree_sizes, options.export, drafter.config, self.target.identity, self.generation
        )

    def _note_options_not_followed(self) -> None:
        if not self.options.depth and self.depth < self.networks[0].config.depth:
            self.progress.note(f"The drafters are compared at depth {self.depth}, as one of them cannot draft deeper.")
        has_sampling_options = self.generation.top_k or self.generation.top_p < 1 or self.options.drafts == "sampled"
        if has_sampling_options and not self.generation.temperature:
            self.progress.note("At temperature 0, top-k, top-p and sampled drafts change nothing.")
        for drafter in self.networks:
            if self._wants_sampled_drafts and not self.samples_drafts(drafter):
                subject = "a tree" if self.options.tree else drafter.config.method
                self.progress.note(f"No engine samples the drafts of {subject}, so they are greedy.")

    def _tabulate_share(
        self, prompts: Sequence[Conversation], depths: Sequence[Depths], task_name: str
    ) -> list[list[RankTable]]:
        """Return, for each turn of this rank's prompts, a table for each drafter."""
        max_turns = self.options.turns
        local_prompts = ranks.share(list(enumerate(prompts)))
        num_turns = sum(len(conversation.answer_indices[:max_turns]) for _, conversation in local_prompts)
        tables_by_turn = []
        with self.progress.task(task_name, num_turns) as advance:
            for turn, features in self.references.turns(local_prompts, max_turns, lambda done: advance(done, "")):
                tables_by_turn.append(self._tabulate_turn(turn, features, depths))
        return tables_by_turn

    def _share_replies(self) -> None:
        store = self.references.store
        store.replies |= dict(ranks.gather(list(store.replies.items())))

    def _tabulate_turn(self, turn: Turn, features: Features, depths: Sequence[Depths]) -> list[RankTable]:
        tables = []
        for drafter, drafter_depths in zip(self.networks, depths, strict=True):
            sampling = self.generation if self.samples_drafts(drafter) else None
            tables.append(tabulate(self.target, drafter, turn, features, drafter_depths, sampling))
        return tables

    def _decode_turn(self, target: Target, drafter: Drafter, turn: Turn, tree: Tree) -> ReplyRounds:
        prefill_tokens, *tokens_by_round = decode(
            target, drafter, turn.request, tree, self.generation, sampled_drafts=self.samples_drafts(drafter)
        )
        reply = prefill_tokens + [token for tokens in tokens_by_round for token in tokens]
        accepted_by_round = [len(tokens) - 1 for tokens in tokens_by_round]
        return ReplyRounds(replace(turn, reply=reply), accepted_by_round)


def common_depth(drafters: Sequence[TrainedDrafter], depth: int | None) -> int:
    """Return a depth that all these drafters can draft to: `depth`, or else the nearest to the first's trained one."""
    configs = [drafter.network.config for drafter in drafters]
    shallowest = min(configs, key=lambda config: config.max_depth)
    if depth is None:
        return min(configs[0].depth, shallowest.max_depth)
    if not 1 <= depth <= shallowest.max_depth:
        raise InputError(
            f"This {shallowest.method} drafter cannot draft to depth {depth}",
            f"Choose a depth from 1 to {shallowest.max_depth}.",
        )
    return depth


def _without_repeats_of(excluded: Sequence[Conversation], prompts: Sequence[Conversation]) -> list[Conversation]:
    is_repeat = find_repeats(prompts, excluded)
    return [prompt for prompt, repeated in zip(prompts, is_repeat, strict=True) if not repeated]


def _best_trees(search: TreeSearch, tables: Sequence[RankTable]) -> TreesByBudget:
    """Return the best tree for each number of nodes, from tables that hold the ranks of the deepest round."""
    counts = count_paths(row for table in tables for ranks in table.ranks.values() for row in ranks)
    best = best_packed_tree if search.packed else best_tree
    return {nodes: best(counts, nodes) for nodes in search.sizes}
