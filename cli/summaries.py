"""Print the result of each command for a person to read."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.table import Column, Table

from drafthead.cli import advice
from drafthead.cli.checking import CheckReport
from drafthead.cli.pipeline import RunResult
from drafthead.cli.terminal import HIGHLIGHT, console, safe_text
from drafthead.configs.engines.registry import engine_spec
from drafthead.configs.stored_keys import AUTHOR_NAME_KEY
from drafthead.data.prepare import PreparedData
from drafthead.data.reader.media import describe_media
from drafthead.data.shards import DataFolder
from drafthead.eval.acceptance.statistics import Acceptance
from drafthead.eval.report.render import REPORT, Verdict
from drafthead.eval.report.verdict import ranking, verdict
from drafthead.eval.result import Evaluation
from drafthead.export.exporter import Export
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.run_dir import RunFolder
from drafthead.wording import count_of

TONE_COLOURS = {"good": "green", "unsure": "yellow", "bad": "red"}
MAX_SKIPPED_EXAMPLES = 3


class _ScoreRow(NamedTuple):
    """One row of a table of acceptance lengths."""

    name: str
    score: Acceptance
    last_cell: str = ""


def show_data(data: PreparedData, run: RunFolder) -> None:
    """Print what `drafthead data` prepared, and what it left out."""
    counts = data.counts
    _print_lines(
        f"The data has {count_of(counts.samples, 'sample')} and {counts.tokens:,} tokens. "
        f"The drafter learns from the {counts.supervised_tokens:,} that are in replies."
    )
    _print_authors(counts.written_tokens, counts.logged_tokens, DataFolder(run.data).settings() or {})
    if counts.written_tokens != 0:
        _print_lines(
            f"{count_of(data.written_replies, 'reply was', 'replies were')} written now, and any others earlier."
        )
    if counts.cut_replies:
        _print_lines(f"A length limit cut {count_of(counts.cut_replies, 'reply', 'replies')} short.")
    for reason, count in counts.skipped.items():
        line = f'Skipped {count:,} for the reason "{reason}".'
        if places := counts.skipped_at.get(reason):
            line += f" See {'; '.join(places[:MAX_SKIPPED_EXAMPLES])}."
        _print_lines(line)
    if counts.dropped_media:
        _print_lines(describe_media(counts.dropped_media))
    _print_lines(f"The data is in {run.data}. The target's hidden states are {data.hidden_states.description}.")


def show_samples(data: PreparedData, count: int, stderr: bool) -> None:
    """Print this many training samples, with the tokens that the drafter learns from in colour or in brackets."""
    output = console(stderr)
    dataset = data.train
    tokenizer = dataset.target.embed_head.tokenizer
    count = min(count, len(dataset))
    for index in range(count):
        document = dataset[index * len(dataset) // count]  # spread out, because shards go from short to long
        supervised_by_span, span_lengths = document.supervised.unique_consecutive(return_counts=True)
        spans = document.tokens.split(span_lengths.tolist())
        for is_supervised, tokens in zip(supervised_by_span, spans, strict=True):
            text = str(tokenizer.decode(tokens.tolist()))
            if is_supervised and not output.color_system:
                text = f"⟦{text}⟧"
            output.print(safe_text(text, HIGHLIGHT if is_supervised else "dim"), end="")
        output.print("\n")


def show_training(drafter: TrainedDrafter, run: RunFolder) -> None:
    """Print what `drafthead train` trained, and the command to run next."""
    _print_training(drafter)
    if drafter.drift:
        _print_lines(str(drafter.drift))
    _print_lines(f"The drafter is in {run.drafter}.", "Next, evaluate it:", f"  {_command('eval', str(run.root))}")


def show_evaluations(evaluations: Mapping[str, Evaluation], output: Path | None) -> None:
    """Print the result of `drafthead eval`: one drafter's figures, or a comparison of several by name."""
    if len(evaluations) == 1:
        show_evaluation(*evaluations.values())
    else:
        _print_comparison(evaluations)
    _print_lines(f"The report is in {output / REPORT}." if output else "Pass --output DIR to get the whole report.")


def show_evaluation(evaluation: Evaluation) -> None:
    """Print one drafter's figures, and then the verdict."""
    if len(evaluation.by_task) > 1:
        rows = [_ScoreRow(task, score, str(score.prompts)) for task, score in evaluation.by_task.items()]
        first_heading = "task, with loops" if evaluation.looping_replies else "task"
        _print_scores(rows, first_heading=first_heading, last_heading="prompts")
    if evaluation.judged.rounds:
        _print_ways_to_draft(evaluation)
        _print_acceptance_length(evaluation)
    _print_conditions(evaluation)
    _print_verdict(verdict(evaluation))


def show_advice(lines: Sequence[str]) -> None:
    """Print what to serve in a drafter's place, if anything, after an empty line."""
    if lines:
        _print_lines("", *lines)


def show_export(export: Export) -> None:
    """Print where an export is, how to serve it, and what to beware of."""
    _print_lines(f"The export is in {export.folder}. To serve it, run:", f"  {export.serve_command}", *export.cautions)


def show_check(report: CheckReport) -> None:
    """Print the findings of `drafthead check`, and then whether the drafter passes."""
    for finding in report.findings:
        colour = "bold red" if finding.severity == "error" else "yellow"
        label = safe_text(f"{finding.severity} ({finding.topic}):", colour)
        console().print(label, safe_text(f"{finding.problem}\n  {finding.cure}"))
    if probe := report.probe:
        _print_lines(
            f"In a short greedy run on {count_of(probe.prompts, 'prompt')}, "
            f"the drafter's acceptance length is {probe.acceptance_length:.2f}."
        )
    elif report.passed:
        line = "Only the files were checked, and the drafter was not run."
        if report.target is None:
            line += " Pass --target MODEL to compare it with that model, and to run it if the weights are there."
        _print_lines(line)
    outcome = "passes" if report.passed else "fails"
    console().print(safe_text(f"{report.artifact} {outcome} the check for {engine_spec(report.engine).title}.", "bold"))


def show_run(result: RunResult, run: RunFolder) -> None:
    """Print the result of a whole run. It ends with what to serve."""
    evaluation = result.evaluation
    show_evaluation(evaluation)
    _print_training(result.drafter)
    _print_lines(
        f"The drafter is in {run.drafter}, and the report in {run.eval / REPORT}.",
        "",
        "Next, watch it draft:",
        f"  {_command('generate', str(run.root), 'Why is the sky blue?')}",
        "More data raises acceptance the most. For a new run, add prompts to data.sources, "
        "or raise data.max_samples if that left some out.",
    )
    for export in result.exports:
        show_export(export)

    baseline_commands = {export.folder.name: export.baseline_command for export in result.exports}
    for engine, speedup in evaluation.speedup_by_engine.items():
        if engine in baseline_commands:
            show_advice(advice.better_alternative(evaluation, speedup, baseline_commands[engine]))
    if not result.exports and evaluation.speedup:
        show_advice(advice.better_alternative(evaluation, evaluation.speedup, None))


def _print_comparison(evaluations: Mapping[str, Evaluation]) -> None:
    first = next(iter(evaluations.values()))
    rows = []
    for name, evaluation in evaluations.items():
        rows.append(_ScoreRow(name, evaluation.judged, str(evaluation.judged.gain or "")))
    rows.append(_ScoreRow("n-gram lookup", first.judged.ngram))
    _print_scores(rows, first_heading=f"drafter, with {first.drafts_label}", last_heading="gain (95% interval)")
    _print_conditions(first)
    _print_verdict(ranking(evaluations))


def _print_ways_to_draft(evaluation: Evaluation) -> None:
    """Print the acceptance length and the speed-up of each chain, each tree and n-gram lookup."""
    speedup = evaluation.speedup
    assert speedup is not None
    scores = evaluation.judged
    load = speedup.chosen_load
    rows = []
    for chain, per_token in zip(scores.by_depth, load.per_token, strict=True):
        name = f"chain of {chain.depth} *" if chain.beyond_trained else f"chain of {chain.depth}"
        rows.append(_ScoreRow(name, chain, speedup.with_range(per_token)))
    for tree, per_token in zip(scores.trees, speedup.trees_per_token, strict=True):
        rows.append(_ScoreRow(f"tree of {tree.nodes}", tree, speedup.with_range(per_token)))
    rows.append(_ScoreRow("n-gram lookup", scores.ngram, speedup.with_range(load.ngram_per_token)))
    first_heading = "drafts, without loops" if evaluation.looping_replies else "drafts"
    _print_scores(rows, first_heading=first_heading, last_heading="speed-up (range)")
    if any(chain.beyond_trained for chain in scores.by_depth):
        _print_lines("* This is deeper than the drafter was trained for.", "")


def _print_acceptance_length(evaluation: Evaluation) -> None:
    """Print the figure that the verdict and --min-acceptance rest on."""
    scores = evaluation.judged
    headline = f"Acceptance length {scores.acceptance_length:.3f} at depth {evaluation.depth}"
    if evaluation.tree:
        headline += f" with {evaluation.drafts_label}"
    if evaluation.looping_replies:
        headline += f", without the {count_of(evaluation.looping_replies, 'looping reply', 'looping replies')}"
    console().print(f"{headline} (95% interval {_interval(scores)}).", style="bold")

    first_rate, *later_rates = scores.per_depth
    rates = [f"at least 1 draft in {first_rate:.1%} of rounds"]
    rates += [f"{count} in {rate:.1%}" for count, rate in enumerate(later_rates, start=2)]
    _print_lines(
        f"That is the number of tokens per pass of the target: 1 is no gain, and {evaluation.depth + 1} is perfect.",
        f"The target accepts {', '.join(rates)}.",
    )
    if evaluation.looping_replies:
        _print_lines(f"With the loops, as an engine would count it, the figure is {evaluation.acceptance_length:.3f}.")


def _print_scores(rows: Sequence[_ScoreRow], *, first_heading: str, last_heading: str) -> None:
    first_column = Column(first_heading, overflow="fold")
    table = Table(first_column, "acceptance length", "95% interval", last_heading, box=None, pad_edge=False)
    for row in rows:
        table.add_row(safe_text(row.name), f"{row.score.acceptance_length:.2f}", _interval(row.score), row.last_cell)
    console().print(table, "")


def _print_conditions(evaluation: Evaluation) -> None:
    generation = evaluation.generation
    if generation.temperature:
        sampling = (
            f"at temperature {generation.temperature:g}, top-k {generation.top_k or 'off'} and "
            f"top-p {generation.top_p:g}, with {evaluation.drafts} drafts"
        )
    else:
        sampling = "with greedy decoding"
    mode = "decoding" if evaluation.mode == "decode" else "replay"
    _print_lines(
        f"This was measured by {mode} on {count_of(evaluation.prompts, 'prompt')} ({evaluation.prompt_set}) "
        f"and {count_of(evaluation.tokens, 'token')}, in {evaluation.dtype}, {sampling}."
    )
    if evaluation.dtype != "float32":
        _print_lines(
            "In half precision, rounding can decide between two almost equally likely tokens, "
            "so replay, decoding and an engine may differ slightly."
        )


def _print_verdict(conclusion: Verdict) -> None:
    console().print(safe_text(f"\n{conclusion.headline}", f"bold {TONE_COLOURS[conclusion.tone]}"))
    _print_lines(*(f"- {finding}" for finding in conclusion.findings), "")


def _print_training(drafter: TrainedDrafter) -> None:
    training = drafter.training
    line = (
        f"The {drafter.network.config.method} drafter was trained on {training.supervised_tokens:,} reply tokens "
        f"for {count_of(training.steps, 'step')}."
    )
    if training.validation_acceptance_length is None:
        line += " There were no validation prompts."
    else:
        line += (
            f" The weights of step {training.best_step} were kept. Their acceptance length on the validation prompts "
            f"was {training.validation_acceptance_length:.2f}."
        )
    _print_lines(line)
    _print_authors(training.written_tokens, training.logged_tokens, training.settings)


def _print_authors(num_written: int | None, num_logged: int | None, settings: Mapping[str, object]) -> None:
    """Print who wrote the data's reply tokens, unless the target wrote them all or that is unknown."""
    if num_written is None or num_logged is None:
        return
    other_author = settings.get(AUTHOR_NAME_KEY)
    if num_logged or other_author:
        _print_lines(
            f"Of the data's reply tokens, {num_written:,} were written by {other_author or 'the target'}, "
            f"and {num_logged:,} are kept as the sources logged them."
        )


def _command(*arguments: str) -> str:
    """Return a command as the user can type it. `make` runs drafthead from an environment that is not on the path."""
    beside_python = Path(sys.executable).with_name("drafthead")
    needs_path = beside_python.exists() and not shutil.which("drafthead")
    program = os.path.relpath(beside_python) if needs_path else "drafthead"
    return shlex.join([program, *arguments])


def _interval(score: Acceptance) -> str:
    if score.prompts <= 1:
        return "unknown"
    low, high = score.ci95
    return f"{low:.2f} to {high:.2f}"


def _print_lines(*lines: str) -> None:
    console().print(safe_text("\n".join(lines)))
