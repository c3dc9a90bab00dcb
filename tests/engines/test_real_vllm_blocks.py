"""Real vLLM runs the block drafters by their exports' own commands. Run it with `make test-vllm`.

DRAFTHEAD_BLOCK_RUNS may name a folder with the finished runs `dflash`, `dflash2` and `dspark`, of depth 4 or more, for
one target. It is only read. Without it they are trained for SmolLM2-135M-Instruct, once.
"""

import os
import shutil
from functools import cache
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from engines import vllm_server
from engines.test_real_vllm import RUNS, Trial, tiny_prompts

from drafthead.cli.pipeline import run
from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.block_config import Visibility
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.drafters.registry import build
from drafthead.models.target.model import load_target
from support import tiny, twins
from support.random_drafter import IMPORTED_BLOCK_DRAFTERS, layered_eagle3, random_drafter

pytestmark = vllm_server.NEEDS_VLLM

GIVEN_RUNS = os.environ.get("DRAFTHEAD_BLOCK_RUNS")
NUM_PROMPTS = 4
MAX_TOKENS = 32
# Each case's method, with its depth and its window where they are not the trained ones.
TRAINED = {
    "dflash": ("dflash", None, None),
    "dflash2": ("dflash2", None, None),
    "dspark": ("dspark", None, None),
    "dspark-shallower": ("dspark", 3, None),
    "dflash2-shallower-with-a-window": ("dflash2", 4, 16),
}
RANDOM = {f"imported-{method}": method for method in [*IMPORTED_BLOCK_DRAFTERS, "eagle3"]}


@cache
def trained_drafter(method):
    if GIVEN_RUNS:
        return open_drafter(Path(GIVEN_RUNS) / method)
    output = RUNS / method
    if not output.exists():
        for other in RUNS.glob("*/drafter"):  # the target's answers serve every method
            shutil.copytree(other.parent / "data", output / "data", dirs_exist_ok=True)
            shutil.copy(other.parent / "recipe.yaml", output)
    overrides = [f"drafter={{method: {method}, depth: 7}}", "eval={limit: 4, max_new_tokens: 16, trees: []}"]
    overrides += ["train.epochs=1", "tracking.wandb=off", f"output={output}"]
    return run(load_recipe("quickstart", overrides), force=True).drafter


def with_window(drafter, window):
    """Return a drafter with the same weights, whose layers all have this window."""
    config = drafter.network.config
    network = build(config.model_copy(update={"visibility": (Visibility(window),) * config.layers}))
    network.load_state_dict(drafter.network.state_dict())
    return TrainedDrafter(network.eval(), drafter.record)


def trained_trial(name):
    method, depth, window = TRAINED[name]
    drafter = with_window(trained_drafter(method), window) if window else trained_drafter(method)
    prompts = read_conversations(EVALUATION_PROMPTS)[::12][:NUM_PROMPTS]
    return Trial(name, drafter, prompts, MAX_TOKENS, depth or drafter.network.config.depth)


def random_trial(name, model_folder):
    sizes = {"hidden_size": 64, "head_dim": 32, "initializer_range": 0.2}  # vLLM's CPU attention has no smaller head
    target = load_target(TargetSettings(model=str(model_folder("wide", lambda: tiny.random_model("qwen3", **sizes)))))
    method = RANDOM[name]
    if method == "eagle3":
        drafter = layered_eagle3(target, num_layers=3)
    else:
        drafter = random_drafter(method, target, **IMPORTED_BLOCK_DRAFTERS[method])
    return Trial(name, drafter, tiny_prompts(2), max_tokens=10)


@pytest.fixture(scope="module")
def served(request, model_folder, tmp_path_factory):
    """Give, for each case that was selected, its trial and what vLLM made of it. All prompts are in one batch."""
    folder = tmp_path_factory.mktemp("served")
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    trials = {name: trained_trial(name) if name in TRAINED else random_trial(name, model_folder) for name in names}
    cases = {}
    for name, trial in trials.items():
        settings = ExportSettings(vllm={"version": vllm_server.version(), "depth": trial.depth})
        cases[name] = {
            "command": export_drafter(trial.drafter, "vllm", folder / name, settings=settings).serve_command,
            "prompts": [list(map(int, trial.tokens(prompt))) for prompt in trial.prompts],
            "max_tokens": trial.max_tokens,
        }
    result_of = vllm_server.run_in_forks("vllm_blocks_runner.py", cases, folder)
    return lambda name: (trials.pop(name), result_of(name))


@torch.no_grad()
def compared_drafts(trial, result):
    """Yield vLLM's drafts and ours for each round of each reply."""
    network = trial.drafter.network
    for prompt, reply, rounds in zip(trial.prompts, result["replies"], result["drafts"], strict=True):
        opening = list(map(int, trial.tokens(prompt)))
        features = trial.target.features(torch.tensor(opening + reply), network.config.taps)
        counts, drafts = zip(*rounds, strict=True)
        for num_written, theirs in zip(accumulate(counts), drafts, strict=True):
            if num_written < len(reply):  # vLLM also drafts past the end
                text = opening + reply[:num_written]
                yield theirs, twins.first_drafts(network, text, features[: len(text) - 1], Tree.chain(trial.depth))


def assert_same_drafts_text_and_rounds(trial, result):
    ours = trial.evaluation()
    pairs = list(compared_drafts(trial, result))
    trial.report(
        f"{len(trial.prompts)} prompts",
        f"equal drafts in {sum(theirs == own for theirs, own in pairs)} of {len(pairs)} rounds",
        f"rounds {result['rounds']}, {ours.rounds} by eval",
        f"acceptance length {ours.acceptance_length:.3f} by eval",
    )
    assert result["replies"] == trial.plain_replies
    assert [theirs for theirs, _ in pairs] == [own for _, own in pairs]
    assert len({tuple(own) for _, own in pairs}) > 5  # else they would not show what the drafter was given
    assert len(pairs) == ours.rounds
    assert result["rounds"] == ours.rounds
    assert result["length"] == trial.target.max_positions  # a drafter must not shorten it


@pytest.mark.real_model
@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_drafter(served, name):
    assert_same_drafts_text_and_rounds(*served(name))


@pytest.mark.parametrize("name", RANDOM)
def test_the_traits_that_imported_drafters_have(served, name):
    assert_same_drafts_text_and_rounds(*served(name))
