"""The loss of a micro-batch: a criterion on the draft's logits, and the losses that the method adds to it.

`logit_loss.py` forms the logits in chunks, and the criteria themselves are in `criteria.py`.

There are three vocabularies. The *target's* has all tokens. The *draft* vocabulary has those that the drafter can
propose, and the *loss* vocabulary those that it is taught. The last two are the same for a drafter with a head of its
own. One that borrows the target's head can propose every token, but may be taught only the frequent ones, which is
cheaper.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Batch, Document
from drafthead.models.device import training_precision
from drafthead.models.drafters.base import Drafter, LogitBias
from drafthead.models.parts import compiled, recomputed, wrapping
from drafthead.models.target.embed_head import Teacher
from drafthead.train.criteria import TeacherTargets, criterion_of
from drafthead.train.logit_loss import logit_loss
from drafthead.train.sampler import max_anchors_per_pass
from drafthead.train.target import TrainingTarget

CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
OTHER_CHUNK_LOGITS = 2**23
MIN_CHUNK_ROWS = 96  # below this, a chunk's time goes on reading the head and adding to its gradient
ANCHOR_STREAM = 1  # sets the sampling of a document's anchors apart from its noise, which has the same seed


def chunk_rows(device: torch.device, vocab_size: int) -> int:
    """Return how many states go through a head at once."""
    return max(MIN_CHUNK_ROWS, CHUNK_LOGITS.get(device.type, OTHER_CHUNK_LOGITS) // vocab_size)


class Grades(NamedTuple):
    """How good some logits [rows, depths, loss vocabulary] are. What the method does not need is None."""

    losses: Tensor
    gradients: Tensor  # of each loss, at its logits
    label_probs: Tensor | None
    acceptance: Tensor | None


class Objective(torch.nn.Module):
    """The training loss as a module. It owns all trainable weights, so a distributed wrapper takes it as it is."""

    def __init__(
        self, drafter: Drafter, target: TrainingTarget, teacher: Teacher, vocabulary: Tensor, settings: TrainSettings
    ) -> None:
        """Set up the loss over `vocabulary`: the target's ids of the tokens that are taught, ascending."""
        super().__init__()
        self.drafter = drafter
        self.target = target
        self.vocabulary = vocabulary
        self.settings = settings
        self.criterion = criterion_of(settings)
        self.temperature = settings.teacher_temperature or 1
        self.dtype: torch.dtype = getattr(torch, training_precision(settings.precision, vocabulary.device))
        self.whole_teacher = teacher
        self.teacher = teacher.restricted(vocabulary) if len(vocabulary) < len(teacher.weight) else teacher
        num_teacher_logits = len(teacher.weight) if self.criterion.needs_mass else len(vocabulary)
        self.chunk_rows = chunk_rows(vocabulary.device, num_teacher_logits)
        # The teacher's logits are divided by the temperature, and so are those from a borrowed head.
        self.logit_scale = 1.0
        if drafter.config.borrows_head:
            self.logit_scale = drafter.borrowed_head_scale(teacher.scale) / self.temperature
        # While this is a tensor [depth], each pass adds to it how often the likeliest draft was the written token.
        self.hits: Tensor | None = None
        self.borrowed_head = None
        if drafter.config.borrows_head:
            self.borrowed_head = (self.teacher.weight.float() * self.logit_scale).to(self.dtype)

    def trained_state(self) -> dict[str, Tensor]:
        """Return what a checkpoint holds. Frozen weights are left out, and made again as they were made at first."""
        state = self.drafter.state_dict(keep_vars=True) | self.target.state_dict(keep_vars=True)
        frozen = {weight for weight in self.parameters() if not weight.requires_grad}
        return {name: tensor.detach() for name, tensor in state.items() if tensor not in frozen}

    def frozen_state(self) -> dict[str, Tensor]:
        """Return the drafter's weights that `trained_state` leaves out."""
        trained = self.trained_state()
        return {name: tensor for name, tensor in self.drafter.state_dict().items() if name not in trained}

    @contextmanager
    def compiled_or_recomputed(self) -> Iterator[None]:
        """Compile or recompute parts of the step while this context lasts, as the settings ask. No result changes."""
        with ExitStack() as stack:
            if self.settings.compile:
                stack.enter_context(wrapping([*self.drafter.fusable(), (self, "grade")], compiled))
            if self.settings.activation_checkpointing:
                stack.enter_context(wrapping([*self.drafter.recomputable(), *self.target.recomputable()], recomputed))
            yield

    def with_sampled_anchors(self, batch: Batch, seeds: Sequence[Sequence[int]]) -> Batch:
        """Return the batch with only the anchors that the method trains on.

        Each document has its own seed, so its anchors do not depend on the rank or the micro-batch that it lands in.
        """
        indices: list[int] = []
        for span, seed in zip(batch.spans, seeds, strict=True):
            sampled = self._sample_anchors(span.anchors.stop - span.anchors.start, seed)
            indices.extend(span.anchors.start + index for index in sampled)
        return batch.select_anchors(indices)

    def count_labels(self, document: Document, depth: int, seed: Sequence[int]) -> Tensor:
        """Return how many labels [depth] a document has at the anchors that `with_sampled_anchors` keeps of it."""
        valid_by_row = document.valid(depth)
        valid = valid_by_row[valid_by_row[:, 0]]
        sampled = self._sample_anchors(len(valid), seed)
        if len(sampled) < len(valid):
            valid = valid[list(sampled)]
        return valid.sum(0)

    def pieces(self, batch: Batch) -> list[Batch]:
        """Cut a micro-batch into the pieces that are run at once."""
        longest = max(batch.lengths)
        return batch.pieces(max_anchors_per_pass(self.settings, self.drafter.config, self.vocabulary.device, longest))

    def forward(
        self, batch: Batch, scales: Tensor, noisy: Batch | None = None, fraction_done: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the loss and its sums. The loss is `scales @ sums`, unless the method weighs its predictions.

        `scales` and the sums have an entry for each depth, and a last one for the target's own loss. The drafter reads
        `noisy` if that is given, but is always taught by `batch`.
        """
        depth_scales = scales[:-1]
        target_scale = scales[-1]
        # A frozen target hands the batch on with a loss of zero. One that is trained replaces its hidden states.
        inputs, target_loss = self.target(noisy or batch, fraction_done)
        with self.autocast():
            states = self.drafter.unroll(inputs)
        loss, sums = self._drafter_loss(batch, states, depth_scales)
        return loss + target_loss * target_scale, torch.cat([sums, target_loss.detach()[None]])

    @torch.no_grad()
    def summed_losses(self, batch: Batch, states: Tensor) -> Tensor:
        """Return the drafter's summed loss at each depth for its unroll of a batch."""
        _, sums = self._drafter_loss(batch, states, states.new_ones(batch.depth).float())
        return sums

    def _drafter_loss(self, batch: Batch, states: Tensor, depth_scales: Tensor) -> tuple[Tensor, Tensor]:
        """Return the drafter's loss with the method's own terms, and its plain sum at each depth."""
        loss, weights, predictions = logit_loss(self, batch, states, self._heads(batch.depth), depth_scales)
        sums = predictions.losses.sum(0)
        for aux_loss in self.drafter.aux_losses(states, batch, predictions, self.settings):
            losses = aux_loss.weight * aux_loss.losses.where(batch.valid, 0)
            loss = loss + (losses * weights).sum(0) @ depth_scales
            sums = sums + losses.detach().sum(0)
        return loss, sums

    def autocast(self) -> torch.autocast:
        """Return the context in which products are formed in the training precision."""
        return torch.autocast(self.vocabulary.device.type, torch.bfloat16, enabled=self.dtype != torch.float32)

    def teacher_probs(self, final: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `probs` and the `mass` of `TeacherTargets`, for the rows with these final states of the target."""
        final = final[:, None]
        probs = mass = final[..., :0]
        if self.criterion.needs_mass:
            whole_logits = self.whole_teacher.logits(final).div_(self.temperature)
            logits = whole_logits[..., self.vocabulary]
            probs = logits.softmax(-1)
            mass = (logits.logsumexp(-1) - whole_logits.logsumexp(-1)).exp()[..., None]
        elif self.criterion.needs_probs:
            probs = self.teacher.logits(final).div_(self.temperature).softmax(-1)
        return probs, mass

    def grade(self, logits: Tensor, targets: TeacherTargets) -> Grades:
        """Return how good `logits` [rows, depths, loss vocabulary] are. It overwrites them."""
        float_logits = logits.float()
        log_probs = torch.log_softmax(float_logits, -1, out=float_logits)
        label_probs = targets.label_probs(log_probs) if self.drafter.weighs_predictions else None
        acceptance = targets.acceptance(log_probs) if self.drafter.learns_acceptance else None
        losses, gradients = self.criterion.losses_and_gradients(log_probs, targets)
        return Grades(losses, gradients.to(logits.dtype), label_probs, acceptance)

    def logit_bias(self, previous_tokens: Tensor) -> LogitBias | None:
        """Return the drafter's bias over the loss vocabulary, on the scale of the head that the loss uses."""
        bias = self.drafter.logit_bias(previous_tokens)
        if bias is None or self.borrowed_head is None:
            return bias
        is_whole = len(self.vocabulary) == len(bias.table)
        return LogitBias(bias.codes * self.logit_scale, bias.table if is_whole else bias.table[self.vocabulary])

    def _heads(self, depth: int) -> list[Tensor]:
        """Return one head for all depths, or one for each."""
        if self.borrowed_head is not None:
            return [self.borrowed_head]
        heads = [self.drafter.head(depth_index) for depth_index in range(depth)]
        return heads[:1] if len(set(heads)) == 1 else heads

    def _sample_anchors(self, num_anchors: int, seed: Sequence[int]) -> Sequence[int]:
        return self.drafter.sample_anchors(num_anchors, np.random.default_rng([*seed, ANCHOR_STREAM]))
