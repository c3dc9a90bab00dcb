"""The target's logits, rebuilt from its final hidden state so that logits never need storing."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from drafthead.models.causal_lm import resident


def logit_scale(model: PreTrainedModel) -> float:
    config = model.config.get_text_config(decoder=True)
    return (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)


@dataclass(frozen=True)
class Teacher:
    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None
    scale: float
    soft_cap: float | None

    @staticmethod
    def of(model: PreTrainedModel) -> "Teacher":
        config, head = model.config.get_text_config(decoder=True), model.get_output_embeddings()
        return Teacher(
            resident(head, "weight"),
            None if getattr(head, "bias", None) is None else resident(head, "bias"),
            scale=logit_scale(model),
            soft_cap=getattr(config, "final_logit_softcapping", None),
        )

    def restricted(self, vocabulary: Tensor) -> "Teacher":
        """The same teacher over these token ids alone."""
        bias = None if self.bias is None else self.bias[vocabulary]
        return replace(self, weight=self.weight[vocabulary], bias=bias)

    def logits(self, final: Tensor) -> Tensor:
        logits = nn.functional.linear(final.to(self.weight.dtype), self.weight, self.bias).float()
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.soft_cap is None else self.soft_cap * torch.tanh(logits / self.soft_cap)
