"""Score drafters on the same greedy replies of one target, each against the first, with paired intervals.

python benchmarks/compare.py --target MODEL --prompts FILE DRAFTER [DRAFTER ...]
"""

import argparse

from drafthead.configs.schema import GenerationSettings
from drafthead.data.chat import Chat
from drafthead.data.generation import Writer
from drafthead.data.reader import read_conversations
from drafthead.eval.acceptance import paired_interval, summarize
from drafthead.eval.evaluation import request_for
from drafthead.eval.replay import replay
from drafthead.export.opening import open_drafter
from drafthead.models.batch import Document, pack

DEPTH, NEW_TOKENS = 3, 128


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True)
    given, greedy = parser.parse_args(), GenerationSettings()
    drafters = {name: open_drafter(name, given.target) for name in given.drafters}
    target = drafters[given.drafters[0]].load_target(given.target)
    chat = Chat(target, greedy)
    requests = [request_for(prompt, chat, target, NEW_TOKENS) for prompt in read_conversations(given.prompts)]
    taps = sorted({tap for drafter in drafters.values() for tap in drafter.network.config.taps})
    batches = [
        pack([Document.of_reply(request.prompt, reply.tokens)], [reply.features], DEPTH, target.device)
        for request, reply in zip(requests, Writer(target, greedy, taps=taps).write(requests), strict=True)
    ]

    print("| Drafter | Acceptance length (95%) | Gain (paired 95%) |\n|---|---|---|")
    scored = []
    for name, drafter in drafters.items():
        if warning := drafter.attach(target):
            print(warning)
        scored.append([rounds for batch in batches for rounds in replay(drafter.network, batch)])
        first, found = summarize(scored[0], DEPTH), summarize(scored[-1], DEPTH)
        length = "{:.3f} ({:.2f} to {:.2f})".format(found.acceptance_length, *found.ci95)
        gain = found.acceptance_length - first.acceptance_length, *paired_interval(scored[0], scored[-1])
        print(f"| {name} | {length} |", "{:+.3f} ({:+.3f} to {:+.3f}) |".format(*gain), flush=True)


if __name__ == "__main__":
    main()
