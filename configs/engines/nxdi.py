"""What each generation of AWS Neuron's vLLM serves, as read from its source, and what AWS supports on each chip.

Generation 1 is vLLM 0.9 on NxD Inference (NxDI), generation 2 the vllm-neuron plugin on NxDI, and generation 3 that
plugin with models of its own.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from drafthead.configs.engines import neuron_flags
from drafthead.configs.engines.base import EngineSpec, Mode, Obstacle, Serving
from drafthead.configs.engines.flags import flag_of
from drafthead.configs.engines.settings import EngineSettings
from drafthead.configs.engines.vllm import VLLM, VllmSettings
from drafthead.configs.sections.base import Count, Degree, Depth, Name, not_boolean
from drafthead.configs.target_facts import TargetFacts
from drafthead.errors import InputError

Generation = Literal[1, 2, 3]

NEURON_CONFIG = "neuron_config.json"
MEDUSA_HEADS = "medusa_heads.pt"
MEDUSA_TREE = "medusa_tree.json"
EAGLE_TREE = "token_tree.json"

DEFAULT_MAX_MODEL_LEN = 4096
SHORTEST_BUCKET = 128  # the shortest sequence length that any generation compiles

# The chips that each generation runs on. Neuron's release of generation 1 is older than Trainium3.
CHIPS: dict[Generation, tuple[str, ...]] = {
    1: ("Inferentia2", "Trainium1", "Trainium2"),
    2: ("Inferentia2", "Trainium1", "Trainium2", "Trainium3"),
    3: ("Trainium2", "Trainium3"),
}
PLUGIN_NORMS = ("norm_before_fc", "norm_before_residual")  # the optional norms of generation 3's EAGLE-3
_PLUGIN_ROPE = ("default", "llama3")
_TESTED_QWEN3 = {"hidden_size": 5120, "num_layers": 64}  # Qwen3-32B

_MEDUSA = Mode(
    only_families=("llama",),
    sharded_sizes=("vocab_size",),
    shards_attention=False,
    depths="only_trained",
    greedy_only=True,
    trees=True,
)
_EAGLE = Mode(
    traits=("attention_bias", "own_embedding", "fc_bias", "own_head"),
    only_families=("llama",),
    sharded_sizes=("hidden_size",),
    shards_attention=False,
    trees=True,
    packed_trees=True,
    copies_embed_head=True,
)
_EAGLE3 = Mode(
    traits=("attention_bias", "own_embedding"),
    only_families=("llama",),
    fixed_taps=True,
    sharded_sizes=("hidden_size",),
    shards_attention=False,
    copies_embed_head=True,
)
_EAGLE3_WITHOUT_NXDI = Mode(
    traits=(*PLUGIN_NORMS, "own_embedding"),
    only_families=("llama", "qwen3", "gpt_oss"),
    num_taps=3,
    sharded_sizes=("num_heads", "vocab_size"),
    reduced_head=True,
    copies_embed_head=True,
)
# NxDI pads a draft model's attention heads, so the degree need not divide them.
_DRAFT_MODEL = Mode(
    only_families=("dbrx", "gemma3", "gemma3_text", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    needs_target_family=True,
    shards_attention=False,
)
MODES: dict[Generation, dict[str, Mode]] = {
    1: {"eagle": _EAGLE, "medusa": _MEDUSA, "draft_model": _DRAFT_MODEL},
    2: {"eagle3": _EAGLE3, "eagle": _EAGLE, "medusa": _MEDUSA, "draft_model": _DRAFT_MODEL},
    3: {"eagle3": _EAGLE3_WITHOUT_NXDI},
}


class NxdiSettings(EngineSettings):
    """The recipe's `export.nxdi` section."""

    reserved_flags = {**VllmSettings.reserved_flags, "--max-model-len": "max_model_len", "--max-num-seqs": "batch_size"}
    replica_flags = VllmSettings.replica_flags
    stage_flags = VllmSettings.stage_flags

    tensor_parallel: Degree | None = None
    """The number of logical Neuron cores in the serve command and the manifests. Default: the smallest power of two,
    from 2, at which the target's weights fill at most half of each core's memory."""
    image: Name | None = None
    """The container image of the Kubernetes manifests. The default leaves the registry for you to fill in. Default:
    AWS's for the generation."""
    depth: Depth | None = None
    """The number of tokens that the server drafts in each round. If it is set, EAGLE-1 gets a chain and no tree.
    Medusa always runs all its heads. Default: the predicted best."""
    generation: Annotated[Generation, BeforeValidator(not_boolean)] | None = None
    """The [generation of Neuron's vLLM](nxdi.md#generations) that will serve the drafter. Default: the newest that
    serves it on the accelerator."""
    max_model_len: Annotated[Count, Field(ge=SHORTEST_BUCKET)] | None = None
    """The sequence length that the server is compiled for. Default: 4096, or the target's limit."""
    batch_size: Count = 4
    """The number of sequences at a time that the server is compiled for."""

    @field_validator("args")
    @classmethod
    def _require_mergeable_json(cls, words: list[str]) -> list[str]:
        neuron_flags.require_mergeable(words)
        return words


def nxdi_settings(serving: Serving) -> NxdiSettings:
    """Return the settings of a drafter that NxDI serves."""
    assert isinstance(serving.settings, NxdiSettings)
    return serving.settings


def generation_of(serving: Serving) -> Generation:
    """Return the generation that serves a drafter: the one that is set, or else the default one."""
    generation = nxdi_settings(serving).generation
    assert generation is not None
    return generation


def runs_without_nxdi(settings: EngineSettings) -> bool:
    """Return whether these settings choose generation 3, whose plugin has models of its own."""
    return isinstance(settings, NxdiSettings) and settings.generation == 3


def compiled_length(serving: Serving) -> int:
    """Return the fixed sequence length that the server is compiled for."""
    if max_model_len := nxdi_settings(serving).max_model_len:
        return max_model_len
    if serving.target is None:
        return DEFAULT_MAX_MODEL_LEN
    return min(DEFAULT_MAX_MODEL_LEN, serving.target.max_positions)


class NxdiSpec(EngineSpec):
    """NxD Inference and its successor, on Trainium and Inferentia."""

    name = "nxdi"
    title = "NxDI"
    settings_class = NxdiSettings
    version_key = "generation"
    versions: tuple[Generation, ...] = (3, 2, 1)

    hardware = "Trainium2"
    min_tensor_parallel = 2  # every Neuron chip has two cores or more

    metrics = VLLM.metrics  # its server is vLLM

    def modes(self, settings: EngineSettings) -> Mapping[str, Mode]:
        return MODES[settings.value("generation")]

    def default_version(self, serving: Serving) -> int:
        """Return the newest generation that serves the drafter, or else the one whose refusal helps most."""
        generations = [generation for generation in self.versions if serving.accelerator.name in CHIPS[generation]]
        obstacles = {}
        for generation in generations:
            obstacles[generation] = list(serving.with_settings(generation=generation).obstacles())
            if not obstacles[generation]:
                return generation
        # Where only another method would help, generation 2 has the most to offer.
        return 3 if 3 in obstacles and all(obstacle.cure for obstacle in obstacles[3]) else 2

    def obstacles(self, serving: Serving, target: TargetFacts) -> Iterator[Obstacle]:
        chips = CHIPS[generation_of(serving)]
        if serving.accelerator.name not in chips:
            yield Obstacle(
                f"does not run on {serving.accelerator.name}",
                f"Set export.nxdi.accelerator={chips[-1]} if you have it.",
            )
        if runs_without_nxdi(serving.settings):
            yield from plugin_layer_obstacles(serving)
        yield from _flag_obstacles(serving)
        length = compiled_length(serving)
        if length > target.max_positions:
            yield Obstacle(
                f"cannot compile for {length} tokens, as the target has {target.max_positions} positions",
                f"Set export.nxdi.max_model_len={target.max_positions}.",
            )

    def sharded_sizes(self, serving: Serving) -> dict[str, int]:
        if serving.method != "eagle3":
            return {}
        # EAGLE-3 runs with sequence parallelism, which shards every length that is compiled.
        sizes = {"export.nxdi.max_model_len": compiled_length(serving), "the shortest bucket": SHORTEST_BUCKET}
        if runs_without_nxdi(serving.settings) and serving.shape.layer:  # its loader would drop the remainder
            sizes["the drafter's intermediate_size"] = serving.shape.layer["intermediate_size"]
        return sizes

    def cautions(self, serving: Serving) -> Iterator[str]:
        if not runs_without_nxdi(serving.settings):
            yield _describe_support(serving)
        elif serving.target and serving.target.model_type == "qwen3":
            sizes = serving.target.model_dump(include=set(_TESTED_QWEN3))
            if sizes != _TESTED_QWEN3:
                yield "Of the Qwen3 models, AWS lists only the 32B for generation 3, so this one is unverified there."

    def parse_version(self, text: str) -> int:
        """Return the generation that `check --engine-version` names."""
        if text not in map(str, MODES):
            cure = "For nxdi, give the generation of Neuron's vLLM: 1, 2 or 3."
            raise InputError(f"--engine-version cannot be {text}", cure)
        return int(text)


def plugin_layer_obstacles(serving: Serving) -> Iterator[Obstacle]:
    """Yield what generation 3 lacks of a trained drafter's layer. A new drafter's layer always suits it."""
    layer = serving.shape.layer
    if layer and (rope_type := layer["rope_parameters"]["rope_type"]) not in _PLUGIN_ROPE:
        yield Obstacle(f"has no {rope_type} RoPE for an eagle3 drafter", "Train a drafter with drafter.init unset.")
    if layer and layer["hidden_act"] != "silu":
        yield Obstacle(
            f"has only silu for an eagle3 drafter, and this one has {layer['hidden_act']}",
            "Train a drafter with drafter.init unset.",
        )


def _flag_obstacles(serving: Serving) -> Iterator[Obstacle]:
    """Yield what this generation would ignore or refuse in the user's own flags."""
    generation = generation_of(serving)
    words = serving.settings.args
    for other in MODES:
        if other != generation and neuron_flags.neuron_settings(other, words):
            yield Obstacle(
                f"does not read {neuron_flags.describe_place(other)}, which export.nxdi.args holds",
                f"It reads its own settings from {neuron_flags.describe_place(generation)}.",
            )
    if serving.mode is _EAGLE3 and "--enable-prefix-caching" in map(flag_of, words):
        yield Obstacle("has no prefix caching with eagle3", "Take --enable-prefix-caching out of export.nxdi.args.")


def _describe_support(serving: Serving) -> str:
    """Return what AWS does for NxDI on the chosen chip, and how to use its successor where there is one."""
    chip = serving.accelerator.name
    if chip in CHIPS[3]:
        return (
            f"With Neuron 2.34, AWS ended NxDI's support on {chip}: this export needs an older image, which gets no "
            f"fixes or security patches. {_describe_successor(serving)}"
        )
    support = f"On {chip}, AWS keeps NxDI in maintenance mode at Neuron 2.31, with only critical and security fixes."
    if generation_of(serving) == 1:
        return support
    return f"{support} Its NKI kernels for that chip ended with Neuron 2.28, whose image a model may need."


def _describe_successor(serving: Serving) -> str:
    """Return what it would take to serve this target with generation 3."""
    successor = serving.with_settings(generation=3)
    subject = "Generation 3, which AWS supports,"
    if successor.is_possible:
        return f"{subject} serves this drafter with export.nxdi.generation=3."
    if successor.mode is None:
        methods = successor.served_methods()
        if methods:
            return f"{subject} serves this target with drafter.method={methods[0]}."
        return f"{subject} has no {serving.method}."
    obstacle = next(successor.obstacles())
    return f"{subject} {obstacle.cause}. {obstacle.cure or ''}".rstrip()


NXDI = NxdiSpec()
