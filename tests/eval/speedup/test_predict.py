"""The arithmetic of the prediction, and the hardware that it is for. benchmarks/evaluation.py checks the timings."""

import json

import pytest
import yaml
from safetensors.torch import load_file

from drafthead.cli import advice
from drafthead.cli.pipeline import run
from drafthead.configs.engines.base import EngineSpec, Mode
from drafthead.configs.engines.registry import ENGINE_SPECS
from drafthead.configs.sections.export import ExportSettings
from drafthead.eval import speedup
from drafthead.eval.evaluation import Options, compare
from drafthead.eval.report.verdict import verdict
from drafthead.eval.speedup import predict, timing, with_predictions
from drafthead.models.costs.sizes import served_drafter_size
from drafthead.models.drafters.base import DraftPass
from support.evaluating import FixedCosts, fresh_prompts, one_method, use_costs


@one_method
def test_the_best_depth_and_the_load_at_which_it_stops_paying(predicted):
    evaluation = predicted(draft_seconds=0.1)
    result = evaluation.speedup
    # At depth 3, a round of 1.3 s yields 2.3 tokens. A prefill takes 10 s, and a plain reply 100 s.
    reply_seconds = 100 * 1.3 / 2.3
    assert result.best_depth == 3
    assert result.per_token == pytest.approx(2.3 / 1.3)
    assert result.end_to_end == pytest.approx((10 + 100) / (10 + reply_seconds))
    assert result.by_load[1].chain(3).end_to_end == pytest.approx((10 + 9 + 100) / (10 + 9 + reply_seconds))
    assert result.end_to_end_range == pytest.approx([110 / (10 + reply_seconds / share) for share in (0.9, 1.1)])
    per_token = [load.chain(3).per_token for load in result.by_load]
    assert per_token == pytest.approx([2.3 / 1.3, 2.3 / 1.3, 1, 2.3 / 4.3, 4.6 / 8.3])
    assert [load.best_depth for load in result.by_load] == [3, 3, 1, 1, 1]
    assert [load.ngram_per_token for load in result.by_load[2:4]] == pytest.approx([1.2 / 1.5, 1.2 / 2.5])
    assert verdict(evaluation).tone == "good"
    assert "at depth 3: 1.77x (1.59 to 1.95) per token" in verdict(evaluation).headline

    slower = predicted(draft_seconds=0.11).speedup
    assert slower.pays_up_to == 2
    assert slower.stops_paying_at == 4


@one_method
def test_a_round_costs_the_passes_that_the_drafter_names(predicted, trained, monkeypatch):
    def one_pass(tree, num_verified):
        return [DraftPass(depth_index=0, num_tokens=num_verified + len(tree), num_scored=len(tree))]

    monkeypatch.setattr(trained.network, "passes", one_pass)
    result = predicted(draft_seconds=0.1).speedup
    assert result.chosen_load.per_token == pytest.approx([length / 1.1 for length in (1.7, 2.1, 2.3, 2.35, 2.36)])
    assert result.best_depth == 5


class OutsideEngine(EngineSpec):
    name = "outside"
    title = "Outside"
    hardware = "L40S"

    def modes(self, settings):
        return {"eagle3": Mode()}


@one_method
@pytest.mark.parametrize(("accelerator", "device"), [(None, "one L40S"), ("A100", "one A100")])
def test_the_verdict_is_for_an_engine_that_was_registered_later(
    stored_evaluation, trained, target, monkeypatch, accelerator, device
):
    monkeypatch.setitem(ENGINE_SPECS, "outside", OutsideEngine())
    export = ExportSettings(engines=["outside"])
    evaluation = with_predictions(stored_evaluation, target, trained.network, accelerator, export=export)
    assert evaluation.speedup.engine == "outside"
    assert evaluation.speedup.device == device
    assert evaluation.speedup == predict(stored_evaluation, target, trained.network, accelerator, export=export)
    assert evaluation.speedup_by_engine["nxdi"].device.endswith("Trainium2")


def test_a_drafters_memory_is_that_of_its_export(finished_run, trained, target):
    result = json.loads((finished_run / "eval/eval.json").read_text())["speedup"]
    exported = load_file(finished_run / "export/vllm/model.safetensors").values()
    assert result["drafter_bytes"] == pytest.approx(
        2 * sum(tensor.numel() for tensor in exported if tensor.is_floating_point()), rel=0.01
    )
    assert result["drafter_kv_tokens"] == round(result["drafter_bytes"] / (2 * 2 * 4 * 2 * 12))
    layers = {"medusa": 0, "dspark": 2, "draft_model": 2 * 8 / 12}.get(trained.network.config.method, 1)
    assert result["kv_overhead"] == pytest.approx(layers / 4)
    assert served_drafter_size(trained.network, reduced_head=False).head == 384 * trained.network.config.hidden_size


def served_depth(export):
    (deployment, *_) = yaml.safe_load_all((export / "kubernetes-speculative.yaml").read_text())
    command = deployment["spec"]["template"]["spec"]["containers"][0]["command"]
    return json.loads(command[command.index("--speculative-config") + 1])["num_speculative_tokens"]


@pytest.mark.slow
def test_each_export_takes_the_depth_of_its_own_hardware(recipe, deep_folder, tmp_path, monkeypatch):
    def slow_drafts_on_trainium(accelerator, *_):
        return FixedCosts(device=accelerator.name, draft_seconds=5.0 if accelerator.name == "Trainium2" else 0.0)

    monkeypatch.setattr(speedup, "Roofline", slow_drafts_on_trainium)
    monkeypatch.setattr(timing, "MAX_REPEATS", 1)
    monkeypatch.setattr(timing, "MAX_CONCURRENCY", 1)
    overrides = [f"target.model={deep_folder}", "export.engines=[vllm, nxdi]", "export.nxdi.max_model_len=128"]
    overrides += ["export.vllm.depth=null", "export.nxdi.depth=null", "data.max_samples=80", "train.learning_rate=0.01"]
    for accelerator, device in [("null", "H100"), ("Trainium2", "Trainium2"), ("local", "this CPU")]:
        evaluation = run(recipe(*overrides, f"eval.accelerator={accelerator}")).evaluation
        assert evaluation.speedup.device == device
        deepest_gain = max(evaluation.judged.by_depth, key=lambda chain: chain.acceptance_length).depth
        assert served_depth(tmp_path / "run/export/vllm") == deepest_gain > 1
        assert json.loads((tmp_path / "run/export/nxdi/drafthead.json").read_text())["drafting"]["depth"] == 1
    assert "drafthead's own decoder" in verdict(evaluation).headline
    assert "Worth serving" not in verdict(evaluation).headline


@one_method
def test_the_estimate_is_for_the_devices_and_the_head_that_the_export_has(stored_evaluation, trained, target):
    def predicted(**export):
        return predict(stored_evaluation, target, trained.network, export=ExportSettings(**export))

    assert predicted().device == "one H100"
    assert predicted(vllm={"tensor_parallel": 4}).device == "4 x H100"
    assert predicted(engines=["nxdi"], nxdi={"tensor_parallel": 8}).device == "2 x Trainium2"
    assert predicted(engines=["nxdi"]).device == "2 of the 4 cores of a Trainium2"
    reduced = 2 * served_drafter_size(trained.network, reduced_head=True).stored
    assert predicted(engines=["nxdi"], nxdi={"generation": 3}).drafter_bytes == reduced
    assert predicted(engines=["nxdi"], nxdi={"generation": 2}).drafter_bytes > reduced


@pytest.mark.parametrize("method", ["medusa"], indirect=True)
def test_medusa_on_nxdi_is_judged_by_the_whole_tree_that_it_runs(trained, target, monkeypatch):
    class SlowVerification(FixedCosts):
        """Only a chain of one is cheap to verify."""

        def pass_seconds(self, forward):
            slowdown = 1 if forward.num_tokens < 3 else 9
            return slowdown * super().pass_seconds(forward)

    use_costs(monkeypatch, SlowVerification())
    options = Options(max_new_tokens=20, trees=(7,), tree_prompts=fresh_prompts(16)[12:])
    (evaluation,) = compare([trained], target, fresh_prompts(12), options)
    speedups = with_predictions(evaluation, target, trained.network).speedup_by_engine
    assert speedups["vllm"].served.pays
    assert speedups["nxdi"].pays
    assert not speedups["nxdi"].served.pays
    headline = verdict(evaluation.model_copy(update={"speedup": speedups["nxdi"]})).headline
    assert headline.startswith("Slower than plain decoding: a tree of")
    assert advice.better_alternative(evaluation, speedups["nxdi"], "serve target")[-1].strip() == "serve target"
