"""The linear layer `fc`, with which a drafter fuses several of the target's states into one."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from drafthead.models.batch import Batch
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.config import DrafterConfig


class FusingDrafter(Drafter):
    """A drafter that begins with `fc`, each of whose inputs is as wide as the hidden size."""

    # The inputs of `fc` differ tenfold in size, and the largest would drown the others. Exports fold this into `fc`.
    fc_scales: Tensor

    def __init__(self, config: DrafterConfig, num_fc_inputs: int) -> None:
        super().__init__(config)
        self.register_buffer("fc_scales", torch.ones(num_fc_inputs))
        self.fc = nn.Linear(num_fc_inputs * config.hidden_size, config.hidden_size, bias="fc_bias" in config.switches)

    @torch.no_grad()
    def prepare_warm_start(self, sample: Batch) -> None:
        old_scales = self.fc_scales.clone()
        self._balance(self._fc_inputs(sample))
        self.fc.weight.mul_((old_scales / self.fc_scales).repeat_interleave(self.config.hidden_size))

    def identifying_weights(self) -> list[Tensor]:
        # An export folds the scales into `fc`, and may add columns of zeros for taps that its engine always reads.
        by_input = self.fc.weight.split(self.config.hidden_size, dim=1)
        folded = [columns * scale for columns, scale in zip(by_input, self.fc_scales, strict=True)]
        return folded + [weight for weight in self.parameters() if weight is not self.fc.weight]

    @abstractmethod
    def _fc_inputs(self, sample: Batch) -> list[Tensor]:
        """Return the inputs of `fc` at the anchors only, as the first token of a text has outsized features."""

    def _fuse(self, fc_inputs: list[Tensor]) -> Tensor:
        fused: Tensor = self.fc(self._scaled(fc_inputs))
        return fused.float()  # the residual stream stays float32 under autocast

    def _scaled(self, fc_inputs: list[Tensor]) -> Tensor:
        return torch.cat([fc_input.float() * self.fc_scales[index] for index, fc_input in enumerate(fc_inputs)], dim=-1)

    def _balance(self, fc_inputs: list[Tensor]) -> None:
        """Set the scales so that each of these inputs gets an RMS of 1."""
        self.fc_scales.copy_(torch.stack([fc_input.float().square().mean().rsqrt() for fc_input in fc_inputs]))
