"""What an evaluation means for someone who has to decide, in plain words."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from drafthead.eval.acceptance import Acceptance
from drafthead.eval.result import Evaluation, Speedup

WORTH_IT = 1.15  # less than this could be the prediction's own error
LOW_COVERAGE = 0.9


class Verdict(NamedTuple):
    tone: Literal["good", "unsure", "bad"]
    headline: str
    findings: list[str]


def verdict(found: Evaluation) -> Verdict:
    speed = found.speedup
    assert speed is not None
    findings = [*_load(speed), *_traffic(found), _lookup(found, speed), *_safety(found), *_training(found)]
    figures = f"{speed.per_token:.2f}x per token and {speed.end_to_end:.2f}x end to end"
    figures += f" at concurrency {speed.concurrency} on {speed.where}"
    at_best = f"the best depth, {speed.best_depth}, gives {figures}."
    if min(speed.per_token, speed.end_to_end) <= 1:
        return Verdict("bad", f"Slower than plain decoding: {at_best}", findings)
    if speed.per_token < WORTH_IT:
        return Verdict("unsure", f"Too close to call: {at_best}", findings)
    return Verdict("good", f"Worth serving, at depth {speed.best_depth}: {figures}.", findings)


def ranking(evaluations: Mapping[str, Evaluation]) -> Verdict:
    """Of several drafters by name, each against the first."""
    first, findings, ahead = next(iter(evaluations)), [], []
    for name, found in evaluations.items():
        if gain := found.gain:
            low, high = gain.ci95 if found.prompts > 1 else (0, 0)
            relation = "is ahead of" if low > 0 else "is behind" if high < 0 else "cannot be told from"
            findings.append(f"{name} {relation} {first}: {gain} tokens per round.")
            ahead += [(gain.difference, name)] * (low > 0)
    findings += [f"{name}: {verdict(found).headline}" for name, found in evaluations.items()]
    if ahead:
        return Verdict("good", f"{max(ahead)[1]} accepts the most, and more than {first} beyond noise.", findings)
    return Verdict("unsure", f"No drafter accepts more than {first}, beyond noise.", findings)


def _load(speed: Speedup) -> Iterator[str]:
    last = speed.by_load[-1].concurrency
    if speed.pays_up_to is None:
        yield f"It pays at no concurrency from 1 to {last}."
    elif speed.stops_paying_at is None:
        yield f"That depth still pays at concurrency {last}, the highest that was looked at."
    else:
        yield f"That depth pays up to concurrency {speed.pays_up_to}, and no longer at {speed.stops_paying_at}."
    if not speed.estimated:
        yield "If it will be served elsewhere, name that device: --accelerator, or eval.accelerator in the recipe."
    own_cache = f", and its own cache adds {speed.kv_overhead:.0%} to each token's" * (speed.kv_overhead > 0)
    size = f"{speed.drafter_bytes / 1e6:,.0f} MB"
    yield f"Its {size} of weights take the room of {speed.drafter_kv_tokens:,} tokens of KV cache{own_cache}."


def _traffic(found: Evaluation) -> Iterator[str]:
    def ranked(parts: Mapping[str, Acceptance]) -> list[str]:
        ordered = sorted(parts.items(), key=lambda item: -item[1].acceptance_length)
        return [f"{name} ({part.acceptance_length:.2f})" for name, part in ordered if part.rounds]

    shape = f"a tree of {len(found.tree)} drafts" if found.tree else f"depth {found.depth}"
    words = f"With {shape}, a round yields {found.acceptance_length:.2f} tokens"
    if len(tasks := ranked(found.by_task)) > 1:
        words += f": most on {tasks[0]}, least on {tasks[-1]}"
    if len(styles := ranked(found.by_style)) > 1:
        words += f"; more on {styles[0]} than on {styles[1]} text"
    yield f"{words}." + f" One prompt in twenty gets {found.p5:.2f} or less." * (found.prompts >= 20)


def _lookup(found: Evaluation, speed: Speedup) -> str:
    lookup, pace = found.ngram, speed.chosen_load.ngram_per_token
    words = f"N-gram lookup, which needs no training, yields {lookup.acceptance_length:.2f} tokens and {pace:.2f}x"
    return f"{words}: try that first." if pace >= max(1, speed.per_token) else f"{words}."


def _safety(found: Evaluation) -> Iterator[str]:
    if found.drift:
        yield str(found.drift)
    else:
        same = "follow the target's own distribution" if found.generation.temperature else "stay the target's own"
        yield f"Replies {same}. Confirm the speed on your servers with drafthead bench before you roll out."
    if found.trained_length and found.longest_context > found.trained_length:
        yield (
            f"Contexts reach {found.longest_context:,} tokens, and it was trained on at most "
            f"{found.trained_length:,}: see the acceptance by context length."
        )
    if found.vocabulary_coverage < LOW_COVERAGE:
        yield f"Its vocabulary holds only {found.vocabulary_coverage:.0%} of this text, and the rest is never drafted."
    if found.speedup and found.speedup.best_depth > found.trained_depth:
        yield f"Depth {found.speedup.best_depth} is beyond the {found.trained_depth} that it was trained for."


def _training(found: Evaluation) -> Iterator[str]:
    if found.trained_tokens is not None:
        rising = found.training_curve.still_rising if found.training_curve else None
        trend = {True: ", and was still improving", False: ", and had stopped improving on them", None: ""}[rising]
        yield f"It was trained on {found.trained_tokens:,} reply tokens{trend}."
