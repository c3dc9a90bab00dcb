"""Sides of an A/B test whose replies and times are made up."""

import random

import numpy as np

from drafthead.eval.bench.comparison import compare_sides
from drafthead.eval.bench.measurement import (
    BenchWorkload,
    ChatPrompt,
    EngineCounters,
    Repeat,
    SideMeasurement,
    TimedReply,
)

PROMPTS = [ChatPrompt(task="ab"[i % 2], messages=[{"role": "user", "content": str(i)}]) for i in range(8)]


WORDS = "the river stone light garden winter engine letter market silver window travel answer because under".split()  # noqa: SIM905


def sentence(seed):
    """Return thirty random words."""
    return " ".join(random.Random(seed).choices(WORDS, k=30))


TEXTS = [sentence(prompt) for prompt in range(len(PROMPTS))]


def side(seed=0, slower=1.0, spread=0.0, changes=lambda repeat, prompt: {}, loads=(1,), **settings):
    """Return a made-up side. `changes` gives the fields that replace those of a reply.

    A whole repeat is slow or quick together, by `spread`, as on a shared machine.
    """
    draws = np.random.default_rng(seed)
    workload = BenchWorkload(prompts=PROMPTS, concurrency=loads, **settings)

    def repeat(load, number):
        slowdown = slower * draws.lognormal(0, spread)
        replies = []
        for prompt in workload.request_order(load, number):
            times = np.cumsum(slowdown * (1 + prompt % 2) * 0.01 * draws.lognormal(0, spread / 4, 3)).tolist()
            reply = {"chunks": times, "finished": times[-1], "tokens": 5, "prompt_tokens": 12 * (prompt + 1)}
            reply["text"] = TEXTS[prompt]
            replies.append(TimedReply(prompt=prompt, **reply | changes(number, prompt)))
        return Repeat(replies=replies, seconds=sum(reply.finished for reply in replies) / load)

    repeats = [[repeat(load, number) for number in range(workload.repeats)] for load in loads]
    return SideMeasurement(session="", url="", model=None, workload=workload, loads=repeats)


def judged(baseline, candidate, *margins):
    """Return the result of comparing two sides."""
    return compare_sides({"baseline": baseline, "candidate": candidate}, *margins)


def status(result, figure):
    """Return the status of the only check of this figure."""
    (check,) = (check for check in result.checks if check.figure == figure)
    return check.status


FIRST_TOKEN = 0.5


def stepping_side(gap_by_load, tokens_per_chunk=1, depth=None, first_token=FIRST_TOKEN, **counted):
    """Return a side whose replies have ten steps. One of those also read a prompt, and so took ten times as long."""
    workload = BenchWorkload(prompts=PROMPTS, concurrency=list(gap_by_load), repeats=3)
    counters = EngineCounters(rounds=10, drafted=10 * depth - 1, **counted) if depth else EngineCounters()

    def repeat(gap):
        chunks = [first_token, *(first_token + gap * step for step in range(10, 20))]
        tokens = 1 + round(10 * tokens_per_chunk)
        reply = TimedReply(prompt=0, chunks=chunks, finished=chunks[-1], tokens=tokens, prompt_tokens=16)
        return Repeat(replies=[reply, TimedReply(prompt=1, error="HTTP 500")], seconds=1, engine=counters)

    loads = [[repeat(gap)] * 3 for gap in gap_by_load.values()]
    return SideMeasurement(session="", url="", model=None, workload=workload, loads=loads)
