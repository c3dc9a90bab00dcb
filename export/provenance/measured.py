"""What an export takes from `eval.json`: the acceptance, and the speed that was predicted for its engine's hardware."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drafthead.errors import InputError
from drafthead.export.manifest import EvaluationSummary, Prediction
from drafthead.files import read_versioned
from drafthead.models.costs.depth_schedule import depth_by_batch_size
from drafthead.models.costs.speedup import Range, Speedup, SpeedupFigures, fastest_tree_index

EVALUATION = "eval.json"


def read_evaluation_summary(folder: Path, fingerprint: str, engine: str) -> EvaluationSummary | None:
    """Return what a folder's evaluation says of the drafter with this fingerprint, or None if nothing usable."""
    try:
        stored = read_versioned(folder / EVALUATION)
        evaluations = stored.get("drafters", [stored])  # a comparison holds several
        for evaluation in evaluations:
            if evaluation["drafter"] == fingerprint:
                return summarize_evaluation(evaluation, engine)
    except (InputError, KeyError, TypeError, ValueError):
        return None
    return None


def summarize_evaluation(evaluation: Mapping[str, Any], engine: str) -> EvaluationSummary:
    """Pick an export's figures from one drafter's evaluation, as `eval.json` holds it.

    Without a prediction for this engine, no depth is chosen: one that suits other hardware may be slower here.
    """
    scores = evaluation.get("without_loops") or evaluation  # a loop is easy to draft, and flatters any drafter
    trees = scores["trees"]
    fields = {
        "prompts": scores["prompts"],
        "chains": scores["by_depth"],
        "tree": min(trees, key=lambda tree: tree["nodes"], default=None),
        "tree_prediction": None,
        "best_depth": None,
        "prediction": None,
    }
    speedups = evaluation.get("speedup_by_engine") or {}
    if stored_speedup := speedups.get(engine):
        speedup = Speedup.model_validate(stored_speedup)
        fields |= _predicted_fields(speedup) | _fastest_tree_fields(speedup, trees)
    if evaluation.get("depths_interact"):  # Under load an engine cuts its one block short, which was not measured.
        fields["depth_by_batch_size"] = []
    if not scores["prompts"]:  # every reply was a loop
        fields |= {"chains": [], "tree": None}
    # The other fields, such as the evaluation's conditions, have the same names in both files.
    return EvaluationSummary.model_validate({**evaluation, **fields})


def _predicted_fields(speedup: Speedup) -> dict[str, Any]:
    load = speedup.chosen_load
    depths = range(1, len(load.per_token_range) + 1)
    return {
        "best_depth": speedup.best_depth,
        "prediction": _describe(speedup, speedup.per_token_range),
        "pays": speedup.pays,
        "accelerator": speedup.accelerator,
        "depth_by_batch_size": depth_by_batch_size(speedup),
        "chain_predictions": [_prediction(speedup, load.chain(depth)) for depth in depths],
        "heads_prediction": _prediction(speedup, speedup.served) if speedup.served.all_heads else None,
    }


def _fastest_tree_fields(speedup: Speedup, trees: list[dict[str, Any]]) -> dict[str, Any]:
    if not speedup.trees_per_token:
        return {}
    index = fastest_tree_index(speedup.trees_per_token, [tree["nodes"] for tree in trees])
    per_token = speedup.trees_per_token[index]
    keeps_up_with_chain = per_token >= speedup.per_token
    return {"tree": trees[index], "tree_prediction": f"{per_token:.2f}x" if keeps_up_with_chain else None}


def _prediction(speedup: Speedup, figures: SpeedupFigures) -> Prediction:
    return Prediction(words=_describe(speedup, figures.per_token_range), pays=figures.pays)


def _describe(speedup: Speedup, per_token_range: Range) -> str:
    low, high = per_token_range
    return f"{low:.2f}x to {high:.2f}x per token at concurrency {speedup.concurrency} on {speedup.hardware_label}"
