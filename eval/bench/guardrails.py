"""By how much each figure of the candidate may be worse than the baseline's."""

import difflib
import re
from pathlib import Path

import yaml

from drafthead.errors import InputError
from drafthead.eval.bench.metrics import FIGURES
from drafthead.files import read_text

Margins = dict[str, float]
ALWAYS: Margins = {"error_rate": 0.01, "diverged_replies": 0.2, "garbled_replies": 0.03}
DEFAULT: Margins = {
    "ttft_p95": 0.2,
    "tpot_p50": 0.05,
    "latency_p95": 0.1,
    "tokens_per_second": 0.05,
    "reply_tokens": 0.25,  # a server that ends its replies early would otherwise pass for a quick one
} | ALWAYS
NAMES = [name for name, figure in FIGURES.items() if figure.worse]
EXAMPLE = "Write one a line, as in `latency_p95: 10%`."


def read_guardrails(path: Path) -> Margins:
    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)  # nodes keep their lines, and a key that is given twice
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML", EXAMPLE) from None
    if not isinstance(root, yaml.MappingNode) or not root.value:
        raise InputError(f"{path} holds no guardrails", EXAMPLE)
    margins: Margins = {}
    for key, value in root.value:
        name, where = str(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name not in NAMES:
            near = difflib.get_close_matches(name.lower(), NAMES, 1)
            cure = f"Did you mean `{near[0]}`?" if near else f"Use one of: {', '.join(NAMES)}."
            raise InputError(f"{where}: unknown guardrail `{name}`", cure)
        if name in margins:
            raise InputError(f"{where}: `{name}` is given twice", "Keep one.")
        # A bare 0.5 could be meant as half, as half a percent or as seconds.
        if not (margin := re.fullmatch(r"\+?(\d{1,6}(?:\.\d+)?|\.\d+)\s*%|0(?:\.0+)?", str(value.value).strip())):
            raise InputError(
                f"{where}: the margin of `{name}` is not a percentage from 0% up",
                f"Say by how much the candidate may be worse, as in `{name}: 2.5%`.",
            )
        margins[name] = float(margin[1] or 0) / 100
    return margins
