"""`drafter.init`: continue a drafter that exists, whoever trained it."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from drafthead.configs.schema import Recipe
from drafthead.data.plan import DataPlan, plan_data
from drafthead.errors import InputError
from drafthead.export.opening import open_drafter
from drafthead.export.vocabulary import TRAINED_HEAD
from drafthead.models.drafter import Drafter, DrafterConfig
from drafthead.models.induction import fit
from drafthead.models.methods import build
from drafthead.models.target import Target


def plan_run(recipe: Recipe, target: Target | None = None) -> DataPlan:
    """Read and check all that a run starts from: the drafter to continue, the sources and the target."""
    if not (place := recipe.drafter.init):
        return plan_data(recipe, target)
    if Path(place).expanduser().resolve().is_relative_to(Path(recipe.output).expanduser().resolve()):
        raise InputError(
            f"drafter.init lies in {recipe.output}, which this run replaces", "Pass output=ANOTHER_FOLDER."
        )
    start = open_drafter(place, recipe.target.model, recipe.target.revision)
    plan = plan_data(_following(recipe, start.network), target, start)
    if recipe.drafter.vocab_size not in (None, size := plan.recipe.drafter.vocab_size):
        plan = replace(
            plan, note=f"{place} keeps its {size} tokens: drafter.vocab_size needs drafter.rebuild_vocabulary."
        )
    return plan


def _following(recipe: Recipe, start: Drafter) -> Recipe:
    """The drafter's shape is the checkpoint's. A recipe may repeat it, but not contradict it."""
    config, settings = start.config, recipe.drafter
    shape = {"method": config.method, "taps": list(config.taps) or None, "norms": config.norms}
    for key, own in shape.items():
        if key in settings.model_fields_set and getattr(settings, key) not in (own, None):
            raise InputError(
                f"drafter.{key} is {getattr(settings, key)}, and that of {settings.init} is {own}",
                "Unset the key, or drafter.init.",
            )
    depth = settings.depth if "depth" in settings.model_fields_set else config.depth
    if start.fixed_depth and depth > config.depth:
        raise InputError(f"{settings.init} has only {config.depth} heads", f"Set drafter.depth={config.depth}.")
    if settings.rebuild_vocabulary and not any(map(TRAINED_HEAD.fullmatch, start.state_dict())):
        raise InputError(f"{settings.init} has no token map to rebuild", "Unset drafter.rebuild_vocabulary.")
    size = settings.vocab_size
    if not config.borrows_head:
        size = (settings.rebuild_vocabulary and size) or config.draft_vocab_size
    return recipe.changed(drafter=settings.changed(**shape, depth=depth, vocab_size=size))


def continued(start: Drafter, depth: int, vocabulary: Tensor | None, target_head: Tensor) -> Drafter:
    """A copy of `start` for this depth and, if one is given, this vocabulary."""
    weights = {name: tensor.cpu() for name, tensor in start.state_dict().items()}
    config: DrafterConfig = start.config.model_copy(update={"depth": depth})
    if vocabulary is not None:
        old, rows = weights["vocabulary"], start.draft_ids(vocabulary.to(start.vocabulary.device)).cpu()
        before, after = (target_head[tokens].float().cpu() for tokens in (old, vocabulary))
        for name in filter(TRAINED_HEAD.fullmatch, list(weights)):
            # Training has turned and scaled the head, so a new token's row is the target's, changed alike.
            guessed = after + after @ fit(before, weights[name] - before, ridge=0.01).T
            weights[name] = torch.where(rows[:, None] >= 0, weights[name][rows], guessed)
        weights["vocabulary"], config = vocabulary, config.model_copy(update={"draft_vocab_size": len(vocabulary)})
    drafter = build(config)
    drafter.load_state_dict({name: weights[name] for name in drafter.state_dict()})  # less Medusa's deeper heads
    return drafter.eval()
