"""The first rank working alone. The other tests of ranks start real processes, in tests/train."""

from types import SimpleNamespace

import pytest

from drafthead.models import ranks


@pytest.fixture
def first_of_two_ranks(monkeypatch):
    monkeypatch.setattr(ranks, "process_state", lambda: SimpleNamespace(num_processes=2, process_index=0))
    monkeypatch.setattr(ranks, "_long_wait_group", lambda: None)
    monkeypatch.setattr(ranks.distributed, "broadcast_object_list", lambda *_, **__: None)


def test_the_first_rank_gets_all_the_work_only_inside_by_first(first_of_two_ranks):
    assert ranks.run_on_first_rank(lambda: ranks.gather(ranks.share("abcd"))) == ["a", "b", "c", "d"]
    assert ranks.share("abcd") == "ac"
    with pytest.raises(ZeroDivisionError):
        ranks.run_on_first_rank(lambda: 1 / 0)
    assert ranks.count() == 2
