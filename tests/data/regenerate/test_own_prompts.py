"""The prompts of a run that has no source."""

import re
import tomllib
from collections import Counter
from itertools import count
from types import SimpleNamespace

import pytest

from drafthead.configs.sections.data import DataSettings
from drafthead.data.chat.template import TemplateRefusal
from drafthead.data.reader import EVALUATION_PROMPTS, SEED_PROMPTS, read_conversations
from drafthead.data.regenerate.local import Request
from drafthead.data.regenerate.own_prompts import example_prompts, write_prompts
from drafthead.data.regenerate.prompt_templates import (
    NUMBERS,
    TEMPLATES,
    USES_PER_PASSAGE,
    PromptTemplates,
    shipped_passages,
)
from drafthead.data.splits.duplicates import PROMPT_CHARACTERS
from drafthead.progress import SILENT

SEEDS = read_conversations(SEED_PROMPTS)


def new_passages():
    return (f"[passage {index}] " + "word " * 80 for index in count())


def stand_in_magpie(written=None, refuses=lambda history: False, **settings):
    """Return a Magpie that writes numbered texts, for a target whose tokens are words."""

    def request(history, tools, max_new_tokens, max_length):
        if refuses(history):
            raise TemplateRefusal("no", "no")
        return Request([0] * min(num_words(history), max_length), max_new_tokens)

    return SimpleNamespace(
        settings=DataSettings(**settings),
        chat=SimpleNamespace(request=request),
        passages=lambda examples: new_passages(),
        prompts=lambda examples, num_wanted: (f"Written {index}" for index in count()) if written is None else written,
    )


def num_words(messages):
    return sum(len(message.content.split()) for message in messages)


def prompts_of(num_prompts, **settings):
    return write_prompts(stand_in_magpie(**settings), SEEDS, num_prompts, SILENT)


def test_every_slot_of_the_templates_has_entries_and_every_list_is_used():
    text = TEMPLATES.read_text(encoding="utf-8").partition("follow_ups")[2]
    lists = tomllib.loads("follow_ups" + text)["slots"]
    assert set(re.findall(r"\{(\w+)\}", text)) == {*lists, *NUMBERS, "passage", "document"}


def test_the_mix_has_seeds_written_prompts_documents_other_scripts_and_second_turns():
    prompts = prompts_of(800)
    texts = [prompt.messages[0].content for prompt in prompts]
    assert len({prompt.key for prompt in prompts}) == 800
    assert len(set(prompts) & set(SEEDS)) == 100
    assert 200 <= sum(text.startswith("Written") for text in texts) < 240
    assert sum(len(text.split()) > 200 for text in texts) > 25
    assert any(re.search("[а-я]|[一-鿿]", text) for text in texts)  # noqa: RUF001
    assert 20 < sum(len(prompt.answer_indices) == 2 for prompt in prompts) < 60


def test_a_larger_set_begins_with_the_smaller_and_another_seed_gives_another():
    assert prompts_of(700)[:50] == prompts_of(50) != prompts_of(50, seed=1)


def test_no_prompt_leaves_too_little_room_for_its_replies():
    prompts = prompts_of(400, max_length=160, max_new_tokens=50)
    filled = [prompt for prompt in prompts if prompt not in SEEDS]
    assert max(num_words(prompt.messages) + 50 * len(prompt.answer_indices) for prompt in filled) in range(140, 161)


def test_a_target_that_writes_nothing_still_gets_its_prompts():
    assert len(prompts_of(300, written=iter(()))) == 300


def test_it_ends_when_nothing_fits_and_nothing_is_written():
    assert set(prompts_of(300, written=iter(()), max_length=3, max_new_tokens=2)) == set(SEEDS)


def test_no_passage_is_used_more_often_than_a_few_times():
    templates = PromptTemplates(seed=0, new_passages=new_passages())
    text = "\n".join(templates.conversation().messages[0].content for _ in range(2000))
    uses = Counter(re.findall(r"\[passage \d+\]", text)) + Counter({own: text.count(own) for own in shipped_passages()})
    assert len(uses) > 200
    assert max(uses.values()) == USES_PER_PASSAGE


def test_no_shipped_evaluation_prompt_is_made():
    evaluated = {prompt.key for prompt in read_conversations(EVALUATION_PROMPTS)}
    assert not evaluated & {prompt.key for prompt in prompts_of(2000)}


def test_the_examples_for_a_plan_are_about_as_long_as_a_runs_prompts():
    def mean_words(prompts):
        return sum(num_words(prompt.messages) for prompt in prompts) / len(prompts)

    assert mean_words(example_prompts(SEEDS)) == pytest.approx(mean_words(prompts_of(2000)), rel=0.3)
    assert mean_words(example_prompts(SEEDS)) > 1.3 * mean_words(SEEDS)


def test_second_turns_are_left_out_only_if_the_chat_template_refuses_any():
    def num_second_turns(refuses):
        return sum(len(prompt.answer_indices) > 1 for prompt in prompts_of(300, refuses=refuses))

    assert num_second_turns(lambda history: len(history) > 1) == 0
    assert num_second_turns(lambda history: not all(message.content for message in history)) > 5


def test_no_second_turn_is_long_enough_to_pass_for_a_repeated_prompt():
    second_turns = {prompt.messages[2].content for prompt in prompts_of(3000) if len(prompt.messages) > 2}
    assert len(second_turns) > 15
    assert max(map(len, second_turns)) < PROMPT_CHARACTERS
