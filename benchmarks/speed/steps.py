"""Measure drafthead's training step beside the peers' steps, and as its work grows.

Each trainer runs in a process of its own, `step_<trainer>.py`, which answers requests as `worker.py` describes.
"""

import json
import math
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from cases import block_shape, drafter_config, sample_tokens, with_features, write_case, write_target

from drafthead.models.costs.flops import drafter_flops, matmul_flops
from drafthead.models.costs.text import Text
from drafthead.models.drafters.registry import build

HERE = Path(__file__).parent
REPOSITORY = HERE.parents[1]
# A step has this size, unless a measurement varies it.
STEP_TOKENS = 2048
DOCUMENT_LENGTH = 256
DEPTH = 3
# The block drafters have their published shapes, with blocks of 8 slots. SpecForge's recipes sample 512 anchors from
# 4,096 tokens. With decaying weights, both trainers have the same loss, and with a reduced head the same weights.
BLOCK_KEYS = {"layers": 5, "depth_weighting": "decay", "reduced_head": True}
BLOCK_METHODS = {"dflash": {"depth": 7}, "dspark": {"depth": 8, "markov_rank": 256}}
TOKENS_PER_ANCHOR = 8
# A worker looks for phrases such as "compiled" in its mode's name.
# A peer's first mode is its default, as far as that runs on the device. drafthead's default is to train the head.
MODES = {
    "drafthead": ["frozen head", "frozen head, compiled", "trained head"],
    "speculators": ["packed", "by document", "by document, compiled"],
    "specforge": [
        "batched, compiled",
        "by document",
        "by document, compiled",
        "by document, compiled, compact teacher",
    ],
}
BLOCK_MODES = {
    "drafthead": ["frozen head", "frozen head, small passes", "frozen head, compiled", "trained head"],
    "speculators": [
        "packed",
        "by document",
        "by document, eager attention",
        "by document, compiled",
    ],
}
PEERS = [trainer for trainer in MODES if trainer != "drafthead"]


class Workload(NamedTuple):
    """The inputs of one step, and the arithmetic that its loss and gradients need."""

    case: dict  # the arguments of a worker's `Case`
    num_tokens: int
    frozen_head_flops: float
    trained_head_flops: float

    def flops(self, mode):
        """Return the FLOPs that a step needs in this mode. What a trainer computes beyond them does not count."""
        return self.trained_head_flops if "trained head" in mode else self.frozen_head_flops


class Contender(NamedTuple):
    """A trainer in one of its modes."""

    trainer: str
    mode: str


def trainer_python(trainer):
    """Return the interpreter of the environment that a trainer is installed in."""
    if trainer == "drafthead":
        return Path(sys.executable)
    return REPOSITORY / f".venv-{trainer}" / "bin" / "python"


def choose_contenders(method, peers, with_compiled):
    """Return the modes of drafthead and these peers. A trainer's first mode is always there, even if it compiles."""
    modes = BLOCK_MODES if method in BLOCK_METHODS else MODES
    contenders = []
    for trainer in ["drafthead", *peers]:
        for index, mode in enumerate(modes.get(trainer, [])):
            if with_compiled or "compiled" not in mode or index == 0:
                contenders.append(Contender(trainer, mode))
    return contenders


def mebibytes(answer):
    """Format the memory that a worker has measured."""
    return f"{answer['bytes'] / 2**20:,.0f}"


class StepBenchmark(ExitStack):
    """Measures training steps, and returns the results as the rows of tables.

    It starts a process for each trainer, of which one works at a time. Use it in a `with` block, which ends them.
    """

    def __init__(self, target, folder, args):
        super().__init__()
        self.target = target
        self.folder = folder
        self.args = args
        self.workers = {}  # by trainer
        self.samples = {}  # by the taps of their features

    def compare_speed(self, method):
        """Return a row with each mode's median speed, over rounds in which all take turns with `torch.mm`."""
        workload = self._write_workload(method)
        answers = self._warm_up_and_measure_memory(self._contenders(method), workload)

        matmul_speeds = []
        timings = {contender: [] for contender in answers}
        for _ in range(self.args.rounds):
            for contender in answers:
                matmul_speeds.append(self._time_matmul())
                answer = self._run_step_or_exit(contender, workload)
                timings[contender].append(answer["seconds"])
        matmul_speed = statistics.median(matmul_speeds)
        mflops_per_token = workload.frozen_head_flops / workload.num_tokens / 1e6
        print(f"torch.mm: {matmul_speed / 1e9:,.0f} GFLOP/s. Useful work: {mflops_per_token:,.0f} MFLOP a token.\n")

        medians = {contender: statistics.median(seconds) for contender, seconds in timings.items()}
        rows = []
        for contender, answer in answers.items():
            median_seconds = medians[contender]
            speeds = [workload.num_tokens / seconds for seconds in timings[contender]]
            row = {
                "Trainer": contender.trainer,
                "Mode": contender.mode,
                "Trained weights": f"{answer['trained']:,}",
                "Tokens/s": f"{workload.num_tokens / median_seconds:,.0f}",
                "Range": f"{min(speeds):,.0f} to {max(speeds):,.0f}",
                "Time against the fastest": f"{median_seconds / min(medians.values()):.2f}x",
                "Share of torch.mm": f"{workload.flops(contender.mode) / median_seconds / matmul_speed:.0%}",
                "Step MiB": mebibytes(answer),
            }
            rows.append(row)
        return rows

    def compare_memory(self, method):
        """Return a row with each mode's memory for one long document."""
        workload = self._write_one_document(self.args.long, method)
        contenders = self._contenders(method)
        answers = {}
        for contender in contenders:
            if contender.trainer != "drafthead" and "by document" not in contender.mode:
                continue  # with a single document, a peer's other modes do the same work
            if "eager attention" in contender.mode:
                continue  # it keeps the scores of every pair, so it is never the leanest
            # The memory of a first import or of the compiler is not the step's, so a warm-up takes it.
            if "compiled" in contender.mode or contender.trainer not in self.workers:
                self._run_step(contender, workload)
            answers[contender] = self._run_step(contender, workload, with_memory=True)

        first_bytes = answers[contenders[0]].get("bytes", math.nan)
        return [
            {
                "Trainer": contender.trainer,
                "Mode": contender.mode,
                "Step MiB": answer.get("error") or mebibytes(answer),
                "Against the first": "" if "error" in answer else f"{answer['bytes'] / first_bytes:.2f}x",
            }
            for contender, answer in answers.items()
        ]

    def measure_growth(self):
        """Return rows that show how drafthead's step grows with the length, the draft vocabulary and the depth.

        Each row is a single step, as the longest take a minute on a CPU.
        """
        contender = Contender("drafthead", "trained head")
        self._run_step(contender, self._write_workload())  # a warm-up
        args = self.args
        rows = self._vary(contender, "length", args.lengths, self._write_one_document)
        rows += self._vary(
            contender, "vocabulary", args.vocabularies, lambda size: self._write_workload(draft_vocab_size=size)
        )
        rows += self._vary(contender, "depth", args.depths, lambda depth: self._write_workload(depth=depth))
        return rows

    def _contenders(self, method):
        return choose_contenders(method, self.args.peers, with_compiled=self.args.compile)

    def _warm_up_and_measure_memory(self, contenders, workload):
        """Return an answer with the step's memory for each contender that runs here, and print why others do not."""
        answers = {}
        for contender in contenders:
            warm_up = self._run_step(contender, workload)
            if "error" in warm_up:
                print(f"{contender.trainer}, {contender.mode}, does not run here: {warm_up['error']}\n")
            else:
                answers[contender] = self._run_step_or_exit(contender, workload, with_memory=True)
        return answers

    def _vary(self, contender, size_name, values, write_workload):
        """Return a row for each value of one size. `write_workload(value)` makes the step that has this value."""
        rows = []
        first_answer = None
        for value in values:
            workload = write_workload(value)
            answer = self._run_step(contender, workload, with_memory=True)
            row = {"Varied": size_name, "Value": f"{value:,}"}
            if "error" in answer:
                row["Step MiB"] = answer["error"]
            else:
                first_answer = first_answer or answer
                flops_per_second = workload.flops(contender.mode) / answer["seconds"]
                row["Step MiB"] = mebibytes(answer)
                row["Against the first"] = f"{answer['bytes'] / first_answer['bytes']:.2f}x"
                row["Tokens/s"] = f"{workload.num_tokens / answer['seconds']:,.0f}"
                row["Share of torch.mm"] = f"{flops_per_second / self._time_matmul():.0%}"
            rows.append(row)
        return rows

    def _write_one_document(self, length, method="eagle3"):
        return self._write_workload(method, length=length, num_tokens=length)

    def _write_workload(
        self, method="eagle3", length=DOCUMENT_LENGTH, draft_vocab_size=None, depth=DEPTH, num_tokens=STEP_TOKENS
    ):
        """Write the files of a step of this size, and return its workload. A block drafter has its own depth."""
        target_vocab_size = len(self.target.embedding)
        draft_vocab_size = draft_vocab_size or min(self.args.vocabulary, target_vocab_size)
        vocab_size = max(draft_vocab_size, target_vocab_size)  # the target's is enlarged to hold a larger draft one
        is_block = method in BLOCK_METHODS
        if is_block:
            anchors = max(1, length // TOKENS_PER_ANCHOR)
            config = drafter_config(self.target, method, anchors=anchors, **BLOCK_KEYS, **BLOCK_METHODS[method])
        else:
            config = drafter_config(self.target, method, depth=depth, vocab_size=draft_vocab_size)
        config = config.model_copy(update={"vocab_size": vocab_size, "draft_vocab_size": draft_vocab_size})
        target_folder = self.folder / f"target-{vocab_size}"
        num_folders = len(list(self.folder.iterdir()))
        case_folder = self.folder / f"case-{num_folders}"  # a worker tells cases apart by their folders
        if not target_folder.exists():
            write_target(target_folder, self.target, vocab_size)
        documents = write_case(
            case_folder,
            self._sample(config.taps),
            length=length,
            num_tokens=num_tokens,
            vocab_size=vocab_size,
            draft_vocab_size=draft_vocab_size,
        )

        num_anchors = sum(min(int(document.valid(1).sum()), config.max_anchors or length) for document in documents)
        text = Text(rows=length * len(documents), anchors=num_anchors, length=length)
        with torch.device("meta"):  # counting FLOPs needs only the shapes
            drafter = build(config)
            drafter.tie_to_target(torch.empty(0), torch.empty(0))

        def count_flops(trains_head):
            drafter.head(0).requires_grad_(trains_head)
            return drafter_flops(drafter, config.depth, draft_vocab_size, config.hidden_size, text)

        case = {
            "folder": str(case_folder),
            "target": str(target_folder),
            "depth": config.depth,
            "device": str(self.args.device),
            "precision": self.args.precision,
            "block": block_shape(config) if is_block else None,
            "config": config.model_dump(mode="json"),
        }
        return Workload(
            case=case,
            num_tokens=text.rows,
            frozen_head_flops=count_flops(trains_head=False),
            trained_head_flops=count_flops(trains_head=True),
        )

    def _sample(self, taps):
        """Return a step's tokens with the target's features at these taps."""
        if taps not in self.samples:
            tokens = sample_tokens(self.target, count=STEP_TOKENS // DOCUMENT_LENGTH, length=DOCUMENT_LENGTH)
            self.samples[taps] = with_features(self.target, tokens, taps)
        return self.samples[taps]

    def _worker(self, trainer):
        """Return a trainer's process, which is started when it is first needed."""
        if trainer not in self.workers:
            command = [trainer_python(trainer), HERE / f"step_{trainer}.py"]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
            self.workers[trainer] = self.enter_context(process)
        return self.workers[trainer]

    def _run_step(self, contender, workload, with_memory=False):
        """Have the trainer's process run one step, and return its answer, which may be an error."""
        trainer, mode = contender
        worker = self._worker(trainer)
        request = {"case": workload.case, "mode": mode, "memory": with_memory}
        print(json.dumps(request), file=worker.stdin)
        answer = worker.stdout.readline()
        if not answer:
            sys.exit(f"The process of {trainer} ended in the mode `{mode}`: see above, or leave it out with --peers.")
        return json.loads(answer)

    def _run_step_or_exit(self, contender, workload, with_memory=False):
        answer = self._run_step(contender, workload, with_memory)
        if "error" in answer:
            trainer, mode = contender
            sys.exit(f"{trainer} failed in the mode `{mode}`: {answer['error']}. Try smaller sizes, or fewer --peers.")
        return answer

    def _time_matmul(self):
        """Time `torch.mm` now, and return its FLOPs a second."""
        return matmul_flops(self.args.device, getattr(torch, self.args.precision))
