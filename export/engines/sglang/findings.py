"""What SGLang refuses or misreads in a drafter of any method."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.engines.sglang.model_config import (
    HALF_PRECISION,
    is_taken_for_mistral,
    stored_dtype,
)
from drafthead.export.findings import Finding, error, warning
from drafthead.export.state_dict import eagle
from drafthead.export.state_dict.adapter import OUR_LIMIT, RESTORE, StateDictError
from drafthead.export.state_dict.embed_head import is_copy
from drafthead.models.files.weights import MODEL_FILES

CONVERT = "Convert it with `drafthead export --engine sglang`."
OTHER_ENGINE = "Export it for another engine."


def require_copy(name: str, own: Tensor, of_target: Tensor) -> None:
    """Refuse a drafter's own embedding or head, unless SGLang changes nothing by putting the target's in its place."""
    if not is_copy(own, of_target):
        raise InputError(f"SGLang gives a drafter the target's {name}, and this one has another", OTHER_ENGINE)


def require_model_folder(artifact: Artifact) -> None:
    """Refuse weights in a file that SGLang's loader does not look for."""
    file = artifact.weights.file
    if file not in MODEL_FILES and not file.endswith(".safetensors"):
        raise StateDictError(f"SGLang does not read {file}", CONVERT)


def replaced_tensor_findings(artifact: Artifact, module: str, replacement: str) -> Iterator[Finding]:
    """Yield a warning if someone else's checkpoint holds a module that SGLang takes from the target."""
    if artifact.has(rf"(model\.)?{module}") and not artifact.is_export_for("sglang"):
        cure = "That is harmless if it is a copy, which `drafthead export --engine sglang` checks."
        yield warning("dropped", f"SGLang replaces its {module}.weight by the target's {replacement}", cure)


def layer_findings(keys: Mapping[str, Any]) -> Iterator[Finding]:
    """Yield what is wrong with the activation and the RoPE of a drafter's own layers."""
    if keys.get("hidden_act", "silu") != "silu":
        yield error("config", f"SGLang's class for it has no hidden_act {keys['hidden_act']}", OTHER_ENGINE)
    if not keys.get("rope_is_neox_style", True):
        yield error("rope", "SGLang obeys its rope_is_neox_style, which drafthead cannot follow", OUR_LIMIT)
    older_keys = eagle.as_transformers_4(keys)
    if keys.get("rope_scaling") and eagle.rope_parameters(older_keys) != eagle.rope_parameters(keys):
        yield error("rope", "Its rope_scaling, which SGLang prefers, disagrees with its rope_parameters", RESTORE)


def common_findings(artifact: Artifact, keys: Mapping[str, Any]) -> Iterator[Finding]:
    """Yield what is doubtful in a drafter's dtype and path. `keys` is its config as SGLang reads it."""
    if stored_dtype(keys) not in HALF_PRECISION:
        yield warning(
            "dtype",
            "Its config names no half-precision dtype, so SGLang runs it in float16 even beside a bfloat16 target",
            "Give --dtype to the server, or set its dtype to the target's.",
        )
    if is_taken_for_mistral(artifact.repository.name):
        problem = "By the words in its path, SGLang would look for a drafter in Mistral's own format, and not start"
        yield warning("path", problem, "Move it, or start the server in its folder and name that as `.`.")
