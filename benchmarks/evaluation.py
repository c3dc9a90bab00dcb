"""Hold the evaluation to what it stands in for. Run the timed parts on a quiet machine.

    python benchmarks/evaluation.py replay RUN                    replay against decoding each depth and tree
    python benchmarks/evaluation.py speedup RUN                   the predicted speed-up against live decoding
    python benchmarks/evaluation.py trees RUN --published FILE    searched trees against someone else's

FILE is a JSON list of rank paths, best first, such as Medusa's mc_sim_7b_63.
"""

import argparse
import json
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from drafthead.cli.evaluate import validation_prompts
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.tokenization import Chat
from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
from drafthead.eval.acceptance.breakdown import by_prompt
from drafthead.eval.acceptance.rank_tables import walk_chain, walk_tree
from drafthead.eval.acceptance.statistics import length_of, paired_gain
from drafthead.eval.decoding import decode
from drafthead.eval.evaluation import Options, compare
from drafthead.eval.references import ReplyStore, request_for
from drafthead.eval.scorer import Scorer
from drafthead.eval.speedup import predict
from drafthead.export.opening import open_drafter
from drafthead.models.decoding.tree import Tree
from drafthead.progress import SILENT
from drafthead.run_dir import RunFolder

GREEDY = GenerationSettings()


def decode_each(drafter, target, prompts, options, trees):
    """For each tree: the rounds, and the seconds of the prefills and of the rest. They take turns on each prompt."""
    totals = [Counter() for _ in trees]
    for prompt in prompts:
        request = request_for(prompt.opening, Chat(target, GREEDY), options.max_new_tokens)
        for tree, total in zip(trees, totals, strict=True):
            started, rounds = time.perf_counter(), decode(target, drafter.network, request, tree, GREEDY)
            next(rounds)
            prefilled, count = time.perf_counter(), sum(1 for _ in rounds)
            total.update(rounds=count, prefill=prefilled - started, decoding=time.perf_counter() - prefilled)
    return totals


def replay(drafter, target, prompts, options, given):
    started = time.perf_counter()  # writing the replies and searching the trees count too
    (found,) = compare([drafter], target, prompts, replace(options, depth=5, trees=(7, 15, 31)))
    replaying = time.perf_counter() - started
    trees = [Tree.chain(chain.depth) for chain in found.by_depth] + [Tree.of(tree.paths) for tree in found.trees]
    totals = decode_each(drafter, target, prompts, options, trees)
    print("| Drafts | Depth | Rounds: replay, decoding | Decoding |\n|---|---|---|---|")
    for tree, score, total in zip(trees, [*found.by_depth, *found.trees], totals, strict=True):
        seconds = total["prefill"] + total["decoding"]
        print(f"| {len(tree)} | {tree.depth} | {score.rounds}, {total['rounds']} | {seconds:.0f} s |")
    decoding = sum(total["prefill"] + total["decoding"] for total in totals)
    print(f"Replay {replaying:.0f} s, decoding {decoding:.0f} s: {decoding / replaying:.1f}x")


def speedup(drafter, target, prompts, options, given):
    (found,) = compare([drafter], target, prompts, replace(options, depth=3))
    load = predict(found, target, drafter.network, "local").chosen_load
    plain, *totals = decode_each(drafter, target, prompts, options, [Tree.chain(depth) for depth in range(4)])
    print("| Method | Depth | Per token: predicted, measured | End to end: predicted, measured |\n|---|---|---|---|")
    for level, total in enumerate(totals):
        per_token = plain["decoding"] / total["decoding"]
        end_to_end = (plain["prefill"] + plain["decoding"]) / (total["prefill"] + total["decoding"])
        pairs = [(load.per_token[level], per_token), (load.end_to_end[level], end_to_end)]
        cells = [f"{ours:.2f}, {real:.2f} ({ours / real - 1:+.1%})" for ours, real in pairs]
        print(f"| {found.method} | {level + 1} | {' | '.join(cells)} |", flush=True)


def trees(drafter, target, prompts, options, given):
    paths = json.loads(given.published.read_text())
    depth = max(map(len, paths))
    depth = min(depth, drafter.network.config.depth) if drafter.network.fixed_depth else depth
    paths = [path for path in paths if len(path) <= depth]
    published = {size: Tree.of(paths[:size]) for size in (7, 15, 31, len(paths))}
    store = ReplyStore.load([given.replies] if given.replies else [])
    scorer = Scorer([drafter], target, replace(options, depth=depth, trees=list(published)), store, SILENT)
    (searched,), (tables,) = scorer.search_trees(prompts), scorer.tabulate("", prompts)
    chain = by_prompt(walk_chain(tables, depth))
    print(f"Chain of {depth}: {length_of(chain):.3f}")
    print("| Nodes | Published | Searched | Over the published (paired 95%) | Over the chain |\n|---|---|---|---|---|")
    for size in published:
        theirs, ours = (by_prompt(walk_tree(tables, found[size])) for found in (published, searched))
        gains = f"{paired_gain(theirs, ours)} | {paired_gain(chain, ours)}"
        print(f"| {size} | {length_of(theirs):.3f} | {length_of(ours):.3f} | {gains} |")


def main():
    parts = {part.__name__: part for part in (replay, speedup, trees)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("run")
    parser.add_argument("--prompts", default=EVALUATION_PROMPTS)
    parser.add_argument("--limit", type=int, help="of the prompts, and of those that trees are searched on")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--published", type=Path)
    parser.add_argument("--replies", type=Path, help="the --output of an eval, whose replies `trees` reuses")
    given = parser.parse_args()
    if given.part == "trees" and not given.published:
        parser.error("trees needs --published")
    drafter, search = open_drafter(given.run), validation_prompts(RunFolder(given.run), wanted=True)[: given.limit]
    options = Options(generation=GREEDY, max_new_tokens=given.max_new_tokens, turns=1, tree_prompts=search)
    parts[given.part](drafter, drafter.load_target(), read_conversations(given.prompts)[: given.limit], options, given)


if __name__ == "__main__":
    main()
