"""Joint Medusa, and a user's own adapter. Both change the model that is served."""

import json
import shlex
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from drafthead.configs.sections.target import TargetSettings
from drafthead.data.context import build_context
from drafthead.data.prepare import prepare_data
from drafthead.errors import CheckError, InputError
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.export.state_dict import causal_lm
from drafthead.models.target.model import load_target
from drafthead.train import job
from drafthead.train.dataloader import training_batches
from drafthead.train.joint import JointTarget
from support import contracts, tiny, twins
from support.runs import edit_json, last_weights, metrics

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")

MEDUSA = "drafter.method=medusa"
STRONG = "train.joint={rank: 4, head_weight: 1, learning_rate: 0.01, max_kl: 99, min_agreement: 0}"
TOKENS = torch.arange(260, 290)[None]


def logits(model):
    return model(input_ids=TOKENS).logits.detach()


def with_peft(base, adapter):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter).eval()


@pytest.fixture(scope="module")
def joint_run(whole_run):
    return whole_run(MEDUSA, STRONG, "train.epochs=2", "export.engines=[vllm, nxdi]", "export.nxdi.max_model_len=128")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vllm", "nxdi"])
def test_the_export_computes_what_was_trained(joint_run, target, target_folder, engine):
    folder = joint_run / "export" / engine
    drafter = open_drafter(joint_run)
    best = load_file(joint_run / f"checkpoints/step-{drafter.training.best_step:08d}/model.safetensors")
    trained = AutoModelForCausalLM.from_pretrained(target_folder)
    for name, down in best.items():
        if "lora_A" in name:
            layer = trained.get_submodule(name.split("/", 2)[2].partition("/lora_A")[0].replace("/", "."))
            layer.weight.data += 16 / 4 * best[name.replace("lora_A", "lora_B")] @ down
    assert (logits(trained) - logits(target.model)).abs().max() > 0.5
    for served in (
        AutoModelForCausalLM.from_pretrained(folder / "target"),
        with_peft(target_folder, folder / "adapter"),
    ):
        assert_close(logits(served), logits(trained), atol=1e-3, rtol=1e-3)
    merged = load_target(TargetSettings(model=str(folder / "target")))
    drafter.attach(merged)
    twins.assert_engine_agrees(getattr(contracts, engine), folder, merged, drafter.network)
    card = (folder / "README.md").read_text()
    assert "./target" in card
    assert "top-1 agreement" in card


def test_the_adapters_moments_are_stored_in_the_order_of_its_names(joint_run):
    """A checkpoint knows a moment only by its index, so another order would resume stored ones wrongly."""
    checkpoint = max(joint_run.glob("checkpoints/step-*"))
    weights = load_file(checkpoint / "model.safetensors")
    adapter_shapes = [weights[name].shape for name in sorted(weights) if "lora_" in name]
    moments = load_file(checkpoint / "optimizer.safetensors")
    num_parameters = sum(key.endswith(".exp_avg") for key in moments)
    moment_shapes = [moments[f"{index}.exp_avg"].shape for index in range(num_parameters)]
    assert moment_shapes[-len(adapter_shapes) :] == adapter_shapes


@pytest.mark.slow
def test_evaluation_runs_the_adapted_target(cli, joint_run, target_folder):
    stored = json.loads((joint_run / "eval/eval.json").read_text())
    for options in ([], ["--decode"], ["--target", joint_run / "export/vllm/target"], ["--target", target_folder]):
        result = cli("eval", joint_run / "export/vllm", *options, "--json")
        evaluation = json.loads(result.out)
        assert "acceptance may be lower" not in result.err
        assert (evaluation["rounds"], evaluation["tokens"]) == (stored["rounds"], stored["tokens"])
    assert "Joint training changed the target" in cli("eval", joint_run).out
    assert cli("check", joint_run, "--engine", "nxdi", "--target", target_folder).code == 0


def test_the_drift_is_that_of_the_served_model_on_its_own_replies(joint_run, target):
    drafter = open_drafter(joint_run)
    adapted = drafter.load_target()
    stored = load_file(joint_run / "data/validation-00000.safetensors")
    lengths = stored["lengths"].tolist()
    divergences = []
    agreements = []
    for tokens, supervised in zip(stored["tokens"].split(lengths), stored["supervised"].split(lengths), strict=True):
        prompt = tokens[~supervised].tolist()
        text = torch.tensor([prompt + twins.greedy(adapted, prompt, 20)[:-1]])
        before = target.model(text).logits[0, len(prompt) - 1 :].log_softmax(-1)
        after = adapted.model(text).logits[0, len(prompt) - 1 :].log_softmax(-1)
        divergences += (before.exp() * (before - after)).sum(-1).tolist()
        agreements += (before.argmax(-1) == after.argmax(-1)).tolist()
    drift = drafter.drift
    assert (drift.tokens, drift.top1_agreement) == (len(agreements), sum(agreements) / len(agreements))
    assert drift.kl == pytest.approx(sum(divergences) / len(divergences), rel=1e-3)
    assert drift.kl > 0.01


@pytest.mark.slow
def test_beyond_the_limit_nothing_is_exported_until_it_is_accepted(cli, recipe_file, tmp_path):
    command = ["run", recipe_file, MEDUSA, STRONG, f"output={tmp_path}"]
    refused = cli(*command, "train.joint.max_kl=0.0001")
    assert refused.code == 1
    assert "BEYOND" in refused.out
    assert "train.joint.max_kl" in refused.err
    assert not (tmp_path / "export").exists()
    accepted = cli(*command)
    assert accepted.code == 0
    assert "Keeping the finished drafter" in accepted.err
    assert json.loads((tmp_path / "eval/eval.json").read_text())["drift"]["within_limit"]


@pytest.mark.parametrize("kind", ["self_distillation", "two_stage"])
def test_the_targets_own_loss_and_its_gradient(recipe, target_folder, kind):
    context = build_context(recipe(MEDUSA, f"train.joint={{rank: 4, recipe: {kind}}}", "data.features=live"))
    data = prepare_data(context)
    original = AutoModelForCausalLM.from_pretrained(target_folder)
    joint = JointTarget(data, context.recipe.with_method_defaults())
    expected = 0
    for weight in joint.parameters():
        weight.data.normal_(0, 0.05)
    for document in list(data.train)[:3]:
        replied = document.supervised[1:]
        before = original(document.tokens[None, :-1]).logits[0, replied]
        after = context.target.whole().model(document.tokens[None, :-1]).logits[0, replied]
        if kind == "two_stage":
            expected += torch.nn.functional.cross_entropy(after, document.tokens[1:][replied], reduction="sum")
        else:
            expected += (before.softmax(-1) * (before.log_softmax(-1) - after.log_softmax(-1))).sum()
    (batch,) = training_batches(data.train, joint, micro_batches=[[0, 1, 2]], depth=3)
    _, loss = joint(batch, fraction_done=0.9)
    assert_close(loss, expected, atol=1e-4, rtol=1e-4)
    weights = list(joint.parameters())
    assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_two_stages_train_the_heads_first_on_the_datas_answers_and_leave_the_target_as_found(recipe, target, tmp_path):
    source = tiny.write_jsonl(tmp_path / "answers.jsonl", tiny.answered_prompts(40, seed=5))
    before = logits(target.model)
    overrides = [f"data.sources={source}", "data.regenerate=false", "train.joint={rank: 4}", "train.max_steps=8"]
    drafter = job.train(build_context(recipe(MEDUSA, *overrides, "train.joint.max_kl=1e-9"), target))
    assert drafter.training.best_step > 4
    assert not drafter.drift.within_limit  # the first stage has no drift
    assert drafter.training.settings["train.joint"]["recipe"] == "two_stage"
    assert [line["loss/target"] > 0 for line in metrics(tmp_path / "run")] == [False] * 4 + [True] * 4
    assert all(weight.any() for name, weight in last_weights(tmp_path / "run").items() if "lora_B" in name)
    assert torch.equal(logits(target.model), before)
    assert not any(weight.requires_grad for weight in target.model.parameters())


def test_a_merged_target_that_reads_back_otherwise_is_not_exported(joint_run, target, tmp_path, monkeypatch):
    save = causal_lm.save_language_model
    monkeypatch.setattr(causal_lm, "save_language_model", lambda _, *more, **keys: save(target.model, *more, **keys))
    with pytest.raises(CheckError, match="merged target"):
        export_drafter(open_drafter(joint_run), "vllm", tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("part", ["target", "adapter"])
def test_check_notices_that_the_change_of_the_target_is_lost(cli, joint_run, target_folder, part, tmp_path):
    folder = shutil.copytree(joint_run / "export/vllm", tmp_path / "copy")
    shutil.rmtree(folder / part)
    shutil.copytree(target_folder, folder / part)
    result = cli("check", folder, "--engine", "vllm")
    assert result.code == 1
    assert part in result.out


def test_an_export_converts_without_the_original_model(cli, joint_run, tmp_path):
    merged = shutil.copytree(joint_run / "export/vllm/target", tmp_path / "merged")
    assert cli("export", joint_run, "--target", merged, "--engine", "vllm", "--output", tmp_path / "out").code == 0
    exported = load_file(tmp_path / "out/target/model.safetensors")
    assert_close(exported, load_file(merged / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.slow
def test_a_target_trained_in_float16_keeps_its_adapter_in_float32(whole_run):
    run = whole_run(MEDUSA, STRONG, "target.dtype=float16", "train.max_steps=2", "data.max_samples=8")
    assert open_drafter(run).load_target().adapter
    assert (run / "export/vllm/target").is_dir()


def test_the_drift_is_never_left_unmeasured(recipe, target, tmp_path):
    source = tiny.write_jsonl(tmp_path / "few.jsonl", tiny.prompts(3, seed=5))
    with pytest.raises(InputError, match="validation prompts"):
        job.train(build_context(recipe(MEDUSA, STRONG, f"data.sources={source}"), target))


@pytest.fixture(scope="module")
def user_adapter(target_folder, tmp_path_factory):
    """Return the folder of a user's adapter. It adapts the head, which the target ties to its embedding.

    It is strong enough to change about half of the greedy replies.
    """
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=2.0, target_modules=["v_proj", "lm_head"], init_lora_weights=False)
    model = AutoModelForCausalLM.from_pretrained(target_folder)
    folder = tmp_path_factory.mktemp("adapter")
    get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.mark.slow
def test_any_drafter_is_trained_for_a_users_adapter(whole_run, target, target_folder, user_adapter, method):
    settings = []
    if method == "eagle":  # whose export for NxDI holds a copy of the head
        settings = ["export.engines=[nxdi]", "export.nxdi.max_model_len=128"]
    run = whole_run(f"drafter.method={method}", f"target.adapter={user_adapter}", "train.epochs=2", *settings)
    (folder,) = (run / "export").iterdir()
    tuned = with_peft(target_folder, user_adapter)
    merged = load_target(TargetSettings(model=str(folder / "target")))
    assert_close(logits(merged.model), logits(tuned), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits(tuned), logits(target.model), atol=0.1)
    assert AutoTokenizer.from_pretrained(folder / "target").chat_template == tiny.TEMPLATE
    drafter = open_drafter(run)
    drafter.attach(merged)
    twins.assert_engine_agrees(getattr(contracts, folder.name), folder, merged, drafter.network)
    served = shlex.join(["vllm", "serve", "./target", "--served-model-name", target_folder.name])
    assert served in (folder / "README.md").read_text()
    assert "/target" in (folder / "kubernetes-baseline.yaml").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"r": 3}, "does not fit"), ({"target_modules": ["v_proj"]}, "only one"), ({"peft_type": "IA3"}, "not LORA")],
)
def test_an_adapter_that_does_not_fit_is_refused(user_adapter, target_folder, changes, message, tmp_path):
    edit_json(shutil.copytree(user_adapter, tmp_path / "copy") / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        load_target(TargetSettings(model=str(target_folder), adapter=str(tmp_path / "copy")))


def test_an_adapter_brings_its_template_but_no_tokens_beyond_one_for_padding(user_adapter, target_folder, tmp_path):
    folder = shutil.copytree(user_adapter, tmp_path / "copy")
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    tokenizer.chat_template = "{# tuned #}" + tiny.TEMPLATE
    tokenizer.save_pretrained(folder)
    settings = TargetSettings(model=str(target_folder), adapter=str(folder))
    used = load_target(settings).tokenizer
    assert (used.chat_template, used.get_vocab()) == (tokenizer.chat_template, tiny.tokenizer().get_vocab())
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match="<tool>"):
        load_target(settings)


def test_an_adapter_in_the_place_of_a_model_is_told_apart(user_adapter, target_folder):
    with pytest.raises(InputError, match=r"target\.adapter"):
        load_target(TargetSettings(model=str(user_adapter)))
    with pytest.raises(InputError, match="holds no adapter"):
        load_target(TargetSettings(model=str(target_folder), adapter=str(target_folder)))


@pytest.mark.slow
def test_drafters_for_a_model_and_its_fine_tune_are_compared_on_either(cli, whole_run, user_adapter, tmp_path):
    base = whole_run("drafter.method=eagle3")
    tuned = whole_run("drafter.method=eagle3", f"target.adapter={user_adapter}", "train.epochs=2")
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in tiny.prompts(24, seed=77)])

    def scores(*runs):
        result = cli("eval", *runs, "--prompts", prompts, "--json")
        assert len(runs) == 1 or f"scored on the target of {runs[0]}" in result.err
        return [drafter["per_prompt"] for drafter in json.loads(result.out).get("drafters", [json.loads(result.out)])]

    base_on_base, tuned_on_base = scores(base, tuned)
    tuned_on_tuned, base_on_tuned = scores(tuned, base)
    assert [base_on_base, tuned_on_tuned] == scores(base) + scores(tuned)
    assert base_on_base != base_on_tuned
    assert tuned_on_tuned != tuned_on_base
