"""Read the training curve from a run's metrics, and judge whether more training would have helped."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from drafthead.eval.result import CurvePoint, TrainingCurve

MAX_LOSS_POINTS = 200
# The last validation is compared with those up to about the first of these shares of the training tokens, and never
# with one beyond the second.
REFERENCE_SHARE = 0.75
MAX_REFERENCE_SHARE = 0.9
MIN_RISE = 0.02  # as a share of the gain, which is the acceptance length minus 1


class _MetricsLine(BaseModel, allow_inf_nan=False):
    tokens: int
    loss: float
    acceptance_length: float | None = Field(default=None, alias="validation/acceptance_length")


def read_curve(metrics: Path) -> TrainingCurve | None:
    """Return the curve in a run's `metrics.jsonl`, or None if the file is missing or has no usable line."""
    if not metrics.is_file():
        return None
    lines = []
    for text in metrics.read_bytes().splitlines():
        with suppress(ValidationError):  # the run may have died while writing this line
            lines.append(_MetricsLine.model_validate_json(text))
    if not lines:
        return None
    stride = 1 + len(lines) // MAX_LOSS_POINTS
    loss = [CurvePoint(tokens=line.tokens, value=line.loss) for line in lines[::stride]]
    validations = [
        CurvePoint(tokens=line.tokens, value=line.acceptance_length) for line in lines if line.acceptance_length
    ]
    return TrainingCurve(loss=loss, acceptance_length=validations, still_rising=_is_still_rising(validations))


def _is_still_rising(validations: list[CurvePoint]) -> bool | None:
    """Return whether the last validation beats all of about the first three quarters, or None if there are none."""
    if not validations:
        return None
    *others, last = validations
    earlier = [point for point in others if point.tokens <= MAX_REFERENCE_SHARE * last.tokens]
    if not earlier:
        return None
    reference = min(earlier, key=lambda point: abs(point.tokens - REFERENCE_SHARE * last.tokens))
    best_before = max(point.value for point in earlier if point.tokens <= reference.tokens)
    return last.value - best_before > MIN_RISE * (best_before - 1)
