"""A block drafter's round is one pass, which is priced and timed as the work that it does."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen3Config

from drafthead.configs.accelerators import ACCELERATORS
from drafthead.configs.engines.cache_format import CacheFormat
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.eval.decoding import likeliest
from drafthead.eval.speedup.cost_model import Pass
from drafthead.eval.speedup.roofline import BANDWIDTH_SHARE, SIDE_STEP_SECONDS, Roofline
from drafthead.models.costs.sizes import served_drafter_size
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.registry import build, network_class

H100 = ACCELERATORS["H100"]
QWEN3_8B = Qwen3Config(
    hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8, vocab_size=151936
)
ONE_DEVICE = CacheFormat()


def large_drafter(method, **keys):
    network = network_class(method)
    fields = network.architecture(DrafterSettings(method=method, **keys), QWEN3_8B)
    sizes = {"hidden_size": 4096, "vocab_size": 151936, "draft_vocab_size": 151936}
    with torch.device("meta"):
        embedding = torch.empty(151936, 4096)
        return build(network.config_class(method=method, depth=7, **sizes, **fields)).tie_to_target(
            embedding, embedding
        )


def round_seconds(drafter, depth, num_verified=3, context_length=512, cache_format=ONE_DEVICE):
    size = served_drafter_size(drafter, reduced_head=False)
    (draft_pass,) = drafter.passes(Tree.chain(depth), num_verified)
    forward = Pass.of_drafter(draft_pass, num_sequences=1, context_length=context_length)
    return Roofline(H100, size, size, context_length, cache_format).seconds([forward])[forward]


@pytest.mark.parametrize("method", ["dflash", "dflash2"])
def test_a_deeper_block_costs_a_lone_request_next_to_nothing(method):
    drafter = large_drafter(method)
    assert round_seconds(drafter, 7) == pytest.approx(round_seconds(drafter, 1), rel=0.001)


@pytest.mark.parametrize("degree", [1, 4])
def test_every_device_reads_the_markov_table_once_for_each_depth(degree):
    drafter = large_drafter("dspark")
    shallow, deep = (round_seconds(drafter, depth, cache_format=CacheFormat(degree=degree)) for depth in (3, 7))
    table_seconds = 2 * 151936 * 256 / (BANDWIDTH_SHARE * H100.bandwidth)
    assert deep - shallow == pytest.approx(4 * (table_seconds + SIDE_STEP_SECONDS), rel=0.01)


def test_a_prompt_costs_only_its_keys_and_values():
    drafter = large_drafter("dflash")
    added = round_seconds(drafter, 1, 8000, context_length=0) - round_seconds(drafter, 1, 4000, context_length=0)
    weights_per_row = 5 * 4096 * 4096 + 5 * 2 * 1024 * 4096
    assert added == pytest.approx(2 * 4000 * weights_per_row / (0.6 * H100.flops))


def test_every_layer_has_a_cache_which_a_window_bounds():
    def held_bytes(tokens, **keys):
        return served_drafter_size(large_drafter("dflash", **keys), reduced_head=False).cache.held_bytes(
            tokens, ONE_DEVICE
        )

    assert held_bytes(30_000) == 30_000 * 5 * 2 * 1024 * 2
    assert held_bytes(30_000, window=2048) == held_bytes(2048)


def matrix_flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm]


@pytest.mark.parametrize("any_drafter", ["dflash", "dflash2", "dspark"], indirect=True)
@torch.no_grad()
def test_a_rehearsal_and_the_estimate_do_the_products_of_a_real_round(target, any_drafter):
    tokens = torch.tensor([5, 6, 7, 8, 9])
    features = target.features(tokens, any_drafter.config.taps)
    real = matrix_flops(lambda: real_round(any_drafter, tokens, features))

    (draft_pass,) = any_drafter.passes(Tree.chain(2), num_verified=4)
    rehearsal = any_drafter.rehearse(draft_pass, torch.full((3, draft_pass.num_tokens), 5), features, 0, KVCache())
    assert matrix_flops(rehearsal) == 3 * real

    size = served_drafter_size(any_drafter, reduced_head=False)
    products = draft_pass.num_tokens * size.body + draft_pass.num_scored * size.head
    products += sum(step.num_tokens * step.num_weights for step in draft_pass.side_steps)
    assert 2 * products == pytest.approx(real, rel=0.05)  # norms, and the pairs that only an engine's selector scores


def real_round(drafter, tokens, features):
    state = drafter.start()
    drafter.extend(state, tokens, features)
    drafter.propose(state, Tree.chain(2), likeliest)
