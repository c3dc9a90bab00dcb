"""The `columns` of a source, and the guess at them that an error suggests."""

import shlex

import pytest

from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.data import SourceSettings
from drafthead.data.chat.conversation import Message
from drafthead.data.reader import read_conversations, stream_conversations
from drafthead.data.skipped import Skipped
from drafthead.errors import InputError
from support.tiny import write_jsonl

Q = Message("user", "Q")
A = Message("assistant", "A")
OPEN = Message("assistant", "")
USER = Q.as_openai()
ASSISTANT = A.as_openai()


def with_columns(path, columns):
    conversations = stream_conversations(SourceSettings(path=str(path), columns=columns), Skipped())
    return [list(conversation.messages) for conversation in conversations]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"id": "a long identifier", "Best reply": "A", "User's text": "Q"}, [Q, A]),
        ({"frage": "Q", "antwort": "A"}, [Q, A]),
        ({"a.b": {"user": "Q"}, "c": {"bot": "A"}}, [Q, A]),
        ({"task": "x", "history": [{"user": "Q", "bot": "A"}] * 2}, [Q, A, Q, A]),
        ({"log": [{"who": "Human", "said": "Q"}, {"who": "AI", "said": "A"}]}, [Q, A]),
        ({"messages": [{"who": "user", "content": "Q"}]}, [Q, OPEN]),
        ({"request": {"body": [USER, ASSISTANT]}}, [Q, A]),
        ({"data": ["Q", "A"]}, [Q, A]),
    ],
)
def test_the_suggested_columns_work_as_pasted(tmp_path, record, messages):
    path = write_jsonl(tmp_path / "file.jsonl", [record] * 2)
    with pytest.raises(InputError, match=r"file.jsonl, line 1") as error:
        with_columns(path, {})
    recipe = load_recipe("quickstart", shlex.split(error.value.cure.partition("add: ")[2]))
    assert with_columns(path, recipe.data.columns) == [messages] * 2


def test_columns_come_before_conventions_and_leave_other_layouts_alone(tmp_path, caplog):
    records = [{"prompt": "no", "output": "no", "Ask": "Q", "all": ["no", "A"]}, {"prompt": "Q", "output": "A"}]
    path = write_jsonl(tmp_path / "file.jsonl", records)
    assert with_columns(path, {"prompt": "ask", "response": "all.-1", "system": "typo"}) == [[Q, A]] * 2
    assert [record.args[1] for record in caplog.records] == ["typo"]
    with pytest.raises(InputError, match="Did you mean `response`"):
        with_columns(path, {"responce": "all"})


def test_prompts_to_measure_on_get_a_cure_without_columns(tmp_path):
    with pytest.raises(InputError, match="rename `Ask` to `prompt`") as error:
        read_conversations(write_jsonl(tmp_path / "file.jsonl", [{"Ask": "Q"}]))
    assert "columns" not in error.value.cure
