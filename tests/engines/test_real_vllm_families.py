"""Real vLLM bears out what its tables cannot show, on tiny targets. Run it with `make test-vllm`."""

import sys
from types import SimpleNamespace

import pytest
import torch
from engines import vllm_server
from torch.testing import assert_close

from drafthead.cli.pipeline import run
from drafthead.configs.engines.vllm import TAPPED_ON_BACKEND, VLLM
from drafthead.configs.engines.vllm_releases import releases
from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.tokenization import Chat
from drafthead.data.reader import read_conversations
from support import tiny, twins

pytestmark = vllm_server.NEEDS_VLLM

NEWEST = VLLM.versions[0]
MAX_TOKENS = 20
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "head_dim": 32}  # vLLM's CPU attention has no smaller head
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
FAMILIES = {
    "cohere": {},
    "cohere2": WINDOWS,
    "gemma": {},
    "gemma2": WINDOWS | {"query_pre_attn_scalar": 32},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 32, "rope_parameters": ...},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128},
    "qwen3": {},
}
ON_BACKEND = ["cohere", "cohere2", "gemma2", "gemma3_text", "mixtral"]
CASES = {
    **{family: (family, ["drafter.method=eagle3"]) for family in [*ON_BACKEND, "gemma"]},
    "scaled": ("gemma", ["drafter.method=eagle", "export.vllm.version=0.32"]),  # the newest would refuse it
    "short": ("qwen3", ["drafter.method=draft_model", "drafter.init={short_draft}"]),
}


@pytest.fixture(scope="module")
def served(model_folder, recipe_file, tmp_path_factory):
    """Give, for a case, what drafthead expects of its export and what vLLM made of it."""
    if VLLM.parse_version(vllm_server.version()) != NEWEST:
        pytest.skip(f"these facts are about vLLM {NEWEST}")
    folder = tmp_path_factory.mktemp("served")
    short_draft = model_folder("short", lambda: tiny.small_model("qwen3", head_dim=32, max_position_embeddings=64))
    cases = {}
    for name, (family, settings) in CASES.items():
        target = model_folder(f"wide-{family}", lambda kind=family: tiny.learnt_model(kind, **SIZES | FAMILIES[kind]))
        overrides = [setting.format(short_draft=short_draft) for setting in settings]
        overrides += [f"target.model={target}", f"output={folder / name}", "eval.trees=[]"]
        overrides += ["data.max_samples=80", "data.held_out_samples=8", "train.epochs=4", "train.learning_rate=0.005"]
        cases[name] = expected(run(load_recipe(recipe_file, overrides)), folder / name)
    result_of = vllm_server.run_in_forks("vllm_families_runner.py", cases, folder)

    def both(name):
        ours = SimpleNamespace(**cases[name])
        theirs = SimpleNamespace(**result_of(name))
        print(f"vLLM {NEWEST} | {name} | rounds {theirs.rounds}, ours {ours.rounds}")
        assert theirs.replies == ours.replies
        assert ours.acceptance_length > 1.15
        return ours, theirs

    return both


def expected(result, output):
    target = result.drafter.load_target()
    chat = Chat(target, GenerationSettings())
    prompts = [
        list(map(int, chat.request(prompt.opening, tools="", max_new_tokens=0, max_length=sys.maxsize).prompt))
        for prompt in read_conversations(output / "data/held_out.jsonl")
    ]
    at_depth_3 = result.evaluation.by_depth[2]
    states = target.model(torch.tensor(prompts[:1]), output_hidden_states=True).hidden_states
    return {
        "command": result.exports[0].serve_command,
        "prompts": prompts,
        "max_tokens": MAX_TOKENS,
        "replies": [twins.generated(target, prompt, MAX_TOKENS) for prompt in prompts],
        "taps": [states[tap][0].tolist() for tap in result.drafter.network.config.taps],
        "next_embeddings": target.embedding[prompts[0][1:]].tolist(),
        "rounds": at_depth_3.rounds,
        "acceptance_length": at_depth_3.acceptance_length,
    }


def test_every_architecture_that_is_moved_to_the_backend_is_run_here():
    assert sorted(map(releases()[0].architecture_of, ON_BACKEND)) == sorted(TAPPED_ON_BACKEND[NEWEST])


@pytest.mark.parametrize("family", [*ON_BACKEND, "gemma"])
def test_the_transformers_backend_gives_eagle3_its_taps(served, family):
    ours, theirs = served(family)
    assert ("--model-impl transformers" in ours.command) == (family in ON_BACKEND)
    assert_close(torch.tensor(theirs.fc_input), torch.cat(list(torch.tensor(ours.taps)), dim=1), atol=1e-4, rtol=1e-4)
    assert theirs.rounds == ours.rounds


def test_the_transformers_backend_lends_eagle1_a_scaled_embedding_without_an_error(served):
    ours, theirs = served("scaled")
    width = SIZES["hidden_size"]
    assert_close(torch.tensor(theirs.fc_input)[:-1, :width], width**0.5 * torch.tensor(ours.next_embeddings))


def test_a_draft_model_with_fewer_positions_leaves_the_servers_limit_as_it_is(served):
    ours, theirs = served("short")
    assert theirs.length == 512
    assert theirs.rounds == ours.rounds
