"""Which methods a test gets from the `method` fixture, and so from `finished_run`, `trained` and `drafter`."""

import pytest

from drafthead.configs.methods import METHODS

# DSpark stands for these, as the three share one backbone. `every_method` adds them, and `any_drafter` has them.
LIKE_DSPARK = ("dflash", "dflash2")
DISTINCT_METHODS = [name for name in sorted(METHODS) if name not in LIKE_DSPARK]
NXDI_METHODS = ["draft_model", "eagle", "eagle3", "medusa"]


def with_methods(*names):
    """Return a mark that runs a test for these methods, in place of the distinct ones."""
    return pytest.mark.parametrize("method", names, indirect=True)


every_method = with_methods(*sorted(METHODS))
nxdi_methods = with_methods(*NXDI_METHODS)
# Each distinct method with each engine that `deep_run` exports it for.
distinct_exports = pytest.mark.parametrize(
    ("method", "engine"),
    [*((name, "vllm") for name in DISTINCT_METHODS), *((name, "nxdi") for name in NXDI_METHODS)],
    indirect=["method"],
)
