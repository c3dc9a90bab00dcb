"""Parse a recipe's YAML and its `key=value` overrides into plain values. The schema is applied later."""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from drafthead.errors import InputError

COMMAND_LINE = "command line"
MAX_BYTES = 250_000
MAX_NESTING = 32
DEFAULTS_KEY = "defaults"  # the section in which a saved recipe lists the values that were not given

# The key that a section's bare value stands for: `data.server=URL` means `data.server.url=URL`.
_SHORTHAND_KEYS = {"server": "url", "sources": "path", "accelerator": "name"}
# No schema says which values under these keys are numbers, so YAML decides.
_UNTYPED_KEYS = {"template_args", DEFAULTS_KEY}
_TEXT_TAG = "tag:yaml.org,2002:str"
_NULL_TAG = "tag:yaml.org,2002:null"
_DATE_TAG = "tag:yaml.org,2002:timestamp"
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")

Values = dict[str, Any]
Locations = dict[str, str]  # where each dotted key was set, as in "mine.yaml, line 4"


class _OverrideLoader(yaml.SafeLoader):
    """Reads a bare `None` as null, because a sweep's agent prints its values as Python does."""


_OverrideLoader.add_implicit_resolver(_NULL_TAG, re.compile(r"None\Z"), ["N"])


def parse_recipe(text: str, path: Path) -> tuple[Values, Locations]:
    """Return the values in a recipe file's text, and the line on which each of its keys stands."""
    try:
        root = _compose(with_plain_spaces(text), where=str(path))
        values = _construct(root, key="")
    except (yaml.YAMLError, ValueError) as error:
        problem = getattr(error, "problem", error)
        cure = "Correct the YAML there: indent with spaces, and close each bracket and quote."
        raise InputError(f"{error_location(error, path)}: {problem}", cure) from None
    if root is None or not isinstance(values, dict):
        raise InputError(f"{path} holds no recipe keys", "Start it with `target: {model: NAME}`.")
    locations: Locations = {}
    _record_locations(root, "", path, locations)
    dotted_keys = [key for key in values if "." in str(key)]  # written as on the command line
    for key in dotted_keys:
        assign(values, str(key), values.pop(key))
    return values, locations


def parse_override(override: str) -> tuple[str, Any]:
    """Return the dotted key and the value of an override such as `train.epochs=2`."""
    key, equals_sign, text = override.partition("=")
    if not equals_sign or not key:
        raise InputError(f"`{redacted(override)}` is not an override", "Write key=value, as in train.epochs=2.")
    if re.match(r"--?[A-Za-z]", text):  # a server's flags, whose JSON and `#` YAML would misread
        return key, text
    try:
        return key, _construct(_compose(text, where=COMMAND_LINE, loader=_OverrideLoader), key)
    except (yaml.YAMLError, ValueError):
        raise InputError(
            f"{COMMAND_LINE}: the value of `{redacted(key)}` is not valid YAML",
            "Close each bracket and quote, and quote the whole override if it holds a space.",
        ) from None


def assign(values: Values, key: str, value: Any) -> None:
    """Set a dotted key in nested values. A mapping is merged into the one that is there."""
    *section_names, name = key.split(".")
    if len(section_names) > MAX_NESTING:
        raise _too_big(f"`{section_names[0]}`")
    section = values
    for section_name in section_names:
        section[section_name] = _as_section(section_name, section.get(section_name))
        section = section[section_name]
    if isinstance(value, dict) and isinstance(section.get(name), dict):
        value = section[name] | value
    section[name] = value


def with_plain_spaces(text: str) -> str:
    """Return YAML text without the no-break spaces that follow its keys when it is copied from a web page."""
    return text.replace(":\xa0", ": ")


def error_location(error: Exception, path: Path) -> str:
    """Return the file of a YAML error, with the line if the parser gives one."""
    mark = getattr(error, "problem_mark", None)
    return f"{path}, line {mark.line + 1}" if mark else str(path)


def redacted(text: str) -> str:
    """Return the text with each URL and API token cut short, so that a message can quote it."""
    return re.sub(r"(://|\bhf_(?=\w{16})|\bsk-)[^\s'\"]+", r"\1...", text)


def _as_section(name: str, value: object) -> Values:
    """Return a value as the mapping in which an inner key can be set."""
    if isinstance(value, list) and len(value) == 1:  # `data.sources.limit=2` applies to the only source
        value = value[0]
    if isinstance(value, str) and name in _SHORTHAND_KEYS:
        return {_SHORTHAND_KEYS[name]: value}
    return value if isinstance(value, dict) else {}


def _compose(text: str, where: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> yaml.Node | None:
    """Return the tree of YAML nodes, which know their lines. It is refused if it is too deep or too large."""
    try:
        root: yaml.Node | None = yaml.compose(text, loader)
    except RecursionError:
        raise _too_big(where) from None
    if root is not None and _exceeds_limits(root):
        raise _too_big(where)
    return root


def _exceeds_limits(root: yaml.Node) -> bool:
    """Measure the tree with its aliases written out: a few lines of them can stand for gigabytes, or for a loop."""
    size = 0
    unvisited = [(root, 0)]
    while unvisited:
        node, depth = unvisited.pop()
        size += len(node.value)
        if depth > MAX_NESTING or size > MAX_BYTES:
            return True
        if isinstance(node, yaml.MappingNode):
            for name, child in node.value:
                unvisited += [(name, depth + 1), (child, depth + 1)]
        elif isinstance(node, yaml.SequenceNode):
            unvisited += [(child, depth + 1) for child in node.value]
    return False


def _too_big(where: str) -> InputError:
    return InputError(
        f"{where}: nested more than {MAX_NESTING} deep, or over {MAX_BYTES:,} characters with its aliases written out",
        "Write the values out plainly, and name many files with a folder or a glob.",
    )


def _construct(root: yaml.Node | None, key: str) -> Any:
    """Return the Python value of the YAML that stands under a dotted key."""
    if root is None:
        return None
    return SafeConstructor().construct_document(_keeping_spelling(root, key))


def _keeping_spelling(node: yaml.Node, key: str) -> yaml.Node:
    """Return a copy of the tree in which `007`, `1.10` and `2026-01-31` are text.

    YAML would make them 7, 1.1 and a date, which spoils a revision or a folder's name. Where the schema wants a
    number, it reads one from the text.
    """
    if isinstance(node, yaml.MappingNode):
        pairs = [
            (_keeping_spelling(name, key=""), _keeping_spelling(child, f"{key}.{name.value}"))
            for name, child in node.value
        ]
        return yaml.MappingNode(node.tag, pairs, node.start_mark)
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_keeping_spelling(child, key) for child in node.value], node.start_mark)
    has_schema = _UNTYPED_KEYS.isdisjoint(key.split("."))
    if node.tag == _DATE_TAG or (has_schema and _is_respelled_number(node)):
        return yaml.ScalarNode(_TEXT_TAG, node.value, node.start_mark)
    return node


def _is_respelled_number(node: yaml.Node) -> bool:
    """Return whether a scalar is a number that Python would spell otherwise than it was typed."""
    return node.tag in _NUMBER_TAGS and str(SafeConstructor().construct_document(node)) != node.value


def _record_locations(node: yaml.Node, prefix: str, path: Path, locations: Locations) -> None:
    """Add the line of each key under a node to `locations`, and refuse a key that is given twice."""
    if isinstance(node, yaml.SequenceNode):
        for index, child in enumerate(node.value):
            _record_locations(child, f"{prefix}{index}.", path, locations)
    elif isinstance(node, yaml.MappingNode):
        for name, child in node.value:
            key = f"{prefix}{name.value}"
            location = f"{path}, line {name.start_mark.line + 1}"
            if key in locations:  # YAML would keep the last and drop the first in silence
                raise InputError(f"{location}: `{key}` is given twice", "Merge the two into one.")
            locations[key] = location
            _record_locations(child, f"{key}.", path, locations)
