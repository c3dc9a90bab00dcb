"""The recipe: every setting of a run. `None` stands for a default that follows the target or the data."""

import re
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from drafthead.configs.accelerators import AcceleratorName, as_listed
from drafthead.configs.address import key_variable, root_of
from drafthead.errors import InputError


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):  # pydantic would read `true` as 1
        raise ValueError("Input should be a number")
    return value


def _listed(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | int | dict) else value


def _ascending(values: list[Any]) -> list[Any]:
    return sorted(set(values))


def _switched(value: object) -> object:
    """A section that is off until it is given may also be turned on or off with a plain switch."""
    return {} if value is True else None if value is False else value


def without_secret(place: str) -> str:
    if re.search(r"://|^[^/:]*:[^/@]*@|[?&]\w+=|\bhf_[A-Za-z0-9]{30}", place):
        raise InputError(  # pydantic's own error would quote the value
            "A source, model or file cannot be a URL or hold credentials",
            "Download it, or give its hub id as OWNER/NAME and log in with `hf auth login`.",
        )
    return place


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Count = Annotated[Natural, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[Amount, Field(gt=0)]
Name = Annotated[str, Field(min_length=1)]
Place = Annotated[Name, AfterValidator(without_secret)]
Share = Annotated[Amount, Field(le=1)]
# Best first: an unset method is the first that the engines serve.
Method = Literal["eagle3", "eagle", "medusa", "draft_model"]
Norm = Literal["norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"]  # vLLM's names and meanings
Engine = Literal["vllm", "nxdi"]
Generation = Literal[1, 2, 3]  # of Neuron's vLLM: 0.9, the plugin on NxDI, the plugin without it
Drafts = Literal["greedy", "sampled"]
MAX_DEPTH, MAX_NODES, MAX_CONCURRENCY = 15, 255, 4096
Depth = Annotated[Count, Field(le=MAX_DEPTH)]
Nodes = Annotated[Count, Field(le=MAX_NODES)]


class MethodDefaults(NamedTuple):
    rate_at_unit_width: float
    keys: tuple[str, ...]  # those that it takes, of the recipe keys that not every method does
    teacher_temperature: float = 0.5
    unroll_depth: int | None = None  # if not the drafter's depth
    regression_weight: float = 0.0
    feature_noise: float = 0.0
    optimizer: str = "adamw"


_EAGLE_KEYS = ("train.unroll_depth", "train.feature_noise")
METHOD_DEFAULTS: dict[Method, MethodDefaults] = {
    "eagle3": MethodDefaults(0.025, (*_EAGLE_KEYS, "drafter.taps", "drafter.norms"), optimizer="muon"),
    "eagle": MethodDefaults(
        0.025,
        (*_EAGLE_KEYS, "train.regression_weight"),
        teacher_temperature=1.0,
        unroll_depth=1,
        regression_weight=10.0,
        feature_noise=0.1,
        optimizer="muon",
    ),
    "medusa": MethodDefaults(0.075, ("train.joint",)),
    "draft_model": MethodDefaults(0.001, ("train.lora",), teacher_temperature=1.0, unroll_depth=1),
}
LORA_RATE = 10  # times that of a whole draft model
WARM_START_RATE = 0.5  # of that from scratch


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    def changed(self, **values: object) -> Self:
        return self.model_copy(update=values)

    def by_default(self, **defaults: object) -> Self:
        return self.changed(**{key: value for key, value in defaults.items() if getattr(self, key) is None})


class TargetSettings(Section):
    model: Place
    revision: Name | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    chat_template: Place | None = None
    adapter: Place | None = None
    trust_remote_code: bool = False
    device_map: Literal["auto"] | dict[str, int | Literal["cpu", "disk"]] | None = None
    quantization: Literal["4bit", "8bit"] | None = None


class SourceSettings(Section):
    path: Place
    weight: Positive | None = None
    limit: Count | None = None
    columns: dict[str, str] = {}
    split: Name | None = None
    config: Name | None = None
    revision: Name | None = None
    streaming: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        return value if isinstance(value, dict | cls) else {"path": value}


class ServerSettings(Section):
    url: Name
    model: Name | None = None
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 64
    timeout: Positive = 600.0
    retries: Natural = 8

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: object) -> object:
        given = value if isinstance(value, dict | cls) else {"url": value}
        if isinstance(given, dict):  # these raise InputError, as a ValidationError would be explained with its value
            if any("key" in str(name).lower() for name in given):
                raise InputError("data.server takes no key, as recipes are saved", f"Set {key_variable('server')}.")
            if "url" in given:
                root_of("server", str(given["url"]))
        return given


class DataSettings(Section):
    sources: Annotated[list[SourceSettings], BeforeValidator(_listed)] = []
    columns: dict[str, str] = {}
    max_unusable: Share = 0.05
    regenerate: bool = True
    server: ServerSettings | None = None
    max_samples: Count | None = None
    validation_samples: Natural | None = None
    held_out_samples: Natural | None = None
    max_new_tokens: Annotated[int, Field(ge=2)] = 512
    max_length: Annotated[int, Field(ge=3)] = 2048
    batch_size: Count = 128
    features: Literal["auto", "live", "cached"] = "auto"
    seed: Natural = 0


class GenerationSettings(Section):
    """How the target will be served. The model's own `generation_config` is never consulted for these."""

    temperature: Amount = 0.0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    top_k: Natural = 0
    template_args: dict[str, JsonValue] = {}


class DrafterSettings(Section):
    method: Method = "eagle3"
    depth: Depth = 3
    vocab_size: Annotated[int, Field(ge=2)] | None = None
    taps: Annotated[list[Natural], Field(min_length=1), AfterValidator(_ascending)] | None = None
    norms: Annotated[list[Norm], BeforeValidator(_listed), AfterValidator(_ascending)] = []
    init: Place | None = None
    rebuild_vocabulary: bool = False


class LoraSettings(Section):
    rank: Count = 32
    alpha: Positive = 16.0


class JointSettings(LoraSettings):
    recipe: Literal["self_distillation", "two_stage"] | None = None
    head_weight: Positive | None = None
    learning_rate: Positive | None = None
    heads_first: Annotated[Amount, Field(lt=1)] | None = None
    max_kl: Positive = 0.02
    min_agreement: Share = 0.95


DRIFT_LIMITS = {"max_kl", "min_agreement"}
JOINT_DEFAULTS = {
    "self_distillation": {"head_weight": 0.02, "learning_rate": 1e-4, "heads_first": 0.0},
    "two_stage": {"head_weight": 0.4, "learning_rate": 5e-4, "heads_first": 0.5},
}


class TrainSettings(Section):
    epochs: Count = 3
    max_steps: Count | None = None
    batch_tokens: Count | None = None
    micro_batch_tokens: Count = 4096
    optimizer: Literal["adamw", "muon"] | None = None
    learning_rate: Positive | None = None
    warmup: Annotated[Amount, Field(lt=1)] = 0.05
    weight_decay: Amount = 0.0
    clip: Positive = 1.0
    loss: Literal["soft", "hard", "lk"] | None = None
    teacher_temperature: Positive | None = None
    unroll_depth: Depth | None = None
    regression_weight: Amount | None = None
    feature_noise: Amount | None = None
    joint: Annotated[JointSettings | None, BeforeValidator(_switched)] = None
    lora: Annotated[LoraSettings | None, BeforeValidator(_switched)] = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool = False
    fsdp: bool | None = None
    activation_checkpointing: bool = False
    save_every: Count = 200
    keep_checkpoints: Count = 1
    log_every: Count = 10
    seed: Natural = 0


class EvalSettings(Section):
    prompts: Place | None = None
    max_new_tokens: Annotated[int, Field(ge=2)] = 128
    limit: Count | None = None
    turns: Count | None = None
    drafts: Drafts = "greedy"
    trees: Annotated[list[Nodes], BeforeValidator(_listed), AfterValidator(_ascending)] = [7, 15, 31]
    accelerator: Annotated[AcceleratorName | None, BeforeValidator(as_listed)] = None
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 1


class EngineSettings(Section):
    tensor_parallel: Annotated[Count, Field(le=64)] | None = None
    image: Name | None = None
    depth: Depth | None = None


class NxdiSettings(EngineSettings):
    generation: Annotated[Generation, BeforeValidator(_not_boolean)] = 2
    max_model_len: Annotated[Count, Field(ge=128)] | None = None
    batch_size: Count = 4


class ExportSettings(Section):
    engines: Annotated[list[Engine], BeforeValidator(_listed)] = ["vllm"]
    vllm: EngineSettings = EngineSettings()
    nxdi: NxdiSettings = NxdiSettings()

    def of(self, engine: Engine) -> EngineSettings:
        section: EngineSettings = getattr(self, engine)
        return section

    def require_heads(self, engine: Engine, heads: int) -> None:
        """Medusa drafts one token with each head, and NxDI always runs them all."""
        least = heads if engine == "nxdi" else 1
        if not least <= (depth := self.of(engine).depth or heads) <= heads:
            cure = f"Set it to {'at most ' * (least < heads)}{heads}, or unset it."
            raise InputError(f"export.{engine}.depth cannot be {depth} with {heads} Medusa heads", cure)

    def with_setting(self, engine: Engine, key: str, value: int) -> "ExportSettings":
        return self.changed(**{engine: self.of(engine).changed(**{key: value})})


class TrackingSettings(Section):
    wandb: Literal["auto", "online", "offline", "off"] = "auto"
    project: Name | None = None
    entity: Name | None = None
    upload_drafter: bool = False

    @field_validator("wandb", mode="before")
    @classmethod
    def _read_yaml_switch(cls, value: object) -> object:
        # YAML reads a bare `off` as false.
        return "off" if value is False else "online" if value is True else value


class Recipe(Section):
    target: TargetSettings
    data: DataSettings = DataSettings()
    generation: GenerationSettings = GenerationSettings()
    drafter: DrafterSettings = DrafterSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    export: ExportSettings = ExportSettings()
    tracking: TrackingSettings = TrackingSettings()
    output: Name = "runs/drafter"

    def check_method(self) -> None:
        """Refuse settings that the method cannot follow."""
        method, drafter, joint = self.drafter.method, self.drafter, self.train.joint
        for key in sorted({key for usual in METHOD_DEFAULTS.values() for key in usual.keys}):
            if attrgetter(key)(self) and key not in METHOD_DEFAULTS[method].keys:
                takers = " or ".join(name for name, usual in METHOD_DEFAULTS.items() if key in usual.keys)
                raise InputError(f"{method} takes no {key}", f"Unset the key, or set drafter.method to {takers}.")
        if method == "draft_model" and not drafter.init:
            raise InputError(
                "A draft model starts from a small language model",
                "Name one that shares the target's tokenizer in drafter.init.",
            )
        if drafter.rebuild_vocabulary and not drafter.init:
            raise InputError("drafter.rebuild_vocabulary is for a warm start", "Set drafter.init, or unset the key.")
        for engine in self.export.engines if method == "medusa" and not drafter.init else ():
            self.export.require_heads(engine, drafter.depth)
        if joint and self.target.adapter:
            raise InputError(
                "train.joint trains an adapter of its own, so it takes no target.adapter",
                "Merge yours into its model, and name the result in target.model.",
            )
        if self.target.quantization and (joint or self.target.adapter or self.train.fsdp):
            key = "train.joint" if joint else "target.adapter" if self.target.adapter else "train.fsdp"
            raise InputError(f"{key} needs the target's weights as they are", "Unset it, or target.quantization.")
        if joint and self.train.fsdp:
            raise InputError(
                "train.joint has the target write at each validation, which a sharded one cannot",
                "Unset train.fsdp, and save memory with train.activation_checkpointing or target.device_map.",
            )
        if joint and self.data.validation_samples == 0:
            raise InputError("train.joint measures its drift on validation prompts", "Unset data.validation_samples.")

    def sized_for(self, hidden_size: int, vocab_size: int) -> "Recipe":
        """Fill in the defaults that follow the target's size."""
        small, method = hidden_size <= 1024, self.drafter.method
        taught = min(self.drafter.vocab_size or (8192 if small else 32000), vocab_size)
        # Adam's best rate falls as the width grows; at 4096, EAGLE-3 gets the published 4e-4 and Medusa 1e-3.
        rate = METHOD_DEFAULTS[method].rate_at_unit_width / max(hidden_size, 160) ** 0.5
        rate *= LORA_RATE if self.train.lora else WARM_START_RATE if self.drafter.init else 1
        train = self.train.by_default(batch_tokens=2048 if small else 32768, learning_rate=float(f"{rate:.1g}"))
        return self.changed(drafter=self.drafter.changed(vocab_size=taught), train=train)

    def with_method_defaults(self) -> "Recipe":
        """Not for saving: a copy of the recipe with another method or depth must get its own."""
        usual, joint = METHOD_DEFAULTS[self.drafter.method], self.train.joint
        if joint:
            joint = joint.by_default(recipe="self_distillation" if self.data.regenerate else "two_stage")
            joint = joint.by_default(**JOINT_DEFAULTS[str(joint.recipe)])
        train = self.train.changed(joint=joint).by_default(
            optimizer=usual.optimizer,
            # The target is then on its way to the data's answers, and the original is no teacher for those.
            loss="hard" if joint and joint.recipe == "two_stage" else "soft",
            teacher_temperature=usual.teacher_temperature,
            unroll_depth=usual.unroll_depth or self.drafter.depth,
            regression_weight=usual.regression_weight,
            feature_noise=usual.feature_noise,
        )
        return self.changed(train=train)
