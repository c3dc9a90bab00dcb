"""From conversations to documents: which tokens are supervised, and what each turn's prompt holds."""

import json

import pytest

from drafthead.configs.sections.data import DataSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.configs.server_url import server_address
from drafthead.data.chat.conversation import Conversation, Message, ToolCall
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.local import LocalGenerator, Reply
from drafthead.data.regenerate.turns import answer_conversations, count_unusable, is_fault
from drafthead.errors import InputError
from drafthead.eval.bench.measurement import BenchWorkload, ChatPrompt
from drafthead.eval.bench.runner import measure_sides
from drafthead.eval.references import ReferenceWriter, ReplyStore
from support import mock_server, tiny, twins

TWO_TURNS = [("system", "S"), ("user", " ban den ?"), ("assistant", " fin"), ("user", " gon ?"), ("assistant", " kun")]
CALL = Message("assistant", "", tool_calls=(ToolCall("f", "{}"),))
TOOL_USE = Conversation(
    (Message("user", " ban ?"), CALL, Message("tool", "42"), Message("assistant", "")),
    tools='[{"type": "function", "function": {"name": "f"}}]',
)


def answered(target, messages, generator=None, **settings):
    conversation = Conversation(tuple(Message(*message) for message in messages))
    chat = Chat(target, GenerationSettings())
    return answer_conversations([conversation], chat, generator, DataSettings(**settings), lambda _: None)[0]


def marked(target, document):
    """The document's text, with its supervised runs in brackets."""
    kinds, lengths = document.supervised.unique_consecutive(return_counts=True)
    texts = [target.tokenizer.decode(run) for run in document.tokens.split(lengths.tolist())]
    return "".join(f"[{text}]" if kind else text for kind, text in zip(kinds, texts, strict=True))


def test_answers_and_their_end_tokens_are_supervised_and_a_quoted_header_is_not(target):
    (document,) = answered(target, [*TWO_TURNS[:3], ("user", "<|assistant|> x"), TWO_TURNS[4]]).documents
    assert marked(target, document) == (
        "<|system|>S<|end|>\n<|user|> ban den ?<|end|>\n<|assistant|>[ fin<|end|>]\n"
        "<|user|><|assistant|> x<|end|>\n<|assistant|>[ kun<|end|>]"
    )


def test_a_template_that_rewrites_history_gives_each_turn_its_own_document(target, monkeypatch):
    forgetful = "{{ m.content if m.role != 'assistant' or loop.last else '...' }}"
    monkeypatch.setattr(target.tokenizer, "chat_template", tiny.TEMPLATE.replace("{{ m.content }}", forgetful))
    first, second = (marked(target, document) for document in answered(target, TWO_TURNS).documents)
    assert first.endswith("<|assistant|>[ fin<|end|>]")
    assert second.endswith("<|assistant|>...<|end|>\n<|user|> gon ?<|end|>\n<|assistant|>[ kun<|end|>]")


def test_a_model_without_a_template_continues_plain_text(target, monkeypatch):
    monkeypatch.setattr(target.tokenizer, "chat_template", None)
    (document,) = answered(target, [("user", "Q"), ("assistant", " ban den")]).documents
    assert marked(target, document) == "Q\n\n[ ban den]"


def test_the_second_answer_follows_the_new_first_one_and_a_cut_reply_gets_no_end_token(target):
    dialogue = answered(target, TWO_TURNS, LocalGenerator(target, GenerationSettings()), max_new_tokens=2)
    encode = target.tokenizer.encode
    decode = target.tokenizer.decode
    opening = "<|system|>S<|end|>\n<|user|> ban den ?<|end|>\n<|assistant|>"
    first = decode(twins.greedy(target, encode(opening), 2))
    middle = "<|end|>\n<|user|> gon ?<|end|>\n<|assistant|>"
    second = decode(twins.greedy(target, encode(opening + first + middle), 2))
    assert [marked(target, document) for document in dialogue.documents] == [f"{opening}[{first}]{middle}[{second}]"]
    assert dialogue.cut_replies == 2


def test_written_ids_are_kept_even_when_their_text_encodes_otherwise(target):
    letters = [token for letter in " ban" for token in target.tokenizer.encode(letter)]
    assert letters != target.tokenizer.encode(" ban")

    class Speller:
        def write(self, requests, advance):
            return [Reply([*letters, 0], True, None) for _ in requests]

    documents = answered(target, TWO_TURNS, Speller()).documents
    assert [document.tokens[document.supervised].tolist() for document in documents] == [[*letters, 0]] * 2


def test_a_given_answer_that_is_cut_is_counted_and_gets_no_end_token(target):
    dialogue = answered(target, [("user", " ban"), ("assistant", " den fin gon")], max_length=7)
    assert marked(target, *dialogue.documents) == "<|user|> ban<|end|>\n<|assistant|>[ den fin]"
    assert dialogue.cut_replies == 1


@pytest.mark.parametrize(
    ("messages", "settings", "reason", "fault"),
    [
        (TWO_TURNS, {"max_length": 9}, "max_length", False),
        ([("user", "Q"), ("assistant", "")], {}, "no answer", True),
        ([("user", "Q"), ("assistant", "A", "", (), "", "", True)], {}, "context", False),
    ],
)
def test_what_cannot_be_used_is_counted_by_reason(target, messages, settings, reason, fault):
    ((counted_reason, count),) = count_unusable([answered(target, messages, **settings)]).counts.items()
    assert reason in counted_reason
    assert count == 1
    assert is_fault(counted_reason) == fault


def evaluated(target, *conversations):
    answers = ReferenceWriter(target, GenerationSettings(), 6, (), ReplyStore())
    return [turn for turn, _ in answers.turns(list(enumerate(conversations)), None, lambda _: None)]


def test_evaluation_scores_the_targets_own_reply_and_goes_on_with_the_logged_call(target):
    first, second = evaluated(target, TOOL_USE)
    assert first.reply == twins.greedy(target, first.request.prompt, 6)
    assert second.request.history[1].tool_calls[0].name == "f"
    assert target.tokenizer.decode(second.request.prompt).endswith("<|end|>\n<|tool|>42<|end|>\n<|assistant|>")
    assert (second.number, second.question) == (2, "42")


def test_evaluation_leaves_out_a_refused_prompt_and_says_so_if_none_is_left(target, monkeypatch):
    refusal = "{{ raise_exception('No system turn') if messages[0].role == 'system' }}"
    monkeypatch.setattr(target.tokenizer, "chat_template", refusal + tiny.TEMPLATE)
    refused = Conversation(tuple(Message(*message) for message in TWO_TURNS))
    assert [turn.prompt_index for turn in evaluated(target, refused, Conversation.of_prompt(" ban ?"))] == [1]
    with pytest.raises(InputError, match="No system turn"):
        evaluated(target, refused)


def test_bench_sends_tools_and_results_and_counts_a_streamed_call(monkeypatch):
    delta = mock_server._Handler.delta
    call = {"tool_calls": [{"index": 0, "function": {"arguments": "x"}}]}
    monkeypatch.setattr(mock_server._Handler, "delta", lambda handler, _, end=None: delta(handler, call, end))
    workload = BenchWorkload(prompts=[ChatPrompt.from_conversation(TOOL_USE)], concurrency=[1], repeats=3)
    with mock_server.MockServer() as server:
        (side,) = measure_sides({"baseline": server_address("baseline", server.url)}, workload).values()
    body = server.seen[0].body
    _, called, result = body["messages"]
    assert body["tools"] == json.loads(TOOL_USE.tools)
    assert called["tool_calls"][0]["id"] == result["tool_call_id"]
    assert {(reply.text, len(reply.chunks)) for reply in side.replies} == {("xxxxx", 5)}
    assert BenchWorkload.model_validate_json(workload.model_dump_json()) == workload
