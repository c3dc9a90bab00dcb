"""DFlash2: DFlash with short convolutions along the block, and a selector among each slot's likeliest tokens.

Both tie a slot to the one before it. The convolutions pass states on within each layer. The selector scores each
candidate anew once the draft before it is known.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from drafthead.configs.block_settings import selector_traits, table_rank
from drafthead.configs.engines.base import DrafterShape
from drafthead.configs.sections.base import Count, Positive
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Batch
from drafthead.models.costs.activations import ActivationLoad
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import AuxLoss, Predictions, SideStep
from drafthead.models.drafters.block_attention import BlockAttention
from drafthead.models.drafters.block_config import BlockConfig
from drafthead.models.drafters.block_layer import BlockInputs, BlockLayer
from drafthead.models.drafters.dflash import DFlash
from drafthead.models.drafters.token_codes import token_codes

CONV_GROUP_SIZE = 16
SELECTOR_WEIGHT = 1.0


class DFlash2Config(BlockConfig, frozen=True):
    """The shape of a DFlash2 drafter."""

    conv_kernel_size: Count = 2  # the slots that a convolution reads: its own, and those before it
    conv_group_size: Count = CONV_GROUP_SIZE  # the adjacent channels that share the input's change to the kernel
    selector_rank: Count
    selector_top_k: Count = 16
    # Only other trainers' drafters change these.
    input_embedding_scale: Positive = 1.0
    output_multiplier: Positive = 1.0
    final_logit_softcapping: Positive | None = None

    @property
    def shape(self) -> DrafterShape:
        shape = super().shape
        is_scaled = (self.input_embedding_scale, self.output_multiplier, self.final_logit_softcapping) != (1, 1, None)
        traits = {*shape.traits, *selector_traits(self.selector_top_k)}
        return shape._replace(traits=traits | {"scaled_ends"} if is_scaled else traits)


class BlockConvolution(nn.Module):
    """Two causal convolutions along a block, around a sublayer. The sublayer's input changes both kernels."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        self.group_size = config.conv_group_size
        num_groups = config.hidden_size // config.conv_group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, config.conv_kernel_size, config.hidden_size))  # side, lag
        self.kernel_projection = nn.Linear(config.hidden_size, 2 * config.conv_kernel_size * num_groups, bias=False)

    @torch.no_grad()
    def start_as_identity(self) -> None:
        """Set the weights so that neither side changes anything."""
        self.base_kernel.zero_()
        self.base_kernel[:, 0] = 1
        self.kernel_projection.weight.zero_()

    def before(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the sublayer reads in place of `normed` [blocks, slots, hidden], and what `after` needs."""
        changes = self.kernel_projection(normed).unflatten(-1, (*self.base_kernel.shape[:2], -1))
        changes_before, changes_after = changes.unbind(2)
        return self._convolve(normed, self.base_kernel[0], changes_before), changes_after

    def after(self, output: Tensor, changes: Tensor) -> Tensor:
        """Return what is added to the blocks in place of the sublayer's output."""
        return self._convolve(output, self.base_kernel[1], changes)

    def _convolve(self, blocks: Tensor, kernel: Tensor, changes: Tensor) -> Tensor:
        """Apply `kernel` [lags, hidden] plus each slot's `changes` [blocks, slots, lags, groups]."""
        num_slots = blocks.shape[1]
        groups = (-1, self.group_size)
        padded = nn.functional.pad(blocks, (0, 0, len(kernel) - 1, 0)).unflatten(-1, groups)
        terms = []
        for lag, (weights, change) in enumerate(zip(kernel.unflatten(-1, groups), changes.unbind(2), strict=True)):
            earlier = padded.narrow(1, len(kernel) - 1 - lag, num_slots)
            # Two products, as autograd would keep the sum of the weights and their change for every slot.
            terms.append(torch.addcmul(earlier * weights, earlier, change[..., None]))
        return sum(terms[1:], start=terms[0]).flatten(-2)


class ConvolvedLayer(BlockLayer):
    """A block layer with convolutions around its attention and its MLP. The context is not convolved."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__(config)
        self.attention_conv = BlockConvolution(config)
        self.mlp_conv = BlockConvolution(config)

    def attend(self, normed: Tensor, inputs: BlockInputs, attention: BlockAttention) -> Tensor:
        convolved, changes = self.attention_conv.before(normed)
        return self.attention_conv.after(super().attend(convolved, inputs, attention), changes)

    def add_feed_forward(self, blocks: Tensor) -> Tensor:
        convolved, changes = self.mlp_conv.before(self.post_attention_layernorm(blocks))
        return blocks + self.mlp_conv.after(self.mlp(convolved), changes)


class CandidateSelector(nn.Module):
    """Scores how well each candidate follows the token before it, in the light of the slot's state."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Embedding(config.vocab_size, config.selector_rank)
        self.successor_codebook = nn.Embedding(config.vocab_size, config.selector_rank)
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)

    def forward(self, states: Tensor, previous_tokens: Tensor, candidates: Tensor) -> Tensor:
        """Return what is added to the logits of `candidates` [..., candidates]."""
        wanted = self.predecessor_codebook(previous_tokens) * self.hidden_projection(states)
        scores: Tensor = self.successor_codebook(candidates) @ wanted[..., None]
        return scores[..., 0]


class DFlash2(DFlash):
    """A DFlash2 drafter."""

    config_class: ClassVar[type[DFlash2Config]] = DFlash2Config
    config: DFlash2Config

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__(config)
        self.candidate_selector = CandidateSelector(config)

    @classmethod
    def architecture(cls, settings: DrafterSettings, target: PreTrainedConfig) -> dict[str, Any]:
        fields = super().architecture(settings, target)
        return fields | {
            "conv_group_size": math.gcd(CONV_GROUP_SIZE, target.hidden_size),
            "selector_rank": fields["selector_rank"] or table_rank(target.hidden_size),
            "selector_top_k": min(fields["selector_top_k"], target.vocab_size),
        }

    @torch.no_grad()
    def initialize(self, head: Tensor, sample: Batch) -> None:
        super().initialize(head, sample)
        for module in self.modules():
            if isinstance(module, BlockConvolution):
                module.start_as_identity()
        selector = self.candidate_selector
        selector.predecessor_codebook.weight.copy_(token_codes(self.embedding, self.config.selector_rank))
        selector.successor_codebook.weight.zero_()  # so it starts as DFlash

    def logits_after(self, previous_tokens: Tensor, head_logits: Tensor, states: Tensor) -> Tensor:
        """Return the selector's scores of the candidates. No other token can be drafted."""
        candidate_logits, candidates = head_logits.float().topk(self.num_candidates)
        scores = self._scores(states, previous_tokens, candidates, candidate_logits)
        return scores.new_full(head_logits.shape, -torch.inf).scatter_(1, candidates, scores)

    def borrowed_head_scale(self, target_scale: float) -> float:
        return self.config.output_multiplier

    @property
    def num_candidates(self) -> int:
        return self.config.selector_top_k

    def aux_losses(
        self, states: Tensor, batch: Batch, predictions: Predictions, settings: TrainSettings
    ) -> list[AuxLoss]:
        """Return the selector's cross-entropy over the candidates, given the true token before them.

        A slot counts as far as its candidates hold what it is taught, as the selector can mend nothing else.
        """
        scores = self._scores(states, batch.previous_tokens, predictions.candidates, predictions.candidate_logits)
        log_probs = (scores * (predictions.logit_scale / self.config.output_multiplier)).log_softmax(-1)
        return [AuxLoss(SELECTOR_WEIGHT, -(predictions.candidate_probs * log_probs).sum(-1))]

    def _scores(self, states: Tensor, previous_tokens: Tensor, candidates: Tensor, logits: Tensor) -> Tensor:
        logits = logits * self.config.output_multiplier
        if cap := self.config.final_logit_softcapping:
            logits = cap * torch.tanh(logits / cap)
        scores: Tensor = logits + self.candidate_selector(states.float(), previous_tokens, candidates)
        return scores

    def _choosing_steps(self, tree: Tree) -> list[SideStep]:
        # An engine scores each pair of neighbouring candidates at once, so that one small kernel can walk the block.
        num_candidates = self.num_candidates
        finding = walking = SideStep(num_weights=0, num_tokens=tree.depth)
        scoring = SideStep(num_candidates * self.config.selector_rank, num_tokens=num_candidates * tree.depth)
        return [finding, scoring, walking]

    def _extra_slot_bytes(self, load: ActivationLoad) -> float:
        config = self.config
        # A convolution keeps both sides' inputs and their changes. Autocast widens the second input for each lag.
        widened_bytes = 4 * config.conv_kernel_size if load.value_bytes < 4 else 0
        convolution_bytes = 2 * config.hidden_size * (10 + widened_bytes)
        return convolution_bytes + 4 * config.selector_top_k * config.selector_rank / config.layers

    def _new_layer(self) -> BlockLayer:
        return ConvolvedLayer(self.config)

    def _embed(self, tokens: Tensor) -> Tensor:
        return super()._embed(tokens) * self.config.input_embedding_scale
