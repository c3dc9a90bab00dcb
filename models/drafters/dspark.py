"""DSpark: DFlash with a Markov head, which ties each draft to the one before it, and a confidence head.

The confidence head predicts whether a draft will be accepted, so that an engine may verify only those that are worth
it. It changes no draft, and engines leave it idle unless they are told otherwise.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from drafthead.configs.block_settings import table_rank
from drafthead.configs.sections.base import Count
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Batch
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import AuxLoss, LogitBias, Predictions, SideStep
from drafthead.models.drafters.block_config import BlockConfig
from drafthead.models.drafters.dflash import DFlash
from drafthead.models.drafters.token_codes import token_codes

CONFIDENCE_WEIGHT = 1.0
# The learning rates of the Markov head's two tables, as multiples of train.learning_rate.
# The token codes start with a variance of 1, so the plain rate would hardly change them.
CODE_RATE = 100.0
BIAS_RATE = 3.0


class DSparkConfig(BlockConfig, frozen=True):
    """The shape of a DSpark drafter."""

    sample_from_anchor: bool = True
    markov_rank: Count
    # Only other trainers' drafters change these.
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True  # it reads the code of the token before, beside the slot's state


class MarkovHead(nn.Module):
    """A table of bigram logits, as the product of two narrow ones."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_w2 = nn.Embedding(config.draft_vocab_size, config.markov_rank)


class DSpark(DFlash):
    """A DSpark drafter."""

    config_class: ClassVar[type[DSparkConfig]] = DSparkConfig
    config: DSparkConfig

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__(config)
        self.markov_head = MarkovHead(config)
        self.confidence_head = None
        if config.enable_confidence_head:
            code_size = config.markov_rank if config.confidence_head_with_markov else 0
            self.confidence_head = nn.Linear(config.hidden_size + code_size, 1)

    @classmethod
    def architecture(cls, settings: DrafterSettings, target: PreTrainedConfig) -> dict[str, Any]:
        fields = super().architecture(settings, target)
        return fields | {"markov_rank": fields["markov_rank"] or table_rank(target.hidden_size)}

    @torch.no_grad()
    def initialize(self, head: Tensor, sample: Batch) -> None:
        super().initialize(head, sample)
        self.markov_head.markov_w1.weight.copy_(token_codes(self.embedding, self.config.markov_rank))
        self.markov_head.markov_w2.weight.zero_()  # so it starts without a bias

    def relative_rates(self) -> dict[Tensor, float]:
        return {self.markov_head.markov_w1.weight: CODE_RATE, self.markov_head.markov_w2.weight: BIAS_RATE}

    def vocabulary_weight_names(self) -> list[str]:
        heads = super().vocabulary_weight_names()
        return [*heads, "markov_head.markov_w2.weight"] if heads else []

    def logit_bias(self, previous_tokens: Tensor) -> LogitBias:
        return LogitBias(self.markov_head.markov_w1(previous_tokens), self.markov_head.markov_w2.weight)

    @property
    def learns_acceptance(self) -> bool:
        return self.config.enable_confidence_head

    def confidence_logits(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        """Return the log-odds that the draft of each state is accepted, if those before it are."""
        assert self.confidence_head is not None
        inputs = states.float()
        if self.config.confidence_head_with_markov:
            inputs = torch.cat([inputs, self.markov_head.markov_w1(previous_tokens)], dim=-1)
        logits: Tensor = self.confidence_head(inputs)
        return logits[..., 0]

    def aux_losses(
        self, states: Tensor, batch: Batch, predictions: Predictions, settings: TrainSettings
    ) -> list[AuxLoss]:
        """Return the confidence head's cross-entropy against each draft's chance of being accepted."""
        if not self.learns_acceptance:
            return []
        logits = self.confidence_logits(states, batch.previous_tokens)
        losses = nn.functional.binary_cross_entropy_with_logits(logits, predictions.acceptance, reduction="none")
        return [AuxLoss(CONFIDENCE_WEIGHT, losses)]

    def _choosing_steps(self, tree: Tree) -> list[SideStep]:
        # A depth's bias needs the draft before it, so the whole table is read again for each depth.
        table_size = self.markov_head.markov_w2.weight.numel()
        return [SideStep(table_size, num_tokens=len(parents)) for parents in tree.parents_by_depth]
