import pytest

from support.manual import Page
from support.runs import ROOT

PATHS = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = {path: Page(path) for path in PATHS}


@pytest.fixture
def pages():
    return PAGES


@pytest.fixture(params=PAGES, ids=lambda path: path.stem)
def page(request):
    return PAGES[request.param]
