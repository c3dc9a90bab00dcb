"""A LoRA adapter of the target: the user's own fine-tune, or what joint training made. peft is slow to import."""

import json
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from drafthead.configs.sections.train import LoraSettings
from drafthead.errors import CheckError, InputError, first_line
from drafthead.files import digest, write_json
from drafthead.models.causal_lm import decoder_of, probe_tokens, relative_error
from drafthead.models.files.hub import Repository
from drafthead.models.files.tensors import write_tensors
from drafthead.models.files.weights import Weights
from drafthead.models.target.files import TEXT_FILES, has_tokenizer, load_tokenizer
from drafthead.models.target.fingerprint import sample

if TYPE_CHECKING:
    from peft import PeftModel

FOLDER = "adapter"  # inside a drafter's, and an export's
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MARK = "drafthead_adapter"  # the key by which a model's config names the adapter that was merged into it


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    weights: dict[str, Tensor]
    tokenizer: PreTrainedTokenizerBase | None = None  # a fine-tune may bring its own template and stop token

    @staticmethod
    def read(place: str | Path) -> "Adapter":
        repository = Repository.at(place)
        config, weights = repository.json_object(CONFIG), Weights(repository, [WEIGHTS, "adapter_model.bin"])
        if not config or not weights:
            raise InputError(
                f"{place} holds no adapter ({WEIGHTS if config else CONFIG} is missing)",
                "Name a folder or hub id that peft saved. A merged model goes in target.model.",
            )
        if config.get("peft_type") != "LORA":
            raise InputError(
                f"{place} is an adapter of type {config.get('peft_type')}, not LORA",
                "Merge it into its model, and name the result in target.model.",
            )
        return Adapter(config, dict(weights), load_tokenizer(repository) if has_tokenizer(repository) else None)

    @staticmethod
    def of(model: "PeftModel") -> "Adapter":
        from peft import get_peft_model_state_dict

        weights = get_peft_model_state_dict(model, save_embedding_layers=False)
        config = json.loads(json.dumps(model.active_peft_config.to_dict(), default=sorted))
        return Adapter(config | {"inference_mode": True}, {name: own.cpu().clone() for name, own in weights.items()})

    @cached_property
    def fingerprint(self) -> str:
        sizes = [self.config.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return digest([sizes, {name: sample(weight) for name, weight in self.weights.items()}])

    def save(self, folder: Path) -> None:
        write_json(folder / CONFIG, self.config)
        write_tensors(folder / WEIGHTS, {name: weight.clone() for name, weight in self.weights.items()})
        if self.tokenizer:
            self.tokenizer.save_pretrained(folder)

    def retune(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Give the model's tokenizer the fine-tune's template and stop token."""
        if not (own := self.tokenizer):
            return
        differing = {token for token, _ in own.get_vocab().items() ^ tokenizer.get_vocab().items()} - {own.pad_token}
        if differing:
            raise InputError(
                f"The adapter's tokenizer differs from its model's in {min(differing)!r}",
                "Merge the adapter into its model, and name the result in target.model.",
            )
        tokenizer.chat_template, tokenizer.eos_token = own.chat_template or tokenizer.chat_template, own.eos_token

    @torch.no_grad()
    def merge_into(self, model: PreTrainedModel, name: str) -> None:
        """In place, and only if the merged model computes what the model with the adapter beside it does."""
        probe = probe_tokens(model)
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        with warnings.catch_warnings(action="ignore"):
            adapted = self._attach(model, name)
            expected = model(input_ids=probe, use_cache=False).logits
            wrapped = embedding is not model.get_input_embeddings() or head is not model.get_output_embeddings()
            if wrapped and head.weight is embedding.weight:  # merging into one would change both
                head.weight = nn.Parameter(head.get_parameter("weight").clone())
            adapted.merge_and_unload()
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
        setattr(model.config, MARK, self.fingerprint)
        if error := relative_error(model(input_ids=probe, use_cache=False).logits, expected, roundings=16):
            raise CheckError(
                f"Merged into {name} in {model.dtype}, the adapter gives logits that are {error:.1%} off",
                "Set target.dtype=float32, or merge it yourself and name the result in target.model.",
            )

    def _attach(self, model: PreTrainedModel, name: str) -> Any:
        from peft import PeftConfig, PeftModel, set_peft_model_state_dict

        try:
            adapted = PeftModel(model, PeftConfig.from_peft_type(**self.config))
            report: Any = set_peft_model_state_dict(adapted, dict(self.weights))
            # peft would go on without them, and so with another model.
            strays = [*report.unexpected_keys, *(key for key in report.missing_keys if ".default" in key)]
            problem = strays and f"{strays[0]} is in only one of them"
        except Exception as error:  # peft raises many types for a config or a shape that does not fit
            problem = " ".join(line.strip() for line in str(error).splitlines()[:2])[:300] or first_line(error)
        if problem:
            raise InputError(
                f"The adapter does not fit {name} ({problem})",
                f"Set target.model to its own base model ({self.config.get('base_model_name_or_path')}). "
                "If it adds tokens, merge it and name the result.",
            )
        return adapted.eval()


def fetch_adapter(repository: Repository) -> None:
    """From the hub, beside the drafter that it belongs to."""
    for name in (CONFIG, WEIGHTS, *TEXT_FILES):
        repository.find(f"{FOLDER}/{name}")


def add_lora(model: PreTrainedModel, settings: LoraSettings) -> "PeftModel":
    """A new adapter on every linear layer but the head, in place. It starts as no change, and alone is trained."""
    from peft import LoraConfig, PeftModel

    read = {*decoder_of(model).modules(), model.get_output_embeddings()}  # text never reaches a vision tower
    unread = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module not in read]
    config = LoraConfig(
        exclude_modules=unread or None,
        task_type="CAUSAL_LM",
        base_model_name_or_path=model.name_or_path,
        target_modules="all-linear",
        r=settings.rank,
        lora_alpha=settings.alpha,  # type: ignore[arg-type]
    )
    with warnings.catch_warnings(action="ignore"):
        return PeftModel(model, config).eval()
