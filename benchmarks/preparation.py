"""How the data stage's time and peak memory grow with what it is given, when the answers are kept.

    python benchmarks/preparation.py SOURCE [key=value ...] [--sizes 20000 200000]
    python benchmarks/preparation.py [key=value ...] --turns 80 800 8000
    python benchmarks/preparation.py --huge [key=value ...]
    python benchmarks/preparation.py --endless

SOURCE is any source with answers. It is repeated, with a number put before each prompt so that none is a duplicate.
--turns times the masking of one conversation, with given answers and with a writer that costs nothing.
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

from drafthead.data.reader import read_conversations
from drafthead.errors import InputError

# No features and a token validation set: the target's own time would hide the growth.
SETTINGS = ["data.regenerate=false", "data.max_samples=null", "data.features=live", "data.validation_samples=1"]
HUGE_CHARACTERS = 15_000_000
ENDLESS = {
    "empty.jsonl": (b"", b"{}\n"),
    "empty.json": (b"[", b"{},"),
    "empty.csv": (b"prompt,a,b\n", b",,\n"),
    "unknown.jsonl": (b"", b'{"event": "start"}\n'),
    "wide.jsonl": (b"", b'{"event": "' + b"x" * 100_000 + b'"}\n'),
}


def write_source(path, conversations, size):
    with path.open("w", encoding="utf-8") as file:
        for number, conversation in zip(range(size), cycle(conversations)):
            messages = [message.as_openai() for message in conversation.messages]
            messages[0]["content"] = f"{number}. {messages[0]['content']}"
            file.write(json.dumps({"messages": messages}) + "\n")


def measure(source, overrides):
    """Return the seconds, the peak resident bytes and the counts of the data command."""
    command = [sys.executable, "-m", "drafthead", "data", "quickstart", *SETTINGS, *overrides, "--json"]
    command += [f"data.sources={source}", f"output={source.with_suffix('')}"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        counts = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), counts


def many_conversations(folder, source, sizes, overrides):
    conversations, first = read_conversations(source), None
    for size in sizes:
        write_source(path := folder / f"{size}.jsonl", conversations, size)
        seconds, peak, counts = measure(path, overrides)
        first = first or (seconds, peak)
        print(f"{counts['samples']:,} samples, {counts['tokens']:,} tokens:", end=" ")
        print(f"{seconds:.0f} s ({seconds / first[0]:.2f}x), {peak / 1e6:,.0f} MB ({peak / first[1]:.2f}x)")


def many_turns(sizes, overrides):
    # Imported here, as a command's peak memory starts from that of the process that starts it.
    from drafthead.configs.loader import load_recipe
    from drafthead.data.chat.conversation import Conversation, Message
    from drafthead.data.chat.tokenization import Chat
    from drafthead.data.regenerate.local import Reply
    from drafthead.data.regenerate.turns import answer
    from drafthead.models.target.model import load_target

    recipe = load_recipe("quickstart", overrides)
    chat = Chat(load_target(recipe.target), recipe.generation)
    settings = recipe.data.changed(max_length=10**9, max_new_tokens=16)
    reply = Reply([*chat.encode("Yes."), chat.end_of_turn], finished=True, features=None)

    class FreeWriter:
        def write(self, requests, advance):
            return [reply] * len(requests)

    for name, writer in [("given", None), ("regenerated", FreeWriter())]:
        before = None
        for size in sizes:
            turns = [(Message("user", f"Is it {number}?"), Message("assistant", "Yes.")) for number in range(size)]
            conversation = Conversation(tuple(message for turn in turns for message in turn))
            started = time.process_time()
            (dialogue,) = answer([conversation], chat, writer, settings, lambda _: None)
            seconds = time.process_time() - started
            growth = f" ({seconds / before:.1f}x the size before)" if before else ""
            print(f"{name}, {size:,} turns, {sum(map(len, dialogue.documents)):,} tokens: {seconds:.2f} CPU-s{growth}")
            before = seconds


def huge_texts(folder, overrides):
    text = " ".join(f"word{number % 9973}" for number in range(HUGE_CHARACTERS // 8))[:HUGE_CHARACTERS]
    result = [{"role": "assistant", "content": "I will look."}, {"role": "tool", "content": text}]
    records = {
        "none": {"prompt": "Say little.", "completion": "I will."},
        "answer": {"prompt": "Say much.", "completion": text},
        "prompt": {"prompt": text, "completion": "That is much."},
        "result": {"messages": [{"role": "user", "content": "Look it up."}, *result], "completion": "That is much."},
        "text": {"text": text},
    }
    usual = [{"prompt": f"What is {number} and one?", "completion": f"It is {number + 1}."} for number in range(40)]
    for name, record in records.items():
        source = folder / f"{name}.jsonl"
        source.write_text("".join(json.dumps(one) + "\n" for one in [record, *usual]))
        seconds, peak, counts = measure(source, ["data.validation_samples=0", "data.held_out_samples=0", *overrides])
        print(f"{name}: {counts['tokens']:,} tokens, {seconds:.0f} s, {peak / 1e6:,.0f} MB", flush=True)


def endless_rows(folder):
    for name, (start, row) in ENDLESS.items():
        path = folder / f"{name}.gz"
        path.write_bytes(gzip.compress(start) + gzip.compress(row * (10**6 // len(row))) * 1000)
        started = time.process_time()
        try:
            read_conversations(path)
        except InputError as error:
            print(f"{name}: refused in {time.process_time() - started:.1f} CPU-s: {error.cause}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arguments", nargs="*", metavar="SOURCE or key=value")
    parser.add_argument("--sizes", nargs="+", type=int, default=[20_000, 200_000])
    parser.add_argument("--turns", nargs="+", type=int)
    parser.add_argument("--huge", action="store_true")
    parser.add_argument("--endless", action="store_true")
    given = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.turns:
            many_turns(given.turns, given.arguments)
        elif given.huge:
            huge_texts(Path(folder), given.arguments)
        elif given.endless:
            endless_rows(Path(folder))
        elif given.arguments:
            many_conversations(Path(folder), given.arguments[0], given.sizes, given.arguments[1:])
        else:
            parser.error("name a SOURCE, or one of the other measurements")


if __name__ == "__main__":
    main()
