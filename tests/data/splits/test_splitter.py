"""What counts as one prompt, and how the measured sets are drawn."""

import uuid
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from drafthead.data.context import build_context
from drafthead.data.prepare import prepare_data
from drafthead.data.reader import read_conversations
from support import tiny

TEXTS = list(dict.fromkeys(tiny.prompts(260, seed=11)))
OPENERS = [f"Here is example number {number}, which shows how to answer." for number in range(8)]
SIX_EACH = "data.held_out_samples=6", "data.validation_samples=6"
LINE = "Summarise the document in the system message."
MOMENT = datetime(2025, 11, 3, tzinfo=UTC)
STEP = timedelta(days=1, hours=1, minutes=7, microseconds=1234)


def chat(*messages, **tags):
    return {"messages": [{"role": role, "content": text} for role, text in messages], **tags}


def few_shot(opener, question):
    return chat(("user", opener), ("assistant", " ban"), ("user", question))


def tool_use(question, result, **tags):
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [
        {"role": "tool", "content": result, "tool_call_id": "call00001"},
        {"role": "assistant", "content": "."},
    ]
    return {"messages": [*messages, {"role": "user", "content": "Thank you, and what does that mean?"}], **tags}


SHAPES = {
    "one opener": lambda i: few_shot(OPENERS[0], TEXTS[i]),
    "eight openers": lambda i: few_shot(OPENERS[i % 8], TEXTS[i]),
    "document in system": lambda i: chat(("system", TEXTS[i]), ("user", LINE)),
    "stamped document in system": lambda i: chat(("system", f"{MOMENT + i * STEP} {TEXTS[i]}"), ("user", LINE)),
    "figures in system": lambda i: chat(("system", f"Readings: {i / 7:.6f}, {1000 + i}"), ("user", LINE)),
    "document in a greeting": lambda i: chat(("assistant", TEXTS[i]), ("user", LINE)),
    "document from a tool": lambda i: tool_use(LINE, TEXTS[i]),
}


@pytest.fixture
def prepare(recipe, target, tmp_path):
    """Prepare these records with replies of two tokens. Give the counts, and the held-out and validation sets."""

    def prepare(records, *overrides, evaluation=()):
        keys = [f"data.sources={tiny.write_jsonl(tmp_path / 'source.jsonl', records)}", "data.max_new_tokens=2"]
        keys += ["data.max_samples=null", "data.validation_samples=null", "data.features=live"]
        if evaluation:
            keys.append(f"eval.prompts={tiny.write_jsonl(tmp_path / 'evaluation.jsonl', evaluation)}")
        counts = prepare_data(build_context(recipe(*keys, *overrides), target)).counts
        files = (tmp_path / "run/data" / name for name in ("held_out.jsonl", "validation.jsonl"))
        return counts, *(read_conversations(file) if file.exists() else [] for file in files)

    return prepare


@pytest.mark.parametrize("shape", SHAPES)
def test_a_prompt_is_what_differs_between_conversations(prepare, shape):
    make = SHAPES[shape]
    counts, held_out, validation = prepare(map(make, range(62)), evaluation=[make(0), make(1), make(100)])
    assert (counts.samples, len(held_out), len(validation)) == (48, 6, 6)
    assert counts.skipped == {"repeats an evaluation or validation prompt": 2}


def test_a_question_is_one_prompt_under_every_system_message(prepare):
    records = [chat(("system", f"You are persona {n}."), ("user", text)) for text in TEXTS[:20] for n in range(5)]
    counts, held_out, validation = prepare(records)
    assert (counts.samples, len(held_out), len(validation)) == (5 * 16, 2, 2)


STAMPS = {
    "ISO time": lambda i: (MOMENT + i * STEP).isoformat(),
    "date and clock": lambda i: f"{MOMENT + i * STEP:%m/%d/%Y %I:%M %p}",
    "date in words": lambda i: f"{MOMENT + i * STEP:%A, %B %d, %Y}",
    "short date in words": lambda i: f"{MOMENT + i * STEP:%a %d %b %Y}",
    "Unix time": lambda i: (MOMENT + i * STEP).timestamp(),
    "UUID": lambda i: uuid.uuid5(uuid.NAMESPACE_OID, str(i)),
    "request id": lambda i: f"req_{i:04}x",
}


@pytest.mark.parametrize("stamp", STAMPS)
def test_a_stamp_in_the_system_message_does_not_hide_a_repeated_question(prepare, stamp):
    systems = [f"You are a help desk. This is {STAMPS[stamp](i)}. Be brief." for i in range(100)]
    records = [chat(("system", system), ("user", TEXTS[i % 20])) for i, system in enumerate(systems)]
    counts, held_out, validation = prepare(records)
    assert (counts.samples, len(held_out), len(validation)) == (5 * 16, 2, 2)


def test_a_chat_that_is_logged_at_each_turn_stays_on_one_side(prepare):
    chats = [[text * 2 for text in TEXTS[start : start + 6]] for start in range(0, 60, 6)]
    records = [{"turns": turns[:count]} for turns in chats for count in range(1, 7)]
    counts, held_out, validation = prepare(records, "data.held_out_samples=1", "data.validation_samples=1")
    assert (counts.samples, len(held_out), len(validation)) == (8 * 6, 1, 1)


def test_an_operator_tells_a_training_prompt_from_an_evaluation_prompt(prepare):
    counts, *_ = prepare(["17 + 3", "17 - 3", "17 * 3"], evaluation=["17*3."])
    assert counts.samples == 2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("tagged", [False, True])
def test_tasks_and_tool_traffic_are_measured_in_proportion(prepare, seed, tagged):
    tools = [tool_use(text, "1", **{"task": "tools"} if tagged else {}) for text in TEXTS[:14]]
    plain = [{"prompt": text, "task": "code" if i < 10 else "all"} for i, text in enumerate(TEXTS[14:60])]
    _, *measured = prepare([*tools, *plain], f"data.seed={seed}", "data.max_samples=2", *SIX_EACH)
    for part in measured:
        kinds = Counter("tools" if len(prompt.messages) > 2 else prompt.task for prompt in part)
        assert kinds["tools"] in (1, 2)
        assert kinds["code"] == 1
        assert kinds.total() == 6


def test_tasks_of_one_conversation_together_get_their_share(prepare):
    records = [{"prompt": text, "task": f"t{i}" if i % 2 else "all"} for i, text in enumerate(TEXTS[:60])]
    _, held_out, _ = prepare(records, "data.max_samples=2", *SIX_EACH)
    assert sum(prompt.task == "all" for prompt in held_out) == 3
