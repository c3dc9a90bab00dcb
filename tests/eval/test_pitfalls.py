"""Figures that would mislead, and the words that must go with them."""

from dataclasses import replace
from functools import partial

import pytest
from transformers import AutoModelForCausalLM

from drafthead.cli.summaries import show_evaluation
from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.regenerate.local import LocalGenerator
from drafthead.eval import references as replies
from drafthead.eval.evaluation import evaluate
from drafthead.eval.report.html import write_report
from drafthead.eval.result import Evaluation
from drafthead.files import read_text
from support import tiny

pytestmark = pytest.mark.parametrize("method", ["eagle3"], indirect=True)
PROMPTS = [Conversation.of_prompt(text) for text in tiny.prompts(7, seed=35)]


def test_totals_do_not_depend_on_the_batch_size(trained, target, monkeypatch):
    together = evaluate(trained, target, PROMPTS, max_new_tokens=20)
    monkeypatch.setattr(replies, "LocalGenerator", partial(LocalGenerator, batch_size=2))
    assert evaluate(trained, target, PROMPTS, max_new_tokens=20) == together


def test_answers_that_the_target_did_not_write_are_not_scored(trained, target):
    answered = [replace(found, messages=(*found.opening, Message("assistant", " ban" * 9))) for found in PROMPTS]
    assert evaluate(trained, target, answered, max_new_tokens=20) == evaluate(
        trained, target, PROMPTS, max_new_tokens=20
    )


def test_eval_warns_of_another_fine_tune(cli, finished_run, target_folder, tmp_path):
    tuned = AutoModelForCausalLM.from_pretrained(target_folder)
    tuned.model.layers[1].self_attn.q_proj.weight.data += 0.01
    result = cli("eval", finished_run, "--target", tiny.save(tuned, tmp_path), "--limit", 2)
    assert result.code == 0
    assert "acceptance may be lower" in result.err


@pytest.mark.parametrize(
    ("dtype", "rising", "trend"),
    [("float32", True, "was still improving"), ("bfloat16", False, "had stopped improving")],
)
def test_summary_and_report_say_what_the_figures_rest_on(finished_run, trained, capsys, tmp_path, dtype, rising, trend):
    found = Evaluation.load(finished_run / "eval", trained.fingerprint)
    curve = found.training_curve.model_copy(update={"still_rising": rising})
    found = found.model_copy(update={"dtype": dtype, "training_curve": curve})
    show_evaluation(found)
    write_report({"drafter": found}, tmp_path)
    summary, report = capsys.readouterr().out, read_text(tmp_path / "report.html")
    for text in (summary, report):
        assert f"trained on {found.trained_tokens:,} reply tokens, and {trend}" in text
        assert ("near-ties can flip" in text) == (dtype != "float32")
    assert "Rounds that accept at least 1:" in summary
    assert "if all before were" in report  # which rate is which
