"""`drafthead bench`: from options to two measured sides, and their verdict on the terminal.

The test's own modules are imported late, so that `--help` stays quick.
"""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from drafthead.cli import flags
from drafthead.cli.reporting import Reporter
from drafthead.cli.terminal import TerminalProgress, console, print_json, safe_text
from drafthead.configs.loader import read_recipe, shipped_recipes
from drafthead.configs.schema import Recipe
from drafthead.configs.sections.target import GenerationSettings
from drafthead.configs.sections.train import TrackingSettings
from drafthead.configs.server_url import server_address
from drafthead.errors import InputError
from drafthead.files import user_path
from drafthead.run_dir import RunFolder
from drafthead.train.wandb_run import RunDefaults

if TYPE_CHECKING:
    from drafthead.eval.bench.comparison import BenchResult
    from drafthead.eval.bench.guardrails import Margins
    from drafthead.eval.bench.measurement import BenchWorkload, SideMeasurement, Sides

MAX_CONNECTIONS = 999  # the client's pool has one more, for /metrics
SHOWN_FIGURES = ("ttft_p50", "ttft_p95", "tpot_p50", "latency_p95", "tokens_per_second", "cost_per_million_tokens")


def bench(
    baseline: Annotated[
        str | None, typer.Option(metavar="URL", help="The server that you run today, or a saved result of it.")
    ] = None,
    candidate: Annotated[
        str | None, typer.Option(metavar="URL", help="The server that may replace it, or a saved result of that.")
    ] = None,
    prompts: Annotated[Path | None, typer.Option(help="The file of prompts to send. Default: shipped ones.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only this many prompts, from the start.")] = None,
    recipe: Annotated[
        str | None, typer.Option(help="A recipe or run folder whose sampling settings to use. Default: greedy.")
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=2, help="The most tokens in a reply. Default: 128.")] = None,
    concurrency: Annotated[
        str | None, typer.Option(metavar="N,...", help="The numbers of simultaneous requests to test. Default: 1,8,32.")
    ] = None,
    repeats: Annotated[
        int | None,
        typer.Option(min=3, max=1000, help="How often each concurrency is measured at least. Default: 6."),
    ] = None,
    max_repeats: Annotated[
        int | None,
        typer.Option(
            min=3, help="How often a concurrency is measured at most, while noise hides the verdict. Default: 48."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model to ask for. Default: each server's first.")] = None,
    timeout: Annotated[float, typer.Option(help="The seconds that one whole reply may take.")] = 120,
    guardrails: Annotated[
        Path | None,
        typer.Option(help="A YAML file that says how much worse the candidate may be, as in `latency_p95: 10%`."),
    ] = None,
    price: Annotated[
        float | None, typer.Option(help="The hourly price of one server, to work out the cost of tokens.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(file_okay=False, help="The folder to write the report and each server's result to.")
    ] = None,
    wandb: flags.Wandb = None,
    as_json: flags.AsJson = False,
) -> None:
    """A/B test two OpenAI-compatible servers. Exit with 0 for go, and 1 for no-go or inconclusive."""
    from drafthead.eval.bench.comparison import compare_sides
    from drafthead.eval.bench.report import save_result, summary_json
    from drafthead.eval.report.output_dir import require_replaceable_results
    from drafthead.train.bench_metrics import log_bench

    options = {"baseline": baseline, "candidate": candidate}
    side_options = {side: text for side, text in options.items() if text is not None}
    if not side_options or (len(side_options) == 1 and not output):
        raise InputError("Two sides are needed", "Give --baseline and --candidate, or one and --output to save it.")
    _require_positive("--timeout", timeout)
    _require_positive("--price", price)
    addresses = {side: server_address(side, text) for side, text in side_options.items() if "://" in text}
    sides = {side: _load_saved_side(side, text) for side, text in side_options.items() if side not in addresses}

    named_recipe = None if recipe is None else _read_named_recipe(recipe)
    tracking = named_recipe.tracking if named_recipe else TrackingSettings()
    reporter = Reporter.of(tracking, RunDefaults(job_type="bench", name="bench"), wandb)
    workload_options = flags.passed(
        generation=named_recipe.generation if named_recipe else None,
        max_new_tokens=max_new_tokens,
        concurrency=None if concurrency is None else _parse_concurrency(concurrency),
        repeats=repeats,
    )
    saved_side = next(iter(sides.values()), None)
    workload = _choose_workload(saved_side, workload_options, named_recipe, prompts_file=prompts, limit=limit)
    margins = _choose_margins(guardrails, workload)
    if max_repeats and max_repeats < workload.repeats:
        cause = f"--max-repeats is below the {workload.repeats} repeats that every load gets"
        raise InputError(cause, "Raise it, or lower --repeats.")
    if output:
        output = user_path(output)
        require_replaceable_results(output, command="bench")

    def compare_and_save(measured_sides: "Sides") -> "BenchResult":
        result = compare_sides(measured_sides, margins, hourly_price=price)
        if output:
            save_result(result, output)
        return result

    if addresses:
        from drafthead.eval.bench.runner import MAX_REPEATS, StoppingRule, measure_sides

        rule = StoppingRule(
            margins=margins,
            max_repeats=max_repeats or MAX_REPEATS,
            saved_sides=sides,
            before_more_repeats=compare_and_save,  # so that an interruption loses little
        )
        sides = measure_sides(addresses, workload, model=model, timeout=timeout, rule=rule, progress=TerminalProgress())
    result = compare_and_save(sides)
    if as_json:
        print_json(summary_json(result))
    else:
        _print_figures(result)
        _print_verdict(result, output)
    reporter.try_to_send(partial(log_bench, result=result), TerminalProgress())
    raise typer.Exit(0 if result.passed else 1)


def _require_positive(flag: str, number: float | None) -> None:
    if number is not None and not 0 < number < math.inf:
        raise InputError(f"{flag} cannot be {number:g}", "Give a number above 0.")


def _load_saved_side(side: str, text: str) -> "SideMeasurement":
    from drafthead.eval.bench.measurement import SideMeasurement

    path = user_path(text)
    if not text or not path.exists():
        raise InputError(  # the text is not quoted: it may be a mistyped URL with a key
            f"--{side} is neither a URL nor a saved result that exists",
            f"Write it as in http://127.0.0.1:8000, or name a {side}.json or its folder.",
        )
    return SideMeasurement.load(path / f"{side}.json" if path.is_dir() else path)


def _read_named_recipe(recipe: str) -> Recipe:
    """Return the recipe in a file, that of a run folder, or a shipped one."""
    path = user_path(recipe)
    if path.is_dir():
        path = RunFolder.containing(path).recipe
    if not path.exists():
        path = shipped_recipes().get(recipe, path)
    return read_recipe(path)


def _parse_concurrency(text: str) -> list[int]:
    """Return the loads in a list such as `1,8,32`, in ascending order."""
    loads = set()
    for part in text.split(","):
        is_number = re.fullmatch(r"\s*\d{1,9}\s*", part)
        if not is_number or not 1 <= int(part) <= MAX_CONNECTIONS:
            cure = f"List numbers up to {MAX_CONNECTIONS}, as in 1,8,32."
            raise InputError(f"--concurrency cannot be {text!r}", cure)
        loads.add(int(part))
    return sorted(loads)


def _choose_workload(
    saved_side: "SideMeasurement | None",
    options: Mapping[str, object],
    recipe: Recipe | None,
    prompts_file: Path | None,
    limit: int | None,
) -> "BenchWorkload":
    """Return the workload that the options ask for.

    A saved side gives the defaults, and an option that disagrees with it is refused before anything is sent.
    """
    from drafthead.data.chat.rendering import Rendering
    from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
    from drafthead.eval.bench.measurement import BenchWorkload, ChatPrompt, require_same_workload

    settings = {**(dict(saved_side.workload) if saved_side else {}), **options}
    if saved_side and not prompts_file:
        prompts = saved_side.workload.prompts
    else:
        template_args = GenerationSettings.model_validate(settings.get("generation", {})).template_args
        rendering = Rendering.of_recipe(recipe.target, template_args) if recipe else Rendering(template_args)
        prompts = [
            ChatPrompt.from_conversation(conversation)
            for conversation in read_conversations(prompts_file or EVALUATION_PROMPTS, rendering)
        ]
    workload = BenchWorkload.model_validate({**settings, "prompts": prompts[:limit]})
    if saved_side:
        require_same_workload(workload, saved_side.workload, subject="The options and the saved result")
    return workload


def _choose_margins(guardrails: Path | None, workload: "BenchWorkload") -> "Margins":
    from drafthead.eval.bench.guardrails import DEFAULT_MARGINS, read_guardrails

    if guardrails is None:
        return DEFAULT_MARGINS
    margins = read_guardrails(user_path(guardrails))
    if "different_replies" in margins and not workload.is_greedy:
        raise InputError(f"{guardrails}: sampled replies always differ", "Drop `different_replies`, or test greedily.")
    return margins


def _print_figures(result: "BenchResult") -> None:
    """Print a table of the main figures, with a column for each load. A figure that no side has is left out."""
    from drafthead.eval.bench.metrics import FIGURES
    from drafthead.eval.bench.verdict import format_value

    table = Table(" → ".join(result.sides), box=None, pad_edge=False)
    for load in result.loads:
        table.add_column(f"concurrency {load.concurrency}", justify="right", overflow="fold")
    for name in SHOWN_FIGURES:
        figures = [load.figures[name] for load in result.loads]
        if not any(figure.baseline or figure.candidate for figure in figures):
            continue
        cells = []
        for figure in figures:
            cells.append(" → ".join(format_value(name, figure.on(side)) for side in result.sides))
        table.add_row(FIGURES[name].label, *cells)
    if table.rows:
        console().print(table, "")


def _print_verdict(result: "BenchResult", output: Path | None) -> None:
    from drafthead.eval.bench.verdict import verdict_of
    from drafthead.eval.report.render import REPORT

    verdict = verdict_of(result)
    lines = [f"- {finding}" for finding in verdict.findings]
    lines.append(f"The report is in {output / REPORT}." if output else "Pass --output DIR to get the whole report.")
    console().print(safe_text(verdict.headline, "bold"))
    console().print(safe_text("\n".join(lines)))
