import ast
import re
import tomllib

import pytest

from support.runs import ROOT, python

MAY_IMPORT = {
    "core": set(),
    "configs": {"core"},
    "models": {"core", "configs"},
    "data": {"core", "configs", "models"},
    "export": {"core", "configs", "models"},
    "eval": {"core", "configs", "models", "data"},
    "train": {"core", "configs", "models", "data", "export", "eval"},
    "cli": {"core", "configs", "models", "data", "export", "eval", "train"},
}


def imported_folders(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, name, *_ in ([*(prefix + alias.name).split("."), ""] for alias in node.names):
                if package == "drafthead":
                    yield name if name in MAY_IMPORT else "core"


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_follow_the_layers(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for file in files:
        assert set(imported_folders(file.read_text())) <= MAY_IMPORT[folder] | {folder}, file


@pytest.mark.parametrize("folder", ["data", "eval", "train"])
def test_the_stages_name_no_method_and_no_engine(folder):
    names = re.compile(r"medusa|eagle|dflash|dspark|draft_?model|vllm|nxdi|neuron|sglang", re.IGNORECASE)
    files = [*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("*.html")]
    assert files
    assert {file: words for file in files if (words := names.findall(file.read_text()))} == {}


def test_every_sub_package_is_installed():
    packages = {"drafthead"}
    for folder in MAY_IMPORT.keys() - {"core"}:
        for file in (ROOT / folder).rglob("*.py"):
            packages.add(".".join(["drafthead", *file.parent.relative_to(ROOT).parts]))
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(settings["tool"]["setuptools"]["packages"]) == packages


def test_every_form_of_import_is_seen():
    source = "import drafthead.cli.main\nfrom drafthead import train, files\ndef f():\n from drafthead.eval import x"
    assert set(imported_folders(source)) == {"cli", "train", "core", "eval"}


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["drafthead", "--help"], 0), (["drafthead.train", "--help"], 0), (["drafthead", "run", "quickstart", "x=1"], 2)],
)
def test_help_and_recipe_errors_do_not_import_torch(arguments, code):
    done = python("-X", "importtime", "-m", *arguments)
    assert done.returncode == code
    assert re.search(r"\| +pydantic$", done.stderr, re.MULTILINE)
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
