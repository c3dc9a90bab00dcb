"""Render self-contained HTML pages and their plots: no script, no request, and users' text always escaped."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from typing import TYPE_CHECKING, Literal, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

REPORT = "report.html"
COLOURS = ("#1f6feb", "#d1660f", "#1a7f37", "#8250df", "#cf222e", "#0f8b8d", "#6e7781")
MAX_MARKED_POINTS = 30  # a line with more points is drawn without markers
# Text stays text in the SVG, and the same figures give the same bytes.
PLOT_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "drafthead", "text.parse_math": False, "font.size": 9}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])

Tone = Literal["good", "unsure", "bad"]


class Verdict(NamedTuple):
    """The conclusion that a report opens with, and the sentences that back it."""

    tone: Tone
    headline: str
    findings: list[str]


@dataclass(frozen=True)
class Series:
    """One line, or one set of bars, in a plot."""

    label: str  # never users' text, whose characters may be missing from the font that measures it
    x: Sequence[float]
    y: Sequence[float]
    dashed: bool = False
    bars: bool = False
    band: tuple[Sequence[float], Sequence[float]] | None = None  # the low and the high end of a range around it


def render(template: str, **values: object) -> str:
    """Return the page made from `template`, which is a file in `templates/` that extends `base.html`."""
    return _environment().get_template(template).render(**values)


@cache  # and with it the compiled templates
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader("drafthead.eval.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def plot(
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    *,
    ticks: Sequence[float] | None = None,
    log_x: bool = False,
    reference_line: float | None = None,
) -> Markup:
    """Return a plot as inline SVG. `reference_line` is the height of a horizontal line to compare with."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    buffer = io.StringIO()
    with rc_context(PLOT_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.8, 3))
        axes = figure.add_axes((0.13, 0.16, 0.85, 0.72))
        for line, colour in zip(series, cycle(COLOURS)):
            _draw(axes, line, colour)
        if reference_line is not None:
            axes.axhline(reference_line, color="#57606a", linewidth=0.8)
        if log_x:
            axes.set_xscale("log", base=2)
        if ticks is not None:
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        if len(series) > 1:
            axes.legend(frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderpad=0, labelspacing=0.1)
        figure.savefig(buffer, format="svg", metadata=_NO_METADATA)
    document = buffer.getvalue()
    return Markup(document[document.index("<svg") :])  # without the XML declaration


def _draw(axes: "Axes", series: Series, colour: str) -> None:
    if series.band:
        axes.fill_between(series.x, *series.band, color=colour, alpha=0.15, linewidth=0)
    if series.bars:
        spacing = series.x[1] - series.x[0] if len(series.x) > 1 else 1
        axes.bar(series.x, series.y, width=0.85 * spacing, color=colour, label=series.label)
    else:
        axes.plot(
            series.x,
            series.y,
            linestyle="--" if series.dashed else "-",
            marker="o" if len(series.x) <= MAX_MARKED_POINTS else "",
            markersize=4,
            color=colour,
            label=series.label,
        )
