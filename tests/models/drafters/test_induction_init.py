"""An EAGLE-3 layer starts as induction heads."""

import torch

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.eval.acceptance.replay import rank_table
from drafthead.models.batch import Document
from drafthead.models.drafters.registry import build, configure
from drafthead.models.target.model import Target
from support import tiny
from support.twins import batch_of


def test_an_untrained_eagle3_continues_a_repeated_text_and_not_a_new_one():
    target = Target(tiny.random_model(hidden_size=128, head_dim=64, tie_word_embeddings=True), tiny.tokenizer(), "tiny")
    drafter = build(configure(DrafterSettings(), target.identity, target.layer_config))
    drafter.tie_to_target(target.embedding, target.teacher.weight)
    texts = [torch.randperm(384)[:24].tolist() for _ in range(60)]
    new = [Document.of_reply(text[:12], text[12:]) for text in texts]
    drafter.initialize(target.teacher.weight, batch_of(target, drafter, new[10:]))

    def hits(documents):
        return (rank_table(drafter, batch_of(target, drafter, documents))[:, 0] == 0).float().mean()

    assert hits([Document.of_reply(text, text) for text in texts[:10]]) > 0.8
    assert hits(new[:10]) < 0.05
