"""Measure how the data stage's time and peak memory grow with its input, when the source's own answers are kept.

    python benchmarks/preparation.py SOURCE [key=value ...] [--sizes 20000 200000]
    python benchmarks/preparation.py [key=value ...] --turns 80 800 8000
    python benchmarks/preparation.py --huge [key=value ...]
    python benchmarks/preparation.py --endless

SOURCE is any source with answers. It is repeated, with a number put before each prompt so that none is a duplicate.
--turns times the masking of one conversation, with given answers and with a generator that costs nothing.
--huge runs the whole command with one text of 15 MB in each place, and first with none. The target's weights count too.
--endless times the refusal of gzip files that hold a gigabyte of useless rows.
The overrides apply to the quickstart recipe.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from drafthead.data.reader import read_conversations
from drafthead.errors import InputError

# No features are cached and only one sample validates, as the target's own time would hide the growth.
SETTINGS = ["data.regenerate=false", "data.max_samples=null", "data.features=live", "data.validation_samples=1"]
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes
HUGE_CHARACTERS = 15_000_000
# Each file's first bytes, and the row that it then repeats.
ENDLESS_FILES = {
    "empty.jsonl": (b"", b"{}\n"),
    "empty.json": (b"[", b"{},"),
    "empty.csv": (b"prompt,a,b\n", b",,\n"),
    "unknown.jsonl": (b"", b'{"event": "start"}\n'),
    "wide.jsonl": (b"", b'{"event": "' + b"x" * 100_000 + b'"}\n'),
}


class Cost(NamedTuple):
    """What one run of the data command took, and the counts that it printed."""

    seconds: float
    peak_bytes: int  # resident
    counts: dict


def write_source(path, conversations, size):
    """Write `size` distinct conversations, by repeating these with a number before each."""
    with path.open("w", encoding="utf-8") as file:
        for number, conversation in zip(range(size), cycle(conversations)):
            messages = [message.as_openai() for message in conversation.messages]
            messages[0]["content"] = f"{number}. {messages[0]['content']}"
            file.write(json.dumps({"messages": messages}) + "\n")


def run_data_command(source, overrides):
    """Run the data command on a source in a process of its own, and return its cost."""
    command = [sys.executable, "-m", "drafthead", "data", "quickstart", *SETTINGS, *overrides, "--json"]
    command += [f"data.sources={source}", f"output={source.with_suffix('')}"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        counts = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)  # unlike `process.wait`, this gives its peak memory
    seconds = time.perf_counter() - started
    return Cost(seconds=seconds, peak_bytes=usage.ru_maxrss * MAXRSS_UNIT, counts=counts)


def measure_many_conversations(folder, source, sizes, overrides):
    """Print the cost of each number of conversations, and its ratio to that of the first."""
    conversations = read_conversations(source)
    first = None
    for size in sizes:
        path = folder / f"{size}.jsonl"
        write_source(path, conversations, size)
        cost = run_data_command(path, overrides)
        first = first or cost
        print(
            f"{cost.counts['samples']:,} samples, {cost.counts['tokens']:,} tokens: "
            f"{cost.seconds:.0f} s ({cost.seconds / first.seconds:.2f}x), "
            f"{cost.peak_bytes / 1e6:,.0f} MB ({cost.peak_bytes / first.peak_bytes:.2f}x)"
        )


def measure_many_turns(sizes, overrides):
    """Print the CPU time that masking one conversation takes, for each number of turns."""
    # Imported here, as a command's peak memory starts from that of the process that starts it.
    from drafthead.configs.loader import load_recipe
    from drafthead.data.chat.conversation import Conversation, Message
    from drafthead.data.chat.tokenization import Chat
    from drafthead.data.regenerate.local import Reply
    from drafthead.data.regenerate.turns import answer_conversations
    from drafthead.models.target.model import load_target

    recipe = load_recipe("quickstart", overrides)
    chat = Chat(load_target(recipe.target), recipe.generation)
    settings = recipe.data.changed(max_length=10**9, max_new_tokens=16)
    reply = Reply([*chat.encode("Yes."), chat.end_of_turn], finished=True, features=None)

    class InstantGenerator:
        """Gives the same reply to every request, so that only the work around the writing is timed."""

        def write(self, requests, advance):
            return [reply] * len(requests)

    for name, generator in [("given", None), ("regenerated", InstantGenerator())]:
        previous_seconds = None
        for size in sizes:
            messages = []
            for number in range(size):
                messages += [Message("user", f"Is it {number}?"), Message("assistant", "Yes.")]
            conversation = Conversation(tuple(messages))
            started = time.process_time()
            (dialogue,) = answer_conversations([conversation], chat, generator, settings, lambda _: None)
            seconds = time.process_time() - started
            growth = f" ({seconds / previous_seconds:.1f}x the size before)" if previous_seconds else ""
            print(f"{name}, {size:,} turns, {dialogue.num_tokens:,} tokens: {seconds:.2f} CPU-s{growth}")
            previous_seconds = seconds


def measure_huge_texts(folder, overrides):
    """Print the cost of a source that has one huge text, for each place in a conversation that the text can take."""
    words = (f"word{number % 9973}" for number in range(HUGE_CHARACTERS // 8))  # they average over 8 characters
    text = " ".join(words)[:HUGE_CHARACTERS]
    tool_turns = [{"role": "assistant", "content": "I will look."}, {"role": "tool", "content": text}]
    records = {
        "none": {"prompt": "Say little.", "completion": "I will."},
        "answer": {"prompt": "Say much.", "completion": text},
        "prompt": {"prompt": text, "completion": "That is much."},
        "result": {
            "messages": [{"role": "user", "content": "Look it up."}, *tool_turns],
            "completion": "That is much.",
        },
        "text": {"text": text},
    }
    short_rows = [
        {"prompt": f"What is {number} and one?", "completion": f"It is {number + 1}."} for number in range(40)
    ]
    for name, record in records.items():
        source = folder / f"{name}.jsonl"
        source.write_text("".join(json.dumps(row) + "\n" for row in [record, *short_rows]))
        cost = run_data_command(source, ["data.validation_samples=0", "data.held_out_samples=0", *overrides])
        print(
            f"{name}: {cost.counts['tokens']:,} tokens, {cost.seconds:.0f} s, {cost.peak_bytes / 1e6:,.0f} MB",
            flush=True,
        )


def measure_endless_rows(folder):
    """Print how soon each file with a gigabyte of useless rows is refused."""
    for name, (header, row) in ENDLESS_FILES.items():
        path = folder / f"{name}.gz"
        megabyte_of_rows = gzip.compress(row * (10**6 // len(row)))
        path.write_bytes(gzip.compress(header) + megabyte_of_rows * 1000)  # joined gzip streams read as one
        started = time.process_time()
        try:
            read_conversations(path)
        except InputError as error:
            print(f"{name}: refused in {time.process_time() - started:.1f} CPU-s: {error.cause}")


def main():
    """Run the measurement that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arguments", nargs="*", metavar="SOURCE or key=value")
    parser.add_argument("--sizes", nargs="+", type=int, default=[20_000, 200_000])
    parser.add_argument("--turns", nargs="+", type=int)
    parser.add_argument("--huge", action="store_true")
    parser.add_argument("--endless", action="store_true")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.turns:
            measure_many_turns(options.turns, options.arguments)
        elif options.huge:
            measure_huge_texts(Path(folder), options.arguments)
        elif options.endless:
            measure_endless_rows(Path(folder))
        elif options.arguments:
            source, *overrides = options.arguments
            measure_many_conversations(Path(folder), source, options.sizes, overrides)
        else:
            parser.error("name a SOURCE, or one of the other measurements")


if __name__ == "__main__":
    main()
