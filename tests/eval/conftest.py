import pytest

from drafthead.configs.sections.export import ExportSettings
from drafthead.eval.result import Evaluation
from drafthead.eval.speedup import with_predictions
from support.evaluating import GrowingCosts, use_costs, with_round_scores


@pytest.fixture
def stored_evaluation(finished_run, trained):
    return Evaluation.load(finished_run / "eval", trained.fingerprints)


@pytest.fixture
def predicted(stored_evaluation, trained, target, monkeypatch):
    """Gives an evaluation with round scores, and its speed-up if each pass of the drafter takes `draft_seconds`."""

    def predict(draft_seconds, concurrency=1, error=0.1, **export):
        use_costs(monkeypatch, GrowingCosts(draft_seconds=draft_seconds, error=error))
        evaluation = with_round_scores(stored_evaluation)
        return with_predictions(evaluation, target, trained.network, "H100", concurrency, ExportSettings(**export))

    return predict
