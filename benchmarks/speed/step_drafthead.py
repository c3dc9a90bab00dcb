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
from drafthead.train.dataloader import Source
from drafthead.train.loss import Objective
from drafthead.train.sampler import deal, micro_batch_tokens


def new_drafter(target, depth, vocab_size, draft_vocab_size):
    sizes = {"hidden_size": target.hidden_size, "vocab_size": vocab_size, "draft_vocab_size": draft_vocab_size}
    return Eagle3(EagleConfig(method="eagle3", depth=depth, **sizes, **Eagle3.architecture(DrafterSettings(), target)))


def prepare(case, mode):
    tensors, head = case.tensors, case.target_weight("lm_head")
    drafter = new_drafter(AutoConfig.from_pretrained(case.target), case.depth, len(head), len(tensors["vocabulary"]))
    drafter.tie_to_target(case.target_weight("model.embed_tokens"), head).vocabulary.copy_(tensors["vocabulary"])
    drafter.lm_head.requires_grad_("trained head" in mode).weight.data.copy_(head[drafter.vocabulary])
    settings = TrainSettings(precision=str(case.dtype).removeprefix("torch."), compile="compiled" in mode)
    objective = Objective(drafter, Source(None), Teacher(head, None, 1, None), drafter.vocabulary, settings)
    documents = list(map(Document, tensors["tokens"].cpu(), tensors["supervised"].cpu()))
    features = [
        Features(final, dict(zip(drafter.config.taps, taps.chunk(len(drafter.config.taps), -1), strict=True)))[:-1]
        for final, taps in zip(tensors["final"], tensors["taps"], strict=True)
    ]
    lengths = list(map(len, documents))
    [groups] = deal(range(len(documents)), lengths, 1, micro_batch_tokens(settings, case.device))
    batches = [pack([documents[i] for i in own], [features[i] for i in own], case.depth, case.device) for own in groups]
    scales = torch.ones(case.depth + 1, device=case.device) / sum(len(batch.anchors) for batch in batches)

    def step():
        with objective.tuned():
            for piece in (piece for batch in batches for piece in objective.pieces(batch)):
                objective(piece, scales)[0].backward()

    return [weight for weight in drafter.parameters() if weight.requires_grad], step


if __name__ == "__main__":
    serve(prepare)
