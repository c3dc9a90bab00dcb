"""What a saved A/B test says of the time of a plain decoding step and of a round, by which a prediction is calibrated.

A server streams one chunk for each step or round. The median gap between chunks is thus the time of one, and leaves out
the steps that also read another request's prompt.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from drafthead.errors import InputError
from drafthead.eval.bench.measurement import (
    SIDES,
    Repeat,
    SideMeasurement,
    TimedReply,
    replies_of,
    require_same_workload,
    successful,
)
from drafthead.eval.bench.metrics import load_figures

# Some tokens have no text and so no chunk. More than this many to a chunk means that a step gave several.
MAX_TOKENS_PER_PLAIN_CHUNK = 1.1
MAX_DEPTH_DEVIATION = 0.25  # of the mean from a whole number, as a reply's last round may draft less
MAX_QUEUED_SHARE = 0.25  # of a request's time, by which the candidate's first token may come later
MEASURE_AGAIN = "Run `drafthead bench` with the target alone as the baseline, and with a drafter as the candidate."
ONE_DEPTH = "Set the export's depth, so that it is the same at every load."


class LoadTimes(NamedTuple):
    """What the two servers took at one concurrency."""

    step_seconds: float  # the baseline's, for one token
    round_seconds: float  # the candidate's
    tokens_per_round: float
    depth: int


class StepTimes(NamedTuple):
    """What the two servers took at each concurrency, and for what requests."""

    by_load: dict[int, LoadTimes]  # ascending, from 1
    unusable_loads: dict[int, InputError]  # the others, each with the reason
    first_token_seconds: float  # the baseline's, for a lone request
    prompt_length: int
    reply_length: float

    @staticmethod
    def load(folder: Path, depth: int | None = None) -> "StepTimes":
        """Read the output of `drafthead bench`. Without `depth`, the candidate's own counters must tell it."""
        baseline, candidate = (SideMeasurement.load(folder / f"{side}.json") for side in SIDES)
        require_same_workload(baseline.workload, candidate.workload, subject=f"The two sides in {folder}")
        loads = sorted(baseline.workload.concurrency)
        if loads[0] != 1:
            raise InputError(
                f"The test in {folder} has no concurrency of 1", "Run `drafthead bench` with that load too."
            )
        by_load = {}
        unusable_loads = {}
        for load in loads:
            try:
                by_load[load] = _load_times(baseline.repeats_at(load), candidate.repeats_at(load), load, depth)
            except InputError as error:
                if load == 1:
                    raise
                unusable_loads[load] = error
        lone_repeats = baseline.repeats_at(1)
        replies = _answered(lone_repeats, "baseline")
        return StepTimes(
            by_load=by_load,
            unusable_loads=unusable_loads,
            first_token_seconds=_first_token_seconds(replies),
            prompt_length=round(fmean(reply.prompt_tokens or 1 for reply in replies)),
            reply_length=fmean(reply.tokens or 1 for reply in replies),
        )


def _load_times(baseline: Sequence[Repeat], candidate: Sequence[Repeat], load: int, depth: int | None) -> LoadTimes:
    plain_replies = _answered(baseline, "baseline")
    drafted_replies = _answered(candidate, "candidate")
    if _tokens_per_chunk(plain_replies) > MAX_TOKENS_PER_PLAIN_CHUNK:
        raise InputError(
            f"At concurrency {load} the baseline streams several tokens in a chunk, so its steps cannot be timed",
            f"{MEASURE_AGAIN} Both must stream every step. The replies must have dozens of tokens.",
        )
    tokens_per_round = _tokens_per_chunk(drafted_replies)
    if tokens_per_round <= MAX_TOKENS_PER_PLAIN_CHUNK:
        raise InputError(
            f"At concurrency {load} the candidate gets hardly any draft accepted, or drafts none",
            f"{MEASURE_AGAIN} Its drafter must yield over {MAX_TOKENS_PER_PLAIN_CHUNK} tokens a round. {ONE_DEPTH}",
        )
    # A candidate that queues requests runs a smaller batch, so its rounds would look too quick.
    delay = _first_token_seconds(drafted_replies) - _first_token_seconds(plain_replies)
    was_preempted = any(repeat.engine.preemptions for repeat in candidate)
    if was_preempted or delay > MAX_QUEUED_SHARE * fmean(reply.finished for reply in drafted_replies):
        raise InputError(
            f"At concurrency {load} the candidate kept requests waiting",
            "Give it room for that many at once, and run `drafthead bench` again.",
        )
    step_seconds = _median_gap(baseline)
    round_seconds = _median_gap(candidate)
    if round_seconds <= step_seconds:
        raise InputError(
            f"At concurrency {load} the candidate's round is no slower than the baseline's plain step, "
            "so the servers differ in more than the drafter",
            f"{MEASURE_AGAIN} Give both the same hardware and settings.",
        )
    return LoadTimes(step_seconds, round_seconds, tokens_per_round, _depth(candidate, load, depth))


def _answered(repeats: Sequence[Repeat], side: str) -> list[TimedReply]:
    """Return the replies that took several steps, and whose tokens the server has counted."""
    replies = [reply for reply in successful(replies_of(repeats)) if len(reply.chunks) > 1 and reply.tokens]
    if not replies:
        raise InputError(f"The {side} streamed no reply with a count of its tokens", MEASURE_AGAIN)
    return replies


def _tokens_per_chunk(replies: Sequence[TimedReply]) -> float:
    """Return the mean over all chunks but each reply's first, which comes from the prefill."""
    return sum((reply.tokens or 1) - 1 for reply in replies) / sum(len(reply.chunks) - 1 for reply in replies)


def _first_token_seconds(replies: Sequence[TimedReply]) -> float:
    return fmean(reply.chunks[0] for reply in replies)


def _median_gap(repeats: Sequence[Repeat]) -> float:
    milliseconds = load_figures(repeats)["gap_p50"]
    assert milliseconds is not None
    return milliseconds / 1000


def _depth(repeats: Sequence[Repeat], load: int, given: int | None) -> int:
    """Return the drafts of a round by the engine's counters, or else as the user gave them."""
    counted = [repeat.engine for repeat in repeats if repeat.engine.rounds and repeat.engine.drafted]
    if not counted:
        if given is None:
            raise InputError("The candidate's counters do not tell its depth", "Name it with --bench-depth.")
        return given
    mean_depth = sum(rises.drafted or 0 for rises in counted) / sum(rises.rounds or 0 for rises in counted)
    depth = round(mean_depth)
    if abs(mean_depth - depth) > MAX_DEPTH_DEVIATION or not depth:
        raise InputError(
            f"At concurrency {load} the candidate drafted to several depths", f"{MEASURE_AGAIN} {ONE_DEPTH}"
        )
    if given not in (None, depth):
        raise InputError(f"The candidate drafted to depth {depth}, not {given}", "Leave out --bench-depth.")
    return depth
