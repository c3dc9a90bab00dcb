"""Each reply is written once, however many runs need it, and whatever becomes of them."""

import json
import shutil
import signal
from datetime import datetime
from types import SimpleNamespace

import pytest
from torch.testing import assert_close

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data import claims
from drafthead.data.hidden_states import cache
from drafthead.data.prepare import prepare_data
from drafthead.data.regenerate import journaled
from drafthead.data.regenerate.journal import LOADED, SERVED, STATES_SERVER
from drafthead.data.regenerate.local import Reply, Request
from drafthead.data.regenerate.openai_client import ListedModel
from drafthead.data.regenerate.served_model import ServedModel
from drafthead.data.regenerate.store import Conditions, ReplyStore
from drafthead.errors import InputError
from drafthead.train.warm_start import plan_run
from support.forked import Fork
from support.runs import last_weights

GREEDY = Conditions("the target", GenerationSettings(), seed=0, stop_tokens=frozenset([0]))
SAMPLED = GREEDY._replace(generation=GenerationSettings(temperature=1))
# The command, which stands still as its fifth reply ends. It holds the claims on the rest of its batch.
STALLING_RUN = """
import time
from drafthead.cli.main import main
from drafthead.data.regenerate.journal import Journal
add = Journal.add
def add_or_stall(journal, *arguments):
    if journal.num_added == 4:
        print("stalled", flush=True)
        time.sleep(600)
    add(journal, *arguments)
Journal.add = add_or_stall
main()
"""


def found(folder, request, conditions=GREEDY, target="target", writer=LOADED):
    journal = ReplyStore(folder, target).journal(conditions, writer)
    triage = journal.triage({0: request})
    journal.release(triage.claimed.values())
    return triage.found.get(0)


def stored_prompts(folder):
    lines = [line for path in folder.glob("replies/*/*/*.jsonl") for line in path.read_text().splitlines()]
    return [json.loads(line)["prompt"] for line in lines]


def documents_of(data):
    return [document.tokens.tolist() for dataset in (data.train, data.validation) for document in dataset]


@pytest.fixture
def prepare_in(recipe, target, tmp_path):
    """Prepare the tiny recipe's data in the run folder of this name."""
    return lambda name, *overrides: prepare_data(plan_run(recipe(f"output={tmp_path / name}", *overrides), target))


def test_a_reply_is_found_only_for_its_prompt_target_author_and_sampling(tmp_path):
    request, reply = Request([1, 2], 8), Reply([3, 0], True, None)
    for conditions in (GREEDY, SAMPLED):
        ReplyStore(tmp_path, "target").journal(conditions, LOADED).add(request, reply)
    assert found(tmp_path, request, SAMPLED) == found(tmp_path, request, GREEDY._replace(seed=1)) == reply
    assert not found(tmp_path, Request([1, 3], 8))
    assert not found(tmp_path, request, target="its fine-tune")
    for other in [
        GREEDY._replace(author="another model"),
        GREEDY._replace(stop_tokens=frozenset([0, 3])),
        SAMPLED._replace(seed=1),
        SAMPLED._replace(generation=GenerationSettings(temperature=1, top_k=5)),
    ]:
        assert not found(tmp_path, request, other)


def test_a_reply_serves_another_length_limit_unless_it_was_cut_before_that(tmp_path):
    journal = ReplyStore(tmp_path, "target").journal(GREEDY, LOADED)
    journal.add(Request([1], 3), Reply([4, 5, 0], True, None))
    journal.add(Request([2], 3), Reply([4, 5, 6], False, None))
    assert found(tmp_path, Request([1], 9)) == Reply([4, 5, 0], True, None)
    assert found(tmp_path, Request([1], 2)) == found(tmp_path, Request([2], 2)) == Reply([4, 5], False, None)
    assert not found(tmp_path, Request([2], 4))
    journal.add(Request([3], 3), Reply([4, 5], False, None))  # as text, it was encoded into fewer tokens
    assert found(tmp_path, Request([3], 3))


def test_acceptance_is_not_measured_on_another_writers_reply(tmp_path):
    ReplyStore(tmp_path, "target").journal(GREEDY, SERVED).add(Request([1], 3), Reply([4, 0], True, None))
    assert found(tmp_path, Request([1], 3))
    assert not found(tmp_path, Request([1], 3, measured=True))
    assert not found(tmp_path, Request([1], 3, measured=True), writer=STATES_SERVER)


def test_a_damaged_line_costs_only_its_own_reply(tmp_path):
    journal = ReplyStore(tmp_path, "target").journal(GREEDY, LOADED)
    for token in (1, 2, 3):
        journal.add(Request([token], 3), Reply([token, 0], True, None))
    (path,) = tmp_path.rglob("*.jsonl")
    path.write_bytes(path.read_bytes().replace(b"[1,0]", b"[\xff\0\0]")[:-3])
    assert [bool(found(tmp_path, Request([token], 3))) for token in (1, 2, 3)] == [False, True, False]


def test_other_runs_write_only_what_is_new_and_get_what_they_would_alone(prepare_in, tmp_path, monkeypatch):
    shared = [f"data.folder={tmp_path / 'shared'}", "data.features=cached", "generation.temperature=1"]
    shared.append("data.held_out_samples=0")
    assert prepare_in("first", *shared).written_replies == 30
    more = prepare_in("more", *shared, "data.max_samples=40")
    assert more.written_replies == 16
    assert documents_of(more) == documents_of(prepare_in("alone", *shared[1:], "data.max_samples=40"))
    assert prepare_in("other taps", *shared, "drafter.taps=[1, 2, 3]").written_replies == 0
    assert prepare_in("other seed", *shared, "data.seed=1").written_replies == 30

    monkeypatch.setattr(cache, "_compute_in_passes", None)
    medusa = prepare_in("medusa", *shared, "drafter.method=medusa")
    assert medusa.written_replies == 0
    assert medusa.train.shards[0].features_file.resolve().is_relative_to(tmp_path.resolve() / "shared")


def test_a_run_that_is_given_a_shared_folder_brings_its_replies_along(prepare_in, tmp_path):
    shared = f"data.folder={tmp_path / 'shared'}"
    runs = [prepare_in("first"), prepare_in("first", shared), prepare_in("second", shared)]
    assert [data.written_replies for data in runs] == [30, 0, 0]


def test_two_served_models_whose_folders_end_alike_are_two_authors():
    first, second = (ServedModel(ListedModel("mine", root), False, 1) for root in ("/a/final", "/b/final"))
    assert first.stored_author != second.stored_author


def test_a_run_may_begin_in_a_folder_whose_data_others_have_shared(prepare_in, tmp_path):
    prepare_in("run/trials/1", f"data.folder={tmp_path / 'run/data'}")
    assert prepare_in("run").written_replies == 0


def test_a_run_that_leaves_the_shared_folder_or_loses_it_harms_no_other(prepare_in, tmp_path):
    shared = [f"data.folder={tmp_path / 'shared'}", "data.features=cached", "drafter.method=medusa"]
    stored = prepare_in("run", *shared).train.shards[0].features_file.resolve()
    content = stored.read_bytes()
    prepare_in("run", "data.features=cached")
    assert stored.read_bytes() == content
    stored.write_bytes(content[:-9])
    assert prepare_in("other", *shared).train.shards[0].features_file.read_bytes() == content
    shutil.rmtree(tmp_path / "shared")
    again = prepare_in("other", *shared)
    assert (again.written_replies, again.train.shards[0].features_file.read_bytes()) == (0, content)


def test_more_of_the_targets_own_prompts_begin_with_the_earlier_ones(prepare_in, tmp_path):
    earlier = documents_of(prepare_in("run", "data.sources=[]", "data.max_samples=10"))
    before = (tmp_path / "run/data/prompts.jsonl").read_text()
    more = prepare_in("run", "data.sources=[]", "data.max_samples=17")
    assert more.written_replies == len(documents_of(more)) - len(earlier) > 0
    assert (tmp_path / "run/data/prompts.jsonl").read_text().startswith(before)


def test_a_template_that_prints_the_date_gets_the_day_of_the_shared_replies(recipe, target, tmp_path):
    ReplyStore(tmp_path / "shared", "target").keep_day(datetime(2020, 2, 29))
    assert plan_run(recipe(f"data.folder={tmp_path / 'shared'}"), target).day == datetime(2020, 2, 29)


@pytest.mark.parametrize(("place", "message"), [("file/below", "file is a file"), ("run/export/x", "lies in")])
def test_a_folder_that_cannot_hold_replies_is_refused(prepare_in, tmp_path, place, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        prepare_in("run", f"data.folder={tmp_path / place}")


@pytest.mark.slow
def test_three_runs_two_at_once_and_one_killed_write_each_reply_once(cli, recipe_file, tmp_path, monkeypatch):
    runs = {"killed": [], "beside": ["data.max_samples=32"], "later": ["drafter.method=medusa"]}
    common = ["data.batch_size=8", "data.held_out_samples=0", "train.max_steps=3"]

    def arguments(command, name, folder="shared"):
        places = [f"output={tmp_path / folder / name}", f"data.folder={tmp_path / folder / 'data'}"]
        return [command, str(recipe_file), *places, *common, *runs[name]]

    def written(name):
        return json.loads(cli(*arguments("data", name), "--json").out)["written_replies"]

    with Fork("-c", STALLING_RUN, *arguments("train", "killed")) as victim:
        while "stalled" not in victim.written()[0]:
            assert victim.poll(0.05) is None, victim.written()
        with monkeypatch.context() as patch:  # it dies only once the other run has to wait for it
            for module in (claims, journaled):
                patch.setattr(module, "time", SimpleNamespace(sleep=lambda _: victim.send_signal(signal.SIGKILL)))
            assert written("beside") == 32 + 6 - 4
        assert victim.wait(10) == -9
    assert (written("killed"), written("later")) == (0, 0)
    prompts = stored_prompts(tmp_path / "shared/data")
    assert len(prompts) == len(set(prompts)) == 38

    for name in runs:
        for folder in ("shared", f"{name} alone"):
            assert cli(*arguments("train", name, folder)).code == 0
        weights, alone = (last_weights(tmp_path / folder / name) for folder in ("shared", f"{name} alone"))
        assert_close(weights, alone, atol=0, rtol=0)
