"""Real vLLM writes the replies that the target writes here. Run it with `make test-vllm`."""

from dataclasses import replace
from functools import partial

import pytest
from engines import test_real_vllm, vllm_server

from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.data import DataSettings, ServerSettings
from drafthead.configs.sections.target import GenerationSettings, TargetSettings
from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.chat.tokenization import Chat
from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
from drafthead.data.regenerate import completions
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.data.regenerate.served_model import identify_model, immediate_stop
from drafthead.data.regenerate.server import Server
from drafthead.data.regenerate.store import ReplyStore
from drafthead.data.regenerate.turns import answer_conversations
from drafthead.errors import InputError
from drafthead.models.target.model import load_target
from support import tiny, twins
from support.runs import edit_json

pytestmark = vllm_server.NEEDS_VLLM
qwen3 = test_real_vllm.qwen3
GREEDY = GenerationSettings()
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Recorded:
    """A writer that remembers what it was asked and what it wrote."""

    def __init__(self, writer):
        self.writer = writer
        self.requests = []
        self.replies = []

    def write(self, requests, advance):
        replies = self.writer.write(requests, advance)
        self.requests += requests
        self.replies += replies
        return replies


def compare(url, target, questions, max_new_tokens, journal):
    chat = Chat(target, GREEDY)
    settings = DataSettings(max_new_tokens=max_new_tokens, max_length=512)
    turns = [[(Message("user", text), Message("assistant", "")) for text in texts] for texts in questions]
    conversations = [Conversation(sum(pairs, ())) for pairs in turns]
    with Server(ServerSettings(url=url), GREEDY, 0, chat, partial(immediate_stop, target)) as server:
        ours = Recorded(LocalGenerator(target, GREEDY))
        theirs = Recorded(server.generator(ReplyStore(journal, target="any")))
        for writer in (ours, theirs):
            answer_conversations(conversations, chat, writer, settings, lambda _: None)
    finished = sum(reply.finished for reply in ours.replies)
    print(f"{server.note} {len(ours.replies)} replies, {finished} finished,", end=" ")
    print(sum(len(reply.tokens) for reply in ours.replies), "tokens")
    assert server.note.endswith("/v1/completions, as token ids.")
    assert theirs.replies == ours.replies
    assert 0 < finished < len(ours.replies)


@pytest.fixture(scope="module")
def served(qwen3, tmp_path_factory):
    # vLLM applies these to every request that does not say otherwise.
    edit_json(qwen3 / "generation_config.json", repetition_penalty=5.0, temperature=9.0, top_k=1, do_sample=True)
    with vllm_server.serving(f"vllm serve {qwen3}", tmp_path_factory.mktemp("log") / "vllm.log") as server:
        yield server.url, load_target(TargetSettings(model=str(qwen3)))


def written(served, journal, requests, generation=GREEDY, seed=0):
    url, target = served
    with Server(ServerSettings(url=url), generation, seed, Chat(target, generation)) as server:
        return server.generator(ReplyStore(journal, target="any")).write(requests)


def identified(url, target):
    """Return the verdict on the server's model, if `target` is the one that is loaded."""
    recipe = load_recipe("quickstart", [f"target.model={target.identity.model}"])
    served = identify_model(recipe, ServerSettings(url=url), Chat(target, GREEDY), lambda: target)
    print(f"{served.public_name} for {target.identity.model} in {target.model.dtype}: {served.evidence}")
    return served


def test_a_tiny_target_over_two_turns(served, tmp_path):
    questions = zip(tiny.prompts(24, seed=3), tiny.prompts(24, seed=4), strict=True)
    compare(*served, questions, 12, tmp_path / "journal")


@pytest.mark.parametrize("route", [completions.COMPLETIONS, completions.CHAT])
@pytest.mark.parametrize("left_out", [(), ("return_token_ids",)])
def test_the_fallbacks_give_the_same_replies(served, route, left_out, tmp_path, monkeypatch):
    def negotiate(endpoint, preferred):
        return replace(preferred, route=route, left_out=left_out)

    monkeypatch.setattr("drafthead.data.regenerate.server.negotiate", negotiate)
    asked = zip(twins.encoded(served[1], 12, seed=3), tiny.prompts(12, seed=3), strict=True)
    requests = [Request(prompt, 12, (Message("user", text),)) for prompt, text in asked]
    assert written(served, tmp_path / "journal", requests) == LocalGenerator(served[1], GREEDY).write(requests)
    assert identified(*served).is_target


def test_a_sampled_reply_follows_the_seed(served, tmp_path):
    requests = [Request(ids, 12) for ids in twins.encoded(served[1], 12, seed=3)]
    warm = GREEDY.changed(temperature=1)
    first, again, other = (written(served, tmp_path / str(i), requests, warm, i // 2) for i in range(3))
    assert first == again != other


def test_a_prompt_beyond_its_context_and_another_tokenizer_are_named(served, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"too short a context.*data\.max_length"):
        written(served, tmp_path / "journal", [Request([5] * 600, 12)])
    other = tiny.tokenizer().train_new_from_iterator([completions.PROBE] * 9, 300)
    monkeypatch.setattr(served[1], "tokenizer", other)
    with pytest.raises(InputError, match="another tokenizer"):
        written(served, tmp_path / "journal", [])


@pytest.mark.real_model
def test_a_real_model_over_three_turns_and_under_an_alias(tmp_path):
    target = load_target(TargetSettings(model=SMOLLM, dtype="float32"))
    openings = [prompt.opening[-1].content for prompt in read_conversations(EVALUATION_PROMPTS)[::8]]
    questions = [(text, "Say that in one short sentence.", "Thank you!") for text in openings]
    with vllm_server.serving(f"vllm serve {SMOLLM} --served-model-name alias", tmp_path / "vllm.log") as server:
        url = server.url
        assert identified(url, target).is_target
        assert identified(url, load_target(TargetSettings(model=SMOLLM, dtype="bfloat16"))).is_target
        compare(url, target, questions, 48, tmp_path / "journal")
