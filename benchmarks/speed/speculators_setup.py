"""Build speculators' drafters and their batches as its own trainer does. This runs in speculators' environment."""

import argparse

import torch
from speculators.model import SpeculatorModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig

WITHOUT_GPU = "--draft-attn-impl sdpa --loss-implementation eager"  # its default kernels have no CPU backward
FLEX_BLOCK_SIZE = 128
PADDING_DOCUMENT_ID = -1


def new_drafter(case, flags):
    """Return a new drafter of the case's shape, its resolved flags, and the arguments of its forward pass."""
    kernels = "" if case.device.type == "cuda" else WITHOUT_GPU
    all_flags = f"{_shape_flags(case)} {kernels} {flags}"  # of a flag that is given twice, the later counts
    config = TrainConfig.resolve(["--verifier-name-or-path", case.target, *all_flags.split()])
    args = argparse.Namespace(**config.flatten())
    vocab_size = len(case.target_weight("lm_head"))
    d2t, t2d = case.token_maps(vocab_size)
    drafter = build_draft_model(args, SpeculatorModel.registry[args.speculator_type], t2d, d2t, len(d2t))
    drafter = drafter.float().to(case.device)
    forward_options = drafter.get_trainer_kwargs(**vars(args))[0]
    return drafter, args, forward_options


def _shape_flags(case):
    block = case.block
    if not block:
        return f"--speculator-type eagle3 --ttt-steps {case.depth} --mask-token-id 0"  # EAGLE-3 reads no mask token
    flags = (
        f"--speculator-type {block['method']} --num-layers {block['layers']} --block-size {block['block_size']} "
        f"--target-layer-ids {' '.join(map(str, block['taps']))} --mask-token-id {block['mask_token_id']}"
    )
    return f"{flags} --markov-rank {block['markov_rank']}" if "markov_rank" in block else flags


def make_row(case, document, document_id=0):
    """Return a document's `tokens`, `supervised`, `taps` and `final` in the form that speculators' collator takes."""
    tokens = document["tokens"]
    row = {
        "input_ids": tokens,
        "loss_mask": document["supervised"],
        "hidden_states": document["taps"],
        "lengths": torch.tensor([len(tokens)]),
        # It applies the weight of the target's last norm itself.
        "verifier_last_hidden_states": document["final"] / case.target_weight("model.norm"),
        "position_ids": torch.arange(len(tokens), device=tokens.device),
    }
    if not case.block:
        row = shift_batch(row)
    length = int(row.pop("lengths"))
    return {"document_ids": torch.full((length,), document_id, device=tokens.device), **row}


def pack_rows(rows, min_padding=0):
    """Pack documents into one batch. On a GPU it is padded to whole blocks of FlexAttention, as the collator does."""
    batch = {}
    for name in rows[0]:
        values = torch.cat([row[name] for row in rows])
        num_padding = min_padding + (-(len(values) + min_padding) % FLEX_BLOCK_SIZE if values.is_cuda else 0)
        padding_value = PADDING_DOCUMENT_ID if name == "document_ids" else 0
        padding = values.new_full((num_padding, *values.shape[1:]), padding_value)
        batch[name] = torch.cat([values, padding])[None]
    return batch


def anchor_options(case, rows):
    """Return the argument that gives a block drafter the case's anchors for each document, and no idle ones."""
    if not case.block:
        return {}
    return {"max_anchors": sum(min(case.block["anchors"], int(row["loss_mask"].sum())) for row in rows)}
