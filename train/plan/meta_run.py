"""A run in outline: its hardware, and its models on the meta device, where they have shapes and no values."""

import copy
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from drafthead.configs.accelerators import Accelerator, Hardware
from drafthead.configs.engines.fit import fit_engines
from drafthead.configs.schema import Recipe
from drafthead.data.chat.rendering import Rendering
from drafthead.data.context import without_saved_defaults
from drafthead.data.splits.history import History, history_at
from drafthead.data.splits.lengths import TokenCounter
from drafthead.data.splits.selection import Selection, Sources, select_data
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.importers import registry as importers
from drafthead.export.state_dict.adapter import reading_config
from drafthead.export.wandb_reference import downloaded
from drafthead.files import user_path
from drafthead.models.costs.sizes import Size, model_size
from drafthead.models.device import device_memory, process_state, target_dtype, training_precision
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.checkpoint import CONFIG
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.drafters.registry import build, configure, configure_from_language_model, parse_config
from drafthead.models.files.hub import Repository
from drafthead.models.target.files import TargetFiles, has_tokenizer
from drafthead.models.target.lora import add_lora
from drafthead.models.target.model import load_tokenizer_and_adapter
from drafthead.models.target.widening import stays_quantized, stays_quantized_here
from drafthead.run_dir import RunFolder
from drafthead.train.optimizer import Optimizer
from drafthead.train.plan.workload import Workload, measure_workload, read_limit
from drafthead.train.warm_start import recipe_for_start

# Compute capabilities. Of the listed GPUs, only the A100 is too old for FP8.
AMPERE = (8, 0)
HOPPER = (9, 0)


class Machine(NamedTuple):
    """The kind of device that a run is planned for."""

    name: str
    device: torch.device
    memory: float  # the bytes of one device
    data_sheet: Accelerator | None = None  # this machine has none

    @staticmethod
    def here(num_devices: int = 1) -> "Machine":
        """Return this machine's device. Ranks that are not on CUDA devices share the host's memory."""
        device = process_state().device
        if device.type == "cuda":
            return Machine(torch.cuda.get_device_name(device), device, device_memory(device))
        return Machine(f"{device.type.upper()} (this machine)", device, device_memory(device) // num_devices)

    @staticmethod
    def of(data_sheet: Accelerator) -> "Machine":
        """Return a GPU with these figures."""
        return Machine(data_sheet.name, torch.device("cuda"), data_sheet.memory, data_sheet)

    @property
    def is_cpu(self) -> bool:
        """Whether the device's memory is the host's own."""
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        """Whether the device is a CUDA GPU."""
        return self.device.type == "cuda"


class TrainedWeights(NamedTuple):
    """What the optimizer holds, counted in numbers."""

    total: int
    target_adapter: int  # those of `total` that joint training adds to the target
    moments: int
    muon_shapes: list[torch.Size]  # of the matrices that Muon trains


@dataclass(frozen=True, kw_only=True)
class MetaRun:
    """All that the estimates of memory, disk and time need to know of a run. Vary it with `dataclasses.replace`."""

    recipe: Recipe  # with every default filled in
    files: TargetFiles
    target: PreTrainedModel
    target_size: Size  # with the bytes of its stored format
    stays_quantized: bool  # whether it keeps that format when drafthead loads it
    drafter: Drafter
    trained: TrainedWeights
    workload: Workload
    machine: Machine
    note: str | None  # of a default that gave way to an engine, or of an engine's refusal
    num_devices: int = 1
    accelerator: Hardware | None = None  # that the plan was asked for, beyond the recipe's
    cached: bool = False  # whether hidden states are read from the disk
    fsdp: bool = False  # whether the target's layers are sharded
    shards_drafter: bool = False

    @staticmethod
    def of(recipe: Recipe, files: TargetFiles, machine: Machine, reply_tokens: int | None = None) -> "MetaRun":
        """Outline a recipe's run on one device, with live hidden states. No weights are read."""
        recipe = without_saved_defaults(recipe)
        start = _read_start(recipe, files)
        if start:
            with torch.device("meta"):
                recipe = recipe_for_start(recipe, build(start.config), start.is_plain_language_model)
        try:
            recipe, note = fit_engines(recipe, files.facts, start.config.shape if start else None)
        except InputError as refusal:
            note = f"The run would be refused. {refusal}"
        recipe.check_method()
        selection = _select_data(recipe, files)
        selection.recipe.check_method()  # again, with the depth that was chosen
        recipe = selection.recipe.with_method_defaults()
        drafter = _meta_drafter(recipe, files, start.config if start else None)
        return MetaRun(
            recipe=recipe,
            files=files,
            target=files.skeleton,
            target_size=model_size(files.skeleton, files.quantization),
            stays_quantized=_stays_quantized(files, machine),
            drafter=drafter,
            trained=_trained_weights(recipe, drafter, files.skeleton),
            workload=measure_workload(selection, reply_tokens),
            machine=machine,
            note=note,
        )

    @property
    def served(self) -> bool:
        """Whether a server computes the hidden states, so that no layer of the target is loaded."""
        return self.recipe.data.features == "server"

    @property
    def value_bytes(self) -> int:
        """The size of one of the target's weights or hidden values."""
        requested = self.recipe.target.dtype
        if requested == "auto" and self.machine.data_sheet:
            return torch.bfloat16.itemsize
        return target_dtype(requested, self.machine.device).itemsize

    @property
    def uses_autocast(self) -> bool:
        """Whether the drafter computes in bfloat16."""
        requested = self.recipe.train.precision
        if requested == "auto" and self.machine.data_sheet:
            return True
        return training_precision(requested, self.machine.device) != "float32"

    @property
    def hidden_state_bytes(self) -> int:
        """The size of all hidden states that are kept of one token: the final one, and each tap."""
        return (len(self.drafter.config.taps) + 1) * self.target_size.width * self.value_bytes

    @property
    def embed_head_weights(self) -> int:
        """The number of weights in the target's embedding and head."""
        is_tied = self.target.get_input_embeddings().weight is self.target.get_output_embeddings().weight
        return self.target_size.head if is_tied else 2 * self.target_size.head

    @property
    def embed_head_bytes(self) -> int:
        """The size of the target's embedding and head."""
        return self.embed_head_weights * self.value_bytes

    @property
    def drafter_weights(self) -> int:
        """The number of the drafter's weights, frozen ones included."""
        return sum(weight.numel() for weight in self.drafter.parameters())

    @property
    def num_ranks(self) -> int:
        """The number of processes that train. With a device map, one uses all devices."""
        return 1 if self.recipe.target.device_map and not self.fsdp else self.num_devices

    @property
    def can_shard(self) -> bool:
        """Whether training runs the target's layers in a form that FSDP can shard."""
        return not (self.cached or self.served or self.recipe.train.joint or self.recipe.target.quantization)

    @property
    def can_shard_drafter(self) -> bool:
        """Whether there are ranks to share the drafter, and it is trained in a way that allows that."""
        train = self.recipe.train
        return self.num_ranks > 1 and not (train.joint or train.lora)

    @property
    def drafter_split(self) -> int:
        """The number of ranks that share one copy of the drafter's weights, gradients and optimizer state."""
        return self.num_ranks if self.shards_drafter else 1

    @property
    def writes_replies(self) -> bool:
        """Whether the target writes the training replies in this process. If loaded, it writes those of validation."""
        return self.recipe.data.regenerate and not self.recipe.data.server

    @property
    def loss_vocab_size(self) -> int:
        """The number of tokens that the loss covers."""
        return self.drafter.config.loss_vocab_size(self.recipe.drafter)

    @property
    def unroll_depth(self) -> int:
        """The number of depths that are trained."""
        return self.recipe.train.unroll_depth or self.recipe.drafter.depth

    @property
    def anchors_per_epoch(self) -> int:
        """The number of anchors that one epoch trains on: every reply token, unless the method samples them."""
        counts = self.workload.train
        max_anchors = self.drafter.config.max_anchors
        if max_anchors is None:
            return counts.supervised_tokens
        return min(counts.supervised_tokens, counts.samples * max_anchors)

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in an epoch. Documents are never split, so half of one's room goes unused in each."""
        counts = self.workload.train
        mean_length = counts.tokens / counts.samples
        tokens_per_step = max(1, (self.recipe.train.batch_tokens or 1) - mean_length / 2)
        return min(counts.samples, math.ceil(counts.tokens / tokens_per_step))

    @property
    def num_steps(self) -> int:
        """The number of steps in the whole training."""
        return self.recipe.train.max_steps or self.recipe.train.epochs * self.steps_per_epoch

    @property
    def num_epochs(self) -> float:
        """The number of passes over the data, which `train.max_steps` may make a fraction."""
        return self.num_steps / self.steps_per_epoch


class _Start(NamedTuple):
    """What a plan knows of `drafter.init`."""

    config: DrafterConfig
    is_plain_language_model: bool = False


def _read_start(recipe: Recipe, files: TargetFiles) -> _Start | None:
    """Return the shape of `drafter.init`, if that is set. Of a language model or our own drafter, it reads a config."""
    if not recipe.drafter.init:
        return None
    place = downloaded(recipe.drafter.init)
    run = RunFolder(place)
    config_folder = run.drafter if (run.drafter / CONFIG).exists() else place
    stored = Repository.at(config_folder).json_object(CONFIG)
    if "format_version" in stored:
        with reading_config():
            return _Start(parse_config(stored.get("drafter")))
    if recipe.drafter.spec.starts_from_language_model:
        model_config = TargetFiles(place).config
        model_config.vocab_size = files.facts.vocab_size  # it is padded to the target's
        return _Start(configure_from_language_model(recipe.drafter, model_config), is_plain_language_model=True)
    artifact = Artifact(place)
    if artifact.manifest:
        return _Start(artifact.manifest.drafter)
    config = importers.describe(artifact, files.facts).config
    return _Start(config, is_plain_language_model=config.spec.starts_from_language_model)


def _stays_quantized(files: TargetFiles, machine: Machine) -> bool:
    if machine.data_sheet is None:
        return stays_quantized_here(files)
    return stays_quantized(files.stored_method, AMPERE if "A100" in machine.name else HOPPER)


def _select_data(recipe: Recipe, files: TargetFiles) -> Selection:
    """Read and split the sources as a run would, with the target's tokenizer if it has one."""
    tokenizer = None
    if has_tokenizer(files.repository):
        tokenizer, _ = load_tokenizer_and_adapter(recipe.target, files)
    ancestors = history_at(user_path(recipe.drafter.init)) if recipe.drafter.init else History()
    token_counter = TokenCounter(recipe, tokenizer, files.facts.max_positions)
    rendering = Rendering(recipe.generation.template_args, lambda: tokenizer, is_from_recipe=True)
    sources = Sources.read(recipe, rendering, read_limit(recipe))
    return select_data(recipe, sources, files, token_counter, ancestors, of_target={})


def _meta_drafter(recipe: Recipe, files: TargetFiles, start: DrafterConfig | None) -> Drafter:
    settings = recipe.drafter
    if start is None:
        config = configure(settings, files.facts, files.config.per_layer_config[0])
    elif settings.rebuild_vocabulary:
        config = start.continued(settings).model_copy(update={"draft_vocab_size": settings.vocab_size})
    else:
        config = start.continued(settings)
    embedding = files.skeleton.get_input_embeddings().get_parameter("weight")
    head = files.skeleton.get_output_embeddings().weight
    with torch.device("meta"):
        drafter = build(config).tie_to_target(embedding, head)
        if recipe.train.lora:
            add_lora(drafter.lora_model(), recipe.train.lora)
    return drafter


def _trained_weights(recipe: Recipe, drafter: Drafter, target: PreTrainedModel) -> TrainedWeights:
    """Count the weights in the optimizer that the training would make."""
    adapter_weights: list[nn.Parameter] = []
    if recipe.train.joint:
        with torch.device("meta"):
            adapted_target = add_lora(copy.deepcopy(target), recipe.train.joint)
        adapter_weights = [weight for weight in adapted_target.parameters() if weight.requires_grad]
    muon_weights: list[nn.Parameter] = []
    adamw_weights: list[nn.Parameter] = []
    for group in Optimizer(drafter, adapter_weights, recipe.train).param_groups:
        if group["muon"]:
            muon_weights += group["params"]
        else:
            adamw_weights += group["params"]
    return TrainedWeights(
        total=_count(muon_weights) + _count(adamw_weights),
        target_adapter=_count(adapter_weights),
        moments=_count(muon_weights) + 2 * _count(adamw_weights),
        muon_shapes=[weight.shape for weight in muon_weights],
    )


def _count(weights: list[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)
