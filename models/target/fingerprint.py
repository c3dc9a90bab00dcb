"""What a drafter remembers of its target, to tell the same model from a fine-tune and from another one."""

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from drafthead.configs.engines import TargetFacts
from drafthead.errors import InputError
from drafthead.files import digest
from drafthead.models.causal_lm import resident
from drafthead.models.target.positions import uses_long_rope

# A fine-tune's embedding stays nearly parallel to the original's; an unrelated model's is near 0.
KINSHIP = 0.6


class TargetIdentity(TargetFacts, frozen=True):
    """The fingerprints are unknown when a drafter is someone else's."""

    fingerprint: str | None = None  # of a sample of every weight
    float16_fingerprint: str | None = None  # the same after a cast to float16, which rounds otherwise
    tokenizer_fingerprint: str | None = None
    embedding_sample: list[float] | None = None
    long_rope: bool = False  # it runs with LongRoPE's long factors, which vLLM uses only if told to serve long texts

    @staticmethod
    def of(
        name: str, revision: str | None, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
    ) -> "TargetIdentity":
        places = (path.rpartition(".") for path, _ in model.named_parameters())
        weights = (resident(model.get_submodule(module), own) for module, _, own in places)
        plain, halved = zip(*((sample(own), sample(own, cast=torch.float16)) for own in weights), strict=True)
        return TargetIdentity(
            **facts_of(name, revision, model).model_dump(),
            # Sorted, so that it does not depend on how transformers names or orders its modules.
            fingerprint=digest(sorted(plain)),
            float16_fingerprint=digest(sorted(halved)),
            tokenizer_fingerprint=digest(tokenizer.get_vocab()),
            embedding_sample=sample(resident(model.get_input_embeddings(), "weight")),
            long_rope=uses_long_rope(model.config),
        )

    def compare(self, given: "TargetIdentity", reads_states: bool = True) -> str | None:
        """Refuse another model. Return a warning for a fine-tune of this one, and nothing for itself.

        To a drafter that reads no states, any model with these tokens is as good as a fine-tune.
        """
        if difference := self._difference(given, reads_states):
            raise InputError(
                f"This drafter was trained for {self.model}, and {given.model} is another model ({difference})",
                f"Use it with its own target, or train one with target.model={given.model}.",
            )
        if given.long_rope and not self.long_rope:
            return (
                f"This drafter was trained on LongRoPE's short factors, and {given.model} now runs with its long ones, "
                f"as under vLLM's --max-model-len {given.max_positions}. Train it again for the best acceptance."
            )
        if None in (self.fingerprint, given.fingerprint) or self.has_weights_of(given):
            return None
        return (
            f"The weights of {given.model} differ from those that this drafter was trained for ({self.model}, "
            f"fingerprint {self.fingerprint}). Output stays correct, but acceptance may be lower."
        )

    def has_weights_of(self, given: "TargetIdentity") -> bool:
        return self.fingerprint == given.fingerprint or self.float16_fingerprint == given.float16_fingerprint

    def _difference(self, given: "TargetIdentity", reads_states: bool) -> str | None:
        for fact in ("hidden_size", "num_layers", "vocab_size") if reads_states else ("vocab_size",):
            if getattr(given, fact) != getattr(self, fact):
                return f"{fact} {getattr(given, fact)}, not {getattr(self, fact)}"
        if len({self.tokenizer_fingerprint, given.tokenizer_fingerprint} - {None}) == 2:
            return "its tokenizer differs"
        ours, theirs = self.embedding_sample, given.embedding_sample
        if reads_states and ours and theirs and not akin(ours, theirs):
            return "same shape, unrelated weights"
        return None


def facts_of(name: str, revision: str | None, model: PreTrainedModel) -> TargetFacts:
    config = model.config.get_text_config(decoder=True)
    vocab_size, hidden_size = model.get_output_embeddings().weight.shape
    return TargetFacts(
        model=name,
        revision=revision,
        model_type=model.config.model_type,
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        num_layers=config.num_hidden_layers,
        num_heads=getattr(config.per_layer_config[0], "num_attention_heads", 1),
        max_positions=getattr(config, "max_position_embeddings", None) or 2**20,
        parameters=model.num_parameters(),
        remote_code=type(model).__module__.startswith("transformers_modules."),
    )


def akin(one: list[float], other: list[float]) -> bool:
    return bool(torch.cosine_similarity(torch.tensor(one), torch.tensor(other), dim=0) >= KINSHIP)


def sample(weight: Tensor, size: int = 64, cast: torch.dtype | None = None) -> list[float]:
    """Values spread over the tensor, rounded so that they do not depend on the dtype it was loaded in."""
    index = torch.arange(1, size + 1) * 2_654_435_761 % weight.numel()
    return weight.detach().flatten()[index].to(cast or weight.dtype).to(torch.bfloat16).tolist()
