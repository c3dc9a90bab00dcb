"""The `drafthead` command. Whatever needs torch is imported inside a command, so that help and errors are quick."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from drafthead import __version__
from drafthead.cli import flags
from drafthead.cli.bench import bench
from drafthead.cli.errors import explained
from drafthead.cli.plan import plan
from drafthead.cli.terminal import TerminalProgress, console, plain, print_json
from drafthead.configs.accelerators import ACCELERATORS
from drafthead.configs.loader import load_recipe, override_export, with_flags
from drafthead.configs.sections.base import MAX_DEPTH
from drafthead.configs.sections.eval import EvalSettings
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.errors import CheckError, InputError
from drafthead.files import user_path
from drafthead.run_dir import RunFolder, locked
from drafthead.signals import Stopped, stopping_at_once

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train, evaluate and export speculative-decoding drafters. Start with: drafthead run quickstart"""
    if version:
        console().print(__version__)
        raise typer.Exit


@app.command()
def run(
    name: flags.RecipeName, overrides: flags.Overrides = None, force: flags.Force = False, as_json: flags.AsJson = False
) -> None:
    """Prepare data, train, evaluate and export. Run it again to resume."""
    recipe = load_recipe(name, overrides or [])
    with stopping_at_once(), locked(recipe.output):
        from drafthead.cli import pipeline, summaries

        result = pipeline.run(recipe, force, TerminalProgress())
    if as_json:
        print_json(result.evaluation.as_json())
    else:
        summaries.show_run(result, RunFolder(recipe.output))
    if result.drifted:
        earlier = RunFolder(recipe.output).export
        raise CheckError(
            "The target has drifted beyond the limit, so nothing was exported"
            + f" ({earlier} is from before the limit was tightened)" * earlier.exists(),
            "Train with a lower train.joint.head_weight, or accept it: train.joint.max_kl and min_agreement.",
        )


@app.command()
def data(
    name: flags.RecipeName,
    overrides: flags.Overrides = None,
    show: Annotated[int, typer.Option(min=0, help="Print this many samples, supervised tokens marked.")] = 0,
    force: flags.Force = False,
    as_json: flags.AsJson = False,
) -> None:
    """Read the prompts and have the target answer them."""
    recipe = load_recipe(name, overrides or [])
    with stopping_at_once(), locked(recipe.output):
        from drafthead.cli import summaries
        from drafthead.data.prepare import prepare_data
        from drafthead.train.warm_start import plan_run

        prepared = prepare_data(plan_run(recipe), force, TerminalProgress())
    summaries.show_samples(prepared, show, stderr=as_json)
    if as_json:
        print_json(prepared.counts.model_dump())
    else:
        summaries.show_data(prepared, RunFolder(recipe.output))


@app.command()
def train(
    name: flags.RecipeName, overrides: flags.Overrides = None, force: flags.Force = False, as_json: flags.AsJson = False
) -> None:
    """Train a drafter, preparing its data first if need be."""
    recipe = load_recipe(name, overrides or [])
    with stopping_at_once(), locked(recipe.output):
        from drafthead.cli import summaries
        from drafthead.train import job
        from drafthead.train.warm_start import plan_run

        drafter = job.train(plan_run(recipe), force, TerminalProgress())
    if as_json:
        print_json(drafter.training.model_dump(exclude={"settings", "sources"}))
    else:
        summaries.show_training(drafter, RunFolder(recipe.output))


@app.command(name="eval")
def evaluate(
    paths: Annotated[list[str], typer.Argument(metavar="DRAFTER...", help=f"{flags.DRAFTER} Several are compared.")],
    target: flags.TargetName = None,
    prompts: Annotated[str | None, typer.Option(metavar="FILE", help="Any source file. Default: the run's.")] = None,
    depth: flags.Depth = None,
    tree: flags.TreeNodes = None,
    tree_prompts: flags.TreePrompts = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    drafts: flags.DraftRule = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=2, help="Default: the run's, or by the target's size.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first prompts.")] = None,
    turns: Annotated[int | None, typer.Option(min=1, help="Use only the first turns of each.")] = None,
    decode: Annotated[bool, typer.Option("--decode", help="Really decode, instead of replaying.")] = False,
    accelerator: Annotated[
        str | None,
        typer.Option(
            help=f"Estimate the speed-up for: {', '.join(ACCELERATORS)}. `local` times drafthead's own decoder here. "
            "Default: the run's, or what its export asks for."
        ),
    ] = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help="The load to choose the depth for.")] = None,
    min_acceptance: Annotated[float | None, typer.Option(help="Exit with 1 if a drafter stays below this.")] = None,
    output: Annotated[Path | None, typer.Option(file_okay=False, help="For eval.json and report.html.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Measure acceptance, predict the speed-up, and say whether a drafter is worth serving."""
    output, sampling = output and user_path(output), flags.given(temperature=temperature, top_k=top_k, top_p=top_p)
    changes = flags.given(prompts=prompts, drafts=drafts, max_new_tokens=max_new_tokens, limit=limit, turns=turns)
    changes |= flags.given(accelerator=accelerator, concurrency=concurrency)
    with_flags(GenerationSettings(), sampling), with_flags(EvalSettings(), changes)  # refused before torch loads
    if min_acceptance is not None and not 1 <= min_acceptance <= MAX_DEPTH + 1:
        raise InputError(
            f"--min-acceptance cannot be {min_acceptance:g}", "Give tokens per round, from 1 to depth + 1."
        )
    if len(set(paths)) < len(paths):
        raise InputError("A drafter is named twice", "Name each once.")
    from drafthead.cli import advice, summaries
    from drafthead.cli import evaluate as evaluating
    from drafthead.eval.report.render import require_room
    from drafthead.export.opening import doubts, open_drafter

    if output:
        require_room(output, other="bench")
    first, progress = open_drafter(paths[0], target), TerminalProgress()
    drafters = {paths[0]: first} | {path: open_drafter(path, target or first.record.target.model) for path in paths[1:]}
    for drafter in drafters.values():
        for note in doubts(drafter):
            progress.note(note)
    settings = evaluating.settings_of(RunFolder.holding(Path(paths[0])))
    settings = with_flags(settings.changed(limit=None) if prompts else settings, changes)
    options = evaluating.options_for(
        drafters, settings, sampling, depth=depth, tree=tree, tree_prompts=tree_prompts, decode=decode
    )
    contest = evaluating.EvalJob.of(drafters, settings, evaluating.export_settings_of(paths[0]), options)
    evaluations = contest.hold(first.load_target(target), output, progress)
    if as_json:
        print_json(evaluating.as_json(evaluations))
    else:
        summaries.show_evaluations(evaluations, output)
        summaries.show_advice(advice.after_evaluation(evaluations, drafters, contest.export))
    if output:
        evaluating.save(evaluations, output)
    if min_acceptance is not None:
        evaluating.require_acceptance(evaluations, min_acceptance)


@app.command()
def generate(
    path: flags.DrafterPath,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask the target.")],
    target: flags.TargetName = None,
    depth: flags.Depth = None,
    tree: flags.TreeNodes = None,
    tree_prompts: flags.TreePrompts = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    drafts: flags.DraftRule = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 128,
) -> None:
    """Answer a prompt by speculative decoding, with accepted drafts coloured."""
    with_flags(GenerationSettings(), sampling := flags.given(temperature=temperature, top_k=top_k, top_p=top_p))
    from drafthead.cli.evaluate import options_for, settings_of
    from drafthead.cli.generate import stream_reply
    from drafthead.eval.references import ReplyStore
    from drafthead.eval.scorer import Scorer
    from drafthead.export.opening import doubts, open_drafter

    drafter, run, progress = open_drafter(path, target), RunFolder.holding(Path(path)), TerminalProgress()
    for note in doubts(drafter):
        progress.note(note)
    # The run's own length of replies, so that the search finds the evaluation's tree.
    settings = with_flags(settings_of(run), flags.given(drafts=drafts))
    options = options_for({path: drafter}, settings, sampling, depth=depth, tree=tree, tree_prompts=tree_prompts)
    store = ReplyStore.load([run.eval] if tree else [])  # only the search reads it
    scorer = Scorer([drafter], drafter.load_target(target), options, store, progress)
    stream_reply(scorer, prompt, max_new_tokens)


@app.command()
def export(
    path: flags.DrafterPath,
    engine: flags.EngineName,
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value]...", help="As in export.nxdi.tensor_parallel=32.")
    ] = None,
    target: flags.TargetName = None,
    evaluation: Annotated[Path | None, typer.Option(help="The --output of an eval, for the model card.")] = None,
    target_embedding: Annotated[
        bool, typer.Option("--target-embedding", help="Use the target's embedding in place of the checkpoint's own.")
    ] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Write a drafter in an engine's format, and prove that it reads back the same."""
    override_export(ExportSettings(), overrides or [])  # a bad one is refused before torch loads
    from drafthead.cli import export as conversion
    from drafthead.cli import summaries

    result = conversion.convert(path, engine, output, overrides or [], target, evaluation, target_embedding)
    if as_json:
        print_json(vars(result) | {"folder": str(result.folder)})
    else:
        summaries.show_export(result)


@app.command()
def check(
    path: Annotated[str, typer.Argument(metavar="ARTIFACT", help="An export, or anyone's checkpoint or hub id.")],
    engine: flags.EngineName,
    target: Annotated[str | None, typer.Option(help="The model to compare it with, and to run it on.")] = None,
    engine_version: Annotated[str | None, typer.Option(help="vLLM's version, or NxDI's generation: 1 to 3.")] = None,
    prompts: Annotated[str | None, typer.Option(help="For the probe. Default: the run's, or shipped ones.")] = None,
    probe: Annotated[bool, typer.Option(help="Whether to read the target's weights and run the drafter.")] = True,
    as_json: flags.AsJson = False,
) -> None:
    """List what an engine would refuse or misread in a drafter. Exits with 1 if there is any."""
    from drafthead.cli import checking, summaries

    options = {"target": target, "engine_version": engine_version, "prompts": prompts}
    report = checking.check(path, engine, **options, probe=probe, progress=TerminalProgress())
    if as_json:
        print_json(report.model_dump())
    else:
        summaries.show_report(report)
    raise typer.Exit(0 if report.passed else 1)


app.command()(bench)
app.command()(plan)


def main() -> None:
    # Libraries' own chatter would bury the one message that matters.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the locale lacks
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="drafthead")
    except Stopped as stop:
        console(stderr=True).print(plain(str(stop)))
        sys.exit(stop.exit_code)
    except Exception as error:
        if (known := explained(error)) is None:
            raise
        console(stderr=True, every_rank=True).print(plain("error:", "bold red"), plain(str(known)))
        sys.exit(known.exit_code)
    finally:
        # Not after a failure: it would wait for ranks that are waiting for this one.
        ended = not getattr(sys.exception(), "code", 1)
        if ended and (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
            distributed.destroy_process_group()


if __name__ == "__main__":
    main()
