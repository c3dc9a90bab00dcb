import json
from collections import Counter

import pytest

from drafthead.data.reader import EVALUATION_PROMPTS, SEED_PROMPTS, read_conversations
from drafthead.errors import InputError
from support.tiny import write_jsonl

ANSWERED, OPEN = [("user", "Q"), ("assistant", "A")], [("user", "Q"), ("assistant", "")]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}, ANSWERED),
        (
            {"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]},
            [("system", "S"), *OPEN],
        ),
        ({"instruction": "Q", "input": "", "output": "A"}, ANSWERED),
        ({"Instruction": "Q", "input": "I"}, [("user", "Q\n\nI"), ("assistant", "")]),
        ({"prompt": "Q", "completion": "A"}, ANSWERED),
        ({"prompt": "Q", "system": "S"}, [("system", "S"), *OPEN]),
        ({"turns": ["Q", "Q"]}, OPEN + OPEN),
        ("Q", OPEN),
    ],
)
def test_layouts(tmp_path, record, messages):
    (conversation,) = read_conversations(write_jsonl(tmp_path / "file.jsonl", [record]))
    assert list(conversation.messages) == messages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("as_array", [True, False])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, as_array):
    records = [{"prompt": "café\u2028中", "category": "x"}, {"prompt": " "}, {"prompt": None}, {"prompt": "two"}]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    text = "[\r\n" + ",\r\n".join(lines) + "\r\n]" if as_array else "\r\n\r\n".join(lines)
    (tmp_path / "file").write_bytes(text.encode(encoding))
    skipped = Counter()
    found = read_conversations(tmp_path / "file", skipped)
    assert [(one.messages[0].content, one.task) for one in found] == [("café\u2028中", "x"), ("two", "all")]
    assert skipped == {"blank prompt": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", " is empty"),
        (b"[]", " holds no prompt"),
        (b'{"prompt": "a"}\n\n{"prompt": "b\n{"prompt": "c"}\n', ", line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', ", line 2: not valid JSON"),
        (b'{"prompt": "a"}\n{"prompt": \n{"prompt": "c"}\n{"prompt": "d"}\n', ", line 2: not valid JSON"),
        (b'{"prompt": "a"}\n{"prompt": "b"\n', ", line 2: not valid JSON"),
        (b'[\n{"prompt": "a"},\n{"prompt": b}\n]', ", line 3: not valid JSON"),
        (b'[\n{"prompt":\n "a"},\n{"body": "b"}\n]', r", line 4: no prompt .*body.*messages, turns"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}\n', ", line 2: not UTF-8"),
        (b'{"turns": "a"}', ", line 1: `turns` is not a list"),
        (b'{"messages": [{"role": "human", "content": "a"}]}', ", line 1: .*'human'"),
        (b"[" * 100_000, ", line 1: not valid JSON"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_file_gets_its_name_and_line(tmp_path, content, message):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.jsonl{message}"):
        read_conversations(tmp_path / "bad.jsonl")


def test_the_shipped_sets_share_no_prompt():
    seeds, evaluation = (
        {found.key for found in read_conversations(path)} for path in (SEED_PROMPTS, EVALUATION_PROMPTS)
    )
    assert seeds and evaluation and seeds.isdisjoint(evaluation)
