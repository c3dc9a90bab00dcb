"""Run a transformers model over a tree of tokens, each of which sees the text and its own ancestors."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from drafthead.errors import InputError
from drafthead.models.causal_lm import decoder_of, probe_tokens, relative_error

FULL, SLIDING = "full_attention", "sliding_attention"


def within_window(visible: Tensor, window: int | None) -> Tensor:
    """A token sees one slot for each position up to its own, so counting those gives their distance."""
    return visible & (visible.cumsum(-1) > visible.sum(-1, keepdim=True) - window) if window else visible


def tree_inputs(model: PreTrainedModel, visible: Tensor) -> tuple[Tensor, Tensor | dict[str, Tensor]]:
    """The position ids and the attention mask of one sequence. `visible` [n, cached + n] is the ancestor mask."""
    config, visible = model.config.get_text_config(decoder=True), visible.to(model.device)
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)

    def mask(sliding: bool) -> Tensor:
        hidden = ~within_window(visible, window if sliding else None)
        return (hidden.to(model.dtype) * torch.finfo(model.dtype).min)[None, None]

    mixed = kinds and len(set(kinds)) > 1
    masks = {kind: mask(kind == SLIDING) for kind in (FULL, SLIDING)} if mixed else mask(not kinds or SLIDING in kinds)
    return visible.sum(-1)[None] - 1, masks


@torch.no_grad()
def require_tree_attention(name: str, model: PreTrainedModel) -> None:
    """A model that takes distances from slots and not from positions would verify a tree wrongly."""
    config, probe = model.config.get_text_config(decoder=True), probe_tokens(model)[:, :8]
    kinds = {*(getattr(config, "layer_types", None) or ()), *getattr(config, "attention_layers", ())}
    visible = torch.ones(8, 8, dtype=torch.bool).tril()
    visible[5:, 2:5] = False  # two branches behind two tokens
    positions, mask = tree_inputs(model, visible)
    decoder, branch = decoder_of(model), [0, 1, 5, 6, 7]
    try:
        found = decoder(input_ids=probe, position_ids=positions, attention_mask=mask, use_cache=False).last_hidden_state
        wrong = relative_error(found[:, branch], decoder(input_ids=probe[:, branch], use_cache=False).last_hidden_state)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        wrong = 1
    if wrong or kinds - {FULL, SLIDING, "global"}:
        raise InputError(f"The attention of {name} cannot follow a tree", "Decode with a chain: leave out --tree.")
