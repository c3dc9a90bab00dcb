"""The worker that times drafthead's training step: the objective that its loop calls, and the backward pass."""

import torch
from worker import serve

from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Document, Features, pack
from drafthead.models.drafters.registry import build, parse_config
from drafthead.models.target.embed_head import Teacher
from drafthead.train.loss import Objective
from drafthead.train.sampler import micro_batch_tokens, split_into_micro_batches
from drafthead.train.target import TrainingTarget

SMALL_PASS_SLOTS = 256


def micro_batches(case, taps, settings):
    """Return the case's documents, packed as the trainer would pack them."""
    tensors = case.tensors
    documents = list(map(Document, tensors["tokens"].cpu(), tensors["supervised"].cpu()))
    features = []
    for final, joined_taps in zip(tensors["final"], tensors["taps"], strict=True):
        states_by_tap = dict(zip(taps, joined_taps.chunk(len(taps), dim=-1), strict=True))
        features.append(Features(final, states_by_tap)[:-1])  # drafthead keeps none for a document's last token

    lengths = [len(document) for document in documents]
    max_tokens = micro_batch_tokens(settings, case.device)
    [groups] = split_into_micro_batches(range(len(documents)), lengths, num_ranks=1, micro_batch_tokens=max_tokens)
    batches = []
    for indices in groups:
        group_documents = [documents[index] for index in indices]
        group_features = [features[index] for index in indices]
        batches.append(pack(group_documents, group_features, case.depth, case.device))
    return batches


def prepare(case, mode):
    """Return the trained weights, and a function that runs one step."""
    head = case.target_weight("lm_head")
    vocabulary = case.tensors["vocabulary"]
    drafter = build(parse_config(case.config))
    drafter.tie_to_target(case.target_weight("model.embed_tokens"), head)
    settings = TrainSettings(
        precision=str(case.dtype).removeprefix("torch."),
        compile="compiled" in mode,
        micro_batch_tokens=SMALL_PASS_SLOTS if "small passes" in mode else None,
    )
    batches = micro_batches(case, drafter.config.taps, settings)
    drafter.vocabulary.copy_(vocabulary)
    drafter.lm_head.weight.data.copy_(head[vocabulary])
    drafter.lm_head.requires_grad_("trained head" in mode)
    if case.block:
        drafter.initialize(head[vocabulary], batches[0])

    teacher = Teacher(head, bias=None, scale=1, soft_cap=None)
    objective = Objective(drafter, TrainingTarget(data=None), teacher, vocabulary, settings)
    num_anchors = sum(len(batch.anchors) for batch in batches)
    loss_scales = torch.ones(case.depth + 1, device=case.device) / num_anchors  # each depth's, and then the target's

    def step():
        with objective.compiled_or_recomputed():
            for batch in batches:
                seeds = [[index] for index in range(len(batch.spans))]
                for piece in objective.pieces(objective.with_sampled_anchors(batch, seeds)):
                    loss, _ = objective(piece, loss_scales)
                    loss.backward()

    return [weight for weight in drafter.parameters() if weight.requires_grad], step


if __name__ == "__main__":
    serve(prepare)
