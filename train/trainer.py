"""The training loop. It is the same on one device and on many, and for every method."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import NamedTuple, Self, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor

from drafthead.data.context import RunContext
from drafthead.data.prepare import PreparedData
from drafthead.errors import CheckError, InputError
from drafthead.eval.acceptance.statistics import round_counts, summarize
from drafthead.models import ranks
from drafthead.models.batch import Batch
from drafthead.models.device import upload
from drafthead.models.drafters.checkpoint import Drift, TrainedDrafter, stored_config
from drafthead.models.drafters.stored_weights import CheckpointLayout
from drafthead.models.target.lora import add_lora
from drafthead.progress import SILENT, Progress
from drafthead.signals import Stopped, stopping_later
from drafthead.train.checkpoints import Checkpoints, Description, TrainingPosition
from drafthead.train.dataloader import loaded_ahead, training_batches, with_noise
from drafthead.train.initialize import initial_drafter
from drafthead.train.joint import JointTarget
from drafthead.train.loss import Objective
from drafthead.train.optimizer import Optimizer, set_learning_rate, set_momentum
from drafthead.train.record import Recorder, Score
from drafthead.train.sampler import micro_batch_tokens, plan_steps, split_into_micro_batches
from drafthead.train.schedule import Schedule
from drafthead.train.sharded_tensors import local_part, whole
from drafthead.train.sharding import DrafterSharding
from drafthead.train.target import TrainingTarget
from drafthead.train.throughput import ThroughputMeter
from drafthead.train.tracking import Tracking
from drafthead.train.validation import Validation, validate

Result = TypeVar("Result")
Metrics = dict[str, float]


class MicroBatch(NamedTuple):
    """The documents that one rank runs at once."""

    documents: list[int]
    is_filler: bool  # it runs only because the other ranks wait for this one, and adds nothing to the loss


class Piece(NamedTuple):
    """The part of a micro-batch that takes one forward and backward pass."""

    batch: Batch
    noisy_batch: Batch
    is_filler: bool  # it adds nothing to the loss


class Trainer:
    """Trains one drafter on prepared data, with validation, checkpoints and logging.

    Use it in a `with` block. Leaving the block frees the optimizer, and takes any trained adapter off the target.
    """

    def __init__(
        self,
        context: RunContext,
        data: PreparedData,
        accelerator: Accelerator,
        checkpoints: Checkpoints,
        tracking: Tracking,
        shards_drafter: bool = False,
        progress: Progress = SILENT,
    ) -> None:
        """Set the training up. With `shards_drafter`, `drafter` has its weights again only once `run` has ended."""
        recipe = context.recipe.with_method_defaults()
        self.data = data
        self.accelerator = accelerator
        self.checkpoints = checkpoints
        self.tracking = tracking
        self.settings = recipe.train
        self.depth = recipe.drafter.depth
        self.unroll_depth = recipe.train.unroll_depth or self.depth
        self.micro_batch_tokens = micro_batch_tokens(self.settings, accelerator.device)
        self.lengths = data.train.lengths
        self.steps = plan_steps(self.lengths, self.settings)
        self.schedule = Schedule(self.settings, len(self.steps), checkpoints.extensions())
        self.position = TrainingPosition()
        self.recorder = Recorder(context, data, self.steps)
        self._latest_score = Score(step=0)

        # A checkpoint would replace the fitted weights, and a short training is not worth a longer fit.
        fitting_budget = 0 if checkpoints.saved() else sum(map(self._count_tokens, self.steps))
        self.drafter, loss_vocab = initial_drafter(
            recipe, context, data.train, fitting_budget=fitting_budget, progress=progress
        )
        self._drafter_lora = add_lora(self.drafter.lora_model(), self.settings.lora) if self.settings.lora else None
        self.target = JointTarget(data, recipe) if self.settings.joint else TrainingTarget(data)
        self.objective = Objective(
            self.drafter, self.target, context.target.embed_head.teacher, loss_vocab, self.settings
        )
        self._meter = ThroughputMeter(context, self.objective, self.unroll_depth, data.hidden_states.runs_target)
        self._sharding = DrafterSharding(self.objective) if shards_drafter else None
        self.optimizer = Optimizer(
            self.objective.drafter, self.target.parameters(), self.settings, is_warm_start=bool(recipe.drafter.init)
        )
        self.distributed_objective = self.objective
        if not self._sharding:
            # Each weight stays where it is: under a device map, those of an adapter lie beside their layers.
            self.distributed_objective, self.optimizer = accelerator.prepare(
                self.objective, self.optimizer, device_placement=[False, False]
            )
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.callback(self.accelerator.free_memory)  # it would keep the optimizer, and through it the target
        self._cleanup.callback(self.target.restore)
        self._cleanup.callback(self.checkpoints.close)
        self._cleanup.enter_context(self.objective.compiled_or_recomputed())
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def run(self, progress: Progress) -> TrainingPosition:
        """Train from the latest checkpoint to the last step, and then load the best checkpoint's weights.

        After SIGTERM or Ctrl-C, it finishes and saves the current step, and raises `Stopped`.
        """
        self._resume(progress)
        position = self.position
        total_steps = len(self.steps)
        remaining_steps = range(position.step + 1, total_steps + 1)
        batches, label_counts = self._start_loading(remaining_steps)
        tokens_seen = sum(self._count_tokens(documents) for documents in self.steps[: position.step])
        acceptance_length = position.best_acceptance_length

        with progress.task("Training", total_steps, position.step) as advance, stopping_later() as pending_signal:
            for step in remaining_steps:
                position.step = step
                documents = self._documents_of(step)
                is_checkpoint = step % self.settings.save_every == 0 or step == total_steps
                is_logged = is_checkpoint or step % self.settings.log_every == 0 or step == 1
                metrics = self._train_step(documents, batches, next(label_counts), is_logged)
                self.checkpoints.raise_if_failed()
                tokens_seen += self._count_tokens(documents)
                # A drafter that starts out perfect has no loss either, but it has hits.
                if metrics["loss/depth_1"] != 0 or metrics.get("accuracy/depth_1"):
                    position.has_learnt = True

                if is_checkpoint:
                    self._require_learning()
                    metrics |= self._validate()
                    acceptance_length = metrics.get("validation/acceptance_length")
                if is_logged:
                    self.tracking.log({"step": step, **metrics, "tokens": tokens_seen})

                stop_signal = _signal_of_any_rank(pending_signal.number)
                if is_checkpoint or stop_signal:
                    self._save(wait=bool(stop_signal) or step == total_steps)
                if stop_signal:
                    raise Stopped(stop_signal, f"Step {step} of {total_steps} is saved")
                advance(1, _status_line(metrics, acceptance_length))

            if stop_signal := _signal_of_any_rank(pending_signal.number):  # it came during the last save
                raise Stopped(stop_signal, "The last step is saved")

        self.checkpoints.load_weights(self.objective.trained_state(), position.best_step)
        if self._sharding:
            ranks.wait()  # reading may take one rank longer than a gather would wait for it
            self._sharding.gather()
            self._sharding = None
        if self._drafter_lora:
            self._drafter_lora.merge_and_unload()
        return position

    def result(self) -> TrainedDrafter:
        """Return the best checkpoint's drafter with the record of how it was made, once `run` has ended."""
        position = self.position
        best = Score(position.best_step, position.best_acceptance_length, position.best_drift)
        adapter = self.target.adapter()
        record = self.recorder.record(self.checkpoints.manifest(), position.step, best, adapter)
        return TrainedDrafter(self.drafter, record, adapter)

    def validation(self) -> Validation:
        """Validate the current weights. All ranks must call this, and all get the result."""

        def local_validation() -> Validation:
            with self._sharding.gathered() if self._sharding else nullcontext():
                return validate(self.objective, self.target.validation_batches(self.depth, self.micro_batch_tokens))

        # Validation is too short to repay compiling for it.
        with torch.compiler.set_stance("force_eager") if self.settings.compile else nullcontext():
            return self._fetch(local_validation, self.position.step, is_validation=True).of_all_ranks()

    def _fetch(self, work: Callable[[], Result], steps_done: int, is_validation: bool = False) -> Result:
        """Do work that fetches hidden states. If their server fails on any rank, save the training before raising."""
        if not self.data.hidden_states.is_remote:
            return work()
        try:
            return ranks.failing_together(work)
        except InputError:
            self.position.step = steps_done
            self.position.awaits_validation = is_validation
            if steps_done:
                self._save(wait=True)
            raise

    def _resume(self, progress: Progress) -> None:
        position = self.checkpoints.resume(self.objective.trained_state(), self.optimizer)
        self.position = position
        if ranks.is_first():
            self.checkpoints.save_frozen(self.objective.frozen_state())
        self.tracking.begin_training(self.checkpoints.manifest()["id"], position.step)
        if position.step == 0:
            return
        progress.note(f"Resuming after step {position.step} of {len(self.steps)}.")
        # If the best checkpoint has been deleted, `Checkpoints.resume` names this one the best, but knows no score.
        lacks_score = position.best_step == position.step and position.best_acceptance_length is None
        if lacks_score or position.awaits_validation:
            self._validate()
            position.awaits_validation = False

    def _start_loading(self, steps: range) -> tuple[Iterator[Batch], Iterator[Tensor]]:
        """Return this rank's batches for these steps, and each step's label counts. Both are read ahead."""
        batches = training_batches(self.data.train, self.target, self._local_documents(steps), self.unroll_depth)
        label_counts = loaded_ahead(self._count_labels, steps)
        self._cleanup.enter_context(closing(batches))
        self._cleanup.enter_context(closing(label_counts))
        self._cleanup.callback(self.data.hidden_states.close)  # first, as closing the batches waits for their threads
        return batches, label_counts

    def _documents_of(self, step: int) -> list[int]:
        return self.steps[step - 1]  # steps are counted from 1

    def _local_documents(self, steps: range) -> Iterator[list[int]]:
        for step in steps:
            for micro_batch in self._micro_batches(self._documents_of(step)):
                yield micro_batch.documents

    def _micro_batches(self, documents: Sequence[int]) -> list[MicroBatch]:
        """Return this rank's micro-batches of a step. In place of an empty one, it runs the shortest document."""
        by_rank = split_into_micro_batches(documents, self.lengths, ranks.count(), self.micro_batch_tokens)
        filler = MicroBatch([min(documents, key=lambda index: self.lengths[index])], is_filler=True)
        return [MicroBatch(indices, is_filler=False) if indices else filler for indices in by_rank[ranks.index()]]

    def _count_tokens(self, documents: Sequence[int]) -> int:
        return sum(self.lengths[index] for index in documents)

    def _count_labels(self, step: int) -> Tensor:
        """Return how many anchors of a step have a label at each depth, but at least 1, as the loss divides by it."""
        counts = [
            self.objective.count_labels(self.data.train[index], self.unroll_depth, self._document_seed(step, index))
            for index in self._documents_of(step)
        ]
        return torch.stack(counts).sum(0).clamp(min=1)

    def _document_seed(self, step: int, index: int) -> tuple[int, int, int]:
        """Return the seed of a document's sampled anchors and noise, whichever rank or micro-batch it lands in."""
        return self.settings.seed, step, index

    def _train_step(
        self, documents: Sequence[int], batches: Iterator[Batch], label_counts: Tensor, with_accuracy: bool
    ) -> Metrics:
        """Make one optimizer step, and return its metrics. The accuracy costs one more pass over the logits."""
        started = time.perf_counter()
        loss_scales = self._loss_scales(label_counts)
        hits = torch.zeros(self.unroll_depth, device=self.accelerator.device)
        self.objective.hits = hits if with_accuracy else None
        try:
            loss_sums = self._accumulate_gradients(documents, batches, loss_scales)
        finally:
            self.objective.hits = None
        gradient_norm = whole(self.accelerator.clip_grad_norm_(self.objective.parameters(), self.settings.clip))
        rate = self.schedule.learning_rate(self.position.step)
        set_learning_rate(self.optimizer, rate)
        set_momentum(self.optimizer, self.position.step)
        self.optimizer.step()
        self.optimizer.zero_grad()

        # The step's only wait for the device: one copy brings all figures to the host.
        sums = self.accelerator.reduce(torch.cat([loss_sums, hits]), "sum")
        on_host = torch.cat([sums, gradient_norm.to(sums)[None]]).cpu()
        loss_sums, hits, gradient_norm = on_host.split([len(loss_sums), len(hits), 1])
        depth_sums, target_sum = loss_sums.split([self.unroll_depth, 1])
        metrics = {
            "loss": float((loss_sums * loss_scales).sum()),
            "gradient_norm": float(gradient_norm),
            "learning_rate": rate,
        }
        if not math.isfinite(metrics["loss"] + metrics["gradient_norm"]):
            self.target.require_finite_hidden_states(documents)  # they reach the loss, so this check covers them too
            raise _not_finite_error("The loss or its gradient is", self.position.step)
        metrics |= _by_depth("loss", (depth_sums / label_counts).tolist())
        if with_accuracy:
            metrics |= _by_depth("accuracy", (hits / label_counts).tolist())
        if self.settings.joint:
            metrics["loss/target"] = float(target_sum * loss_scales[-1])
        self._meter.add_step(
            lengths=[self.lengths[index] for index in documents],
            num_anchors=int(label_counts[0]),
            seconds=time.perf_counter() - started,
        )
        return metrics | self._meter.metrics()

    def _loss_scales(self, label_counts: Tensor) -> Tensor:
        """Return the factor of each summed loss in the step's loss: one for each depth, and then the target's.

        Each sum is divided by its labels in the whole step, so it does not matter how the step is cut up.
        """
        depth_weights = self.drafter.depth_weights(self.unroll_depth)
        depth_scales = depth_weights / depth_weights.sum() / label_counts
        target_scale = 1 / label_counts[:1]
        return torch.cat([depth_scales, target_scale])

    def _accumulate_gradients(self, documents: Sequence[int], batches: Iterator[Batch], loss_scales: Tensor) -> Tensor:
        """Run this rank's share of a step forward and backward, and return its summed losses on the device."""
        accelerator = self.accelerator
        fraction_done = self.schedule.fraction_done(self.position.step)
        # The ranks' gradients are averaged, but they are shares of one sum.
        scales = upload(loss_scales * accelerator.num_processes, accelerator.device)
        loss_sums = torch.zeros_like(scales)
        micro_batches = self._micro_batches(documents)
        for batch_number, micro_batch in enumerate(micro_batches, start=1):
            pieces = self._pieces(self._fetch(lambda: next(batches), self.position.step - 1), micro_batch)
            for piece_number, (piece, noisy_piece, is_filler) in enumerate(pieces, start=1):
                weight = 0 if is_filler else 1
                # Unless the drafter is sharded, the ranks exchange gradients only in the step's last backward pass.
                is_last = batch_number == len(micro_batches) and piece_number == len(pieces)
                with nullcontext() if is_last else accelerator.no_sync(self.distributed_objective):
                    loss, piece_sums = self.distributed_objective(piece, scales * weight, noisy_piece, fraction_done)
                    accelerator.backward(loss)
                loss_sums += piece_sums * weight
        return loss_sums

    def _pieces(self, batch: Batch, micro_batch: MicroBatch) -> list[Piece]:
        """Sample a micro-batch's anchors, and cut it into forward passes."""
        seeds = [self._document_seed(self.position.step, index) for index in micro_batch.documents]
        batch = self.objective.with_sampled_anchors(batch, seeds)
        noisy_batch = with_noise(batch, self.settings.feature_noise or 0, seeds)
        pairs = zip(self.objective.pieces(batch), self.objective.pieces(noisy_batch), strict=True)
        pieces = [Piece(piece, noisy_piece, micro_batch.is_filler) for piece, noisy_piece in pairs]
        if self._sharding:  # every pass gathers weights from all ranks, so all must make as many
            num_fillers = max(ranks.gather([len(pieces)])) - len(pieces)
            pieces += [pieces[0]._replace(is_filler=True)] * num_fillers
        return pieces

    def _require_learning(self) -> None:
        if not self.position.has_learnt:
            raise CheckError(
                f"The loss was 0 in every step up to {self.position.step}, "
                "as no token to predict is in the draft vocabulary",
                "Raise drafter.vocab_size, with drafter.rebuild_vocabulary=true for a warm start, "
                "or give longer replies.",
            )

    def _validate(self) -> Metrics:
        """Validate the current weights, record this step as the best if it is, and return the metrics."""
        position = self.position
        if not self.data.validation:
            position.best_step = position.step
            return {}
        validation = self.validation()
        acceptance = summarize(validation.rounds, self.depth)
        drift = self.target.drift()
        self._latest_score = Score(position.step, acceptance.acceptance_length, drift)
        if self._is_best_so_far(acceptance.acceptance_length, drift):
            position.best_step = position.step
            position.best_drift = drift
            position.best_counts = round_counts(validation.rounds)
            position.best_acceptance_length = acceptance.acceptance_length
        metrics = {
            "validation/acceptance_length": acceptance.acceptance_length,
            "validation/best_acceptance_length": position.best_acceptance_length or acceptance.acceptance_length,
            "validation/loss": validation.loss(self.drafter.depth_weights(min(self.unroll_depth, self.depth))),
            **_by_depth("validation", acceptance.per_depth),
        }
        if drift:
            metrics["validation/kl"] = drift.kl
            metrics["validation/top1_agreement"] = drift.top1_agreement
        return metrics

    def _is_best_so_far(self, acceptance_length: float, drift: Drift | None) -> bool:
        position = self.position
        if position.best_acceptance_length is None:
            return True
        best = self._sort_key(position.best_step, position.best_acceptance_length, position.best_drift)
        return self._sort_key(position.step, acceptance_length, drift) >= best

    def _sort_key(self, step: int, acceptance_length: float, drift: Drift | None) -> tuple[bool, bool, float]:
        """Return what checkpoints are ranked by, the most important first.

        A target that has degenerated is easy to predict, so staying within the limit of drift comes before acceptance.
        """
        trains_all_weights = self.target.trains_all_weights(self.schedule.fraction_done(step))
        is_within_limit = drift is None or drift.within_limit
        return trains_all_weights, is_within_limit, acceptance_length

    def _save(self, wait: bool) -> None:
        """Start writing a checkpoint of this step. With `wait`, return only once it is on the disk."""
        # The loss would show weights that are not finite only a step later, when they had replaced a good checkpoint.
        weights = self.objective.trained_state()
        are_finite = [local_part(weight).isfinite().all().to(self.accelerator.device) for weight in weights.values()]
        if not all(ranks.gather([bool(torch.stack(are_finite).all())])):
            raise _not_finite_error("The weights are", self.position.step)
        description = self._description() if ranks.is_first() else None
        self.checkpoints.save(self.position, weights, self.optimizer, description, self.settings.keep_checkpoints)
        if wait:
            self.checkpoints.wait()
        ranks.wait()

    def _description(self) -> Description | None:
        """Return what makes this step's checkpoint a drafter, or None if its target's drift is unknown."""
        step = self.position.step
        score = self._latest_score if self._latest_score.step == step else Score(step)
        if self.settings.joint and score.drift is None:
            return None
        adapter = self.target.adapter()
        record = self.recorder.record(self.checkpoints.manifest(), step, score, adapter)
        layout = CheckpointLayout(lacks_frozen_weights=bool(self.objective.frozen_state()), lora=self.settings.lora)
        return Description(stored_config(self.drafter, record, layout), self.data.history.as_json(), adapter)


def _by_depth(prefix: str, values: Sequence[float]) -> Metrics:
    return {f"{prefix}/depth_{depth}": value for depth, value in enumerate(values, start=1)}


def _signal_of_any_rank(local_signal: int) -> int:
    """Return the number of a signal that any rank has received, or 0. A signal may reach only one of them."""
    return max(ranks.gather([local_signal]))


def _status_line(metrics: Metrics, acceptance_length: float | None) -> str:
    acceptance = f"{acceptance_length:.2f}" if acceptance_length else "-"
    return f"{metrics['tokens_per_second']:,.0f} tokens/s, loss {metrics['loss']:.2f}, acceptance {acceptance}"


def _not_finite_error(subject: str, step: int) -> CheckError:
    return CheckError(
        f"{subject} not finite at step {step}; earlier checkpoints are kept",
        "Go on with train.precision=float32, or start again with a lower train.learning_rate and --force.",
    )
