import pytest

from drafthead.configs.schema import DataSettings, GenerationSettings
from drafthead.data.answers import answer, unusable
from drafthead.data.chat import Chat
from drafthead.data.conversation import Conversation, Message
from drafthead.data.generation import Reply, Writer
from support import tiny, twins

TWO_TURNS = [("system", "S"), ("user", " ban den ?"), ("assistant", " fin"), ("user", " gon ?"), ("assistant", " kun")]


def answered(target, messages, writer=None, **settings):
    conversation = Conversation(tuple(Message(*message) for message in messages))
    chat = Chat(target, GenerationSettings())
    return answer([conversation], chat, writer, DataSettings(**settings), lambda _: None)[0]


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
    dialogue = answered(target, TWO_TURNS, Writer(target, GenerationSettings()), max_new_tokens=2)
    encode, decode = target.tokenizer.encode, target.tokenizer.decode
    opening = "<|system|>S<|end|>\n<|user|> ban den ?<|end|>\n<|assistant|>"
    first, middle = decode(twins.greedy(target, encode(opening), 2)), "<|end|>\n<|user|> gon ?<|end|>\n<|assistant|>"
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


@pytest.mark.parametrize(
    ("messages", "settings", "reason"),
    [(TWO_TURNS, {"max_length": 9}, "max_length"), ([("user", "Q"), ("assistant", "")], {}, "no answer")],
)
def test_what_cannot_be_used_is_counted_by_reason(target, messages, settings, reason):
    ((found, count),) = unusable([answered(target, messages, **settings)]).items()
    assert reason in found and count == 1
