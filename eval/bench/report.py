"""A comparison as JSON and as a page."""

from collections.abc import Iterator
from dataclasses import asdict
from os.path import commonprefix
from pathlib import Path
from typing import Any

from drafthead.eval.bench.comparison import Comparison
from drafthead.eval.bench.measurement import FORMAT_VERSION, SIDES
from drafthead.eval.bench.metrics import FIGURES
from drafthead.eval.bench.stats import RISK
from drafthead.eval.bench.verdict import change, errors_of, value, verdict_of
from drafthead.eval.report.render import REPORT, Series, plot, render
from drafthead.files import write_json, write_text

# With a divisor that keeps an axis's numbers short.
PLOTTED = {"tokens_per_second": 1, "tpot_p50": 1, "ttft_p95": 1000, "latency_p95": 1000}
EXAMPLES = 3


def as_json(result: Comparison) -> dict[str, Any]:
    workload, words = next(iter(result.sides.values())).workload, verdict_of(result)
    sides = {name: {"url": one.url, "model": one.model, "errors": errors_of(one)} for name, one in result.sides.items()}
    return {
        "format_version": FORMAT_VERSION,
        "verdict": result.outcome,
        "difference": bool(result.differences) if result.checks else None,
        "summary": [words.headline, *words.findings],
        "workload": workload.model_dump() | {"prompts": len(workload.prompts)},
        **{name: sides.get(name) for name in SIDES},
        "guardrails": [asdict(check) for check in result.checks],
        "loads": [asdict(load) for load in result.loads],
    }


def save_report(result: Comparison, folder: Path) -> None:
    write_json(folder / "bench.json", as_json(result))
    page = render(
        "bench.html",
        **verdict_of(result)._asdict(),
        result=result,
        workload=next(iter(result.sides.values())).workload,
        plots=list(_plots(result)),
        examples=list(_partings(result).values())[:EXAMPLES],
        confidence=1 - RISK,
        figures=FIGURES,
        value=value,
        change=change,
    )
    write_text(folder / REPORT, page)


def _plots(result: Comparison) -> Iterator[str]:
    levels = [load.concurrency for load in result.loads]
    for name, unit in PLOTTED.items():
        lines = {side: [getattr(load.figures[name], side) for load in result.loads] for side in result.sides}
        if len(levels) > 1 and all(None not in line for line in lines.values()):
            series = [Series(side, levels, [y / unit for y in line]) for side, line in lines.items()]
            label = FIGURES[name].label.replace("(ms)", "(s)" if unit > 1 else "(ms)")
            yield plot(series, "concurrency", label, ticks=levels, log_x=True, level=0)


def _partings(result: Comparison) -> dict[int, dict[str, str]]:
    """For each prompt, a greedy reply of the candidate that the baseline never gave, and where the two part."""
    if not any(load.figures["different_replies"].candidate for load in result.loads):
        return {}
    baseline, candidate = result.sides.values()
    known: dict[int, list[str]] = {}
    for reply in baseline.replies:
        if not reply.error:
            known.setdefault(reply.prompt, []).append(reply.text)
    partings = {}
    for reply in candidate.replies:
        if not reply.error and (texts := known.get(reply.prompt)) and reply.text not in texts:
            shared = commonprefix([texts[0], reply.text])  # noqa: RUF071, as these are no paths
            partings[reply.prompt] = {
                "prompt": str(baseline.workload.prompts[reply.prompt].messages[-1]["content"]),
                "shared": shared,
                "baseline": texts[0].removeprefix(shared),
                "candidate": reply.text.removeprefix(shared),
            }
    return partings
