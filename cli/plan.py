"""`drafthead plan`: its options, and its answer in words."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from drafthead.cli import flags
from drafthead.cli.terminal import console, plain, print_json
from drafthead.configs.accelerators import ACCELERATORS
from drafthead.configs.engines import NAMES
from drafthead.configs.loader import load_recipe, with_flags
from drafthead.configs.sections.eval import EvalSettings


def plan(
    name: flags.RecipeName,
    overrides: flags.Overrides = None,
    accelerator: Annotated[
        str | None, typer.Option(help=f"One of: {', '.join(ACCELERATORS)}. Default: the recipe's, or this machine.")
    ] = None,
    devices: Annotated[int, typer.Option(min=1, max=4096, help="How many of them.")] = 1,
    reply_tokens: Annotated[int | None, typer.Option(min=2, help="A reply's mean length. Default: its limit.")] = None,
    disk_speed: Annotated[
        float | None, typer.Option(min=0.001, help="The GB/s of the disk under `output`, for all ranks. Default: 1.")
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Say what a run will need in memory, disk and time, from the target's config alone."""
    recipe, named = load_recipe(name, overrides or []), with_flags(EvalSettings(), {"accelerator": accelerator})
    from drafthead.train.plan.estimate import estimate

    chip = None if named.accelerator == "local" else named.accelerator
    found = estimate(recipe, chip, devices, reply_tokens, disk_speed and disk_speed * 1e9)
    if as_json:
        print_json(found)
    else:
        console().print(plain("\n".join(_lines(found))))


def _lines(found: dict[str, Any]) -> Iterator[str]:
    device, tokens, disk = found["device"], found["tokens"], found["disk"]
    yield f"{found['method']} for {found['target']}"
    yield f"On {device['count']} x {device['name']}, features {found['features']}" + ", with FSDP" * found["fsdp"]
    yield "Parameters: " + ", ".join(
        f"{name} {_short(count).replace('G', 'B')}" for name, count in found["parameters"].items()
    )
    yield "Settings"
    yield from (f"  {key:<22}{value}" for key, value in found["settings"].items())
    yield f"Data: {tokens['samples']:,} samples, {_short(tokens['tokens'])} tokens, {tokens['steps']:,} steps"
    yield f"  {tokens['basis']}"
    if tokens["too_long"]:
        yield f"  Too long for data.max_length: {tokens['too_long']:,} conversations"
    for name, stage in found["stages"].items():
        yield from _need(f"Memory of a device for {name}", stage, device["bytes"])
        yield from (f"  It would fit with {cure}." for cure in stage["cures"])
        if not stage["fits"] and not stage["cures"]:
            yield "  Lower data.max_length and train.micro_batch_tokens, or take a larger device."
    yield from _need("Disk", disk, disk["free"])
    if not disk["fits"]:
        yield (
            "  Choose an output on a larger disk"
            + ", or set data.features=live" * (found["features"] == "cached")
            + "."
        )
    yield "\nCompute"
    for name, stage in found["stages"].items():
        yield f"  {name}: {stage['flops']:.1e} FLOPs" + (f", {stage['hours']:,.2f} hours" if stage["hours"] else "")
        yield from (f"    {cause:<14}{hours:>8,.2f}" for cause, hours in stage["hours_by_cause"].items())
    if share := found["utilization"]:
        yield f"  Hours assume {share:.0%} of peak bfloat16, unchecked on a GPU,"
        yield f"  and a disk of {disk['speed'] / 1e9:g} GB/s (--disk-speed)."
    else:
        yield "  --accelerator adds hours."
    yield ""
    for engine, label in NAMES.items():
        yield found["engines"][engine]["reason"] or f"{label} can serve it."
    yield from found["notes"]


def _need(title: str, need: dict[str, Any], room: int) -> Iterator[str]:
    yield f"\n{title}: {_short(need['bytes'])}B of {_short(room)}B, {'fits' if need['fits'] else 'DOES NOT FIT'}"
    yield from (f"  {name:<16}{_short(size):>8}B" for name, size in need["parts"].items() if size)


def _short(count: float) -> str:
    power = min((len(str(round(count))) - 1) // 3, 5)
    return f"{count / 1000**power:.1f} {' kMGTP'[power].strip()}"
