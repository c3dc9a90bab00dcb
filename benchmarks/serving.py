"""Measure a run's drafter in real vLLM on this CPU, and check the prediction that the measurement calibrates.

    python benchmarks/serving.py RUN --vllm .venv-vllm-cpu/bin/vllm

It serves the target alone and with the drafter, and tests the two with `drafthead bench`, one request at a time. The
first depth's test then calibrates `drafthead eval`, whose prediction for each depth is printed beside its measurement.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib import request

from drafthead.data.reader import EVALUATION_PROMPTS
from drafthead.run_dir import RunFolder

VLLM_VERSION = "0.32"  # that scripts/install-vllm-cpu.sh installs
START_SECONDS = 900
SERVER_FLAGS = "--enforce-eager --max-model-len 2048 --max-num-seqs 4 --kv-cache-memory-bytes 500000000"
# No reporting, no socket beyond the loopback, and one thread, which leaves a second core to the client and the API.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
LOOPBACK = request.build_opener(request.ProxyHandler({}))


def drafthead(*arguments: object) -> dict:
    """Run a command that prints JSON, and return that. A verdict of no-go is a result too."""
    command = [sys.executable, "-m", "drafthead", *map(str, arguments), "--json", "--wandb", "off"]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if not finished.stdout:
        sys.exit(finished.returncode)
    return json.loads(finished.stdout)


@contextmanager
def started(serve: list[str], speculation: dict | None, log: Path) -> Iterator[tuple[str, subprocess.Popen]]:
    """Start a server on the loopback, and give its URL and its process without waiting for it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*serve, "--host", "127.0.0.1", "--port", str(port), *SERVER_FLAGS.split()]
    if speculation:
        command += ["--speculative-config", json.dumps(speculation)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | ENVIRONMENT, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield f"http://127.0.0.1:{port}", process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own group, with the workers that it started
        process.wait()


def healthy(url: str, process: subprocess.Popen, logs: Path) -> str:
    """Return a server's URL once it answers."""
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            LOOPBACK.open(f"{url}/health", timeout=5).close()
            return url
        time.sleep(1)
    sys.exit(f"A server did not start. The logs are in {logs}.")


def parse_arguments() -> argparse.Namespace:
    """Return the command's options."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a run folder with an EAGLE-3 or an EAGLE-1")
    parser.add_argument("--vllm", default="vllm", help="the `vllm` command")
    parser.add_argument("--dtype", default="float32", help="the dtype of both servers")
    parser.add_argument("--depths", type=int, nargs="+", default=[3, 1, 2], help="the first calibrates")
    parser.add_argument("--prompts", type=Path, default=EVALUATION_PROMPTS, help="default: the shipped ones")
    parser.add_argument("--limit", type=int, default=8, help="how many prompts to send")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="default: `serving` in the run folder")
    return parser.parse_args()


def main() -> None:
    """Measure each depth, and print the table."""
    arguments = parse_arguments()
    output = (arguments.output or arguments.run / "serving").absolute()
    output.mkdir(parents=True, exist_ok=True)
    stored = json.loads((RunFolder(arguments.run).drafter / "config.json").read_text())
    target = stored["target"]["model"]
    export = output / "export"
    export_command = ["export", arguments.run, "--engine", "vllm", f"export.vllm.version={VLLM_VERSION}"]
    subprocess.run([sys.executable, "-m", "drafthead", *export_command, "--output", export], stdout=2, check=True)

    # Both commands get these, as `eval` would otherwise take the run's own.
    prompts = ["--prompts", arguments.prompts, "--limit", arguments.limit]
    prompts += ["--max-new-tokens", arguments.max_new_tokens]
    load = ["--concurrency", 1, "--repeats", arguments.repeats, "--max-repeats", arguments.repeats]
    serve = [arguments.vllm, "serve", target, "--dtype", arguments.dtype]
    measured = {}
    with started(serve, None, output / "baseline.log") as baseline:
        for depth in arguments.depths:
            speculation = {"method": stored["drafter"]["method"], "model": str(export), "num_speculative_tokens": depth}
            with started(serve, speculation, output / f"depth-{depth}.log") as candidate:
                sides = ["--baseline", healthy(*baseline, output), "--candidate", healthy(*candidate, output)]
                result = drafthead("bench", *sides, *prompts, *load, "--output", output / f"depth-{depth}")
            measured[depth] = result["loads"][0]["figures"]

    calibration = ["--bench", output / f"depth-{arguments.depths[0]}", "--depth", max(arguments.depths)]
    calibration += ["--engine", "vllm", "--accelerator", "H100"]  # the run's may be `local`, which cannot be calibrated
    calibration += ["--temperature", 0]  # `bench` is greedy
    evaluation = drafthead("eval", arguments.run, *prompts, "--turns", 1, *calibration, "--output", output / "eval")
    predicted = evaluation["speedup"]["by_load"][0]["per_token"]

    print(
        "| Depth | Acceptance length | Tokens/s | Speed-up per token | Predicted | Error |\n|---|---|---|---|---|---|"
    )
    for depth, figures in sorted(measured.items()):
        throughput = figures["tokens_per_second"]
        speedup = figures["tpot_p50"]["baseline"] / figures["tpot_p50"]["candidate"]
        print(
            f"| {depth} | {figures['acceptance_length']['candidate']:.2f} "
            f"| {throughput['baseline']:.1f} → {throughput['candidate']:.1f} | {speedup:.2f}x "
            f"| {predicted[depth - 1]:.2f}x | {predicted[depth - 1] / speedup - 1:+.0%} |"
        )


if __name__ == "__main__":
    main()
