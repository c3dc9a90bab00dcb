"""The recipe's `target` and `generation` sections."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    JsonValue,
)

from drafthead.configs.sections.base import (
    Amount,
    Name,
    Natural,
    Place,
    Positive,
    Section,
)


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
