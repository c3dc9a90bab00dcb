"""Train speculators' EAGLE-3 by its default recipe, on given steps. Usage: train_speculators.py CASE.json RATE OUTPUT

Its own trainer needs a GPU, so this loop calls its model, optimisers, schedule and checkpointer as that does.
"""

import json
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch
from speculators.train.checkpointer import SingleGPUCheckpointer
from speculators.train.optimizers import build_optimizers
from step_speculators import joined, new_drafter, row_of
from transformers import get_linear_schedule_with_warmup
from worker import Case


def train(case, steps, rate, output):
    """Train on each step's documents at this learning rate, and save the drafter and what it cost."""
    torch.manual_seed(0)
    drafter, args, options = new_drafter(case, f"--lr {rate}")
    tensors = case.tensors
    before_norm = tensors["final"] / case.target_weight("model.norm")
    columns = tensors["tokens"], tensors["supervised"], tensors["taps"], before_norm
    documents = zip(*(column.split(tensors["lengths"].tolist()) for column in columns), strict=True)
    rows = [row_of(*document) for document in documents]
    optimizers = build_optimizers(drafter, args)
    schedules = [get_linear_schedule_with_warmup(optimizer, len(steps) // 100, len(steps)) for optimizer in optimizers]
    started = time.process_time()
    for step in steps:
        # A document at a time is faster on a CPU. Weighted by its supervised tokens, it gives the packed row's loss.
        supervised = sum(int(rows[index]["loss_mask"].sum()) for index in step)
        for index in step:
            with case.autocast():
                loss = drafter(**joined([rows[index]]), **options)[1]
            (loss * rows[index]["loss_mask"].sum() / supervised).backward()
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
    request = json.loads(Path(sys.argv[1]).read_text())
    train(Case(**request["case"]), request["steps"], *sys.argv[2:])
