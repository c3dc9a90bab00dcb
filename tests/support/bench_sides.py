"""Sides of an A/B test whose replies and times are made up."""

import random

import numpy as np

from drafthead.eval.bench.comparison import compare_sides
from drafthead.eval.bench.measurement import BenchWorkload, ChatPrompt, Repeat, SideMeasurement, TimedReply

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
