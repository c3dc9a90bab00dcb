"""vLLM as an engine: its format for each method, and its commands."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.settings import EngineSettings
from drafthead.configs.engines.vllm import VLLM, vllm_version
from drafthead.configs.engines.vllm_releases import BLOCK_METHODS
from drafthead.export.deploy.launch import Deployment, Launch
from drafthead.export.deploy.places import Places
from drafthead.export.engines.base import CheckpointFormat, Engine
from drafthead.export.engines.vllm import plugin
from drafthead.export.engines.vllm.block import VllmBlockDrafter
from drafthead.export.engines.vllm.checkpoint import VllmDraftModel, VllmEagle, VllmEagle3
from drafthead.export.engines.vllm.launch import serve_target_arguments, vllm_deployment, vllm_launch
from drafthead.export.engines.vllm.medusa import VllmMedusa
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter

FORMATS: dict[str, CheckpointFormat[Any]] = {
    "eagle3": VllmEagle3(),
    "eagle": VllmEagle(),
    "medusa": VllmMedusa(),
    "draft_model": VllmDraftModel(),
    **dict.fromkeys(BLOCK_METHODS, VllmBlockDrafter()),
}
FIRST_TO_RAISE_POSITIONS = (0, 32)  # the oldest version in which this was seen


class VllmEngine(Engine):
    """vLLM on GPUs."""

    spec = VLLM
    server_name = "vllm serve"
    loads_from_hub = True

    def formats(self, settings: EngineSettings) -> Mapping[str, CheckpointFormat[Any]]:
        return FORMATS

    def launch(self, drafter: TrainedDrafter, serving: Serving, places: Places) -> Launch:
        return vllm_launch(drafter, serving, places)

    def deployment(self, record: Record, serving: Serving, places: Places) -> Deployment | None:
        return vllm_deployment(record, serving, places)

    def wheels(self, serving: Serving) -> list[str]:
        return plugin.wheels(serving)

    def raises_position_limit(self, serving: Serving) -> bool:
        return vllm_version(serving) >= FIRST_TO_RAISE_POSITIONS

    def baseline_command(self, record: Record, serving: Serving) -> str | None:
        places = Places.on_this_machine(record, serving.settings, export="")
        return shlex.join(serve_target_arguments(record, serving, places))

    def ngram_flags(self, depth: int) -> str | None:
        config = {
            "method": "ngram",
            "num_speculative_tokens": depth,
            "prompt_lookup_min": VLLM.ngram_rule.shortest,
            "prompt_lookup_max": VLLM.ngram_rule.longest,
        }
        return shlex.join(["--speculative-config", json.dumps(config)])


ENGINE = VllmEngine()
