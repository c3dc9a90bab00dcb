"""The table of engines."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from drafthead.configs.engines import Serving
from drafthead.configs.sections.export import Engine
from drafthead.export.artifact import Artifact
from drafthead.export.deploy.launch import Launch, Places
from drafthead.export.engines.nxdi import checkpoint as nxdi
from drafthead.export.engines.nxdi import launch as nxdi_launch
from drafthead.export.engines.vllm import checkpoint as vllm
from drafthead.export.engines.vllm import launch as vllm_launch
from drafthead.export.findings import Finding
from drafthead.export.state_dict.adapter import StateDictAdapter, reading_config
from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.target.files import TargetFiles


class EngineFormat(NamedTuple):
    write: Callable[[DrafterConfig, dict[str, Tensor], Callable[[], TargetFiles], Serving, Path], None]
    view: Callable[[Artifact, Serving], StateDictAdapter]  # the drafter that the engine would make of the files
    findings: Callable[
        [Artifact, StateDictAdapter, Serving, tuple[int, ...] | None], Iterator[Finding]
    ]  # of this engine alone
    launch: Callable[[TrainedDrafter, Serving, Places], Launch]
    target_findings: Callable[[Callable[[], TargetFiles], Serving], Iterator[Finding]] = lambda *_: iter(())


ENGINES: dict[Engine, EngineFormat] = {
    "vllm": EngineFormat(vllm.write, vllm.view, vllm.findings, vllm_launch.launch),
    "nxdi": EngineFormat(nxdi.write, nxdi.view, nxdi.findings, nxdi_launch.launch, nxdi.target_findings),
}


def view(artifact: Artifact, serving: Serving) -> StateDictAdapter:
    with reading_config():
        return ENGINES[serving.engine].view(artifact, serving)
