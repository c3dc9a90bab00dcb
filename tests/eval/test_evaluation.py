from drafthead.configs.engines.registry import ENGINE_SPECS
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.eval.evaluation import Options, compare, evaluate
from drafthead.eval.report.html import write_report
from drafthead.eval.report.verdict import verdict
from drafthead.eval.speedup import with_predictions
from drafthead.export.opening import open_drafter
from drafthead.files import read_text
from support.evaluating import fresh_prompts, one_method


@one_method
def test_what_an_export_was_trained_on_is_unknown_away_from_its_run(cli, finished_run, target, tmp_path):
    assert cli("export", finished_run, "--engine", "vllm", "--output", tmp_path / "served").code == 0
    drafter = open_drafter(tmp_path / "served")
    assert evaluate(drafter, target, fresh_prompts(2), max_new_tokens=8).trained_on_prompts is None


@one_method
def test_a_repeated_prompt_is_no_further_evidence_in_python_either(trained, target):
    assert evaluate(trained, target, fresh_prompts(2) * 6, max_new_tokens=8).prompts == 2


@one_method
def test_an_example_that_opens_every_prompt_is_scored_once(trained, target):
    example, *questions = fresh_prompts(5)
    prompts = [Conversation(example.messages + question.messages) for question in questions]
    evaluation = evaluate(trained, target, prompts, max_new_tokens=8)
    assert evaluation.prompts == 4
    assert evaluation.replies == 5
    assert evaluation.by_turn["1"].prompts == 1
    assert evaluation.by_turn["2"].prompts == 4


@one_method
def test_a_method_that_no_engine_serves_gets_a_verdict(trained, target, monkeypatch, tmp_path):
    for engine in ENGINE_SPECS.values():
        monkeypatch.setattr(type(engine), "modes", lambda *_: {})
    options = Options(
        max_new_tokens=8,
        generation=GenerationSettings(temperature=1),
        drafts="sampled",
        trees=[7],
        tree_prompts=fresh_prompts(4)[2:],
    )
    (evaluation,) = compare([trained], target, fresh_prompts(2), options)
    evaluation = with_predictions(evaluation, target, trained.network)
    assert evaluation.drafts == "greedy"
    assert evaluation.trees
    assert not evaluation.trees_served
    assert evaluation.speedup_by_engine.keys() == ENGINE_SPECS.keys()
    write_report({"drafter": evaluation}, tmp_path)
    assert verdict(evaluation).headline in read_text(tmp_path / "report.html")
