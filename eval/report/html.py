"""Write an evaluation's `report.html`: the verdict, then the figures behind it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from markupsafe import Markup

from drafthead.configs.engines.registry import NGRAM_RULE
from drafthead.data.chat.conversation import encodable
from drafthead.eval.report.render import REPORT, Series, plot, render
from drafthead.eval.report.verdict import ranking, tree_support, verdict
from drafthead.eval.result import CurvePoint, Evaluation
from drafthead.files import write_text
from drafthead.models.costs.speedup import Speedup

DEPTHS_IN_LOAD_PLOT = 5
HISTOGRAM_BINS = 16


def write_report(evaluations: Mapping[str, Evaluation], folder: Path) -> None:
    """Write the report of one drafter, or the comparison of several. The keys are the drafters' names."""
    drafters = [
        {
            "name": name,
            "evaluation": evaluation,
            "verdict": verdict(evaluation),
            "tree_support": tree_support(evaluation),
            "plots": _plots(evaluation),
        }
        for name, evaluation in evaluations.items()
    ]
    overall = ranking(evaluations) if len(evaluations) > 1 else verdict(*evaluations.values())
    page = render(
        "report.html",
        tone=overall.tone,
        headline=overall.headline,
        findings=overall.findings,
        drafters=drafters,
        ngram_rule=NGRAM_RULE,
    )
    write_text(folder / REPORT, encodable(page))  # a file's name may not be valid Unicode


def _plots(evaluation: Evaluation) -> dict[str, Markup]:
    """Return the report's plots, by the names that the template knows them by."""
    assert evaluation.speedup is not None
    depths = [chain.depth for chain in evaluation.by_depth]
    plots = {
        "speedup_by_depth": _plot_speedup_by_depth(evaluation.speedup, depths),
        "speedup_by_load": _plot_speedup_by_load(evaluation.speedup, depths),
        "acceptance_by_depth": _plot_acceptance_by_depth(evaluation, depths),
        "acceptance_by_prompt": _plot_acceptance_by_prompt(evaluation),
    }
    curve = evaluation.training_curve
    if curve and curve.acceptance_length:
        plots["validation"] = _plot_training(curve.acceptance_length, "acceptance length")
    if curve and curve.loss:
        plots["loss"] = _plot_training(curve.loss, "loss")
    return plots


def _plot_speedup_by_depth(speedup: Speedup, depths: list[int]) -> Markup:
    load = speedup.chosen_load
    series = [
        Series("per token", depths, load.per_token),
        Series("per token, low end", depths, [low for low, _ in load.per_token_range], dashed=True),
        Series("end to end", depths, load.end_to_end, dashed=True),
    ]
    return plot(series, "depth", "speed-up", ticks=depths, reference_line=1)


def _plot_speedup_by_load(speedup: Speedup, depths: list[int]) -> Markup:
    concurrencies = [load.concurrency for load in speedup.by_load]
    evenly_spread = np.linspace(1, len(depths), DEPTHS_IN_LOAD_PLOT).astype(int).tolist()
    series = []
    for depth in sorted({speedup.best_depth, *evenly_spread}):
        per_token = [load.chain(depth).per_token for load in speedup.by_load]
        series.append(Series(f"depth {depth}", concurrencies, per_token))
    ngram_per_token = [load.ngram_per_token for load in speedup.by_load]
    series.append(Series("n-gram lookup", concurrencies, ngram_per_token, dashed=True))
    return plot(series, "concurrency", "speed-up per token", ticks=concurrencies, log_x=True, reference_line=1)


def _plot_acceptance_by_depth(evaluation: Evaluation, depths: list[int]) -> Markup:
    deepest = evaluation.by_depth[-1]
    series = [
        Series("of all rounds", depths, deepest.per_depth),
        Series("of those that got this far", depths, deepest.per_depth_conditional, dashed=True),
    ]
    return plot(series, "depth", "share that accepts the draft", ticks=depths, reference_line=0)


def _plot_acceptance_by_prompt(evaluation: Evaluation) -> Markup:
    lengths = [length for length in evaluation.per_prompt if length is not None]
    counts, edges = np.histogram(lengths or [1], bins=HISTOGRAM_BINS)
    centres = (edges[1:] + edges[:-1]) / 2
    histogram = Series("prompts", centres.tolist(), counts.tolist(), bars=True)
    return plot([histogram], "acceptance length of a prompt", "prompts")


def _plot_training(points: list[CurvePoint], metric: str) -> Markup:
    thousand_tokens = [point.tokens / 1000 for point in points]
    values = [point.value for point in points]
    return plot([Series(metric, thousand_tokens, values)], "thousand tokens seen", metric)
