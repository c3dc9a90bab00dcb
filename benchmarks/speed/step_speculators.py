"""The worker that times speculators' training step: the forward and backward passes as its trainer calls them."""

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
FLEX_BLOCK_SIZE = 128
PADDING_DOCUMENT_ID = -1


def new_drafter(case, flags):
    """Return a new drafter, its resolved flags, and the arguments of its forward pass."""
    flags += f" --speculator-type eagle3 --ttt-steps {case.depth} --mask-token-id 0"  # EAGLE-3 reads no mask token
    if case.device.type != "cuda":
        flags += f" {WITHOUT_GPU}"
    config = TrainConfig.resolve(["--verifier-name-or-path", case.target, *flags.split()])
    args = argparse.Namespace(**config.flatten())
    vocab_size = len(case.target_weight("lm_head"))
    d2t, t2d = case.token_maps(vocab_size)
    drafter = build_draft_model(args, Eagle3DraftModel, t2d, d2t, len(d2t))
    drafter = drafter.float().to(case.device)
    forward_options = drafter.get_trainer_kwargs(**vars(args))[0]
    return drafter, args, forward_options


def states_before_norm(case):
    """Return the final hidden states without the weight of the target's last norm, which speculators applies itself."""
    return case.tensors["final"] / case.target_weight("model.norm")


def make_row(tokens, supervised, taps, before_norm, document_id=0):
    """Return one document in the form that speculators' collator takes."""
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
    length = int(row.pop("lengths"))
    return {"document_ids": torch.full((length,), document_id, device=device), **row}


def pack_rows(rows):
    """Pack documents into one batch. On a GPU it is padded to whole blocks of FlexAttention, as the collator does."""
    batch = {}
    for name in rows[0]:
        values = torch.cat([row[name] for row in rows])
        num_padding = -len(values) % FLEX_BLOCK_SIZE if values.is_cuda else 0
        padding_value = PADDING_DOCUMENT_ID if name == "document_ids" else 0
        padding = values.new_full((num_padding, *values.shape[1:]), padding_value)
        batch[name] = torch.cat([values, padding])[None]
    return batch


def prepare(case, mode):
    """Return the trained weights, and a function that runs one step."""
    drafter, _, forward_options = new_drafter(case, PLAIN_SHAPE)
    tensors = case.tensors
    documents = zip(tensors["tokens"], tensors["supervised"], tensors["taps"], states_before_norm(case), strict=True)
    rows = [make_row(*document, document_id=index) for index, document in enumerate(documents)]
    batches = [pack_rows([row]) for row in rows] if "by document" in mode else [pack_rows(rows)]
    forward = torch.compile(drafter) if "compiled" in mode else drafter  # on a GPU, it compiles itself anyway

    def step():
        for batch in batches:
            with case.autocast():
                loss = forward(**batch, **forward_options)[1]
            (loss / len(batches)).backward()

    return [weight for weight in drafter.parameters() if weight.requires_grad], step


if __name__ == "__main__":
    serve(prepare)
