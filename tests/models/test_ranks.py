"""The first rank working alone, and how ranks end. Training on several ranks is tested in tests/train."""

import json
import sys
from types import SimpleNamespace

import pytest

from drafthead.models import ranks
from support.runs import ROOT, launcher, python

needs_thread_names = pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads from /proc")


@pytest.fixture
def first_of_two_ranks(monkeypatch):
    monkeypatch.setattr(ranks, "process_state", lambda: SimpleNamespace(num_processes=2, process_index=0))
    monkeypatch.setattr(ranks, "_long_wait_group", lambda: None)
    monkeypatch.setattr(ranks.distributed, "broadcast_object_list", lambda *_, **__: None)


def end_with(exit_code, folder):
    """Run `support.ending` in new processes, as it must begin before drafthead is imported."""
    arguments, environment = launcher("support.ending", folder, exit_code)
    return python(*arguments, cwd=ROOT / "tests", **environment)


def test_the_first_rank_gets_all_the_work_only_inside_by_first(first_of_two_ranks):
    assert ranks.run_on_first_rank(lambda: ranks.gather(ranks.share("abcd"))) == ["a", "b", "c", "d"]
    assert ranks.share("abcd") == "ac"
    with pytest.raises(ZeroDivisionError):
        ranks.run_on_first_rank(lambda: 1 / 0)
    assert ranks.count() == 2


@pytest.mark.slow
@needs_thread_names
def test_no_gloo_thread_is_left_to_abort_a_finished_program(tmp_path):
    result = end_with(0, tmp_path)
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        threads = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert threads["at_work"]
        assert threads["at_exit"] == []


@pytest.mark.slow
@needs_thread_names
def test_a_failed_rank_ends_although_another_waits_for_it(tmp_path):
    assert end_with(3, tmp_path).returncode != 0
    assert json.loads((tmp_path / "rank-1.json").read_text())["at_exit"] == []
