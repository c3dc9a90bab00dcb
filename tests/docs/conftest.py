import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from support.runs import ROOT


@dataclass
class Page:
    path: Path

    @cached_property
    def tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text(encoding="utf-8"))

    def inline(self, *kinds):
        return [child for token in self.tokens for child in token.children or () if child.type in kinds]

    @property
    def blocks(self):
        """Each block's language and text. An indented block has no language."""
        return [(token.info, token.content) for token in self.tokens if token.type in ("fence", "code_block")]

    @property
    def spans(self):
        return [child.content for child in self.inline("code_inline")]

    @property
    def links(self):
        return [child.attrs.get("href") or child.attrs["src"] for child in self.inline("link_open", "image")]

    @property
    def anchors(self):
        titles = [title.content for before, title in pairwise(self.tokens) if before.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


PAGES = {path: Page(path) for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}


@pytest.fixture
def pages():
    return PAGES


@pytest.fixture(params=PAGES, ids=lambda path: path.stem)
def page(request):
    return PAGES[request.param]
