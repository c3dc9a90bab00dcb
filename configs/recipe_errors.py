"""Turn pydantic's complaints about a recipe into one message, with the place, the key and the cure."""

from difflib import SequenceMatcher
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from drafthead.configs.recipe_yaml import COMMAND_LINE, Locations, redacted
from drafthead.errors import InputError

# What other tools call some of the keys.
_SYNONYMS = {"lr": "train.learning_rate", "subset": "data.sources.config"}
_SOURCE_PREFIX = "data.sources."
_LONGEST_QUOTE = 200


def explain(error: ValidationError, locations: Locations, path: Path, valid_keys: list[str]) -> InputError:
    """Return the error to show for an invalid recipe, whose file is `path`."""
    problems = error.errors()
    # A misspelt key also makes the right one missing. The misspelling is the cause, so it comes first.
    for problem in problems:
        if problem["type"] == "extra_forbidden":
            return _unknown_key(problem, locations, valid_keys)
    problem = problems[0]
    key = _dotted_key(problem)
    location = _location(problem, key, locations)
    if problem["type"] == "missing":
        if key == "data.sources.path":
            cure = "Write it as in data.sources=[{path: a.jsonl, limit: 9}]."
            return InputError(f"{location}: a source has no `path`", cure)
        return InputError(f"{path}: `{key}` is missing", f"Add it to the recipe, or pass {key}=VALUE.")
    if problem["type"] == "model_type":
        cure = f"It is a section of keys: {', '.join(_keys_under(f'{key}.', valid_keys))}."
    else:
        cure = requirement(problem)
    quoted_value = redacted(repr(problem["input"]))[:_LONGEST_QUOTE]
    return InputError(f"{location}: `{key or 'a key'}` cannot be {quoted_value}", cure)


def requirement(problem: ErrorDetails) -> str:
    """Return the sentence that says what a refused value must be."""
    words = problem["msg"].removeprefix("Value error, ").replace("Input should", "It must")
    return f"{words}."


def _unknown_key(problem: ErrorDetails, locations: Locations, valid_keys: list[str]) -> InputError:
    key = _dotted_key(problem)
    value = problem["input"]
    is_unknown_section = "." not in key and isinstance(value, dict)
    if is_unknown_section and value:
        key += f".{next(iter(value))}"  # its first key helps to find the section that was meant
    if key.startswith(_SOURCE_PREFIX):
        valid_keys = _keys_under(_SOURCE_PREFIX, valid_keys)
    cause = f"{_location(problem, key, locations)}: unknown key `{redacted(key)}`"
    return InputError(cause, f"Did you mean `{_nearest_key(key, valid_keys)}`?")


def _dotted_key(problem: ErrorDetails) -> str:
    """Return the key that a problem is about, without the indices of lists."""
    return ".".join(part for part in problem["loc"] if isinstance(part, str))


def _location(problem: ErrorDetails, key: str, locations: Locations) -> str:
    """Return where the key was set, or else the innermost section or list item around it."""
    if key in locations:
        return locations[key]
    parts = [str(part) for part in problem["loc"]]
    for length in range(len(parts), 0, -1):
        enclosing_key = ".".join(parts[:length])
        if enclosing_key in locations:
            return locations[enclosing_key]
    return COMMAND_LINE


def _keys_under(prefix: str, keys: list[str]) -> list[str]:
    return [key for key in keys if key.startswith(prefix)]


def _nearest_key(key: str, valid_keys: list[str]) -> str:
    name = key.rpartition(".")[2]
    if _SYNONYMS.get(name) in valid_keys:
        return _SYNONYMS[name]

    def similarity(valid_key: str) -> float:
        # The last part counts again, which finds a right name under the wrong section.
        of_whole_key = SequenceMatcher(None, key.lower(), valid_key).ratio()
        of_last_part = SequenceMatcher(None, name.lower(), valid_key.rpartition(".")[2]).ratio()
        return of_whole_key + of_last_part

    return max(valid_keys, key=similarity)
