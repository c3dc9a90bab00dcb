"""What each engine serves and counts, without torch: the contract in `base`, and one file for each engine."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from drafthead.configs.engines.former import *  # noqa: F403
else:

    def __getattr__(name):
        if name.islower() and name not in ("fit_engines", "published_taps"):
            raise AttributeError(name)
        return getattr(import_module("drafthead.configs.engines.former"), name)
