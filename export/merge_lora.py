"""A drafter that was trained with an adapter is served with the merged target, so its export holds both."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

from drafthead.configs.sections.target import TargetSettings
from drafthead.errors import CheckError, InputError
from drafthead.export.deploy.launch import MERGED
from drafthead.export.state_dict import causal_lm as language_model
from drafthead.files import digest
from drafthead.models.causal_lm import probe_tokens, relative_error
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.files.hub import Repository
from drafthead.models.files.weights import Weights
from drafthead.models.target.files import TEXT_FILES
from drafthead.models.target.fingerprint import sample
from drafthead.models.target.lora import FOLDER as ADAPTER
from drafthead.models.target.model import Target, load_target


def write(drafter: TrainedDrafter, folder: Path) -> None:
    """The model as `eval` runs it, and only if it reads back the same. One copy is in memory at a time."""
    assert drafter.adapter
    drafter.adapter.save(folder / ADAPTER)
    expected = _write_model(drafter, folder / MERGED)
    dtype = str(expected.dtype).removeprefix("torch.")
    read_back = load_target(TargetSettings.model_validate({"model": str(folder / MERGED), "dtype": dtype}))
    if error := relative_error(_logits(read_back), expected):
        raise CheckError(
            f"Read back, the merged target gives logits that are {error:.2%} off, so the export was not written",
            "The drafter itself is untouched. Please report this to drafthead.",
        )


def fingerprint(export: Repository) -> str | None:
    """Of the merged target in a local export, if it has one. A cast to bfloat16 does not change it."""
    weights = Weights(Repository(str(Path(export.name, MERGED))))
    return digest(sorted(map(sample, weights.values()))) if weights else None


def _write_model(drafter: TrainedDrafter, folder: Path) -> Tensor:
    target, original = drafter.load_target(), drafter.record.target_files().repository
    if target.merged != drafter.record.adapter:
        raise InputError(
            f"The weights of {original.name} are not those that this drafter's adapter was made for",
            "Name the model that it was trained with, in --target.",
        )
    language_model.save(target.model, folder)
    # Copied, because an engine's older transformers may not read what ours writes.
    for name in (*TEXT_FILES, "preprocessor_config.json", "processor_config.json"):
        if path := original.find(name):
            shutil.copyfile(path, folder / name)
    if drafter.adapter and drafter.adapter.tokenizer:
        target.tokenizer.save_pretrained(folder)
    return _logits(target)


@torch.no_grad()
def _logits(target: Target) -> Tensor:
    logits: Tensor = target.model(input_ids=probe_tokens(target.model), use_cache=False).logits.cpu()
    return logits
