"""The recipe: every setting of a run. `None` stands for a default that follows the target or the data."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, field_validator

from drafthead.errors import InputError


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):  # pydantic would read `true` as 1
        raise ValueError("Input should be a number")
    return value


def _listed(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str) else value


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Count = Annotated[Natural, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[Amount, Field(gt=0)]
Name = Annotated[str, Field(min_length=1)]
Method = Literal["eagle3", "eagle", "medusa"]  # best first: an unset method is the first that the engines serve
Engine = Literal["vllm", "nxdi"]
Generation = Literal[1, 2, 3]  # of Neuron's vLLM: 0.9, the plugin on NxDI, the plugin without it
MAX_DEPTH = 15


class MethodDefaults(NamedTuple):
    rate_at_unit_width: float
    teacher_temperature: float = 0.5
    unroll_depth: int | None = None  # if not the drafter's depth
    regression_weight: float = 0.0  # 0 for a method whose states are not predictions of the target's
    feature_noise: float = 0.0


METHOD_DEFAULTS: dict[Method, MethodDefaults] = {
    "eagle3": MethodDefaults(0.025),
    "eagle": MethodDefaults(0.025, teacher_temperature=1.0, unroll_depth=1, regression_weight=10.0, feature_noise=0.1),
    "medusa": MethodDefaults(0.075),
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class TargetSettings(Section):
    model: Name
    revision: Name | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    chat_template: Name | None = None


class DataSettings(Section):
    sources: Annotated[list[Name], BeforeValidator(_listed)] = []
    regenerate: bool = True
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
    depth: Annotated[Count, Field(le=MAX_DEPTH)] = 3
    vocab_size: Annotated[int, Field(ge=2)] | None = None


class TrainSettings(Section):
    epochs: Count = 3
    max_steps: Count | None = None
    batch_tokens: Count | None = None
    micro_batch_tokens: Count = 4096
    learning_rate: Positive | None = None
    warmup: Annotated[Amount, Field(lt=1)] = 0.05
    weight_decay: Amount = 0.0
    clip: Positive = 1.0
    teacher_temperature: Positive | None = None
    unroll_depth: Annotated[Count, Field(le=MAX_DEPTH)] | None = None
    regression_weight: Amount | None = None
    feature_noise: Amount | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    save_every: Count = 200
    log_every: Count = 10
    seed: Natural = 0


class EvalSettings(Section):
    prompts: Name | None = None
    max_new_tokens: Annotated[int, Field(ge=2)] = 128
    limit: Count | None = None


class EngineSettings(Section):
    tensor_parallel: Annotated[Count, Field(le=64)] | None = None
    image: Name | None = None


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

    def with_setting(self, engine: Engine, key: str, value: int) -> "ExportSettings":
        return self.model_copy(update={engine: self.of(engine).model_copy(update={key: value})})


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
        """Refuse training settings that the method cannot follow."""
        method, depth, unroll_depth = self.drafter.method, self.drafter.depth, self.train.unroll_depth
        if self.train.regression_weight and not METHOD_DEFAULTS[method].regression_weight:
            raise InputError(f"{method} predicts no features, so it takes no train.regression_weight", "Unset the key.")
        if unroll_depth and unroll_depth != depth and method == "medusa":
            raise InputError("medusa trains one head for each depth", "Unset train.unroll_depth, or set drafter.depth.")

    def sized_for(self, hidden_size: int, vocab_size: int) -> "Recipe":
        """Fill in the defaults that follow the target's size."""
        small = hidden_size <= 1024
        drafter = self.drafter.model_copy(
            update={"vocab_size": min(self.drafter.vocab_size or (8192 if small else 32000), vocab_size)}
        )
        # Adam's best rate falls as the width grows; at 4096, EAGLE-3 gets the published 4e-4 and Medusa 1e-3.
        rate = METHOD_DEFAULTS[drafter.method].rate_at_unit_width / max(hidden_size, 160) ** 0.5
        sized = self._training_by_default(batch_tokens=2048 if small else 32768, learning_rate=float(f"{rate:.1g}"))
        return sized.model_copy(update={"drafter": drafter})

    def with_method_defaults(self) -> "Recipe":
        """Not for saving: a copy of the recipe with another method or depth must get its own."""
        usual = METHOD_DEFAULTS[self.drafter.method]
        return self._training_by_default(
            teacher_temperature=usual.teacher_temperature,
            unroll_depth=usual.unroll_depth or self.drafter.depth,
            regression_weight=usual.regression_weight,
            feature_noise=usual.feature_noise,
        )

    def _training_by_default(self, **defaults: float) -> "Recipe":
        unset = {key: value for key, value in defaults.items() if getattr(self.train, key) is None}
        return self.model_copy(update={"train": self.train.model_copy(update=unset)})
