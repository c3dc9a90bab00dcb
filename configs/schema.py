"""The recipe: every setting of a run. `None` stands for a default that follows the target or the data.

`make docs` writes the docstring under each key into docs/recipe.md, with "Default: ..." in the place of its value.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    field_validator,
    model_validator,
)

from drafthead.configs.accelerators import Hardware, as_listed
from drafthead.configs.server_url import key_variable, root_of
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


def _without_nulls(section: object, *keys: str) -> object:
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if value is not None or key not in keys}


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
Degree = Annotated[Count, Field(le=64)]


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
# The keys whose defaults follow the method.
METHOD_KEYS = (
    "train.optimizer",
    "train.loss",
    "train.teacher_temperature",
    "train.unroll_depth",
    "train.regression_weight",
    "train.feature_noise",
    "train.joint.recipe",
    "train.joint.head_weight",
    "train.joint.learning_rate",
    "train.joint.heads_first",
)
SIZED_KEYS = ("drafter.vocab_size", "train.batch_tokens", "train.learning_rate")  # whose defaults `sized_for` gives
SMALL_WIDTH = 1024  # the largest hidden size of a small target
LORA_RATE = 10  # times that of a whole draft model
WARM_START_RATE = 0.5  # of that from scratch


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    def changed(self, **values: object) -> Self:
        return self.model_copy(update=values)

    def by_default(self, **defaults: object) -> Self:
        return self.changed(**{key: value for key, value in defaults.items() if getattr(self, key) is None})

    def value(self, key: str) -> Any:
        """Return the value of a dotted key, or None if its section is off."""
        name, _, rest = key.partition(".")
        found = getattr(self, name)
        return found.value(rest) if rest and found is not None else found

    def is_given(self, key: str) -> bool:
        name, _, rest = key.partition(".")
        found = getattr(self, name)
        return found is not None and (found.is_given(rest) if rest else name in self.model_fields_set)

    def with_value(self, key: str, value: object) -> Self:
        name, _, rest = key.partition(".")
        return self.changed(**{name: getattr(self, name).with_value(rest, value) if rest else value})

    def with_defaults(self, values: Mapping[str, object]) -> Self:
        """Set those of these dotted keys that are not given."""
        section = self
        for key, value in values.items():
            section = section if self.is_given(key) else section.with_value(key, value)
        return section

    def without(self, key: str) -> Self:
        """Return a copy in which this dotted key was never given."""
        name, _, rest = key.partition(".")
        if rest:
            return self.changed(**{name: inner.without(rest)}) if (inner := getattr(self, name)) else self
        section = self.changed(**{name: type(self).model_fields[name].default})
        section.model_fields_set.discard(name)
        return section


class TargetSettings(Section):
    model: Place
    """A Hugging Face id or a folder: a causal LM whose layers all use attention."""
    revision: Name | None = None
    """Branch, tag or commit. The drafter records the commit. Default: latest."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 on a GPU that supports it, else float32."""
    chat_template: Place | None = None
    """A Jinja file to use in its place. Default: the tokenizer's."""
    adapter: Place | None = None
    """A folder or id of a [LoRA fine-tune](methods.md#a-lora-fine-tune-as-the-target) of the model."""
    trust_remote_code: bool = False
    """Run the model's [own Python files](commands.md#remote-code-and-secrets)."""
    device_map: Literal["auto"] | dict[str, int | Literal["cpu", "disk"]] | None = None
    """`auto` [spreads the target](clusters.md#a-target-that-does-not-fit) over a machine's devices. Or a map from
    module to GPU number, `cpu` or `disk`. Default: `auto` if the weights fill over 70% of a GPU, unless several ranks
    each have room to write replies."""
    quantization: Literal["4bit", "8bit"] | None = None
    """By bitsandbytes, which you install."""


class SourceSettings(Section):
    path: Place
    """A file, folder, glob, saved dataset or hub id."""
    weight: Positive | None = None
    """Its [share of the mix](data.md#mixing)."""
    limit: Count | None = None
    """Read only its first conversations. Default: all."""
    columns: dict[str, str] = {}
    """Where its records [keep their text](sources.md#other-layouts). Default: `data.columns`."""
    split: Name | None = None
    """Of a dataset. In a folder, a word that the files' paths must hold. Default: `train`, or the only one."""
    config: Name | None = None
    """Of a hub dataset. In a folder, as `split`."""
    revision: Name | None = None
    """Of a hub dataset. Default: latest."""
    streaming: bool = False
    """Read a hub dataset without downloading it first."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        return value if isinstance(value, dict | cls) else {"path": value}


class ServerSettings(Section):
    url: Name
    """With or without `/v1`."""
    model: Name | None = None
    """The name to ask for. Name a model here to use it although it is not the target. Default: [the listed model
    that is the target](regeneration.md#which-model-is-asked)."""
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 64
    """Requests in flight. Each holds a connection, so mind `ulimit -n`."""
    timeout: Positive = 600.0
    """Seconds for one whole reply, its wait in the server's queue included."""
    retries: Natural = 8
    """Further attempts at one request."""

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
    """A list, each entry a path or a mapping of the keys below. With none, the target writes its own prompts."""
    columns: dict[str, str] = {}
    """As `data.sources.columns`, for each source that has none of its own."""
    max_unusable: Share = 0.05
    """The share of rows that may be unusable, or too long, before the run stops."""
    regenerate: bool = True
    """The target rewrites the answers. `false` keeps those of the sources."""
    server: ServerSettings | None = None
    """An OpenAI-compatible [server that writes them](regeneration.md) in the loaded target's place: its URL, or a
    mapping of the keys below."""
    max_samples: Count | None = None
    """Conversations to train on. Default: all; 2,000 with no source."""
    validation_samples: Natural | None = None
    """Further prompts, which pick the best checkpoint. Default: a tenth, at most 256."""
    held_out_samples: Natural | None = None
    """Further prompts of the sources, the default for evaluation. Default: a tenth, at most 256."""
    max_new_tokens: Annotated[int, Field(ge=2)] = 512
    """The longest reply that the target writes. Its default is at most half of the target's limit. Default: 512 if
    small and not thinking, else 2,048."""
    max_length: Annotated[int, Field(ge=3)] = 2048
    """The longest sample, prompt included. Capped at the target's own limit. Default: 2,048 if small and not
    thinking, else 8,192; more if [the data needs it](data.md#lengths)."""
    batch_size: Count = 128
    """Conversations written at once, and stored in one shard."""
    features: Literal["auto", "live", "cached"] = "auto"
    """`cached` [stores](data.md#features) the target's hidden states; `live` recomputes them in every epoch;
    `auto` takes the faster way."""
    seed: Natural = 0
    """For the split, the target's own prompts and sampled replies."""

    @model_validator(mode="before")
    @classmethod
    def _unset_by_null(cls, value: object) -> object:
        return _without_nulls(value, "max_new_tokens", "max_length")


class GenerationSettings(Section):
    """How the target will be served. The model's own `generation_config` is never consulted for these."""

    temperature: Amount = 0.0
    """How the target will be served; 0 is greedy. Used for data and evaluation alike."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Applied after temperature and top-k."""
    top_k: Natural = 0
    """0 keeps every token."""
    template_args: dict[str, JsonValue] = {}
    """Passed to the chat template, as in `{enable_thinking: false}`."""


class DrafterSettings(Section):
    method: Method = "eagle3"
    """`eagle` is EAGLE-1. [Methods](methods.md) compares them. Default: that of `drafter.init`, else the first that
    `export.engines` serve."""
    depth: Depth = 3
    """Tokens drafted per round, 1 to 15. Default: that of `drafter.init`; else 3 if small or a mixture of experts; else
    5, and 4 for `medusa`."""
    vocab_size: Annotated[int, Field(ge=2)] | None = None
    """The drafter is taught this many of the most frequent reply tokens, and proposes only those. `eagle` uses the
    target's head, and so proposes any token. Default: 8,192 if small, else 32,000."""
    taps: Annotated[list[Natural], Field(min_length=1), AfterValidator(_ascending)] | None = None
    """The layers whose inputs `eagle3` reads, of the target's L. Default: 2, L/2, L-3."""
    norms: Annotated[list[Norm], BeforeValidator(_listed), AfterValidator(_ascending)] = []
    """For `eagle3`: see [Levers](methods.md#levers)."""
    init: Place | None = None
    """A drafter to [continue](methods.md#warm-start), or the small LM that a draft model starts from."""
    rebuild_vocabulary: bool = False
    """Choose its draft vocabulary anew from this data."""

    @model_validator(mode="before")
    @classmethod
    def _unset_by_null(cls, value: object) -> object:
        return _without_nulls(value, "depth")


class LoraSettings(Section):
    rank: Count = 32
    """Of the LoRA adapter."""
    alpha: Positive = 16.0
    """Its scale is alpha / rank."""


class JointSettings(LoraSettings):
    recipe: Literal["self_distillation", "two_stage"] | None = None
    """Where two defaults are given below, they are those of these two. Default: `self_distillation`; `two_stage` if
    `data.regenerate` is false."""
    head_weight: Positive | None = None
    """Of the heads' loss beside the target's own, in the adapter's gradient. More gives more acceptance and more drift.
    Default: 0.02; 0.4."""
    learning_rate: Positive | None = None
    """The adapter's peak rate. Default: 1e-4; 5e-4."""
    heads_first: Annotated[Amount, Field(lt=1)] | None = None
    """The share of steps in which only the heads train. Default: 0; 0.5."""
    max_kl: Positive = 0.02
    """The limit of drift, in nats a token."""
    min_agreement: Share = 0.95
    """The least top-1 agreement with the original target."""


DRIFT_LIMITS = {"max_kl", "min_agreement"}
JOINT_DEFAULTS = {
    "self_distillation": {"head_weight": 0.02, "learning_rate": 1e-4, "heads_first": 0.0},
    "two_stage": {"head_weight": 0.4, "learning_rate": 5e-4, "heads_first": 0.5},
}


class TrainSettings(Section):
    epochs: Count = 3
    """Passes over the data."""
    max_steps: Count | None = None
    """Train exactly this many steps, whatever `epochs` says."""
    batch_tokens: Count | None = None
    """Tokens per optimiser step, over all ranks. Default: 2,048 if small, else 32,768."""
    micro_batch_tokens: Count | None = None
    """About this many go through one device at once. Lower it to save memory; the result is the same. A longer document
    is trained in pieces, except by a draft model or jointly. Default: 1,024 on a CPU, else 4,096."""
    optimizer: Literal["adamw", "muon"] | None = None
    """See [Levers](methods.md#levers). Default: `muon` for the EAGLEs, else `adamw`."""
    learning_rate: Positive | None = None
    """The peak rate of AdamW. Its default is halved by `drafter.init`, but ten times as high with `train.lora`.
    Default: 0.025 / √hidden size, to one digit; 0.075 in place of 0.025 for `medusa`, and 0.001 for `draft_model`."""
    warmup: Annotated[Amount, Field(lt=1)] = 0.05
    """The share of steps over which the rate rises. A cosine then takes it to 5% of the peak."""
    weight_decay: Amount = 0.0
    """On matrices only."""
    clip: Positive = 1.0
    """The largest gradient norm."""
    loss: Literal["soft", "hard", "lk"] | None = None
    """See [Levers](methods.md#levers). Default: `soft`; `hard` in two-stage joint training."""
    teacher_temperature: Positive | None = None
    """Sharpens the target's distribution in the loss. Default: 0.5; 1 for `eagle` and `draft_model`."""
    unroll_depth: Depth | None = None
    """The depths that are trained. Above 1, `eagle` is trained as in HASS. Only for the EAGLEs. Default:
    `drafter.depth`; 1 for `eagle`."""
    regression_weight: Amount | None = None
    """Of the regression on the target's state, beside the cross-entropy. Only for `eagle`. Default: 10 for `eagle`."""
    feature_noise: Amount | None = None
    """The largest uniform noise on the features that the drafter reads, relative to each row's RMS. Default: 0.1 for
    `eagle`, else 0."""
    joint: Annotated[JointSettings | None, BeforeValidator(_switched)] = None
    """For `medusa`: [train an adapter of the target](methods.md#joint-medusa) with the heads. `{}` or `true` takes the
    defaults below. Default: off."""
    lora: Annotated[LoraSettings | None, BeforeValidator(_switched)] = None
    """For `draft_model`: train an adapter in the place of the whole model. `{}` or `true` takes the defaults below.
    Default: off."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 where the GPU or CPU has instructions for it."""
    compile: bool = False
    """Fuse the drafter's small kernels and the loss with `torch.compile`. It needs a C++ compiler on a CPU, and Triton
    on a GPU."""
    fsdp: bool | None = None
    """[Shard the target's layers](clusters.md#a-target-that-does-not-fit) over the ranks. Default: on if it is needed,
    or the launcher's config has it."""
    activation_checkpointing: bool = False
    """Recompute layers in the backward pass: the drafter's, and a jointly trained target's."""
    save_every: Count = 200
    """Steps between checkpoints, each of which is validated."""
    keep_checkpoints: Count = 1
    """The latest checkpoints that are kept, beside the best."""
    log_every: Count = 10
    """Steps between logged lines."""
    seed: Natural = 0
    """For the first weights and the order of the data."""


class EvalSettings(Section):
    prompts: Place | None = None
    """A [source's](sources.md) path. Its prompts are removed from the training data. Default: held-out or shipped."""
    max_new_tokens: Annotated[int, Field(ge=2)] | None = None
    """The longest reply. Default: 128 if small and not thinking, else 2,048."""
    limit: Count | None = None
    """Use only the first prompts. Default: all."""
    turns: Count | None = None
    """Use only the first turns of each. Default: all."""
    drafts: Drafts = "greedy"
    """[How the drafter proposes](evaluation.md#sampling) above temperature 0. vLLM's command follows it."""
    trees: Annotated[list[Nodes], BeforeValidator(_listed), AfterValidator(_ascending)] = [7, 15, 31]
    """The node budgets of the [trees](evaluation.md#trees) to search, up to 255. `[]` searches none."""
    accelerator: Annotated[Hardware | None, BeforeValidator(as_listed)] = None
    """What the [speed-up](speedup.md) is estimated for. `local` times drafthead's own decoder on this machine.
    Default: the hardware that the first export's manifests ask for."""
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 1
    """The load for which the depth and the tree are chosen."""


class EngineSettings(Section):
    tensor_parallel: Degree | None = None
    """For the command and the manifests: the smallest power of two at which the weights fill at most half of 80 GB
    GPUs. Default: by the target's size."""
    image: Name | None = None
    """For the manifests. Default: `vllm/vllm-openai:v0.32.0`."""
    depth: Depth | None = None
    """The drafts per round to serve. Default: the predicted best."""


class NxdiSettings(EngineSettings):
    tensor_parallel: Degree | None = None
    """As for vLLM, with 24 GB logical cores, and from 2. Default: by the target's size."""
    image: Name | None = None
    """For the manifests. The default leaves the registry for you to fill in. Default: AWS's for the generation."""
    depth: Depth | None = None
    """As for vLLM. With it, EAGLE-1 gets a chain and no tree. Medusa always runs all its heads. Default: the predicted
    best."""
    generation: Annotated[Generation, BeforeValidator(_not_boolean)] = 2
    """The [generation of Neuron's vLLM](nxdi.md#generations) that will serve it."""
    max_model_len: Annotated[Count, Field(ge=128)] | None = None
    """The sequence length to compile for. Default: 4096, or the target's limit."""
    batch_size: Count = 4
    """The sequences that the server compiles for."""


class ExportSettings(Section):
    engines: Annotated[list[Engine], BeforeValidator(_listed)] = ["vllm"]
    """`[]` exports nothing. What they [cannot serve](engines.md#what-each-engine-serves) is refused before any work."""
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
    """`auto` follows `WANDB_MODE`, then is online with a login and off without."""
    project: Name | None = None
    """The W&B project. Default: `WANDB_PROJECT` or `drafthead`."""
    entity: Name | None = None
    """The W&B team or user. Default: the login's."""
    upload_drafter: bool = False
    """Log the drafter as a W&B artifact."""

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
    """The run folder."""
    _defaults: dict[str, Any] = PrivateAttr(default_factory=dict)
    _unmarked_origins: tuple["Recipe", ...] = PrivateAttr(default=())

    @property
    def defaults(self) -> dict[str, Any]:
        """The values that a run filled in, by dotted key. One that has been changed since is the user's."""
        return {key: value for key, value in self._defaults.items() if self.value(key) == value}

    @property
    def unmarked_origins(self) -> tuple["Recipe", ...]:
        """If it was saved without its defaults marked, the recipes that they may have been chosen for."""
        return self._unmarked_origins

    def marked(self, defaults: Mapping[str, Any], unmarked_origins: Iterable["Recipe"] = ()) -> "Recipe":
        recipe = self.model_copy()
        recipe._defaults, recipe._unmarked_origins = dict(defaults), tuple(unmarked_origins)
        return recipe

    def as_given(self, keys: Iterable[str] | None = None) -> "Recipe":
        """Unset the defaults that a run filled in, or those among `keys`, so that they can be chosen anew."""
        recipe, defaults = self, self.defaults
        for key in defaults.keys() & set(defaults if keys is None else keys):
            recipe = recipe.without(key)
            del defaults[key]
        return recipe.marked(defaults, self.unmarked_origins)

    def foreign_keys(self) -> list[str]:
        """Return the keys that only other methods take."""
        special = {key for usual in METHOD_DEFAULTS.values() for key in usual.keys}
        return sorted(special - set(METHOD_DEFAULTS[self.drafter.method].keys))

    def check_method(self) -> None:
        """Refuse settings that the method cannot follow."""
        method, drafter, joint = self.drafter.method, self.drafter, self.train.joint
        for key in self.foreign_keys():
            if self.value(key):
                takers = " or ".join(name for name, usual in METHOD_DEFAULTS.items() if key in usual.keys)
                raise InputError(f"{method} takes no {key}", f"Unset the key, or set drafter.method to {takers}.")
        if method == "draft_model" and not drafter.init:
            raise InputError(
                "A draft model starts from a small language model",
                "Name one that shares the target's tokenizer in drafter.init.",
            )
        if drafter.rebuild_vocabulary and not drafter.init:
            raise InputError("drafter.rebuild_vocabulary is for a warm start", "Set drafter.init, or unset the key.")
        if method == "medusa" and self.is_given("drafter.depth"):  # its default is not known without the target
            for engine in self.export.engines:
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
        """Fill in the vocabulary, the batch and the rate, which follow the target's size."""
        recipe, small = self.as_given(SIZED_KEYS), hidden_size <= SMALL_WIDTH
        taught = min(recipe.drafter.vocab_size or (8192 if small else 32000), vocab_size)
        # Adam's best rate falls as the width grows; at 4096, EAGLE-3 gets the published 4e-4 and Medusa 1e-3.
        rate = METHOD_DEFAULTS[self.drafter.method].rate_at_unit_width / max(hidden_size, 160) ** 0.5
        rate *= LORA_RATE if self.train.lora else WARM_START_RATE if self.drafter.init else 1
        train = recipe.train.by_default(batch_tokens=2048 if small else 32768, learning_rate=float(f"{rate:.1g}"))
        return recipe.changed(drafter=recipe.drafter.changed(vocab_size=taught), train=train)

    def with_method_defaults(self) -> "Recipe":
        """Fill in every default that follows the method, also of the keys that it does not take."""
        recipe = self.as_given(METHOD_KEYS)
        usual, joint = METHOD_DEFAULTS[self.drafter.method], recipe.train.joint
        if joint:
            joint = joint.by_default(recipe="self_distillation" if self.data.regenerate else "two_stage")
            joint = joint.by_default(**JOINT_DEFAULTS[str(joint.recipe)])
        train = recipe.train.changed(joint=joint).by_default(
            optimizer=usual.optimizer,
            # The target is then on its way to the data's answers, and the original is no teacher for those.
            loss="hard" if joint and joint.recipe == "two_stage" else "soft",
            teacher_temperature=usual.teacher_temperature,
            unroll_depth=usual.unroll_depth or self.drafter.depth,
            regression_weight=usual.regression_weight,
            feature_noise=usual.feature_noise,
        )
        return recipe.changed(train=train)
