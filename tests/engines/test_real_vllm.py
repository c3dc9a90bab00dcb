"""Real vLLM serves our exports, started by their own commands. Run it with `make test-vllm`."""

import re
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from functools import cached_property

import pytest
import torch
import yaml
from engines import vllm_server
from engines.vllm_server import ACCEPTED, DRAFTED, ROUNDS, STEPS, DidNotStart, serving
from safetensors.torch import load_file, save_file

from drafthead.cli.pipeline import run
from drafthead.configs.engines.base import DepthRange
from drafthead.configs.loader import load_recipe, override_export
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.chat.tokenization import Chat
from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
from drafthead.eval.acceptance.replay import replay
from drafthead.eval.evaluation import Options, compare
from drafthead.export.artifact import Artifact
from drafthead.export.engines.vllm import plugin
from drafthead.export.exporter import export_drafter
from drafthead.export.provenance.stored import stored_settings
from drafthead.models.batch import Document
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.drafters.eagle3 import Eagle3
from drafthead.models.drafters.medusa import Medusa
from support import layouts, tiny, twins
from support.methods import with_methods
from support.runs import ROOT

pytestmark = vllm_server.NEEDS_VLLM

RUNS = ROOT / "runs/test-vllm"  # kept, as training takes minutes
GREEDY = GenerationSettings()
WARM = GenerationSettings(temperature=0.8)
NEAR_TIE = 0.25  # between two logits, which is four steps of bfloat16 at their size
NEW_RUNNER = "vllm.v1.worker.gpu.model_runner"


def tiny_prompts(count):
    return [Conversation((Message("user", text), Message("assistant", ""))) for text in tiny.prompts(count, seed=11)]


@dataclass
class Trial:
    """A drafter and some prompts, with what drafthead says a server will do with them."""

    title: str
    drafter: TrainedDrafter
    prompts: list[Conversation]
    max_tokens: int = 20
    depth: int = 3

    @cached_property
    def target(self):
        return self.drafter.load_target()

    def tokens(self, prompt):
        chat = Chat(self.target, GREEDY)
        return chat.request(prompt.opening, tools="", max_new_tokens=0, max_length=sys.maxsize).prompt

    @cached_property
    def plain_replies(self):
        return [twins.generated(self.target, self.tokens(prompt), self.max_tokens) for prompt in self.prompts]

    @torch.no_grad()
    def without_near_ties(self):
        """Return the trial with only the prompts whose replies no rounding in half precision can change."""
        clear_prompts = []
        for prompt, reply in zip(self.prompts, self.plain_replies, strict=True):
            text = torch.tensor([self.tokens(prompt) + reply[:-1]])
            best, second = self.target.model(text, use_cache=False).logits[0, -len(reply) :].topk(2).values.T
            if (best - second).min() > NEAR_TIE:
                clear_prompts.append(prompt)
        return replace(self, prompts=clear_prompts)

    def evaluation(self, prompts=None, generation=GREEDY, **options):
        options = {"depth": self.depth, "generation": generation, "max_new_tokens": self.max_tokens} | options
        (evaluation,) = compare([self.drafter], self.target, prompts or self.prompts, Options(**options))
        return evaluation

    def replayed_rounds(self, prompts, replies):
        """Return the rounds that greedy drafts take over these replies, however the replies were written."""
        network = self.drafter.network
        documents = [
            Document.of_reply(self.tokens(prompt), reply) for prompt, reply in zip(prompts, replies, strict=True)
        ]
        return sum(map(len, replay(network, twins.batch_of(self.target, network, documents, self.depth))))

    def report(self, *figures):
        print(" | ".join([f"vLLM {vllm_server.version()}", self.title, f"depth {self.depth}", *figures]))


def assert_same_text_and_rounds(server, trial):
    """Assert that the server gives the target's own text in eval's rounds, one request at a time and all at once."""
    ours = trial.evaluation()
    assert ours.acceptance_length > 1.1  # else a drafter that the server misreads would take as many rounds
    with server.counting() as alone:
        replies_alone = [server.reply(prompt, max_tokens=trial.max_tokens) for prompt in trial.prompts]
    with server.counting() as together:
        replies_together = server.replies_together(trial.prompts, max_tokens=trial.max_tokens)
    theirs = 1 + alone[ACCEPTED] / alone[ROUNDS]
    trial.report(
        f"{len(trial.prompts)} prompts",
        f"rounds {alone[ROUNDS]:.0f} alone, {together[ROUNDS]:.0f} in a batch, {ours.rounds} by eval",
        f"acceptance length {theirs:.3f}, {ours.acceptance_length:.3f} by eval",
    )
    assert replies_alone == trial.plain_replies
    assert replies_together == trial.plain_replies
    assert alone[ROUNDS] == ours.rounds
    assert together[ROUNDS] == ours.rounds
    assert together[STEPS] < alone[STEPS] / 2  # so it really was a batch
    assert together[ACCEPTED] == alone[ACCEPTED]
    # vLLM also counts the drafts that it accepts at or past a reply's last token.
    assert 0 <= alone[ACCEPTED] - (ours.tokens - ours.rounds) <= trial.depth * len(trial.prompts)


def assert_sampling_within_evals_interval(server, trial):
    """Assert that the acceptance at temperature 0.8 is what eval predicts. Each prompt is answered twice."""
    prompts = tiny_prompts(72)
    ours = trial.evaluation(prompts, WARM)
    low, high = ours.ci95
    asked = prompts * 2
    with server.counting() as counted:
        replies = server.sampled_replies(asked, temperature=WARM.temperature, max_tokens=trial.max_tokens)
    # This is eval's convention. The counter of accepted drafts also holds those past a reply's last token.
    theirs = sum(len(reply) - 1 for reply in replies) / counted[ROUNDS]
    when_greedy = trial.evaluation(prompts).acceptance_length
    trial.report(
        f"temperature 0.8, {sum(map(len, replies))} tokens",
        f"acceptance length {theirs:.3f}, {ours.acceptance_length:.3f} ({low:.3f} to {high:.3f}) by eval",
        f"{1 + counted[ACCEPTED] / counted[ROUNDS]:.3f} by the counters alone, {when_greedy:.3f} at temperature 0",
    )
    assert when_greedy > high  # so the interval is narrow enough to tell a server that does not sample
    assert low <= theirs <= high
    # A greedy draft is accepted exactly when the sampled token equals it, so this holds without any noise.
    assert counted[ROUNDS] == trial.replayed_rounds(asked, replies)


def assert_new_runner(server, method):
    for worker in server.workers():
        assert NEW_RUNNER in worker["runner_modules"]
        assert worker["speculator_module"].startswith(plugin.PACKAGE if method == "medusa" else "vllm.")


def assert_alert_matches(server, folder, served_name):
    """Assert that each selector of the card's alert picks a counter on the server's page."""
    card = (folder / "README.md").read_text()
    rule = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card, re.DOTALL)[1])["groups"][0]["rules"][0]["expr"]
    selectors = re.findall(r'rate\(([\w:]+)\{model_name(=~?)("(?:[^"\\]|\\.)*")', rule)
    assert {name for name, _, _ in selectors} == {ACCEPTED, ROUNDS}
    for name, operator, quoted in selectors:
        (label,) = [sample.labels["model_name"] for sample in server.samples() if sample.name == name]
        assert label == served_name
        value = yaml.safe_load(quoted)
        assert re.fullmatch(value if operator == "=~" else re.escape(value), label)


def card_command(folder):
    """Return the command that the card gives for the export's own folder."""
    blocks = re.findall(r"```sh\n(.*?)\n```", (folder / "README.md").read_text(), re.DOTALL)
    return next(block for block in blocks if "--speculative-config" in block)


def for_this_vllm():
    return f"export.vllm.version={vllm_server.version()}"


@pytest.fixture(scope="module")
def qwen3(model_folder, tmp_path_factory):
    """A tiny target with heads of 32, as vLLM's CPU attention has none smaller. Each module may change its copy."""
    learnt = model_folder(
        "qwen3", lambda: tiny.learnt_model("qwen3", hidden_size=64, head_dim=32, tie_word_embeddings=False)
    )
    return shutil.copytree(learnt, tmp_path_factory.mktemp("model") / "qwen3")


@pytest.fixture
def train(qwen3, recipe, tmp_path_factory):
    """Give a function that runs a method on that target, and returns the drafter and its export."""

    def trained(method, *more):
        folder = tmp_path_factory.mktemp("served")  # not named after the test, whose name holds a method's
        overrides = [f"target.model={qwen3}", f"drafter.method={method}", "data.max_samples=80", "train.epochs=4"]
        overrides += ["train.learning_rate=0.005", "eval.trees=[]", for_this_vllm(), f"output={folder}"]
        result = run(recipe(*overrides, *more))
        return result.drafter, result.exports[0]

    return trained


@with_methods("draft_model", "eagle", "eagle3", "medusa")  # block drafters need a patched runner
def test_each_method_greedily_and_with_sampling(train, qwen3, method, tmp_path_factory, tmp_path):
    start = []
    if method == "draft_model":
        start = [f"drafter.init={tiny.save(tiny.small_model('qwen3', head_dim=32), tmp_path_factory.mktemp('small'))}"]
    drafter, export = train(method, *start)
    if method == "medusa":
        assert len(load_file(export.folder / "model.safetensors")["lm_heads.0.weight"]) == 32
    trial = Trial(method, drafter, tiny_prompts(12))
    with serving(export.serve_command, tmp_path / "vllm.log") as server:
        assert_new_runner(server, method)
        assert_same_text_and_rounds(server, trial)
        assert_sampling_within_evals_interval(server, trial)
        assert_alert_matches(server, export.folder, str(qwen3))


def learnt_wrapper(name):
    """Return one of the layouts with four layers, which has learnt the tiny language and has that one's tokens."""
    tokens = {"vocab_size": 384, "eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
    model = layouts.build_family(name, num_hidden_layers=4, **tokens)
    for offset, key in enumerate(layouts.QWEN_IDS):  # out of the way of the language's words
        if hasattr(model.config, key):
            setattr(model.config, key, 380 + offset)
    return tiny.teach(model, steps=100, learning_rate=2e-3).to(torch.bfloat16)


# vLLM's CPU kernels for Qwen3.5's recurrent layers take only bfloat16.
@pytest.mark.parametrize(("name", "dtype"), [("qwen3_5", "bfloat16"), ("ministral3", "float32")])
def test_the_text_model_of_a_multimodal_wrapper(train, model_folder, name, dtype, tmp_path):
    folder = model_folder(name, lambda: learnt_wrapper(name))
    drafter, export = train("eagle3", f"target.model={folder}", "export.vllm.args=--language-model-only")
    with serving(export.serve_command, tmp_path / "vllm.log", dtype=dtype, multimodal=True) as server:
        trial = Trial(f"eagle3 for {name}", drafter, tiny_prompts(16))
        assert_same_text_and_rounds(server, trial if dtype == "float32" else trial.without_near_ties())


def test_a_depth_beyond_the_trained_one(train, tmp_path):
    drafter, export = train("eagle3", "export.vllm.depth=5")
    with serving(export.serve_command, tmp_path / "vllm.log") as server:
        assert_same_text_and_rounds(server, Trial("eagle3", drafter, tiny_prompts(12), depth=5))


def test_the_switches_that_imported_drafters_have(train, tmp_path, monkeypatch):
    switches = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output", "qk_norm")
    plain = Eagle3.architecture

    def with_switches(settings, target):
        return plain(settings, target) | {"switches": switches, "window": 6}

    monkeypatch.setattr(Eagle3, "architecture", with_switches)
    drafter, export = train("eagle3", "drafter.taps=[1, 3]")
    with serving(export.serve_command, tmp_path / "vllm.log") as server:
        assert_same_text_and_rounds(server, Trial("eagle3 with all switches", drafter, tiny_prompts(12)))


def test_joint_medusa_by_the_cards_command_and_under_a_name(train, tmp_path):
    joint = "train.joint={rank: 4, head_weight: 1, learning_rate: 0.005, max_kl: 99, min_agreement: 0}"
    # A budget of 24 tokens a step cuts the batch's prompts into chunks, and mixes those with rounds.
    chunks = "export.vllm.args=--max-num-batched-tokens 24"
    drafter, export = train("medusa", joint, "export.vllm.served_name=team/chat-v2", chunks)
    files = sorted(export.folder.rglob("*"))
    with serving(card_command(export.folder), tmp_path / "vllm.log", cwd=export.folder) as server:
        assert_same_text_and_rounds(server, Trial("joint medusa", drafter, tiny_prompts(12)))
        assert sorted(export.folder.rglob("*")) == files
        assert_alert_matches(server, export.folder, "team/chat-v2")


def test_medusa_of_two_blocks_as_it_was_exported_for_vllms_own(train, tmp_path, monkeypatch):
    """The first release wrote this format too: heads over the whole vocabulary, and no wheel."""
    monkeypatch.setattr(Medusa, "architecture", lambda settings, target: {"blocks": 2})
    drafter, export = train("medusa", "export.vllm.version=0.32.0", "export.vllm.depth=2")
    tensors = load_file(export.folder / "model.safetensors")
    assert len(tensors["lm_heads.2.weight"]) == 384
    assert tensors["blocks.0.layers.1.weight"].any()
    install = shlex.join(["pip", "install", "--no-index", "--no-deps", str(plugin.write_wheel(tmp_path))])
    with serving(f"{install} && {export.serve_command}", tmp_path / "vllm.log") as server:
        assert_same_text_and_rounds(server, Trial("full medusa of two blocks", drafter, tiny_prompts(12), depth=2))


def test_medusa_on_two_ranks(train, tmp_path):
    if torch.cuda.device_count() == 1:
        pytest.skip("there is one GPU")
    # 37 rows are padded to 64, so the second rank holds 5 of them and 27 of padding.
    drafter, export = train("medusa", "drafter.vocab_size=37", "export.vllm.tensor_parallel=2")
    trial = Trial("medusa on two ranks", drafter, tiny_prompts(12))
    vocabulary = drafter.network.vocabulary.tolist()
    assert len(vocabulary) == 37
    assert any(token in reply for token in vocabulary[32:] for reply in trial.plain_replies)  # so both ranks matter
    with serving(export.serve_command, tmp_path / "vllm.log") as server:
        assert len(server.workers()) == 2
        assert_same_text_and_rounds(server, trial)


def test_medusa_without_one_of_its_heads_is_refused(train, tmp_path):
    _, export = train("medusa")
    tensors = load_file(export.folder / "model.safetensors")
    del tensors["lm_heads.1.weight"]
    save_file(tensors, export.folder / "model.safetensors")
    with pytest.raises(DidNotStart), serving(export.serve_command, tmp_path / "vllm.log"):
        pass
    assert "The Medusa heads lack lm_heads.1.weight" in (tmp_path / "vllm.log").read_text()


@pytest.mark.parametrize("method", ["eagle3", "medusa"], indirect=True)
def test_the_depth_follows_the_batch_size(train, method, tmp_path):
    drafter, first_export = train(method)
    ranges = [DepthRange(1, 1, 3), DepthRange(2, 4, 2), DepthRange(5, 8, 0)]
    measured = Artifact(first_export.folder).manifest.measured
    measured = measured.model_copy(update={"best_depth": 3, "depth_by_batch_size": ranges})
    settings = override_export(stored_settings(drafter), [for_this_vllm(), "export.vllm.depth=null"])
    export = export_drafter(drafter, "vllm", tmp_path / "export", settings=settings, measured=measured)
    trial = Trial(f"{method} with a depth for each batch size", drafter, tiny_prompts(12))
    reply = max(trial.plain_replies, key=len)
    prompt = trial.prompts[trial.plain_replies.index(reply)]

    with serving(export.serve_command, tmp_path / "vllm.log") as server:
        for size, depth in {1: 3, 3: 2, 6: 0, 10: 0}.items():
            with server.counting() as counted:  # copies of one prompt end together, so the batch keeps its size
                assert server.replies_together([prompt] * size, max_tokens=trial.max_tokens) == [reply] * size
            trial.report(f"batch of {size}: {counted[DRAFTED]:.0f} drafts in {counted[ROUNDS]:.0f} rounds")
            assert counted[DRAFTED] == depth * counted[ROUNDS]
            assert counted[ROUNDS] == (size * trial.evaluation([prompt], depth=depth).rounds if depth else 0)

        with server.counting() as counted:  # these end one by one, so drafting starts in the middle of a reply
            assert server.replies_together(trial.prompts, max_tokens=trial.max_tokens) == trial.plain_replies
        assert counted[ACCEPTED] > 0


@pytest.mark.real_model
@pytest.mark.parametrize("method", ["eagle3", "medusa"], indirect=True)
def test_the_quickstarts_drafters_on_a_server_that_is_offline(method, tmp_path):
    output = RUNS / method
    if not output.exists():
        for other in RUNS.glob("*/drafter"):  # the target's answers serve every method
            shutil.copytree(other.parent / "data", output / "data", dirs_exist_ok=True)
            shutil.copy(other.parent / "recipe.yaml", output)
    overrides = [f"drafter.method={method}", "eval={limit: 4, max_new_tokens: 16, trees: []}", "tracking.wandb=off"]
    overrides += [for_this_vllm(), "export.vllm.depth=3", f"output={output}"]
    result = run(load_recipe("quickstart", overrides), force=True)
    (export,) = result.exports
    prompts = read_conversations(EVALUATION_PROMPTS)[::12]
    trial = Trial(f"{method} for SmolLM2-135M", result.drafter, prompts, max_tokens=48)
    with serving(export.serve_command, tmp_path / "vllm.log", HF_HUB_OFFLINE="1") as server:
        assert_new_runner(server, method)
        assert server.max_model_len() == trial.target.max_positions  # a drafter must not shorten it
        assert_same_text_and_rounds(server, trial)
        assert_alert_matches(server, export.folder, "HuggingFaceTB/SmolLM2-135M-Instruct")
