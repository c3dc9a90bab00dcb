"""Set two sides against each other, load by load, and hold the candidate to the guardrails."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from drafthead.eval.bench.changes import (
    Changes,
    FigureChange,
    RepeatsBySide,
    load_changes,
    repeats_by_side,
    side_by_side,
)
from drafthead.eval.bench.guardrails import (
    DEFAULT_MARGINS,
    MANDATORY_MARGINS,
    GuardrailCheck,
    Margins,
    Outcome,
    check_load,
    outcome_of,
    sides_with_too_many_errors,
)
from drafthead.eval.bench.measurement import (
    SIDES,
    BenchWorkload,
    SideMeasurement,
    Sides,
    TimedReply,
    replies_of,
    require_same_workload,
)
from drafthead.eval.bench.metrics import SHARE_FIGURES, reply_figures

# These figures are tested for a difference even if they have no guardrail.
_ALWAYS_TESTED = ("tpot_p50", "tokens_per_second", "different_replies")
_NEGLIGIBLE_CHANGE = 0.02  # a smaller change in a time or a rate is no difference, however steady
_FIRST_BAND_BITS = 5  # lengths are grouped as under 32 tokens, and then by powers of two

PromptGroups = dict[str, set[int]]  # the indices of each group's prompts, by the group's label


@dataclass(frozen=True)
class LoadComparison:
    """The figures of both sides at one load: over all requests, and for groups of prompts."""

    concurrency: int
    repeats: int  # of the side that has fewer
    figures: Changes
    by_task: dict[str, Changes]
    by_prompt_length: dict[str, Changes]
    by_reply_length: dict[str, Changes]


@dataclass(frozen=True)
class BenchResult:
    """The figures of one or two sides at every load, and the guardrail checks if there are two."""

    sides: Sides
    margins: Margins
    loads: list[LoadComparison]
    checks: list[GuardrailCheck]

    @property
    def workload(self) -> BenchWorkload:
        """The workload that the sides share."""
        return next(iter(self.sides.values())).workload

    @property
    def outcome(self) -> Outcome | None:
        """What the checks come to, or None for one side alone."""
        return outcome_of(self.checks) if self.checks else None

    @property
    def failing_sides(self) -> list[str]:
        """The sides whose errors are beyond the margin at some load."""
        names = set()
        for load in self.loads:
            names.update(sides_with_too_many_errors(load.figures["error_rate"], self.margins["error_rate"]))
        return sorted(names)

    @property
    def passed(self) -> bool:
        """Whether the result is a go, or one side alone that is fit to be compared later."""
        return self.outcome == "go" if self.checks else not self.failing_sides

    @property
    def differences(self) -> list[tuple[str, FigureChange]]:
        """The name and change of each tested figure that really differs, once for each load at which it does."""
        tested_names = dict.fromkeys([*_ALWAYS_TESTED, *self.margins])
        differences = []
        for load in self.loads:
            differences += [(name, load.figures[name]) for name in tested_names if _differs(name, load.figures[name])]
        return differences

    def load_of(self, check: GuardrailCheck) -> LoadComparison:
        """Return the load at which a check was made."""
        return next(load for load in self.loads if load.concurrency == check.concurrency)

    def figure_of(self, check: GuardrailCheck) -> FigureChange:
        """Return the figure that a check holds to its margin."""
        return self.load_of(check).figures[check.figure]


def compare_sides(sides: Sides, margins: Margins = DEFAULT_MARGINS, hourly_price: float | None = None) -> BenchResult:
    """Return the figures of each load, and their checks if there are two sides."""
    sides = {name: sides[name] for name in SIDES if name in sides}
    first_side, *other_sides = sides.values()
    workload = first_side.workload
    for other_side in other_sides:
        require_same_workload(workload, other_side.workload, subject="The two sides")

    # One side decides the groups, so that both have the same.
    task_groups = _group_by_task(workload)
    prompt_length_groups = _group_by_length(first_side, lambda reply: reply.prompt_tokens)
    reply_length_groups = _group_by_length(first_side, lambda reply: reply.tokens)

    loads = []
    checks = []
    for concurrency in workload.concurrency:
        repeats = repeats_by_side(sides, concurrency)
        load = LoadComparison(
            concurrency=concurrency,
            repeats=min(map(len, repeats.values())),
            figures=load_changes(repeats, workload.is_greedy, hourly_price),
            by_task=_changes_by_group(repeats, task_groups),
            by_prompt_length=_changes_by_group(repeats, prompt_length_groups),
            by_reply_length=_changes_by_group(repeats, reply_length_groups),
        )
        loads.append(load)
        if other_sides:
            checks += check_load(concurrency, load.figures, margins)
    return BenchResult(sides=sides, margins=MANDATORY_MARGINS | margins, loads=loads, checks=checks)


def _differs(name: str, figure: FigureChange) -> bool:
    if not figure.beyond_noise:
        return False
    return name in SHARE_FIGURES or abs(figure.change or 0) > _NEGLIGIBLE_CHANGE


def _group_by_task(workload: BenchWorkload) -> PromptGroups:
    groups = defaultdict(set)
    for index, prompt in enumerate(workload.prompts):
        groups[prompt.task].add(index)
    return dict(sorted(groups.items()))


def _group_by_length(side: SideMeasurement, length_of: Callable[[TimedReply], int | None]) -> PromptGroups:
    """Group the prompts by the median of a token count, in bands that are labelled 1-31, 32-63, 64-127 and so on."""
    lengths_by_prompt = defaultdict(list)
    for reply in side.replies:
        if length := length_of(reply):
            lengths_by_prompt[reply.prompt].append(length)
    prompts_by_bits = defaultdict(set)
    for index, lengths in lengths_by_prompt.items():
        bits = max(int(median(lengths)).bit_length(), _FIRST_BAND_BITS)
        prompts_by_bits[bits].add(index)
    groups = {}
    for bits in sorted(prompts_by_bits):
        shortest = 1 if bits == _FIRST_BAND_BITS else 2 ** (bits - 1)
        groups[f"{shortest}-{2**bits - 1}"] = prompts_by_bits[bits]
    return groups


def _changes_by_group(repeats: RepeatsBySide, groups: PromptGroups) -> dict[str, Changes]:
    replies = {side: replies_of(repeats[side]) for side in repeats}
    changes = {}
    for label, prompt_indices in groups.items():
        values_by_side = {}
        for side in replies:
            values_by_side[side] = reply_figures([reply for reply in replies[side] if reply.prompt in prompt_indices])
        changes[label] = side_by_side(values_by_side)
    return changes
