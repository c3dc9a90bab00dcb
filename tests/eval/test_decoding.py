"""Sampled drafts: the rejection rule keeps the target's distribution, and replay predicts what it accepts."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.regenerate.local import Request
from drafthead.eval.acceptance.replay import sampled_hits, written_probs
from drafthead.eval.decoding import Matching, Rejection, decode
from drafthead.eval.evaluation import Options, compare
from drafthead.models.decoding.sampling import target_probs
from drafthead.models.decoding.tree import Tree
from support import tiny, twins

TEXTS = 3000
LENGTH = 3
DRAFT_VOCABULARY = torch.tensor([0, 1, 3])
# The logits of the next token, for each last one.
TARGET = torch.tensor([[1.0, 0.2, 0.5, -1.0], [0.0, 1.0, -1.5, 0.6], [0.3, -1.0, 0.8, 0.1], [-1.2, 0.4, 0.2, 0.9]])
DRAFTER = torch.tensor([[0.0, 1.0, 0.5], [1.0, 0.5, 0.0], [0.2, 0.0, 1.0], [0.5, 0.0, 0.3]])


def written_by(rule, tree):
    """Speculative decoding of the two Markov chains."""
    text = [0]
    while len(text) <= LENGTH:
        num_written = len(text) - 1
        round_tree = tree.cut(LENGTH - num_written - 1)
        tokens = text[-1:]
        for path in round_tree.paths:
            guesses = rule.choose_drafts(DRAFTER[tokens[round_tree.nodes[path[:-1]]]][None], path[-1] + 1)
            tokens.append(int(DRAFT_VOCABULARY[guesses[0, -1]]))
        nodes, target_token = rule.verify(round_tree, tokens[1:], TARGET[tokens], num_written)
        text += [*(tokens[node] for node in nodes[1:]), target_token]
    return tuple(text[1:])


def surprise(counts, probabilities):
    """Pearson's statistic, in standard deviations above what chance gives."""
    if not counts.keys() <= {outcome for outcome, p in probabilities.items() if p > 0}:
        return np.inf
    total = sum(counts.values())
    cells = [(counts[outcome], total * p) for outcome, p in probabilities.items() if total * p >= 5]
    statistic = sum((count - expected) ** 2 / expected for count, expected in cells)
    return (statistic - len(cells)) / np.sqrt(2 * len(cells))


def markov_surprise(make_rule, tree, settings, texts=TEXTS):
    step = target_probs(TARGET, settings)
    exact = {text: float(step[[0, *text[:-1]], list(text)].prod()) for text in product(range(4), repeat=LENGTH)}
    return surprise(Counter(written_by(make_rule(Request([0], LENGTH), seed), tree) for seed in range(texts)), exact)


def rejection(kind, settings):
    return lambda request, seed: kind(request, settings, seed, 2, DRAFT_VOCABULARY)


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"top_k": 3, "top_p": 0.75}])
def test_sampled_drafts_keep_the_targets_distribution(limits):
    settings = GenerationSettings(temperature=0.8, **limits)
    assert markov_surprise(rejection(Rejection, settings), Tree.chain(2), settings) < 3


@pytest.mark.slow
def test_a_tree_of_greedy_drafts_keeps_it_too():
    settings = GenerationSettings(temperature=0.8, top_k=3)
    tree = Tree.of([[0], [1], [0, 0], [1, 1]])
    assert markov_surprise(lambda request, seed: Matching(request, settings, seed), tree, settings) < 3


@pytest.mark.parametrize(
    "fault",
    [{"residual": lambda rule, p, q: p}, {"accepts": lambda rule, p, q: bool(next(rule.accept_uniforms) * p < q)}],
)
def test_a_broken_rule_does_not(fault):
    settings = GenerationSettings(temperature=0.8)
    broken = type("Broken", (Rejection,), fault)
    assert markov_surprise(rejection(broken, settings), Tree.chain(2), settings, texts=1000) > 6


def test_the_law_applies_temperature_then_top_k_then_top_p():
    logits = 2 * torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
    probs = target_probs(logits, GenerationSettings(temperature=2, top_k=3, top_p=0.75))
    assert probs.tolist() == [pytest.approx([0, 4 / 7, 0, 3 / 7])]


@pytest.mark.slow
@pytest.mark.parametrize("any_drafter", ["eagle3", "dflash2"], indirect=True)
def test_the_whole_decoder_follows_the_targets_distribution(target, any_drafter):
    settings = GenerationSettings(temperature=2.5, top_k=3)
    (prompt,) = twins.encoded(target, 1, seed=4)
    exact = {(): 1.0}
    for _ in range(3):
        logits = target.model(torch.tensor([[*prompt, *text] for text in exact])).logits[:, -1]
        rows = zip(exact.items(), target_probs(logits, settings).tolist(), strict=True)
        exact = {(*text, token): p * q for (text, p), row in rows for token, q in enumerate(row) if q}
    replies = [
        list(decode(target, any_drafter, Request(prompt, 3), Tree.chain(3), settings, seed, sampled_drafts=True))
        for seed in range(400)
    ]
    assert {len(rounds) for rounds in replies} == {2, 3}  # the draft is accepted in some, and rejected in others
    assert surprise(Counter(tuple(token for tokens in rounds for token in tokens) for rounds in replies), exact) < 3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle3"], indirect=True)
def test_sampled_replay_agrees_with_sampled_decoding(target, trained):
    prompts = list(map(Conversation.of_prompt, tiny.prompts(120, seed=21)))
    settings = GenerationSettings(temperature=1.6, top_k=12, top_p=0.95)
    options = Options(generation=settings, drafts="sampled", max_new_tokens=16, depth=3, decode=True)
    (decoded,) = compare([trained], target, prompts, options)
    replayed = decoded.by_depth[-1]
    margin = np.hypot(*(np.ptp(score.ci95) / 2 for score in (replayed, decoded)))
    assert 0 < abs(replayed.acceptance_length - decoded.acceptance_length) < margin < 0.15
    assert decoded.drafts == "sampled"
    assert decoded.acceptance_length > 1.3


@torch.no_grad()
def test_replay_accepts_a_written_token_with_probability_q_over_p(target, any_drafter):
    settings = GenerationSettings(temperature=1.6, top_k=12)
    batch = twins.batch_of(target, any_drafter, twins.documents(target, 6), depth=2)
    states = any_drafter.unroll(batch)
    labels = any_drafter.draft_ids(batch.labels)
    draft_probs = (twins.unrolled_logits(any_drafter, batch) / 1.6).softmax(-1)
    q = draft_probs.gather(-1, labels[..., None].clamp(min=0)).squeeze(-1)
    probs = target_probs(target.teacher.logits(batch.features.final), settings)
    p = probs[batch.depth_rows, batch.labels]
    chances = (q / p).where(batch.valid & (labels >= 0), 0)
    written = written_probs(batch, target.teacher, settings)
    for uniform in chances[chances > 0].clamp(max=1).quantile(torch.tensor([0.2, 0.5, 0.8])).mul(0.999).tolist():
        hits = sampled_hits(any_drafter, batch, states, written, settings, torch.full_like(chances, uniform))
        assert hits.tolist() == (uniform < chances).cummin(dim=1).values.tolist()
        assert hits.any()
        assert not hits.all()


@pytest.mark.parametrize("method", ["medusa"], indirect=True)
def test_drafts_stay_greedy_where_no_engine_samples_them(cli, finished_run):
    result = cli("eval", finished_run, "--temperature", 1, "--top-k", 5, "--top-p", 0.9, "--drafts", "sampled")
    assert "No engine samples the drafts of medusa" in result.err
    assert "temperature 1, top-k 5 and top-p 0.9, with greedy drafts" in result.out
