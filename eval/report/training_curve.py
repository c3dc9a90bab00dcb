"""The training curve, from a run's metrics."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from drafthead.eval.result import CurvePoint, TrainingCurve

MOST_POINTS = 200
EARLIER, TOO_LATE = 0.75, 0.9  # of the tokens
RISE = 0.02  # of the gain: the acceptance length less 1


class _Line(BaseModel, allow_inf_nan=False):
    tokens: int
    loss: float
    acceptance_length: float | None = Field(default=None, alias="validation/acceptance_length")


def read_curve(metrics: Path) -> TrainingCurve | None:
    lines = []
    for text in metrics.read_bytes().splitlines() if metrics.is_file() else ():
        with suppress(ValidationError):  # the run may have died while writing it
            lines.append(_Line.model_validate_json(text))
    if not lines:
        return None
    loss = [CurvePoint(tokens=line.tokens, value=line.loss) for line in lines[:: 1 + len(lines) // MOST_POINTS]]
    checks = [CurvePoint(tokens=line.tokens, value=line.acceptance_length) for line in lines if line.acceptance_length]
    return TrainingCurve(loss=loss, acceptance_length=checks, still_rising=still_rising(checks))


def still_rising(checks: list[CurvePoint]) -> bool | None:
    """Whether the last check beats those up to the one nearest to three quarters of the training."""
    earlier = [point for point in checks[:-1] if point.tokens <= TOO_LATE * checks[-1].tokens]
    if not earlier:
        return None
    cut = min(earlier, key=lambda point: abs(point.tokens - EARLIER * checks[-1].tokens))
    best = max(point.value for point in earlier if point.tokens <= cut.tokens)
    return checks[-1].value - best > RISE * (best - 1)
