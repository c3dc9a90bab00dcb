"""The frozen target: any transformers causal LM, read through its public modules and hooks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from drafthead.configs.schema import TargetSettings
from drafthead.errors import CheckError, InputError
from drafthead.files import read_text, user_path
from drafthead.models.adapter import MARK, Adapter
from drafthead.models.architecture import (
    CHOOSE_A_DECODER,
    cache_keyword,
    decoder_of,
    probe_tokens,
    relative_error,
    require_causal,
    require_rollback,
)
from drafthead.models.cache import KeyValueCache, values_per_token
from drafthead.models.device import process, target_dtype
from drafthead.models.features import Features
from drafthead.models.identity import TargetIdentity
from drafthead.models.target_files import TargetFiles, load_tokenizer, loading
from drafthead.models.teacher import Teacher

CPU_CACHE_BYTES = 2 * 2**30


class Target:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        name: str,
        revision: str | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        """`adapter` is merged into `model`. The identity stays that of the model as it is named."""
        require_rollback(name, model)
        self.identity, self.adapter = TargetIdentity.of(name, revision, model, tokenizer), adapter
        if adapter:
            adapter.retune(tokenizer)
            adapter.merge_into(model, name)
        self.merged: str | None = getattr(
            model.config, MARK, None
        )  # the adapter's fingerprint, now or when it was saved
        self.model, self.tokenizer = model.eval().requires_grad_(False), tokenizer
        self.config = model.config.get_text_config(decoder=True)
        self.layer_config = self.config.per_layer_config[0]  # sizes may differ from layer to layer
        self.device = model.device
        self.embedding: Tensor = model.get_input_embeddings().get_parameter("weight")
        self.teacher = Teacher.of(model)
        self.stop_tokens = _stop_tokens(model, self.tokenizer)
        self._decoder = decoder_of(model)
        self._layers = self._find_layers(name)
        self._cache_argument = cache_keyword(model)
        self.max_positions = self.identity.max_positions
        probe = probe_tokens(model)
        final = self.finite(self.run(probe), probe[0].tolist()).final
        require_causal(name, model)
        self._check_teacher(probe, final)

    def adapted(self, adapter: Adapter) -> "Target":
        """With no second copy of the weights, so this one is spent."""
        return Target(self.model, self.tokenizer, self.identity.model, self.identity.revision, adapter)

    @torch.no_grad()
    def run(
        self,
        tokens: Tensor,
        taps: Sequence[int] = (),
        cache: KeyValueCache | None = None,
        positions: Tensor | None = None,
        visible: Tensor | dict[str, Tensor] | None = None,
    ) -> Features:
        """The features of `tokens` [rows, n]. `visible` [rows, cached + n] is false for padding, or a tree's mask."""
        tapped: dict[int, Tensor] = {}

        def keep(layer: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # Copied, because some layers add to their input in place.
            tapped[layer] = (args[0] if args else kwargs["hidden_states"]).clone()

        hooks = [self._layers[i].register_forward_pre_hook(partial(keep, i), with_kwargs=True) for i in taps]
        try:
            output = self._decoder(
                input_ids=tokens.to(self.device),
                position_ids=positions,
                attention_mask=visible,
                use_cache=cache is not None,
                **{self._cache_argument: cache},
            )
        finally:
            for hook in hooks:
                hook.remove()
        return Features(output.last_hidden_state, tapped)

    def features(self, tokens: Tensor, taps: Sequence[int]) -> Features:
        """The features of a document's rows. It runs alone, so it cannot see another in any architecture."""
        return self.finite(self.run(tokens[None, :-1], taps)[0], tokens.tolist())

    def cache_slots(self) -> int:
        """How many tokens' keys and values a batch may hold."""
        per_token: int = values_per_token(self.layer_config) * self.model.dtype.itemsize
        if self.device.type != "cuda":
            return CPU_CACHE_BYTES // per_token
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return (torch.cuda.mem_get_info(self.device)[0] + unused) // 2 // per_token

    def finite(self, features: Features, tokens: list[int]) -> Features:
        if not all(state.isfinite().all() for state in features.states()):
            raise CheckError(
                f"The target's hidden states are not finite in {self.model.dtype} on the sample that begins "
                f"{self.tokenizer.decode(tokens[:64])!r}",
                "Set target.dtype=bfloat16 or float32.",
            )
        return features

    def _find_layers(self, name: str) -> nn.ModuleList:
        if not self.config.hidden_size == self.embedding.shape[1] == self.teacher.weight.shape[1]:
            raise InputError(f"The layers of {name} differ in width from its embedding", "Choose another model.")
        for module in self._decoder.modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.config.num_hidden_layers:
                return module
        raise InputError(f"{name} has no list of decoder layers to read hidden states from", CHOOSE_A_DECODER)

    @torch.no_grad()
    def _check_teacher(self, probe: Tensor, final: Tensor) -> None:
        """A teacher with a wrong norm, scale or cap still trains, only to a worse drafter: so compare it."""
        expected = self.model(input_ids=probe, use_cache=False).logits.to(self.model.dtype)
        if error := relative_error(self.teacher.logits(final), expected):
            raise CheckError(
                f"The logits rebuilt from the final hidden state of {self.identity.model} differ from its own "
                f"by {error:.2%}, so a drafter would learn from a wrong teacher",
                f"Its head does more than scale and cap: please report `{self.config.model_type}` to drafthead.",
            )


def load_target(settings: TargetSettings, files: TargetFiles | None = None) -> Target:
    """Load the model onto this process's device."""
    template = read_text(user_path(settings.chat_template)) if settings.chat_template else None
    if template is not None and not template.strip():
        raise InputError(f"{settings.chat_template} is empty", "Put a Jinja chat template in it, or unset the key.")
    adapter = Adapter.read(settings.adapter) if settings.adapter else None
    files, device = files or TargetFiles(settings.model, settings.revision), process().device
    name, revision, tokenizer = files.facts.model, files.facts.revision, load_tokenizer(files.repository)
    options = {"dtype": target_dtype(settings.dtype, device), "device_map": device, "trust_remote_code": False}
    with loading(files.repository):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, revision=settings.revision, output_loading_info=True, **options
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers fills them with random values
        raise InputError(
            f"The target `{settings.model}` has no weights for {missing[0]} ({len(missing)} missing in all)",
            "Give a complete causal language model.",
        )
    target = Target(model, tokenizer, name, revision, adapter)
    target.tokenizer.chat_template = template or target.tokenizer.chat_template
    return target


def _stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """The ids at which engines end a reply. Nothing else is taken from `generation_config`."""
    declared = getattr(model.generation_config, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return frozenset(token for token in ids if token is not None)
