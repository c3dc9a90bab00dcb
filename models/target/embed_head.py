"""All of a target but its layers. It is enough to train from cached features."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from drafthead.errors import InputError
from drafthead.files import read_versioned, write_versioned
from drafthead.models.causal_lm import resident
from drafthead.models.files.tensors import is_intact, read_tensors, write_cache
from drafthead.models.target.fingerprint import TargetIdentity
from drafthead.models.target.lora import Adapter

# The target's logits, rebuilt from its final hidden state so that logits never need storing.


def logit_scale(model: PreTrainedModel) -> float:
    config = model.config.get_text_config(decoder=True)
    return (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)


@dataclass(frozen=True)
class Teacher:
    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None
    scale: float
    soft_cap: float | None

    @staticmethod
    def of(model: PreTrainedModel) -> "Teacher":
        config, head = model.config.get_text_config(decoder=True), model.get_output_embeddings()
        return Teacher(
            resident(head, "weight"),
            None if getattr(head, "bias", None) is None else resident(head, "bias"),
            scale=logit_scale(model),
            soft_cap=getattr(config, "final_logit_softcapping", None),
        )

    def restricted(self, vocabulary: Tensor) -> "Teacher":
        """The same teacher over these token ids alone."""
        bias = None if self.bias is None else self.bias[vocabulary]
        return replace(self, weight=self.weight[vocabulary], bias=bias)

    def logits(self, final: Tensor) -> Tensor:
        logits = nn.functional.linear(final.to(self.weight.dtype), self.weight, self.bias).float()
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.soft_cap is None else self.soft_cap * torch.tanh(logits / self.soft_cap)


RECORD, TENSORS = "target.json", "target.safetensors"


@dataclass(eq=False, repr=False)
class TargetEmbedHead:
    identity: TargetIdentity
    tokenizer: PreTrainedTokenizerBase
    stop_tokens: frozenset[int]
    embedding: Tensor
    teacher: Teacher
    adapter: Adapter | None

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def max_positions(self) -> int:
        return self.identity.max_positions

    def ends(self, device: torch.device | None = None) -> "TargetEmbedHead":
        """A copy that keeps nothing else alive."""
        copy = TargetEmbedHead(**{field.name: getattr(self, field.name) for field in fields(TargetEmbedHead)})
        copy.move(device or self.device)
        return copy

    def move(self, device: torch.device) -> None:
        teacher, tied = self.teacher, self.teacher.weight is self.embedding
        self.embedding = self.embedding.to(device)
        bias = None if teacher.bias is None else teacher.bias.to(device)
        self.teacher = replace(teacher, weight=self.embedding if tied else teacher.weight.to(device), bias=bias)

    def save(self, folder: Path, key: str) -> None:
        """`key` names the files and settings that the target was loaded from."""
        teacher = self.teacher
        head = {"head": None if teacher.weight is self.embedding else teacher.weight, "bias": teacher.bias}
        tensors = {"embedding": self.embedding} | {name: own for name, own in head.items() if own is not None}
        record = {"key": key, "identity": self.identity.model_dump(), "stop_tokens": sorted(self.stop_tokens)}
        (folder / RECORD).unlink(missing_ok=True)
        write_cache(folder / TENSORS, tensors)
        write_versioned(folder / RECORD, record | {"scale": teacher.scale, "soft_cap": teacher.soft_cap})

    @staticmethod
    def saved_key(folder: Path) -> str | None:
        """Return None unless both files are there and sound. The target then gives its ends again."""
        if not ((folder / RECORD).exists() and (folder / TENSORS).exists()):
            return None
        try:
            record = read_versioned(folder / RECORD)
            TargetIdentity.model_validate(record.get("identity"))
            whole = {"stop_tokens", "scale", "soft_cap"} <= record.keys() and is_intact(folder / TENSORS)
            return record.get("key") if whole and "embedding" in read_tensors(folder / TENSORS) else None
        except (InputError, ValidationError):
            return None

    @classmethod
    def load(cls, folder: Path, tokenizer: PreTrainedTokenizerBase, adapter: Adapter | None, **place: Any) -> Self:
        """`place` is the target's present name and revision: it may have moved."""
        record, tensors = read_versioned(folder / RECORD), read_tensors(folder / TENSORS)
        embedding = tensors["embedding"]
        teacher = Teacher(tensors.get("head", embedding), tensors.get("bias"), record["scale"], record["soft_cap"])
        identity = TargetIdentity.model_validate(record["identity"] | place)
        return cls(identity, tokenizer, frozenset(record["stop_tokens"]), embedding, teacher, adapter)
