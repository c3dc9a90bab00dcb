"""A run in outline: its models on the meta device, where they have shapes and no values, and its hardware."""

import copy
import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from drafthead.configs.accelerators import Accelerator
from drafthead.configs.engines import fit_engines
from drafthead.configs.schema import Recipe
from drafthead.data.context import as_given
from drafthead.data.splits.history import History, history_at
from drafthead.data.splits.lengths import Ruler
from drafthead.data.splits.selection import Selection, Sources, select
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.importers import registry as published
from drafthead.export.state_dict.adapter import reading_config
from drafthead.files import user_path
from drafthead.models.costs.sizes import Size, model_size
from drafthead.models.device import device_memory, process, target_dtype, training_precision
from drafthead.models.drafters.base import Drafter, DrafterConfig
from drafthead.models.drafters.checkpoint import CONFIG
from drafthead.models.drafters.draft_model import DraftModel
from drafthead.models.drafters.registry import build, configure
from drafthead.models.files.hub import Repository
from drafthead.models.target.files import TargetFiles, has_tokenizer
from drafthead.models.target.lora import add_lora
from drafthead.models.target.model import load_text
from drafthead.run_dir import RunFolder
from drafthead.train.optimizer import Optimizer
from drafthead.train.plan.workload import Workload, most_read, workload
from drafthead.train.warm_start import following


class Machine(NamedTuple):
    name: str
    device: torch.device
    memory: float  # of one device
    chip: Accelerator | None = None  # if it is only named

    @staticmethod
    def here(devices: int = 1) -> "Machine":
        if (device := process().device).type == "cuda":
            return Machine(torch.cuda.get_device_name(device), device, device_memory(device))
        return Machine(f"{device.type.upper()} (this machine)", device, device_memory(device) // devices)  # shared


@dataclass(frozen=True)
class MetaRun:
    recipe: Recipe  # with every default filled in
    files: TargetFiles
    target: PreTrainedModel
    size: Size  # of the target
    drafter: Drafter
    adapter: int  # the weights that joint training adds to the target
    trained: int
    moments: int  # the optimiser's numbers
    muon_shapes: list[torch.Size]  # of the matrices that Muon trains
    work: Workload
    machine: Machine
    note: str | None  # of a default that gave way to an engine, or of an engine's refusal
    devices: int = 1
    cached: bool = False
    fsdp: bool = False

    @staticmethod
    def of(recipe: Recipe, files: TargetFiles, machine: Machine, reply_tokens: int | None = None) -> "MetaRun":
        recipe = as_given(recipe)
        facts, target, (start, is_plain) = files.facts, files.skeleton, _start(recipe, files)
        layer = files.config.per_layer_config[0]
        with torch.device("meta"):
            recipe = following(recipe, build(start), is_plain) if start else recipe
        try:
            recipe, note = fit_engines(recipe, facts, start.shape if start else None)
        except InputError as refusal:
            note = f"The run would be refused. {refusal}"
        recipe.check_method()
        selection = _select(recipe, files)
        selection.recipe.check_method()  # again, with the depth that was chosen
        recipe = selection.recipe.with_method_defaults()
        settings, train = recipe.drafter, recipe.train
        changes = {"depth": settings.depth}
        changes |= {"draft_vocab_size": settings.vocab_size or 0} if settings.rebuild_vocabulary else {}
        with torch.device("meta"):
            drafter = build(start.model_copy(update=changes) if start else configure(settings, facts, layer))
            drafter.tie_to_target(
                target.get_input_embeddings().get_parameter("weight"), target.get_output_embeddings().weight
            )
            if train.lora:
                add_lora(cast(DraftModel, drafter).lm, train.lora)
            adapted = add_lora(copy.deepcopy(target), train.joint) if train.joint else nn.Identity()
        adapter = [weight for weight in adapted.parameters() if weight.requires_grad]
        groups = Optimizer(drafter, adapter, train).param_groups
        sizes = [(weight.numel(), 1 if group["muon"] else 2) for group in groups for weight in group["params"]]
        counts = sum(map(torch.numel, adapter)), sum(size for size, _ in sizes), sum(size * n for size, n in sizes)
        work = workload(selection, reply_tokens)
        shapes = [weight.shape for group in groups if group["muon"] for weight in group["params"]]
        return MetaRun(recipe, files, target, model_size(target), drafter, *counts, shapes, work, machine, note)

    @property
    def value_bytes(self) -> int:
        """Of the target's weights and states."""
        asked = self.recipe.target.dtype
        return 2 if asked == "auto" and self.machine.chip else target_dtype(asked, self.machine.device).itemsize

    @property
    def autocast(self) -> bool:
        asked = self.recipe.train.precision
        return asked != "float32" if self.machine.chip else training_precision(asked, self.machine.device) != "float32"

    @property
    def feature_bytes(self) -> int:
        """Of one row."""
        return (len(self.drafter.config.taps) + 1) * self.size.width * self.value_bytes

    @property
    def ends(self) -> int:
        """The weights of the target's embedding and head."""
        tied = self.target.get_input_embeddings().weight is self.target.get_output_embeddings().weight
        return self.size.head * (1 if tied else 2)

    @property
    def own(self) -> int:
        """The drafter's weights, frozen ones included."""
        return sum(map(torch.numel, self.drafter.parameters()))

    @property
    def ranks(self) -> int:
        """In training."""
        return 1 if self.recipe.target.device_map and not self.fsdp else self.devices

    @property
    def may_shard(self) -> bool:
        return not (self.cached or self.recipe.train.joint or self.recipe.target.quantization)

    @property
    def taught(self) -> int:
        return self.recipe.drafter.vocab_size or self.files.facts.vocab_size

    @property
    def depth(self) -> int:
        return self.recipe.train.unroll_depth or self.recipe.drafter.depth

    @property
    def steps_per_epoch(self) -> int:
        """Documents are never split, so in each step half of one's room goes unused."""
        counts, budget = self.work.train, self.recipe.train.batch_tokens or 1
        return min(counts.samples, math.ceil(counts.tokens / max(1, budget - counts.tokens / counts.samples / 2)))

    @property
    def steps(self) -> int:
        return self.recipe.train.max_steps or self.recipe.train.epochs * self.steps_per_epoch


def _select(recipe: Recipe, files: TargetFiles) -> Selection:
    tokenizer = load_text(recipe.target, files)[0] if has_tokenizer(files.repository) else None
    ancestors = history_at(user_path(recipe.drafter.init)) if recipe.drafter.init else History()
    ruler = Ruler(recipe, tokenizer, files.facts.max_positions)
    return select(recipe, Sources.read(recipe, most_read(recipe)), files, ruler, ancestors, of_target={})


def _start(recipe: Recipe, files: TargetFiles) -> tuple[DrafterConfig | None, bool]:
    """Return the shape of drafter.init, and whether it is a plain language model.

    Of a draft model or a drafter of our own, the config is enough.
    """
    if not (place := recipe.drafter.init):
        return None, False
    run, rows = RunFolder(place), files.facts.vocab_size
    keys = Repository.at(run.drafter if (run.drafter / CONFIG).exists() else place).json_object(CONFIG)
    if "format_version" in keys:
        with reading_config():
            return DrafterConfig.model_validate(keys.get("drafter")), False
    if recipe.drafter.method != "draft_model":
        artifact = Artifact(place)
        if artifact.manifest:
            return artifact.manifest.drafter, False
        config = published.describe(artifact, files.facts).config
        return config, bool(config.language_model)
    small = TargetFiles(place)
    small.config.vocab_size = rows  # it is padded to the target's
    sizes = {"hidden_size": small.facts.hidden_size, "vocab_size": rows, "draft_vocab_size": rows}
    model = small.config.to_dict()
    return DrafterConfig(method="draft_model", depth=recipe.drafter.depth, language_model=model, **sizes), True
