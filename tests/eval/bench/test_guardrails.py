"""When a guardrail holds, trips or stays open."""

import pytest

from drafthead.eval.bench.comparison import compare_sides
from drafthead.eval.bench.guardrails import read_guardrails
from drafthead.eval.bench.report import summary_json
from drafthead.eval.bench.verdict import verdict_of
from support.bench_sides import judged, side, status


@pytest.mark.parametrize(
    ("slower", "spread", "expected", "verdict"),
    [
        (1.3, 0.03, "tripped", "no-go"),
        (1.08, 0.002, "held", "go"),
        (0.5, 0.03, "held", "go"),
        (1.3, 0.5, "inconclusive", "inconclusive"),
        (1.0, 0.1, "inconclusive", "inconclusive"),  # the change is within the margin, but its interval is not
    ],
)
@pytest.mark.parametrize("figure", ["latency_p95", "tokens_per_second"])
def test_a_guardrail_is_decided_by_its_whole_interval(figure, slower, spread, expected, verdict):
    result = judged(side(4, spread=spread), side(5, slower, spread), {figure: 0.1})
    assert result.passed == (verdict == "go")
    assert status(result, figure) == expected
    assert summary_json(result)["verdict"] == verdict
    assert verdict_of(result).headline.lower().startswith(verdict)


def failing(count, repeats=12):
    """So many of the 96 requests of 12 repeats fail, spread over the repeats."""

    def fault(repeat, prompt):
        return {"error": "HTTP 500"} if repeats * prompt + repeat < count else {}

    return side(changes=fault, repeats=repeats)


@pytest.mark.parametrize(("old", "new"), [(39, 39), (0, 5), (5, 0), (0, 1)])
def test_errors_beyond_the_margin_on_either_side_are_a_no_go(old, new):
    result = judged(failing(old), failing(new), {"ttft_p50": 9})  # whatever the file says
    assert summary_json(result)["verdict"] == "no-go"
    assert status(result, "error_rate") == "tripped"
    headline = verdict_of(result).headline
    assert ("baseline" in headline, "candidate" in headline) == (old > 0, new > 0)


@pytest.mark.parametrize(
    ("errors", "repeats", "margin", "expected"),
    [(0, 3, 0, "held"), (1, 14, 0.01, "inconclusive"), (1, 60, 0.01, "held"), (5, 12, 0.2, "held")],
)
def test_errors_within_the_margin_hold_once_their_interval_does(errors, repeats, margin, expected):
    result = judged(failing(0, repeats), failing(errors, repeats), {"error_rate": margin})
    assert status(result, "error_rate") == expected


def test_a_side_with_too_many_errors_is_not_usable_alone():
    assert not compare_sides({"baseline": failing(5)}).passed
    assert compare_sides({"baseline": failing(5)}, {"error_rate": 0.1}).passed


def test_guardrails_that_were_copied_from_a_web_page_are_read(tmp_path):
    (tmp_path / "guardrails.yaml").write_text("ttft_p95: 20%\ntpot_p50:\xa02.5%\nerror_rate: 0\n", encoding="utf-8")
    assert read_guardrails(tmp_path / "guardrails.yaml") == {"ttft_p95": 0.2, "tpot_p50": 0.025, "error_rate": 0}
