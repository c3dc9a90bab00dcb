"""The training step: beside the peers' steps, and as the work grows."""

import json
import math
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from cases import features_of, texts, write_case, write_target
from step_drafthead import new_drafter

from drafthead.models.costs.flops import drafter_flops, matmul_flops
from drafthead.models.costs.text import Text

HERE = Path(__file__).parent
TOKENS = 2048
LENGTH = 256
DEPTH = 3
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


class Work(NamedTuple):
    """One step's work."""

    case: dict  # the arguments of a worker's `Case`
    num_tokens: int
    frozen_head_flops: float  # that the loss needs
    trained_head_flops: float

    def flops(self, mode):
        """Return the useful arithmetic in this mode."""
        return self.trained_head_flops if "trained head" in mode else self.frozen_head_flops


class Contender(NamedTuple):
    """A trainer in one of its modes."""

    trainer: str
    mode: str


def peer_python(name):
    """Return the interpreter of the environment that a trainer is installed in."""
    return Path(sys.executable) if name == "drafthead" else HERE.parents[1] / f".venv-{name}" / "bin" / "python"


def mebibytes(answer):
    """Format the memory that a worker has measured."""
    return f"{answer['bytes'] / 2**20:,.0f}"


class Steps(ExitStack):
    """Measures steps. It holds a process for each trainer, of which one works at a time."""

    def __init__(self, target, folder, args):
        super().__init__()
        self.target = target
        self.folder = folder
        self.args = args
        self.workers = {}
        self.features = features_of(target, texts(target, TOKENS // LENGTH, LENGTH))
        self.contenders = []
        for trainer in ["drafthead", *args.peers]:
            for mode in MODES[trainer]:
                if args.compile or "compiled" not in mode or mode == MODES[trainer][0]:
                    self.contenders.append(Contender(trainer, mode))

    def compare(self):
        """Return a row with each mode's median speed, over rounds in which all take turns with `torch.mm`."""
        work = self._work()
        answers = {}
        for contender in self.contenders:
            warm_up = self._ask(contender, work)
            if "error" in warm_up:
                print(f"{contender.trainer}, {contender.mode}, does not run here: {warm_up['error']}\n")
            else:
                answers[contender] = self._ask_or_exit(contender, work, memory=True)

        peaks = []
        seconds = {contender: [] for contender in answers}
        for _ in range(self.args.rounds):
            for contender in answers:
                peaks.append(self._matmul_flops())
                seconds[contender].append(self._ask_or_exit(contender, work)["seconds"])
        peak = statistics.median(peaks)
        medians = {contender: statistics.median(times) for contender, times in seconds.items()}
        useful = work.frozen_head_flops / work.num_tokens
        print(f"torch.mm: {peak / 1e9:,.0f} GFLOP/s. Useful work: {useful / 1e6:,.0f} MFLOP a token.\n")

        rows = []
        for contender, answer in answers.items():
            speeds = [work.num_tokens / time for time in seconds[contender]]
            row = {
                "Trainer": contender.trainer,
                "Mode": contender.mode,
                "Trained weights": f"{answer['trained']:,}",
                "Tokens/s": f"{work.num_tokens / medians[contender]:,.0f}",
                "Range": f"{min(speeds):,.0f} to {max(speeds):,.0f}",
                "Time against the fastest": f"{medians[contender] / min(medians.values()):.2f}x",
                "Share of torch.mm": f"{work.flops(contender.mode) / medians[contender] / peak:.0%}",
                "Step MiB": mebibytes(answer),
            }
            rows.append(row)
        return rows

    def long_document(self):
        """Return a row with each mode's memory for one long document."""
        work = self._work(length=self.args.long, num_tokens=self.args.long)
        answers = {}
        for contender in self.contenders:
            if contender.trainer != "drafthead" and "by document" not in contender.mode:
                continue
            # The memory of a first import or of the compiler is not the step's.
            if "compiled" in contender.mode or contender.trainer not in self.workers:
                self._ask(contender, work)
            answers[contender] = self._ask(contender, work, memory=True)

        first_bytes = answers[self.contenders[0]].get("bytes", math.nan)
        return [
            {
                "Trainer": contender.trainer,
                "Mode": contender.mode,
                "Step MiB": answer.get("error") or mebibytes(answer),
                "Against the first": "" if "error" in answer else f"{answer['bytes'] / first_bytes:.2f}x",
            }
            for contender, answer in answers.items()
        ]

    def growth(self):
        """Return rows that show how drafthead's step grows. Each is one step, as the longest take a minute on a CPU."""
        contender = Contender("drafthead", "trained head")
        self._ask(contender, self._work())
        args = self.args
        return [
            *self._grow(contender, "length", args.lengths, lambda size: self._work(length=size, num_tokens=size)),
            *self._grow(contender, "vocabulary", args.vocabularies, lambda size: self._work(draft_vocab_size=size)),
            *self._grow(contender, "depth", args.depths, lambda depth: self._work(depth=depth)),
        ]

    def _grow(self, contender, varied, values, work_for):
        first_answer = None
        for value in values:
            work = work_for(value)
            answer = self._ask(contender, work, memory=True)
            row = {"Varied": varied, "Value": f"{value:,}"}
            if "error" in answer:
                yield row | {"Step MiB": answer["error"]}
                continue
            first_answer = first_answer or answer
            yield row | {
                "Step MiB": mebibytes(answer),
                "Against the first": f"{answer['bytes'] / first_answer['bytes']:.2f}x",
                "Tokens/s": f"{work.num_tokens / answer['seconds']:,.0f}",
                "Share of torch.mm": f"{work.flops(contender.mode) / answer['seconds'] / self._matmul_flops():.0%}",
            }

    def _work(self, length=LENGTH, draft_vocab_size=None, depth=DEPTH, num_tokens=TOKENS):
        """Write the files of a step of this size."""
        draft_vocab_size = draft_vocab_size or min(self.args.vocabulary, len(self.target.embedding))
        vocab_size = max(draft_vocab_size, len(self.target.embedding))
        target_folder = self.folder / f"target-{vocab_size}"
        case_folder = self.folder / f"case-{len(list(self.folder.iterdir()))}"
        if not target_folder.exists():
            write_target(target_folder, self.target, vocab_size)
        sizes = {"vocab_size": vocab_size, "draft_vocab_size": draft_vocab_size}
        documents = write_case(case_folder, self.features, length=length, num_tokens=num_tokens, **sizes)
        num_anchors = sum(int(document.valid(1).sum()) for document in documents)
        text = Text(rows=length * len(documents), anchors=num_anchors, length=length)
        with torch.device("meta"):
            drafter = new_drafter(self.target.layer_config, depth, **sizes)

        def flops(trains_head):
            drafter.lm_head.requires_grad_(trains_head)
            return drafter_flops(drafter, depth, draft_vocab_size, drafter.config.hidden_size, text)

        case = {
            "folder": str(case_folder),
            "target": str(target_folder),
            "depth": depth,
            "device": str(self.args.device),
            "precision": self.args.precision,
        }
        return Work(case, text.rows, frozen_head_flops=flops(False), trained_head_flops=flops(True))

    def _ask(self, contender, work, memory=False):
        """Have the trainer's process run one step, and return its answer, which may be an error."""
        trainer, mode = contender
        if trainer not in self.workers:
            command = [peer_python(trainer), HERE / f"step_{trainer}.py"]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
            self.workers[trainer] = self.enter_context(process)
        worker = self.workers[trainer]
        print(json.dumps({"case": work.case, "mode": mode, "memory": memory}), file=worker.stdin)
        answer = worker.stdout.readline()
        if not answer:
            sys.exit(f"The process of {trainer} ended in the mode `{mode}`: see above, or leave it out with --peers.")
        return json.loads(answer)

    def _ask_or_exit(self, contender, work, memory=False):
        answer = self._ask(contender, work, memory)
        if "error" in answer:
            trainer, mode = contender
            sys.exit(f"{trainer} failed in the mode `{mode}`: {answer['error']}. Try smaller sizes, or fewer --peers.")
        return answer

    def _matmul_flops(self):
        return matmul_flops(self.args.device, getattr(torch, self.args.precision))
