"""`drafthead bench`: from options to two measured sides, and their verdict on the terminal."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from drafthead.cli import flags
from drafthead.cli.terminal import TerminalProgress, console, plain, print_json
from drafthead.configs.loader import read_recipe, shipped
from drafthead.configs.sections.target import GenerationSettings
from drafthead.errors import InputError
from drafthead.files import user_path
from drafthead.run_dir import RunFolder

if TYPE_CHECKING:
    from drafthead.eval.bench.comparison import Comparison
    from drafthead.eval.bench.measurement import Measurement, Workload

MOST_CONNECTIONS = 999  # the client's pool has one more, for /metrics
SHOWN = ("ttft_p50", "ttft_p95", "tpot_p50", "latency_p95", "tokens_per_second", "cost_per_million_tokens")


def bench(
    baseline: Annotated[str | None, typer.Option(metavar="URL", help="Today's server, or its saved result.")] = None,
    candidate: Annotated[str | None, typer.Option(metavar="URL", help="The new server, or its saved result.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A JSON or JSONL file. Default: shipped ones.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first prompts.")] = None,
    recipe: Annotated[str | None, typer.Option(help="Sample as this recipe or run does. Default: greedy.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=2, help="The longest reply. Default: 128.")] = None,
    concurrency: Annotated[str | None, typer.Option(metavar="N,...", help="The loads. Default: 1,8,32.")] = None,
    repeats: Annotated[int | None, typer.Option(min=3, max=1000, help="Of each load, at first. Default: 6.")] = None,
    max_repeats: Annotated[int | None, typer.Option(min=3, help="While noise hides the verdict. Default: 48.")] = None,
    model: Annotated[str | None, typer.Option(help="The model to ask for. Default: each server's first.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that one whole reply may take.")] = 120,
    guardrails: Annotated[Path | None, typer.Option(help="A YAML file of lines like `latency_p95: 10%`.")] = None,
    price: Annotated[float | None, typer.Option(help="Of one server for an hour, to give the cost of tokens.")] = None,
    output: Annotated[Path | None, typer.Option(file_okay=False, help="A folder for the report and sides.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """A/B test two OpenAI-compatible servers. Exits with 0 for go, and 1 for no-go or inconclusive."""
    from drafthead.configs.server_url import address_of
    from drafthead.eval.bench.comparison import compare
    from drafthead.eval.bench.guardrails import DEFAULT, read_guardrails
    from drafthead.eval.bench.report import as_json as json_of
    from drafthead.eval.bench.report import save_report
    from drafthead.eval.bench.stopping import MAX_REPEATS, StoppingRule
    from drafthead.eval.report.render import require_room

    given = {side: text for side, text in [("baseline", baseline), ("candidate", candidate)] if text is not None}
    if not given or (len(given) == 1 and not output):
        raise InputError("Two sides are needed", "Give --baseline and --candidate, or one and --output to save it.")
    for flag, number in [("--timeout", timeout), ("--price", price)]:
        if number is not None and not 0 < number < math.inf:
            raise InputError(f"{flag} cannot be {number:g}", "Give a number above 0.")
    live = {side: address_of(side, text) for side, text in given.items() if "://" in text}
    sides = {side: _saved(side, text) for side, text in given.items() if side not in live}
    settings = flags.given(
        generation=None if recipe is None else _generation(recipe),
        max_new_tokens=max_new_tokens,
        concurrency=None if concurrency is None else _loads(concurrency),
        repeats=repeats,
    )
    workload = _workload(next(iter(sides.values()), None), prompts, limit, settings)
    margins = read_guardrails(user_path(guardrails)) if guardrails else DEFAULT
    if "different_replies" in margins and workload.generation.temperature:
        raise InputError(f"{guardrails}: sampled replies always differ", "Drop `different_replies`, or test greedily.")
    if max_repeats and max_repeats < workload.repeats:
        cause = f"--max-repeats is below the {workload.repeats} repeats that every load gets"
        raise InputError(cause, "Raise it, or lower --repeats.")
    if output := output and user_path(output):
        require_room(output, other="eval")

    def judge(measured: "dict[str, Measurement]") -> "Comparison":
        """Compare the sides and save them. A long run does so at each look, so that an interruption loses little."""
        result = compare(measured, margins, price)
        if output:
            for side, measurement in measured.items():
                measurement.save(output / f"{side}.json")
            save_report(result, output)
        return result

    if live:
        from drafthead.eval.bench.runner import measure

        rule = StoppingRule(margins, max_repeats or MAX_REPEATS, saved=sides, keep=judge)
        sides = measure(live, workload, model=model, timeout=timeout, rule=rule, progress=TerminalProgress())
    result = judge(sides)
    if as_json:
        print_json(json_of(result))
    else:
        _show(result, output)
    raise typer.Exit(0 if result.passed else 1)


def _saved(side: str, text: str) -> "Measurement":
    from drafthead.eval.bench.measurement import Measurement

    if not text or not (path := user_path(text)).exists():  # not quoted: it may be a mistyped URL with a key
        raise InputError(
            f"--{side} is neither a URL nor a saved result that exists",
            f"Write it as in http://127.0.0.1:8000, or name a {side}.json or its folder.",
        )
    return Measurement.load(path / f"{side}.json" if path.is_dir() else path)


def _generation(recipe: str) -> GenerationSettings:
    path = user_path(recipe)
    if path.is_dir():
        path = RunFolder.holding(path).recipe
    return read_recipe(path if path.exists() else shipped().get(recipe, path)).generation


def _loads(text: str) -> list[int]:
    levels = sorted({int(part) if re.fullmatch(r"\s*\d{1,9}\s*", part) else 0 for part in text.split(",")})
    if levels[0] < 1 or levels[-1] > MOST_CONNECTIONS:
        raise InputError(f"--concurrency cannot be {text!r}", f"List numbers up to {MOST_CONNECTIONS}, as in 1,8,32.")
    return levels


def _workload(
    saved: "Measurement | None", prompts: Path | None, limit: int | None, settings: dict[str, object]
) -> "Workload":
    """A saved side gives the defaults, and an option that disagrees with it is refused before anything is sent."""
    from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
    from drafthead.eval.bench.measurement import Prompt, Workload, require_same

    if saved and not prompts:
        asked = saved.workload.prompts
    else:
        asked = list(map(Prompt.of, read_conversations(prompts or EVALUATION_PROMPTS)))
    workload = Workload.model_validate(dict(saved.workload if saved else {}) | settings | {"prompts": asked[:limit]})
    if saved:
        require_same(workload, saved.workload, "The options and the saved result")
    return workload


def _show(result: "Comparison", output: Path | None) -> None:
    from drafthead.eval.bench.metrics import FIGURES
    from drafthead.eval.bench.verdict import value, verdict_of
    from drafthead.eval.report.render import REPORT

    table = Table(" → ".join(result.sides), box=None, pad_edge=False)
    for load in result.loads:
        table.add_column(f"concurrency {load.concurrency}", justify="right", overflow="fold")
    for name in SHOWN:
        cells = [[getattr(load.figures[name], side) for side in result.sides] for load in result.loads]
        if any(map(any, cells)):
            table.add_row(FIGURES[name].label, *(" → ".join(value(name, one) for one in cell) for cell in cells))
    verdict = verdict_of(result)
    if table.rows:
        console().print(table, "")
    console().print(plain(verdict.headline, "bold"))
    where = f"Report: {output / REPORT}" if output else "With --output, a report holds every figure."
    console().print(plain("\n".join([*(f"- {finding}" for finding in verdict.findings), where])))
