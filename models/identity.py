"""What a drafter remembers of its target, to tell the same model from a fine-tune and from another one."""

import torch
from pydantic import BaseModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from drafthead.errors import InputError
from drafthead.files import digest

# A fine-tune's embedding stays nearly parallel to the original's; an unrelated model's is near 0.
KINSHIP = 0.6


class TargetIdentity(BaseModel, frozen=True):
    model: str
    revision: str | None
    hidden_size: int
    vocab_size: int
    num_layers: int
    fingerprint: str  # of a sample of every weight
    tokenizer_fingerprint: str
    embedding_sample: list[float]

    @staticmethod
    def of(
        name: str, revision: str | None, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
    ) -> "TargetIdentity":
        config = model.config.get_text_config(decoder=True)
        vocab_size, hidden_size = model.get_output_embeddings().weight.shape
        return TargetIdentity(
            model=name,
            revision=revision,
            hidden_size=hidden_size,
            vocab_size=vocab_size,
            num_layers=config.num_hidden_layers,
            # Sorted, so that it does not depend on how transformers names or orders its modules.
            fingerprint=digest(sorted(_sample(weight) for weight in model.parameters())),
            tokenizer_fingerprint=digest(tokenizer.get_vocab()),
            embedding_sample=_sample(model.get_input_embeddings().get_parameter("weight")),
        )

    def compare(self, given: "TargetIdentity") -> str | None:
        """Refuse another model. Return a warning for a fine-tune of this one, and nothing for itself."""
        if difference := self._difference(given):
            raise InputError(
                f"This drafter was trained for {self.model}, and {given.model} is another model ({difference})",
                f"Use it with its own target, or train one with target.model={given.model}.",
            )
        if self.fingerprint == given.fingerprint:
            return None
        return (
            f"The weights of {given.model} differ from those that this drafter was trained for ({self.model}, "
            f"fingerprint {self.fingerprint}). Output stays correct, but acceptance may be lower."
        )

    def _difference(self, given: "TargetIdentity") -> str | None:
        for size in ("hidden_size", "num_layers", "vocab_size"):
            if getattr(given, size) != getattr(self, size):
                return f"{size} {getattr(given, size)}, not {getattr(self, size)}"
        if given.tokenizer_fingerprint != self.tokenizer_fingerprint:
            return "its tokenizer differs"
        ours, theirs = torch.tensor(self.embedding_sample), torch.tensor(given.embedding_sample)
        if ours.shape != theirs.shape or torch.cosine_similarity(ours, theirs, dim=0) < KINSHIP:
            return "same shape, unrelated weights"
        return None


def _sample(weight: Tensor, size: int = 64) -> list[float]:
    """Values spread over the tensor, rounded so that they do not depend on the dtype it was loaded in."""
    index = torch.arange(1, size + 1) * 2_654_435_761 % weight.numel()
    return weight.detach().flatten()[index].to(torch.bfloat16).tolist()
