"""Train a drafter of speculators by its default recipe, on the steps that `quality.py` has planned.

    python train_speculators.py PLAN.json RATE STEPS OUTPUT

Its own trainer needs a GPU, so this loop calls its model, optimisers, schedule and checkpointer as that trainer does.
"""

import json
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from speculators.train.checkpointer import SingleGPUCheckpointer
from speculators.train.optimizers import build_optimizers
from speculators_setup import anchor_options, make_row, new_drafter, pack_rows
from transformers import get_linear_schedule_with_warmup
from worker import Case

LOG_EVERY = 10


def accumulate_gradients(case, drafter, forward_options, indices):
    """Give the drafter the gradient of the mean loss on these documents, and return that loss.

    A document at a time is faster on a CPU. Weighted by its labels, it gives the packed row's loss.
    """
    # No anchor lies in a row's last block. In a packed row that is padding, and not the end of every reply.
    min_padding = case.block["block_size"] if case.block else 0
    total_loss = 0
    total_labels = 0
    for index in indices:
        row = make_row(case, load_file(case.document_file(index), device=str(case.device)))
        with case.autocast():
            _, loss, metrics = drafter(**pack_rows([row], min_padding) | forward_options | anchor_options(case, [row]))
        num_labels = int(metrics["full_acc_total"] if case.block else row["loss_mask"].sum())
        (loss * num_labels).backward()
        total_loss += loss.item() * num_labels
        total_labels += num_labels
    for weight in drafter.parameters():
        if weight.grad is not None:
            weight.grad /= total_labels
    return total_loss / total_labels


def train(case, steps, learning_rate, output):
    """Train a drafter, and save it with its cost. `steps` lists the indices of each step's documents."""
    drafter, args, forward_options = new_drafter(case, f"--lr {learning_rate}")
    optimizers = build_optimizers(drafter, args)
    warmup_steps = len(steps) // 100
    schedules = [get_linear_schedule_with_warmup(optimizer, warmup_steps, len(steps)) for optimizer in optimizers]

    started = time.process_time()
    for number, indices in enumerate(steps, start=1):
        loss = accumulate_gradients(case, drafter, forward_options, indices)
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            # torch's Muon multiplies in bfloat16, and where that is emulated it would cost the peer most of its time.
            with patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor.to(case.dtype)):
                optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        seconds = time.process_time() - started
        if number % LOG_EVERY == 0:
            print(f"Step {number} of {len(steps)}: loss {loss:.3f}, {seconds:.0f} CPU seconds", flush=True)

    SingleGPUCheckpointer(output).save_checkpoint(drafter, optimizers, epoch=0)
    Path(output, "cost.json").write_text(json.dumps({"steps": len(steps), "seconds": seconds}))


if __name__ == "__main__":
    plan_file, learning_rate, num_steps, output = sys.argv[1:]
    request = json.loads(Path(plan_file).read_text())
    torch.manual_seed(request["seed"])
    train(Case(**request["case"]), request["steps"][: int(num_steps)], learning_rate, output)
