"""Real vLLM serves our exports, started by their own commands. Run it with `make test-vllm`."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib import request

import pytest
import yaml

from drafthead.cli.pipeline import run
from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.tokenization import Chat
from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
from drafthead.models.drafters.eagle3 import Eagle3
from support import tiny, twins
from support.runs import ROOT, free_port

VLLM = os.environ.get("DRAFTHEAD_VLLM")
pytestmark = [pytest.mark.outside, pytest.mark.skipif(not VLLM, reason="run `make test-vllm`")]

RUNS = ROOT / "runs/test-vllm"  # kept, as training takes most of the time
SMALL_AND_EXACT = (
    "--dtype float32 --enforce-eager --max-model-len 512 --max-num-seqs 24 --kv-cache-memory-bytes 1000000000"
)
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "HF_HUB_DISABLE_TELEMETRY": "1"}
LOOPBACK = request.build_opener(request.ProxyHandler({}))
PLAIN_REPLIES = {}  # they are the same for every method, and slow to write


def call(url, body=None):
    message = request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with LOOPBACK.open(message, timeout=1800) as answer:
        return answer.read().decode()


@contextmanager
def serving(command, log):
    port = free_port()
    words = [VLLM, *shlex.split(command)[1:], *SMALL_AND_EXACT.split(), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        server = subprocess.Popen(
            words, env=os.environ | ENVIRONMENT, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 900
        healthy = None
        while healthy is None:
            assert server.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(1)
            with suppress(OSError):
                healthy = call(f"http://127.0.0.1:{port}/health")
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # its own group, with the workers that it started
        server.wait()


@pytest.fixture(scope="module")
def version():
    printed = subprocess.run([VLLM, "--version"], capture_output=True, text=True, check=True).stdout
    return printed.split()[-1]


def compare(result, prompts, max_new_tokens, version, tmp_path):
    """Returns by how much vLLM's acceptance length exceeds ours, once text and rounds have proved equal."""
    (export,) = result.exports
    evaluation = result.evaluation
    target = result.drafter.load_target()
    depth = json.loads(shlex.split(export.serve_command)[-1])["num_speculative_tokens"]
    ours = evaluation.by_depth[depth - 1]
    if evaluation.method == "medusa" and tuple(map(int, version.split(".")[:2])) > (0, 32):
        pytest.skip(f"vLLM {version} has no Medusa")

    def answer(prompt):
        messages = [message._asdict() for message in prompt.opening]
        body = {"messages": messages, "temperature": 0, "max_tokens": max_new_tokens, "return_token_ids": True}
        return json.loads(call(f"{url}/v1/chat/completions", body))["choices"][0]["token_ids"]

    with serving(export.serve_command, tmp_path / "vllm.log") as url, ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(answer, prompts))
        metrics = call(f"{url}/metrics")

    # By the names and the label that the card's alert uses.
    card = (export.folder / "README.md").read_text()

    def counted(name, is_pattern, model):
        model = json.loads(model) if is_pattern else re.escape(json.loads(model))
        return float(re.search(rf'^{name}\{{.*model_name="(?:{model})".*\}} (?P<count>\S+)$', metrics, re.M)["count"])

    rule = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card, re.DOTALL)[1])["groups"][0]["rules"][0]["expr"]
    accepted, rounds = (counted(*counter) for counter in re.findall(r"rate\((\S+?)\{model_name=(~?)(\S+),", rule))
    theirs = 1 + accepted / rounds
    excess = theirs / ours.acceptance_length - 1
    print(
        f"vLLM {version} | {evaluation.method} at depth {ours.depth} | {len(prompts)} prompts | "
        f"rounds {rounds:.0f}, ours {ours.rounds} | "
        f"acceptance length {theirs:.4f}, ours {ours.acceptance_length:.4f} ({excess:+.2%})"
    )
    chat = Chat(target, GenerationSettings())
    for prompt, reply in zip(prompts, replies, strict=True):
        key = (evaluation.target, result.drafter.record.adapter, prompt.opening)
        if key not in PLAIN_REPLIES:
            tokens = chat.request(prompt.opening, tools="", max_new_tokens=0, max_length=sys.maxsize).prompt
            PLAIN_REPLIES[key] = twins.generated(target, tokens, max_new_tokens)
        assert reply == PLAIN_REPLIES[key]
    assert rounds == ours.rounds
    assert ours.acceptance_length > 1.15
    return excess


@pytest.mark.parametrize("method", ["eagle", "eagle3", "medusa"], indirect=True)
def test_the_quickstarts_drafters(method, version, tmp_path):
    prompts = read_conversations(EVALUATION_PROMPTS)[:24]
    output = RUNS / method
    if not output.exists():
        for other in RUNS.glob("*/drafter"):  # the target's answers serve every method
            shutil.copytree(other.parent / "data", output / "data", dirs_exist_ok=True)
            shutil.copy(other.parent / "recipe.yaml", output)
    overrides = [f"drafter.method={method}", "eval.limit=24", "tracking.wandb=off", f"output={output}"]
    result = run(load_recipe("quickstart", [*overrides, "export.vllm.depth=3"]), force=True)
    assert 0 <= compare(result, prompts, 128, version, tmp_path) < 0.01


def test_a_real_draft_model(version, tmp_path):
    prompts = read_conversations(EVALUATION_PROMPTS)[:8]
    overrides = ["target.model=HuggingFaceTB/SmolLM2-360M-Instruct", "drafter.init=HuggingFaceTB/SmolLM2-135M-Instruct"]
    overrides += ["data.max_samples=8", "data.validation_samples=0", "data.max_new_tokens=32", "train.max_steps=2"]
    overrides += ["drafter.vocab_size=null", "eval.limit=8", "eval.max_new_tokens=64", "tracking.wandb=off"]
    result = run(
        load_recipe("quickstart", [*overrides, "export.vllm.depth=3", f"output={RUNS / 'draft_model'}"]), force=True
    )
    assert 0 <= compare(result, prompts, 64, version, tmp_path) < 0.05


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    model = tiny.learnt_model("qwen3", hidden_size=64, head_dim=32, tie_word_embeddings=False)
    return tiny.save(model, tmp_path_factory.mktemp("qwen3"))


def on_qwen3(qwen3, recipe, method, version, tmp_path_factory, *more):
    folder = tmp_path_factory.mktemp("served")  # not named after the test, whose name holds a method's
    overrides = [f"target.model={qwen3}", f"drafter.method={method}", "data.max_samples=80", "train.epochs=4"]
    overrides += ["train.learning_rate=0.005", "data.held_out_samples=20", f"output={folder}"]
    result = run(recipe(*overrides, *more))
    # Its replies are short, so the drafts that vLLM counts past their ends weigh more.
    assert compare(result, read_conversations(folder / "data/held_out.jsonl"), 20, version, folder) >= 0


def test_a_tiny_qwen3(qwen3, recipe, method, version, tmp_path_factory):
    start = []
    if method == "draft_model":  # vLLM's CPU attention has no smaller head
        start = [f"drafter.init={tiny.save(tiny.small_model('qwen3', head_dim=32), tmp_path_factory.mktemp('small'))}"]
    on_qwen3(qwen3, recipe, method, version, tmp_path_factory, *start)


@pytest.mark.parametrize(("method", "depth"), [("medusa", 2), ("eagle3", 5)], indirect=["method"])
def test_another_depth_than_the_trained_one(qwen3, recipe, method, depth, version, tmp_path_factory):
    on_qwen3(qwen3, recipe, method, version, tmp_path_factory, f"export.vllm.depth={depth}")


def test_joint_medusa_with_its_merged_target(qwen3, recipe, version, tmp_path_factory):
    joint = "train.joint={rank: 4, head_weight: 1, learning_rate: 0.005, max_kl: 99, min_agreement: 0}"
    on_qwen3(qwen3, recipe, "medusa", version, tmp_path_factory, joint)


def test_the_switches_that_imported_drafters_have(qwen3, recipe, version, tmp_path_factory, monkeypatch):
    switches = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output", "qk_norm")
    plain = Eagle3.architecture

    def with_switches(settings, target):
        return plain(settings, target) | {"switches": switches, "window": 6}

    monkeypatch.setattr(Eagle3, "architecture", with_switches)
    on_qwen3(qwen3, recipe, "eagle3", version, tmp_path_factory, "drafter.taps=[1, 3]")
