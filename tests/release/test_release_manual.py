"""The examples in the first release's manual run unchanged. `manual/` holds the code blocks of its pages."""

from pathlib import Path

import pytest

from support.manual import Page, Reader

PAGES = sorted(Path(__file__).with_name("manual").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_the_examples_of_the_first_release_run(path, request):
    page = Page(path)
    assert page.blocks
    Reader(page, request).read()
