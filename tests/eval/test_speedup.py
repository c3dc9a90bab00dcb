"""The arithmetic of the prediction. Whether timings match decoding is a benchmark's to show."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from drafthead.cli import advice
from drafthead.configs.sections.export import ExportSettings
from drafthead.eval import speedup
from drafthead.eval.acceptance.statistics import Gain
from drafthead.eval.report.verdict import ranking, verdict
from drafthead.eval.result import Evaluation
from drafthead.eval.speedup import timing
from drafthead.eval.speedup.cost_model import TARGET, Pass
from drafthead.eval.speedup.roofline import Roofline
from drafthead.models.costs.sizes import Size, drafter_size, model_size

one_method = pytest.mark.parametrize("method", ["eagle3"], indirect=True)
LLAMA_8B = Size(layers=32, width=4096, body=6.98e9, head=0.525e9, cached=65536, stored=8.03e9)


class KnownCosts:
    """The target takes 1 s for up to 8 tokens, and then grows with them. A level of drafts takes `draft`."""

    device, estimated, error, most = "a clock", True, 0.1, 16

    def __init__(self, draft):
        self.draft = draft

    def next_load(self, load):
        return 2 * load if load < 16 else None

    def seconds(self, passes):
        return {one: max(1, one.sequences * one.tokens / 8) if one.level == TARGET else self.draft for one in passes}


@pytest.fixture
def predicted(finished_run, trained, target, monkeypatch):
    """Gives an evaluation with known acceptance lengths, and its speed-up at known costs."""
    stored = Evaluation.load(finished_run / "eval", trained.fingerprint)
    lengths = zip(stored.by_depth, [1.7, 2.1, 2.3, 2.35, 2.36], strict=True)
    known = {"prompts": 10, "replies": 10, "prompt_tokens": 800, "tokens": 1000, "trees": []}
    known |= {"looping_replies": 0, "without_loops": None}
    known["by_depth"] = [
        chain.model_copy(update={"acceptance_length": length, "ci95": (length - 0.1, length + 0.1)})
        for chain, length in lengths
    ]
    known["ngram"] = stored.ngram.model_copy(update={"acceptance_length": 1.2, "drafts_per_round": 1.5})

    def at(draft, concurrency=1, **export):
        monkeypatch.setattr(speedup, "Roofline", lambda *_: KnownCosts(draft))
        found = stored.model_copy(update=known)
        speed = speedup.predict(found, target, trained.network, "H100", concurrency, ExportSettings(**export))
        return found.model_copy(update={"speedup": speed})

    return at


@one_method
def test_the_best_depth_and_the_load_at_which_it_stops_paying(predicted):
    found = predicted(draft=0.1)
    speed = found.speedup
    assert (speed.best_depth, speed.per_token) == (3, pytest.approx(2.3 / 1.3))
    assert speed.end_to_end == pytest.approx((10 + 100) / (10 + 100 * 1.3 / 2.3))
    assert speed.by_load[1].end_to_end[2] == pytest.approx((10 + 9 + 100) / (10 + 9 + 100 * 1.3 / 2.3))
    assert speed.end_to_end_range == pytest.approx([110 / (10 + 100 * 1.3 / 2.3 / share) for share in (0.9, 1.1)])
    assert [load.per_token[2] for load in speed.by_load] == pytest.approx([2.3 / 1.3] * 2 + [1, 2.3 / 4.3, 4.6 / 8.3])
    assert [load.best_depth for load in speed.by_load] == [3, 3, 1, 1, 1]
    assert [load.ngram_per_token for load in speed.by_load[2:4]] == pytest.approx([1.2 / 1.5, 1.2 / 2.5])
    assert verdict(found)[:1] == ("good",)
    assert "at depth 3: 1.77x (1.59 to 1.95) per token" in verdict(found).headline
    slower = predicted(draft=0.11).speedup
    assert (slower.pays_up_to, slower.stops_paying_at) == (2, 4)


@one_method
def test_a_speed_up_below_one_is_said(predicted):
    found = predicted(draft=0.1, concurrency=12)
    assert (found.speedup.best_depth, found.speedup.per_token) == (1, pytest.approx(1.7 * 1.5 / 3.1))
    assert [load.concurrency for load in found.speedup.by_load] == [1, 2, 4, 8, 12, 16]
    assert verdict(found).headline.startswith("Slower than plain decoding")
    assert "0.82x" in verdict(found).headline
    costly = predicted(draft=2)
    assert (costly.speedup.pays_up_to, costly.speedup.stops_paying_at) == (None, 1)
    assert any("try that first" in finding for finding in verdict(costly).findings)


@one_method
def test_the_verdict_says_no_more_than_the_figures_do(predicted):
    found = predicted(draft=0.1)
    assert predicted(draft=0.1, concurrency=999).speedup.concurrency == 16
    assert verdict(found.model_copy(update={"prompts": 9})).headline.startswith("Promising")
    assert verdict(found.model_copy(update={"rounds": 0})).headline.startswith("Nothing to gain")
    served = found.speedup.served.model_copy(update={"pays_at": [1, 4, 8]})
    mixture = found.speedup.model_copy(update={"served": served})
    (said, *_) = verdict(found.model_copy(update={"speedup": mixture})).findings
    assert said == "That depth pays at concurrency 1 and 4 to 8, and is no longer sure to at 16."
    costly = predicted(draft=2).model_copy(update={"gain": Gain(difference=1, ci95=(0.9, 1.1))})
    headline = ranking({"A": found, "B": costly}).headline
    assert headline == "B accepts the most; A is predicted to be fastest, at 1.77x (1.59 to 1.95)."


@one_method
def test_the_verdict_rests_on_the_low_end_of_the_range(predicted, monkeypatch):
    found = predicted(draft=0.3)
    assert (found.speedup.per_token, found.speedup.end_to_end) == pytest.approx((1.3125, 1.276), abs=0.001)
    assert verdict(found).tone == "good"
    monkeypatch.setattr(KnownCosts, "error", 0.25)
    found = predicted(draft=0.3)
    assert verdict(found).headline.startswith("Too small a gain")
    assert not found.speedup.pays
    assert found.speedup.pays_up_to is None


@one_method
def test_the_verdict_and_the_advice_are_for_the_depth_that_is_exported(predicted):
    assert verdict(predicted(draft=0.3)).tone == "good"
    found = predicted(draft=0.3, vllm={"depth": 5})
    assert found.speedup.served.per_token == pytest.approx(2.36 / 2.5)
    assert found.speedup.served.pays_at == []
    assert verdict(found).headline.startswith("Slower than plain decoding: depth 5, as it is exported, gives 0.94x")
    assert "export.vllm.depth=2" in advice.instead(found, found.speedup, "vllm serve target")[-1]
    assert verdict(predicted(draft=0.3, nxdi={"depth": 5})).tone == "good"


@one_method
def test_prompts_that_differ_too_much_do_not_make_a_drafter_worth_serving(predicted, trained, target):
    found = predicted(draft=0.3)
    chains = [chain.model_copy(update={"ci95": (0.8 * chain.acceptance_length, 3)}) for chain in found.by_depth]
    found = found.model_copy(update={"by_depth": chains})
    found = found.model_copy(update={"speedup": speedup.predict(found, target, trained.network)})
    assert verdict(found).headline.startswith("Promising, but these prompts differ too much")


def widening(size, load, name="H100"):
    """What verifying four tokens costs, in plain steps."""
    plain, wide = Roofline(name, size, size, 1024).seconds([Pass(TARGET, load, 1024, n, n) for n in (1, 4)]).values()
    return wide / plain


def test_verifying_costs_more_with_the_load_and_with_more_experts():
    costs = [widening(LLAMA_8B, load) for load in (1, 8, 32, 256)]
    assert costs == sorted(costs)
    assert 1.1 < costs[0] < 1.2
    assert 1.5 < costs[2] < costs[3] < 4
    mixture = LLAMA_8B._replace(body=1e9, experts=29e9, expert_share=8 / 128, stored=30.5e9)
    assert widening(mixture, 1) > 1.6


def test_a_roofline_spreads_a_large_target_and_stops_where_the_cache_is_full():
    llama_70b = LLAMA_8B._replace(stored=70.6e9)
    assert [Roofline(name, llama_70b, LLAMA_8B, 1024).device for name in ("H100", "L40S")] == ["4 x H100", "8 x L40S"]
    nothing = Size(0, 0, 0, 0, 0, 0)
    costs = Roofline("H100", LLAMA_8B, nothing, context=4096)  # 56 GB are left, and a sequence takes 0.54
    assert (costs.device, costs.next_load(32), costs.next_load(64)) == ("one H100", 64, None)


def test_a_sliding_window_leaves_room_for_more_requests():
    def most(kind, **keys):
        with torch.device("meta"):
            size = model_size(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **keys)))
        return Roofline("H100", size, Size(0, 0, 0, 0, 0, 0), context=16384).most

    assert most("mistral", sliding_window=4096) == pytest.approx(4 * most("mistral", sliding_window=None), rel=0.03)


def test_a_mixtures_experts_are_counted_apart():
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **sizes))
    size = model_size(model)
    active = size.body + size.experts * size.expert_share + 2 * size.head
    assert (round(size.stored / 1e9, 1), round(active / 1e9)) == (30.5, 3)  # Qwen3-30B-A3B


def test_a_drafters_memory_is_that_of_its_export(finished_run, trained, target):
    speed = json.loads((finished_run / "eval/eval.json").read_text())["speedup"]
    exported = load_file(finished_run / "export/vllm/model.safetensors").values()
    assert speed["drafter_bytes"] == pytest.approx(
        2 * sum(tensor.numel() for tensor in exported if tensor.is_floating_point()), rel=0.01
    )
    assert speed["drafter_kv_tokens"] == round(speed["drafter_bytes"] / (2 * 2 * 4 * 2 * 12))
    layers = {"medusa": 0, "draft_model": 2 * 8 / 12}.get(trained.network.config.method, 1)
    assert speed["kv_overhead"] == pytest.approx(layers / 4)
    assert drafter_size(trained.network, "nxdi").head == 384 * trained.network.config.hidden_size


def test_timing_runs_every_pass_on_this_device(finished_run, trained, target, monkeypatch):
    monkeypatch.setattr(timing, "MOST_REPEATS", 1)
    monkeypatch.setattr(timing, "MOST_LOAD", 4)
    found = Evaluation.load(finished_run / "eval", trained.fingerprint)
    speed = speedup.predict(found, target, trained.network, "local", concurrency=3)
    assert (speed.where, speed.chosen_load.concurrency) == ("this CPU (drafthead's own decoder, timed)", 3)
    assert (len(speed.chosen_load.per_token), len(speed.trees_per_token)) == (len(found.by_depth), len(found.trees))
    assert min(speed.chosen_load.per_token + speed.trees_per_token) > 0
