"""Self-contained HTML pages: no script, no request, and users' text escaped wherever it stands."""

import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from drafthead.errors import InputError
from drafthead.files import open_bytes, require_writable

REPORT = "report.html"
ELSEWHERE = "Move it away, or write to another folder."
# The files that each command writes beside its page, with the sets of keys by which they are known.
RESULT_KEYS = {
    "eval": {"eval.json": [{"drafter", "acceptance_length"}, {"drafters"}], "replies.json": [{"replies"}]},
    "bench": {name: [{"workload", "loads"}] for name in ("bench.json", "baseline.json", "candidate.json")},
}
OPENING_BYTES = 1024
_PAGE_OPENING = re.compile(rb"<!doctype html>.*default-src 'none'.*<title>drafthead(: | bench<)", re.DOTALL)
_FIRST_KEY = b'{"format_version"'
COLOURS = ("#1f6feb", "#d1660f", "#1a7f37", "#8250df", "#cf222e", "#0f8b8d", "#6e7781")
# Text stays text in the SVG, and the same figures give the same bytes.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "drafthead", "text.parse_math": False, "font.size": 9}


Tone = Literal["good", "unsure", "bad"]


class Verdict(NamedTuple):
    """What every page opens with."""

    tone: Tone
    headline: str
    findings: list[str]


@dataclass(frozen=True)
class Series:
    label: str  # never users' text: its characters may be missing from the font that measures it
    x: Sequence[float]
    y: Sequence[float]
    dashed: bool = False
    bars: bool = False


def require_room(folder: Path, other: Literal["eval", "bench"]) -> None:
    """Refuse a folder in which a command would overwrite a file that is not its own earlier result.

    Both commands give their page the same name, so neither writes into a folder that holds the `other`'s.
    """
    if (folder / f"{other}.json").exists() and (folder / REPORT).exists():
        raise InputError(f"{folder} holds the {REPORT} of `drafthead {other}`, and it would be lost", ELSEWHERE)
    for name in (REPORT, *RESULT_KEYS["eval" if other == "bench" else "bench"]):
        path = folder / name
        if (path.exists() or path.is_symlink()) and not _is_own(path):
            raise InputError(f"{path} was not written by drafthead, and it would be lost", ELSEWHERE)
    require_writable(folder)


def _is_own(path: Path) -> bool:
    if not path.is_file():
        return False
    with open_bytes(path) as file:
        opening = file.read(OPENING_BYTES)
        squeezed = b"".join(opening.split())
        if _FIRST_KEY.startswith(squeezed):  # empty, or cut short before it held anything
            return True
        if path.name == REPORT:
            return bool(_PAGE_OPENING.match(opening))
        if not squeezed.startswith(_FIRST_KEY):
            return False
        try:
            keys = json.loads(opening + file.read()).keys() - {"format_version"}
        except ValueError:  # one of drafthead's that was cut short
            return True
    telling = (RESULT_KEYS["eval"] | RESULT_KEYS["bench"])[path.name]
    return not keys or any(own <= keys for own in telling)


def render(template: str, **values: object) -> str:
    """`template` is a file in `templates/`, which extends `base.html`."""
    loader = PackageLoader("drafthead.eval.report")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return pages.get_template(template).render(**values)


def plot(
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    *,
    ticks: Sequence[float] | None = None,
    log_x: bool = False,
    level: float | None = None,
) -> Markup:
    """An inline SVG. `level` draws a horizontal line to compare with."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.8, 3))
        axes = figure.add_axes((0.13, 0.16, 0.85, 0.72))
        for i, one in enumerate(series):
            colour = COLOURS[i % len(COLOURS)]
            if one.bars:
                width = 0.85 * (one.x[1] - one.x[0] if len(one.x) > 1 else 1)
                axes.bar(one.x, one.y, width, color=colour, label=one.label)
            else:
                marker = "o" if len(one.x) <= 30 else ""
                axes.plot(one.x, one.y, "--" if one.dashed else "-", marker=marker, ms=4, c=colour, label=one.label)
        if level is not None:
            axes.axhline(level, color="#57606a", linewidth=0.8)
        if log_x:
            axes.set_xscale("log", base=2)
        if ticks is not None:
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        if len(series) > 1:
            axes.legend(frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderpad=0, labelspacing=0.1)
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    svg = text.getvalue()
    return Markup(svg[svg.index("<svg") :])
