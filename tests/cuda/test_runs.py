"""Whole runs on the CUDA code path, offline: on a simulated device, and on a real one where there is one."""

import json

import pytest
from torch.testing import assert_close

from drafthead.train import job
from drafthead.train.warm_start import plan_run
from support import tiny
from support.cuda import NEEDS_SIMULATION, ON_GPU, commands, on_gpu, simulated
from support.runs import VARIANTS, last_weights, metrics

pytestmark = pytest.mark.slow

FLOAT32 = ["target.dtype=float32", "train.precision=float32"]
SHORT = ["data.max_samples=12", "train.max_steps=5", "eval.trees=[]", "eval.max_new_tokens=8"]
METHODS = VARIANTS | {"joint": [*VARIANTS["joint"], "train.joint.max_kl=9", "train.joint.min_agreement=0"]}
PROMPT = tiny.prompts(1, seed=5)[0]
SIMULATED_AND_REAL = pytest.mark.parametrize(
    "launch", [pytest.param(simulated, marks=NEEDS_SIMULATION), pytest.param(on_gpu, marks=ON_GPU)]
)


@pytest.fixture
def arguments(recipe_file, completed, tmp_path):
    """Give the arguments of a short run into a folder of this name."""
    return lambda name, *overrides: [recipe_file, *SHORT, *completed(overrides), f"output={tmp_path / name}"]


@pytest.fixture
def losses_on_cpu(recipe, tmp_path):
    def train(*overrides):
        job.train(plan_run(recipe(*SHORT, *overrides)))
        return losses(tmp_path / "run")

    return train


def losses(output):
    return [line["loss"] for line in metrics(output)]


@SIMULATED_AND_REAL
@pytest.mark.parametrize("name", METHODS)
def test_every_method_resumes_exports_decodes_and_has_the_cpus_losses(
    launch, name, arguments, losses_on_cpu, cli, tmp_path
):
    overrides = [*METHODS[name], *FLOAT32]
    run, decoding = ["run", *arguments("cuda", *overrides)], ["generate", tmp_path / "cuda", PROMPT]
    _, resumed, decoded = commands(launch, ["kill=5", *run], run, decoding)
    assert "Resuming after step 3" in resumed.err
    assert (tmp_path / "cuda/export/vllm/config.json").exists()
    assert losses(tmp_path / "cuda") == pytest.approx(
        losses_on_cpu(*overrides), rel=1e-5 if launch is simulated else 1e-2
    )
    assert decoded.out == cli(*decoding).out != ""


@SIMULATED_AND_REAL
def test_the_defaults_use_fused_kernels_and_learn_as_float32_does(
    launch, arguments, losses_on_cpu, model_folder, tmp_path
):
    """The default is bfloat16, in which heads of 16 suit the kernel.

    A target may word a reply differently in bfloat16, so the comparison with float32 is on answers that are given.
    """
    target = f"target.model={model_folder('wide heads', lambda: tiny.learnt_model(head_dim=16))}"
    source = tiny.write_jsonl(tmp_path / "answers.jsonl", tiny.answered_prompts(40, seed=2))
    answers = [f"data.sources={source}", "data.regenerate=false"]
    defaults = [target, "train.precision=auto"]
    live, cached, _, decoded = commands(
        launch,
        ["run", *arguments("live", *defaults, "data.features=live", "eval.accelerator=null")],
        ["train", *arguments("cached", *defaults, "data.features=cached")],
        ["train", *arguments("given", *defaults, "data.features=live", *answers)],
        ["generate", tmp_path / "live", PROMPT, "--temperature", 1, "--tree", 4],
        HF_DEACTIVATE_ASYNC_LOAD="1",  # it loads as on a Mac
    )
    assert losses(tmp_path / "given") == pytest.approx(losses_on_cpu(target, *answers), rel=0.03)
    assert losses(tmp_path / "cached") == pytest.approx(losses(tmp_path / "live"), rel=0.03)
    assert decoded.out
    if launch is simulated:
        assert live.flash > 0
        assert cached.overlapped_bytes > 5 * live.overlapped_bytes > 0
        assert live.threads == cached.threads == ["MainThread"]


@SIMULATED_AND_REAL
def test_block_drafters_learn_in_bfloat16_as_in_float32(launch, arguments, recipe, model_folder, tmp_path):
    target = f"target.model={model_folder('wide heads', lambda: tiny.learnt_model(head_dim=16))}"
    source = tiny.write_jsonl(tmp_path / "answers.jsonl", tiny.answered_prompts(40, seed=2))
    common = [target, f"data.sources={source}", "data.regenerate=false", "data.validation_samples=2"]
    cases = {
        "dflash": ["data.features=cached", "drafter.window=8", "drafter.anchors=4"],
        "dflash2": ["data.features=live", "train.activation_checkpointing=true"],
        "dspark": ["data.features=live", "train.loss=tv"],
    }
    overrides = {method: [*VARIANTS[method], *common, *own] for method, own in cases.items()}
    commands(launch, *(["train", *arguments(method, *overrides[method], "train.precision=auto")] for method in cases))
    for method in cases:
        on_cpu = tmp_path / f"{method} on the CPU"
        job.train(plan_run(recipe(*SHORT, *overrides[method], f"output={on_cpu}")))
        assert losses(tmp_path / method) == pytest.approx(losses(on_cpu), rel=0.03), method
        assert losses(tmp_path / method) != losses(on_cpu), method


@NEEDS_SIMULATION
def test_a_killed_run_resumes_exactly(arguments, tmp_path):
    calm, killed = (["train", *arguments(name, "train.precision=auto")] for name in ("calm", "killed"))
    commands(simulated, calm, ["kill=5", *killed], killed)
    assert_close(last_weights(tmp_path / "killed"), last_weights(tmp_path / "calm"), atol=0, rtol=0)


@NEEDS_SIMULATION
@pytest.mark.parametrize(
    ("name", "device_map"),
    [("joint", "auto"), ("joint", json.dumps({"": 1})), ("eagle3", "auto")],
    ids=["joint", "joint on the second", "eagle3"],
)
def test_a_target_on_two_devices_has_the_cpus_losses(name, device_map, arguments, losses_on_cpu, tmp_path):
    overrides = [*METHODS[name], *FLOAT32, "data.features=live"]
    run = ["run", *arguments("cuda", *overrides, f"target.device_map={device_map}")]
    _, resumed = commands(simulated, ["kill=5", *run], run, devices=2)
    assert {"cuda:0", "cuda:1"} <= set(resumed.devices)
    assert (tmp_path / "cuda/export/vllm/config.json").exists()
    assert losses(tmp_path / "cuda") == pytest.approx(losses_on_cpu(*overrides), rel=1e-5)


@NEEDS_SIMULATION
def test_a_stopped_data_stage_writes_only_the_missing_shards(arguments, tmp_path):
    data = ["data", *arguments("run", *FLOAT32, "data.batch_size=2", "data.features=live")]
    (whole,) = commands(simulated, data)
    tokens = (missing := tmp_path / "run/data/train-00003.json").with_suffix(".safetensors").read_bytes()
    missing.unlink()
    (resumed,) = commands(simulated, data)
    assert missing.with_suffix(".safetensors").read_bytes() == tokens
    assert resumed.launches < whole.launches / 3
