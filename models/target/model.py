"""The frozen target: any transformers causal LM, read through its public modules and hooks."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from drafthead.configs.sections.target import TargetSettings
from drafthead.errors import CheckError, InputError
from drafthead.files import read_text, user_path
from drafthead.models import ranks
from drafthead.models.batch import Features
from drafthead.models.causal_lm import (
    cache_keyword,
    decoder_of,
    input_device,
    layers_of,
    probe_tokens,
    relative_error,
    require_causal,
    require_rollback,
    resident,
)
from drafthead.models.costs.cache_size import cache_size
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.device import if_out_of_memory, process, upload
from drafthead.models.files.completeness import require_whole_files, require_whole_load
from drafthead.models.files.loading import from_pretrained
from drafthead.models.target.attention import Layout, may_replace_attention, replaced_attention
from drafthead.models.target.batching import ALONE, PACKED, PADDED, Batching, extract, is_exact
from drafthead.models.target.device_map import is_spread, loading_options
from drafthead.models.target.embed_head import TargetEmbedHead, Teacher
from drafthead.models.target.files import TargetFiles, load_tokenizer, loading
from drafthead.models.target.fingerprint import TargetIdentity
from drafthead.models.target.lora import MARK, Adapter
from drafthead.models.target.positions import freeze_rope, temperature_at, tempered_attentions

CPU_CACHE_BYTES = 2 * 2**30


def pass_tokens(device: torch.device) -> int:
    """Return how many tokens of several documents share a pass. A CPU is slower with more, as they leave its caches."""
    return 1024 if device.type == "cpu" else 8192


class Target(TargetEmbedHead):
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
        freeze_rope(model)
        identity = TargetIdentity.of(name, revision, model, tokenizer)
        if adapter:
            adapter.retune(tokenizer)
            adapter.merge_into(model, name)
        # The fingerprint of the adapter that was merged into it, now or before it was saved.
        self.merged: str | None = getattr(model.config, MARK, None)
        self.model = model.eval().requires_grad_(False)
        self.config = model.config.get_text_config(decoder=True)
        self.layer_config = self.config.per_layer_config[0]  # sizes may differ from layer to layer
        self._decoder, self._layers = decoder_of(model), layers_of(name, model)
        self._cache_argument = cache_keyword(model)
        self._tempered = tempered_attentions(self._layers)
        self._place()
        embedding, teacher = resident(model.get_input_embeddings(), "weight"), Teacher.of(model)
        if not self.config.hidden_size == embedding.shape[1] == teacher.weight.shape[1]:
            raise InputError(f"The layers of {name} differ in width from its embedding", "Choose another model.")
        super().__init__(identity, tokenizer, _stop_tokens(model, tokenizer), embedding, teacher, adapter)
        if hasattr(model, "hf_device_map"):  # its ends may lie anywhere
            self.move(process().device)
        probe = probe_tokens(model)
        final = self.finite(self.run(probe), probe[0].tolist()).final
        require_causal(name, model)
        self._check_teacher(probe, final)

    def _place(self) -> None:
        """The weights are final, and are about to be run."""

    def adapted(self, adapter: Adapter) -> "Target":
        """With no second copy of the weights, so this one is spent."""
        adapted = Target(self.model, self.tokenizer, self.identity.model, self.identity.revision, adapter)
        adapted.move(self.device)
        return adapted

    @torch.no_grad()
    def run(
        self,
        tokens: Tensor,
        taps: Sequence[int] = (),
        cache: KVCache | None = None,
        positions: Tensor | None = None,
        visible: Tensor | dict[str, Tensor] | None = None,
        layout: Layout | None = None,
    ) -> Features:
        """Return the features of `tokens` [rows, n].

        `visible` [rows, cached + n] is false for padding, or is a tree's mask. A `layout` takes a mask's place.
        """
        device = input_device(self.model)
        inputs: dict[str, Any] = {self._cache_argument: cache, "attention_mask": visible}
        inputs["input_ids"] = upload(tokens, device)
        inputs["position_ids"] = None if positions is None else upload(positions, device)
        if layout:
            # With no mask at all, transformers would search the positions for packed texts, and wait for the answer.
            inputs |= {"text_layout": layout, "attention_mask": torch.ones_like(inputs["input_ids"], dtype=torch.bool)}
        tapped: dict[int, Tensor] = {}

        def keep(layer: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # Copied, because some layers add to their input in place.
            tapped[layer] = (args[0] if args else kwargs["hidden_states"]).to(self.device, copy=True)

        hooks = [self._layers[i].register_forward_pre_hook(partial(keep, i), with_kwargs=True) for i in taps]
        try:
            with (
                replaced_attention(self.config) if layout else nullcontext(),
                nullcontext() if positions is None else temperature_at(inputs["position_ids"], self._tempered),
            ):
                output = self._decoder(**inputs, use_cache=cache is not None)
        finally:
            for hook in hooks:
                hook.remove()
        return Features(output.last_hidden_state.to(self.device), tapped)

    def features(self, tokens: Tensor, taps: Sequence[int]) -> Features:
        """The features of a document's rows. It runs alone, so it cannot see another in any architecture."""
        return self.finite(self.run(tokens[None, :-1], taps)[0], tokens.tolist())

    def features_of(self, documents: Sequence[Tensor], taps: Sequence[int]) -> list[Features]:
        """Return the features of each document's rows. They share passes wherever that is exact."""
        tokens = upload(torch.cat([document[:-1] for document in documents]), self.device)
        lengths = [len(document) - 1 for document in documents]
        features = self.extract(tokens, lengths, taps)
        self.require_finite(features, tokens, lengths)
        return features.split(lengths)

    def extract(self, tokens: Tensor, lengths: Sequence[int], taps: Sequence[int]) -> Features:
        """Return the features of texts whose `tokens` lie end to end. It neither checks them nor waits for them."""
        return extract(self.batching, self.run, tokens, lengths, taps, pass_tokens(self.device))

    @cached_property
    def batching(self) -> Batching:
        """The fastest way to run several texts in which none changes another's features."""
        ways = [PACKED, PADDED] if may_replace_attention(self.model) else [PADDED]
        return next((way for way in ways if self._is_exact(way)), ALONE)

    def _is_exact(self, batching: Batching) -> bool:
        return is_exact(batching, self.run, probe_tokens(self.model)[0])

    def cache_slots(self) -> int:
        """How many tokens' keys and values a batch may hold."""
        size, value_bytes = cache_size(self.config), int(self.model.dtype.itemsize)
        if self.device.type != "cuda":
            return CPU_CACHE_BYTES // (size.per_slot * value_bytes)
        # Each device caches for its own layers. An offloaded layer runs on the first.
        places = (next(layer.parameters()).device for layer in self._layers)
        layers = Counter(device if device.type == "cuda" else self.device for device in places)
        values = {device: size.per_token * own / len(self._layers) + size.unpacked for device, own in layers.items()}
        return min(int(_free(device) / 2 / (own * value_bytes)) for device, own in values.items())

    def finite(self, features: Features, tokens: list[int]) -> Features:
        """Return the features of one text, if they are finite."""
        if not features.finite_rows().all():
            raise self.not_finite(tokens)
        return features

    def require_finite(self, features: Features, tokens: Tensor, lengths: Sequence[int]) -> None:
        """Check texts that lie end to end, with one wait for the device unless one fails."""
        if not features.finite_rows().all():
            for own, text in zip(features.split(lengths), tokens.split(list(lengths)), strict=True):
                self.finite(own, text.tolist())

    def not_finite(self, tokens: list[int]) -> CheckError:
        """Return the error for a text whose features are not finite."""
        return CheckError(
            f"The target's hidden states are not finite in {self.model.dtype} on the sample that begins "
            f"{self.tokenizer.decode(tokens[:64])!r}",
            "Set target.dtype=bfloat16 or float32.",
        )

    @torch.no_grad()
    def _check_teacher(self, probe: Tensor, final: Tensor) -> None:
        """A teacher with a wrong norm, scale or cap still trains, only to a worse drafter: so compare it."""
        expected = self.model(input_ids=probe, use_cache=False).logits.to(self.device, self.model.dtype)
        if error := relative_error(self.teacher.logits(final), expected):
            raise CheckError(
                f"The logits rebuilt from the final hidden state of {self.identity.model} differ from its own "
                f"by {error:.2%}, so a drafter would learn from a wrong teacher",
                f"Its head does more than scale and cap: please report `{self.config.model_type}` to drafthead.",
            )


def load_text(settings: TargetSettings, files: TargetFiles) -> tuple[PreTrainedTokenizerBase, Adapter | None]:
    """The tokenizer with the template and stop token that the target will be served with, and the adapter."""
    template = read_text(user_path(settings.chat_template)) if settings.chat_template else None
    if template is not None and not template.strip():
        raise InputError(f"{settings.chat_template} is empty", "Put a Jinja chat template in it, or unset the key.")
    adapter, tokenizer = Adapter.read(settings.adapter) if settings.adapter else None, load_tokenizer(files.repository)
    if adapter:
        adapter.retune(tokenizer)
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer, adapter


def load_target(
    settings: TargetSettings, files: TargetFiles | None = None, kind: type[Target] = Target, on_cpu: bool = False
) -> Target:
    """Load the model onto this process's device, or over all of the machine's if it needs them."""
    files = files or TargetFiles(settings.model, settings.revision, settings.trust_remote_code)
    files.require_loadable()
    if not on_cpu and ranks.count() > 1 and is_spread(settings, files):
        raise InputError("The target is spread over all devices, so ranks cannot each hold it", "Start one process.")
    name, revision, (tokenizer, adapter) = files.facts.model, files.facts.revision, load_text(settings, files)
    options = loading_options(settings, files) | ({"device_map": "cpu"} if on_cpu else {})
    options |= {"revision": settings.revision, "trust_remote_code": files.repository.trusted}
    cure = "Set target.device_map=auto or target.quantization=4bit, or use more devices."
    with if_out_of_memory("loading the target", cure), loading(files.repository):
        model, report = from_pretrained(name, **options)
    if not files.repository.is_local:  # its files are here only now
        require_whole_files(files.repository, files.config)
    require_whole_load(files.repository, files.config, report)
    template = tokenizer.chat_template  # the recipe's comes before the adapter's
    target = kind(model, tokenizer, name, revision, adapter)
    target.tokenizer.chat_template = template
    if not on_cpu:  # a device map may have put the whole model elsewhere
        target.move(process().device)
    return target


def _free(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """The ids at which engines end a reply. Nothing else is taken from `generation_config`."""
    declared = getattr(model.generation_config, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return frozenset(token for token in ids if token is not None)
