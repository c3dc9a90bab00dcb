"""Where drafts are lost."""

from drafthead.data.regenerate.local import Request
from drafthead.eval.acceptance.rank_tables import RankTable
from drafthead.eval.acceptance.rejections import count_rejections
from drafthead.eval.references import Turn

UNDRAFTABLE = 99


def table_of(prompt, reply, missed, depth):
    """Return the table of a drafter that guesses each token of the reply, except those at the indices `missed`."""
    turn = Turn(0, 1, task="task", style="structured", question="", request=Request(prompt, 99), reply=reply)
    ends = [*missed, len(reply)]
    hits = [min(depth, *(end - start for end in ends if end >= start)) for start in range(1, len(reply))]
    return RankTable(turn, ranks={}, leading_hits={depth: hits}, draftable=[token != UNDRAFTABLE for token in reply])


def counts(table, depth, trained_length=None):
    return {
        kind: (each.verified, each.rejected) for kind, each in count_rejections([table], depth, trained_length).items()
    }


def test_each_verified_draft_counts_under_the_first_kind_that_applies():
    prompt = [1, 2, 3, 4, UNDRAFTABLE]
    reply = [1, 2, 3, 4, UNDRAFTABLE, 7, 8, 9, 10]  # the lookup would draft 3, 4 and the token after them
    table = table_of(prompt, reply, missed=[2, 4, 6], depth=3)
    # The rounds are (2, not 3), (4, not 99), (7, not 8) and (9, the end).
    assert counts(table, 3) == {"outside_vocabulary": (1, 1), "copy": (2, 1), "other": (4, 1)}
    # A sample of 11 tokens ends with the 7.
    assert counts(table, 3, trained_length=11) == {
        "outside_vocabulary": (1, 1),
        "copy": (2, 1),
        "long_context": (2, 1),
        "other": (2, 0),
    }


def test_no_draft_is_lost_after_a_whole_chain_or_at_the_end_of_a_reply():
    table = table_of([1], list(range(10, 16)), missed=[3, 5], depth=2)
    assert counts(table, 2) == {"other": (3, 0)}


def test_the_counts_agree_with_the_acceptance_length(stored_evaluation):
    scores = stored_evaluation.judged
    verified = sum(each.verified for each in stored_evaluation.rejections.values())
    rejected = sum(each.rejected for each in stored_evaluation.rejections.values())
    assert verified - rejected == scores.tokens - scores.rounds
    short_rounds = round(scores.rounds * (1 - scores.per_depth[-1]))
    assert short_rounds - stored_evaluation.replies <= rejected <= short_rounds  # a reply's end cuts one round short
