"""Hold the figures of a load to the guardrails, and say what a set of checks comes to."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from drafthead.eval.bench.changes import Pair, Pairs
from drafthead.eval.bench.guardrails import ALWAYS, Margins
from drafthead.eval.bench.measurement import SIDES
from drafthead.eval.bench.metrics import FIGURES

Status = Literal["held", "inconclusive", "tripped", "unmeasured"]
Outcome = Literal["go", "inconclusive", "no-go"]
ROUNDING = 1e-9


@dataclass(frozen=True)
class Check:
    figure: str
    concurrency: int
    margin: float
    status: Status


def checks_of(concurrency: int, figures: Pairs, margins: Margins) -> list[Check]:
    return [
        Check(name, concurrency, margin, _status(name, figures[name], margin))
        for name, margin in (ALWAYS | margins).items()
    ]


def outcome_of(checks: Iterable[Check]) -> Outcome:
    statuses = {check.status for check in checks}
    if statuses & {"tripped", "unmeasured"}:
        return "no-go"
    return "inconclusive" if "inconclusive" in statuses else "go"


def failing_sides(error_rate: Pair, margin: float) -> list[str]:
    """Return the sides that fail more requests than the margin allows. Times beside such a side prove nothing."""
    return [side for side in SIDES if (getattr(error_rate, side) or 0) > margin + ROUNDING]


def _status(name: str, pair: Pair, margin: float) -> Status:
    if name == "error_rate" and failing_sides(pair, margin):
        return "tripped"
    if pair.interval is None:
        return "unmeasured"
    least_loss, most_loss = sorted(end * FIGURES[name].worse for end in pair.interval)
    if most_loss <= margin + ROUNDING:
        return "held"
    return "tripped" if least_loss > margin + ROUNDING else "inconclusive"
