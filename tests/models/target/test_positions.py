"""A token's states follow from its own text and position, as an engine computes them, whatever shares its batch."""

import math

import pytest
import torch
from torch.testing import assert_close

from drafthead.configs.sections.target import GenerationSettings, TargetSettings
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.export.opening import open_drafter
from drafthead.models.decoding.batch import DecodingBatch
from drafthead.models.target.batching import PACKED
from drafthead.models.target.manager import TargetManager
from drafthead.models.target.model import Target, load_target
from support import tiny, twins
from support.families import FAMILIES

ORIGINAL = 16
SHORT, LONG = [1.0] * 6, [1.0 + i for i in range(6)]
TEXT = torch.randint(5, 300, (40,), generator=torch.Generator().manual_seed(0))


def long_rope(kind="phi3", positions=512, **rope):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": SHORT, "long_factor": LONG} | rope
    rope["original_max_position_embeddings"] = ORIGINAL
    sizes = {"original_max_position_embeddings": ORIGINAL, "max_position_embeddings": positions}
    return tiny.random_model(kind, initializer_range=0.2, rope_parameters=rope, num_local_experts=2, **sizes)


def wrap(model):
    return Target(model, tiny.tokenizer(), "tiny")


def with_rotation(model, factors, scale):
    """Give the model RoPE as its definition has it, with these factors at every position."""
    frequencies = 1 / (torch.tensor(factors) * 100 ** (torch.arange(0, 12, 2) / 12))

    def rotation(states, position_ids):
        angles = (position_ids[..., None] * frequencies).repeat(1, 1, 2)
        return scale * angles.cos(), scale * angles.sin()

    model.model.rotary_emb.forward = rotation
    return model


def final(model, tokens):
    return model.model(tokens[None]).last_hidden_state[0]


USUAL_SCALE = math.sqrt(1 + math.log(512 / ORIGINAL) / math.log(ORIGINAL))
SERVED = {
    "long factors": ({}, LONG, USUAL_SCALE),
    "scales of its own": ({"kind": "phimoe", "short_mscale": 1.1, "long_mscale": 1.3}, LONG, 1.3),
    "no longer than it was": ({"positions": ORIGINAL}, SHORT, 1),
}


@pytest.mark.parametrize("case", SERVED)
def test_longrope_gives_short_and_long_texts_the_factors_that_are_served(case):
    settings, factors, scale = SERVED[case]
    target, served = wrap(long_rope(**settings)), with_rotation(long_rope(**settings), factors, scale)
    documents = [TEXT[:8], TEXT, TEXT[20:32]]
    for found, document in zip(target.features_of(documents, ()), documents, strict=True):
        assert_close(found.final, final(served, document[:-1]), atol=1e-4, rtol=1e-4)
    assert target.batching is PACKED
    assert target.config.rope_parameters["short_factor"] == SHORT  # a merged target is saved with this config


def test_replies_under_longrope_are_those_that_are_served():
    """One stays short, one passes the original length as it is written, and one begins beyond it."""
    prompts = [TEXT[:length].tolist() for length in (3, 12, 30)]
    served = with_rotation(long_rope(), LONG, USUAL_SCALE)
    replies = LocalGenerator(wrap(long_rope()), GenerationSettings()).write([Request(prompt, 8) for prompt in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = served(torch.tensor([prompt + reply.tokens])).logits[0, len(prompt) - 1 : -1]
        assert reply.tokens == logits.argmax(-1).tolist()


def test_a_draft_model_with_longrope_rotates_as_a_target_does(tmp_path):
    folder = tiny.save(long_rope(), tmp_path / "model")
    imported = open_drafter(folder, str(folder))
    imported.save(tmp_path / "drafter")
    expected = final(with_rotation(long_rope(), LONG, USUAL_SCALE), TEXT[:8])
    for drafter in (imported, open_drafter(tmp_path / "drafter")):
        assert_close(final(drafter.network.lm, TEXT[:8]), expected, atol=1e-4, rtol=1e-4)


def test_what_was_made_with_the_short_factors_is_told_apart(tmp_path):
    settings = TargetSettings(model=str(tiny.save(long_rope(), tmp_path / "model")))
    manager, identity = TargetManager(settings, tmp_path), load_target(settings).identity
    assert identity.long_rope
    assert manager.files.identity().long_rope
    assert identity.compare(identity) is None
    assert "short factors" in identity.model_copy(update={"long_rope": False}).compare(identity)
    manager.embed_head.save(tmp_path, "an earlier key")
    assert manager.distrusts_cache()
    manager.save_embed_head()
    assert not manager.distrusts_cache()


def test_dynamic_scaling_does_not_follow_a_longer_text():
    """A round of speculative decoding may reach beyond the last position."""
    sizes = {"initializer_range": 0.2, "max_position_embeddings": 32}
    target = wrap(tiny.random_model(rope_parameters={"rope_type": "dynamic", "factor": 4.0}, **sizes))
    expected = final(tiny.random_model(**sizes), TEXT[:8])
    assert_close(target.features_of([TEXT[:9], TEXT], ())[0].final, expected, atol=1e-4, rtol=1e-4)


def test_llama_4s_temperature_follows_the_position_and_not_the_padding():
    target = wrap(tiny.random_model("llama4_text", initializer_range=0.2, floor_scale=4, **FAMILIES["llama4_text"]))
    batch, lengths = DecodingBatch(target, ()), (30, 2, 9)
    names = [name for name, _ in batch.add([TEXT[:length].tolist() for length in lengths])]
    for step in range(3):
        found = batch.step({name: int(TEXT[length + step]) for name, length in zip(names, lengths, strict=True)})
        alone = torch.stack([final(target.model, TEXT[: length + step + 1])[-1] for length in lengths])
        assert_close(found.final, alone, atol=1e-4, rtol=1e-4)
    prompts = [TEXT[:length].tolist() for length in lengths]
    replies = LocalGenerator(target, GenerationSettings()).write([Request(prompt, 6) for prompt in prompts])
    assert [reply.tokens for reply in replies] == [twins.greedy(target, prompt, 6) for prompt in prompts]
