import json
import re

import pytest

from drafthead.cli import summaries
from drafthead.eval.report.html import write_report
from drafthead.eval.result import Rejections
from drafthead.files import read_text
from support import tiny, twins
from support.browser import MARKUP, needs_browser, opened
from support.evaluating import one_method


@pytest.mark.slow
@needs_browser
@one_method
def test_the_report_opens_with_the_verdict_and_keeps_users_text_as_text(
    cli, finished_run, target, tmp_path, monkeypatch
):
    # The target has never seen markup. Whether it then loops depends on the CPU that it was trained on.
    monkeypatch.setattr("drafthead.eval.evaluation.is_looping", lambda _: False)
    (question,) = tiny.prompts(1, seed=3)
    prompts = tiny.write_jsonl(tmp_path / "<i>.jsonl", [{"prompt": MARKUP + question, "task": MARKUP}])
    printed = cli("eval", finished_run, "--prompts", prompts, "--output", tmp_path).out
    evaluation = json.loads((tmp_path / "eval.json").read_text())
    reply = twins.greedy(target, target.tokenizer.encode(f"<|user|>{MARKUP}{question}<|end|>\n<|assistant|>"), 20)
    with opened(tmp_path / "report.html", width=400) as page:
        headline = page.locator("body > :first-child h1").inner_text()
        assert headline in printed
        assert "an estimate" in headline
        assert f"{evaluation['speedup']['served']['per_token']:.2f}x" in headline
        assert page.locator(".question").text_content() == MARKUP + question
        assert page.locator(".by-task td").first.text_content() == MARKUP
        assert page.locator(".reply").text_content() == target.tokenizer.decode(reply, skip_special_tokens=True)
        marked = page.locator(".reply mark")
        assert len("".join(marked.all_text_contents()).split()) == evaluation["tokens"] - evaluation["rounds"] > 0
        assert marked.first.evaluate("mark => getComputedStyle(mark).backgroundColor") == "rgb(172, 238, 187)"
        assert [plot.bounding_box()["height"] > 150 for plot in page.locator("svg").all()] == [True] * 6
        assert "Chain of 4, beyond the trained depth" in page.locator(".depths").inner_text()
    assert question not in (tmp_path / "eval.json").read_text()


@pytest.mark.slow
@needs_browser
def test_a_comparisons_report_names_every_drafter(cli, whole_run, tmp_path):
    runs = [whole_run(f"drafter.method={method}") for method in ("medusa", "eagle")]
    printed = cli("eval", *runs, "--output", tmp_path).out
    with opened(tmp_path / "report.html") as page:
        assert page.locator("h1").inner_text() in printed
        assert page.locator(".comparison td:first-child").all_text_contents() == list(map(str, runs))
        assert page.locator(".depths").count() == 2


@one_method
def test_the_report_gives_the_shares_of_each_kind_of_lost_draft(stored_evaluation, tmp_path):
    def report_with(**rejections):
        write_report({"drafter": stored_evaluation.model_copy(update={"rejections": rejections})}, tmp_path)
        return " ".join(re.sub("<[^>]*>", " ", read_text(tmp_path / "report.html")).split())

    report = report_with(copy=Rejections(verified=20, rejected=10), other=Rejections(verified=80, rejected=30))
    assert "Copied from the context 20.0% 50.0% 25.0%" in report
    assert "The rest 80.0% 37.5% 75.0%" in report
    assert "Where drafts are lost" not in report_with(other=Rejections(verified=5, rejected=0))


@one_method
@pytest.mark.parametrize(
    ("dtype", "rising", "trend"),
    [("float32", True, "was still improving"), ("bfloat16", False, "had stopped improving")],
)
def test_summary_and_report_say_what_the_figures_rest_on(stored_evaluation, capsys, tmp_path, dtype, rising, trend):
    curve = stored_evaluation.training_curve.model_copy(update={"still_rising": rising})
    evaluation = stored_evaluation.model_copy(update={"dtype": dtype, "training_curve": curve})
    summaries.show_evaluation(evaluation)
    write_report({"drafter": evaluation}, tmp_path)
    summary = capsys.readouterr().out
    report = read_text(tmp_path / "report.html")
    for text in (summary, report):
        assert f"trained on {evaluation.trained_tokens:,} reply tokens, and {trend}" in text
        assert ("In half precision, rounding" in text) == (dtype != "float32")
    assert f"at least 1 draft in {evaluation.judged.per_depth[0]:.1%} of rounds" in summary
    assert "of those that got this far" in report  # the legend says which rate is which
