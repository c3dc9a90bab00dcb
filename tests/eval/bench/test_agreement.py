"""Wrong replies are a no-go, and the differences that half precision or sampling cause are not."""

import pytest

from drafthead.eval.bench.report import summary_json
from drafthead.eval.bench.verdict import verdict_of
from support.bench_sides import TEXTS, judged, sentence, side, status


def replying(text, **settings):
    """Return a side whose replies are `text(repeat, prompt)`."""
    return side(changes=lambda repeat, prompt: {"text": text(repeat, prompt)}, **settings)


@pytest.mark.parametrize(
    ("text", "figure"),
    [
        (lambda repeat, prompt: "!!!!", "diverged_replies"),
        (lambda repeat, prompt: "", "diverged_replies"),
        (lambda repeat, prompt: TEXTS[prompt - 1], "diverged_replies"),  # fluent, but to another prompt
        (lambda repeat, prompt: TEXTS[prompt][:5] + sentence(99), "diverged_replies"),  # only the first token is right
        (lambda repeat, prompt: sentence(99) if prompt < 3 else TEXTS[prompt], "diverged_replies"),
        (lambda repeat, prompt: "!!!!" if prompt == repeat else TEXTS[prompt], "garbled_replies"),  # repeat in eight
    ],
)
def test_replies_that_diverge_from_their_first_tokens_are_a_no_go(text, figure):
    result = judged(side(), replying(text, slower=0.5), {"ttft_p50": 9})  # whatever the file says
    assert summary_json(result)["verdict"] == "no-go"
    assert status(result, figure) == "tripped"


@pytest.mark.parametrize("stuck", ["!", " the", "的"])
def test_replies_that_begin_well_and_then_stick_are_a_no_go(stuck):
    result = judged(side(), replying(lambda repeat, prompt: TEXTS[prompt][:60] + stuck * 50, slower=0.5))
    assert status(result, "garbled_replies") == "tripped"


@pytest.mark.parametrize("flipped", [sentence(99), "Certainly! Here's a quick overview of my reply"])
def test_one_early_flip_among_few_prompts_is_inconclusive(flipped):
    def of_four_prompts(measured):
        repeats = []
        for repeat in measured.loads[0]:
            repeats.append(repeat.changed(replies=[reply for reply in repeat.replies if reply.prompt < 4]))
        return measured.changed(loads=[repeats])

    candidate = replying(lambda repeat, prompt: TEXTS[prompt] if prompt else flipped)
    result = judged(of_four_prompts(side()), of_four_prompts(candidate))
    assert result.loads[0].figures["diverged_replies"].change == 0.25
    assert result.outcome == "inconclusive"
    assert "again with more prompts" in str(verdict_of(result).findings)


def test_the_near_ties_of_half_precision_are_a_go():
    late = replying(lambda repeat, prompt: TEXTS[prompt][: 20 * prompt] + sentence(99))  # and repeat of them at once
    result = judged(side(), late)
    assert result.loads[0].figures["different_replies"].candidate == 1
    assert verdict_of(result).tone == "unsure"
    assert verdict_of(result).headline == "Go: every guardrail held, and the replies differ."
    assert not judged(side(), late, {"different_replies": 0}).passed


@pytest.mark.parametrize("temperature", [0, 1])  # a server may also sample when it is asked not to
@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (lambda repeat, prompt: sentence(f"new {repeat} {prompt}"), "go"),
        (lambda repeat, prompt: "!" * 99, "no-go"),
        (lambda repeat, prompt: f"zx{prompt}q 的是 ##oph {repeat}_ıл Ġkw", "no-go"),
    ],
)
def test_sampling_does_not_hide_garbled_replies(text, verdict, temperature):
    sampled = {"generation": {"temperature": temperature}}
    baseline = replying(lambda repeat, prompt: "<think>\n" + sentence(f"old {repeat} {prompt}"), **sampled)
    candidate = replying(lambda repeat, prompt: "<think>\n" + text(repeat, prompt), **sampled)
    assert summary_json(judged(baseline, candidate))["verdict"] == verdict


def test_replies_differ_only_beyond_the_baselines_own_wavering():
    wavering = replying(lambda repeat, prompt: TEXTS[prompt] + str(repeat) * (prompt == 0))
    other = replying(lambda repeat, prompt: TEXTS[prompt] + "x" * (prompt == 0))
    assert judged(wavering, other, {"different_replies": 0}).passed
    result = judged(side(), other, {"different_replies": 0})
    assert status(result, "different_replies") == "tripped"
    assert result.loads[0].figures["different_replies"].candidate == 1 / 8


def test_replies_that_end_early_do_not_pass_for_quick_ones():
    cut_short = side(slower=0.3, changes=lambda _, prompt: {"text": TEXTS[prompt][:40], "tokens": 3})
    result = judged(side(), cut_short)
    assert not result.passed
    assert [check.figure for check in result.checks if check.status != "held"] == ["reply_tokens"]
