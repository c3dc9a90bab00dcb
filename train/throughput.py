"""The speed of training, and the share of the device's arithmetic that this is."""

from collections.abc import Sequence
from functools import cache

from drafthead.data.context import RunContext
from drafthead.models import ranks
from drafthead.models.costs.flops import Text, drafter_flops, matmul_flops, target_flops
from drafthead.models.costs.sizes import model_size
from drafthead.train.loss import Objective

_peak = cache(matmul_flops)


class Meter:
    """The speed of this process's steps so far, over all ranks."""

    def __init__(self, plan: RunContext, objective: Objective, depth: int, live: bool) -> None:
        self.objective, self.depth, self.live, self.joint = objective, depth, live, bool(plan.recipe.train.joint)
        self.target = model_size(plan.target.files.skeleton) if live or self.joint else None
        self.peak = ranks.count() * _peak(objective.vocabulary.device, objective.dtype)
        self.tokens = self.flops = self.seconds = 0.0

    def add(self, lengths: Sequence[int], anchors: int, seconds: float) -> dict[str, float]:
        """Count a step on documents of these lengths, and return the metrics."""
        objective, tokens = self.objective, sum(lengths)
        text = Text(tokens, anchors, sum(length**2 for length in lengths) / tokens)
        taught, width = objective.teacher.weight.shape
        self.flops += drafter_flops(objective.drafter, self.depth, taught, width, text)
        self.flops += target_flops(self.target, text, self.live, self.joint) if self.target else 0
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds
        speed = self.flops / self.seconds
        return {"tokens_per_second": self.tokens / self.seconds, "flops_per_second": speed, "mfu": speed / self.peak}
