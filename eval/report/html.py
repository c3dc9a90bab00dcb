"""`report.html`: the verdict, then the figures behind it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from markupsafe import Markup

from drafthead.data.chat.conversation import encodable
from drafthead.eval.acceptance import ngram as lookup
from drafthead.eval.report.render import REPORT, Series, plot, render
from drafthead.eval.report.verdict import ranking, verdict
from drafthead.eval.result import Evaluation, Speedup
from drafthead.files import write_text

PLOTTED_DEPTHS = 5


def write_report(evaluations: Mapping[str, Evaluation], folder: Path) -> None:
    """Of one drafter or a comparison of several, by name."""
    drafters = [
        {"name": name, "found": found, "verdict": verdict(found), "plots": _plots(found)}
        for name, found in evaluations.items()
    ]
    opening = ranking(evaluations) if len(drafters) > 1 else verdict(*evaluations.values())
    page = render("report.html", **opening._asdict(), drafters=drafters, ngram=(lookup.SHORTEST, lookup.LONGEST))
    write_text(folder / REPORT, encodable(page))  # a file's name may not be Unicode


def _plots(found: Evaluation) -> dict[str, Markup]:
    assert found.speedup is not None
    deepest, lengths = found.by_depth[-1], [length for length in found.per_prompt if length]
    depths = list(range(1, deepest.depth + 1))
    rates = [
        Series("accepted this far", depths, deepest.per_depth),
        Series("if all before were", depths, deepest.per_depth_conditional, dashed=True),
    ]
    counts, edges = np.histogram(lengths or [1], bins=16)
    prompts = Series("prompts", ((edges[1:] + edges[:-1]) / 2).tolist(), counts.tolist(), bars=True)
    plots = {
        **_speed_plots(found.speedup, depths),
        "survival": plot(rates, "depth", "share of rounds", ticks=depths, level=0),
        "prompts": plot([prompts], "acceptance length of a prompt", "prompts"),
    }
    for name in ("acceptance_length", "loss") if found.training_curve else ():
        if points := getattr(found.training_curve, name):
            series = Series(name, [point.tokens / 1000 for point in points], [point.value for point in points])
            plots[name] = plot([series], "thousand tokens seen", name.replace("_", " "))
    return plots


def _speed_plots(speed: Speedup, depths: list[int]) -> dict[str, Markup]:
    chosen, loads = speed.chosen_load, [load.concurrency for load in speed.by_load]
    by_depth = [
        Series("per token", depths, chosen.per_token),
        Series("per token, low end", depths, [low for low, _ in chosen.per_token_range], dashed=True),
        Series("end to end", depths, chosen.end_to_end, dashed=True),
    ]
    shown = sorted({speed.best_depth, *np.linspace(1, len(depths), PLOTTED_DEPTHS).astype(int).tolist()})
    by_load = [Series(f"depth {k}", loads, [load.per_token[k - 1] for load in speed.by_load]) for k in shown]
    by_load.append(Series("n-gram lookup", loads, [load.ngram_per_token for load in speed.by_load], dashed=True))
    return {
        "depth": plot(by_depth, "depth", "speed-up", ticks=depths, level=1),
        "load": plot(by_load, "concurrency", "speed-up per token", ticks=loads, log_x=True, level=1),
    }
