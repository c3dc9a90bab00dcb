import json

import pytest

from drafthead.eval.report.training_curve import read_curve
from support import tiny, twins
from support.browser import MARKUP, needs_browser, opened

one_method = pytest.mark.parametrize("method", ["eagle3"], indirect=True)


@needs_browser
@one_method
def test_the_report_opens_with_the_verdict_and_keeps_users_text_as_text(cli, finished_run, target, tmp_path):
    (question,) = tiny.prompts(1, seed=3)
    prompts = tiny.write_jsonl(tmp_path / "<i>.jsonl", [{"prompt": MARKUP + question, "task": MARKUP}])
    printed = cli("eval", finished_run, "--prompts", prompts, "--output", tmp_path).out
    found = json.loads((tmp_path / "eval.json").read_text())
    reply = twins.greedy(target, target.tokenizer.encode(f"<|user|>{MARKUP}{question}<|end|>\n<|assistant|>"), 20)
    with opened(tmp_path / "report.html", width=400) as page:
        headline = page.locator("body > :first-child h1").inner_text()
        assert headline in printed
        assert "an estimate" in headline
        assert f"{found['speedup']['served']['per_token']:.2f}x" in headline
        assert page.locator(".question").text_content() == MARKUP + question
        assert page.locator(".by-task td").first.text_content() == MARKUP
        assert page.locator(".reply").text_content() == target.tokenizer.decode(reply, skip_special_tokens=True)
        marked = page.locator(".reply mark")
        assert len("".join(marked.all_text_contents()).split()) == found["tokens"] - found["rounds"] > 0
        assert marked.first.evaluate("mark => getComputedStyle(mark).backgroundColor") == "rgb(172, 238, 187)"
        assert [plot.bounding_box()["height"] > 150 for plot in page.locator("svg").all()] == [True] * 6
        assert "Chain of 4, beyond the trained depth" in page.locator(".depths").inner_text()
    assert question not in (tmp_path / "eval.json").read_text()


@needs_browser
def test_a_comparisons_report_names_every_drafter(cli, whole_run, tmp_path):
    runs = [whole_run(f"drafter.method={method}") for method in ("medusa", "eagle")]
    printed = cli("eval", *runs, "--output", tmp_path).out
    with opened(tmp_path / "report.html") as page:
        assert page.locator("h1").inner_text() in printed
        assert page.locator(".comparison td:first-child").all_text_contents() == list(map(str, runs))
        assert page.locator(".depths").count() == 2


@pytest.mark.parametrize(
    ("lengths", "rising"),
    [([1.2, 1.4, 1.5, 1.55], True), ([1.2, 1.4, 1.5, 1.505], False), ([1.2, 1.6, 1.4, 1.5], False), ([1.5], None)],
)
def test_whether_the_curve_was_still_rising(lengths, rising, tmp_path):
    lines = [{"tokens": 100 * i, "loss": 2, "validation/acceptance_length": x} for i, x in enumerate(lengths, 1)]
    path = tiny.write_jsonl(tmp_path / "metrics.jsonl", [{"tokens": 1, "loss": 3}, *lines])
    path.write_text(path.read_text() + '{"tokens": 9')
    curve = read_curve(path)
    assert (curve.still_rising, len(curve.loss)) == (rising, len(lengths) + 1)
    assert [point.value for point in curve.acceptance_length] == lengths
