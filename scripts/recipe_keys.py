"""Write the tables of docs/recipe.md from the recipe's schema: `make docs`.

A key's meaning is the docstring under its field. One that ends in "Default: WORDS." puts those words in the place
of the field's value. They are read from the source, so that no command pays for them when it starts.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from drafthead.configs.schema import Recipe
from drafthead.configs.sections.export import ExportSettings

PAGE = Path(__file__).resolve().parents[1] / "docs" / "recipe.md"
TABLE = re.compile(r"(<!-- make docs: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


@cache
def docstrings(model: type[BaseModel]) -> dict[str, str]:
    if model is BaseModel or model is ExportSettings.engine_sections():
        return {}
    (definition,) = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    found = dict(docstrings(model.__bases__[0]))
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


def parts(kind: Any) -> Iterator[Any]:
    """A type, and those inside its unions and lists."""
    yield kind
    for inner in () if get_origin(kind) in (dict, Literal) else get_args(kind):
        yield from parts(inner)


def row(key: str, field: FieldInfo, text: str) -> str:
    meaning, _, default = text.partition(" Default: ")
    if not default and field.is_required():
        default = "required"
    elif not default:
        value = yaml.safe_dump(field.default, default_flow_style=True).splitlines()[0]
        default = "none" if field.default is None else f"`{value}`"
    choices = [f"`{one}`" for kind in parts(field.annotation) if get_origin(kind) is Literal for one in get_args(kind)]
    if len(choices) > 1:
        meaning = f"{'Any of' if get_origin(field.annotation) is list else 'One of'} {', '.join(choices)}. {meaning}"
    return f"| `{key}` | {default.removesuffix('.')} | {meaning} |\n"


def rows(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, field in model.model_fields.items():
        key, text = prefix + name, docstrings(model).get(name)
        sections = [kind for kind in parts(field.annotation) if inspect.isclass(kind) and issubclass(kind, BaseModel)]
        if text:
            yield key, row(key, field, text)
        elif not sections:
            raise SystemExit(f"{key} has no meaning: write a docstring under {model.__name__}.{name}")
        for section in sections:
            yield from rows(section, f"{key}.")
    if model is ExportSettings:
        yield from rows(ExportSettings.engine_sections(), prefix)


def written(page: str, recipe: type[BaseModel] = Recipe) -> str:
    """The page, with the keys of the sections that each of its markers names."""
    placed = [name for found in TABLE.finditer(page) for name in found[2].split()]
    if sorted(placed) != sorted(recipe.model_fields):
        raise SystemExit(f"The markers of {PAGE.name} must name each of these once: {', '.join(recipe.model_fields)}")
    lines = list(rows(recipe))

    def table(found: re.Match[str]) -> str:
        body = "".join(line for key, line in lines if key.partition(".")[0] in found[2].split())
        return f"{found[1]}\n| Key | Default | Meaning |\n|---|---|---|\n{body}\n{found[3]}"

    return TABLE.sub(table, page)


if __name__ == "__main__":
    PAGE.write_text(written(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
