"""The result of an A/B test as JSON and as an HTML page."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any

from drafthead.eval.bench.changes import RISK
from drafthead.eval.bench.comparison import BenchResult
from drafthead.eval.bench.measurement import SIDES, SideMeasurement, successful
from drafthead.eval.bench.metrics import FIGURES
from drafthead.eval.bench.verdict import error_counts, format_change, format_value, verdict_of
from drafthead.eval.report.render import REPORT, Series, plot, render
from drafthead.files import FORMAT_VERSION, write_json, write_text

_PLOTTED_FIGURES = ("tokens_per_second", "tpot_p50", "ttft_p95", "latency_p95")
_PLOTTED_IN_SECONDS = ("ttft_p95", "latency_p95")  # which keeps an axis's numbers short
_MAX_EXAMPLES = 3


@dataclass(frozen=True)
class _DifferingReply:
    """Two replies to one prompt: the text with which both begin, and then the rest of each."""

    prompt: str
    shared: str
    baseline: str
    candidate: str


def summary_json(result: BenchResult) -> dict[str, Any]:
    """Return the contents of `bench.json`, which holds no prompt and no reply."""
    verdict = verdict_of(result)
    workload = result.workload
    sides = {name: _side_json(side) for name, side in result.sides.items()}
    return {
        "format_version": FORMAT_VERSION,
        "verdict": result.outcome,
        "difference": bool(result.differences) if result.checks else None,
        "summary": [verdict.headline, *verdict.findings],
        "workload": workload.model_dump() | {"prompts": len(workload.prompts)},
        **{name: sides.get(name) for name in SIDES},
        "guardrails": [asdict(check) for check in result.checks],
        "loads": [asdict(load) for load in result.loads],
    }


def save_result(result: BenchResult, folder: Path) -> None:
    """Write each side's measurement, `bench.json` and the page into a folder."""
    for name, side in result.sides.items():
        side.save(folder / f"{name}.json")
    write_json(folder / "bench.json", summary_json(result))
    page = render(
        "bench.html",
        **verdict_of(result)._asdict(),
        result=result,
        workload=result.workload,
        plots=list(_plots(result)),
        examples=_differing_replies(result)[:_MAX_EXAMPLES],
        confidence=1 - RISK,
        figures=FIGURES,
        format_value=format_value,
        format_change=format_change,
    )
    write_text(folder / REPORT, page)


def _side_json(side: SideMeasurement) -> dict[str, Any]:
    return {"url": side.url, "model": side.model, "errors": error_counts(side)}


def _plots(result: BenchResult) -> Iterator[str]:
    """Yield a plot over the loads for each figure that every side has at every load."""
    concurrencies = [load.concurrency for load in result.loads]
    if len(concurrencies) < 2:
        return
    for name in _PLOTTED_FIGURES:
        label = FIGURES[name].label
        divisor = 1
        if name in _PLOTTED_IN_SECONDS:
            label = label.replace("(ms)", "(s)")
            divisor = 1000
        series = []
        for side in result.sides:
            values = [load.figures[name].on(side) for load in result.loads]
            series.append(Series(side, concurrencies, [value / divisor for value in values if value is not None]))
        if all(len(line.y) == len(concurrencies) for line in series):
            yield plot(series, "concurrency", label, ticks=concurrencies, log_x=True, reference_line=0)


def _differing_replies(result: BenchResult) -> list[_DifferingReply]:
    """Return, for each prompt that has one, a greedy reply of the candidate that the baseline never gave."""
    if not any(load.figures["different_replies"].candidate for load in result.loads):
        return []
    baseline_texts = defaultdict(list)
    for reply in successful(result.sides["baseline"].replies):
        baseline_texts[reply.prompt].append(reply.text)
    by_prompt = {}
    for reply in successful(result.sides["candidate"].replies):
        texts = baseline_texts[reply.prompt]
        if not texts or reply.text in texts:
            continue
        shared = commonprefix([texts[0], reply.text])  # noqa: RUF071, as these are no paths
        by_prompt[reply.prompt] = _DifferingReply(
            prompt=str(result.workload.prompts[reply.prompt].messages[-1]["content"]),
            shared=shared,
            baseline=texts[0].removeprefix(shared),
            candidate=reply.text.removeprefix(shared),
        )
    return list(by_prompt.values())
