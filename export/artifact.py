"""A checkpoint that may be anyone's: its config, its tensors, and drafthead's manifest if it is an export."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from drafthead.configs.methods import Method
from drafthead.errors import InputError
from drafthead.export.manifest import Manifest
from drafthead.models.drafters.checkpoint import CONFIG
from drafthead.models.files.hub import Repository
from drafthead.models.files.weights import MODEL_FILES, Weights

NXDI_HEADS = "medusa_heads.pt"
# Heads come first, as they may lie beside their target's weights.
WEIGHT_FILES = (NXDI_HEADS, "medusa_lm_head.safetensors", "medusa_lm_head.pt", *MODEL_FILES, "training_state.pt")
MEDUSA_TENSOR = re.compile(r"medusa_head|blocks\.\d+\.layers\.|lm_heads\.|\d+\.\d+\.linear\.")


class Artifact:
    def __init__(self, place: str | Path) -> None:
        """`place` is a folder or a hub id. Anything but a readable drafter is refused."""
        self.place, self.repository = str(place), Repository.at(place)
        self.config: dict[str, Any] = self.repository.json_object(CONFIG)
        self.manifest = Manifest.of(self.repository)
        self.method = self.manifest.drafter.method if self.manifest else self._guess_method()
        # Those of a whole model on the hub are fetched only once its config and tokenizer have passed.
        if (self.repository.is_local or self.method != "draft_model") and not self.weights:
            raise InputError(f"{place} holds no drafter weights", "Copy, download or export the whole drafter again.")
        if not self.config and self.method != "medusa":
            raise InputError(f"{place} holds no {CONFIG}", "Put the drafter's config beside its weights, by that name.")

    @cached_property
    def weights(self) -> Weights:
        others = list(Path(self.repository.name).glob("*.safetensors")) if self.repository.is_local else []
        return Weights(self.repository, [*WEIGHT_FILES, *(path.name for path in others if len(others) == 1)])

    @property
    def architecture(self) -> str:
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    def has(self, pattern: str) -> bool:
        return any(re.match(pattern, name) for name in self.weights)

    def _guess_method(self) -> Method:
        kind = self.config.get("speculators_model_type")
        if kind not in (None, "eagle3"):
            raise InputError(f"{self.place} is a {kind} drafter", "Of speculators' methods, give an eagle3 one.")
        named = self.config.get("model_type") == "medusa" or "medusa_num_heads" in self.config
        if named or self.repository.find(NXDI_HEADS):
            return "medusa"
        if kind or "eagle3" in self.architecture.lower() or "draft_vocab_size" in self.config:
            return "eagle3"
        layers = self.config.get("num_hidden_layers", 1)
        if self.repository.is_local or layers in (1, 2):
            if self.has(MEDUSA_TENSOR.pattern):
                return "medusa"
            if self.has(r".*hidden_norm\."):
                return "eagle3"
            if self.has(r"(model\.)?fc\.weight") or (self.has(r"layers\.0\.") and not self.has(r".*input_layernorm")):
                return "eagle"
        if isinstance(self.config.get("model_type"), str) and self.config["model_type"] in CONFIG_MAPPING:
            return "draft_model"
        found = self.repository.is_local or self.config
        raise InputError(
            f"{self.place} holds no drafter"
            if found
            else f"{self.place}: no such folder, nor such a drafter on the Hub",
            "Name a run folder, an export, a small LM, or a Medusa, EAGLE, SpecForge or speculators checkpoint.",
        )
