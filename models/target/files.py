"""A target as its files describe it: its config, and single tensors, without loading the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from drafthead.errors import DraftheadError, InputError, first_line, is_out_of_memory
from drafthead.files import digest
from drafthead.models.causal_lm import require_decoder, require_rollback
from drafthead.models.files.completeness import require_known_format, require_plain_tensor, require_whole_files
from drafthead.models.files.hub import TRUST_VARIABLE, Repository
from drafthead.models.files.loading import from_config
from drafthead.models.files.weights import Weights
from drafthead.models.target.fingerprint import TargetIdentity, facts_of, sample
from drafthead.models.target.positions import uses_long_rope

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
TEXT_FILES = (*TOKENIZER_FILES, "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


class TargetFiles:
    def __init__(self, model: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        self.repository = Repository.at(model, revision)
        if trust_remote_code:
            self.repository.trust()
        with loading(self.repository):
            if not self.repository.find("config.json") and (lora := self.repository.json_object("adapter_config.json")):
                cure = f"Put it in target.adapter, with target.model={lora.get('base_model_name_or_path')}."
                raise InputError(f"{model} is an adapter, not a whole model", cure)
            trust = {"trust_remote_code": self.repository.trusted}
            config = AutoConfig.from_pretrained(self.repository.name, revision=revision, **trust)
            require_decoder(model, config)
            with torch.device("meta"):
                self.skeleton = from_config(config, **trust)
            require_rollback(model, self.skeleton)
            # The hub's cache names each snapshot's folder after its commit.
            commit = None if self.repository.is_local else Path(str(self.repository.find("config.json"))).parent.name
            self.facts = facts_of(self.repository.name, commit, self.skeleton)
        self.config = config.get_text_config(decoder=True)
        self.is_quantized = any(getattr(own, "quantization_config", None) for own in (config, self.config))

    def require_loadable(self, read_headers: bool = True) -> None:
        """Refuse a target that would not run as it is served, as far as that shows without fetching its weights.

        Opening the files does not, as an export needs no more of them than a true embedding and head.
        """
        with loading(self.repository):
            require_known_format(self.repository)
            if read_headers and self.repository.is_local:
                require_whole_files(self.repository, self.config)

    @cached_property
    def config_fingerprint(self) -> str:
        """The same weights compute something else under another rotary base, and stop elsewhere under other ids."""
        stored, stops = map(self.repository.json_object, ("config.json", "generation_config.json"))
        notes = ("transformers_version", "_name_or_path")
        return digest([{key: value for key, value in stored.items() if key not in notes}, stops.get("eos_token_id")])

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.repository)

    def identity(self, with_embedding: bool = False) -> TargetIdentity:
        """As much as can be known without loading the model."""
        vocabulary = load_tokenizer(self.repository).get_vocab() if has_tokenizer(self.repository) else None
        return TargetIdentity(
            **self.facts.model_dump(),
            tokenizer_fingerprint=digest(vocabulary) if vocabulary else None,
            embedding_sample=sample(self.embedding()) if with_embedding else None,
            long_rope=uses_long_rope(self.config),
        )

    def embedding(self) -> Tensor:
        return self._tensor(self.skeleton.get_input_embeddings())

    def head(self) -> Tensor:
        return self._tensor(self.skeleton.get_output_embeddings())

    def _tensor(self, module: nn.Module) -> Tensor:
        """Found by its place in the model. A tied weight has several names, and files differ in their prefixes."""
        weight = module.get_parameter("weight")
        names = [name for name, found in self.skeleton.named_parameters(remove_duplicate=False) if found is weight]
        # Where the config ties them but the files hold a head too, engines and transformers use that head.
        names.sort(key=lambda name: self.skeleton.get_submodule(name.rpartition(".")[0]) is not module)
        endings = [name.split(".")[-2:] for name in names]
        stored = []
        for name, ending in zip(names, endings, strict=True):
            stored += [name, *(own for own in self.weights if own.split(".")[-2:] == ending)]
        # transformers renames some heads as it loads them. Only the two ends of a model have this shape.
        own = {name.split(".")[-2] for name, _ in self.skeleton.named_parameters() if name.count(".")}
        stored += [name for name in self.weights if name.count(".") == 1 and name.split(".")[0] not in own]
        for name in stored:
            if name in self.weights and self.weights.shape(name) == weight.shape:
                require_plain_tensor(self.repository, self.weights, name)
                return self.weights[name]
        raise InputError(
            f"The files of the target {self.repository.name} hold no {names[0]}",
            "Name a copy of the target that has its weights, with --target.",
        )


def has_tokenizer(repository: Repository) -> bool:
    return any(map(repository.find, TOKENIZER_FILES))


def load_tokenizer(repository: Repository) -> PreTrainedTokenizerBase:
    with loading(repository):
        return AutoTokenizer.from_pretrained(
            repository.name, revision=repository.revision, trust_remote_code=repository.trusted
        )


@contextmanager
def loading(repository: Repository) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, tokenizers and safetensors each raise types of their own
        if isinstance(error, DraftheadError) or is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error) and not repository.trusted:
            raise InputError(
                f"{repository.name} needs Python code of its own, which runs only if you ask for it",
                f"Read that code. Then set target.trust_remote_code=true, or without a recipe {TRUST_VARIABLE}=1.",
            ) from None
        raise InputError(
            f"Cannot load the model `{repository.name}`: {first_line(error)}",
            "Give the folder or Hugging Face id of a causal language model; a gated one needs `hf auth login`.",
        ) from None
