"""Self-contained HTML pages: no script, no request, and users' text escaped wherever it stands."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from drafthead.errors import InputError
from drafthead.files import require_writable

REPORT = "report.html"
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
    """Both commands give their page the same name, so neither writes into a folder that holds the `other`'s."""
    if (folder / f"{other}.json").exists() and (folder / REPORT).exists():
        raise InputError(
            f"{folder} holds the {REPORT} of `drafthead {other}`, and it would be lost",
            "Move it away, or write to another folder.",
        )
    require_writable(folder)


def render(template: str, **values: object) -> str:
    """`template` is a file in `pages/`, which extends `base.html`."""
    loader = PackageLoader("drafthead.eval", "pages")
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
