"""Random conversations read back the same from every format."""

import csv
import gzip
import io
import json
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drafthead.data.chat.conversation import STYLES, Conversation, Message, ToolCall
from drafthead.data.chat.rendering import Rendering
from drafthead.data.reader import json_records, lines, read_conversations
from drafthead.data.reader.column_hints import guess_columns
from drafthead.data.reader.columns import COLUMNS, Columns
from drafthead.data.reader.rows import RowReader
from drafthead.data.reader.schemas import LAYOUT_KEYS
from drafthead.data.reader.unusable import CURES, UnappliedField, Unusable

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
letters = st.sampled_from("ab1 ,;|\t\n\"'\\[]{}#/é中😀\u2028")
texts = st.text(letters, min_size=1, max_size=12).map(str.strip).filter(bool)
optional = st.just("") | texts
objects = st.dictionaries(texts, st.none() | st.integers() | texts, max_size=2)
calls = st.builds(ToolCall, texts, objects.map(lambda value: json.dumps(value, ensure_ascii=False)), optional)


def messages(role, content, **fields):
    return st.fixed_dictionaries({"content": content, **fields}).map(lambda drawn: Message(role, **drawn))


users = messages("user", texts)
answers = messages(
    "assistant",
    optional,
    reasoning=optional,
    tool_calls=st.lists(calls, max_size=2).map(tuple),
    context_only=st.booleans(),
)
results = messages("tool", optional, tool_call_id=optional, name=optional)
chats = st.builds(
    lambda before, user, after: (*before, user, *after, Message("assistant", "")),
    st.lists(messages("system", texts) | answers, max_size=1),
    users,
    st.lists(users | answers | results, max_size=4),
)
tools = st.sampled_from(["", '[{"type": "function", "function": {"name": "é", "parameters": {"b": null, "a": 1}}}]'])
conversations = st.builds(Conversation, chats, texts, st.sampled_from([None, *STYLES]), tools) | st.builds(
    Conversation, st.tuples(users, st.just(Message("assistant", ""))), plain=st.just(True)
)


def as_table(records, separator=","):
    keys = sorted({key for record in records for key in record})
    file = io.StringIO()
    cells = [[record.get(key, "") for key in keys] for record in records]
    rows = [[json.dumps(cell) if isinstance(cell, list) else cell for cell in row] for row in cells]
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows([keys, *rows])
    return file.getvalue()


WRITERS = {
    "lines.jsonl": lambda records: "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records),
    "array.json": json.dumps,
    "indented.json": lambda records: json.dumps(records, indent=1, ensure_ascii=False),
    "joined.json": lambda records: "\n".join(json.dumps(record, indent=1) for record in records),
    "commas.csv": as_table,
    "semicolons.csv": lambda records: "My data\n\n" + as_table(records, ";"),
    "tabs.tsv": lambda records: as_table(records, "\t"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.mark.parametrize("name", WRITERS)
@seeded
@given(
    st.lists(conversations, min_size=1, max_size=3),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([bytes, gzip.compress]),
)
def test_prompt_records_read_back_from_any_text_file(folder, name, written, encoding, newline, pack):
    text = WRITERS[name]([conversation.as_prompt_record() for conversation in written])
    (folder / name).write_bytes(pack(text.replace("\n", newline).encode(encoding)))
    assert read_conversations(folder / name) == written


@seeded
@given(st.lists(chats, min_size=1, max_size=3))
def test_messages_read_back_from_parquet(folder, chats):
    written = [Conversation(messages) for messages in chats]
    pq.write_table(pa.Table.from_pylist([chat.as_prompt_record() for chat in written]), folder / "a.parquet")
    assert read_conversations(folder / "a.parquet") == written


@seeded
@given(st.lists(texts, min_size=1, max_size=9), st.integers(24, 60))
def test_records_and_their_lines_do_not_depend_on_where_the_window_ends(folder, prompts, chunk):
    wrapped = {"n": 1e-7, "data": [{"prompt": prompt, "ok": False} for prompt in prompts], "total": 123456789.25}
    (folder / "a.json").write_text(json.dumps(wrapped, indent=0))
    with patch.object(json_records, "CHUNK", chunk), patch.object(lines, "HEAD_LINES", 1):
        placed = [(row.messages[0].content, row.origin) for row in read_conversations(folder / "a.json")]
    assert placed == [(prompt, f"{folder / 'a.json'}, line {4 + 4 * at}") for at, prompt in enumerate(prompts)]


others = "role content type function name arguments tool_calls tools history instances output system style task"
of_apis = "body response choices message contents parts instructions model context tool_choice toolUse input_schema"
keys = st.sampled_from([*LAYOUT_KEYS, *others.split(), *of_apis.split()])
anything = st.recursive(
    st.sampled_from([None, 0, 1.5, True, "", "user", "assistant", "tool", "tool_call", "text", "[", "{}", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=12,
)
odd_messages = st.builds(
    dict, st.dictionaries(keys, anything, max_size=2), role=st.sampled_from(["assistant", "tool", "tool_call"])
)


@settings(seeded, max_examples=150)
@given(anything | st.tuples(st.just({"role": "user", "content": "Q"}), odd_messages).map(list))
def test_any_value_is_a_conversation_or_has_a_reason(record):
    try:
        conversation = RowReader(Columns({}), Rendering()).read(record).conversation
    except Unusable as error:
        assert error.reason in CURES or isinstance(error, UnappliedField)
        assert guess_columns(record).keys() <= set(COLUMNS)
    else:
        assert conversation.messages[-1].role == "assistant"
        assert conversation.answer_indices
