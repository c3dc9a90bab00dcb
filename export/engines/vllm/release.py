"""What the commands and manifests of an export take from the version of vLLM that they are for."""

from collections.abc import Iterator

from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.vllm import needs_backend_flag, needs_medusa_plugin, vllm_release
from drafthead.export.findings import Finding, warning

IMAGE = "vllm/vllm-openai"
AMD_IMAGE = "vllm/vllm-openai-rocm"
# Older versions guess the method from these words in the drafter's path, even if `method` names one of the next.
METHOD_WORDS = ("eagle-", "eagle3", "dflash", "dspark")
GUESSED_OVER = ("medusa", "draft_model")


def image(serving: Serving) -> str:
    """Return vLLM's own container image of the chosen version, for the chosen accelerator."""
    name = AMD_IMAGE if serving.accelerator.vendor == "amd" else IMAGE
    return f"{name}:v{serving.settings.value('version')}"


def describe_version(serving: Serving) -> str:
    """Return the card's sentence on the version that the commands are written for."""
    opening = f"Written for vLLM {serving.settings.value('version')}"
    if serving.method == "medusa" and not needs_medusa_plugin(serving):
        return f"{opening}, which has a Medusa of its own. For a later vLLM, export again with export.vllm.version."
    return f"{opening}."


def target_arguments(serving: Serving) -> list[str]:
    """Return the flags that this version needs to run the target so that the drafter can read it."""
    return ["--model-impl", "transformers"] if needs_backend_flag(serving) else []


def path_cautions(serving: Serving, path: str) -> list[str]:
    """Return in words what this version would misread in the path of a drafter."""
    return [str(finding) for finding in path_findings(serving, path)]


def path_findings(serving: Serving, path: str) -> Iterator[Finding]:
    """Yield a warning for each word in a drafter's path by which this version would take it for another method."""
    method = serving.method
    if method not in GUESSED_OVER or not vllm_release(serving).guesses_method_from_path:
        return
    for word in METHOD_WORDS:
        if word in path.lower():
            problem = f"vLLM takes a {method} drafter whose path contains `{word}` for another method"
            yield warning("path", problem, "Move the folder first.")
