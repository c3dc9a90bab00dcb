"""Fit a recipe to the engines that it exports for, before any work is done."""

from drafthead.configs.engines.base import DrafterShape, Drafting, Serving
from drafthead.configs.engines.parallelism import AttentionHeads, llama_layer_heads
from drafthead.configs.engines.registry import refusal
from drafthead.configs.methods import METHODS
from drafthead.configs.schema import Recipe
from drafthead.configs.target_facts import TargetFacts
from drafthead.errors import InputError


def fit_engines(
    recipe: Recipe, target: TargetFacts | None = None, init_shape: DrafterShape | None = None
) -> tuple[Recipe, str | None]:
    """Return the recipe as its engines can serve it, and a note on a default that had to change or on a doubt.

    An unset method becomes the first that every engine serves. Failing that, an unset `export.engines` becomes empty.
    If both were set, the recipe is refused. `init_shape` is the shape of the drafter that `drafter.init` names.
    """
    drafter = recipe.drafter
    shape = init_shape or DrafterShape(traits=drafter.method_settings.traits, taps=tuple(drafter.taps or ()))
    fitted, change = _with_servable_defaults(recipe, target, shape)
    servings = [planned_serving(fitted, engine, target, shape) for engine in dict.fromkeys(fitted.export.engines)]
    sentences = [change] if change else []
    sentences += [caution for serving in servings for caution in serving.cautions()]
    return fitted, " ".join(sentences) or None


def _with_servable_defaults(
    recipe: Recipe, target: TargetFacts | None, shape: DrafterShape
) -> tuple[Recipe, str | None]:
    """Return the recipe, and a sentence on the default that had to change, if one did."""
    problem = _strictest_refusal(recipe, target, shape)
    if problem is None:
        return recipe, None

    method_is_open = not recipe.is_given("drafter.method") and shape == DrafterShape()
    if method_is_open:
        for method in _methods_from_scratch():
            candidate = recipe.with_value("drafter.method", method)
            if _strictest_refusal(candidate, target, shape) is None:
                return candidate, f"{problem.cause}, so the method is {method}."
    if recipe.is_given("export.engines"):
        raise problem
    return recipe.with_value("export.engines", []), f"Nothing will be exported. {problem}"


def planned_serving(recipe: Recipe, engine: str, target: TargetFacts | None, shape: DrafterShape) -> Serving:
    """Return how this engine would serve the drafter that the recipe trains."""
    if target and (recipe.train.joint or recipe.target.adapter):
        target = target.as_merged()
    if target and shape.heads is None and recipe.drafter.spec.has_llama_layer and not recipe.drafter.init:
        target_heads = AttentionHeads(target.num_heads, target.num_kv_heads or target.num_heads)
        shape = shape._replace(heads=llama_layer_heads(target.hidden_size, target_heads))
    target_samples = recipe.generation.temperature > 0
    return recipe.export.on(recipe.eval.accelerator).serving(
        engine,
        recipe.drafter.method,
        target=target,
        shape=shape,
        target_samples=target_samples,
        drafting=Drafting(sampled=target_samples and recipe.eval.drafts == "sampled"),
    )


def _strictest_refusal(recipe: Recipe, target: TargetFacts | None, shape: DrafterShape) -> InputError | None:
    """Return the refusal of the engine that serves the fewest methods, whose cure is likeliest to suit all."""
    servings = [planned_serving(recipe, engine, target, shape) for engine in recipe.export.engines]
    impossible = [serving for serving in servings if not serving.is_possible]
    if not impossible:
        return None
    return refusal(min(impossible, key=lambda serving: len(serving.served_methods())))


def _methods_from_scratch() -> list[str]:
    """Return the methods that need no `drafter.init`, best first."""
    return [name for name, spec in METHODS.items() if not spec.starts_from_language_model]
