"""What an export takes from `eval.json`: the acceptance, and the speed that was predicted for its engine's hardware."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from drafthead.configs.sections.export import Engine
from drafthead.errors import InputError
from drafthead.export.manifest import Measurement, Prediction
from drafthead.files import read_versioned

EVALUATION = "eval.json"

Range = tuple[float, float]


class _Load(BaseModel, frozen=True):
    concurrency: int
    per_token_range: list[Range]  # this and the next are for each depth, from 1
    end_to_end_range: list[Range]


class _Served(BaseModel, frozen=True):
    all_heads: bool
    per_token_range: Range
    end_to_end_range: Range


class _Speed(BaseModel, frozen=True):
    device: str
    estimated: bool
    concurrency: int
    best_depth: int
    per_token: float
    per_token_range: Range
    trees_per_token: list[float]
    pays: bool
    by_load: list[_Load]
    served: _Served | None = None

    def __str__(self) -> str:
        return self._words(self.per_token_range)

    def of_chains(self) -> list[Prediction]:
        load = next(load for load in self.by_load if load.concurrency == self.concurrency)
        return list(map(self._prediction, load.per_token_range, load.end_to_end_range))

    def of_all_heads(self) -> Prediction | None:
        if self.served is None or not self.served.all_heads:
            return None
        return self._prediction(self.served.per_token_range, self.served.end_to_end_range)

    def _prediction(self, per_token: Range, end_to_end: Range) -> Prediction:
        return Prediction(words=self._words(per_token), pays=min(per_token[0], end_to_end[0]) > 1)

    def _words(self, per_token: Range) -> str:
        low, high = per_token
        how = "an estimate" if self.estimated else "drafthead's own decoder, timed"
        return f"{low:.2f}x to {high:.2f}x per token at concurrency {self.concurrency} on {self.device} ({how})"


def read_measurement(folder: Path, fingerprint: str, engine: Engine) -> Measurement | None:
    """Return what the folder's evaluation says of this drafter, or None if it holds none that can be read."""
    try:
        stored = read_versioned(folder / EVALUATION)
        own = next((entry for entry in stored.get("drafters", [stored]) if entry["drafter"] == fingerprint), None)
        return measurement(own, engine) if own else None
    except (InputError, KeyError, TypeError, ValueError):
        return None


def measurement(evaluation: Mapping[str, Any], engine: Engine) -> Measurement:
    """Pick an export's figures from one drafter's evaluation, as `eval.json` holds it.

    Without a prediction for this engine, no depth is chosen: one that suits other hardware may be slower here.
    """
    predicted = (evaluation.get("speedup_by_engine") or {}).get(engine)
    speed = _Speed.model_validate(predicted) if predicted else None
    scores = evaluation.get("without_loops") or evaluation  # a loop is easy to draft, and flatters any drafter
    trees = scores["trees"]
    if speed and speed.trees_per_token:
        # Of two trees that are equally fast, the larger is taken.
        paced = zip(speed.trees_per_token, trees, strict=True)
        pace, tree = max(paced, key=lambda pair: (pair[0], pair[1]["nodes"]))
    else:
        pace, tree = None, min(trees, key=lambda tree: tree["nodes"], default=None)
    chosen = {
        "prompts": scores["prompts"],
        "chains": scores["by_depth"] if scores["prompts"] else [],
        "tree": tree if scores["prompts"] else None,
        "tree_prediction": f"{pace:.2f}x" if speed and pace and pace >= speed.per_token else None,
        "best_depth": speed.best_depth if speed else None,
        "prediction": str(speed) if speed else None,
        "pays": speed.pays if speed else None,
        "chain_predictions": speed.of_chains() if speed else [],
        "heads_prediction": speed.of_all_heads() if speed else None,
    }
    return Measurement.model_validate({**evaluation, **chosen})
