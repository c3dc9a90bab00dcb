"""Run drafters over the replies of the target that they share: by replay, or by decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from drafthead.configs.defaults import evaluation_length
from drafthead.configs.engines import MODES
from drafthead.configs.sections.base import MAX_DEPTH
from drafthead.configs.sections.eval import Drafts
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.splits.duplicates import repeats
from drafthead.data.splits.lengths import thinks
from drafthead.errors import InputError
from drafthead.eval import decoding as decoder
from drafthead.eval.acceptance.breakdown import Walked
from drafthead.eval.acceptance.rank_tables import Table, tabulate
from drafthead.eval.acceptance.tree_search import best_packed_tree, best_tree, count_paths
from drafthead.eval.references import Answers, ReplyStore, Turn
from drafthead.models import ranks
from drafthead.models.batch import Features
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.target.model import Target
from drafthead.progress import Progress

FURTHER_DEPTHS = 2  # scored beyond the trained one, unless a depth is given
SEARCH_PROMPTS = 64


@dataclass(frozen=True, kw_only=True)
class Options:
    """Depth and sampling default to the first drafter's own. The length of replies follows the target's size."""

    depth: int | None = None
    generation: GenerationSettings | None = None
    drafts: Drafts = "greedy"
    max_new_tokens: int | None = None
    turns: int | None = None
    tree: int | None = None  # a budget of nodes, to put that tree in the chain's place
    trees: Sequence[int] = ()  # budgets to score beside it
    tree_prompts: Sequence[Conversation] = ()  # on which trees are searched
    decode: bool = False
    prompt_set: str | None = None  # names the prompts in the result


class Scorer:
    """Drafters, attached to the target that they share."""

    def __init__(
        self,
        drafters: Sequence[TrainedDrafter],
        target: Target,
        options: Options,
        store: ReplyStore,
        progress: Progress,
    ) -> None:
        self.target, self.options, self.progress = target, options, progress
        self.networks = [drafter.network for drafter in drafters]
        self.depth = checked_depth(drafters, options.depth)
        self.generation = options.generation or drafters[0].record.generation
        taps = sorted({tap for network in self.networks for tap in network.config.taps})
        usual_length = evaluation_length(target.identity.hidden_size, thinks(target.tokenizer, self.generation))
        self.max_new_tokens = options.max_new_tokens or usual_length
        self.answers = Answers(target, self.generation, self.max_new_tokens, taps, store)
        if self.depth < drafters[0].network.config.depth and not options.depth:
            progress.note(f"They are compared at depth {self.depth}, as one of them cannot draft deeper.")
        limited = self.generation.top_k or self.generation.top_p < 1 or options.drafts == "sampled"
        if limited and not self.generation.temperature:
            progress.note("At temperature 0, top-k, top-p and sampled drafts change nothing.")
        for drafter in drafters:
            if warning := drafter.attach(target):
                progress.note(warning)
            if options.drafts == "sampled" and self.generation.temperature and not self.samples(drafter.network):
                what = "a tree" if options.tree else drafter.network.config.method
                progress.note(f"No engine samples the drafts of {what}, so they are greedy.")

    def samples(self, drafter: Drafter) -> bool:
        """Whether its drafts are sampled. At temperature 0 that would change nothing."""
        wanted = self.options.drafts == "sampled" and self.generation.temperature > 0 and not self.options.tree
        return wanted and MODES["vllm", None][drafter.config.method].samples_drafts

    def reach(self, drafter: Drafter) -> int:
        """The deepest chain or tree that is scored."""
        return self.options.depth or min(max(self.depth, drafter.config.depth + FURTHER_DEPTHS), _deepest(drafter))

    def tabulate(self, name: str, prompts: Sequence[Conversation], greedy: bool = False) -> list[list[Table]]:
        """For each drafter, the table of every reply, on all ranks. If `greedy`, no drafts are sampled."""
        turns, store, rows = self.options.turns, self.answers.store, []
        own = ranks.share(list(enumerate(prompts)))
        with self.progress.task(name, sum(len(found.answer_indices[:turns]) for _, found in own)) as advance:
            for turn, features in self.answers.turns(own, turns, lambda done: advance(done, "")):
                rows.append([self._table(drafter, turn, features, greedy) for drafter in self.networks])
        store.replies |= dict(ranks.gather(list(store.replies.items())))
        rows = sorted(ranks.gather(rows), key=lambda row: (row[0].turn.conversation, row[0].turn.number))
        return [[row[i] for row in rows] for i in range(len(self.networks))]

    def search_trees(self, scored_on: Sequence[Conversation]) -> list[dict[int, Tree]]:
        """For each drafter, its best tree by budget. No prompt that they will be scored on takes part."""
        budgets, offered = sorted({*self.options.trees, self.options.tree or 0} - {0}), self.options.tree_prompts
        prompts = [found for found, shared in zip(offered, repeats(offered, scored_on), strict=True) if not shared]
        prompts = prompts[:SEARCH_PROMPTS]
        tables = self.tabulate("Searching trees", prompts, greedy=True) if prompts and budgets else []
        if not any(tables):
            if self.options.tree:
                cure = "Give --tree-prompts that fit the target, and differ from the evaluation's."
                raise InputError("There is no prompt to search the tree on", cure)
            if self.options.tree_prompts and budgets:
                self.progress.note("No tree is searched, as the prompts for that are evaluated on, or too long.")
            return [{} for _ in self.networks]
        counts = [count_paths(found for table in own for found in table.ranks) for own in tables]
        packed = [MODES["nxdi", 2][drafter.config.method].packed_trees for drafter in self.networks]
        searches = [best_packed_tree if needed else best_tree for needed in packed]
        return [{nodes: search(own, nodes) for nodes in budgets} for own, search in zip(counts, searches, strict=True)]

    def decode(self, drafter: Drafter, tables: list[Table], tree: Tree) -> list[Walked]:
        decoder.require_decodable(self.target, drafter, tree)
        walked, own = [], ranks.share(list(enumerate(table.turn for table in tables)))
        with self.progress.task("Decoding", len(own)) as advance:
            for place, turn in own:
                first, *emitted = decoder.decode(
                    self.target, drafter, turn.request, tree, self.generation, sampled_drafts=self.samples(drafter)
                )
                reply = [*first, *(token for tokens in emitted for token in tokens)]
                walked.append((place, Walked(replace(turn, reply=reply), [len(tokens) - 1 for tokens in emitted])))
                advance(1, "")
        return [found for _, found in sorted(ranks.gather(walked), key=lambda pair: pair[0])]

    def _table(self, drafter: Drafter, turn: Turn, features: Features, greedy: bool) -> Table:
        sampling = self.generation if self.samples(drafter) and not greedy else None
        return tabulate(self.target, drafter, turn, features, self.reach(drafter), sampling)


def checked_depth(drafters: Sequence[TrainedDrafter], depth: int | None) -> int:
    """One that all of them can draft to."""
    shallowest = min((drafter.network for drafter in drafters), key=_deepest)
    if depth is not None and not 1 <= depth <= _deepest(shallowest):
        cure = f"Choose 1 to {_deepest(shallowest)}."
        raise InputError(f"This {shallowest.config.method} drafter cannot draft to depth {depth}", cure)
    return depth or min(drafters[0].network.config.depth, _deepest(shallowest))


def _deepest(drafter: Drafter) -> int:
    return drafter.config.depth if drafter.fixed_depth else MAX_DEPTH
