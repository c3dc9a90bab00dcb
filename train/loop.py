"""The training loop, the same on one device and on many, and for every method."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from accelerate.utils import gather_object

from drafthead.configs.schema import Recipe
from drafthead.data.prepare import PreparedData
from drafthead.errors import CheckError
from drafthead.eval.acceptance import Acceptance, summarize
from drafthead.eval.replay import replay
from drafthead.progress import Progress
from drafthead.train.checkpoints import Checkpoints, Position
from drafthead.train.loss import Objective
from drafthead.train.noise import with_noise
from drafthead.train.schedule import deal, fill, learning_rate, plan_steps
from drafthead.train.setup import new_drafter, new_optimizer
from drafthead.train.tracking import Tracking

# A deeper draft counts only when those before it are accepted, so it weighs less.
DEPTH_DECAY = 0.8


class Trainer:
    def __init__(self, recipe: Recipe, data: PreparedData, checkpoints: Checkpoints, tracking: Tracking) -> None:
        self.settings, self.depth = recipe.train, recipe.drafter.depth
        self.unroll_depth = recipe.train.unroll_depth or self.depth
        self.data, self.checkpoints, self.tracking = data, checkpoints, tracking
        self.accelerator = tracking.accelerator
        self.lengths = [len(document) for document in data.train.documents]
        self.steps = plan_steps(self.lengths, self.settings)
        self.drafter, taught = new_drafter(recipe, data.train)
        optimizer = new_optimizer(self.drafter, self.settings)
        self.position = checkpoints.resume(self.drafter, optimizer)
        objective = Objective(self.drafter, data.train.target.teacher, taught, self.settings)
        self.objective, self.optimizer = self.accelerator.prepare(objective, optimizer)

    def run(self, progress: Progress) -> Position:
        """Train to the last step, and leave the best checkpoint's weights in the drafter."""
        position, total = self.position, len(self.steps)
        self.tracking.begin_training(self.checkpoints.manifest()["id"], position.step)
        if position.step:
            progress.note(f"Resuming after step {position.step} of {total}.")
            if position.best_acceptance_length is None and (validation := self._validate()):
                position.best_acceptance_length = validation.acceptance_length
        seen = sum(self.lengths[index] for step in self.steps[: position.step] for index in step)
        seconds, seen_before, acceptance = 0.0, seen, position.best_acceptance_length
        with progress.task("Training", total, position.step) as advance:
            for documents in self.steps[position.step :]:
                position.step += 1
                started = time.perf_counter()
                metrics = self._train_step(documents, learning_rate(position.step, total, self.settings))
                seconds += time.perf_counter() - started
                seen += sum(self.lengths[index] for index in documents)
                speed = (seen - seen_before) / seconds
                saving = position.step % self.settings.save_every == 0 or position.step == total
                if saving and (validation := self._validate()):
                    acceptance = metrics["validation/acceptance_length"] = validation.acceptance_length
                    metrics |= {f"validation/depth_{k}": rate for k, rate in enumerate(validation.per_depth, 1)}
                if saving or position.step % self.settings.log_every == 0 or position.step == 1:
                    self.tracking.log({"step": position.step, **metrics, "tokens": seen, "tokens_per_second": speed})
                if saving:
                    self._save(acceptance)
                shown = f"{acceptance:.2f}" if acceptance else "-"
                advance(1, f"{speed:,.0f} tokens/s, loss {metrics['loss']:.2f}, acceptance {shown}")
        self.checkpoints.load_weights(self.drafter, position.best_step)
        return position

    def supervised_tokens(self, steps: int) -> int:
        """The reply tokens that the first steps train on, each counted once."""
        indices = {index for step in self.steps[:steps] for index in step}
        return sum(int(self.data.train.documents[index].supervised.sum()) for index in indices)

    def _train_step(self, documents: Sequence[int], rate: float) -> dict[str, float]:
        accelerator, corpus, depth = self.accelerator, self.data.train, self.unroll_depth
        # Each depth is divided by its rows in the whole step, so how the step is cut up changes nothing.
        rows = torch.stack([corpus.documents[index].valid(depth).sum(0) for index in documents]).sum(0)
        rows = rows.clamp(min=1).to(accelerator.device)
        weights = DEPTH_DECAY ** torch.arange(depth, device=accelerator.device)
        scales = weights / weights.sum() / rows
        dealt = deal(documents, self.lengths, accelerator.num_processes, self.settings.micro_batch_tokens)
        own, sums = dealt[accelerator.process_index], torch.zeros_like(scales)
        for i, micro_batch in enumerate(own):
            # A rank with nothing to do must still join the others: it runs a stand-in that counts for nothing.
            share = float(bool(micro_batch))
            indices = micro_batch or [min(documents, key=self.lengths.__getitem__)]
            batch, seeds = corpus.batch(indices, depth), [(self.settings.seed, self.position.step, i) for i in indices]
            noisy = with_noise(batch, self.settings.feature_noise or 0, seeds)
            with accelerator.no_sync(self.objective) if i < len(own) - 1 else nullcontext():
                # Ranks average their gradients, and these are shares of one sum.
                loss, batch_sums = self.objective(batch, scales * share * accelerator.num_processes, noisy)
                accelerator.backward(loss)
            sums += batch_sums * share
        sums = accelerator.reduce(sums, "sum")
        loss = float((sums * scales).sum())
        norm = float(accelerator.clip_grad_norm_(self.objective.parameters(), self.settings.clip))
        if not math.isfinite(loss + norm):
            raise CheckError(
                f"The loss or its gradient is not finite at step {self.position.step}; earlier checkpoints are kept",
                "Train again with a lower train.learning_rate, or with train.precision=float32.",
            )
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        by_depth = {f"loss/depth_{k}": value for k, value in enumerate((sums / rows).tolist(), 1)}
        return {"loss": loss, **by_depth, "gradient_norm": norm, "learning_rate": rate}

    def _validate(self) -> Acceptance | None:
        corpus, accelerator = self.data.validation, self.accelerator
        if not corpus.documents:
            return None
        lengths = [len(document) for document in corpus.documents]
        own = range(accelerator.process_index, len(lengths), accelerator.num_processes)
        batches = (corpus.batch(group, self.depth) for group in fill(own, lengths, self.settings.micro_batch_tokens))
        self.drafter.eval()
        rounds = [found for batch in batches for found in replay(self.drafter, batch)]
        self.drafter.train()
        return summarize(gather_object(rounds), self.depth)

    def _save(self, acceptance: float | None) -> None:
        position = self.position
        if acceptance is None or acceptance >= (position.best_acceptance_length or 0):
            position.best_step, position.best_acceptance_length = position.step, acceptance
        if self.accelerator.is_main_process:
            self.checkpoints.save(position, self.drafter, self.optimizer)
        self.accelerator.wait_for_everyone()
