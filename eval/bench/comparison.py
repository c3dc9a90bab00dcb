"""Set two sides against each other, load by load, and hold the candidate to the guardrails."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from drafthead.eval.bench.changes import Loaded, Pair, Pairs, changes_at, paired
from drafthead.eval.bench.checks import Check, Outcome, checks_of, failing_sides, outcome_of
from drafthead.eval.bench.guardrails import ALWAYS, DEFAULT, Margins
from drafthead.eval.bench.measurement import SIDES, Measurement, require_same
from drafthead.eval.bench.metrics import SHARES, of_replies

ALWAYS_TESTED = ("tpot_p50", "tokens_per_second", "different_replies")  # for a difference, even without a guardrail
NEGLIGIBLE = 0.02  # a smaller change in a time or a rate is no difference, however steady


@dataclass(frozen=True)
class Load:
    concurrency: int
    repeats: int  # of the side that has fewer
    figures: Pairs
    by_task: dict[str, Pairs]
    by_prompt_length: dict[str, Pairs]
    by_reply_length: dict[str, Pairs]


@dataclass(frozen=True)
class Comparison:
    sides: Mapping[str, Measurement]
    margins: Margins
    loads: list[Load]
    checks: list[Check]  # none for one side alone

    @property
    def outcome(self) -> Outcome | None:
        return outcome_of(self.checks) if self.checks else None

    @property
    def failing(self) -> list[str]:
        """The sides whose errors are beyond the margin at some load."""
        margin = self.margins["error_rate"]
        return sorted({side for load in self.loads for side in failing_sides(load.figures["error_rate"], margin)})

    @property
    def passed(self) -> bool:
        """Whether it is a go, or one side alone that is fit to be compared later."""
        return self.outcome == "go" if self.checks else not self.failing

    @property
    def differences(self) -> list[tuple[Load, str]]:
        tested = dict.fromkeys([*ALWAYS_TESTED, *self.margins])
        return [(load, name) for load in self.loads for name in tested if _differs(name, load.figures[name])]

    def load_of(self, check: Check) -> Load:
        return next(load for load in self.loads if load.concurrency == check.concurrency)

    def pair(self, check: Check) -> Pair:
        return self.load_of(check).figures[check.figure]


def compare(sides: Mapping[str, Measurement], margins: Margins = DEFAULT, price: float | None = None) -> Comparison:
    """Return the figures of each load, and their checks if there are two sides."""
    sides = {side: sides[side] for side in SIDES if side in sides}
    first, *others = sides.values()
    for other in others:
        require_same(first.workload, other.workload, "The two sides")
    groups = _groups(first)
    loads = []
    checks = []
    for concurrency in first.workload.concurrency:
        loaded = {name: side.repeats_at(concurrency) for name, side in sides.items()}
        figures = changes_at(loaded, first.workload.greedy, price)
        splits = ({label: _split(loaded, prompts) for label, prompts in group.items()} for group in groups)
        loads.append(Load(concurrency, min(map(len, loaded.values())), figures, *splits))
        if others:
            checks += checks_of(concurrency, figures, margins)
    return Comparison(sides, ALWAYS | margins, loads, checks)


def _differs(name: str, pair: Pair) -> bool:
    return pair.beyond_noise and (name in SHARES or abs(pair.change or 0) > NEGLIGIBLE)


def _groups(side: Measurement) -> list[dict[str, set[int]]]:
    """Prompts by task, by length and by their reply's length. One side decides, so that both have the same groups."""
    tasks = defaultdict(set)
    for index, prompt in enumerate(side.workload.prompts):
        tasks[prompt.task].add(index)
    groups = [dict(sorted(tasks.items()))]
    for kind in ("prompt_tokens", "tokens"):
        counts, bands = defaultdict(list), defaultdict(set)
        for reply in side.replies:
            if count := getattr(reply, kind):
                counts[reply.prompt].append(count)
        for index, found in counts.items():
            bands[max(int(median(found)).bit_length(), 5)].add(index)  # under 32, then by powers of two
        groups.append({f"{2 ** (bits - 1) if bits > 5 else 1}-{2**bits - 1}": bands[bits] for bits in sorted(bands)})
    return groups


def _split(loaded: Loaded, prompts: set[int]) -> Pairs:
    return paired(
        {
            side: of_replies([reply for one in repeats for reply in one.replies if reply.prompt in prompts])
            for side, repeats in loaded.items()
        }
    )
