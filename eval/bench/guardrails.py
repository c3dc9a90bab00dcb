"""By how much each figure of the candidate may be worse than the baseline's, and whether a load keeps within that."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

from drafthead.configs.recipe_yaml import error_location, with_plain_spaces
from drafthead.errors import InputError
from drafthead.eval.bench.changes import Changes, FigureChange
from drafthead.eval.bench.measurement import SIDES
from drafthead.eval.bench.metrics import FIGURES
from drafthead.files import read_text

Margins = dict[str, float]  # by the figure's name; 0.1 is 10%, or 10 points of a share
Status = Literal["held", "inconclusive", "tripped", "unmeasured"]
Outcome = Literal["go", "inconclusive", "no-go"]

# A guardrails file can change these margins, but cannot leave them out.
MANDATORY_MARGINS: Margins = {"error_rate": 0.01, "diverged_replies": 0.2, "garbled_replies": 0.03}
DEFAULT_MARGINS: Margins = {
    "ttft_p95": 0.2,
    "tpot_p50": 0.05,
    "latency_p95": 0.1,
    "tokens_per_second": 0.05,
    "reply_tokens": 0.25,  # a server that ends its replies early would otherwise pass for a quick one
    **MANDATORY_MARGINS,
}
_GUARDABLE_FIGURES = [name for name, figure in FIGURES.items() if figure.worse]
_ROUNDING_ERROR = 1e-9
_PERCENTAGE = re.compile(r"\+?(\d{1,6}(?:\.\d+)?|\.\d+)\s*%")
_ZERO = re.compile(r"0(\.0+)?")
_FORMAT_HINT = "Write one guardrail a line, as in `latency_p95: 10%`."


@dataclass(frozen=True)
class GuardrailCheck:
    """The result of holding one figure to its margin at one load."""

    figure: str
    concurrency: int
    margin: float
    status: Status


def check_load(concurrency: int, changes: Changes, margins: Margins) -> list[GuardrailCheck]:
    """Hold the changes of one load to these margins and to the mandatory ones."""
    checks = []
    for name, margin in (MANDATORY_MARGINS | margins).items():
        status = _status(name, changes[name], margin)
        checks.append(GuardrailCheck(figure=name, concurrency=concurrency, margin=margin, status=status))
    return checks


def outcome_of(checks: Iterable[GuardrailCheck]) -> Outcome:
    """Return what a set of checks comes to. It is a go only if every one of them held."""
    statuses = {check.status for check in checks}
    if statuses & {"tripped", "unmeasured"}:
        return "no-go"
    return "inconclusive" if "inconclusive" in statuses else "go"


def sides_with_too_many_errors(error_rate: FigureChange, margin: float) -> list[str]:
    """Return the sides that fail more requests than the margin allows. Times beside such a side prove nothing."""
    return [side for side in SIDES if (error_rate.on(side) or 0) > margin + _ROUNDING_ERROR]


def _status(name: str, figure: FigureChange, margin: float) -> Status:
    if name == "error_rate" and sides_with_too_many_errors(figure, margin):
        return "tripped"
    if figure.interval is None:
        return "unmeasured"
    least_loss, most_loss = sorted(end * FIGURES[name].worse for end in figure.interval)
    if most_loss <= margin + _ROUNDING_ERROR:
        return "held"
    if least_loss > margin + _ROUNDING_ERROR:
        return "tripped"
    return "inconclusive"


def read_guardrails(path: Path) -> Margins:
    """Return the margins in a YAML file of lines such as `latency_p95: 10%`."""
    text = with_plain_spaces(read_text(path))
    try:
        root = yaml.compose(text, yaml.SafeLoader)  # nodes keep their lines, and a key that is given twice
    except yaml.YAMLError as error:
        raise InputError(f"{error_location(error, path)}: not valid YAML", _FORMAT_HINT) from None
    if not isinstance(root, yaml.MappingNode) or not root.value:
        raise InputError(f"{path} holds no guardrails", _FORMAT_HINT)
    margins: Margins = {}
    for key_node, value_node in root.value:
        name = str(key_node.value)
        location = f"{path}, line {key_node.start_mark.line + 1}"
        _require_guardable(name, location)
        if name in margins:
            raise InputError(f"{location}: `{name}` is given twice", "Keep one of the two lines.")
        margins[name] = _parse_margin(str(value_node.value).strip(), name, location)
    return margins


def _require_guardable(name: str, location: str) -> None:
    if name in _GUARDABLE_FIGURES:
        return
    nearest = difflib.get_close_matches(name.lower(), _GUARDABLE_FIGURES, n=1)
    cure = f"Did you mean `{nearest[0]}`?" if nearest else f"Use one of: {', '.join(_GUARDABLE_FIGURES)}."
    raise InputError(f"{location}: unknown guardrail `{name}`", cure)


def _parse_margin(text: str, name: str, location: str) -> float:
    """Read a percentage. Only zero may lack the percent sign: a bare 0.5 could mean half, half a percent or seconds."""
    if match := _PERCENTAGE.fullmatch(text):
        return float(match[1]) / 100
    if _ZERO.fullmatch(text):
        return 0.0
    raise InputError(
        f"{location}: the margin of `{name}` is not a percentage from 0% up",
        f"Say by how much the candidate may be worse, as in `{name}: 2.5%`.",
    )
