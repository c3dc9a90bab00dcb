"""What can be known about a target from its config alone, without torch."""

from typing import Self

from pydantic import BaseModel


class TargetFacts(BaseModel, frozen=True):
    """A target's name, family and sizes, as its config gives them."""

    model: str
    revision: str | None
    model_type: str
    hidden_size: int
    vocab_size: int
    num_layers: int
    num_heads: int
    max_positions: int
    parameters: int
    remote_code: bool = False  # its class comes from its own files, not from transformers
    # A drafter of the first release has no record of these.
    architecture: str | None = None  # the name of its class, by which engines find their own
    text_model_type: str | None = None  # that of the text model inside it, if it is a multimodal wrapper
    rope_type: str | None = None  # if all its layers have the same
    num_kv_heads: int | None = None
    quantized_bytes: int | None = None  # the size of its weights, if its files store them quantised
    kv_cache_type: str | None = None  # such as `fp8`, if its files ask engines for one
    # With block FP8: into how many equal parts of whole blocks its dense layers and its experts can be cut.
    dense_blocks: int | None = None
    expert_blocks: int | None = None

    def as_merged(self) -> Self:
        """Return the facts of this target with an adapter merged in, which an export stores unquantised."""
        of_format = ("quantized_bytes", "kv_cache_type", "dense_blocks", "expert_blocks")
        return self.model_copy(update=dict.fromkeys(of_format))


def published_taps(num_layers: int) -> tuple[int, ...]:
    """Return the layers whose inputs the EAGLE-3 paper reads. They are three distinct ones from seven layers up."""
    return 2, num_layers // 2, num_layers - 3


def default_taps(num_layers: int) -> tuple[int, ...]:
    """Return the published taps, or the first, middle and last layer of a target that is too shallow for them."""
    return published_taps(num_layers) if num_layers >= 7 else tuple(sorted({0, num_layers // 2, num_layers - 1}))
