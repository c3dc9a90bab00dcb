"""SGLang as an engine: its format for each method, and its commands."""

import shlex
from collections.abc import Mapping
from typing import Any

from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.settings import EngineSettings
from drafthead.configs.engines.sglang import BLOCK_MODES, SGLANG
from drafthead.export.deploy.launch import Deployment, Launch
from drafthead.export.deploy.places import Places
from drafthead.export.engines.base import CheckpointFormat, Engine
from drafthead.export.engines.sglang.block import SglangBlock
from drafthead.export.engines.sglang.checkpoint import SglangDraftModel, SglangEagle, SglangEagle3
from drafthead.export.engines.sglang.launch import serve_command, sglang_deployment, sglang_launch
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter

FORMATS: dict[str, CheckpointFormat[Any]] = {
    "eagle3": SglangEagle3(),
    "eagle": SglangEagle(),
    "draft_model": SglangDraftModel(),
    **dict.fromkeys(BLOCK_MODES, SglangBlock()),
}


class SglangEngine(Engine):
    """SGLang on GPUs."""

    spec = SGLANG
    server_name = "sglang serve"
    loads_from_hub = True
    tree_caution = (
        "The figures are for a fixed tree. SGLang picks a tree of that size and depth in each round, by the drafter's "
        "probabilities, so its acceptance will differ. It may also need a slower attention backend for a tree."
    )

    def formats(self, settings: EngineSettings) -> Mapping[str, CheckpointFormat[Any]]:
        return FORMATS

    def launch(self, drafter: TrainedDrafter, serving: Serving, places: Places) -> Launch:
        return sglang_launch(drafter, serving, places)

    def deployment(self, record: Record, serving: Serving, places: Places) -> Deployment | None:
        return sglang_deployment(record, serving, places)

    def baseline_command(self, record: Record, serving: Serving) -> str | None:
        places = Places.on_this_machine(record, serving.settings, export="")
        return shlex.join(serve_command(record, serving, places))


ENGINE = SglangEngine()
