"""The recipe's `train` and `tracking` sections."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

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

WandbChoice = Literal["auto", "online", "offline", "off"]


class LoraSettings(Section):
    """The size of a LoRA adapter."""

    rank: Count = 32
    """The rank of the LoRA adapter."""
    alpha: Positive = 16.0
    """The LoRA adapter's output is scaled by alpha / rank."""


class JointSettings(LoraSettings):
    """How an adapter of the target is trained together with the drafter."""

    recipe: Literal["self_distillation", "two_stage"] | None = None
    """Whether the target is held to its original predictions, or learns the data's answers after the heads have had
    a start. Default: `self_distillation`, or `two_stage` if `data.regenerate` is false."""
    head_weight: Positive | None = None
    """The weight of the heads' loss beside the target's own, in the adapter's gradient. A larger one gives more
    acceptance and more drift. Default: 0.02 for `self_distillation`, 0.4 for `two_stage`."""
    learning_rate: Positive | None = None
    """The adapter's peak learning rate. Default: 1e-4 for `self_distillation`, 5e-4 for `two_stage`."""
    heads_first: Annotated[Amount, Field(lt=1)] | None = None
    """The share of steps in which only the heads train. Default: 0 for `self_distillation`, 0.5 for `two_stage`."""
    max_kl: Positive = 0.02
    """The largest KL divergence from the original target that counts as within the limit, in nats per token."""
    min_agreement: Share = 0.95
    """The least top-1 agreement with the original target that counts as within the limit."""


DRIFT_LIMITS = {"max_kl", "min_agreement"}
JOINT_DEFAULTS = {
    "self_distillation": {"head_weight": 0.02, "learning_rate": 1e-4, "heads_first": 0.0},
    "two_stage": {"head_weight": 0.4, "learning_rate": 5e-4, "heads_first": 0.5},
}


class TrainSettings(Section):
    """How the drafter is trained."""

    epochs: Count = 3
    """The number of passes over the training data."""
    max_steps: Count | None = None
    """Train exactly this many steps, whatever `epochs` says."""
    batch_tokens: Count | None = None
    """The number of tokens per optimiser step, over all ranks. Default: 2,048 for a small target, else 32,768."""
    micro_batch_tokens: Count | None = None
    """About this many tokens go through one device at once. Lower it to save memory; the result is the same. A longer
    document is trained in pieces, except by a draft model or jointly. It also bounds the slots of a block drafter.
    Default: 1,024 on a CPU, else 4,096."""
    optimizer: Literal["adamw", "muon"] | None = None
    """The optimiser of the drafter's hidden matrices. See [Methods](methods.md#settings-that-change-what-is-learnt).
    Default: `adamw` for `medusa` and `draft_model`, else `muon`."""
    learning_rate: Positive | None = None
    """The peak learning rate of AdamW. The default is ten times as high with `train.lora`, and otherwise half as high
    with `drafter.init`. Default: c / √hidden size, rounded to one digit, where c is 0.075 for `medusa`, 0.001 for
    `draft_model`, and else 0.025."""
    warmup: Annotated[Amount, Field(lt=1)] = 0.05
    """The share of steps over which the learning rate rises. A cosine then takes it down to 5% of its peak."""
    weight_decay: Amount = 0.0
    """The weight decay, which applies to matrices only."""
    clip: Positive = 1.0
    """A gradient with a larger norm than this is scaled down to it."""
    loss: Literal["soft", "hard", "lk", "tv"] | None = None
    """The loss on the draft's logits. See [Methods](methods.md#settings-that-change-what-is-learnt). Default: `soft`,
    or `hard` in two-stage joint training."""
    teacher_temperature: Positive | None = None
    """The temperature of the target's distribution in the loss. A value below 1 sharpens it. Default: 1 for `eagle`
    and `draft_model`, else 0.5."""
    unroll_depth: Depth | None = None
    """The number of depths that `eagle3` or `eagle` is trained on. Above 1, `eagle` is trained as in HASS. Default: 1
    for `eagle`, else `drafter.depth`."""
    regression_weight: Amount | None = None
    """The weight of the regression of `eagle` on the target's final state, beside the loss on its logits. Default:
    10."""
    feature_noise: Amount | None = None
    """The largest uniform noise on the hidden states that an EAGLE or a block drafter reads, relative to each row's
    RMS. Default: 0.1 for `eagle`, else 0."""
    joint: Annotated[JointSettings | None, BeforeValidator(switch_to_section)] = None
    """For `medusa`: [train an adapter of the target](methods.md#joint-medusa) with the heads. `{}` or `true` takes the
    defaults below. Default: off."""
    lora: Annotated[LoraSettings | None, BeforeValidator(switch_to_section)] = None
    """For `draft_model`: train an adapter in the place of the whole model. `{}` or `true` takes the defaults below.
    Default: off."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the drafter's products. `auto` is bfloat16 where the GPU or CPU has instructions for it."""
    compile: bool = False
    """Fuse the drafter's small kernels and the loss with `torch.compile`. It needs a C++ compiler on a CPU, and Triton
    on a GPU."""
    fsdp: bool | None = None
    """[Shard the target's layers](hardware.md#a-target-that-does-not-fit) over the ranks. Default: on if it is needed,
    or the launcher's config has it."""
    shard_drafter: bool | None = None
    """[Shard the drafter's weights, gradients and optimiser state](hardware.md#a-drafter-that-does-not-fit) over the
    ranks. Default: on if it is needed."""
    activation_checkpointing: bool = False
    """Recompute layers in the backward pass: the drafter's, and a jointly trained target's."""
    save_every: Count = 200
    """The number of steps between checkpoints, each of which is validated."""
    keep_checkpoints: Count = 1
    """How many of the latest checkpoints are kept, beside the best one."""
    log_every: Count = 10
    """The number of steps between two logged lines of metrics."""
    seed: Natural = 0
    """The seed of the drafter's first weights and of the order of the data."""


class TrackingSettings(Section):
    """What is logged to Weights & Biases."""

    wandb: WandbChoice = "auto"
    """Whether to [log to W&B](wandb.md#when-is-anything-logged). `auto` follows W&B's own mode; without one, it is
    online with a login and else off."""
    project: Name | None = None
    """The W&B project. Default: `WANDB_PROJECT` or `drafthead`."""
    entity: Name | None = None
    """The W&B team or user. Default: the login's."""
    upload_drafter: bool = False
    """Log the drafter as a W&B [artifact](wandb.md#artifacts)."""
    upload_exports: bool = False
    """Log each export as a W&B artifact, and also the drafter that it was made from."""
    share_task_names: bool = False
    """Show W&B the name of every task. Otherwise a name that [may be private](wandb.md#what-stays-private) becomes a
    number."""

    @field_validator("wandb", mode="before")
    @classmethod
    def _read_yaml_switch(cls, value: object) -> object:
        if isinstance(value, bool):  # YAML reads a bare `off` as false
            return "online" if value else "off"
        return value
