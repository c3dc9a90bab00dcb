"""The export stage: write, read back, compare, and only then rename into place."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from drafthead.errors import InputError
from drafthead.export import vllm
from drafthead.export.card import card
from drafthead.export.proof import require_same_proposals
from drafthead.files import read_text, read_versioned, staged, write_json, write_text
from drafthead.models.drafter import Drafter
from drafthead.models.trained import CONFIG, FORMAT_VERSION, WEIGHTS, TrainedDrafter, read_record

RECORD, CARD = "drafthead.json", "README.md"


class EngineFormat(Protocol):
    def write(self, drafter: Drafter, folder: Path) -> None: ...
    def read(self, folder: Path, depth: int) -> Drafter: ...
    def serve_command(self, drafter: TrainedDrafter, folder: Path) -> str: ...
    def cautions(self, drafter: TrainedDrafter, folder: Path) -> list[str]: ...


ENGINES: dict[str, EngineFormat] = {"vllm": vllm}


@dataclass(frozen=True)
class Export:
    folder: Path
    serve_command: str
    cautions: list[str]


def export_drafter(drafter: TrainedDrafter, engine: str, output: str | Path) -> Export:
    """Write the folder that `engine` serves. An earlier export there is replaced whole."""
    folder, engine_format, depth = Path(output).expanduser(), _format(engine), drafter.network.config.depth
    export = _describe(drafter, engine, folder)
    _require_replaceable(folder)
    with staged(folder) as partial:
        engine_format.write(drafter.network, partial)
        record = {"format_version": FORMAT_VERSION, "engine": engine, "depth": depth, **drafter.record.model_dump()}
        write_json(partial / RECORD, record)
        write_text(partial / CARD, card(drafter, export.serve_command, export.cautions))
        require_same_proposals(drafter.network, load_export(partial).network)
    return export


def current_export(drafter: TrainedDrafter, engine: str, folder: Path) -> Export | None:
    """The export in this folder, if it is whole, of this drafter, and has not moved."""
    export = _describe(drafter, engine, folder)
    try:
        current = load_export(folder).record == drafter.record and export.serve_command in read_text(folder / CARD)
    except InputError:
        return None
    return export if current else None


def load_export(folder: Path) -> TrainedDrafter:
    record, stored = read_record(folder / RECORD), read_versioned(folder / RECORD, FORMAT_VERSION)
    return TrainedDrafter(_format(stored["engine"]).read(folder, stored["depth"]), record)


def _describe(drafter: TrainedDrafter, engine: str, folder: Path) -> Export:
    return Export(folder, _format(engine).serve_command(drafter, folder), _format(engine).cautions(drafter, folder))


def _format(engine: str) -> EngineFormat:
    if engine not in ENGINES:
        raise InputError(f"There is no export for the engine `{engine}`", f"Choose one of: {', '.join(ENGINES)}.")
    return ENGINES[engine]


def _require_replaceable(folder: Path) -> None:
    if folder.resolve() == Path.cwd():
        raise InputError("An export is renamed into place, so it cannot be the working directory", "Name a subfolder.")
    names = {path.name for path in folder.iterdir()} - {".DS_Store"} if folder.is_dir() else set()
    is_export = RECORD in names and names <= {RECORD, CARD, CONFIG, WEIGHTS}
    if folder.is_file() or (names and not is_export):
        raise InputError(
            f"{folder} holds files that are not part of an export, and they would be lost",
            "Move them away, or export to a new folder.",
        )
