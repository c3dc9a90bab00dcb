"""speculators' training step: the call and the backward pass of its trainer."""

import argparse

import torch
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig
from worker import serve

# The one shape that all three trainers have: no optional norm, and no window.
PLAIN_SHAPE = "--no-norm-before-fc --no-norm-before-residual --no-norm-output --full-attention-indices 0"
WITHOUT_GPU = "--draft-attn-impl sdpa --loss-implementation eager"  # its default kernels have no CPU backward


def new_drafter(case, flags):
    """Return a new drafter, its resolved flags, and the arguments of its forward pass."""
    flags += f" --speculator-type eagle3 --ttt-steps {case.depth} --mask-token-id 0"  # EAGLE-3 reads no mask token
    if case.device.type != "cuda":
        flags += f" {WITHOUT_GPU}"
    args = argparse.Namespace(**TrainConfig.resolve(["--verifier-name-or-path", case.target, *flags.split()]).flatten())
    d2t, t2d = case.token_maps(len(case.target_weight("lm_head")))
    drafter = build_draft_model(args, Eagle3DraftModel, t2d, d2t, len(d2t)).float().to(case.device)
    return drafter, args, drafter.get_trainer_kwargs(**vars(args))[0]


def row_of(tokens, supervised, taps, before_norm, number=0):
    """Return the document of this number as its collator takes it."""
    device = tokens.device
    row = {
        "input_ids": tokens,
        "loss_mask": supervised,
        "hidden_states": taps,
        "lengths": torch.tensor([len(tokens)]),
        "verifier_last_hidden_states": before_norm,
        "position_ids": torch.arange(len(tokens), device=device),
    }
    row = shift_batch(row)
    return {"document_ids": torch.full((int(row.pop("lengths")),), number, device=device), **row}


def joined(rows):
    """Pack documents. On a GPU they are padded to whole blocks of its FlexAttention, as its collator would."""
    batch = {}
    for name in rows[0]:
        values = torch.cat([row[name] for row in rows])
        num_padding = -len(values) % 128 if values.is_cuda else 0
        padding = values.new_full((num_padding, *values.shape[1:]), -1 if name == "document_ids" else 0)
        batch[name] = torch.cat([values, padding])[None]
    return batch


def prepare(case, mode):
    """Return the trained weights, and a function that runs one step."""
    drafter, _, options = new_drafter(case, PLAIN_SHAPE)
    tensors = case.tensors
    before_norm = tensors["final"] / case.target_weight("model.norm")  # it applies the target's last norm itself
    documents = zip(tensors["tokens"], tensors["supervised"], tensors["taps"], before_norm, strict=True)
    rows = [row_of(*document, number) for number, document in enumerate(documents)]
    batches = [joined([row]) for row in rows] if "by document" in mode else [joined(rows)]
    forward = torch.compile(drafter) if "compiled" in mode else drafter  # on a GPU, it compiles itself anyway

    def step():
        for batch in batches:
            with case.autocast():
                loss = forward(**batch, **options)[1]
            (loss / len(batches)).backward()

    return [weight for weight in drafter.parameters() if weight.requires_grad], step


if __name__ == "__main__":
    serve(prepare)
