"""The speed of training, in tokens, in FLOPs, and as a share of what the devices can do."""

from collections.abc import Sequence
from functools import cache

from drafthead.data.context import RunContext
from drafthead.models import ranks
from drafthead.models.costs.flops import drafter_flops, matmul_flops, target_flops
from drafthead.models.costs.sizes import model_size
from drafthead.models.costs.text import Text
from drafthead.train.loss import Objective

# MFU is taken against a timed matrix product, as a CPU and many GPUs have no data sheet here.
_peak_flops = cache(matmul_flops)


class ThroughputMeter:
    """Adds up the work of all ranks, and the time that it took, over the steps since this process started."""

    def __init__(self, context: RunContext, objective: Objective, depth: int, runs_target: bool) -> None:
        """Start counting for a training of `depth` depths. With `runs_target`, the target's passes count too."""
        self._drafter = objective.drafter
        self._teacher_shape = objective.teacher.weight.shape
        self._depth = depth
        self._runs_target = runs_target
        self._is_joint = context.recipe.train.joint is not None
        self._target_size = model_size(context.target.files.skeleton) if runs_target or self._is_joint else None
        self._peak_flops = ranks.count() * _peak_flops(objective.vocabulary.device, objective.dtype)
        self._tokens = 0.0
        self._flops = 0.0
        self._seconds = 0.0

    def add_step(self, lengths: Sequence[int], num_anchors: int, seconds: float) -> None:
        """Count a step on documents of these lengths."""
        num_tokens = sum(lengths)
        mean_length = sum(length**2 for length in lengths) / num_tokens  # of the document that a token lies in
        text = Text(rows=num_tokens, anchors=num_anchors, length=mean_length)
        loss_vocab_size, target_width = self._teacher_shape
        self._flops += drafter_flops(self._drafter, self._depth, loss_vocab_size, target_width, text)
        if self._target_size:
            self._flops += target_flops(self._target_size, text, live=self._runs_target, joint=self._is_joint)
        self._tokens += num_tokens
        self._seconds += seconds

    def metrics(self) -> dict[str, float]:
        """Return the speeds so far, by their keys in `metrics.jsonl`."""
        flops_per_second = self._flops / self._seconds
        return {
            "tokens_per_second": self._tokens / self._seconds,
            "flops_per_second": flops_per_second,
            "mfu": flops_per_second / self._peak_flops,
        }
