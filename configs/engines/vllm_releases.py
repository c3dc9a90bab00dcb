"""The releases of vLLM that drafthead knows, and what each offers a drafter.

`scripts/vllm_support.py` writes the tables in `vllm_tables/` from each release's source. They list what was found
there, so a target or a release that they lack is unknown, and is never assumed to work.
"""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from drafthead.configs.target_facts import TargetFacts

TABLES = Path(__file__).parent / "vllm_tables"
BACKEND = "TransformersForCausalLM"  # the class in which vLLM runs a model of transformers'
BLOCK_METHODS = ("dflash", "dflash2", "dspark")
TAPPING_METHODS = ("eagle3", *BLOCK_METHODS)  # vLLM gets their taps from the target in the same way
EMBEDDING_METHODS = ("eagle", *TAPPING_METHODS)  # and lends these the target's embedding module

_VERSION = re.compile(r"v?(\d+)\.(\d+)(\.\d+)?((?:rc\d+)?(?:\.post\d+)?(?:\.dev\d+)?)(?:\+[\w.]+)?", re.ASCII)

# What vLLM's EAGLE finds where it looks for the target's embedding module. A scaled one multiplies its rows.
Embedding = Literal["plain", "scaled", "missing", "unknown"]
# `backend` says that transformers' class runs, with its own embedding. `inner` says that a wrapper runs the class of
# whichever text model its config names. `unknown` says that the source did not show, except where `no_taps` follows.
Offer = Literal["backend", "inner", "taps", "embedding", "head", "unknown", "no_taps"]


def whole_version(text: str) -> str | None:
    """Return a version as the tags of vLLM's images spell it after their `v`, or None if the text is no version."""
    match = _VERSION.fullmatch(text)
    if match is None:
        return None
    major, minor, patch, suffix = match.groups()
    return f"{int(major)}.{int(minor)}{patch or '.0'}{suffix}"


def series(version: str) -> tuple[int, int]:
    """Return the major and minor number of a whole version. Patch releases are taken to serve the same."""
    major, minor, _ = version.split(".", 2)
    return int(major), int(minor)


class TargetSupport(NamedTuple):
    """What the class in which vLLM runs a target offers a drafter. None stands for unknown."""

    runs: bool  # vLLM is known to run the target in this class
    taps: bool | None
    embedding: Embedding
    head: bool | None

    def lack(self, method: str, *, borrows_head: bool) -> str | None:
        """Return in words what the class is known to lack for a method, or None if it is not known to lack anything."""
        if method not in EMBEDDING_METHODS:
            return None
        if self.embedding == "missing":
            return "has no embedding to lend"
        if method in TAPPING_METHODS and self.taps is False:
            return "gives no inner hidden states"
        if method == "eagle3":  # it normalises the embedding, and is trained with a head of its own
            return None
        if self.embedding == "scaled":  # vLLM lends it even to a drafter that has a copy of the rows
            return "lends an embedding that it has scaled"
        return "has no head to lend" if borrows_head and self.head is False else None

    def is_known_for(self, method: str) -> bool:
        """Return whether everything that a method needs of the class is known."""
        if method in EMBEDDING_METHODS:
            return self.runs and self.embedding != "unknown"
        return self.runs


class Family(BaseModel, frozen=True):
    """One model type of transformers."""

    architecture: str  # as its checkpoints usually name it
    embedding: Embedding


class Release(BaseModel, frozen=True, extra="forbid"):
    """What one release of vLLM serves."""

    version: str
    own_medusa: bool
    method_plugins: bool  # a plugin can add a speculative method
    depth_by_batch_size: bool  # its new model runner takes that, and keeps its full CUDA graphs
    guesses_method_from_path: bool  # even when the method is given
    lowers_length_to_drafts: bool  # the server takes no longer a text than its drafter does
    block_drafters: bool  # it has DFlash, DFlash2 and DSpark
    dflash_from_anchor: bool  # the two DFlashes may have `sample_from_anchor`
    architectures: dict[str, list[Offer]]

    def architecture_of(self, model_type: str, recorded: str | None = None) -> str:
        """Return the name by which vLLM finds a model's class: the recorded one, or else its model type's usual one."""
        if recorded:
            return recorded
        family = _families().get(model_type)
        usual = family.architecture if family else model_type
        # vLLM spells some as their checkpoints do, and transformers with other capitals, as with PhiMoE.
        return next((name for name in self.architectures if name.lower() == usual.lower()), usual)

    def offers(self, target: TargetFacts) -> list[Offer] | None:
        """Return a target's row of the table, or None if it has none."""
        return self.architectures.get(self.architecture_of(target.model_type, target.architecture))

    def support(self, target: TargetFacts) -> TargetSupport:
        """Return what a target offers in the class that vLLM chooses for it."""
        offers = self.offers(target)
        if offers is None:  # vLLM tries it on the Transformers backend
            return self.backend_support(target, runs=False)
        if "backend" in offers:
            return self.backend_support(target, runs=True)
        if "unknown" in offers:
            return TargetSupport(runs=True, taps=False if "no_taps" in offers else None, embedding="unknown", head=None)
        if "inner" in offers:
            inner = self._inner_support(target)
            return inner if "taps" in offers else inner._replace(taps=False)
        embedding: Embedding = "plain" if "embedding" in offers else "missing"
        return TargetSupport(runs=True, taps="taps" in offers, embedding=embedding, head="head" in offers)

    def _inner_support(self, wrapper: TargetFacts) -> TargetSupport:
        """Return what the text model inside a wrapper offers."""
        if wrapper.text_model_type is None:
            return TargetSupport(runs=False, taps=None, embedding="unknown", head=None)
        facts = {"model_type": wrapper.text_model_type, "architecture": None, "text_model_type": None}
        return self.support(wrapper.model_copy(update=facts))

    def backend_support(self, target: TargetFacts, *, runs: bool) -> TargetSupport:
        """Return what a target offers on the Transformers backend. `runs` says whether it is known to run there."""
        offers = self.architectures[BACKEND]
        family = None if target.remote_code else _families().get(target.model_type)
        embedding = family.embedding if family else "unknown"
        return TargetSupport(runs=runs, taps="taps" in offers, embedding=embedding, head="head" in offers)


@cache
def releases() -> list[Release]:
    """Return the known releases, newest first."""
    tables = [tomllib.loads(file.read_text(encoding="utf-8")) for file in TABLES.glob("[0-9]*.toml")]
    return sorted(map(Release.model_validate, tables), key=lambda release: series(release.version), reverse=True)


def nearest_release(version: str) -> Release:
    """Return the known release of a version's series, or else the last before it, or else the oldest."""
    earlier = (release for release in releases() if series(release.version) <= series(version))
    return next(earlier, releases()[-1])


def scales_embedding(target: TargetFacts) -> bool:
    """Return whether transformers' embedding module for this target is known to multiply its rows."""
    family = _families().get(target.model_type)
    return family is not None and family.embedding == "scaled"


@cache
def _families() -> dict[str, Family]:
    table = tomllib.loads((TABLES / "transformers.toml").read_text(encoding="utf-8"))
    return {model_type: Family.model_validate(family) for model_type, family in table["model_types"].items()}
