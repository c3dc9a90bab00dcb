"""What the tests of evaluation share: cost models with round numbers, and prompts that no drafter was trained on."""

import pytest

from drafthead.data.chat.conversation import Conversation
from drafthead.eval import speedup
from support import tiny

one_method = pytest.mark.parametrize("method", ["eagle3"], indirect=True)


def fresh_prompts(count):
    """Return conversations that are not among the tiny recipe's."""
    return [Conversation.of_prompt(text) for text in tiny.prompts(count, seed=77)]


def assert_one_message(result, *words):
    """Assert that a command refused its input with a single line that holds these words."""
    assert result.code == 2
    assert result.out == ""
    (line,) = result.err.splitlines()
    assert line.startswith("error: "), line
    for word in words:
        assert str(word) in line


class FixedCosts:
    """A cost model for one request. Prefills are free, and any other pass of the target takes 1 s."""

    estimated = True
    max_concurrency = 1

    def __init__(self, *, draft_seconds=0.0, error=0.01, device="a clock"):
        self.draft_seconds = draft_seconds
        self.error = error
        self.device = device

    def next_concurrency(self, concurrency):
        return None

    def seconds(self, passes):
        return {forward: self.pass_seconds(forward) for forward in passes}

    def pass_seconds(self, forward):
        if forward.context_length == 0:
            return 0.0
        return 1.0 if forward.is_target else self.draft_seconds


class GrowingCosts(FixedCosts):
    """A cost model for up to 16 requests. The target takes 1 s for up to 8 tokens, and then grows with them."""

    max_concurrency = 16

    def next_concurrency(self, concurrency):
        return 2 * concurrency if concurrency < self.max_concurrency else None

    def pass_seconds(self, forward):
        if forward.is_target:
            return max(1, forward.num_sequences * forward.num_tokens / 8)
        return self.draft_seconds


def use_costs(monkeypatch, costs):
    """Make every estimate take its times from this cost model."""
    monkeypatch.setattr(speedup, "Roofline", lambda *_: costs)


def with_round_scores(evaluation):
    """Return an evaluation of 5 depths with round scores: ten replies of 100 tokens to prompts of 80, and no trees."""
    lengths = [1.7, 2.1, 2.3, 2.35, 2.36]
    chains = [
        chain.model_copy(update={"acceptance_length": length, "ci95": (length - 0.1, length + 0.1)})
        for chain, length in zip(evaluation.by_depth, lengths, strict=True)
    ]
    changes = {
        "prompts": 10,
        "replies": 10,
        "prompt_tokens": 800,
        "tokens": 1000,
        "by_depth": chains,
        "trees": [],
        "ngram": evaluation.ngram.model_copy(update={"acceptance_length": 1.2, "drafts_per_round": 1.5}),
        "looping_replies": 0,
        "without_loops": None,
    }
    return evaluation.model_copy(update=changes)
