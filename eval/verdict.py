"""What an evaluation means for someone who has to decide, in plain words."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from drafthead.configs.engines import MODES
from drafthead.eval.acceptance import Acceptance
from drafthead.eval.page import Verdict
from drafthead.eval.result import Evaluation, Speedup

WORTH_IT = 1.15  # less than this could be the prediction's own error
FEW_PROMPTS, LOW_COVERAGE = 10, 0.9


def verdict(found: Evaluation) -> Verdict:
    speed = found.speedup
    assert speed is not None
    if not found.rounds:
        return Verdict("bad", "Nothing to gain: every reply is one token long, and that comes from the prefill.", [])
    findings = [*_load(speed), *_traffic(found), *_alternatives(found, speed), *_safety(found), *_training(found)]
    figures = f"{speed.per_token:.2f}x per token and {speed.end_to_end:.2f}x end to end"
    figures += f" at concurrency {speed.concurrency} on {speed.where}"
    at_best, least = f"the best depth, {speed.best_depth}, gives {figures}.", min(speed.per_token, speed.end_to_end)
    if least <= 1:
        return Verdict("bad", f"Slower than plain decoding: {at_best}", findings)
    if least < WORTH_IT:
        return Verdict("unsure", f"Too small a gain to count on: {at_best}", findings)
    if found.prompts < FEW_PROMPTS:
        return Verdict("unsure", f"Promising, but on fewer than {FEW_PROMPTS} prompts: {at_best}", findings)
    return Verdict("good", f"Worth serving, at depth {speed.best_depth}: {figures}.", findings)


def ranking(evaluations: Mapping[str, Evaluation]) -> Verdict:
    """Of several drafters by name, each against the first. One that accepts more may also cost more."""
    first, findings, ahead = next(iter(evaluations)), [], []
    for name, found in evaluations.items():
        if gain := found.gain:
            low, high = gain.ci95 if found.prompts > 1 else (0, 0)
            relation = "is ahead of" if low > 0 else "is behind" if high < 0 else "cannot be told from"
            findings.append(f"{name} {relation} {first}: {gain} tokens per round.")
            ahead += [(gain.difference, name)] * (low > 0)
    findings += [f"{name}: {verdict(found).headline}" for name, found in evaluations.items()]
    pace, fastest = max((found.speedup.per_token, name) for name, found in evaluations.items() if found.speedup)
    accepting = f"{max(ahead)[1]} accepts the most" if ahead else f"No drafter accepts more than {first} beyond noise"
    serving = f"{fastest} is predicted to be fastest, at {pace:.2f}x" if pace > 1 else "none is predicted to pay"
    return Verdict(verdict(evaluations[fastest]).tone, f"{accepting}; {serving}.", findings)


def _load(speed: Speedup) -> Iterator[str]:
    # Not always one range: a mixture of experts gains more once a batch wakes all its experts anyway.
    runs = groupby(speed.by_load, lambda load: load.pays(speed.best_depth))
    spans = [[load.concurrency for load in loads] for pays, loads in runs if pays]
    paying = " and ".join(f"{span[0]} to {span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
    if not spans:
        yield f"It pays at no concurrency from 1 to {speed.by_load[-1].concurrency}."
    elif speed.stops_paying_at is None:
        yield f"That depth pays at concurrency {paying}; no higher load was looked at."
    else:
        yield f"That depth pays at concurrency {paying}, and no longer at {speed.stops_paying_at}."
    if not speed.estimated:
        yield (
            "Exports take that depth. To serve on other hardware, run again with eval.accelerator=NAME; or evaluate "
            "with --accelerator and --output, and export with --evaluation."
        )
    own_cache = f", and its own cache adds {speed.kv_overhead:.0%} to each token's" * (speed.kv_overhead > 0)
    size = f"{speed.drafter_bytes / 1e6:,.0f} MB"
    yield f"Its {size} of weights take the room of {speed.drafter_kv_tokens:,} tokens of KV cache{own_cache}."


def _traffic(found: Evaluation) -> Iterator[str]:
    def extremes(parts: Mapping[str, Acceptance]) -> list[str]:
        """The best and the worst, if their intervals lie apart."""
        ranked = sorted((part.acceptance_length, name) for name, part in parts.items() if part.prompts > 1)
        if not ranked or parts[ranked[-1][1]].ci95[0] <= parts[ranked[0][1]].ci95[1]:
            return []
        return [f"{name} ({length:.2f})" for length, name in (ranked[-1], ranked[0])]

    words = f"With {found.shape}, a round yields {found.acceptance_length:.2f} tokens"
    if tasks := extremes(found.by_task):
        words += ": most on {}, least on {}".format(*tasks)
    if styles := extremes(found.by_style):
        words += "; more on {} than on {} text".format(*styles)
    yield f"{words}." + f" One prompt in twenty gets {found.p5:.2f} or less." * (found.prompts >= 20)


def _alternatives(found: Evaluation, speed: Speedup) -> Iterator[str]:
    if found.fastest_tree:
        tree, pace = found.fastest_tree
        served = "NxDI serves it" if MODES["nxdi", 2][found.method].trees else f"no engine serves it for {found.method}"
        if found.tree or pace > speed.per_token:
            yield f"A tree of {tree.nodes} gives {pace:.2f}x; {served}."
    lookup, pace = found.ngram, speed.chosen_load.ngram_per_token
    words = f"N-gram lookup, which needs no training, yields {lookup.acceptance_length:.2f} tokens and {pace:.2f}x"
    yield f"{words}: try that first." if pace >= max(WORTH_IT, speed.per_token) else f"{words}."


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
