"""The training step: beside the peers', and as the work grows."""

import json
import math
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from cases import features_of, texts, write_case, write_target
from step_drafthead import new_drafter

from drafthead.models.costs.flops import Text, drafter_flops, matmul_flops

HERE = Path(__file__).parent
TOKENS, LENGTH, DEPTH = 2048, 256, 3
# A peer's first mode is its default, as far as that runs on the device. drafthead's is to train the head.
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


def peer_python(name):
    return Path(sys.executable) if name == "drafthead" else HERE.parents[1] / f".venv-{name}" / "bin" / "python"


class Steps(ExitStack):
    """Holds a process for each trainer, of which one works at a time."""

    def __init__(self, target, folder, given):
        super().__init__()
        self.target, self.folder, self.given, self.workers = target, folder, given, {}
        self.features = features_of(target, texts(target, TOKENS // LENGTH, LENGTH))
        self.modes = {
            name: [mode for mode in MODES[name] if given.compile or "compiled" not in mode or mode == MODES[name][0]]
            for name in ["drafthead", *given.peers]
        }

    def case(self, length=LENGTH, vocabulary=None, depth=DEPTH, tokens=TOKENS):
        """What the workers are told, its tokens, and the FLOPs that its loss needs with a frozen and a trained head."""
        taught = vocabulary or min(self.given.vocabulary, len(self.target.embedding))
        size = max(taught, len(self.target.embedding))
        target, folder = self.folder / f"target-{size}", self.folder / f"case-{len(list(self.folder.iterdir()))}"
        if not target.exists():
            write_target(target, self.target, size)
        documents = write_case(folder, self.features, length, tokens, size, taught)
        with torch.device("meta"):
            drafter = new_drafter(self.target.layer_config, depth, size, taught)
        tokens = length * len(documents)
        text, flops = Text(tokens, sum(int(own.valid(1).sum()) for own in documents), length), {}
        for trained in (False, True):
            drafter.lm_head.requires_grad_(trained)
            flops[trained] = drafter_flops(drafter, depth, taught, drafter.config.hidden_size, text)
        told = {"folder": str(folder), "target": str(target), "depth": depth}
        return told | {"device": str(self.given.device), "precision": self.given.precision}, tokens, flops

    def ask(self, trainer, mode, case, memory=False):
        if trainer not in self.workers:
            command = [peer_python(trainer), HERE / f"step_{trainer}.py"]
            started = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
            self.workers[trainer] = self.enter_context(started)
        worker = self.workers[trainer]
        print(json.dumps({"case": case, "mode": mode, "memory": memory}), file=worker.stdin)
        if not (answer := worker.stdout.readline()):
            sys.exit(f"The process of {trainer} ended in the mode `{mode}`: see above, or leave it out with --peers.")
        return json.loads(answer)

    def again(self, trainer, mode, case, memory=False):
        if "error" in (answer := self.ask(trainer, mode, case, memory)):
            sys.exit(f"{trainer} failed in the mode `{mode}`: {answer['error']}. Try smaller sizes, or fewer --peers.")
        return answer

    def compare(self):
        """Each mode's median, over rounds in which all take turns with `torch.mm`."""
        (case, tokens, flops), arms, peaks = self.case(), {}, []
        for arm in ((trainer, mode) for trainer, modes in self.modes.items() for mode in modes):
            if "error" in (warm := self.ask(*arm, case)):
                print(f"{arm[0]}, {arm[1]}, does not run here: {warm['error']}\n")
            else:
                arms[arm] = self.again(*arm, case, memory=True) | {"seconds": []}
        for _ in range(self.given.rounds):
            for arm, found in arms.items():
                peaks.append(matmul_flops(self.given.device, getattr(torch, self.given.precision)))
                found["seconds"].append(self.again(*arm, case)["seconds"])
        peak, seconds = statistics.median(peaks), {arm: statistics.median(own["seconds"]) for arm, own in arms.items()}
        print(f"torch.mm: {peak / 1e9:,.0f} GFLOP/s. Useful work: {flops[False] / tokens / 1e6:,.0f} MFLOP a token.\n")
        return [
            {
                "Trainer": trainer,
                "Mode": mode,
                "Trained weights": f"{found['trained']:,}",
                "Tokens/s": f"{tokens / seconds[trainer, mode]:,.0f}",
                "Range": f"{tokens / max(found['seconds']):,.0f} to {tokens / min(found['seconds']):,.0f}",
                "Time against the fastest": f"{seconds[trainer, mode] / min(seconds.values()):.2f}x",
                "Share of torch.mm": f"{flops['trained head' in mode] / seconds[trainer, mode] / peak:.0%}",
                "Step MiB": f"{found['bytes'] / 2**20:,.0f}",
            }
            for (trainer, mode), found in arms.items()
        ]

    def long_document(self):
        case, found = self.case(self.given.long, tokens=self.given.long)[0], {}
        for trainer, modes in self.modes.items():
            for mode in (mode for mode in modes if trainer == "drafthead" or "by document" in mode):
                # The memory of a first import or of the compiler is not the step's.
                if "compiled" in mode or trainer not in self.workers:
                    self.ask(trainer, mode, case)
                found[trainer, mode] = self.ask(trainer, mode, case, memory=True)
        own = found["drafthead", MODES["drafthead"][0]].get("bytes", math.nan)
        return [
            {
                "Trainer": trainer,
                "Mode": mode,
                "Step MiB": answer.get("error") or f"{answer['bytes'] / 2**20:,.0f}",
                "Against the first": "" if "error" in answer else f"{answer['bytes'] / own:.2f}x",
            }
            for (trainer, mode), answer in found.items()
        ]

    def growth(self):
        """Of drafthead's step. One step each, as the longest take a minute on a CPU."""
        rows, given, mode = [], self.given, "trained head"
        self.ask("drafthead", mode, self.case()[0])
        for name, values in {"length": given.lengths, "vocabulary": given.vocabularies, "depth": given.depths}.items():
            first = None
            for value in values:
                case, tokens, flops = self.case(**{name: value} | ({"tokens": value} if name == "length" else {}))
                found = self.ask("drafthead", mode, case, memory=True)
                rows.append({"Varied": name, "Value": f"{value:,}", "Step MiB": found.get("error")})
                if "error" not in found:
                    first, peak = first or found, matmul_flops(given.device, getattr(torch, given.precision))
                    rows[-1] |= {
                        "Step MiB": f"{found['bytes'] / 2**20:,.0f}",
                        "Against the first": f"{found['bytes'] / first['bytes']:.2f}x",
                        "Tokens/s": f"{tokens / found['seconds']:,.0f}",
                        "Share of torch.mm": f"{flops[True] / found['seconds'] / peak:.0%}",
                    }
        return rows
