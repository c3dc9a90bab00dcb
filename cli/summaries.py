"""The results of each stage, in words."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.table import Column, Table

from drafthead.cli import advice
from drafthead.cli.checking import Report
from drafthead.cli.pipeline import RunResult
from drafthead.cli.terminal import console, plain
from drafthead.configs.engines import NAMES
from drafthead.data.prepare import PreparedData
from drafthead.data.regenerate.author import AUTHOR
from drafthead.data.shards import DataFolder
from drafthead.eval.acceptance.statistics import Acceptance
from drafthead.eval.report.render import REPORT, Verdict
from drafthead.eval.report.verdict import ranking, verdict
from drafthead.eval.result import Evaluation
from drafthead.export.exporter import Export
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.run_dir import RunFolder

ACCEPTED = "green"
TONES = {"good": "green", "unsure": "yellow", "bad": "red"}


def show_data(data: PreparedData, folder: RunFolder) -> None:
    counts = data.counts
    first = {reason: f" ({'; '.join(places[:3])})" for reason, places in counts.skipped_at.items()}
    _lines(
        f"{counts.samples:,} samples: {counts.tokens:,} tokens, {counts.supervised_tokens:,} of them supervised.",
        *_authors(counts.written_tokens, counts.logged_tokens, DataFolder(folder.data).settings() or {}),
        f"{counts.cut_replies:,} replies were cut by a length limit.",
        *(f"Skipped {count:,}: {reason}{first.get(reason, '')}." for reason, count in counts.skipped.items()),
        f"Data: {folder.data} (features {'cached' if data.train.cached else 'computed live'})",
    )


def show_samples(data: PreparedData, count: int, stderr: bool) -> None:
    out, tokenizer = console(stderr), data.train.target.ends.tokenizer
    count = min(count, len(data.train))
    # Where there is no colour, brackets mark the supervised tokens.
    opening, closing = ("", "") if out.color_system else ("⟦", "⟧")
    for document in (data.train[i * len(data.train) // count] for i in range(count)):  # shards go from short to long
        kinds, lengths = document.supervised.unique_consecutive(return_counts=True)
        for supervised, tokens in zip(kinds, document.tokens.split(lengths.tolist()), strict=True):
            text = str(tokenizer.decode(tokens.tolist()))
            out.print(plain(opening + text + closing, ACCEPTED) if supervised else plain(text, "dim"), end="")
        out.print("\n")


def show_training(drafter: TrainedDrafter, folder: RunFolder) -> None:
    _lines(*_training(drafter), *([str(drafter.drift)] if drafter.drift else []))
    _lines(f"Drafter: {folder.drafter}", f"Next: {_command('eval', str(folder.root))}")


def show_evaluations(evaluations: Mapping[str, Evaluation], output: Path | None) -> None:
    if len(evaluations) == 1:
        show_evaluation(*evaluations.values())
    else:
        first = next(iter(evaluations.values()))
        rows = [(name, found.judged, str(found.judged.gain or "")) for name, found in evaluations.items()]
        _table(
            f"drafter, with {first.drafts_label}",
            "gain (paired 95%)",
            [*rows, ("n-gram lookup", first.judged.ngram, "")],
        )
        _conditions(first)
        _verdict(ranking(evaluations))
    _lines(f"Report: {output / REPORT}" if output else "--output DIR writes the whole report.")


def show_evaluation(evaluation: Evaluation) -> None:
    speed, judged = evaluation.speedup, evaluation.judged
    assert speed is not None
    if len(evaluation.by_task) > 1:
        tasks = [(task, found, str(found.prompts)) for task, found in evaluation.by_task.items()]
        _table("task, with loops" if evaluation.looping_replies else "task", "prompts", tasks)
    shapes: list[tuple[str, Acceptance]] = [
        *((f"chain of {chain.depth}" + " (beyond trained)" * chain.beyond_trained, chain) for chain in judged.by_depth),
        *((f"tree of {tree.nodes}", tree) for tree in judged.trees),
        ("n-gram lookup", judged.ngram),
    ]
    paces = [*speed.chosen_load.per_token, *speed.trees_per_token, speed.chosen_load.ngram_per_token]
    rows = [(*shape, speed.with_range(pace)) for shape, pace in zip(shapes, paces, strict=True)]
    if judged.rounds:
        _table("drafts, without loops" if evaluation.looping_replies else "drafts", "speed-up (range)", rows)
        _acceptance(evaluation)
    _conditions(evaluation)
    _verdict(verdict(evaluation))


def show_advice(lines: Sequence[str]) -> None:
    if lines:
        _lines("", *lines)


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
    places = [folder.drafter, folder.eval / REPORT, *(export.folder for export in result.exports)]
    _lines(*_training(result.drafter), f"Files: {', '.join(map(str, places))}", "")
    _lines(
        "Next, watch it draft:",
        f"  {_command('generate', str(folder.root), 'Why is the sky blue?')}",
        "More data raises acceptance most: give a new run more prompts, by data.sources or data.max_samples.",
    )
    for export in result.exports:
        show_export(export)
    evaluation = result.evaluation
    baselines = {export.folder.name: export.baseline_command for export in result.exports}
    for engine, speed in evaluation.speedup_by_engine.items():
        if engine in baselines:
            show_advice(advice.instead(evaluation, speed, baselines[engine]))
    if not baselines and evaluation.speedup:
        show_advice(advice.instead(evaluation, evaluation.speedup, None))


def _acceptance(evaluation: Evaluation) -> None:
    """Print the figure that the verdict and --min-acceptance rest on."""
    judged = evaluation.judged
    console().print(
        f"Acceptance length {judged.acceptance_length:.3f} at depth {evaluation.depth} "
        + (f"with a tree of {len(evaluation.tree)} " if evaluation.tree else "")
        + (f"without its {evaluation.looping_replies} looping replies " if evaluation.looping_replies else "")
        + f"(95% interval {_interval(judged)}); 1 is no gain, {evaluation.depth + 1} is perfect.",
        style="bold",
    )
    rates = ", ".join(f"{k}: {rate:.1%}" for k, rate in enumerate(judged.per_depth, 1))
    _lines(f"Rounds that accept at least {rates}.")
    if evaluation.looping_replies:
        _lines(f"With the loops it is {evaluation.acceptance_length:.3f}, as an engine would count it.")


def _table(subject: str, last: str, rows: Sequence[tuple[str, Acceptance, str]]) -> None:
    table = Table(Column(subject, overflow="fold"), "acceptance length", "95% interval", last, box=None, pad_edge=False)
    for name, found, value in rows:
        table.add_row(plain(name), f"{found.acceptance_length:.2f}", _interval(found), value)
    console().print(table, "")


def _conditions(found: Evaluation) -> None:
    settings = found.generation
    sampling = (
        f"temperature {settings.temperature:g}, top-k {settings.top_k}, top-p {settings.top_p:g}, {found.drafts} drafts"
    )
    _lines(
        f"Measured by {found.mode} on {found.prompts} prompts ({found.prompt_set}) and {found.tokens:,} tokens, "
        f"{sampling if settings.temperature else 'greedy'}, {found.dtype}."
    )
    if found.dtype != "float32":
        _lines("In half precision near-ties can flip, so replay, decoding and an engine may differ slightly.")


def _verdict(found: Verdict) -> None:
    console().print(plain(f"\n{found.headline}", f"bold {TONES[found.tone]}"))
    _lines(*(f"- {finding}" for finding in found.findings), "")


def _training(drafter: TrainedDrafter) -> list[str]:
    training = drafter.training
    summary = f"Trained {drafter.network.config.method} on {training.supervised_tokens:,} reply tokens"
    if training.validation_acceptance_length is None:
        summary += f" for {training.steps} steps, with no validation prompts."
    else:
        summary += (
            f"; kept step {training.best_step} of {training.steps}, "
            f"whose validation acceptance length was {training.validation_acceptance_length:.2f}."
        )
    return [summary, *_authors(training.written_tokens, training.logged_tokens, training.settings)]


def _authors(written: int | None, logged: int | None, settings: Mapping[str, object]) -> list[str]:
    """Say who wrote the data's reply tokens, unless the target wrote them all or that is unknown."""
    author = settings.get(AUTHOR)
    if written is None or logged is None or not (logged or author):
        return []
    return [
        f"Of the data's reply tokens, {written:,} were written by {author or 'the target'}, "
        f"and {logged:,} are kept as the sources logged them."
    ]


def _command(*arguments: str) -> str:
    """As the user can type it: `make` runs drafthead from an environment that is not on the path."""
    installed = Path(sys.executable).with_name("drafthead")
    program = os.path.relpath(installed) if installed.exists() and not shutil.which("drafthead") else "drafthead"
    return shlex.join([program, *arguments])


def _interval(found: Acceptance) -> str:
    return " to ".join(f"{bound:.2f}" for bound in found.ci95) if found.prompts > 1 else "unknown"


def _lines(*lines: str) -> None:
    console().print(plain("\n".join(lines)))
