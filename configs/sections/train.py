"""The recipe's `train` and `tracking` sections."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
)

from drafthead.configs.sections.base import (
    Amount,
    Count,
    Depth,
    Name,
    Natural,
    Positive,
    Section,
    Share,
    switch_to_section,
)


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
    joint: Annotated[JointSettings | None, BeforeValidator(switch_to_section)] = None
    """For `medusa`: [train an adapter of the target](methods.md#joint-medusa) with the heads. `{}` or `true` takes the
    defaults below. Default: off."""
    lora: Annotated[LoraSettings | None, BeforeValidator(switch_to_section)] = None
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
