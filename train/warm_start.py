"""What a run starts from: new weights, or the drafter of `drafter.init`, whoever trained it.

`plan_run` is the first step of every run. It is here because a drafter that is continued decides part of the recipe,
and so must be opened before anything else is checked.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from drafthead.configs.defaults import with_resolved_defaults
from drafthead.configs.engines.fit import fit_engines
from drafthead.configs.schema import Recipe
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.data.context import RunContext, build_context, without_saved_defaults
from drafthead.errors import InputError
from drafthead.export.opening import open_drafter
from drafthead.files import user_path
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.drafters.registry import build
from drafthead.models.drafters.regression import ridge_regression
from drafthead.models.files.hub import Repository
from drafthead.models.target import lora
from drafthead.models.target.embed_head import TargetEmbedHead
from drafthead.models.target.fingerprint import are_related, sample_values
from drafthead.models.target.model import Target

HEAD_FIT_RIDGE = 0.01
SAME_SIZE_TOLERANCE = 0.25  # how much larger or smaller than the target's embedding a copy of it may be
USUAL_ROWS = 1024  # of two embeddings, from which their usual distance is taken
TRAINED_DISTANCE = 4  # times that distance


def plan_run(recipe: Recipe, target: Target | None = None) -> RunContext:
    """Read and check all that a run starts from: the drafter to continue, the sources and the target."""
    if not recipe.drafter.init:
        return build_context(recipe, target)
    start = _open_start(recipe, recipe.drafter.init)
    user_recipe = without_saved_defaults(recipe)
    context = build_context(recipe_for_start(user_recipe, start.network, start.is_plain_language_model), target, start)
    _require_servable_embedding(context, start.network)
    note = " ".join(_notes(user_recipe, context, start))
    return replace(context, recipe=with_resolved_defaults(context.recipe, user_recipe), note=note or None)


def _open_start(recipe: Recipe, place: str) -> TrainedDrafter:
    if user_path(place).resolve().is_relative_to(user_path(recipe.output).resolve()):
        raise InputError(
            f"drafter.init lies in {recipe.output}, which this run replaces", "Pass output=ANOTHER_FOLDER."
        )
    if recipe.target.trust_remote_code:
        Repository.at(recipe.target.model).trust()
    start = open_drafter(place, recipe.target.model, recipe.target.revision)
    # A frozen copy of the head may be that of an earlier target, so the present target's is borrowed instead.
    return replace(start, network=start.network.without_copy("own_head"))


def _require_servable_embedding(context: RunContext, start: Drafter) -> None:
    """Refuse an engine that would replace an embedding which the drafter keeps. Only the target's weights tell that."""
    target = context.target.embed_head
    if _kept_embedding(start, target) is not None:
        fit_engines(context.recipe, target.identity, start.config.shape._replace(other_embedding=True))


def _notes(user_recipe: Recipe, context: RunContext, start: TrainedDrafter) -> Iterator[str]:
    """Yield what the user should know of a warm start before it begins."""
    if context.note:
        yield context.note
    place = user_recipe.drafter.init
    vocab_size = context.recipe.drafter.vocab_size
    if user_recipe.drafter.vocab_size not in (None, vocab_size):
        if start.network.vocabulary_weight_names():
            yield f"{place} keeps its {vocab_size} tokens: drafter.vocab_size needs drafter.rebuild_vocabulary."
        else:
            yield f"{place} keeps its {vocab_size} tokens."
    merged_adapter = getattr(context.target.files.config, lora.MERGED_ADAPTER_KEY, None)
    if start.record.adapter not in (None, merged_adapter, context.settings["target.adapter"]):
        yield f"{place} was trained with an adapter. To keep that, name its `{lora.FOLDER}` in target.adapter."


def recipe_for_start(recipe: Recipe, start: Drafter, is_plain_language_model: bool = False) -> Recipe:
    """Return the recipe with the shape of the drafter that it continues. It may repeat that, but not contradict it."""
    config = start.config
    settings = recipe.drafter
    fixed_settings = config.recipe_settings()
    for key in config.spec.settings.training_keys:
        if settings.is_given(key):
            del fixed_settings[key]
    for key, value in fixed_settings.items():
        is_same = settings.value(key) in (value, []) or (value is None and settings.value(key) is False)
        if settings.is_given(key) and not is_same:
            theirs = "unset" if value is None else value
            raise InputError(
                f"drafter.{key} is {settings.value(key)}, and that of {settings.init} is {theirs}",
                "Unset the key, or drafter.init.",
            )
    depth = settings.depth if settings.is_given("depth") else config.depth
    if depth > config.max_trainable_depth:
        raise InputError(
            f"{settings.init} can draft only to depth {config.max_depth}", f"Set drafter.depth={config.max_depth}."
        )
    if settings.rebuild_vocabulary and not start.vocabulary_weight_names():
        raise InputError(f"{settings.init} has no token map to rebuild", "Unset drafter.rebuild_vocabulary.")

    # With the target's head, drafter.vocab_size limits at most the loss, so it is free to differ.
    may_choose_size = config.borrows_head or (settings.rebuild_vocabulary and settings.vocab_size is not None)
    vocab_size = settings.vocab_size if may_choose_size else config.draft_vocab_size
    recipe = recipe.changed(drafter=settings.changed(**fixed_settings, vocab_size=vocab_size))
    if is_plain_language_model:  # it was not trained for any depth, so the usual default holds
        return recipe
    return recipe.with_value("drafter.depth", depth)


def continued_drafter(
    start: Drafter, settings: DrafterSettings, vocabulary: Tensor | None, target: TargetEmbedHead
) -> Drafter:
    """Return a copy of `start` for these settings and, if one is given, for this draft vocabulary."""
    embedding = _kept_embedding(start, target)
    if embedding is None:
        start = start.without_copy("own_embedding")
    weights = {name: tensor.cpu() for name, tensor in start.state_dict().items()}
    if embedding is not None:
        weights["own_embedding"] = embedding
    config = start.config.continued(settings)
    if vocabulary is not None:
        weights |= _weights_for_vocabulary(start, vocabulary, target)
        weights["vocabulary"] = vocabulary
        config = config.model_copy(update={"draft_vocab_size": len(vocabulary)})
    drafter = build(config)
    # A drafter with weights for each depth drops those of the depths that it no longer has.
    drafter.load_state_dict({name: weights[name] for name in drafter.state_dict()})
    return drafter.eval()


def _kept_embedding(start: Drafter, target: TargetEmbedHead) -> Tensor | None:
    """Return the embedding with which the drafter goes on, on the host, or None if it can borrow the target's."""
    if "own_embedding" not in start.config.switches:
        return None
    own = start.get_buffer("own_embedding").cpu()
    if not _is_copy_of_embedding(own, target):
        return own
    trained_tokens = _trained_placeholders(start, target)
    if not trained_tokens:
        return None
    rows = target.embedding.to("cpu", torch.float32, copy=True)
    rows[trained_tokens] = own[trained_tokens].to(rows)
    return rows


def _is_copy_of_embedding(embedding: Tensor, target: TargetEmbedHead) -> bool:
    """Return whether this embedding was copied from the target, or from a model that is related to it."""
    own = sample_values(embedding)
    targets = sample_values(target.embedding)
    # A copy that holds a scale, such as the one that Gemma applies to its embedding, is not the target's.
    has_same_size = math.isclose(math.hypot(*own), math.hypot(*targets), rel_tol=SAME_SIZE_TOLERANCE)
    return has_same_size and are_related(own, targets)


def _trained_placeholders(drafter: Drafter, target: TargetEmbedHead) -> list[int]:
    """Return the placeholder tokens whose rows lie much further from the target's than other rows of the copy do."""

    def distances(rows: list[int] | slice) -> Tensor:
        own = drafter.get_buffer("own_embedding")[rows].cpu().float()
        result: Tensor = (own - target.embedding[rows].cpu().float()).norm(dim=1)
        return result

    usual = distances(slice(USUAL_ROWS)).median()
    return [token for token in drafter.config.placeholder_tokens if distances([token]) > TRAINED_DISTANCE * usual]


def _weights_for_vocabulary(start: Drafter, vocabulary: Tensor, target: TargetEmbedHead) -> dict[str, Tensor]:
    """Return each weight that has a row for each draft token, with rows for another vocabulary, on the host.

    A token that it had keeps its row. Training has turned and scaled a head's rows away from the target's, so a new
    token gets the target's row, changed by the linear map that fits that change best. In other weights it gets zeros.
    """
    old_ids = start.draft_ids(vocabulary.to(start.vocabulary.device)).cpu()
    is_kept = old_ids[:, None] >= 0
    old_target_rows = target.teacher.weight[start.vocabulary.cpu()].float().cpu()
    new_target_rows = target.teacher.weight[vocabulary].float().cpu()
    heads = set(start.heads_of_all_depths())
    weights = {}
    for name in start.vocabulary_weight_names():
        weight = start.get_parameter(name)
        old_rows = weight.detach().cpu()
        if weight in heads:
            change = ridge_regression(old_target_rows, old_rows - old_target_rows, ridge=HEAD_FIT_RIDGE)
            guessed_rows = new_target_rows + new_target_rows @ change.T
        else:
            guessed_rows = old_rows.new_zeros(())
        weights[name] = torch.where(is_kept, old_rows[old_ids], guessed_rows)
    return weights
