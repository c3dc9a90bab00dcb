"""The worker that times speculators' training step: the forward and backward passes as its trainer calls them."""

import torch
from speculators_setup import anchor_options, make_row, new_drafter, pack_rows
from worker import serve

# The one shape that all three trainers have: no optional norm, and no window.
PLAIN_EAGLE = "--no-norm-before-fc --no-norm-before-residual --no-norm-output --full-attention-indices 0"
# The one loss that both trainers compute alike. Its D-PACE takes only a cross-entropy against the teacher's argmax.
BLOCK_LOSS = "--loss-fn kl_div --per-position-loss-weight fixed-exp-decay"


def choose_flags(case, mode):
    """Return the flags that make speculators do the same work as drafthead, with the kernels that the mode names."""
    flags = ["--draft-attn-impl eager"] if "eager attention" in mode else []
    if case.block:
        flags += [BLOCK_LOSS, "--full-attention-indices", *map(str, range(case.block["layers"]))]
    else:
        flags.append(PLAIN_EAGLE)
    return " ".join(flags)


def prepare(case, mode):
    """Return the trained weights, and a function that runs one step."""
    drafter, _, forward_options = new_drafter(case, choose_flags(case, mode))
    rows = []
    for index in range(len(case.tensors["tokens"])):
        document = {name: case.tensors[name][index] for name in ("tokens", "supervised", "taps", "final")}
        rows.append(make_row(case, document, document_id=index))
    groups = [[row] for row in rows] if "by document" in mode else [rows]
    batches = [pack_rows(group) | forward_options | anchor_options(case, group) for group in groups]
    forward = torch.compile(drafter) if "compiled" in mode else drafter  # on a GPU, it compiles itself anyway

    def step():
        for batch in batches:
            with case.autocast():
                loss = forward(**batch)[1]
            (loss / len(batches)).backward()

    return [weight for weight in drafter.parameters() if weight.requires_grad], step


if __name__ == "__main__":
    serve(prepare)
