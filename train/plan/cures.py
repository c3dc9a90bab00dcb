"""The changes to a recipe or its hardware that would make a stage fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from drafthead.configs.sections.data import ServerSettings
from drafthead.train.plan.disk import cache_parts
from drafthead.train.plan.memory import DEVICES_PER_MACHINE, BytesByPart, training_memory
from drafthead.train.plan.meta_run import MetaRun
from drafthead.train.plan.server import PlannedServer

DEVICE_COUNTS = (2, 4, 8, 16, 32, 64)  # that are suggested
CHECKPOINTING = "train.activation_checkpointing=true"
SERVER_URL = "http://127.0.0.1:8000"  # that is suggested

StageMemory = Callable[[MetaRun], BytesByPart]
Alternatives = dict[str, MetaRun]  # changed runs by their description, the mildest change first


def fits(run: MetaRun, stage_memory: StageMemory) -> bool:
    """Return whether a stage fits in the memory of one device."""
    return sum(stage_memory(run).values()) <= run.machine.memory


def memory_cures(run: MetaRun, stage_memory: StageMemory) -> list[str]:
    """Return each kind of change that would make a stage fit, alone or else with activation checkpointing."""
    cures = []
    if fits(_with_checkpointing(run), stage_memory):
        cures.append(CHECKPOINTING)
    for alternatives in _kinds_of_change(run, is_training=stage_memory is training_memory):
        if cure := _mildest_that_fits(alternatives, stage_memory):
            cures.append(cure)
    return cures


def _kinds_of_change(run: MetaRun, is_training: bool) -> Iterator[Alternatives]:
    if is_training and run.machine.is_cuda:
        yield _with_sharded_drafter(run)
    if run.served:  # it holds none of the target's layers, which is all that the other changes save
        return
    recipe = run.recipe
    cache_gigabytes = sum(cache_parts(run).values()) / 1e9
    cached = {f"data.features=cached ({cache_gigabytes:,.0f} GB of disk)": replace(run, cached=True, fsdp=False)}
    yield _alone_or_with_sharded_drafter(cached) if is_training and run.machine.is_cuda else cached

    if not (recipe.train.joint or recipe.target.adapter):
        yield _with_server(run)

    if not (recipe.train.joint or recipe.target.adapter or recipe.train.fsdp or run.files.is_quantized):
        yield {
            "target.quantization=8bit": _with_target_settings(run, quantization="8bit"),
            "target.quantization=4bit": _with_target_settings(run, quantization="4bit"),
        }

    if not run.machine.is_cuda:  # more ranks on one CPU bring no more memory
        return
    if is_training and run.can_shard:
        sharded = replace(_with_target_settings(run, device_map=None), fsdp=True)
        alone = {f"train.fsdp=true on {count} devices": replace(sharded, num_devices=count) for count in DEVICE_COUNTS}
        both = _with_sharded_drafter(sharded)
        alternatives = alone | {f"train.fsdp=true {description}": changed for description, changed in both.items()}
        yield dict(sorted(alternatives.items(), key=lambda alternative: alternative[1].num_devices))
    spread = replace(_with_target_settings(run, device_map="auto"), shards_drafter=False)
    counts = [count for count in DEVICE_COUNTS if count <= DEVICES_PER_MACHINE]
    yield {f"target.device_map=auto on {count} devices": replace(spread, num_devices=count) for count in counts}


def _with_sharded_drafter(run: MetaRun) -> Alternatives:
    runs = [replace(run, num_devices=count, shards_drafter=True) for count in DEVICE_COUNTS]
    return {f"train.shard_drafter=true on {each.num_devices} devices": each for each in runs if each.can_shard_drafter}


def _alone_or_with_sharded_drafter(alternatives: Alternatives) -> Alternatives:
    return alternatives | {
        f"{description} and {sharding}": sharded
        for description, run in alternatives.items()
        for sharding, sharded in _with_sharded_drafter(run).items()
    }


def _with_server(run: MetaRun) -> Alternatives:
    """Return the run with its hidden states from a server, unless no server would give them."""
    recipe = run.recipe.with_value("data.features", "server")
    overrides = ["data.features=server"]
    if recipe.data.server is None:
        recipe = recipe.with_value("data.server", ServerSettings(url=SERVER_URL))
        overrides.append(f"data.server={SERVER_URL}")
    for key in ("target.quantization", "target.device_map", "train.fsdp"):
        if recipe.value(key):
            recipe = recipe.with_value(key, None)
            overrides.append(f"{key}=null")
    if recipe.eval.accelerator == "local":
        recipe = recipe.with_value("eval.accelerator", None)
        overrides.append("eval.accelerator=null")
    served = replace(run, recipe=recipe, cached=False, fsdp=False)
    planned = PlannedServer(served)
    if planned.server.refusal() or not planned.fits:
        return {}
    return {f"{' '.join(overrides)} (a server of {planned.server.parallelism.devices_label})": served}


def _mildest_that_fits(alternatives: Alternatives, stage_memory: StageMemory) -> str | None:
    for description, run in alternatives.items():
        if fits(run, stage_memory):
            return description
    for description, run in alternatives.items():
        if fits(_with_checkpointing(run), stage_memory):
            return f"{description} with {CHECKPOINTING}"
    return None


def _with_checkpointing(run: MetaRun) -> MetaRun:
    train = run.recipe.train.changed(activation_checkpointing=True)
    return replace(run, recipe=run.recipe.changed(train=train))


def _with_target_settings(run: MetaRun, **settings: str | None) -> MetaRun:
    """Return the run without FSDP, and with these keys of the recipe's `target` section changed."""
    target = run.recipe.target.changed(**settings)
    return replace(run, recipe=run.recipe.changed(target=target), fsdp=False)
