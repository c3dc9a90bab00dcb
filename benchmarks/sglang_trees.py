"""Compare each fixed tree that a run's evaluation scored with the trees that SGLang picks for the exported flags.

    .venv/bin/python benchmarks/sglang_trees.py runs/quickstart .venv-sglang/lib/python3.11/site-packages

SGLang's own functions choose the nodes. They are taken from its source, as importing it needs its kernels. The drafter
is ours, and both kinds of tree are replayed on the same greedy replies.
"""

import argparse
import ast
import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from drafthead.cli.evaluate import evaluation_prompts
from drafthead.configs.sections.eval import EvalSettings
from drafthead.eval.acceptance.loops import is_looping
from drafthead.eval.decoding import likeliest
from drafthead.eval.references import ReferenceWriter, ReplyStore
from drafthead.export.opening import open_drafter
from drafthead.models.decoding.tree import Tree
from drafthead.run_dir import RunFolder

FUNCTIONS = {
    "spec_utils.py": ("select_top_k_tokens", "_select_top_k_tokens_first", "_select_top_k_tokens_later"),
    "eagle_utils.py": ("organize_draft_results",),
}


def sglang_functions(site_packages):
    """Return SGLang's functions that select a tree, without their decorators."""
    names = {"torch": torch, "fast_topk": torch.topk, "maybe_detect_oob": lambda *_: None}
    for file, wanted in FUNCTIONS.items():
        source = (site_packages / "sglang/srt/speculative" / file).read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef) and node.name in wanted:
                node.decorator_list = []
                exec(f"from __future__ import annotations\n{ast.unparse(node)}", names)
    return SimpleNamespace(**names)


def dynamic_paths(sglang, drafter, state, tree):
    """Return the tokens on the path to each node that SGLang would verify."""
    width = tree.beam_width
    _, states, hidden = state.last_row
    tokens = state.last_row.root
    scores = None
    steps = []
    paths = []  # of every candidate, in SGLang's order
    beams = [()]
    for depth_index in range(tree.depth):
        probs, draft_ids = drafter.logits(states, depth_index, tokens).softmax(-1).topk(width)
        guesses = drafter.vocabulary[draft_ids]
        paths += [(*beam, token) for beam, row in zip(beams, guesses.tolist(), strict=True) for token in row]
        tokens, hidden, scores, step = sglang.select_top_k_tokens(depth_index, probs, guesses, hidden, scores, width)
        steps.append(step)
        beams = [paths[index] for index in step[2][0, -width:].tolist()]
        if depth_index + 1 < tree.depth:
            # As in SGLang, a row keeps its own cache when another beam takes its place.
            own_slots = torch.eye(width, dtype=torch.bool).repeat(1, depth_index + 1)
            mask = torch.cat([own_slots.new_ones(width, state.num_rows), own_slots], dim=1)
            positions = torch.full_like(tokens, state.num_rows + depth_index)
            states, hidden = drafter.step(depth_index + 1, tokens, hidden, positions, mask, state.cache)
    state.cache.truncate(state.num_rows)
    _, chosen, _ = sglang.organize_draft_results(*map(list, zip(*steps, strict=True)), len(tree) + 1)
    return {paths[index] for index in chosen[0].tolist()}


def fixed_paths(drafter, state, tree):
    """Return the tokens on the path to each node of the tree itself."""
    drafts = drafter.propose(state, tree, likeliest)
    return {tuple(drafts[tree.nodes[path[: end + 1]] - 1] for end in range(len(path))) for path in tree.paths}


def count_rounds(drafter, turn, features, propose):
    """Return the rounds that write a reply after its first token, if `propose(state)` gives each round's paths."""
    text = turn.request.prompt + turn.reply
    state = drafter.start()
    root = len(turn.request.prompt)
    rounds = 0
    while root < len(text) - 1:
        drafter.extend(state, torch.tensor(text[state.num_rows : root + 1]), features[state.num_rows : root])
        paths = propose(state)
        accepted = 0
        while root + accepted + 2 < len(text) and tuple(text[root + 1 : root + accepted + 2]) in paths:
            accepted += 1
        root += accepted + 1
        rounds += 1
    return rounds


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("site_packages", type=Path, help="the folder that holds the package sglang")
    parser.add_argument("--prompts", type=int, default=24)
    arguments = parser.parse_args()
    sglang = sglang_functions(arguments.site_packages)
    evaluation = json.loads((arguments.run / "eval/eval.json").read_text())
    trained = open_drafter(arguments.run)
    target = trained.load_target()
    trained.attach(target)
    drafter = trained.network

    store = ReplyStore.load([arguments.run / "eval"])
    writer = ReferenceWriter(
        target, trained.record.generation, evaluation["max_new_tokens"], drafter.config.taps, store
    )
    prompts = list(enumerate(evaluation_prompts(EvalSettings(), RunFolder(arguments.run), {})[1]))
    prompts = prompts[:: max(1, len(prompts) // arguments.prompts)]
    turns = [
        (turn, features) for turn, features in writer.turns(prompts, 1, lambda _: None) if not is_looping(turn.reply)
    ]
    num_tokens = sum(len(turn.reply) - 1 for turn, _ in turns)
    print(f"{len(turns)} replies, {num_tokens} tokens\n")
    print("| Nodes | Steps | Top-k | Fixed | SGLang's |\n|---|---|---|---|---|")
    for score in evaluation["trees"]:
        tree = Tree.of(score["paths"])
        ways = [partial(fixed_paths, drafter, tree=tree), partial(dynamic_paths, sglang, drafter, tree=tree)]
        fixed, dynamic = (num_tokens / sum(count_rounds(drafter, *turn, way) for turn in turns) for way in ways)
        print(f"| {len(tree)} | {tree.depth} | {tree.beam_width} | {fixed:.3f} | {dynamic:.3f} |", flush=True)


if __name__ == "__main__":
    main()
