"""`drafthead forecast`: its options, and its answer as a table, a plot and JSON."""

from contextlib import closing
from typing import TYPE_CHECKING

from rich.table import Column, Table

from drafthead.cli import flags
from drafthead.cli.terminal import TerminalProgress, console, print_json, safe_text
from drafthead.configs.loader import load_recipe
from drafthead.files import FORMAT_VERSION, write_json, write_text
from drafthead.run_dir import RunFolder, locked
from drafthead.signals import stopping_at_once

if TYPE_CHECKING:
    from drafthead.train.forecast import Forecast

PLOT_FILE = "forecast.svg"
HEADINGS = ("data", "reply tokens", "acceptance length", "speed-up", "hours")


def forecast(
    name: flags.RecipeName, overrides: flags.Overrides = None, force: flags.Force = False, as_json: flags.AsJson = False
) -> None:
    """Train on shares of the data, and say what 2, 4 and 10 times as much would give and cost."""
    recipe = load_recipe(name, overrides or [])
    run = RunFolder(recipe.output)
    with stopping_at_once(), locked(recipe.output):
        from drafthead.models import ranks
        from drafthead.train import forecast as forecasting
        from drafthead.train.warm_start import plan_run

        with closing(plan_run(recipe)) as context:
            result = forecasting.forecast(context, force, TerminalProgress())
        contents = {"format_version": FORMAT_VERSION, **result.model_dump()}
        if ranks.is_first():
            write_json(run.forecast_result, contents)
            (run.forecast / PLOT_FILE).unlink(missing_ok=True)  # an earlier forecast's
            if result.measured:
                write_text(run.forecast / PLOT_FILE, _plot(result))
    if as_json:
        print_json(contents)
    else:
        _show(result, run)


def _show(result: "Forecast", run: RunFolder) -> None:
    lines = [result.reason]
    if result.measured:
        console().print(_table(result))
        is_writing_timed = result.predicted[0].data_hours is not None
        hours = "writing the new replies and training" if is_writing_timed else "training alone, as no reply was timed"
        lines += [
            f"Acceptance is at depth {result.depth}, on {result.validation_documents} validation documents. "
            f"The speed-up is per token, estimated for {result.device} at concurrency {result.concurrency}.",
            f"Hours are at the speeds that were measured on this data. Those of a forecast are for {hours}.",
            f"The plot is in {run.forecast / PLOT_FILE}, beside {run.forecast_result.name}.",
        ]
    console().print(safe_text("\n".join(lines)))


def _table(result: "Forecast") -> Table:
    table = Table(*(Column(heading, justify="right", no_wrap=True) for heading in HEADINGS), box=None, pad_edge=False)
    for share in result.measured:
        table.add_row(
            f"{100 * share.share:g}%",
            f"{share.reply_tokens:,}",
            _with_range(share.acceptance_length, share.ci95),
            _with_range(share.speedup, share.speedup_range),
            f"{share.training_hours:,.2f}",
        )
    for row in result.predicted:
        table.add_row(
            f"{row.factor}x",
            f"{row.reply_tokens:,}",
            _with_range(row.acceptance_length, row.acceptance_range),
            _with_range(row.speedup, row.speedup_range),
            _with_range(row.hours, row.hours_range),
            style="bold",
        )
    return table


def _with_range(value: float | None, bounds: tuple[float, float] | None) -> str:
    if value is None or bounds is None:
        return "unknown"
    return f"{value:,.2f} ({bounds[0]:,.2f}-{bounds[1]:,.2f})"


def _plot(result: "Forecast") -> str:
    """Return acceptance length against the amount of data, as an SVG file."""
    from drafthead.eval.report.render import Series, plot

    whole = result.measured[-1]
    shares = [row.share for row in result.measured]
    series = [Series("measured", shares, [row.acceptance_length for row in result.measured])]
    known = [
        (row.factor, row.acceptance_length, *row.acceptance_range) for row in result.predicted if row.acceptance_range
    ]
    factors, values, lows, highs = zip((1, whole.acceptance_length, *whole.ci95), *known, strict=True)
    if known:
        series.append(Series("forecast", factors, values, dashed=True, band=(lows, highs)))
    x_label = f"data, as a multiple of {whole.reply_tokens:,} reply tokens"
    return str(plot(series, x_label, "acceptance length", ticks=[*shares, *factors[1:]], log_x=True))
