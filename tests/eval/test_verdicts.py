"""No verdict rests on prompts that were trained on, on loops, or on other hardware than the export's."""

import json
import random
import shlex

import pytest
import yaml

from drafthead.cli import advice, summaries
from drafthead.cli.pipeline import run
from drafthead.configs.sections.export import ExportSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.eval import speedup
from drafthead.eval.acceptance.loops import is_looping, is_numbered_loop
from drafthead.eval.evaluation import Options, compare, evaluate
from drafthead.eval.references import ReplyStore
from drafthead.eval.report.verdict import verdict
from drafthead.eval.result import Evaluation
from drafthead.eval.scorer import Scorer
from drafthead.eval.speedup import timing
from drafthead.export.opening import open_drafter
from drafthead.models.costs.sizes import drafter_size
from drafthead.progress import SILENT
from support import tiny
from support.runs import training_prompts

one_method = pytest.mark.parametrize("method", ["eagle3"], indirect=True)


class FreeDrafts:
    """Drafting and verifying cost nothing, so that every accepted draft is a gain."""

    device, estimated, error, most = "a clock", True, 0.01, 1

    def __init__(self, *_):
        pass

    def next_load(self, load):
        return None

    def seconds(self, passes):
        return {one: float(one.level < 0 and one.context > 0) for one in passes}


def fresh_prompts(count):
    return [Conversation.of_prompt(text) for text in tiny.prompts(count, seed=77)]


@one_method
def test_prompts_that_were_trained_on_are_counted_everywhere_and_fail_the_gate(
    cli, finished_run, trained, target, tmp_path, monkeypatch
):
    monkeypatch.setattr(speedup, "Roofline", FreeDrafts)
    fresh = tiny.prompts(12, seed=77)
    mixed = fresh + training_prompts(finished_run, target)[:3]

    def evaluated(texts):
        path = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in texts])
        said = cli("eval", finished_run, "--prompts", path, "--min-acceptance", 1.01, "--output", tmp_path / "eval")
        return said, json.loads((tmp_path / "eval/eval.json").read_text()), (tmp_path / "eval/report.html").read_text()

    said, found, _ = evaluated(fresh)
    assert (said.code, found["trained_on_prompts"]) == (0, 0)
    assert "Worth serving" in said.out
    said, found, report = evaluated(mixed)
    assert (said.code, found["trained_on_prompts"]) == (1, 3)
    assert "trained on 3 of the 15 prompts" in said.err
    assert "Worth serving" not in said.out + report
    assert "trained on 3 of these 15 prompts" in said.out
    assert "trained on 3 of these 15 prompts" in report
    in_python = evaluate(trained, target, list(map(Conversation.of_prompt, mixed)), max_new_tokens=20)
    assert in_python.trained_on_prompts == 3


@one_method
def test_what_an_export_was_trained_on_is_unknown_away_from_its_run(cli, finished_run, target, tmp_path):
    assert cli("export", finished_run, "--engine", "vllm", "--output", tmp_path / "served").code == 0
    drafter = open_drafter(tmp_path / "served")
    assert evaluate(drafter, target, fresh_prompts(2), max_new_tokens=8).trained_on_prompts is None


@one_method
def test_a_repeated_prompt_is_no_further_evidence_in_python_either(trained, target):
    assert evaluate(trained, target, fresh_prompts(2) * 6, max_new_tokens=8).prompts == 2


@one_method
def test_a_small_target_that_thinks_is_scored_beyond_its_thinking(trained, target, monkeypatch):
    def default_length():
        return Scorer([trained], target, Options(), ReplyStore(), SILENT).max_new_tokens

    assert default_length() == 128
    monkeypatch.setattr(target.tokenizer, "chat_template", target.tokenizer.chat_template + "{# <think> #}")
    assert default_length() == 2048


@one_method
def test_an_example_that_opens_every_prompt_is_scored_once(trained, target):
    example, *questions = fresh_prompts(5)
    prompts = [Conversation(example.messages + question.messages) for question in questions]
    found = evaluate(trained, target, prompts, max_new_tokens=8)
    assert (found.prompts, found.replies, found.by_turn["1"].prompts, found.by_turn["2"].prompts) == (4, 5, 1, 4)


@pytest.mark.parametrize(
    ("reply", "looping"),
    [
        ([7] * 128, True),
        ([7] * 8, True),
        ([7] * 30 + [0], True),  # it ends its turn after the loop
        ([*range(100, 1500), *[1, 2, 3] * 9], True),  # it begins late
        ([*range(100, 120), *range(50), *range(50), *range(8)], True),  # a long passage, twice
        ([*range(100, 120), *range(50), *range(30)], False),  # only part of it again
        ([*range(100, 130), *[7] * 30, *range(40)], False),  # a run of zeros in the middle
        ([*range(100, 130), 7, 7, 7, 7, 7, 7, 0], False),  # a million at the end
        ([token for row in range(20) for token in (1, 2, 100 + row, 3)], False),  # the rows of a table
        ([7, 7, 7], False),
        ([7], False),
    ],
)
def test_a_reply_loops_if_its_end_repeats(reply, looping):
    assert is_looping(reply) == looping


@pytest.mark.parametrize(
    ("item", "looping"),
    [
        ("{n}. The Great Wall of China", True),
        ("**Step {n}:** Stir for 2 minutes.\n", True),
        ("{n}、请保持耐心。", True),
        ("{n}. Add {square} grams of flour", False),
        ("{n}", False),  # it was asked to count
        ("{n}.5", False),
        ("| {n} | yes | no |", False),
    ],
)
def test_a_list_loops_if_its_items_differ_only_in_their_numbers(item, looping):
    text = "Here you are:\n" + "\n".join(item.format(n=n, square=n * n) for n in range(1, 14))
    assert is_numbered_loop(text) == is_numbered_loop(text[:-7]) == looping


def with_loops(trained, target, prompts, count):
    """Evaluate, with the replies to the first `count` prompts replaced by one repeated token."""
    options, store = Options(max_new_tokens=20, depth=3), ReplyStore()
    compare([trained], target, prompts[:count], options, store)
    store.replies = {key: [reply[0]] * 20 for key, reply in store.replies.items()}
    (found,) = compare([trained], target, prompts, options, store)
    return found.model_copy(update={"speedup": speedup.predict(found, target, trained.network)})


@one_method
def test_the_verdict_rests_on_the_replies_that_do_not_loop(trained, target, monkeypatch, capsys):
    monkeypatch.setattr(speedup, "Roofline", FreeDrafts)
    prompts = fresh_prompts(16)
    others = evaluate(trained, target, prompts[4:], max_new_tokens=20, depth=3)
    assert (others.looping_replies, others.without_loops) == (0, None)
    found = with_loops(trained, target, prompts, 4)
    assert (found.looping_replies, found.prompts, found.without_loops.prompts) == (4, 16, 12)
    assert found.without_loops.by_depth == others.by_depth != found.by_depth
    assert found.without_loops.ngram == others.ngram
    assert found.speedup.per_token == pytest.approx(others.acceptance_length)
    assert any("4 of 16 replies end in a loop" in finding for finding in verdict(found).findings)
    summaries.show_evaluation(found)
    assert f"Acceptance length {others.acceptance_length:.3f} at depth 3" in capsys.readouterr().out
    assert verdict(with_loops(trained, target, prompts, 8)).headline.startswith("Promising, but on fewer than 10")


def test_a_target_that_only_repeats_one_token_gets_no_verdict_and_fails_the_gate(cli, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(speedup, "Roofline", FreeDrafts)
    model = tiny.random_model(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[:, 0] = 10
    model.lm_head.weight.data[300, 0] = 10
    result = run(recipe(f"target.model={tiny.save(model, tmp_path / 'stuck')}", "data.max_samples=60"))
    found = result.evaluation
    assert found.acceptance_length > 3
    assert found.looping_replies == found.replies
    assert verdict(found).tone == "bad"
    assert "loop" in verdict(found).headline
    assert "Predicted speed-up" not in (tmp_path / "run/eval/report.html").read_text()
    said = cli("eval", tmp_path / "run", "--min-acceptance", 1.5)
    assert said.code == 1
    assert "looping replies" in said.err
    assert "Worth serving" not in said.out


def served_depth(export):
    (deployment, *_) = yaml.safe_load_all((export / "kubernetes-speculative.yaml").read_text())
    command = deployment["spec"]["template"]["spec"]["containers"][0]["command"]
    return json.loads(command[command.index("--speculative-config") + 1])["num_speculative_tokens"]


def test_each_export_takes_the_depth_of_its_own_hardware(recipe, deep_folder, tmp_path, monkeypatch):
    class ByChip(FreeDrafts):
        """Drafting is dear on Trainium alone."""

        def __init__(self, name, *_):
            self.device, self.draft = name, 5.0 * (name == "Trainium2")

        def seconds(self, passes):
            return {one: float(one.context > 0) * (1 if one.level < 0 else self.draft) for one in passes}

    monkeypatch.setattr(speedup, "Roofline", ByChip)
    monkeypatch.setattr(timing, "MOST_REPEATS", 1)
    monkeypatch.setattr(timing, "MOST_LOAD", 1)
    overrides = [f"target.model={deep_folder}", "export.engines=[vllm, nxdi]", "export.nxdi.max_model_len=128"]
    overrides += ["export.vllm.depth=null", "export.nxdi.depth=null", "data.max_samples=80", "train.learning_rate=0.01"]
    for accelerator, device in [("null", "H100"), ("Trainium2", "Trainium2"), ("local", "this CPU")]:
        found = run(recipe(*overrides, f"eval.accelerator={accelerator}")).evaluation
        assert found.speedup.device == device
        deepest_gain = max(found.judged.by_depth, key=lambda chain: chain.acceptance_length).depth
        assert served_depth(tmp_path / "run/export/vllm") == deepest_gain > 1
        assert json.loads((tmp_path / "run/export/nxdi/drafthead.json").read_text())["drafting"]["depth"] == 1
    assert "drafthead's own decoder" in verdict(found).headline
    assert "Worth serving" not in verdict(found).headline


@one_method
def test_the_estimate_is_for_the_devices_and_the_head_that_the_export_has(finished_run, trained, target):
    found = Evaluation.load(finished_run / "eval", trained.fingerprint)

    def predicted(**export):
        return speedup.predict(found, target, trained.network, export=ExportSettings(**export))

    assert predicted().device == "one H100"
    assert predicted(vllm={"tensor_parallel": 4}).device == "4 x H100"
    assert predicted(engines=["nxdi"], nxdi={"tensor_parallel": 8}).device == "2 x Trainium2"
    assert predicted(engines=["nxdi"]).device == "2 of the 4 cores of a Trainium2"
    reduced = 2 * drafter_size(trained.network, "vllm").stored
    assert predicted(engines=["nxdi"], nxdi={"generation": 3}).drafter_bytes == reduced
    assert predicted(engines=["nxdi"]).drafter_bytes > reduced


@pytest.mark.parametrize("method", ["medusa"], indirect=True)
def test_a_tree_is_called_served_only_for_a_target_that_nxdi_serves_it_for(trained, target, monkeypatch):
    def finding():
        options = Options(max_new_tokens=8, tree=7, tree_prompts=fresh_prompts(4)[2:])
        (found,) = compare([trained], target, fresh_prompts(2), options)
        found = found.model_copy(update={"speedup": speedup.predict(found, target, trained.network)})
        return next(words for words in verdict(found).findings if words.startswith("A tree"))

    assert finding().endswith("NxDI serves it.")
    monkeypatch.setattr(target, "identity", target.identity.model_copy(update={"model_type": "qwen3"}))
    assert "NxDI serves" not in finding()


@pytest.mark.parametrize("method", ["medusa"], indirect=True)
def test_medusa_on_nxdi_is_judged_by_the_whole_tree_that_it_runs(trained, target, monkeypatch):
    class DearVerifying(FreeDrafts):
        """Only a chain of one is cheap to verify."""

        def seconds(self, passes):
            return {one: (one.level < 0 and one.context > 0) * (1.0 if one.tokens < 3 else 9.0) for one in passes}

    monkeypatch.setattr(speedup, "Roofline", DearVerifying)
    options = Options(max_new_tokens=20, trees=(7,), tree_prompts=fresh_prompts(16)[12:])
    (found,) = compare([trained], target, fresh_prompts(12), options)
    speeds = speedup.predict_by_engine(found, target, trained.network)
    assert speeds["vllm"].served.pays
    assert speeds["nxdi"].pays
    assert not speeds["nxdi"].served.pays
    headline = verdict(found.model_copy(update={"speedup": speeds["nxdi"]})).headline
    assert headline.startswith("Slower than plain decoding: a tree of")
    assert advice.instead(found, speeds["nxdi"], "serve target")[-1].strip() == "serve target"


@one_method
def test_where_the_drafter_does_not_pay_the_last_line_serves_something_else(
    cli, finished_run, recipe_file, target_folder, tmp_path, monkeypatch
):
    class DearDrafts(FreeDrafts):
        def seconds(self, passes):
            return {one: float(one.context > 0) * (1 if one.level < 0 else 5) for one in passes}

    monkeypatch.setattr(speedup, "Roofline", DearDrafts)
    monkeypatch.setattr(DearDrafts, "error", 0.5)
    for arguments in (["eval", finished_run], ["run", recipe_file, f"output={tmp_path / 'run'}"]):
        assert shlex.split(cli(*arguments).out.splitlines()[-1]) == ["vllm", "serve", str(target_folder)]

    monkeypatch.setattr(DearDrafts, "error", 0.001)
    echoes = [{"prompt": text + tiny.reply(text, random.Random(0)) + text} for text in tiny.prompts(6, seed=77)]
    said = cli("eval", finished_run, "--prompts", tiny.write_jsonl(tmp_path / "echoes.jsonl", echoes))
    *command, config = shlex.split(said.out.splitlines()[-1])
    assert command == ["vllm", "serve", str(target_folder), "--speculative-config"]
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 5}
    assert json.loads(config) == lookup

    monkeypatch.setattr(speedup, "Roofline", FreeDrafts)
    assert "vllm serve" not in cli("eval", finished_run).out
