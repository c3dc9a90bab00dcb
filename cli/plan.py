"""`drafthead plan`: its options, and its answer in words."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from drafthead.cli import flags
from drafthead.cli.terminal import console, print_json, safe_text
from drafthead.configs.accelerators import ACCELERATORS
from drafthead.configs.engines.registry import DEFAULT_ENGINE, engine_spec
from drafthead.configs.loader import load_recipe, with_flags
from drafthead.configs.sections.eval import EvalSettings

Report = dict[str, Any]

# What the terminal calls the parts of memory and disk whose JSON keys do not speak for themselves.
PART_LABELS = {
    "ends": "embedding and head",
    "gathered": "gathered weights",
    "teacher": "rows of the head",
    "checkpoint": "checkpoint copy",
    "server": "the server's files",
}
BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
COUNT_UNITS = ("", "k", "M", "B", "T", "P")


def plan(
    name: flags.RecipeName,
    overrides: flags.Overrides = None,
    accelerator: Annotated[
        str | None,
        typer.Option(
            help=f"The hardware to train on: {', '.join(ACCELERATORS)}, or a mapping of your own figures. "
            "Default: the recipe's, or this machine."
        ),
    ] = None,
    devices: Annotated[int, typer.Option(min=1, max=4096, help="The number of accelerators.")] = 1,
    reply_tokens: Annotated[
        int | None, typer.Option(min=2, help="The mean number of tokens in a reply. Default: the recipe's limit.")
    ] = None,
    disk_speed: Annotated[
        float | None,
        typer.Option(
            min=0.001, help="The speed in GB/s of the disk that holds `output`, which all ranks share. Default: 1."
        ),
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Say what a run will need in memory, disk and time, from the target's config alone."""
    recipe = load_recipe(name, overrides or [])
    given = flags.name_or_mapping("--accelerator", accelerator)
    hardware = with_flags(EvalSettings(), {"accelerator": given}).accelerator
    from drafthead.train.plan.estimate import estimate  # it imports torch, so bad input is refused first

    report = estimate(
        recipe,
        accelerator=hardware,
        devices=devices,
        reply_tokens=reply_tokens,
        disk_speed=disk_speed * 1e9 if disk_speed else None,
    )
    if as_json:
        print_json(report)
        return
    sections = [
        _run_lines(report),
        *(_memory_lines(report, stage) for stage in report["stages"]),
        _disk_lines(report),
        _compute_lines(report),
        _closing_lines(report),
    ]
    if server := report["server"]:
        sections.insert(-1, _server_lines(server))
        if server["command"]:
            sections.append(_command_lines(server))
    console().print(safe_text("\n\n".join("\n".join(lines) for lines in sections)))


def _run_lines(report: Report) -> Iterator[str]:
    device = report["device"]
    tokens = report["tokens"]
    with_fsdp = " and FSDP" if report["fsdp"] else ""
    sharded_drafter = ", and the drafter sharded" if report["shard_drafter"] else ""
    parameters = [f"{name} {_abbreviated(count, COUNT_UNITS)}" for name, count in report["parameters"].items()]
    num_tokens = _abbreviated(tokens["tokens"], COUNT_UNITS)
    yield f"{report['method']} for {report['target']}"
    yield f"On {device['count']} x {device['name']}, with {_hidden_states_label(report)}{with_fsdp}{sharded_drafter}"
    yield f"Parameters: {', '.join(parameters)}"
    yield "Settings"
    for key, value in report["settings"].items():
        yield f"  {key:<22}{value}"
    yield f"Data: {tokens['samples']:,} samples, {num_tokens} tokens, {tokens['steps']:,} steps"
    yield f"  {tokens['basis']}"
    if tokens["too_long"]:
        yield f"  Too long for data.max_length: {tokens['too_long']:,} conversations"
    yield f"  {report['data_size']}"


def _hidden_states_label(report: Report) -> str:
    if server := report["server"]:
        return f"hidden states that are {'cached' if server['cached'] else 'streamed'} from a server"
    return f"{report['features']} hidden states"


def _memory_lines(report: Report, stage_name: str) -> Iterator[str]:
    stage = report["stages"][stage_name]
    yield from _usage_lines(f"Memory of a device for {stage_name}", stage, available=report["device"]["bytes"])
    for cure in stage["cures"]:
        yield f"  It would fit with {cure}."
    if not stage["fits"] and not stage["cures"]:
        yield "  Lower data.max_length and train.micro_batch_tokens, or use a larger device."


def _disk_lines(report: Report) -> Iterator[str]:
    disk = report["disk"]
    yield from _usage_lines("Disk", disk, available=disk["free"])
    if disk["fits"]:
        return
    if report["features"] == "cached":
        yield "  Choose an output or a data.folder on a larger disk, or set data.features=live."
    elif report["server"] and report["server"]["cached"]:
        yield "  Choose an output on a larger disk, or set data.server.states.cache=false."
    else:
        yield "  Choose an output on a larger disk."


def _usage_lines(title: str, usage: Report, available: int) -> Iterator[str]:
    """Yield how much of the memory or the disk is needed, and a row for each part of that."""
    verdict = "fits" if usage["fits"] else "DOES NOT FIT"
    yield f"{title}: {_abbreviated(usage['bytes'], BYTE_UNITS)} of {_abbreviated(available, BYTE_UNITS)}, {verdict}"
    for part, size in usage["parts"].items():
        if size:
            yield f"  {PART_LABELS.get(part, part):<19}{_abbreviated(size, BYTE_UNITS):>9}"


def _compute_lines(report: Report) -> Iterator[str]:
    yield "Compute"
    for name, stage in report["stages"].items():
        total_hours = f", {stage['hours']:,.2f} hours" if stage["hours"] else ""
        yield f"  {name}: {stage['flops']:.1e} FLOPs{total_hours}"
        for cause, hours in stage["hours_by_cause"].items():
            yield f"    {cause:<14}{hours:>8,.2f}"
    if report["utilization"]:
        yield f"  The hours assume {report['utilization']:.0%} of the GPU's peak speed in bfloat16, which is untested,"
        yield f"  and a disk of {report['disk']['speed'] / 1e9:g} GB/s (--disk-speed)."
    else:
        yield "  Pass --accelerator to get the hours too."


def _server_lines(server: Report) -> Iterator[str]:
    memory = server["memory"]
    folder = server["folder"]
    hours = server["hours"]
    yield f"Server: {server['devices']}, beside those that train, running {server['concurrency']:,} requests at once"
    yield from _usage_lines("Memory of a device of the server", memory, available=memory["usable"])
    if not memory["fits"]:
        yield f"  Lower data.max_length, or change export.{DEFAULT_ENGINE.name}.tensor_parallel or its accelerator."
    size = _abbreviated(folder["bytes"], BYTE_UNITS)
    yield f"Its folder holds up to {size}, and passes {_abbreviated(folder['speed'], BYTE_UNITS)} a second."
    if folder["limits_concurrency"]:
        yield "  More requests would run at once with a larger data.server.states.max_gb."
    if server["cached"]:
        yield f"It works {hours['data']:,.2f} hours for the data, and is needed again for the evaluation."
        return
    yield f"It works {hours['data']:,.2f} hours for the data, and {hours['training']:,.2f} during training."
    yield f"Each rank holds up to {_abbreviated(server['host_bytes'], BYTE_UNITS)} of its states in the host's memory."


def _command_lines(server: Report) -> Iterator[str]:
    yield "Start the server with this command, as the user who runs drafthead:"
    yield server["command"]
    yield from server["command_notes"]


def _closing_lines(report: Report) -> Iterator[str]:
    for name, engine in report["engines"].items():
        yield engine["reason"] or _serving_line(engine_spec(name).title, engine)
    yield from report["notes"]


def _serving_line(title: str, engine: Report) -> str:
    where = f"{engine['devices']} (tensor-parallel degree {engine['tensor_parallel']})"
    if not engine["fits"]:
        return f"{title} can serve this drafter, but the target DOES NOT FIT on {where}."
    if engine["machines"] > 1:
        return f"{title} can serve this drafter on {where}, which takes {engine['machines']} machines."
    return f"{title} can serve this drafter on {where}."


def _abbreviated(number: float, units: tuple[str, ...]) -> str:
    """Return a number with one decimal, in the largest of these units, each a thousand of the one before."""
    num_digits = len(str(round(number)))
    power = min((num_digits - 1) // 3, len(units) - 1)
    return f"{number / 1000**power:.1f} {units[power]}".rstrip()
