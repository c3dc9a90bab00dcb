"""drafthead's training step: the objective that its loop calls."""

import torch
from transformers import AutoConfig
from worker import serve

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Document, Features, pack
from drafthead.models.drafters.eagle3 import Eagle3
from drafthead.models.drafters.eagle_config import EagleConfig
from drafthead.models.target.embed_head import Teacher
from drafthead.train.loss import Objective
from drafthead.train.sampler import micro_batch_tokens, split_into_micro_batches
from drafthead.train.target import TrainingTarget


def new_drafter(target, depth, vocab_size, draft_vocab_size):
    """Return an untrained EAGLE-3 for a target with this config."""
    config = EagleConfig(
        method="eagle3",
        depth=depth,
        hidden_size=target.hidden_size,
        vocab_size=vocab_size,
        draft_vocab_size=draft_vocab_size,
        **Eagle3.architecture(DrafterSettings(), target),
    )
    return Eagle3(config)


def micro_batches(case, taps, settings):
    """Return the case's documents, packed as the trainer would pack them."""
    tensors = case.tensors
    documents = list(map(Document, tensors["tokens"].cpu(), tensors["supervised"].cpu()))
    features = []
    for final, joined_taps in zip(tensors["final"], tensors["taps"], strict=True):
        by_layer = dict(zip(taps, joined_taps.chunk(len(taps), -1), strict=True))
        features.append(Features(final, by_layer)[:-1])
    lengths = list(map(len, documents))
    [groups] = split_into_micro_batches(range(len(documents)), lengths, 1, micro_batch_tokens(settings, case.device))
    batches = []
    for group in groups:
        batches.append(pack([documents[i] for i in group], [features[i] for i in group], case.depth, case.device))
    return batches


def prepare(case, mode):
    """Return the trained weights, and a function that runs one step."""
    head = case.target_weight("lm_head")
    vocabulary = case.tensors["vocabulary"]
    drafter = new_drafter(AutoConfig.from_pretrained(case.target), case.depth, len(head), len(vocabulary))
    drafter.tie_to_target(case.target_weight("model.embed_tokens"), head)
    drafter.vocabulary.copy_(vocabulary)
    drafter.lm_head.weight.data.copy_(head[vocabulary])
    drafter.lm_head.requires_grad_("trained head" in mode)
    settings = TrainSettings(precision=str(case.dtype).removeprefix("torch."), compile="compiled" in mode)
    teacher = Teacher(head, bias=None, scale=1, soft_cap=None)
    objective = Objective(drafter, TrainingTarget(data=None), teacher, drafter.vocabulary, settings)
    batches = micro_batches(case, drafter.config.taps, settings)
    scales = torch.ones(case.depth + 1, device=case.device) / sum(len(batch.anchors) for batch in batches)

    def step():
        with objective.compiled_or_recomputed():
            for batch in batches:
                for piece in objective.pieces(batch):
                    loss, _ = objective(piece, scales)
                    loss.backward()

    return [weight for weight in drafter.parameters() if weight.requires_grad], step


if __name__ == "__main__":
    serve(prepare)
