"""Load a recipe from a YAML file and `key=value` overrides, and save the one that a run used."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from drafthead.configs.defaults import filled_keys
from drafthead.configs.engines.fit import fit_engines
from drafthead.configs.engines.registry import DEFAULT_ENGINE, ENGINE_SPECS
from drafthead.configs.methods import method_settings_classes
from drafthead.configs.recipe_errors import explain, requirement
from drafthead.configs.recipe_yaml import (
    COMMAND_LINE,
    DEFAULTS_KEY,
    MAX_BYTES,
    Locations,
    Values,
    assign,
    parse_override,
    parse_recipe,
)
from drafthead.configs.schema import SIZED_KEYS, Recipe
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.eval import TREE_SIZES
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.configs.sweep import for_trial
from drafthead.errors import InputError
from drafthead.files import read_text, read_versioned, user_path, write_text
from drafthead.run_dir import TRAINING_RECORD, RunFolder

SHIPPED = Path(__file__).parent / "recipes"
SWEEP_FILE = SHIPPED / "sweep.yaml"
SAVED_HEADER = "# Written by drafthead, and again by each run in this folder. To change it, edit a copy.\n"
# The first release's recipes lack this line.
MARKED_HEADER = f"# Its last section, `{DEFAULTS_KEY}`, lists the values that were not given.\n"
DEFAULTS_NOTE = (
    "# These values were defaults. Each run chooses them anew for its target, method and data, unless you have\n"
    "# changed them above. To keep one as it is, delete its line here.\n"
)
Settings = TypeVar("Settings", bound=BaseModel)


def load_recipe(recipe: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Return a recipe that is fit to run, as far as that can be told without the target.

    `recipe` is a YAML file or the name of a shipped recipe. An override reads `train.epochs=2`. In a trial of a
    sweep, the result has that trial's own `output`.
    """
    loaded = read_recipe(_recipe_path(recipe), overrides)
    without_defaults = loaded.as_given()
    # Otherwise the checkpoint in `drafter.init` decides the method, and that has not been read yet.
    if without_defaults.is_given("drafter.method") or not without_defaults.drafter.init:
        fit_engines(without_defaults)[0].check_method()
    return for_trial(loaded)


def read_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Return the recipe in a file. Each key is validated, but not whether the keys can be run together."""
    text = read_text(path, MAX_BYTES)
    values, locations = parse_recipe(text, path)
    is_from_first_release = text.startswith(SAVED_HEADER) and MARKED_HEADER not in text and DEFAULTS_KEY not in values
    defaults = _pop_defaults(values, locations)
    if is_from_first_release and _lookup(values, "eval.trees") == list(TREE_SIZES):
        del values["eval"]["trees"]  # that release wrote them into every recipe, whatever its engines
    recipe = _validate(values, path, overrides, locations)
    overridden_keys = _overridden_defaults(overrides)
    if is_from_first_release:
        return recipe.marked({}, _unmarked_origins(values, path, overridden_keys))
    return recipe.marked({key: value for key, value in defaults.items() if key not in overridden_keys})


def save_recipe(recipe: Recipe, path: Path) -> None:
    """Write a recipe with every key filled in, followed by the list of the values that were defaults."""
    values = recipe.model_dump()
    sources = [source.model_dump(exclude_defaults=True) for source in recipe.data.sources]
    values["data"]["sources"] = [source if len(source) > 1 else source["path"] for source in sources]
    # Written apart, or a list that is in both would become an alias, and an edit would change both.
    body = _to_yaml(values)
    defaults = _to_yaml({DEFAULTS_KEY: recipe.defaults})
    write_text(path, SAVED_HEADER + MARKED_HEADER + body + DEFAULTS_NOTE + defaults)


def is_saved_recipe(path: Path) -> bool:
    """Return whether a file is a recipe that a run wrote, and not one of the user's."""
    return path.is_file() and read_text(path).startswith(SAVED_HEADER)


def override_export(settings: ExportSettings, overrides: Sequence[str]) -> ExportSettings:
    """Return export settings with overrides applied. The drafter is trained, so only an engine's keys are allowed."""
    engine_prefixes = tuple(f"export.{engine}." for engine in ENGINE_SPECS)
    for override in overrides:
        if not override.startswith(engine_prefixes):
            cure = f"Write it as in export.{DEFAULT_ENGINE.name}.tensor_parallel=2."
            raise InputError(f"`{override}` is no setting of an engine", cure)
    # Validated as part of a recipe, so that a message names the whole key.
    values = {"target": {"model": "-"}, "export": settings.model_dump()}
    return _validate(values, Path(), overrides).export


def with_flags(settings: Settings, flags: Mapping[str, object]) -> Settings:
    """Return settings with a command's flags applied. A flag takes the values of the key that it is named after."""
    try:
        return settings.model_validate(settings.model_dump() | dict(flags))
    except ValidationError as error:
        problem = error.errors()[0]
        key, *inner_keys = map(str, problem["loc"])
        flag = f"--{key.replace('_', '-')}"
        if problem["type"] in ("missing", "extra_forbidden"):  # of a flag whose value is a mapping
            known_keys = [known.removeprefix(f"{key}.") for known in recipe_keys(type(settings)) if f"{key}." in known]
            fault = "lacks the key" if problem["type"] == "missing" else "has the unknown key"
            raise InputError(f"{flag} {fault} `{inner_keys[-1]}`", f"Its keys are: {', '.join(known_keys)}.") from None
        subject = f"`{inner_keys[-1]}` of {flag}" if isinstance(flags.get(key), dict) and inner_keys else flag
        raise InputError(f"{subject} cannot be {problem['input']!r}", requirement(problem)) from None


def recipe_keys(model: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[str]:
    """Yield every dotted key of a recipe, including those that name a section."""
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):  # a section may be optional, or a list
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from recipe_keys(kind, f"{prefix}{name}.")
    # Methods and engines can be registered late, so their keys are not among their section's fields.
    if model is DrafterSettings:
        for method_settings in method_settings_classes():
            yield from recipe_keys(method_settings, prefix)
    if model is ExportSettings:
        yield from recipe_keys(ExportSettings.engine_sections(), prefix)


def shipped_recipes() -> dict[str, Path]:
    """Return the file of each recipe that comes with drafthead, by the recipe's name."""
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml")) if path != SWEEP_FILE}


def _recipe_path(recipe: str | Path) -> Path:
    path = user_path(recipe)
    if path.exists() and not path.is_dir():
        return path
    shipped_paths = shipped_recipes()
    if str(recipe) in shipped_paths:
        return shipped_paths[str(recipe)]
    cure = f"Name a YAML file or a shipped recipe: {', '.join(shipped_paths)}."
    raise InputError(f"{recipe}: no such recipe file", cure)


def _to_yaml(values: Values) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _pop_defaults(values: Values, locations: Locations) -> Values:
    """Take the `defaults` section out of a saved recipe's values, and return it."""
    defaults = values.pop(DEFAULTS_KEY, None)
    if defaults is None:
        return {}
    if not isinstance(defaults, dict) or not set(defaults) <= set(filled_keys()):
        cause = f"{locations.get(DEFAULTS_KEY, 'The recipe')}: `{DEFAULTS_KEY}` is not as drafthead wrote it"
        raise InputError(cause, "Delete it, and give each value under its own key.")
    return defaults


def _validate(values: Values, path: Path, overrides: Sequence[str] = (), locations: Locations | None = None) -> Recipe:
    """Return the recipe that a file's values and the overrides make. The values are left as they are."""
    values = copy.deepcopy(values)
    locations = dict(locations or {})
    for override in overrides:
        key, value = parse_override(override)
        assign(values, key, value)
        if not isinstance(value, dict):  # a mapping is merged, so the file's keys under it remain
            locations = {name: location for name, location in locations.items() if not name.startswith(f"{key}.")}
        locations[key] = COMMAND_LINE
        # `train.epochs.x=1` is reported as a bad `train.epochs`.
        locations[".".join(key.split(".")[:2])] = COMMAND_LINE
    valid_keys = list(recipe_keys())
    section_keys = {key.rpartition(".")[0] for key in valid_keys}
    values = _without_empty_sections(values, section_keys)
    values.setdefault("target", {})  # so that the missing key is said to be `target.model`
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise explain(error, locations, path, valid_keys) from None


def _without_empty_sections(values: Values, section_keys: set[str], prefix: str = "") -> Values:
    """Drop each section that has a heading but no keys, which YAML reads as null."""
    kept = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in section_keys and isinstance(value, dict):
            kept[name] = _without_empty_sections(value, section_keys, f"{key}.")
        elif key not in section_keys or value is not None:
            kept[name] = value
    return kept


def _overridden_defaults(overrides: Sequence[str]) -> set[str]:
    """Return the keys that a run would fill in but that these overrides set, whether singly or in a section."""
    values: Values = {}
    for override in overrides:
        key, value = parse_override(override)
        assign(values, key, value)
    return {key for key in filled_keys() if _lookup(values, key) is not None}


def _lookup(values: Any, key: str) -> Any:
    for name in key.split("."):
        if not isinstance(values, dict):
            return None
        values = values.get(name)
    return values


# The first release saved its recipes with the defaults filled in, but did not mark them. To tell them from the user's
# values, a run recomputes the defaults of each "origin": a recipe that the saved values may have been chosen for.


def _unmarked_origins(values: Values, path: Path, overridden_keys: set[str]) -> list[Recipe]:
    """Return the origins of a first-release recipe: the file as it stands, and as it may have been before an edit."""
    try:
        as_written = _validate(values, path)
    except InputError:  # only the overrides make it valid
        return []
    origins = [as_written, *_recipes_before_edits(as_written, path)]
    # An overridden value is the user's even if it equals the default. Unset in an origin, it never matches there.
    for key in overridden_keys:
        decides_other_defaults = key.startswith(("train.joint.", "drafter.method"))
        if not decides_other_defaults:
            origins = [origin.with_value(key, None) for origin in origins]
    return origins


def _recipes_before_edits(recipe: Recipe, path: Path) -> list[Recipe]:
    """Return what a recipe may have been before the user edited its target, its method or its `drafter.init`."""
    # The file lies in its run, whose training recorded them.
    surrounding_run = RunFolder(path.parent)
    if as_trained := _as_trained(recipe, surrounding_run):
        return [as_trained]
    # The file is a copy, and the run that it names still has the original.
    original_path = RunFolder(recipe.output).recipe
    if is_saved_recipe(original_path):
        try:
            original_values, _ = parse_recipe(read_text(original_path, MAX_BYTES), original_path)
            return [_validate(original_values, original_path)]
        except InputError:
            return []
    # The file lies in a run that was moved before it trained, and which keeps its values.
    if surrounding_run.data.exists():
        return []
    return _guessed_origins(recipe)


def _as_trained(recipe: Recipe, run: RunFolder) -> Recipe | None:
    """Return the recipe with the target, the method, the start and the values that this run's training recorded."""
    finished_record = run.drafter / "config.json"
    unfinished_record = run.checkpoints / TRAINING_RECORD
    settings = None
    model = recipe.target.model
    with suppress(InputError, KeyError, TypeError):  # a damaged record is reported by the stage that needs it
        if finished_record.exists():
            record = read_versioned(finished_record)
            model = record["target"]["model"]
            settings = record["training"]["settings"]
        elif unfinished_record.exists():
            settings = read_versioned(unfinished_record).get("settings")
    if not settings:
        return None
    if Path(model).name != Path(recipe.target.model).name:  # the record gives a folder by its whole path
        recipe = recipe.changed(target=TargetSettings(model=model))
    for key in ("drafter.method", "drafter.init", "train.lora", *SIZED_KEYS):
        recipe = recipe.with_value(key, settings.get(key))
    return recipe


def _guessed_origins(recipe: Recipe) -> list[Recipe]:
    """Guess the origins of a recipe whose run is gone.

    Only a learning rate that would do harm is suspected: that of the default method, or Medusa's for a draft model.
    """
    guess = Recipe(target=recipe.target).with_value("train.learning_rate", recipe.train.learning_rate)
    for key in ("data.max_new_tokens", "data.max_length", "drafter.depth"):
        guess = guess.with_value(key, None)
    if recipe.drafter.method == "draft_model":
        return [guess, guess.with_value("drafter.method", "medusa")]
    return [guess]
