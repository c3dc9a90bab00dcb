import pytest

from drafthead.data.regenerate.local import Request
from drafthead.eval.acceptance.breakdown import ReplyRounds, breakdown
from drafthead.eval.references import Turn


def scored_turn(prompt_index, number, prompt_length, rounds):
    request = Request([0] * prompt_length, 99)
    turn = Turn(prompt_index, number, task="task", style="structured", question="", request=request, reply=[])
    return ReplyRounds(turn, rounds)


def test_rounds_are_grouped_by_their_own_context_and_tails_are_over_conversations():
    replies = [
        scored_turn(prompt_index=0, number=1, prompt_length=124, rounds=[2, 0, 1]),
        scored_turn(prompt_index=0, number=2, prompt_length=300, rounds=[3]),
        scored_turn(prompt_index=1, number=1, prompt_length=5, rounds=[0, 0]),
        scored_turn(prompt_index=2, number=1, prompt_length=5, rounds=[]),
    ]
    result = breakdown(replies, depth=3)
    by_context = {name: (score.prompts, score.rounds, score.tokens) for name, score in result["by_context"].items()}
    assert by_context == {"0-127": (2, 3, 5), "128-255": (1, 2, 3), "256-511": (1, 1, 4)}
    assert {name: score.tokens for name, score in result["by_turn"].items()} == {"1": 8, "2": 4}
    assert result["distribution"] == [3 / 6, 1 / 6, 1 / 6, 1 / 6]
    assert result["per_prompt"] == [2.5, 1, None]
    assert result["p5"] == pytest.approx(1.075)
    assert result["p50"] == 1.75
