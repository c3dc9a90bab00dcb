"""A draft model: a small causal LM over the target's vocabulary. It reads the text, and none of the target's states."""

import copy

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from drafthead.models.batch import Batch, Features
from drafthead.models.causal_lm import cache_keyword, decoder_of, final_states, layers_of
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import require_tree_attention, tree_inputs
from drafthead.models.drafters.base import Drafter, DrafterConfig
from drafthead.models.files.loading import from_config
from drafthead.models.parts import Part
from drafthead.models.target.embed_head import logit_scale


class DraftModel(Drafter):
    def __init__(self, config: DrafterConfig, lm: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        if lm is None:
            with no_init_weights():
                own = AutoConfig.for_model(**copy.deepcopy(config.language_model))
                lm = from_config(own, dtype=torch.float32, trust_remote_code=False)
            lm.tie_weights()
        self.lm, self._cache_keyword = lm.eval(), cache_keyword(lm)
        lm.requires_grad_(False)  # text never reaches a vision tower
        for part in (decoder_of(lm), lm.get_output_embeddings()):
            part.requires_grad_(True)
        if lm.get_output_embeddings().weight is lm.get_input_embeddings().weight:
            lm.set_output_embeddings(None)  # a file may not hold one tensor twice

    def cached_layers(self) -> PreTrainedConfig:
        layers: PreTrainedConfig = self.lm.config.get_text_config(decoder=True)
        return layers

    def recomputable(self) -> list[Part]:
        return [(layer, "forward") for layer in layers_of("The draft model", self.lm)]

    def require_trees(self) -> None:
        require_tree_attention("the draft model", self.lm)

    def head(self, level: int) -> Tensor:
        weight: Tensor = (self.lm.get_output_embeddings() or self.lm.get_input_embeddings()).weight
        return weight

    def unroll(self, batch: Batch) -> Tensor:
        # Accepted drafts are the text itself, so every depth is the same causal pass, shifted.
        return final_states(self.lm, batch)[batch.depth_rows] * logit_scale(self.lm)

    def read(self, features: Features, tokens: Tensor) -> Tensor:
        return tokens

    def step(
        self, level: int, tokens: Tensor, carried: Tensor, positions: Tensor, visible: Tensor, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        # Slot i holds token i, so the text's first token has one, and each row's state comes from the slot after it.
        if level == 0:
            cache.truncate(int(positions[0]))
            unread = torch.cat([carried[:1], tokens])
            return self._states(unread, torch.cat([positions[:1], positions + 1]), None, cache)[1:], carried
        visible = torch.cat([visible[:, :1], visible], dim=1)
        causal = torch.equal(visible, torch.ones_like(visible).tril(visible.shape[1] - len(visible)))
        return self._states(tokens, positions + 1, None if causal else visible, cache), carried

    def _states(self, tokens: Tensor, positions: Tensor, tree: Tensor | None, cache: KVCache) -> Tensor:
        """Outside a tree, the model builds its own causal and sliding masks."""
        mask = None if tree is None else tree_inputs(self.lm, tree)[1]
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], self._cache_keyword: cache}
        output = decoder_of(self.lm)(**inputs, attention_mask=mask, use_cache=True)
        states: Tensor = output.last_hidden_state[0].float() * logit_scale(self.lm)
        return states
