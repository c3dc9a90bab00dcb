"""Load a drafter's weights from its folder, which is a finished drafter's or a checkpoint of its training."""

from pathlib import Path

from pydantic import BaseModel
from torch import Tensor

from drafthead.configs.sections.train import LoraSettings
from drafthead.errors import InputError
from drafthead.files import damaged_file_error
from drafthead.models.drafters.base import Drafter
from drafthead.models.files.tensors import read_tensors
from drafthead.models.target.lora import add_lora

WEIGHTS = "model.safetensors"
FROZEN_WEIGHTS = "frozen.safetensors"  # beside a training's checkpoints, which all have the same


class CheckpointLayout(BaseModel, frozen=True):
    """How the weights of a checkpoint differ from those of a finished drafter."""

    lacks_frozen_weights: bool = False
    lora: LoraSettings | None = None  # of the drafter's own adapter, which is not merged yet


def load_weights(network: Drafter, folder: Path, checkpoint: CheckpointLayout | None) -> None:
    """Give the network the weights in this folder. `checkpoint` is None for a finished drafter."""
    weights = read_tensors(folder / WEIGHTS)
    lora = None
    if checkpoint:
        if checkpoint.lacks_frozen_weights:
            weights = _frozen_weights(folder) | weights
        if checkpoint.lora:
            lora = add_lora(network.lora_model(), checkpoint.lora)
        # The others are those of a jointly trained target, whose adapter has a folder of its own.
        weights = {name: weights[name] for name in network.state_dict() if name in weights}
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise damaged_file_error(folder / WEIGHTS, str(error).splitlines()[1].strip()) from None
    if lora:
        lora.merge_and_unload()


def _frozen_weights(checkpoint: Path) -> dict[str, Tensor]:
    path = checkpoint.parent / FROZEN_WEIGHTS
    if not path.exists():
        raise InputError(
            f"{checkpoint} holds only the weights that were trained, and {path} is missing",
            "Copy that file along with the checkpoint.",
        )
    return read_tensors(path)
