"""Read a recipe from YAML and `key=value` overrides, and say exactly what is wrong with a bad one."""

import copy
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from drafthead.configs.defaults import FILLED_KEYS
from drafthead.configs.engines import fit_engines
from drafthead.configs.schema import SIZED_KEYS, Recipe
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.errors import InputError
from drafthead.files import read_text, read_versioned, user_path, write_text
from drafthead.run_dir import TRAINING_RECORD, RunFolder

SHIPPED = Path(__file__).parent / "recipes"
COMMAND_LINE = "command line"
SHORT_FOR = {"server": "url", "sources": "path"}  # the key that a section's bare value stands for
SAVED_HEADER = "# Written by drafthead, and again by each run in this folder. To change it, edit a copy.\n"
DEFAULTS_KEY = "defaults"
# The first release's recipes lack this line.
MARKED_HEADER = f"# Its last section, `{DEFAULTS_KEY}`, lists the values that were not given.\n"
DEFAULTS_NOTE = (
    "# These values were defaults. Each run chooses them anew for its target, method and data, unless you have\n"
    "# changed them above. To keep one as it is, delete its line here.\n"
)
MAX_BYTES, MAX_NESTING = 250_000, 32
Settings = TypeVar("Settings", bound=BaseModel)


class _AsTyped(str):
    number: int | float


class _Loader(yaml.SafeLoader):
    """Leaves `007`, `1.10` and `2026-01-31` as they were typed. The schema knows which keys are numbers."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Measured first, with aliases written out: a few lines of them can stand for gigabytes, or for a loop."""
        pending, size = [(node, 0)], 0
        while pending:
            one, depth = pending.pop()
            if isinstance(one, yaml.MappingNode):
                pending += [(part, depth + 1) for pair in one.value for part in pair]
            elif isinstance(one, yaml.SequenceNode):
                pending += [(part, depth + 1) for part in one.value]
            size += len(one.value)
            if depth > MAX_NESTING or size > MAX_BYTES:
                raise RecursionError
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if type(value) in (int, float) and str(value) != node.value:
            text = _AsTyped(node.value)
            text.number = value
            return text
        return node.value if isinstance(value, date) else value


def _too_big(where: object) -> InputError:
    return InputError(
        f"{where}: nested more than {MAX_NESTING} deep, or over {MAX_BYTES:,} characters with its aliases written out",
        "Write the values out plainly, and name many files with a folder or a glob.",
    )


def _hidden(text: str) -> str:
    """An address may hold a password or a key."""
    return re.sub(r"(://|\bhf_(?=\w{16})|\bsk-)[^\s'\"]+", r"\1...", text)


def _as_numbers(value: Any) -> Any:
    """For values that have no schema, such as template arguments."""
    if isinstance(value, dict):
        return {key: _as_numbers(part) for key, part in value.items()}
    return list(map(_as_numbers, value)) if isinstance(value, list) else getattr(value, "number", value)


def load_recipe(recipe: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`recipe` is a YAML file or the name of a shipped one; an override reads `train.epochs=2`."""
    loaded = read_recipe(_find(recipe), overrides)
    given = loaded.as_given()
    if given.is_given("drafter.method") or not given.drafter.init:  # or the checkpoint will say it
        fit_engines(given)[0].check_method()  # as far as it can be told without the target
    return loaded


def read_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Valid key by key, whether or not it could be run."""
    text = read_text(path, MAX_BYTES)
    values, origins = _parse(text, path)
    is_unmarked = text.startswith(SAVED_HEADER) and MARKED_HEADER not in text and DEFAULTS_KEY not in values
    marks = values.pop(DEFAULTS_KEY, None)
    recipe = _validate(copy.deepcopy(values), origins, overrides, path)
    overridden = _overridden_keys(overrides)
    if is_unmarked:
        return recipe.marked({}, _unmarked_origins(values, path, overridden))
    if not isinstance(marks, dict | None) or not set(marks or ()) <= set(FILLED_KEYS):
        cure = "Delete it, and give each value under its own key."
        raise InputError(f"{origins[DEFAULTS_KEY]}: `{DEFAULTS_KEY}` is not as drafthead wrote it", cure)
    return recipe.marked({key: _as_numbers(value) for key, value in (marks or {}).items() if key not in overridden})


def _overridden_keys(overrides: Sequence[str]) -> set[str]:
    """Return the keys that a run fills in and that these overrides set, whether singly or in a section."""
    values: dict[str, Any] = {}
    for override in overrides:
        _assign(values, *_read_override(override))

    def is_set(key: str) -> bool:
        found: object = values
        for name in key.split("."):
            found = found.get(name) if isinstance(found, dict) else None
        return found is not None

    return set(filter(is_set, FILLED_KEYS))


def _unmarked_origins(values: dict[str, Any], path: Path, overridden: set[str]) -> list[Recipe]:
    """The first release did not mark its defaults. Return the recipes that it may have chosen them for."""
    try:
        origins = [own := _validate(values, {}, (), path)]
    except InputError:  # only the overrides make it valid
        return []
    # The target, the method or the start may have been edited since. Only the run that saved it can tell.
    here, named = RunFolder(path.parent), RunFolder(own.output)
    if trained := _as_trained(own, here):
        origins.append(trained)
    elif is_saved_recipe(named.recipe):
        with suppress(InputError):
            origins.append(_validate(_parse(read_text(named.recipe, MAX_BYTES), named.recipe)[0], {}, (), named.recipe))
    elif not here.data.exists():  # a run that was moved before it trained keeps its values
        origins += _guessed_origins(own)
    for key in overridden & {key for key in FILLED_KEYS if not key.startswith(("train.joint.", "drafter.method"))}:
        origins = [origin.with_value(key, None) for origin in origins]
    return origins


def _as_trained(recipe: Recipe, run: RunFolder) -> Recipe | None:
    """Return the recipe with the target, the method, the start and the values that this run's training recorded."""
    settings, model = None, recipe.target.model
    with suppress(InputError, KeyError, TypeError):  # a damaged record is reported by the stage that needs it
        if (finished := run.drafter / "config.json").exists():
            record = read_versioned(finished)
            settings, model = record["training"]["settings"], record["target"]["model"]
        elif (begun := run.checkpoints / TRAINING_RECORD).exists():
            settings = read_versioned(begun).get("settings")
    if not settings:
        return None
    if Path(model).name != Path(recipe.target.model).name:  # the record gives a folder by its whole path
        recipe = recipe.changed(target=TargetSettings(model=model))
    for key in ("drafter.method", "drafter.init", "train.lora", *SIZED_KEYS):
        recipe = recipe.with_value(key, settings.get(key))
    return recipe


def _guessed_origins(recipe: Recipe) -> list[Recipe]:
    """With no run to ask, only a rate that would do harm is suspected: an EAGLE's, or Medusa's for a draft model."""
    guess = Recipe(target=recipe.target).with_value("train.learning_rate", recipe.train.learning_rate)
    for key in ("data.max_new_tokens", "data.max_length", "drafter.depth"):
        guess = guess.with_value(key, None)
    return [guess, guess.with_value("drafter.method", "medusa")] if recipe.drafter.method == "draft_model" else [guess]


def override_export(settings: ExportSettings, overrides: Sequence[str]) -> ExportSettings:
    """For a drafter that is already trained, and so takes no other keys."""
    if stray := next((text for text in overrides if not text.startswith(("export.vllm.", "export.nxdi."))), None):
        raise InputError(f"`{stray}` is no setting of an engine", "Write it as in export.nxdi.tensor_parallel=32.")
    return _validate({"target": {"model": "-"}, "export": settings.model_dump()}, {}, overrides, Path()).export


def with_flags(settings: Settings, flags: Mapping[str, object]) -> Settings:
    """A flag takes the values of the recipe key that it is named after."""
    try:
        return settings.model_validate(settings.model_dump() | dict(flags))
    except ValidationError as error:
        problem = error.errors()[0]
        flag = str(problem["loc"][0]).replace("_", "-")
        raise InputError(f"--{flag} cannot be {problem['input']!r}", f"{_allowed(problem)}.") from None


def _validate(values: dict[str, Any], origins: dict[str, str], overrides: Sequence[str], path: Path) -> Recipe:
    for override in overrides:
        key, value = _read_override(override)
        _assign(values, key, value)
        if not isinstance(value, dict):  # which is merged
            origins = {name: where for name, where in origins.items() if not name.startswith(f"{key}.")}
        origins[key] = origins[".".join(key.split(".")[:2])] = COMMAND_LINE
    if isinstance(generation := values.get("generation"), dict) and "template_args" in generation:
        generation["template_args"] = _as_numbers(generation["template_args"])
    try:
        return Recipe.model_validate({"target": {}} | _without_empty_sections(values))
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise _explain(problem, origins, path) from None


def _without_empty_sections(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    sections = {key.rpartition(".")[0] for key in recipe_keys()}
    return {
        key: _without_empty_sections(value, f"{name}.") if name in sections and isinstance(value, dict) else value
        for key, value in values.items()
        if (name := f"{prefix}{key}") not in sections or value is not None
    }


def save_recipe(recipe: Recipe, path: Path) -> None:
    values = recipe.model_dump()
    sources = [source.model_dump(exclude_defaults=True) for source in recipe.data.sources]
    values["data"]["sources"] = [source if len(source) > 1 else source["path"] for source in sources]
    # Written apart, or a list that is in both would become an alias, and an edit would change both.
    body, marks = (
        yaml.safe_dump(part, sort_keys=False, allow_unicode=True) for part in (values, {DEFAULTS_KEY: recipe.defaults})
    )
    write_text(path, SAVED_HEADER + MARKED_HEADER + body + DEFAULTS_NOTE + marks)


def is_saved_recipe(path: Path) -> bool:
    return path.is_file() and read_text(path).startswith(SAVED_HEADER)


def recipe_keys(model: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):  # a section may be optional, or a list
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from recipe_keys(kind, f"{prefix}{name}.")


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def _find(recipe: str | Path) -> Path:
    path = user_path(recipe)
    if path.exists() and not path.is_dir():
        return path
    if str(recipe) in shipped():
        return shipped()[str(recipe)]
    raise InputError(f"{recipe}: no such recipe file", f"Name a YAML file or a shipped recipe: {', '.join(shipped())}.")


def _parse(text: str, path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's values, and the line on which each dotted key stands."""
    text = text.replace(":\xa0", ": ")  # as copied from a web page
    try:
        values, root = yaml.load(text, _Loader), yaml.compose(text, yaml.SafeLoader)
    except RecursionError:
        raise _too_big(path) from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: {getattr(error, 'problem', error)}",
            "Correct the YAML there: indent with spaces, and close each bracket and quote.",
        ) from None
    if not isinstance(values, dict) or not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no recipe keys", "Start it with `target: {model: NAME}`.")
    origins: dict[str, str] = {}

    def locate(node: yaml.Node, prefix: str) -> None:
        for index, child in enumerate(node.value if isinstance(node, yaml.SequenceNode) else ()):
            locate(child, f"{prefix}{index}.")
        for name, child in node.value if isinstance(node, yaml.MappingNode) else ():
            key, where = f"{prefix}{name.value}", f"{path}, line {name.start_mark.line + 1}"
            if key in origins:  # YAML would keep the last and drop the first in silence
                raise InputError(f"{where}: `{key}` is given twice", "Merge the two into one.")
            origins[key] = where
            locate(child, f"{key}.")

    locate(root, "")
    for key in [key for key in values if "." in str(key)]:  # written as on the command line
        _assign(values, str(key), values.pop(key))
    return values, origins


def _read_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"`{_hidden(override)}` is not an override", "Write key=value, as in train.epochs=2.")
    try:
        return key, yaml.load(text, _Loader)
    except RecursionError:
        raise _too_big(COMMAND_LINE) from None
    except (yaml.YAMLError, ValueError):
        raise InputError(
            f"{COMMAND_LINE}: the value of `{_hidden(key)}` is not valid YAML",
            "Close each bracket and quote, and quote the whole override if it holds a space.",
        ) from None


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    if len(sections) > MAX_NESTING:
        raise _too_big(f"`{sections[0]}`")
    for section in sections:
        found = values.get(section)
        found = found[0] if isinstance(found, list) and len(found) == 1 else found
        if isinstance(found, str) and section in SHORT_FOR:
            found = {SHORT_FOR[section]: found}
        values[section] = found if isinstance(found, dict) else {}
        values = values[section]
    if isinstance(value, dict) and isinstance(values.get(name), dict):
        value = values[name] | value
    values[name] = value


def _explain(problem: ErrorDetails, origins: dict[str, str], path: Path) -> InputError:
    key, value = ".".join(str(part) for part in problem["loc"] if isinstance(part, str)), problem["input"]
    known = list(recipe_keys())
    if problem["type"] == "extra_forbidden" and isinstance(value, dict) and value and "." not in key:
        key += f".{next(iter(value))}"  # a misspelt section: its first key helps to find the right one
    parts = [str(part) for part in problem["loc"]]
    enclosing = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
    where = next((origins[name] for name in (key, *enclosing) if name in origins), COMMAND_LINE)
    if problem["type"] == "extra_forbidden":
        if key.startswith("data.sources."):
            known = [name for name in known if name.startswith("data.sources.")]
        return InputError(f"{where}: unknown key `{_hidden(key)}`", f"Did you mean `{_nearest(key, known)}`?")
    if problem["type"] == "missing" and key == "data.sources.path":
        return InputError(
            f"{where}: a source has no `path`", "Write it as in data.sources=[{path: a.jsonl, limit: 9}]."
        )
    if problem["type"] == "missing":
        return InputError(f"{path}: `{key}` is missing", f"Add it to the recipe, or pass {key}=VALUE.")
    allowed = _allowed(problem)
    if problem["type"] == "model_type":
        allowed = f"It is a section of keys: {', '.join(name for name in known if name.startswith(f'{key}.'))}"
    return InputError(f"{where}: `{key or 'a key'}` cannot be {_hidden(repr(value))[:200]}", f"{allowed}.")


def _allowed(problem: ErrorDetails) -> str:
    return problem["msg"].removeprefix("Value error, ").replace("Input should", "It must")


def _nearest(key: str, known: list[str]) -> str:
    def likeness(candidate: str) -> float:
        # The last part counts again, which finds a right name under the wrong section.
        pairs = [(key, candidate), (key.rpartition(".")[2], candidate.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, ours.lower(), theirs).ratio() for ours, theirs in pairs)

    usual = {"lr": "train.learning_rate", "subset": "data.sources.config"}
    meant = usual.get(key.rpartition(".")[2], "")
    return meant if meant in known else max(known, key=likeness)
