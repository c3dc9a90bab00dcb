"""`drafthead.json`: what an export is, so that it can be reopened, and later changes to it told."""

from pathlib import Path

from pydantic import BaseModel

from drafthead.configs.schema import Engine, ExportSettings, GenerationSettings
from drafthead.files import write_json
from drafthead.models.drafter import DrafterConfig
from drafthead.models.trained import FORMAT_VERSION, Record, read_model

MANIFEST = "drafthead.json"


class Measurement(BaseModel, frozen=True):
    """The part of an evaluation that goes on the model card."""

    acceptance_length: float
    ci95: tuple[float, float]
    depth: int
    per_depth: list[float]
    prompts: int
    prompt_set: str | None
    max_new_tokens: int
    target: str
    dtype: str
    generation: GenerationSettings


class Manifest(BaseModel, frozen=True):
    engine: Engine
    settings: ExportSettings
    record: Record
    measured: Measurement | None
    drafter: DrafterConfig  # as the engine should read it
    samples: dict[str, list[float]]  # a few values of each tensor
    merged_target: str | None = None  # the fingerprint of the one in this export

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **self.model_dump()})

    @staticmethod
    def read(path: Path) -> "Manifest":
        return read_model(Manifest, path)
