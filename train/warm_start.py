"""`drafter.init`: continue a drafter that exists, whoever trained it."""

from dataclasses import replace

import torch
from torch import Tensor

from drafthead.configs.defaults import resolved
from drafthead.configs.schema import Recipe
from drafthead.data.context import RunContext, as_given, plan_data
from drafthead.errors import InputError
from drafthead.export.opening import open_drafter
from drafthead.export.state_dict.vocabulary import TRAINED_HEAD
from drafthead.files import user_path
from drafthead.models.drafters.base import Drafter, DrafterConfig, Switch
from drafthead.models.drafters.induction_init import fit
from drafthead.models.drafters.registry import build
from drafthead.models.files.hub import Repository
from drafthead.models.target.embed_head import TargetEmbedHead
from drafthead.models.target.fingerprint import akin, sample
from drafthead.models.target.lora import FOLDER as ADAPTER
from drafthead.models.target.lora import MARK
from drafthead.models.target.model import Target


def plan_run(recipe: Recipe, target: Target | None = None) -> RunContext:
    """Read and check all that a run starts from: the drafter to continue, the sources and the target."""
    if not (place := recipe.drafter.init):
        return plan_data(recipe, target)
    if user_path(place).resolve().is_relative_to(user_path(recipe.output).resolve()):
        raise InputError(
            f"drafter.init lies in {recipe.output}, which this run replaces", "Pass output=ANOTHER_FOLDER."
        )
    if recipe.target.trust_remote_code:
        Repository.at(recipe.target.model).trust()
    start = open_drafter(place, recipe.target.model, recipe.target.revision)
    start = replace(start, network=_without(start.network, "own_head"))
    recipe = as_given(recipe)
    plan = plan_data(following(recipe, start.network, start.is_plain_language_model), target, start)
    notes, size = [plan.note], plan.recipe.drafter.vocab_size
    if recipe.drafter.vocab_size not in (None, size):
        cure = ": drafter.vocab_size needs drafter.rebuild_vocabulary" * _has_token_map(start.network)
        notes.append(f"{place} keeps its {size} tokens{cure}.")
    merged = getattr(plan.target.files.config, MARK, None)
    if start.record.adapter not in (None, merged, plan.settings["target.adapter"]):
        notes.append(f"{place} was trained with an adapter. To keep that, name its `{ADAPTER}` in target.adapter.")
    return replace(plan, recipe=resolved(plan.recipe, recipe), note=" ".join(filter(None, notes)) or None)


def _has_token_map(drafter: Drafter) -> bool:
    return any(map(TRAINED_HEAD.fullmatch, drafter.state_dict()))


def _without(drafter: Drafter, copy: Switch) -> Drafter:
    """It borrows the target's tensor instead of this frozen copy, which may be an earlier target's."""
    config = drafter.config
    if copy not in config.switches:
        return drafter
    changes = {"switches": tuple(switch for switch in config.switches if switch != copy)}
    lean = build(config.model_copy(update=changes | {"borrows_head": config.borrows_head or copy == "own_head"}))
    lean.load_state_dict({name: tensor for name, tensor in drafter.state_dict().items() if name != copy})
    return lean.eval()


def following(recipe: Recipe, start: Drafter, is_plain_language_model: bool = False) -> Recipe:
    """The drafter's shape is the checkpoint's. A recipe may repeat it, but not contradict it."""
    config, settings = start.config, recipe.drafter
    shape = {"method": config.method, "taps": list(config.taps) or None, "norms": config.norms}
    for key, own in shape.items():
        if key in settings.model_fields_set and getattr(settings, key) not in (own, None, []):
            raise InputError(
                f"drafter.{key} is {getattr(settings, key)}, and that of {settings.init} is {own}",
                "Unset the key, or drafter.init.",
            )
    depth = settings.depth if "depth" in settings.model_fields_set else config.depth
    if start.fixed_depth and depth > config.depth:
        raise InputError(f"{settings.init} has only {config.depth} heads", f"Set drafter.depth={config.depth}.")
    if settings.rebuild_vocabulary and not _has_token_map(start):
        raise InputError(f"{settings.init} has no token map to rebuild", "Unset drafter.rebuild_vocabulary.")
    size = settings.vocab_size
    if not config.borrows_head:
        size = (settings.rebuild_vocabulary and size) or config.draft_vocab_size
    recipe = recipe.changed(drafter=settings.changed(**shape, vocab_size=size))
    return recipe if is_plain_language_model else recipe.with_value("drafter.depth", depth)  # that one has no depth


def continued_drafter(start: Drafter, depth: int, vocabulary: Tensor | None, target: TargetEmbedHead) -> Drafter:
    """A copy of `start` for this depth and, if one is given, this vocabulary."""
    if "own_embedding" in start.config.switches and akin(
        sample(start.get_buffer("own_embedding")), sample(target.embedding)
    ):
        start = _without(start, "own_embedding")
    weights = {name: tensor.cpu() for name, tensor in start.state_dict().items()}
    config: DrafterConfig = start.config.model_copy(update={"depth": depth})
    if vocabulary is not None:
        old, rows = weights["vocabulary"], start.draft_ids(vocabulary.to(start.vocabulary.device)).cpu()
        before, after = (target.teacher.weight[tokens].float().cpu() for tokens in (old, vocabulary))
        for name in filter(TRAINED_HEAD.fullmatch, list(weights)):
            # Training has turned and scaled the head, so a new token's row is the target's, changed alike.
            guessed = after + after @ fit(before, weights[name] - before, ridge=0.01).T
            weights[name] = torch.where(rows[:, None] >= 0, weights[name][rows], guessed)
        weights["vocabulary"], config = vocabulary, config.model_copy(update={"draft_vocab_size": len(vocabulary)})
    drafter = build(config)
    drafter.load_state_dict({name: weights[name] for name in drafter.state_dict()})  # less Medusa's deeper heads
    return drafter.eval()
