"""Starts a real vLLM by an export's own command, and talks to it on the loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from urllib import request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.runs import free_port

VLLM = os.environ.get("DRAFTHEAD_VLLM")
NEEDS_VLLM = [pytest.mark.outside, pytest.mark.skipif(not VLLM, reason="run `make test-vllm`")]

ROUNDS = "vllm:spec_decode_num_drafts_total"
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
STEPS = "vllm:iteration_tokens_total_count"

SMALL = "--enforce-eager --max-num-seqs 24 --kv-cache-memory-bytes 1000000000"
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # on a CPU it saves one process, and so a third of the start
    "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc, /pause and /resume
}
LOOPBACK = request.build_opener(request.ProxyHandler({}))


def python():
    """Return the Python of the vLLM under test."""
    return Path(shutil.which(VLLM)).absolute().with_name("python")


@cache
def version():
    """Return the version of the vLLM under test, without a suffix such as +cpu."""
    code = "import importlib.metadata as m; print(m.version('vllm'))"
    printed = subprocess.run([python(), "-c", code], capture_output=True, text=True, check=True).stdout
    return printed.strip().partition("+")[0]


def run_in_forks(runner, cases, folder):
    """Run a script that is built on `vllm_forks`, and return a function that gives the result of a case by its name."""
    (folder / "cases.json").write_text(json.dumps(cases))
    log = folder / "vllm.log"
    command = [python(), Path(__file__).with_name(runner), folder]
    with log.open("w") as output:
        environment = os.environ | ENVIRONMENT | {"HF_HUB_OFFLINE": "1"}
        subprocess.run(command, env=environment, stdout=output, stderr=output, check=True)

    def result_of(name):
        assert (folder / f"{name}.json").exists(), f"vLLM failed: see {log}"
        return json.loads((folder / f"{name}.json").read_text())

    return result_of


class Server:
    """A running server."""

    def __init__(self, url):
        self.url = url

    def call(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        message = request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with LOOPBACK.open(message, timeout=1800) as answer:
            return answer.read().decode()

    def reply(self, prompt, **settings):
        """Return the token ids of the reply to a conversation's opening, which is greedy by default."""
        messages = [message._asdict() for message in prompt.opening]
        body = {"messages": messages, "temperature": 0, "return_token_ids": True, **settings}
        return json.loads(self.call("/v1/chat/completions", body))["choices"][0]["token_ids"]

    def replies_together(self, prompts, **settings):
        """Return the replies to prompts that all enter the same first batch."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            self.call("/pause?mode=keep&clear_cache=false", {})
            pending = [pool.submit(self.reply, prompt, **settings) for prompt in prompts]
            time.sleep(3)  # a paused server does not say how many requests wait
            self.call("/resume", {})
            return [reply.result() for reply in pending]

    def sampled_replies(self, prompts, **settings):
        """Return a reply to each prompt, each with a seed of its own, so that a run can be repeated."""
        with ThreadPoolExecutor(24) as pool:
            pending = [pool.submit(self.reply, prompt, seed=seed, **settings) for seed, prompt in enumerate(prompts)]
            return [reply.result() for reply in pending]

    def max_model_len(self):
        """Return the longest text that the server takes."""
        return json.loads(self.call("/v1/models"))["data"][0]["max_model_len"]

    def samples(self):
        """Return the samples on the metrics page."""
        return [sample for family in text_string_to_metric_families(self.call("/metrics")) for sample in family.samples]

    @contextmanager
    def counting(self):
        """Give a Counter that holds, after the block, how much each metric grew in it."""
        growth = Counter()
        for sample in self.samples():
            growth[sample.name] -= sample.value
        yield growth
        for sample in self.samples():
            growth[sample.name] += sample.value

    def workers(self):
        """Return what `vllm_probe` finds in each worker."""
        return json.loads(self.call("/collective_rpc", {"method": "describe_runner"}))["results"]


@contextmanager
def serving(command, log, *, cwd=None, dtype="float32", multimodal=False, **environment):
    """Run a shell command that ends in `vllm serve ...`. What it installs with pip goes beside the log.

    For a `multimodal` target, the hybrid for a CPU gets the stand-ins that it needs.
    """
    site = log.with_suffix(".site")
    site.mkdir()
    shutil.copy(Path(__file__).with_name("vllm_probe.py"), site)
    if multimodal:
        shutil.copy(Path(__file__).with_name("sglang_stand_ins.py"), site)
        shutil.copy(Path(__file__).with_name("wrapper_stand_ins.py"), site / "sitecustomize.py")
    programs = [Path(shutil.which(VLLM)).absolute().parent, os.environ["PATH"], Path(sys.executable).parent]
    places = {
        "PATH": os.pathsep.join(map(str, programs)),
        "PIP_TARGET": str(site),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
    }
    port = free_port()
    flags = f"--dtype {dtype} {SMALL} --worker-extension-cls vllm_probe.Probe --host 127.0.0.1 --port {port}"
    with log.open("w") as output:
        process = subprocess.Popen(
            f"{command} {flags}",
            shell=True,
            cwd=cwd,
            env=os.environ | ENVIRONMENT | places | environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        server = Server(f"http://127.0.0.1:{port}")
        _wait_until_healthy(server, process, log)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own group, with the workers that it started
        process.wait()


class DidNotStart(Exception):
    """The server ended, or never answered. The message is the end of its log."""


def _wait_until_healthy(server, process, log):
    deadline = time.monotonic() + 900
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(1)
        with suppress(OSError):
            server.call("/health")
            return
    raise DidNotStart(log.read_text()[-12000:])
