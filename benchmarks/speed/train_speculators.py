"""Train speculators' EAGLE-3 by its default recipe, on the steps that `quality.py` has planned.

    python train_speculators.py CASE.json RATE OUTPUT

Its own trainer needs a GPU, so this loop calls its model, optimisers, schedule and checkpointer as that trainer does.
"""

import json
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch
from speculators.train.checkpointer import SingleGPUCheckpointer
from speculators.train.optimizers import build_optimizers
from step_speculators import make_row, new_drafter, pack_rows, states_before_norm
from transformers import get_linear_schedule_with_warmup
from worker import Case


def read_rows(case):
    """Return a row for each document of a case whose documents are stored end to end."""
    tensors = case.tensors
    lengths = tensors["lengths"].tolist()
    columns = [tensors["tokens"], tensors["supervised"], tensors["taps"], states_before_norm(case)]
    split_columns = [column.split(lengths) for column in columns]
    return [make_row(*document) for document in zip(*split_columns, strict=True)]


def train(case, steps, learning_rate, output):
    """Train a drafter, and save it with its cost. `steps` lists the indices of each step's documents."""
    torch.manual_seed(0)
    drafter, args, forward_options = new_drafter(case, f"--lr {learning_rate}")
    rows = read_rows(case)
    optimizers = build_optimizers(drafter, args)
    warmup_steps = len(steps) // 100
    schedules = [get_linear_schedule_with_warmup(optimizer, warmup_steps, len(steps)) for optimizer in optimizers]

    started = time.process_time()
    for indices in steps:
        # A document at a time is faster on a CPU. Weighted by its supervised tokens, it gives the packed row's loss.
        step_rows = [rows[index] for index in indices]
        num_supervised = sum(int(row["loss_mask"].sum()) for row in step_rows)
        for row in step_rows:
            with case.autocast():
                loss = drafter(**pack_rows([row]), **forward_options)[1]
            weighted_loss = loss * row["loss_mask"].sum() / num_supervised
            weighted_loss.backward()
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            # torch's Muon multiplies in bfloat16, and where that is emulated it would cost the peer most of its time.
            with patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor.to(case.dtype)):
                optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    seconds = time.process_time() - started

    SingleGPUCheckpointer(output).save_checkpoint(drafter, optimizers, epoch=0)
    Path(output, "cost.json").write_text(json.dumps({"steps": len(steps), "seconds": seconds}))


if __name__ == "__main__":
    case_file, learning_rate, output = sys.argv[1:]
    request = json.loads(Path(case_file).read_text())
    train(Case(**request["case"]), request["steps"], learning_rate, output)
