"""The manual's examples run, and the commands and keys in its prose are real."""

import re

import pytest

from drafthead.configs.loader import recipe_keys
from support.manual import COMMANDS, Reader, commands_in, flags_in, flags_in_synopsis, flags_of, parse
from support.runs import ROOT


def test_commands_and_keys_in_the_prose_are_real(page):
    keys = set(recipe_keys())
    for span in page.spans:
        if found := re.match(r"drafthead ([a-z]+)", span):  # often a fragment, so it cannot be parsed whole
            assert flags_in(span) <= flags_of(found[1]), span
        elif re.match(r"(make|python|sbatch) ", span):
            parse(*commands_in(span))
        elif re.match(r"(target|data|generation|drafter|train|eval|export|tracking)\.(?!json$)[a-z]", span):
            named = re.findall(r"(?:^| )([a-z]+\.[a-z_.]+)(?==|:|$)", span)
            assert set(named) <= keys, span


def test_the_synopsis_has_every_command_with_exactly_its_options(pages):
    ((_, synopsis),) = pages[ROOT / "docs/commands.md"].blocks
    assert flags_in_synopsis(synopsis) == {name: flags_of(name) - {"--probe"} for name in COMMANDS}


@pytest.mark.slow
def test_the_blocks_run_in_order(page, request):
    Reader(page, request).read()
