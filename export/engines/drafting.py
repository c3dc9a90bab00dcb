"""What an export drafts in each round: what its evaluation found best, unless a setting says otherwise."""

from collections.abc import Iterator

from drafthead.configs.engines import NAMES, Drafting, Serving
from drafthead.export.engines.nxdi.config import medusa_paths
from drafthead.export.manifest import Measurement


def choose_drafting(serving: Serving, trained_depth: int, measured: Measurement | None) -> Drafting:
    mode, given = serving.mode, serving.settings.of(serving.engine).depth
    assert mode is not None
    searched = measured.tree if measured and mode.trees else None
    if serving.method == "medusa":
        serving.settings.require_heads(serving.engine, trained_depth)
        if mode.trees:
            return Drafting(depth=trained_depth, tree=medusa_paths(searched.paths if searched else None, trained_depth))
    # NxDI verifies an EAGLE tree only greedily, and needs two levels of it.
    greedy = not (serving.sampled or (measured and measured.generation.temperature))
    wanted = greedy and not given and measured is not None and measured.tree_prediction is not None
    if wanted and searched and searched.paths and len(searched.paths) > searched.depth > 1:
        return Drafting(depth=searched.depth, tree=searched.paths)
    depth = given or (measured and measured.best_depth) or trained_depth
    return Drafting(depth=depth, sampled=mode.samples_drafts and measured is not None and measured.drafts == "sampled")


def drafting_cautions(serving: Serving, measured: Measurement | None) -> Iterator[str]:
    drafting, engine = serving.drafting, serving.engine
    if measured:
        served = measured.prediction_for(drafting)
        pays, words = (served.pays, served.words) if served else (measured.pays, measured.prediction)
        if pays is False:  # it is None if nothing was predicted
            yield f"This drafter is not predicted to pay here: {words}. Plain decoding may be faster."
    if measured and measured.trained_on_prompts:
        yield f"It was trained on {measured.trained_on_prompts} of its evaluation's prompts: its figures are too good."
    if drafting.tree and serving.method != "medusa":
        yield (
            "NxDI decodes an EAGLE tree greedily, whatever a request asks, and may accept less than was measured. "
            f"Setting export.{engine}.depth gives a chain."
        )
        if measured and measured.tree_prediction:
            yield f"Predicted for the tree: {measured.tree_prediction}. For the best chain: {measured.prediction}."
    elif measured and measured.prediction and not (drafting.tree or serving.settings.of(engine).depth):
        yield (
            f"Depth {drafting.depth} is the best that was predicted: {measured.prediction}. "
            f"Setting export.{engine}.depth gives another."
        )
    elif measured and not (measured.prediction or drafting.tree or serving.settings.of(engine).depth):
        yield (
            f"Depth {drafting.depth} is the trained one, as its evaluation predicts no speed for this hardware. "
            "For the best, run `drafthead eval --output DIR`, and export again with `--evaluation DIR`."
        )
    if measured and measured.drafts == "sampled" and not drafting.sampled:
        yield f"It was measured with sampled drafts, and {NAMES[engine]} drafts greedily."
