"""A whole language model as transformers stores it, which is how every engine takes a draft model."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from drafthead.configs.engines import TargetFacts
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.findings import Finding, error
from drafthead.export.state_dict.adapter import StateDictAdapter, reading_config, tensor_findings
from drafthead.export.state_dict.eagle import USUAL_DEPTH, older_rope_keys
from drafthead.files import read_text, remove, write_json
from drafthead.models.causal_lm import require_causal, require_decoder, require_rollback
from drafthead.models.drafters.base import Drafter, DrafterConfig
from drafthead.models.drafters.checkpoint import CONFIG
from drafthead.models.drafters.draft_model import DraftModel
from drafthead.models.files.completeness import USE_A_FLOAT_COPY, require_known_format, require_whole_files, unused
from drafthead.models.files.hub import Repository
from drafthead.models.files.loading import from_config, from_pretrained
from drafthead.models.files.weights import Weights
from drafthead.models.target.files import TargetFiles, has_tokenizer, load_tokenizer, loading

CHOOSE_A_SIBLING = "Choose a smaller model of the target's own family."
OF_THE_FILE = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")
QUANTIZATION = "quantization_config"  # it tells how a start was stored, and the drafter's own weights are plain


@dataclass(frozen=True, kw_only=True)
class CausalLMAdapter(StateDictAdapter):
    """transformers renames and fuses tensors as it loads them, so its loader is the table of names."""

    repository: Repository
    stored_config: PreTrainedConfig

    @cached_property
    def _loaded(self) -> tuple[PreTrainedModel, dict[str, Any]]:
        with loading(self.repository):
            return from_pretrained(
                self.repository.name,
                config=copy.deepcopy(self.stored_config),
                dtype=torch.float32,
                trust_remote_code=False,
            )

    def findings(self, weights: Weights) -> Iterator[Finding]:
        try:
            require_known_format(self.repository)
            require_whole_files(self.repository, self.stored_config)
        except InputError as refusal:
            yield error("extra", refusal.cause.removesuffix("."), refusal.cure)
            return
        report = self._loaded[1]
        wrong = {name: (found, wanted) for name, found, wanted in sorted(report["mismatched_keys"])}
        extra = unused(self.repository, self.stored_config, report["unexpected_keys"])
        yield from tensor_findings(sorted(report["missing_keys"]), extra, wrong)

    @torch.no_grad()
    def _assemble(self, weights: Weights, place: str) -> Drafter:
        lm, rows = self._loaded[0], self.config.vocab_size
        if any(weight.dtype != torch.float32 for weight in lm.parameters()):
            raise InputError(f"{place} is quantised, and a draft model's weights must be plain", USE_A_FLOAT_COPY)
        require_causal(place, lm)
        if (own := len(lm.get_output_embeddings().weight)) != rows:
            lm.resize_token_embeddings(rows, mean_resizing=False)
            for end in (lm.get_input_embeddings(), lm.get_output_embeddings()):
                table = end.get_parameter("weight")
                table[own:] = table[:own].mean(0)  # a logit that never beats the best
        return DraftModel(self.config, lm)


def describe(artifact: Artifact, target: TargetFacts | None, keys: dict[str, Any] | None = None) -> StateDictAdapter:
    """`keys` are those of its config that an engine reads, if not all."""
    keys = {key: value for key, value in (keys or artifact.config).items() if key not in OF_THE_FILE}
    stored = AutoConfig.for_model(**copy.deepcopy(keys))
    require_decoder(artifact.place, stored)
    with torch.device("meta"):
        skeleton = from_config(copy.deepcopy(stored), trust_remote_code=False)
    require_rollback(artifact.place, skeleton)
    if getattr(head := skeleton.get_output_embeddings(), "bias", None) is not None:
        raise InputError(f"The head of {artifact.place} has a bias, which no draft model may", CHOOSE_A_SIBLING)
    text = stored.get_text_config(decoder=True)
    positions = getattr(text, "max_position_embeddings", None)
    if target and positions and positions < target.max_positions and not getattr(text, "rope_parameters", None):
        raise InputError(
            f"{artifact.place} has {positions} positions, and its target {target.max_positions}", CHOOSE_A_SIBLING
        )
    rows, width = head.weight.shape
    config = DrafterConfig(
        method="draft_model",
        depth=artifact.manifest.drafter.depth if artifact.manifest else USUAL_DEPTH,
        hidden_size=width,
        vocab_size=rows,
        draft_vocab_size=rows,
        language_model=_keys(stored),
    )
    return CausalLMAdapter(config, lambda _: None, repository=artifact.repository, stored_config=stored)


def padded_for(layout: StateDictAdapter, artifact: Artifact, target: TargetFiles) -> StateDictAdapter:
    """With as many rows as the target has. Only a tokenizer can show that the rest is padding."""
    rows, name = target.facts.vocab_size, target.facts.model
    if difference := first_difference(artifact.repository, target.repository):
        raise InputError(f"The tokenizers of {artifact.place} and {name} differ: {difference}", CHOOSE_A_SIBLING)
    if rows != layout.config.vocab_size and not all(map(has_tokenizer, [artifact.repository, target.repository])):
        raise InputError(
            f"{artifact.place} has {layout.config.vocab_size} tokens and {name} has {rows}, "
            "and without both tokenizers it cannot be told whether the rest is padding",
            "Put each model's tokenizer files in its folder.",
        )
    with reading_config():
        resized = AutoConfig.for_model(**copy.deepcopy(layout.config.language_model))
    resized.get_text_config(decoder=True).vocab_size = rows
    sizes = {"vocab_size": rows, "draft_vocab_size": rows, "language_model": _keys(resized)}
    return replace(layout, config=layout.config.model_copy(update=sizes))


def first_difference(one: Repository, other: Repository) -> str | None:
    """Between the tokens of their tokenizers, if both have one. A drafter sees only ids, not how text is split."""
    if not (has_tokenizer(one) and has_tokenizer(other)):
        return None
    tables = [{i: token for token, i in load_tokenizer(place).get_vocab().items()} for place in (one, other)]
    for i in sorted({*tables[0], *tables[1]}):
        if tables[0].get(i) != tables[1].get(i):
            ours, theirs = (repr(table[i]) if i in table else "absent" for table in tables)
            return f"token {i} is {ours} in the first and {theirs} in the second"
    return None


def write(config: DrafterConfig, weights: dict[str, Tensor], folder: Path, **keys: Any) -> None:
    network = DraftModel(config)
    network.load_state_dict(weights, assign=True)
    vars(network.lm.config).pop(QUANTIZATION, None)
    save(network.lm, folder, max_shard_size="1000GB", **keys)
    remove(folder / "generation_config.json")  # engines take the target's


def save(model: PreTrainedModel, folder: Path, max_shard_size: str = "50GB", **keys: Any) -> None:
    """With a config that transformers 4 reads too, as NxDI needs. `keys` are set in it."""
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    stored = json.loads(read_text(folder / CONFIG))
    stored["torch_dtype"] = stored.get("dtype")
    for part in filter(None, [stored, stored.get("text_config")]):
        rope = part.get("rope_parameters") or {}
        if "sliding_attention" in rope:  # Gemma 3's layers have two
            part["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        if "rope_theta" in (rope := rope.get("full_attention", rope)):
            part |= older_rope_keys(rope)
    write_json(folder / CONFIG, stored | keys)


def _keys(config: PreTrainedConfig) -> dict[str, Any]:
    keys = json.loads(config.to_json_string())
    return {key: value for key, value in keys.items() if key not in (*OF_THE_FILE, QUANTIZATION)}
