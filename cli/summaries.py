"""The results of each stage, in words."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from rich.table import Table

from drafthead.cli.checking import Report
from drafthead.cli.pipeline import RunResult
from drafthead.cli.terminal import console, plain
from drafthead.configs.engines import NAMES
from drafthead.data.prepare import PreparedData
from drafthead.eval.acceptance import Acceptance
from drafthead.eval.evaluation import Evaluation
from drafthead.export.exporter import Export
from drafthead.layout import RunFolder
from drafthead.models.trained import TrainedDrafter

ACCEPTED = "green"


def show_data(data: PreparedData, folder: RunFolder) -> None:
    counts = data.counts
    _lines(
        f"{counts.samples:,} samples: {counts.tokens:,} tokens, {counts.supervised_tokens:,} of them supervised.",
        f"{counts.cut_replies:,} replies were cut by a length limit.",
        *(f"Skipped {count:,}: {reason}." for reason, count in counts.skipped.items()),
        f"Data: {folder.data} (features {'cached' if data.train.cached else 'computed live'})",
    )


def show_samples(data: PreparedData, count: int, stderr: bool) -> None:
    out, tokenizer = console(stderr), data.train.target.tokenizer
    # Where there is no colour, brackets mark the supervised tokens.
    opening, closing = ("", "") if out.color_system else ("⟦", "⟧")
    for document in data.train.documents[:count]:
        kinds, lengths = document.supervised.unique_consecutive(return_counts=True)
        for supervised, tokens in zip(kinds, document.tokens.split(lengths.tolist()), strict=True):
            text = str(tokenizer.decode(tokens.tolist()))
            out.print(plain(opening + text + closing, ACCEPTED) if supervised else plain(text, "dim"), end="")
        out.print("\n")


def show_training(drafter: TrainedDrafter, folder: RunFolder) -> None:
    _lines(_training(drafter), *([str(drafter.drift)] if drafter.drift else []))
    _lines(f"Drafter: {folder.drafter}", f"Next: {_command('eval', str(folder.root))}")


def show_evaluation(evaluation: Evaluation) -> None:
    table = Table("task", "prompts", "acceptance length", "95% interval", box=None, pad_edge=False)
    for task, found in evaluation.by_task.items():
        table.add_row(plain(task), str(found.prompts), f"{found.acceptance_length:.2f}", _interval(found))
    if len(evaluation.by_task) > 1:
        console().print(table, "")
    temperature = evaluation.generation.temperature
    sampling = f"temperature {temperature:g}" if temperature else "greedy"
    console().print(
        f"Acceptance length {evaluation.acceptance_length:.3f} at depth {evaluation.depth} "
        f"(95% interval {_interval(evaluation)}); 1 is no gain, {evaluation.depth + 1} is perfect.",
        style="bold",
    )
    _lines(
        f"Measured by {evaluation.mode} on {evaluation.prompts} prompts ({evaluation.prompt_set}) and "
        f"{evaluation.tokens:,} tokens, {sampling}, {evaluation.dtype}.",
        "Rounds that accept at least "
        + ", ".join(f"{k}: {rate:.1%}" for k, rate in enumerate(evaluation.per_depth, 1))
        + ".",
    )
    if evaluation.drift:
        _lines(str(evaluation.drift))
    if evaluation.dtype != "float32":
        _lines("In half precision near-ties can flip, so replay, decoding and an engine may differ slightly.")


def show_export(export: Export) -> None:
    _lines(f"Serve {export.folder} with:", f"  {export.serve_command}", *export.cautions)


def show_report(report: Report) -> None:
    for found in report.findings:
        label = plain(f"{found.severity} ({found.topic}):", "bold red" if found.severity == "error" else "yellow")
        console().print(label, plain(f"{found.problem}\n  {found.cure}"))
    if probe := report.probe:
        _lines(f"Probe: acceptance length {probe.acceptance_length:.2f} on {probe.prompts} prompts, greedy.")
    elif report.passed:
        _lines("It was not run. With --target, it is compared with that model, and run if the weights are there.")
    verdict = "passes" if report.passed else "fails"
    console().print(plain(f"{report.artifact} {verdict} for {NAMES[report.engine]}.", "bold"))


def show_run(result: RunResult, folder: RunFolder) -> None:
    show_evaluation(result.evaluation)
    places = [folder.drafter, folder.eval / "eval.json", *(export.folder for export in result.exports)]
    _lines(_training(result.drafter), f"Files: {', '.join(map(str, places))}", "")
    _lines(
        "Next, watch it draft:",
        f"  {_command('generate', str(folder.root), 'Why is the sky blue?')}",
        "More data raises acceptance most: run again with a larger data.max_samples and another output.",
    )
    for export in result.exports:
        show_export(export)


def _training(drafter: TrainedDrafter) -> str:
    training = drafter.training
    summary = f"Trained {drafter.network.config.method} on {training.supervised_tokens:,} reply tokens"
    if training.validation_acceptance_length is None:
        return f"{summary} for {training.steps} steps, with no validation prompts."
    return (
        f"{summary}; kept step {training.best_step} of {training.steps}, "
        f"whose validation acceptance length was {training.validation_acceptance_length:.2f}."
    )


def _command(*arguments: str) -> str:
    """As the user can type it: `make` runs drafthead from an environment that is not on the path."""
    installed = Path(sys.executable).with_name("drafthead")
    program = os.path.relpath(installed) if installed.exists() and not shutil.which("drafthead") else "drafthead"
    return shlex.join([program, *arguments])


def _interval(found: Acceptance) -> str:
    return " to ".join(f"{bound:.2f}" for bound in found.ci95) if found.prompts > 1 else "unknown"


def _lines(*lines: str) -> None:
    console().print(plain("\n".join(lines)))
