"""What an evaluation means for someone who has to decide, in plain words."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from drafthead.eval.acceptance.statistics import Acceptance
from drafthead.eval.report.render import Verdict
from drafthead.eval.result import Evaluation
from drafthead.models.costs.speedup import Speedup, format_speedup

WORTH_IT = 1.15  # at the low end of the range; less would not make up for the memory and the upkeep
FEW_PROMPTS, LOW_COVERAGE = 10, 0.9
MEND_LOOPS = "Check the chat template, and set the generation keys to the sampling that you serve with."


def verdict(found: Evaluation) -> Verdict:
    speed = found.speedup
    assert speed is not None
    if not found.rounds:
        return Verdict("bad", "Nothing to gain: every reply is one token long, and that comes from the prefill.", [])
    if not found.judged.rounds:
        looping = f"{found.looping_replies} of {found.replies} replies"
        headline = f"No verdict: {looping} end in a loop, which any drafter can guess."
        return Verdict("bad", headline, [MEND_LOOPS, *_trained_on(found)])
    findings = [*_trained_on(found), *_loops(found), *_load(speed), *_traffic(found), *_alternatives(found, speed)]
    findings += [*_safety(found), *_training(found)]
    served = speed.served
    figures = (
        f"{format_speedup(served.per_token, served.per_token_range)} per token and "
        f"{format_speedup(served.end_to_end, served.end_to_end_range)} end to end "
        f"at concurrency {speed.concurrency} on {speed.where}"
    )
    drafts = f"the best depth, {served.depth}," if speed.serves_best_chain else f"{served.shape}, as it is exported,"
    gives = f"{drafts} gives {figures}."
    if min(served.per_token, served.end_to_end) <= 1:
        return Verdict("bad", f"Slower than plain decoding: {gives}", findings)
    if served.low_end < WORTH_IT:
        return Verdict("unsure", f"Too small a gain to count on: {gives}", findings)
    if found.trained_on_prompts:
        return Verdict("unsure", f"No verdict, as it was trained on prompts that it is scored on: {gives}", findings)
    if found.judged.prompts < FEW_PROMPTS:
        return Verdict("unsure", f"Promising, but on fewer than {FEW_PROMPTS} prompts: {gives}", findings)
    if served.low_end * served.ci95[0] / served.acceptance_length <= 1:
        return Verdict(
            "unsure", f"Promising, but these prompts differ too much to tell without more: {gives}", findings
        )
    opening = "Worth serving" if speed.estimated else "Faster than plain decoding"  # a timing is not an engine's
    return Verdict("good", f"{opening}, {'with' if served.nodes else 'at'} {served.shape}: {figures}.", findings)


def ranking(evaluations: Mapping[str, Evaluation]) -> Verdict:
    """Of several drafters by name, each against the first. One that accepts more may also cost more."""
    first, findings, ahead = next(iter(evaluations)), [], []
    for name, found in evaluations.items():
        if gain := found.judged.gain:
            low, high = gain.ci95 if found.judged.prompts > 1 else (0, 0)
            relation = "is ahead of" if low > 0 else "is behind" if high < 0 else "cannot be told from"
            findings.append(f"{name} {relation} {first}: {gain} tokens per round.")
            ahead += [(gain.difference, name)] * (low > 0)
    findings += [f"{name}: {verdict(found).headline}" for name, found in evaluations.items()]
    findings += _loops(evaluations[first])  # they share the replies
    if trained := [f"{name}: {words}" for name, found in evaluations.items() for words in _trained_on(found)]:
        return Verdict("unsure", "No ranking, as a drafter was trained on some of these prompts.", trained + findings)
    fastest, speed = fastest_of(evaluations)
    served = speed.served
    accepting = f"{max(ahead)[1]} accepts the most" if ahead else f"No drafter accepts more than {first} beyond noise"
    serving = f"{fastest} is predicted to be fastest, at {format_speedup(served.per_token, served.per_token_range)}"
    headline = f"{accepting}; {serving if served.pays else 'none can be counted on to pay'}."
    return Verdict(verdict(evaluations[fastest]).tone, headline, findings)


def fastest_of(evaluations: Mapping[str, Evaluation]) -> tuple[str, Speedup]:
    """Return the name and the speed-up of the drafter whose export is predicted to be fastest."""
    speeds = {name: found.speedup for name, found in evaluations.items() if found.speedup}
    name = max(speeds, key=lambda name: speeds[name].served.per_token)
    return name, speeds[name]


def lookup_is_better(speed: Speedup) -> bool:
    """Say whether n-gram lookup pays even at the low end of its range, and is no slower than the drafter."""
    pace = speed.chosen_load.ngram_per_token
    return speed.range_of(pace)[0] > 1 and pace >= speed.served.per_token


def better_depth(speed: Speedup) -> str | None:
    """Name the setting that gives the best chain, if that pays and the export's set depth is another."""
    if speed.serves_best_chain or speed.served.all_heads or not speed.pays:
        return None
    pace = format_speedup(speed.per_token, speed.per_token_range)
    return f"With export.{speed.engine}.depth={speed.best_depth} it would give {pace} per token."


def _trained_on(found: Evaluation) -> Iterator[str]:
    if found.trained_on_prompts:
        yield (
            f"It was trained on {found.trained_on_prompts} of these {found.prompts} prompts, so its figures are too "
            "good. Evaluate on other prompts, or name these in eval.prompts before you train."
        )


def _loops(found: Evaluation) -> Iterator[str]:
    if found.looping_replies:
        yield (
            f"{found.looping_replies} of {found.replies} replies end in a loop, which any drafter can guess. "
            "The speed-up and the verdict rest on the others."
        )


def _load(speed: Speedup) -> Iterator[str]:
    # Not always one range: a mixture of experts gains more once a batch wakes all its experts anyway.
    served, loads = speed.served, [load.concurrency for load in speed.by_load]
    spans = [list(span) for pays, span in groupby(loads, lambda load: load in served.pays_at) if pays]
    paying = " and ".join(f"{span[0]} to {span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
    that = "That tree" if served.nodes else "That depth"
    if not spans:
        yield f"It cannot be counted on to pay at any concurrency from 1 to {loads[-1]}."
    elif higher := [load for load in loads if load > served.pays_at[-1]]:
        yield f"{that} pays at concurrency {paying}, and is no longer sure to at {higher[0]}."
    else:
        yield f"{that} pays at concurrency {paying}; no higher load was looked at."
    if better := better_depth(speed):
        yield better
    if not speed.estimated:
        yield "An engine's speed differs from this decoder's. Each export takes the best depth for its own hardware."
    elif speed.engine == "nxdi":
        yield "The estimate's range comes from measurements on GPUs. None on Trainium has been compared with it."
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

    words = f"With {found.drafts_label}, a round yields {found.judged.acceptance_length:.2f} tokens"
    if found.looping_replies:  # the breakdowns hold the loops too
        yield f"{words} without the loops."
        return
    if tasks := extremes(found.by_task):
        words += ": most on {}, least on {}".format(*tasks)
    if styles := extremes(found.by_style):
        words += "; more on {} than on {} text".format(*styles)
    yield f"{words}." + f" One prompt in twenty gets {found.p5:.2f} or less." * (found.prompts >= 20)


def _alternatives(found: Evaluation, speed: Speedup) -> Iterator[str]:
    if found.fastest_tree and not speed.served.nodes:
        tree, pace = found.fastest_tree
        served = "NxDI serves it" if found.trees_served else "no engine serves this drafter with a tree"
        if found.tree or pace > speed.served.per_token:
            yield f"A tree of {tree.nodes} gives {speed.with_range(pace)}; {served}."
    length, pace = found.judged.ngram.acceptance_length, speed.chosen_load.ngram_per_token
    words = f"N-gram lookup, which needs no training, yields {length:.2f} tokens and {speed.with_range(pace)}"
    yield f"{words}: try that first." if lookup_is_better(speed) else f"{words}."


def _safety(found: Evaluation) -> Iterator[str]:
    if found.drift:
        yield str(found.drift)
    else:
        same = "follow the target's own distribution" if found.generation.temperature else "stay the target's own"
        yield f"Replies {same}. Confirm the speed on your servers with drafthead bench before you roll out."
    if found.skipped_prompts:
        yield f"{found.skipped_prompts} more prompts were left out: too long, or refused by the chat template."
    if found.trained_length and found.longest_context > found.trained_length:
        yield (
            f"Contexts reach {found.longest_context:,} tokens, and it was trained on at most "
            f"{found.trained_length:,}: see the acceptance by context length."
        )
    if found.vocabulary_coverage < LOW_COVERAGE:
        yield f"Its vocabulary holds only {found.vocabulary_coverage:.0%} of this text, and the rest is never drafted."
    if found.speedup and found.speedup.served.depth > found.trained_depth:
        yield f"Depth {found.speedup.served.depth} is beyond the {found.trained_depth} that it was trained for."


def _training(found: Evaluation) -> Iterator[str]:
    if found.trained_on_prompts is None:
        yield "Whether it was trained on these prompts is unknown."
    if found.trained_tokens is not None:
        rising = found.training_curve.still_rising if found.training_curve else None
        trend = {True: ", and was still improving", False: ", and had stopped improving on them", None: ""}[rising]
        yield f"It was trained on {found.trained_tokens:,} reply tokens{trend}."
