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
from drafthead.cli.data import data
from drafthead.cli.errors import explain
from drafthead.cli.forecast import forecast
from drafthead.cli.plan import plan
from drafthead.cli.reporting import Reporter
from drafthead.cli.terminal import TerminalProgress, console, print_json, safe_text
from drafthead.configs.accelerators import ACCELERATORS
from drafthead.configs.loader import SWEEP_FILE, load_recipe, override_export, with_flags
from drafthead.configs.sections.base import MAX_DEPTH
from drafthead.configs.sections.eval import EvalSettings
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.wandb_mode import is_run_chosen
from drafthead.errors import CheckError, InputError
from drafthead.files import read_text, user_path
from drafthead.run_dir import RunFolder, locked
from drafthead.signals import Stopped, stopping_at_once

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train, evaluate and export speculative-decoding drafters. Start with: drafthead run quickstart"""
    if version:
        console().print(__version__)
        raise typer.Exit


@app.command(cls=flags.RecipeCommand)
def run(
    name: flags.RecipeName, overrides: flags.Overrides = None, force: flags.Force = False, as_json: flags.AsJson = False
) -> None:
    """Prepare data, train, evaluate and export. Run it again to resume."""
    recipe = load_recipe(name, overrides or [])
    folder = RunFolder(recipe.output)
    with stopping_at_once(), locked(recipe.output):
        from drafthead.cli import pipeline, summaries

        result = pipeline.run(recipe, force, TerminalProgress())
    if as_json:
        print_json(result.evaluation.as_json())
    else:
        summaries.show_run(result, folder)
    if result.drifted:
        raise _drift_error(folder)


def _drift_error(folder: RunFolder) -> CheckError:
    cause = "Joint training changed the target by more than the limit, so nothing was exported"
    if folder.export.exists():
        cause += f" ({folder.export} is from before the limit was tightened)"
    return CheckError(
        cause,
        "Train with a lower train.joint.head_weight, "
        "or accept the change by loosening train.joint.max_kl and train.joint.min_agreement.",
    )


app.command(cls=flags.RecipeCommand)(data)


@app.command(cls=flags.RecipeCommand)
def train(
    name: flags.RecipeName, overrides: flags.Overrides = None, force: flags.Force = False, as_json: flags.AsJson = False
) -> None:
    """Train a drafter. Its data is prepared first, if that is not done yet."""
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


@app.command(name="eval", cls=flags.CommandWithEngine)
def evaluate(
    paths: Annotated[
        list[str], typer.Argument(metavar="DRAFTER...", help=f"{flags.DRAFTER_HELP} Name several to compare them.")
    ],
    target: flags.TargetName = None,
    server: flags.StatesServerUrl = None,
    prompts: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The prompts to evaluate on. Default: the run's, or shipped ones."),
    ] = None,
    depth: flags.Depth = None,
    tree: flags.TreeNodes = None,
    tree_prompts: flags.TreePrompts = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    drafts: flags.DraftRule = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=2, help="The most tokens in a reply. Default: the run's, or by the target's size.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only this many prompts, from the start.")] = None,
    turns: Annotated[int | None, typer.Option(min=1, help="Use only this many turns of each conversation.")] = None,
    decode: Annotated[
        bool, typer.Option("--decode", help="Run real speculative decoding, instead of the faster replay.")
    ] = False,
    engine: flags.OptionalEngineName = None,
    accelerator: Annotated[
        str | None,
        typer.Option(
            help=f"The hardware to estimate the speed-up for: {', '.join(ACCELERATORS)}, or a mapping of your own "
            "figures. `local` times drafthead's own decoder here. Default: the run's, or what its export asks for."
        ),
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="The number of simultaneous requests to choose the depth for.")
    ] = None,
    bench_output: Annotated[
        Path | None,
        typer.Option(
            "--bench", file_okay=False, help="The --output of `drafthead bench`, to predict for the servers it tested."
        ),
    ] = None,
    bench_drafter: Annotated[
        str | None,
        typer.Option(metavar="DRAFTER", help="The drafter that the test's candidate served. Default: the first."),
    ] = None,
    bench_depth: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_DEPTH, help="The depth that it drafted to. Default: what its counters say."),
    ] = None,
    min_acceptance: Annotated[
        float | None, typer.Option(help="Exit with 1 if a drafter's acceptance length is below this.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(file_okay=False, help="The folder to write eval.json and report.html to.")
    ] = None,
    wandb: flags.Wandb = None,
    as_json: flags.AsJson = False,
) -> None:
    """Measure acceptance, predict the speed-up, and say whether a drafter is worth serving."""
    if output:
        output = user_path(output)
    drafting = flags.DraftingFlags(
        depth=depth,
        tree=tree,
        tree_prompts=tree_prompts,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        drafts=drafts,
    )
    changes = drafting.eval_changes | flags.passed(
        prompts=prompts,
        max_new_tokens=max_new_tokens,
        limit=limit,
        turns=turns,
        accelerator=flags.name_or_mapping("--accelerator", accelerator),
        concurrency=concurrency,
    )
    _refuse_bad_eval_flags(paths, changes, min_acceptance)
    if (bench_drafter or bench_depth) and not bench_output:
        raise InputError("--bench-drafter and --bench-depth describe a saved test", "Name its folder with --bench.")
    reporters = {path: Reporter.for_drafter(path, "eval", wandb) for path in paths}

    from drafthead.cli import advice, summaries
    from drafthead.cli.evaluate import (
        EvalJob,
        open_drafters,
        report_result,
        require_acceptance,
        results_as_json,
        save_results,
    )
    from drafthead.eval.report.output_dir import require_replaceable_results

    if output:
        require_replaceable_results(output, command="eval")
    progress = TerminalProgress()
    drafters = open_drafters(paths, target, progress)
    job = EvalJob.from_flags(drafters, changes, drafting, decode=decode, engine=engine)
    if bench_output:
        job = job.calibrated_by(user_path(bench_output), bench_drafter, bench_depth, progress)
    evaluations = job.run(job.open_target(target, server, progress), output, progress)

    if as_json:
        print_json(results_as_json(evaluations))
    else:
        summaries.show_evaluations(evaluations, output)
        summaries.show_advice(advice.after_evaluation(evaluations, drafters, job.export))
    if output:
        save_results(evaluations, output)
    # In one run, each drafter's figures would take the place of the last one's.
    for path, evaluation in list(evaluations.items())[: 1 if is_run_chosen() else None]:
        report_result(reporters[path], drafters[path], evaluation, progress)
    if min_acceptance is not None:
        require_acceptance(evaluations, min_acceptance)


def _refuse_bad_eval_flags(paths: list[str], changes: dict[str, object], min_acceptance: float | None) -> None:
    """Refuse what is wrong whatever the drafters are, before torch loads."""
    with_flags(EvalSettings(), changes)
    if min_acceptance is not None and not 1 <= min_acceptance <= MAX_DEPTH + 1:
        raise InputError(
            f"--min-acceptance cannot be {min_acceptance:g}", "Give tokens per round, from 1 to the depth plus 1."
        )
    if len(set(paths)) < len(paths):
        raise InputError("A drafter is named twice", "Name each once.")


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
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in the reply.")] = 128,
) -> None:
    """Answer a prompt by speculative decoding, with the accepted drafts in colour."""
    drafting = flags.DraftingFlags(
        depth=depth,
        tree=tree,
        tree_prompts=tree_prompts,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        drafts=drafts,
    )
    from drafthead.cli.generate import generate_reply

    progress = TerminalProgress()
    generate_reply(path, prompt, target=target, drafting=drafting, max_new_tokens=max_new_tokens, progress=progress)


@app.command(cls=flags.CommandWithEngine)
def export(
    path: flags.DrafterPath,
    engine: flags.EngineName,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[key=value]...", help="Changes to the export settings, such as export.ENGINE.tensor_parallel=8."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="The folder to write the export to. With --push-to-hub, the default is NAME.")
    ] = None,
    target: flags.TargetName = None,
    evaluation: Annotated[
        Path | None,
        typer.Option(help="The --output folder of a `drafthead eval`, to choose the depth and fill in the model card."),
    ] = None,
    target_embedding: Annotated[
        bool, typer.Option("--target-embedding", help="Use the target's embedding in place of the checkpoint's own.")
    ] = False,
    push_to_hub: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="Publish the export in this Hugging Face repository, privately."),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Publish for everyone to read.")] = False,
    push_merged_target: Annotated[
        bool, typer.Option("--push-merged-target", help="Publish the target too, if an adapter is merged into it.")
    ] = False,
    push_adapter: Annotated[
        bool, typer.Option("--push-adapter", help="Publish the target's adapter too, if it has one.")
    ] = False,
    push_to_wandb: Annotated[
        bool, typer.Option("--push-to-wandb", help="Upload the export as a W&B artifact.")
    ] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Write a drafter in an engine's format, and check that it reads back the same."""
    overrides = overrides or []
    override_export(ExportSettings(), overrides)  # refuses a bad one before torch loads
    if push_to_hub is None and (public or push_merged_target or push_adapter):
        raise InputError("No repository is named to publish in", "Add --push-to-hub OWNER/NAME.")
    if push_to_hub is None and output is None:
        raise InputError("No place is named for the export", "Add --output FOLDER, or --push-to-hub OWNER/NAME.")
    from drafthead.cli import summaries
    from drafthead.cli.export import open_and_export
    from drafthead.export.publish import Publication

    publication = None
    if push_to_hub is not None:
        publication = Publication(push_to_hub, public=public, merged_target=push_merged_target, adapter=push_adapter)
        output = output or Path(publication.name)
    assert output is not None
    result = open_and_export(
        path,
        engine,
        output,
        overrides=overrides,
        target=target,
        evaluation=evaluation,
        target_embedding=target_embedding,
        publication=publication,
        push_to_wandb=push_to_wandb,
    )
    if as_json:
        print_json(vars(result) | {"folder": str(result.folder)})
    else:
        summaries.show_export(result)


@app.command(cls=flags.CommandWithEngine)
def check(
    path: Annotated[str, typer.Argument(metavar="ARTIFACT", help="An export, or anyone's checkpoint or hub id.")],
    engine: flags.EngineName,
    target: Annotated[str | None, typer.Option(help="The model to compare the drafter with, and to run it on.")] = None,
    engine_version: Annotated[
        str | None,
        typer.Option(help="The engine's version, such as 0.36.0, or its generation if it is known by one, such as 2."),
    ] = None,
    prompts: Annotated[
        str | None, typer.Option(help="The prompts to run the drafter on. Default: the run's, or shipped ones.")
    ] = None,
    server: flags.StatesServerUrl = None,
    probe: Annotated[bool, typer.Option(help="Whether to read the target's weights and run the drafter.")] = True,
    as_json: flags.AsJson = False,
) -> None:
    """List what an engine would refuse or misread in a drafter. Exit with 1 if there is anything."""
    from drafthead.cli import checking, summaries

    report = checking.check(
        path,
        engine,
        target=target,
        engine_version=engine_version,
        prompts=prompts,
        server=server,
        probe=probe,
        progress=TerminalProgress(),
    )
    if as_json:
        print_json(report.model_dump())
    else:
        summaries.show_check(report)
    raise typer.Exit(0 if report.passed else 1)


app.command()(bench)
app.command(cls=flags.RecipeCommand)(plan)
app.command(cls=flags.RecipeCommand)(forecast)


@app.command()
def sweep() -> None:
    """Print a W&B sweep file, whose trials train any recipe with other settings."""
    console().print(read_text(SWEEP_FILE), end="")


def main() -> None:
    """Run the command line. An error that the user can act on is printed as one message, without a traceback."""
    _set_up_output()
    try:
        app(prog_name="drafthead")
    except SystemExit as stop:  # typer ends every command so
        if stop.code == 0:  # after a failure, it would wait for ranks that are waiting for this one
            _leave_process_group()
        raise
    except Stopped as stop:
        console(stderr=True).print(safe_text(str(stop)))
        sys.exit(stop.exit_code)
    except Exception as error:
        explained = explain(error)
        if explained is None:
            raise
        console(stderr=True, every_rank=True).print(safe_text("error:", "bold red"), safe_text(str(explained)))
        sys.exit(explained.exit_code)


def _set_up_output() -> None:
    # Libraries' own warnings would bury the one message that matters.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the locale lacks


def _leave_process_group() -> None:
    """Close every group. This includes NCCL's, which `ranks` leaves open at exit in case the program has failed."""
    distributed = sys.modules.get("torch.distributed")  # not imported here, so that --help stays quick
    if distributed and distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
