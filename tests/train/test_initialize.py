"""The sample that a drafter is fitted to before its first step."""

import math

import pytest

from drafthead.models.batch import Document
from drafthead.train.initialize import fitting_sample


class Documents(list):
    @property
    def lengths(self):
        return [len(document) for document in self]


@pytest.mark.parametrize(
    ("prompt_length", "reply_tokens", "budget", "num_documents"),
    [
        (10, 200, math.inf, 20),  # enough reply tokens
        (10, 200, 100, 5),  # a short training
        (310, 200, math.inf, 10),  # prompts that are long for their replies
        (10, 10_000, math.inf, 50),  # too little data
    ],
)
def test_the_sample_ends_at_its_first_limit(prompt_length, reply_tokens, budget, num_documents):
    dataset = Documents([Document.of_reply([1] * prompt_length, [2] * 10)] * 50)
    sample = fitting_sample(dataset, reply_tokens, budget)
    assert len(sample) == len(set(sample)) == num_documents


@pytest.mark.slow
def test_a_run_shows_the_fit_before_its_steps(cli, recipe_file, tmp_path):
    result = cli("train", recipe_file, "drafter.method=eagle3", "train.max_steps=2", f"output={tmp_path / 'run'}")
    shown = result.out + result.err
    assert shown.index("Fitting, pass 1") < shown.index("Fitting, pass 2") < shown.rindex("Training")
