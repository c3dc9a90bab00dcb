"""Targets with recurrent, convolutional and sparse layers give each text what one pass over it alone gives."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers.cache_utils import LinearAttentionLayer

from drafthead.configs.sections.target import GenerationSettings
from drafthead.configs.sections.train import LoraSettings
from drafthead.data.regenerate import local
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.errors import InputError
from drafthead.eval.decoding import decode, require_decodable
from drafthead.models.causal_lm import cache_keyword, decoder_of
from drafthead.models.decoding import hybrid_batch
from drafthead.models.decoding.batch import HEADROOM
from drafthead.models.decoding.hybrid_batch import HybridBatch, Stepping
from drafthead.models.decoding.hybrid_cache import HybridCache
from drafthead.models.decoding.hybrid_probes import continues_exactly
from drafthead.models.decoding.tree import Tree
from drafthead.models.device import process_state
from drafthead.models.target.batching import ALONE, PADDED
from drafthead.models.target.lora import Adapter, add_lora
from drafthead.models.target.model import Target
from support import tiny
from support.cuda import ON_GPU
from support.hybrids import HYBRIDS, hybrid_model, hybrid_target, mixed_model

TAPS = (1, 3)
GREEDY = GenerationSettings()
SAMPLED = GenerationSettings(temperature=1.0)
SPARSE_STEPPING = {"compressed": Stepping.MASKED, "blocks": Stepping.ALONE}
shared_target = cache(hybrid_target)


@pytest.fixture(params=HYBRIDS)
def hybrid(request):
    return shared_target(request.param)


def text(length):
    return torch.randint(3, 300, (length,), generator=torch.Generator().manual_seed(length)).tolist()


def assert_as_alone(target, features, tokens):
    assert_close(features.states(), target.features(torch.tensor(tokens), TAPS).states(), atol=1e-4, rtol=1e-4)


class KnowingDrafter:
    """Drafts a known text, with a wrong token at another depth in each round."""

    config = SimpleNamespace(taps=TAPS, depths_interact=False)

    def __init__(self, tokens):
        self.tokens = tokens
        self.num_read = 1
        self.num_rounds = 0

    def start(self, capacity):
        return None

    def extend(self, state, tokens, features):
        self.num_read += len(tokens) - 1

    def propose(self, state, tree, choose):
        drafts = self.tokens[self.num_read :][: len(tree)]
        wrong_index = self.num_rounds % 4
        self.num_rounds += 1
        return [token ^ (index == wrong_index) for index, token in enumerate(drafts)]


def test_batched_features_are_those_of_each_document_alone(hybrid):
    assert hybrid.batching is (ALONE if hybrid.identity.model in SPARSE_STEPPING else PADDED)
    documents = [text(length) for length in (40, 3, 33)]
    for features, tokens in zip(hybrid.features_of(list(map(torch.tensor, documents)), TAPS), documents, strict=True):
        assert_as_alone(hybrid, features, tokens)


def test_replies_that_join_and_leave_a_batch_keep_the_states_of_each_text_alone(hybrid, monkeypatch):
    """The first three share a prefix, and two of them a length. Later ones join beside longer and shorter texts."""
    monkeypatch.setattr(hybrid_batch, "MIN_SHARED_TOKENS", 4)
    prompts = [[*text(6), 7, 8], [*text(6), 9, 8], text(6) + text(13), text(1), text(45), text(2)]
    requests = [Request(*request) for request in zip(prompts, (3, 12, 6, 12, 4, 1), strict=True)]
    generator = LocalGenerator(hybrid, SAMPLED, batch_size=3, taps=TAPS)
    replies = dict(generator.stream(dict(enumerate(requests)), lambda _: None))
    for key, request in enumerate(requests):
        assert len(replies[key].tokens) == request.max_new_tokens
        assert_as_alone(hybrid, replies[key].features, request.prompt + replies[key].tokens)


@pytest.mark.parametrize("name", HYBRIDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_the_probes_find_the_same_in_half_precision(name, dtype):
    target = shared_target(name) if dtype == torch.float32 else hybrid_target(name, dtype)
    assert HybridBatch(target, ()).stepping is SPARSE_STEPPING.get(name, Stepping.UNMASKED)
    assert continues_exactly(target.model, target.run) == (name != "mamba1")
    require_decodable(target, None, Tree.chain(3))


def test_attention_that_reads_its_padding_is_found_however_little_it_weighs(monkeypatch):
    model = hybrid_model("conv").bfloat16()
    for layer in model.model.layers[1::2]:
        layer.self_attn.out_proj.weight.data /= 20
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
        )
    monkeypatch.setattr(hybrid_batch, "suits_layouts", lambda _: False)
    assert HybridBatch(Target(model, tiny.tokenizer(), "tiny"), ()).stepping is Stepping.ALONE


@pytest.mark.parametrize(
    ("name", "num_dropped", "is_reused"),
    [("delta", 0, True), ("compressed", 0, True), ("delta", 3, False), ("mamba1", 0, False)],
)
def test_a_next_turn_goes_on_from_the_state_only_if_it_repeats_the_whole_text(
    name, num_dropped, is_reused, monkeypatch
):
    target = shared_target(name)
    monkeypatch.setattr(local, "MIN_PREFIX_TOKENS", 4)
    pass_lengths = []
    run = target.run
    monkeypatch.setattr(
        target, "run", lambda tokens, *args, **keys: pass_lengths.append(tokens.shape[1]) or run(tokens, *args, **keys)
    )
    waiting = {0: Request(text(19), 4), 1: Request(text(30), 7)}
    replies = LocalGenerator(target, GREEDY, taps=TAPS).stream(waiting, lambda _: None)
    _, first_reply = next(replies)
    prompt = (text(19) + first_reply.tokens)[: 23 - num_dropped] + text(5)
    waiting[0] = Request(prompt, 3)
    second_reply = dict(replies)[0]
    assert (len(prompt) not in pass_lengths) == is_reused
    assert_as_alone(target, second_reply.features, prompt + second_reply.tokens)


def test_the_recurrent_state_counts_against_the_memory_of_a_batch(monkeypatch):
    target = shared_target("delta")
    state_values = 2 * (4 * 8 * 8 + 4 * (2 * 16 + 32))  # two layers' heads, and the four inputs of their convolution
    assert target.state_slots == state_values / (2 * 2 * 2 * 16)
    monkeypatch.setattr(Target, "cache_slots", lambda _: 3 * (HEADROOM + 8 + target.state_slots) - 1)
    waiting = dict.fromkeys(range(3), Request(text(6), 2))
    next(LocalGenerator(target, GREEDY).stream(waiting, lambda _: None))
    assert list(waiting) == [2]


def test_rejected_drafts_leave_no_trace(hybrid):
    request = Request(text(17), 14)
    (reply,) = LocalGenerator(hybrid, SAMPLED).write([request])
    drafter = KnowingDrafter(request.prompt + reply.tokens)
    require_decodable(hybrid, drafter, Tree.chain(3))
    rounds = list(decode(hybrid, drafter, request, Tree.chain(3), SAMPLED))
    assert [token for emitted in rounds for token in emitted] == reply.tokens
    assert list(map(len, rounds)) == [1, 1, 2, 3, 4, 1, 2]


def test_a_live_tree_is_refused(hybrid):
    with pytest.raises(InputError, match=r"cannot follow a tree.*leave out --tree"):
        require_decodable(hybrid, None, Tree.of([[0], [1]]))


def test_a_state_that_is_not_rolled_back_refuses_live_decoding(monkeypatch):
    monkeypatch.setattr(LinearAttentionLayer, "crop", lambda *_: None)
    with pytest.raises(InputError, match="cannot roll the state of delta back"):
        require_decodable(shared_target("delta"), None, Tree.chain(3))


@pytest.mark.parametrize("name", ["delta", "mamba2"])
def test_in_half_precision_a_rollback_that_misses_the_recurrent_state_is_refused(name, monkeypatch):
    target = hybrid_target(name, torch.bfloat16)
    require_decodable(target, None, Tree.chain(3))
    keep_slots = HybridCache.keep_slots

    def keep_recurrent_states(cache, *arguments):
        before = [state.clone() for state in cache.recurrent_states()]
        keep_slots(cache, *arguments)
        for state, old_state in zip(cache.recurrent_states(), before, strict=True):
            state.copy_(old_state)

    monkeypatch.setattr(HybridCache, "keep_slots", keep_recurrent_states)
    with pytest.raises(InputError, match="cannot roll the state"):
        require_decodable(target, None, Tree.chain(3))


def test_in_half_precision_a_step_that_loses_the_recurrent_state_refuses_the_target():
    def lose_state(_, __, arguments):
        if cache := arguments.get(cache_keyword(model)):
            for state in cache.recurrent_states():
                state.zero_()

    model = hybrid_model("delta").bfloat16()
    decoder_of(model).register_forward_pre_hook(lose_state, with_kwargs=True)
    with pytest.raises(InputError, match="other hidden states with transformers' cache"):
        Target(model, tiny.tokenizer(), "tiny")


def test_a_state_that_the_cache_does_not_hold_refuses_the_target():
    model = hybrid_model("conv")
    model.model.layers[1].feed_forward.register_forward_hook(lambda _, __, output: output.cumsum(1))
    with pytest.raises(InputError, match="other hidden states with transformers' cache"):
        Target(model, tiny.tokenizer(), "tiny")


@pytest.mark.parametrize("name", ["stacked", "side_by_side"])
def test_a_tap_of_hyper_connections_is_the_mean_of_the_streams(name):
    target = shared_target("compressed") if name == "stacked" else Target(mixed_model(), tiny.tokenizer(), "tiny")
    tokens = torch.tensor(text(9))
    layer_input = target.model(tokens[None, :-1], output_hidden_states=True).hidden_states[2][0]
    streams = layer_input.unbind(1) if name == "stacked" else layer_input.split(48, dim=1)
    assert len(streams) == 4
    assert_close(target.features(tokens, [2]).taps[2], sum(streams) / 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba1", "compressed"])
def test_an_adapter_acts_as_it_does_once_merged(name):
    """The first reads one weight without calling its layer, and the second has a linear layer in groups."""
    target = hybrid_target(name)
    tokens = torch.tensor([text(9)])
    original = target.run(tokens).final
    peft_model = add_lora(target.model, LoraSettings())
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.1)
    adapted = decoder_of(target.model)(input_ids=tokens).last_hidden_state.detach()
    adapter = Adapter.of(peft_model)
    peft_model.unload()
    assert not torch.allclose(adapted, original, atol=0.1)
    assert_close(target.adapted(adapter).run(tokens).final, adapted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [pytest.param("delta", marks=ON_GPU)])
def test_on_a_gpu_a_batch_and_a_rollback_give_the_states_of_each_text_alone(name):
    process_state()  # as in a run, it rules out cuDNN's attention
    target = hybrid_target(name, torch.bfloat16, "cuda")
    assert HybridBatch(target, ()).stepping is Stepping.UNMASKED
    require_decodable(target, None, Tree.chain(3))
    requests = [Request(text(length), 3) for length in (4, 9)]
    for request, reply in zip(requests, LocalGenerator(target, GREEDY, taps=()).write(requests), strict=True):
        alone = target.features(torch.tensor(request.prompt + reply.tokens), ()).final.cpu()
        assert (reply.features.final - alone).float().norm() <= 0.05 * alone.float().norm()
