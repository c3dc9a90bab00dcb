"""Texts that share a pass or a batch of the target get what each gets alone, on the CPU and on a GPU."""

import pytest
import torch

from drafthead.models.decoding.batch import Continued, DecodingBatch
from drafthead.models.device import process_state
from drafthead.models.target.batching import PACKED, PADDED
from drafthead.models.target.model import Target
from support import tiny
from support.cuda import ON_GPU
from support.families import FAMILIES

TAPS = [0, 2]
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 16}
MORE_FAMILIES = {
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "rope_parameters": {"rope_type": "default"}, **EXPERTS},
    "qwen3_moe": {"moe_intermediate_size": 16, "num_experts": 2, **EXPERTS},
    "bloom": {"head_dim": ...},
}
# These cap their scores, attend in chunks, bias by distance, and cut their own masks.
NOT_PACKED = {"gemma2", "llama4_text", "bloom", "gemma4_text"}
ON_A_GPU = {"llama": {"head_dim": 16}, "mistral": {"head_dim": 16, "sliding_window": 5}}
ON_A_GPU["gpt_oss"] = MORE_FAMILIES["gpt_oss"] | {"experts_implementation": "batched_mm"}
CASES = [("cpu", torch.float32, family, sizes) for family, sizes in (FAMILIES | MORE_FAMILIES).items()]
CASES = [pytest.param(case, id=case[2]) for case in CASES]
CASES += [
    pytest.param(("cuda", torch.bfloat16, *case), id=f"cuda-{case[0]}", marks=ON_GPU) for case in ON_A_GPU.items()
]


@pytest.fixture(params=CASES)
def any_target(request):
    device, dtype, family, sizes = request.param
    process_state()  # as in a run, it rules out cuDNN's attention
    model = tiny.random_model(family, initializer_range=0.1, **sizes)
    return Target(model.to(device, dtype), tiny.tokenizer(), "tiny")


def texts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(300, (length,), generator=generator) for length in lengths]


def assert_same(found, expected):
    limit = 1e-4 if expected.final.dtype == torch.float32 else 0.05
    for ours, plain in zip(found.states(), expected.states(), strict=True):
        assert ours.shape == plain.shape
        assert (ours - plain).float().norm() <= limit * plain.float().norm()


def test_documents_share_a_pass_and_see_nothing_of_each_other(any_target):
    documents = texts(20, 3, 17, 9, 2, 19)
    assert any_target.batching is (PADDED if any_target.config.model_type in NOT_PACKED else PACKED)
    for found, document in zip(any_target.features_of(documents, TAPS), documents, strict=True):
        assert_same(found, any_target.features(document, TAPS))


def test_a_text_that_takes_a_freed_row_is_decoded_as_if_alone(any_target):
    """The third text is longer than all before it, and the fourth takes a row that held more than it has."""
    batch, waiting, running = DecodingBatch(any_target, TAPS), texts(9, 30, 24, 14), {}
    assert batch.masked == (any_target.config.model_type in NOT_PACKED)
    prompt_lengths = iter([4, 6, 18, 2])
    while waiting or running:
        joining = [(waiting.pop(0), next(prompt_lengths)) for _ in range(min(2 - len(running), len(waiting)))]
        if joining:
            added = batch.add([text[:length].tolist() for text, length in joining])
            running |= {name: text for (name, _), text in zip(added, joining, strict=True)}
        found = batch.step({name: int(text[length]) for name, (text, length) in running.items()})
        for row, (name, (text, length)) in enumerate(list(running.items())):
            assert_same(found[row], any_target.run(text[None, : length + 1], TAPS)[0, -1])
            running[name] = text, length + 1
            if length + 1 == len(text):
                batch.release(name)
                del running[name]


def test_a_text_that_goes_on_from_an_earlier_ones_cache_is_decoded_as_if_alone(any_target):
    batch, (text, longer) = DecodingBatch(any_target, TAPS), texts(22, 15)
    other, earlier = (name for name, _ in batch.add([longer.tolist(), [*text[:9].tolist(), 7, 8]]))
    start = batch.start_of(earlier, 9)
    batch.release(earlier)
    ((name, rest),) = batch.add([], [Continued(start, text[9:-1].tolist())])
    alone = any_target.run(text[None], TAPS)[0]
    assert_same(rest, alone[9:-1])
    assert_same(batch.step({other: 5, name: int(text[-1])})[1], alone[-1])


def test_a_layer_that_mixes_neighbours_is_found_by_the_probe_and_never_packed():
    """It stands for a recurrent or convolutional layer."""
    model = tiny.random_model(initializer_range=0.1)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    target, documents = Target(model, tiny.tokenizer(), "tiny"), texts(12, 11, 5)
    assert target.batching is PADDED
    for found, document in zip(target.features_of(documents, TAPS), documents, strict=True):
        assert_same(found, target.features(document, TAPS))
