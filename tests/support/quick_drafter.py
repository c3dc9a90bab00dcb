"""A drafter of any method that has learnt a little, made in a second or two and without a run."""

import torch

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.train import TrainSettings
from drafthead.export.opening import open_drafter
from drafthead.models.drafters.registry import build, configure
from drafthead.train.loss import Objective
from drafthead.train.target import TrainingTarget

DEPTH = 3
DRAFT_VOCAB_SIZE = 32
STEPS = 60


def quick_drafter(method, target, small_folder, batch_for):
    """Return a drafter for the target. `batch_for(drafter)` gives the batch that it is trained on."""
    settings = DrafterSettings(method=method, depth=DEPTH, vocab_size=DRAFT_VOCAB_SIZE)
    if settings.spec.starts_from_language_model:
        network = open_drafter(small_folder, target.identity.model).network
        return network.tie_to_target(target.embedding, target.teacher.weight)

    torch.manual_seed(0)
    drafter = build(configure(settings, target.identity, target.layer_config))
    drafter.tie_to_target(target.embedding, target.teacher.weight)
    batch = batch_for(drafter)
    if not drafter.config.borrows_head:
        counts = batch.labels[:, 0].bincount(minlength=target.identity.vocab_size)
        drafter.vocabulary.copy_(counts.topk(DRAFT_VOCAB_SIZE).indices.sort().values)
    drafter.initialize(target.teacher.weight[drafter.vocabulary], batch)

    objective = Objective(
        drafter, TrainingTarget(data=None), target.teacher, drafter.vocabulary, TrainSettings(precision="float32")
    )
    optimizer = torch.optim.Adam(drafter.parameters(), lr=5e-3)
    scales = torch.ones(DEPTH + 1) / len(batch.anchors)
    with torch.enable_grad():
        for _ in range(STEPS):
            loss, _ = objective(batch, scales)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return drafter.eval()
