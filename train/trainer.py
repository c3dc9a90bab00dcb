"""The training loop, the same on one device and on many, and for every method."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Self, cast

import torch
from torch import Tensor

from drafthead.data.context import RunContext
from drafthead.data.prepare import PreparedData
from drafthead.errors import CheckError
from drafthead.eval.acceptance.replay import Rounds, replay
from drafthead.eval.acceptance.statistics import summarize
from drafthead.models import ranks
from drafthead.models.batch import Batch
from drafthead.models.device import upload
from drafthead.models.drafters.checkpoint import Drift
from drafthead.models.drafters.draft_model import DraftModel
from drafthead.models.target.lora import add_lora
from drafthead.progress import Progress
from drafthead.signals import Stopped, stopping_later
from drafthead.train.checkpoints import Checkpoints, Position
from drafthead.train.dataloader import Source, one_ahead, with_noise
from drafthead.train.initialize import new_drafter
from drafthead.train.joint import JointSource
from drafthead.train.loss import Objective
from drafthead.train.optimizer import Optimizer
from drafthead.train.sampler import deal, learning_rate, micro_batch_tokens, plan_steps
from drafthead.train.throughput import Meter
from drafthead.train.tracking import Tracking

# A deeper draft counts only when those before it are accepted, so it weighs less.
DEPTH_DECAY = 0.8


class Trainer:
    """It may put an adapter on the target: leaving the `with` block takes that off."""

    def __init__(self, plan: RunContext, data: PreparedData, checkpoints: Checkpoints, tracking: Tracking) -> None:
        recipe = plan.recipe.with_method_defaults()
        self.settings, self.depth = recipe.train, recipe.drafter.depth
        self.unroll_depth = recipe.train.unroll_depth or self.depth
        self.data, self.checkpoints, self.tracking = data, checkpoints, tracking
        self.accelerator = tracking.accelerator
        self.lengths, self.at_once = data.train.lengths, micro_batch_tokens(self.settings, self.accelerator.device)
        self.steps = plan_steps(self.lengths, self.settings)
        self.drafter, taught = new_drafter(recipe, plan, data.train)
        self._lora = self.settings.lora and add_lora(cast(DraftModel, self.drafter).lm, self.settings.lora)
        self.source = JointSource(data, recipe) if self.settings.joint else Source(data)
        objective = Objective(self.drafter, self.source, plan.target.ends.teacher, taught, self.settings)
        optimizer = Optimizer(self.drafter, self.source.parameters(), self.settings)
        # Each weight stays where it is: under a device map, an adapter's lie beside their layers.
        self.objective, self.optimizer = self.accelerator.prepare(objective, optimizer, device_placement=[False, False])
        self.weights, self.position = objective.trained_state(), Position()
        self._unwrapped, self._held = objective, ExitStack()
        self._meter = Meter(plan, objective, self.unroll_depth, live=not data.train.cached)

    def __enter__(self) -> Self:
        self._held.callback(self.accelerator.free_memory)  # it would keep the optimiser, and through it the target
        self._held.callback(self.source.release)
        self._held.callback(self.checkpoints.close)
        self._held.enter_context(self._unwrapped.tuned())
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def run(self, progress: Progress) -> Position:
        """Train to the last step, and leave the best checkpoint's weights in the drafter and the source."""
        position = self.position = self.checkpoints.resume(self.weights, self.optimizer)
        total = len(self.steps)
        self.tracking.begin_training(self.checkpoints.manifest()["id"], position.step)
        if position.step:
            progress.note(f"Resuming after step {position.step} of {total}.")
            if position.best_acceptance_length is None and position.best_step == position.step:
                self._validate()
        seen = sum(self.lengths[index] for step in self.steps[: position.step] for index in step)
        groups = (indices for step in self.steps[position.step :] for indices, _ in self._own(step))
        batches = self._held.enter_context(closing(self.source.batches(groups, self.unroll_depth)))
        labels = self._held.enter_context(closing(one_ahead(self._count_labels, self.steps[position.step :])))
        acceptance = position.best_acceptance_length
        with progress.task("Training", total, position.step) as advance, stopping_later() as pending:
            for documents in self.steps[position.step :]:
                position.step += 1
                rate = learning_rate(position.step, total, self.settings)
                metrics = self._train_step(documents, batches, next(labels), rate)
                self.checkpoints.raise_if_failed()
                seen += sum(self.lengths[index] for index in documents)
                saving = position.step % self.settings.save_every == 0 or position.step == total
                position.has_learnt |= metrics["loss/depth_1"] != 0
                if saving and not position.has_learnt:
                    raise _nothing_learnt(position.step)
                if saving:
                    metrics |= self._validate()
                    acceptance = metrics.get("validation/acceptance_length")
                if saving or position.step % self.settings.log_every == 0 or position.step == 1:
                    self.tracking.log({"step": position.step, **metrics, "tokens": seen})
                stop = max(ranks.gather([pending.number]))  # a signal may reach only one rank
                if saving or stop:
                    self._save()
                if stop or position.step == total:
                    self.checkpoints.wait()
                    ranks.wait()
                if stop:
                    raise Stopped(stop, f"Step {position.step} of {total} is saved")
                speed, shown = metrics["tokens_per_second"], f"{acceptance:.2f}" if acceptance else "-"
                advance(1, f"{speed:,.0f} tokens/s, loss {metrics['loss']:.2f}, acceptance {shown}")
            if stop := max(ranks.gather([pending.number])):  # during the last save
                raise Stopped(stop, "The last step is saved")
        self.checkpoints.load_weights(self.weights, position.best_step)
        if self._lora:
            self._lora.merge_and_unload()
        return position

    def supervised_tokens(self, steps: int) -> int:
        """The reply tokens that the first steps train on, each counted once."""
        indices = {index for step in self.steps[:steps] for index in step}
        return sum(int(found.supervised.sum()) for index, found in enumerate(self.data.train) if index in indices)

    def _own(self, documents: Sequence[int]) -> list[tuple[list[int], bool]]:
        """This rank's micro-batches of a step, and whether each counts.

        A rank with nothing to do must still join the others: it runs a stand-in that counts for nothing.
        """
        dealt = deal(documents, self.lengths, ranks.count(), self.at_once)[ranks.index()]
        return [(own or [min(documents, key=self.lengths.__getitem__)], bool(own)) for own in dealt]

    def _count_labels(self, documents: Sequence[int]) -> Tensor:
        """Return how many rows of a step have a label at each depth, and at least one."""
        counts = [self.data.train[index].valid(self.unroll_depth).sum(0) for index in documents]
        return torch.stack(counts).sum(0).clamp(min=1)

    def _train_step(
        self, documents: Sequence[int], batches: Iterator[Batch], rows: Tensor, rate: float
    ) -> dict[str, float]:
        """The host reads from the device once, when all of the step's work has been handed over."""
        accelerator, depth, step, started = self.accelerator, self.unroll_depth, self.position.step, time.perf_counter()
        # Each depth is divided by its rows in the whole step, so how the step is cut up changes nothing.
        weights = DEPTH_DECAY ** torch.arange(depth)
        scales = torch.cat([weights / weights.sum() / rows, 1 / rows[:1]])  # the last is for the source's own loss
        # Ranks average their gradients, and these are shares of one sum.
        own_scales = upload(scales * accelerator.num_processes, accelerator.device)
        own, sums = self._own(documents), torch.zeros_like(own_scales)
        for i, ((indices, counts), batch) in enumerate(zip(own, batches, strict=False), 1):
            seeds = [(self.settings.seed, step, index) for index in indices]
            noisy = with_noise(batch, self.settings.feature_noise or 0, seeds)
            pieces = list(zip(*map(self._unwrapped.pieces, (batch, noisy)), strict=True))
            for j, (piece, noisy_piece) in enumerate(pieces, 1):
                with nullcontext() if (i, j) == (len(own), len(pieces)) else accelerator.no_sync(self.objective):
                    loss, piece_sums = self.objective(piece, own_scales * counts, noisy_piece, step / len(self.steps))
                    accelerator.backward(loss)
                sums += piece_sums * counts
        norm = accelerator.clip_grad_norm_(self.objective.parameters(), self.settings.clip)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["relative_rate"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        sums, norm = torch.cat([accelerator.reduce(sums, "sum"), norm.to(sums)[None]]).cpu().split(depth + 1)
        metrics = {"loss": float((sums * scales).sum()), "gradient_norm": float(norm), "learning_rate": rate}
        if not math.isfinite(metrics["loss"] + metrics["gradient_norm"]):
            self.source.require_finite_features(documents)  # they reach the loss, so this one check covers them
            raise _not_finite("The loss or its gradient is", step)
        metrics |= {f"loss/depth_{k}": value for k, value in enumerate((sums[:-1] / rows).tolist(), 1)}
        metrics |= {"loss/target": float(sums[-1] * scales[-1])} if self.settings.joint else {}
        lengths = [self.lengths[index] for index in documents]
        return metrics | self._meter.add(lengths, int(rows[0]), time.perf_counter() - started)

    def validation_rounds(self) -> list[Rounds]:
        """Of each validation document, on every rank."""
        batches = self.source.validation(self.depth, self.at_once)
        # Validation is too short to repay compiling for it.
        with torch.compiler.set_stance("force_eager") if self.settings.compile else nullcontext():
            return ranks.gather(found for batch in batches for found in replay(self.drafter, batch))

    def _validate(self) -> dict[str, float]:
        """Make this step the best if it is, and return its metrics."""
        position = self.position
        if not self.data.validation:
            position.best_step = position.step
            return {}
        found, drift = summarize(self.validation_rounds(), self.depth), self.source.drift()
        best = position.best_acceptance_length
        merit = self._merit(position.step, drift, found.acceptance_length)
        if best is None or merit >= self._merit(position.best_step, position.best_drift, best):
            position.best_step, position.best_drift = position.step, drift
            position.best_acceptance_length = found.acceptance_length
        metrics = {"acceptance_length": found.acceptance_length}
        metrics |= {f"depth_{k}": rate for k, rate in enumerate(found.per_depth, 1)}
        metrics |= drift.model_dump(include={"kl", "top1_agreement"}) if drift else {}
        return {f"validation/{name}": value for name, value in metrics.items()}

    def _merit(self, step: int, drift: Drift | None, acceptance_length: float) -> tuple[bool, bool, float]:
        """A target that has degenerated is easy to predict, so staying within the limit comes before acceptance."""
        return self.source.is_whole(step / len(self.steps)), drift is None or drift.within_limit, acceptance_length

    def _save(self) -> None:
        finite = [weight.isfinite().all().to(self.accelerator.device) for weight in self.weights.values()]
        if not torch.stack(finite).all():  # the loss shows it a step later
            raise _not_finite("The weights are", self.position.step)
        if ranks.is_first():
            self.checkpoints.save(self.position, self.weights, self.optimizer, self.settings.keep_checkpoints)
        ranks.wait()


def _nothing_learnt(step: int) -> CheckError:
    return CheckError(
        f"The loss was 0 in every step up to {step}, as no token to predict is in the draft vocabulary",
        "Raise drafter.vocab_size, with drafter.rebuild_vocabulary=true for a warm start, or give longer replies.",
    )


def _not_finite(what: str, step: int) -> CheckError:
    return CheckError(
        f"{what} not finite at step {step}; earlier checkpoints are kept",
        "Go on with train.precision=float32, or start again with a lower train.learning_rate and --force.",
    )
