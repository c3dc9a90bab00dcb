"""Say in plain words what an evaluation means for someone who has to decide whether to serve the drafter."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from drafthead.configs.accelerators import estimate_caveat
from drafthead.configs.engines.base import EngineSpec
from drafthead.configs.engines.registry import ENGINE_SPECS
from drafthead.eval.acceptance.statistics import Acceptance
from drafthead.eval.report.render import Tone, Verdict
from drafthead.eval.result import Evaluation
from drafthead.models.costs.speedup import Speedup, format_speedup
from drafthead.wording import count_of

MIN_WORTHWHILE_SPEEDUP = 1.15  # at the low end of the range; less would not make up for the memory and the upkeep
MIN_PROMPTS = 10  # for a good verdict
MIN_PROMPTS_FOR_TAIL = 20  # to speak of one prompt in twenty
MIN_VOCABULARY_COVERAGE = 0.9
CONTEXT_MARGIN = 1.1  # contexts that exceed the trained length by less are not worth a warning


def verdict(evaluation: Evaluation) -> Verdict:
    """Return whether this drafter is worth serving, and the findings behind that. It needs a predicted speed-up."""
    speedup = evaluation.speedup
    assert speedup is not None
    if not evaluation.rounds:
        return Verdict("bad", "Nothing to gain: every reply is one token long, so there is nothing to draft.", [])
    if not evaluation.judged.rounds:
        cure = "Check the chat template, and set the recipe's generation keys to the sampling that you serve with."
        return Verdict("bad", f"No verdict: {_loop_count(evaluation)}", [cure, *_contamination_findings(evaluation)])
    tone, headline = _headline(evaluation, speedup)
    findings = [
        *_contamination_findings(evaluation),
        *_loop_findings(evaluation),
        *_engine_findings(evaluation, speedup),
        *_cost_findings(speedup),
        *_traffic_findings(evaluation),
        *_alternative_findings(evaluation, speedup),
        *_risk_findings(evaluation, speedup),
        *_training_findings(evaluation),
    ]
    return Verdict(tone, headline, findings)


def ranking(evaluations: Mapping[str, Evaluation]) -> Verdict:
    """Return which of several drafters, by name, accepts the most and which is fastest. These need not be the same."""
    first_name = next(iter(evaluations))
    findings = []
    clear_gains = []  # the gain and the name of each drafter that beats the first beyond noise
    for name, evaluation in evaluations.items():
        gain = evaluation.judged.gain
        if gain is None:
            continue
        low, high = gain.ci95
        has_interval = evaluation.judged.prompts > 1
        if has_interval and low > 0:
            relation = "is ahead of"
            clear_gains.append((gain.difference, name))
        elif has_interval and high < 0:
            relation = "is behind"
        else:
            relation = "is within noise of"
        findings.append(f"{name} {relation} {first_name}: {gain} tokens per round.")
    findings += [f"{name}: {verdict(evaluation).headline}" for name, evaluation in evaluations.items()]
    findings += _loop_findings(evaluations[first_name])  # all drafters share the replies

    contamination = []
    for name, evaluation in evaluations.items():
        contamination += [f"{name}: {finding}" for finding in _contamination_findings(evaluation)]
    if contamination:
        headline = "No ranking, because a drafter was trained on some of these prompts."
        return Verdict("unsure", headline, contamination + findings)

    if clear_gains:
        _, best_name = max(clear_gains)
        on_acceptance = f"{best_name} accepts the most"
    else:
        on_acceptance = f"No drafter clearly accepts more than {first_name}"
    fastest_name, speedup = fastest_of(evaluations)
    if speedup.served.pays:
        per_token = format_speedup(speedup.served.per_token, speedup.served.per_token_range)
        on_speed = f"{fastest_name} is predicted to be fastest, at {per_token}"
    else:
        on_speed = "none is sure to be faster than plain decoding"
    return Verdict(verdict(evaluations[fastest_name]).tone, f"{on_acceptance}; {on_speed}.", findings)


def fastest_of(evaluations: Mapping[str, Evaluation]) -> tuple[str, Speedup]:
    """Return the name and the speed-up of the drafter whose export is predicted to be fastest."""
    speedups = {name: evaluation.speedup for name, evaluation in evaluations.items() if evaluation.speedup}
    fastest_name = max(speedups, key=lambda name: speedups[name].served.per_token)
    return fastest_name, speedups[fastest_name]


def lookup_is_better(speedup: Speedup) -> bool:
    """Return whether n-gram lookup pays even at the low end of its range, and is no slower than the drafter."""
    ngram_per_token = speedup.chosen_load.ngram_per_token
    low_end, _ = speedup.range_of(ngram_per_token)
    return low_end > 1 and ngram_per_token >= speedup.served.per_token


def better_depth(speedup: Speedup) -> str | None:
    """Return a sentence with the setting that gives the best chain, if that pays and another depth is set."""
    if speedup.serves_best_chain or speedup.served.all_heads or not speedup.pays:
        return None
    per_token = format_speedup(speedup.per_token, speedup.per_token_range)
    return f"With export.{speedup.engine}.depth={speedup.best_depth}, the drafter would give {per_token} per token."


def tree_support(evaluation: Evaluation) -> str:
    """Return a sentence that says which engines serve this drafter with a tree."""
    titles = [spec.title for name, spec in ENGINE_SPECS.items() if name in evaluation.tree_engines]
    if not titles:
        return "No engine serves this drafter with a tree."
    return f"{' and '.join(titles)} can serve this drafter with a tree."


def _engine_of(speedup: Speedup) -> EngineSpec | None:
    """Return the engine that the speed-up is for, or None for drafthead's own decoder."""
    return ENGINE_SPECS.get(speedup.engine) if speedup.engine else None


def _headline(evaluation: Evaluation, speedup: Speedup) -> tuple[Tone, str]:
    """Return the verdict's first sentence. It is good only if no reason for doubt applies."""
    served = speedup.served
    figures = (
        f"{format_speedup(served.per_token, served.per_token_range)} per token and "
        f"{format_speedup(served.end_to_end, served.end_to_end_range)} end to end "
        f"at concurrency {speedup.concurrency} on {speedup.hardware_label}"
    )
    if speedup.serves_best_chain:
        result = f"the best depth, {served.depth}, gives {figures}."
    else:
        result = f"{served.drafts_label}, as it is exported, gives {figures}."

    # In these two cases the figures are not for what would run, so they decide nothing.
    if evaluation.engine_refusal:
        return "unsure", "No verdict, because the engine cannot serve this drafter as it is."
    if _misses_served_depth(evaluation, speedup):
        return "unsure", "No verdict, because the engine drafts deeper than this evaluation scored."
    if min(served.per_token, served.end_to_end) <= 1:
        return "bad", f"Slower than plain decoding: {result}"
    if served.low_end < MIN_WORTHWHILE_SPEEDUP:
        return "unsure", f"Too small a gain to count on: {result}"
    if evaluation.trained_on_prompts:
        return "unsure", f"No verdict, because the drafter was trained on prompts that it is scored on: {result}"
    if evaluation.judged.prompts < MIN_PROMPTS:
        return "unsure", f"Promising, but on fewer than {MIN_PROMPTS} prompts: {result}"
    lowest_acceptance_length, _ = served.ci95
    if served.low_end * lowest_acceptance_length / served.acceptance_length <= 1:
        return "unsure", f"Promising, but these prompts differ too much to be sure without more of them: {result}"

    # A timing of drafthead's own decoder does not show what an engine would gain.
    conclusion = "Worth serving" if speedup.estimated else "Faster than plain decoding"
    preposition = "with" if served.nodes else "at"
    return "good", f"{conclusion}, {preposition} {served.drafts_label}: {figures}."


def _contamination_findings(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.trained_on_prompts:
        yield (
            f"The drafter was trained on {evaluation.trained_on_prompts} of these {evaluation.prompts} prompts, so its "
            "figures are too good. Evaluate on other prompts, or name these in eval.prompts before you train."
        )


def _loop_count(evaluation: Evaluation) -> str:
    return f"{evaluation.looping_replies} of {evaluation.replies} replies end in a loop, which any drafter can guess."


def _loop_findings(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.looping_replies:
        yield f"{_loop_count(evaluation)} The speed-up and the verdict leave them out."


def _misses_served_depth(evaluation: Evaluation, speedup: Speedup) -> bool:
    """Return whether the engine always drafts to the trained depth, and the evaluation stopped short of that."""
    return speedup.served.all_heads and len(evaluation.by_depth) < evaluation.trained_depth


def _engine_findings(evaluation: Evaluation, speedup: Speedup) -> Iterator[str]:
    """Yield each way in which the engine would not run what the speed-up is predicted for."""
    if evaluation.engine_refusal:
        yield evaluation.engine_refusal
    if _misses_served_depth(evaluation, speedup):
        yield (
            f"The engine always drafts to the trained depth of {evaluation.trained_depth}, which was not scored. "
            "Evaluate without --depth."
        )


def _cost_findings(speedup: Speedup) -> Iterator[str]:
    """Yield under what load the drafter pays, how far the prediction can be trusted, and the memory that it takes."""
    yield _paying_concurrencies(speedup)
    if advice := better_depth(speedup):
        yield advice

    engine = _engine_of(speedup)
    if not speedup.estimated:
        yield "An engine's speed differs from this decoder's, so each export takes the best depth for its own hardware."
    elif speedup.calibrated:
        yield "The test measured one drafter at one depth. What others cost beside it is an estimate."
    elif engine and (caveat := engine.estimate_caveat or estimate_caveat(speedup.accelerator or engine.hardware)):
        yield caveat

    size = f"{speedup.drafter_bytes / 1e6:,.0f} MB" if speedup.drafter_bytes >= 1e6 else "under 1 MB"
    memory = f"The drafter's weights take {size}, as much as {speedup.drafter_kv_tokens:,} tokens of KV cache."
    if speedup.kv_overhead > 0:
        memory += f" Its own cache makes the KV cache of each token {speedup.kv_overhead:.0%} larger."
    yield memory


def _paying_concurrencies(speedup: Speedup) -> str:
    """Return a sentence on the concurrencies at which the export is faster than plain decoding.

    They are not always one range: a mixture of experts gains more once a batch reaches all its experts anyway.
    """
    pays_at = speedup.served.pays_at
    concurrencies = [load.concurrency for load in speedup.by_load]
    if not pays_at:
        return f"The drafter is not sure to beat plain decoding at any concurrency from 1 to {concurrencies[-1]}."
    ranges = []
    for pays, group in groupby(concurrencies, key=lambda concurrency: concurrency in pays_at):
        first, *rest = group
        if pays:
            ranges.append(f"{first} to {rest[-1]}" if rest else str(first))
    subject = "That tree" if speedup.served.nodes else "That depth"
    sentence = f"{subject} beats plain decoding at concurrency {' and '.join(ranges)}."
    if higher := [concurrency for concurrency in concurrencies if concurrency > pays_at[-1]]:
        return f"{sentence} At {higher[0]} it may not."
    return f"{sentence} No higher concurrency was looked at."


def _traffic_findings(evaluation: Evaluation) -> Iterator[str]:
    """Yield the acceptance length, and the kinds of text on which it is clearly higher or lower."""
    overall = f"With {evaluation.drafts_label}, a round yields {evaluation.judged.acceptance_length:.2f} tokens"
    if evaluation.looping_replies:  # the breakdowns hold the loops too, so they would mislead
        yield f"{overall} without the loops."
        return
    sentences = [f"{overall}."]
    if tasks := _best_and_worst(evaluation.by_task):
        best, worst = tasks
        sentences.append(f"The best task is {best}, and the worst is {worst}.")
    if styles := _best_and_worst(evaluation.by_style):
        best, worst = styles
        sentences.append(f"The drafter does better on {best} than on {worst} text.")
    if evaluation.prompts >= MIN_PROMPTS_FOR_TAIL:
        sentences.append(f"One prompt in twenty gets {evaluation.p5:.2f} or less.")
    yield " ".join(sentences)


def _best_and_worst(groups: Mapping[str, Acceptance]) -> tuple[str, str] | None:
    """Return the best and the worst group, each as "name (acceptance length)", if their intervals lie apart."""
    ranked = sorted((score.acceptance_length, name) for name, score in groups.items() if score.prompts > 1)
    if not ranked:
        return None
    worst_length, worst = ranked[0]
    best_length, best = ranked[-1]
    if groups[best].ci95[0] <= groups[worst].ci95[1]:
        return None
    return f"{best} ({best_length:.2f})", f"{worst} ({worst_length:.2f})"


def _alternative_findings(evaluation: Evaluation, speedup: Speedup) -> Iterator[str]:
    """Yield what a tree would give, if that is of interest, and what n-gram lookup would."""
    if evaluation.fastest_tree and not speedup.served.nodes:
        tree, per_token = evaluation.fastest_tree
        if evaluation.tree or per_token > speedup.served.per_token:
            yield f"A tree of {tree.nodes} gives {speedup.with_range(per_token)}. {tree_support(evaluation)}"
    ngram = (
        f"N-gram lookup needs no training. It yields {evaluation.judged.ngram.acceptance_length:.2f} tokens per round, "
        f"for a speed-up of {speedup.with_range(speedup.chosen_load.ngram_per_token)}"
    )
    engine = _engine_of(speedup)
    if not lookup_is_better(speedup):
        yield f"{ngram}."
    elif engine and engine.ngram_rule is None:
        yield f"{ngram}, but {engine.title} has no such lookup."
    else:
        yield f"{ngram}, so try that first."


def _risk_findings(evaluation: Evaluation, speedup: Speedup) -> Iterator[str]:
    """Yield whether the replies change, and each reason why real traffic might do worse."""
    if evaluation.drift:
        yield str(evaluation.drift)
    else:
        unchanged = "the distribution of the replies" if evaluation.generation.temperature else "the replies"
        yield (
            f"The drafter does not change {unchanged}. "
            "Confirm the speed on your servers with `drafthead bench` before you roll out."
        )
    if evaluation.skipped_prompts:
        skipped = count_of(evaluation.skipped_prompts, "more prompt")
        yield f"The evaluation left out {skipped}: too long, or refused by the chat template."
    if evaluation.trained_length and evaluation.longest_context > CONTEXT_MARGIN * evaluation.trained_length:
        yield (
            f"The longest text here has {evaluation.longest_context:,} tokens, but the longest in training had "
            f"{evaluation.trained_length:,}. The report shows whether acceptance falls with the context length."
        )
    if evaluation.vocabulary_coverage < MIN_VOCABULARY_COVERAGE:
        yield (
            f"The drafter's vocabulary holds only {evaluation.vocabulary_coverage:.0%} of the tokens in these replies. "
            "It can never draft the others."
        )
    if speedup.served.depth > evaluation.trained_depth:
        yield f"Depth {speedup.served.depth} is beyond the drafter's trained depth of {evaluation.trained_depth}."


def _training_findings(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.trained_on_prompts is None:
        yield "It is not known whether the drafter was trained on these prompts."
    if evaluation.trained_tokens is None:
        return
    trained = f"The drafter was trained on {evaluation.trained_tokens:,} reply tokens"
    curve = evaluation.training_curve
    if curve is None or curve.still_rising is None:
        yield f"{trained}."
    elif curve.still_rising:
        yield f"{trained}, and was still improving."
    else:
        yield f"{trained}, and had stopped improving on them."
