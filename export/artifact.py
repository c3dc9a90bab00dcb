"""A checkpoint that may be anyone's: its config, its tensors, and drafthead's manifest if it is an export."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from drafthead.configs.engines.nxdi import MEDUSA_HEADS
from drafthead.errors import InputError
from drafthead.export.manifest import Manifest
from drafthead.models.drafters.checkpoint import CONFIG
from drafthead.models.files.hub import Repository
from drafthead.models.files.weights import MODEL_FILES, Weights

TRAINING_STATE = "training_state.pt"  # SpecForge's checkpoint in the middle of a run
# Heads come first, as they may lie beside their target's weights.
WEIGHT_FILES = (MEDUSA_HEADS, "medusa_lm_head.safetensors", "medusa_lm_head.pt", *MODEL_FILES, TRAINING_STATE)
MEDUSA_TENSOR = re.compile(r"medusa_head|blocks\.\d+\.layers\.|lm_heads\.|\d+\.\d+\.linear\.")
SPECULATORS_METHODS = ("eagle3", "dflash", "dflash2", "dspark")
BLOCK_ARCHITECTURES = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "Qwen3DSparkModel": "dspark",
    "DSparkDraftModel": "dspark",  # SpecForge's name
}
# Relatives of those, with other layers or heads. They would otherwise pass for an EAGLE-3 or a language model.
OTHER_BLOCK_ARCHITECTURE = re.compile(r"dflash|dspark|dspine|dfly|domino|xpress|lilicorr", re.IGNORECASE)
DEFAULT_DEPTH = 3  # for a checkpoint that stores none


class Artifact:
    """The files of a drafter in any format but drafthead's own training format."""

    def __init__(self, place: str | Path, method: str | None = None) -> None:
        """Open a folder or a Hub id, and refuse anything but a readable drafter.

        Without a manifest, the drafter's method is guessed from the files unless `method` gives it.
        """
        self.place = str(place)
        self.repository = Repository.at(place)
        self.config: dict[str, Any] = self.repository.json_object(CONFIG)
        self.manifest = Manifest.read(self.repository)
        self.method: str = self.manifest.drafter.method if self.manifest else method or self._guess_method()
        # The weights of a whole model on the Hub are fetched only once its config and tokenizer have passed.
        is_remote_model = self.method == "draft_model" and not self.repository.is_local
        if not is_remote_model and not self.weights:
            raise InputError(f"{place} holds no drafter weights", "Copy, download or export the whole drafter again.")
        if not self.config and self.method != "medusa":
            raise InputError(f"{place} holds no {CONFIG}", "Put the drafter's config beside its weights, by that name.")

    @cached_property
    def weights(self) -> Weights:
        """The stored tensors: those of the first usual file, or else of a folder's only safetensors file."""
        file_names = list(WEIGHT_FILES)
        if self.repository.is_local:
            safetensors_files = list(Path(self.repository.name).glob("*.safetensors"))
            if len(safetensors_files) == 1:
                file_names.append(safetensors_files[0].name)
        return Weights(self.repository, file_names)

    @property
    def architecture(self) -> str:
        """The first class name under the config's `architectures`, or an empty string."""
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    def is_export_for(self, engine: str) -> bool:
        """Return whether drafthead wrote these files for this engine."""
        return self.manifest is not None and self.manifest.engine == engine

    def has(self, pattern: str) -> bool:
        """Return whether the name of some stored tensor starts with this regular expression."""
        return any(re.match(pattern, name) for name in self.weights)

    def _guess_method(self) -> str:
        if method := self._method_by_config() or self._method_by_tensors():
            return method
        model_type = self.config.get("model_type")
        if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
            return "draft_model"
        cure = "Name a run folder, an export, a small LM, or a Medusa, EAGLE, DFlash or DSpark checkpoint."
        if self.repository.is_local or self.config:
            raise InputError(f"{self.place} holds no drafter", cure)
        raise InputError(f"{self.place}: no such folder, nor such a drafter on the Hub", cure)

    def _method_by_config(self) -> str | None:
        speculators_method = self.config.get("speculators_model_type")
        if speculators_method not in (None, *SPECULATORS_METHODS):
            cure = f"Of speculators' methods, drafthead reads {', '.join(SPECULATORS_METHODS)}."
            raise InputError(f"{self.place} is a {speculators_method} drafter", cure)
        if speculators_method != "eagle3" and (block_method := speculators_method or self._plain_block_method()):
            # DeepSpec stores its DFlash as a DSpark without the Markov head.
            is_dflash = block_method == "dspark" and not self.has(r".*markov_head\.") and not self._markov_rank()
            return "dflash" if is_dflash else str(block_method)
        names_medusa = self.config.get("model_type") == "medusa" or "medusa_num_heads" in self.config
        if names_medusa or self.repository.find(MEDUSA_HEADS):
            return "medusa"
        if speculators_method or "eagle3" in self.architecture.lower() or "draft_vocab_size" in self.config:
            return "eagle3"
        return None

    def _plain_block_method(self) -> str | None:
        if self.architecture in BLOCK_ARCHITECTURES:
            return BLOCK_ARCHITECTURES[self.architecture]
        names_eagle = "eagle" in self.architecture.lower()
        if OTHER_BLOCK_ARCHITECTURE.search(self.architecture) or ("dflash_config" in self.config and not names_eagle):
            raise InputError(
                f"{self.place} is a block drafter of the class {self.architecture or '(not named)'}",
                f"Under `architectures`, drafthead reads {', '.join(BLOCK_ARCHITECTURES)}.",
            )
        return None

    def _markov_rank(self) -> object:
        nested = self.config.get("dflash_config")
        return self.config.get("markov_rank") or (nested.get("markov_rank") if isinstance(nested, dict) else None)

    def _method_by_tensors(self) -> str | None:
        may_be_small = self.config.get("num_hidden_layers", 1) in (1, 2)
        if not (self.repository.is_local or may_be_small):  # a whole model is not downloaded just to be recognised
            return None
        if self.has(MEDUSA_TENSOR.pattern):
            return "medusa"
        if self.has(r".*hidden_norm\."):
            return "eagle3"
        has_layer_without_input_norm = self.has(r"layers\.0\.") and not self.has(r".*input_layernorm")
        if self.has(r"(model\.)?fc\.weight") or has_layer_without_input_norm:
            return "eagle"
        return None
