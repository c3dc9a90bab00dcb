import json

import pytest
from transformers import AutoModelForCausalLM

from drafthead.eval.evaluation import Options
from drafthead.eval.references import ReplyStore
from drafthead.eval.scorer import Scorer
from drafthead.progress import SILENT
from support import tiny
from support.evaluating import one_method


@one_method
def test_a_small_target_that_thinks_is_scored_beyond_its_thinking(trained, target, monkeypatch):
    def default_length():
        return Scorer([trained], target, Options(), ReplyStore(), SILENT).max_new_tokens

    assert default_length() == 128
    monkeypatch.setattr(target.tokenizer, "chat_template", target.tokenizer.chat_template + "{# <think> #}")
    assert default_length() == 2048


@pytest.mark.slow
@one_method
def test_one_evaluation_gives_every_depth_and_flags_those_beyond_the_trained(cli, finished_run):
    command = ["eval", finished_run, "--temperature", 1, "--drafts", "sampled", "--json"]
    deep = json.loads(cli(*command, "--depth", 15).out)
    shallow = json.loads(cli(*command, "--depth", 2).out)
    assert [chain["beyond_trained"] for chain in deep["by_depth"]] == [False] * 3 + [True] * 12
    assert deep["by_depth"][:2] == shallow["by_depth"]
    assert deep["by_depth"][1]["acceptance_length"] == shallow["acceptance_length"] < deep["acceptance_length"]


@one_method
def test_eval_warns_of_another_fine_tune(cli, finished_run, target_folder, tmp_path):
    tuned = AutoModelForCausalLM.from_pretrained(target_folder)
    tuned.model.layers[1].self_attn.q_proj.weight.data += 0.01
    result = cli("eval", finished_run, "--target", tiny.save(tuned, tmp_path), "--limit", 2)
    assert result.code == 0
    assert "acceptance may be lower" in result.err
