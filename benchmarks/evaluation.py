"""Compare the evaluation's shortcuts with the real thing. Run the timed parts on a quiet machine.

    python benchmarks/evaluation.py replay RUN                    replay against decoding each depth and tree
    python benchmarks/evaluation.py speedup RUN                   the predicted speed-up against live decoding
    python benchmarks/evaluation.py trees RUN --published FILE    searched trees against someone else's

FILE is a JSON list of rank paths, best first, such as Medusa's mc_sim_7b_63.
"""

import argparse
import json
import time
from dataclasses import dataclass, replace
from pathlib import Path

from drafthead.cli.evaluate import tree_search_prompts
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.tokenization import Chat
from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
from drafthead.eval.acceptance.breakdown import group_by_prompt
from drafthead.eval.acceptance.rank_tables import walk_chain, walk_tree
from drafthead.eval.acceptance.statistics import paired_gain, pooled_acceptance_length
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
TREE_SIZES = (7, 15, 31)


@dataclass
class DecodingTotals:
    """What decoding all prompts with one chain or tree took."""

    rounds: int = 0
    prefill_seconds: float = 0
    decoding_seconds: float = 0

    @property
    def seconds(self):
        """The time of the prefills and the decoding together."""
        return self.prefill_seconds + self.decoding_seconds


def decode_with_each(trees, drafter, target, prompts, options):
    """Decode the prompts with each tree, and return each tree's totals.

    The trees take turns on each prompt, so that a slow moment of the machine hits all alike.
    """
    chat = Chat(target, GREEDY)
    totals = [DecodingTotals() for _ in trees]
    for prompt in prompts:
        request = request_for(prompt.opening, chat, options.max_new_tokens)
        for tree, total in zip(trees, totals, strict=True):
            started = time.perf_counter()
            rounds = decode(target, drafter.network, request, tree, GREEDY)
            next(rounds)  # the prefill
            prefilled = time.perf_counter()
            total.rounds += sum(1 for _ in rounds)
            total.decoding_seconds += time.perf_counter() - prefilled
            total.prefill_seconds += prefilled - started
    return totals


def print_header(*headings):
    """Print the head of a Markdown table."""
    print_row(*headings)
    print("|" + "|".join("---" for _ in headings) + "|")


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def compare_replay(drafter, target, prompts, options):
    """Print the rounds and the time of replay beside those of decoding each chain and tree."""
    started = time.perf_counter()  # writing the replies and searching the trees count too
    (evaluation,) = compare([drafter], target, prompts, replace(options, depth=5, trees=TREE_SIZES))
    replay_seconds = time.perf_counter() - started

    trees = [Tree.chain(chain.depth) for chain in evaluation.by_depth]
    trees += [Tree.of(tree.paths) for tree in evaluation.trees]
    scores = [*evaluation.by_depth, *evaluation.trees]
    totals = decode_with_each(trees, drafter, target, prompts, options)
    print_header("Drafts", "Depth", "Rounds: replay, decoding", "Decoding")
    for tree, score, total in zip(trees, scores, totals, strict=True):
        print_row(len(tree), tree.depth, f"{score.rounds}, {total.rounds}", f"{total.seconds:.0f} s")
    decoding_seconds = sum(total.seconds for total in totals)
    print(f"Replay {replay_seconds:.0f} s, decoding {decoding_seconds:.0f} s: {decoding_seconds / replay_seconds:.1f}x")


def compare_speedup(drafter, target, prompts, options):
    """Print the speed-up that timing predicts beside that of live decoding, for depths 1 to 3."""

    def cell(predicted, measured):
        return f"{predicted:.2f}, {measured:.2f} ({predicted / measured - 1:+.1%})"

    (evaluation,) = compare([drafter], target, prompts, replace(options, depth=3))
    prediction = predict(evaluation, target, drafter.network, "local").chosen_load
    chains = [Tree.chain(depth) for depth in range(4)]  # depth 0 is plain decoding
    plain, *totals = decode_with_each(chains, drafter, target, prompts, options)
    print_header("Method", "Depth", "Per token: predicted, measured", "End to end: predicted, measured")
    for depth, total in enumerate(totals, start=1):
        predicted = prediction.chain(depth)
        per_token = cell(predicted.per_token, plain.decoding_seconds / total.decoding_seconds)
        end_to_end = cell(predicted.end_to_end, plain.seconds / total.seconds)
        print_row(evaluation.method, depth, per_token, end_to_end)


def compare_trees(drafter, target, prompts, options, published_paths, store):
    """Print the acceptance length of searched trees beside that of the first paths of a published one."""
    published_depth = max(len(path) for path in published_paths)
    depth = min(published_depth, drafter.network.config.max_depth)
    paths = [path for path in published_paths if len(path) <= depth]
    published_trees = {size: Tree.of(paths[:size]) for size in (*TREE_SIZES, len(paths))}

    options = replace(options, depth=depth, trees=list(published_trees))
    scorer = Scorer([drafter], target, options, store, SILENT)
    (searched_trees,) = scorer.search_trees(prompts)
    depths = scorer.scored_depths(drafter.network, [*published_trees.values(), *searched_trees.values()])
    (rank_tables,) = scorer.tabulate(prompts, [depths], task_name="Evaluating")
    chain = group_by_prompt(walk_chain(rank_tables, depth))
    print(f"Chain of {depth}: {pooled_acceptance_length(chain):.3f}")
    print_header("Nodes", "Published", "Searched", "Over the published (paired 95%)", "Over the chain")
    for size in published_trees:
        published = group_by_prompt(walk_tree(rank_tables, published_trees[size]))
        searched = group_by_prompt(walk_tree(rank_tables, searched_trees[size]))
        lengths = [f"{pooled_acceptance_length(rounds):.3f}" for rounds in (published, searched)]
        print_row(size, *lengths, paired_gain(published, searched), paired_gain(chain, searched))


def parse_arguments():
    """Return the command line's arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["replay", "speedup", "trees"])
    parser.add_argument("run")
    parser.add_argument("--prompts", default=EVALUATION_PROMPTS)
    parser.add_argument("--limit", type=int, help="the most prompts to evaluate on, and to search trees on")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--published", type=Path)
    parser.add_argument("--replies", type=Path, help="the --output of an eval, whose replies `trees` reuses")
    arguments = parser.parse_args()
    if arguments.part == "trees" and not arguments.published:
        parser.error("trees needs --published")
    return arguments


def main():
    """Run the part that the command line names."""
    arguments = parse_arguments()
    drafter = open_drafter(arguments.run)
    target = drafter.load_target()
    prompts = read_conversations(arguments.prompts)[: arguments.limit]
    tree_prompts = tree_search_prompts(RunFolder(arguments.run), required=True)[: arguments.limit]
    options = Options(generation=GREEDY, max_new_tokens=arguments.max_new_tokens, turns=1, tree_prompts=tree_prompts)
    if arguments.part == "replay":
        compare_replay(drafter, target, prompts, options)
    elif arguments.part == "speedup":
        compare_speedup(drafter, target, prompts, options)
    else:
        store = ReplyStore.load([arguments.replies] if arguments.replies else [])
        published_paths = json.loads(arguments.published.read_text())
        compare_trees(drafter, target, prompts, options, published_paths, store)


if __name__ == "__main__":
    main()
