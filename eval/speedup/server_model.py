"""The speed-up model: the tokens that a round yields, over what the round costs in plain decoding steps.

It imagines a server that always has the same number of requests running, each as long as the evaluation's average one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from drafthead.configs.sections.base import MAX_DEPTH
from drafthead.eval.result import ChainScore, Evaluation, NgramScore
from drafthead.eval.speedup.cost_model import CostModel, Pass
from drafthead.models.costs.speedup import SpeedupAtLoad, SpeedupFigures
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import DraftPass

# `Drafter.passes`: the passes of a round that drafts this tree, after it has read this many verified tokens.
DraftPasses = Callable[[Tree, int], list[DraftPass]]


class AverageRequest(NamedTuple):
    """The lengths of an average request, in tokens."""

    prompt_length: int
    num_decoded: float  # after the prefill
    context_length: int  # halfway through the reply

    @staticmethod
    def of(evaluation: Evaluation, max_positions: int) -> "AverageRequest":
        """Return the average of an evaluation's requests, for a target with this many positions."""
        prompt_length = max(1, round(evaluation.prompt_tokens / evaluation.replies))
        # A loop runs on to the length limit, which would make the prefill look cheap.
        num_replies = evaluation.replies - evaluation.looping_replies
        num_decoded = max(evaluation.judged.tokens, 1) / max(num_replies, 1)
        # The largest round must still fit behind the context.
        max_drafts = max([MAX_DEPTH, *(tree.nodes for tree in evaluation.trees)])
        context_length = min(prompt_length + round(num_decoded / 2), max_positions - max_drafts - 2)
        return AverageRequest(prompt_length, num_decoded, max(1, context_length))


class ScoredTree(NamedTuple):
    """What is drafted in each round, a chain or a branching tree, and the tokens that such a round yields."""

    tree: Tree
    acceptance_length: float


class _PrefillSeconds(NamedTuple):
    alone: float  # the target reads a prompt in a pass of its own
    added: float  # what a prompt adds to a pass that runs anyway, as engines mix prompts into decoding steps
    drafter_added: float  # the same for the drafter


class _RoundSeconds(NamedTuple):
    total: float
    verification: float  # the target's part


class ServerModel:
    """Predicts the speed-up of one drafter on one kind of hardware, at any concurrency."""

    def __init__(self, request: AverageRequest, draft_passes: DraftPasses, costs: CostModel) -> None:
        self.request = request
        self.draft_passes = draft_passes
        self.costs = costs
        self._prefill = self._price_prefill()

    @property
    def prefill_seconds(self) -> float:
        """The time in which the target reads the prompt of a lone request."""
        return self._prefill.alone

    def step_and_round_seconds(self, concurrency: int, scored: ScoredTree) -> tuple[float, float]:
        """Return the time of a plain decoding step, and that of a round with this tree."""
        step_seconds, (cost,) = self._price_rounds(concurrency, [scored])
        return step_seconds, cost.total

    def chain_speedups(self, concurrency: int, chains: Sequence[ChainScore], ngram: NgramScore) -> SpeedupAtLoad:
        """Return the speed-ups of these chains, which are ordered by depth from 1, and that of n-gram lookup."""
        scored = [ScoredTree(Tree.chain(chain.depth), chain.acceptance_length) for chain in chains]
        step_seconds, rounds = self._price_rounds(concurrency, scored)
        token_seconds = [cost.total / chain.acceptance_length for cost, chain in zip(rounds, chains, strict=True)]
        figures = [self._figures(concurrency, step_seconds, seconds) for seconds in token_seconds]

        # N-gram lookup drafts for nothing, and only the rounds in which it finds a match verify more than one token.
        ngram_depth = len(ngram.per_depth)
        extra_for_full_chain = rounds[ngram_depth - 1].verification - step_seconds
        ngram_round_seconds = step_seconds + extra_for_full_chain * ngram.drafts_per_round / ngram_depth

        return SpeedupAtLoad(
            concurrency=concurrency,
            per_token=[chain.per_token for chain in figures],
            per_token_range=[chain.per_token_range for chain in figures],
            end_to_end=[chain.end_to_end for chain in figures],
            end_to_end_range=[chain.end_to_end_range for chain in figures],
            best_depth=token_seconds.index(min(token_seconds)) + 1,
            ngram_per_token=ngram.acceptance_length * step_seconds / ngram_round_seconds,
        )

    def tree_speedup(self, concurrency: int, scored: ScoredTree) -> SpeedupFigures:
        """Return the speed-ups of one tree, per token and end to end."""
        step_seconds, round_seconds = self.step_and_round_seconds(concurrency, scored)
        return self._figures(concurrency, step_seconds, round_seconds / scored.acceptance_length)

    def per_token_speedups(self, concurrency: int, trees: Sequence[ScoredTree]) -> list[float]:
        """Return the speed-up per token of each tree. They are priced together, so that they compare fairly."""
        if not trees:
            return []
        step_seconds, rounds = self._price_rounds(concurrency, trees)
        return [tree.acceptance_length * step_seconds / cost.total for tree, cost in zip(trees, rounds, strict=True)]

    def _figures(self, concurrency: int, step_seconds: float, token_seconds: float) -> SpeedupFigures:
        """Return the speed-ups, if a token takes `step_seconds` without the drafter and `token_seconds` with it."""
        # A request also waits for the prompts of those that arrive while it runs.
        target_prefills = self._prefill.alone + (concurrency - 1) * self._prefill.added
        all_prefills = target_prefills + concurrency * self._prefill.drafter_added
        plain_request_seconds = target_prefills + self.request.num_decoded * step_seconds

        def end_to_end(seconds_per_token: float) -> float:
            return plain_request_seconds / (all_prefills + self.request.num_decoded * seconds_per_token)

        slowest = token_seconds / (1 - self.costs.error)
        fastest = token_seconds / (1 + self.costs.error)
        return SpeedupFigures(
            per_token=step_seconds / token_seconds,
            per_token_range=(step_seconds / slowest, step_seconds / fastest),
            end_to_end=end_to_end(token_seconds),
            end_to_end_range=(end_to_end(slowest), end_to_end(fastest)),
        )

    def _price_prefill(self) -> _PrefillSeconds:
        """Return what one prompt costs. What it adds to a pass is its own time, less that of a one-token prompt."""
        target_pass, drafter_passes = self._prefill_passes(self.request.prompt_length)
        minimal_target_pass, minimal_drafter_passes = self._prefill_passes(1)
        seconds = self._price([target_pass, *drafter_passes, minimal_target_pass, *minimal_drafter_passes])
        drafter = sum(seconds[forward] for forward in drafter_passes)
        minimal_drafter = sum(seconds[forward] for forward in minimal_drafter_passes)
        return _PrefillSeconds(
            alone=seconds[target_pass],
            added=max(seconds[target_pass] - seconds[minimal_target_pass], 0),
            drafter_added=max(drafter - minimal_drafter, 0),
        )

    def _prefill_passes(self, prompt_length: int) -> tuple[Pass, list[Pass]]:
        """Return the pass in which the target reads one prompt, and those in which the drafter does."""
        target_pass = Pass.of_target(num_sequences=1, context_length=0, num_tokens=prompt_length, num_scored=1)
        drafter_passes = [
            Pass.of_drafter(draft_pass, num_sequences=1, context_length=0)
            for draft_pass in self.draft_passes(Tree.chain(1), prompt_length)
        ]
        return target_pass, drafter_passes

    def _price_rounds(self, concurrency: int, trees: Sequence[ScoredTree]) -> tuple[float, list[_RoundSeconds]]:
        """Return the seconds of a plain decoding step, and those of a round with each of these trees."""
        plain_step = self._verification_pass(concurrency, num_drafts=0)
        rounds = [self._round_passes(concurrency, scored) for scored in trees]
        seconds = self._price([plain_step, *(forward for passes in rounds for forward in passes)])
        costs = [
            _RoundSeconds(total=sum(seconds[forward] for forward in passes), verification=seconds[passes[-1]])
            for passes in rounds
        ]
        return seconds[plain_step], costs

    def _round_passes(self, concurrency: int, scored: ScoredTree) -> list[Pass]:
        """Return the passes of a round: the drafter's, which begin with the last round's tokens, then the target's."""
        num_verified = round(scored.acceptance_length)
        drafter_passes = [
            Pass.of_drafter(draft_pass, num_sequences=concurrency, context_length=self.request.context_length)
            for draft_pass in self.draft_passes(scored.tree, num_verified)
        ]
        return [*drafter_passes, self._verification_pass(concurrency, num_drafts=len(scored.tree))]

    def _verification_pass(self, concurrency: int, num_drafts: int) -> Pass:
        """Return the target's pass over its own last token and this many drafts."""
        return Pass.of_target(
            num_sequences=concurrency,
            context_length=self.request.context_length,
            num_tokens=num_drafts + 1,
            num_scored=num_drafts + 1,
        )

    def _price(self, passes: Sequence[Pass]) -> dict[Pass, float]:
        """Return the seconds of these passes. One that is listed several times is timed only once."""
        return self.costs.seconds(list(dict.fromkeys(passes)))
