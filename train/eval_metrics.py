"""An evaluation as a tracker takes it: single numbers and flat tables."""

from collections.abc import Mapping
from pathlib import Path

from drafthead.eval.acceptance.statistics import Acceptance
from drafthead.eval.result import Evaluation
from drafthead.export.provenance.local_paths import public_name
from drafthead.models.costs.speedup import Range
from drafthead.train.shareable import shareable_hardware, task_labels
from drafthead.train.wandb_run import Row, Table, WandbRun

MAX_TASK_SCALARS = 32  # each becomes a chart, so the smaller tasks appear only in the table


def log_evaluation(run: WandbRun, evaluation: Evaluation, *, share_task_names: bool) -> None:
    """Record an evaluation's tables and single numbers. A task whose name may be private goes by a number."""
    if not share_task_names:
        labels = task_labels(evaluation.by_task)
        by_label = {labels[task]: acceptance for task, acceptance in evaluation.by_task.items()}
        evaluation = evaluation.model_copy(update={"by_task": by_label})
    for name, table in evaluation_tables(evaluation).items():
        if table:
            run.log_table(f"eval/{name}", table)
    run.log({f"eval/{name}": value for name, value in evaluation_scalars(evaluation).items()})


def evaluation_conditions(evaluation: Evaluation) -> dict[str, object]:
    """Return what an evaluation's figures hold for, with each file and folder by its last name."""
    conditions = evaluation.model_dump(include={"depth", "drafts", "mode", "dtype", "max_new_tokens", "prompts"})
    conditions["generation"] = evaluation.generation.model_dump(exclude={"template_args"})
    conditions["target"] = public_name(evaluation.target)
    if evaluation.tree:
        conditions["tree_nodes"] = len(evaluation.tree)
    if evaluation.prompt_set:
        conditions["prompt_set"] = Path(evaluation.prompt_set).name
    if speedup := evaluation.speedup:
        conditions |= {"device": shareable_hardware(speedup), "concurrency": speedup.concurrency}
    return conditions


def evaluation_scalars(evaluation: Evaluation) -> dict[str, float]:
    """Return an evaluation's single numbers by name. One that is unknown is left out."""
    scalars: dict[str, float | None] = {
        **_with_range("acceptance_length", evaluation.acceptance_length, evaluation.ci95),
        "trained_on_prompts": evaluation.trained_on_prompts,
        "looping_replies": evaluation.looping_replies,
    }
    for depth, rate in enumerate(evaluation.per_depth, start=1):
        scalars[f"depth_{depth}"] = rate
    tasks = sorted(evaluation.by_task.items(), key=lambda item: item[1].prompts, reverse=True)
    for task, acceptance in tasks[:MAX_TASK_SCALARS]:
        scalars[f"task/{task}"] = acceptance.acceptance_length
    if evaluation.gain:
        scalars |= _with_range("gain", evaluation.gain.difference, evaluation.gain.ci95)
    if evaluation.without_loops and evaluation.without_loops.prompts:
        scalars["acceptance_length_without_loops"] = evaluation.without_loops.acceptance_length
    if evaluation.speedup:
        served = evaluation.speedup.served
        scalars |= _with_range("per_token", served.per_token, served.per_token_range)
        scalars |= _with_range("end_to_end", served.end_to_end, served.end_to_end_range)
        scalars["best_depth"] = evaluation.speedup.best_depth
    return {name: value for name, value in scalars.items() if value is not None}


def evaluation_tables(evaluation: Evaluation) -> dict[str, Table]:
    """Return an evaluation's tables by name."""
    breakdowns = evaluation.breakdowns
    tables = {f"by_{kind}": _breakdown_table(kind, evaluation, groups) for kind, groups in breakdowns.items()}
    judged = evaluation.judged  # without the replies that loop, like the speed-up
    tables["by_depth"] = [{"depth": chain.depth, **_acceptance_columns(chain)} for chain in judged.by_depth]
    tables["trees"] = [{"nodes": tree.nodes, "depth": tree.depth, **_acceptance_columns(tree)} for tree in judged.trees]
    tables["ngram"] = [_acceptance_columns(judged.ngram)]
    tables["speedup"] = _speedup_table(evaluation)
    return tables


def _breakdown_table(kind: str, overall: Acceptance, groups: Mapping[str, Acceptance]) -> Table:
    rows: Table = []
    for name, acceptance in [("overall", overall), *groups.items()]:
        per_depth = {f"depth_{depth}": rate for depth, rate in enumerate(acceptance.per_depth, start=1)}
        rows.append({kind: name, **_acceptance_columns(acceptance), **per_depth})
    return rows


def _acceptance_columns(acceptance: Acceptance) -> Row:
    low, high = acceptance.ci95
    return {
        "acceptance_length": acceptance.acceptance_length,
        "ci95_low": low,
        "ci95_high": high,
        "prompts": acceptance.prompts,
        "rounds": acceptance.rounds,
    }


def _speedup_table(evaluation: Evaluation) -> Table:
    """Return a row for each concurrency and depth, or none if no speed-up was estimated."""
    speedup = evaluation.speedup
    if speedup is None:
        return []
    device = shareable_hardware(speedup)
    rows: Table = []
    for load in speedup.by_load:
        for depth_index, per_token in enumerate(load.per_token):
            row: Row = {"device": device, "concurrency": load.concurrency, "depth": depth_index + 1}
            row |= _with_range("per_token", per_token, load.per_token_range[depth_index])
            row |= _with_range("end_to_end", load.end_to_end[depth_index], load.end_to_end_range[depth_index])
            rows.append(row)
    return rows


def _with_range(name: str, value: float, bounds: Range) -> dict[str, float]:
    low, high = bounds
    return {name: value, f"{name}_low": low, f"{name}_high": high}
