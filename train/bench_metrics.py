"""An A/B test as a tracker takes it. It gets no address, model name, prompt, reply or error message."""

from drafthead.eval.bench.comparison import BenchResult, LoadComparison
from drafthead.train.wandb_run import WandbRun


def log_bench(run: WandbRun, result: BenchResult) -> None:
    """Record the workload, a row of figures for each load, and the verdict."""
    workload = result.workload
    settings = workload.model_dump(exclude={"prompts", "generation"}) | {
        "prompts": len(workload.prompts),
        "generation": workload.generation.model_dump(exclude={"template_args"}),
        "guardrails": dict(result.margins),
    }
    run.set_config({"bench": settings})
    for load in result.loads:
        run.log({f"bench/{name}": value for name, value in _figures(load).items()}, x_key="bench/concurrency")
    verdict: dict[str, object] = {"bench/passed": int(result.passed)}
    if result.outcome:
        verdict["bench/verdict"] = result.outcome
    run.log(verdict)


def _figures(load: LoadComparison) -> dict[str, float]:
    """Return each figure of one load on both sides, and its change. One that was not measured is left out."""
    figures: dict[str, float | None] = {"concurrency": load.concurrency, "repeats": load.repeats}
    for name, figure in load.figures.items():
        figures[f"baseline/{name}"] = figure.baseline
        figures[f"candidate/{name}"] = figure.candidate
        figures[f"change/{name}"] = figure.change
    return {name: value for name, value in figures.items() if value is not None}
