"""Joint training: a LoRA adapter lets the target's states serve the heads better. That changes the target."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from drafthead.configs.schema import Recipe
from drafthead.configs.sections.train import DRIFT_LIMITS
from drafthead.data.prepare import PreparedData
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.errors import InputError
from drafthead.models import ranks
from drafthead.models.batch import Batch, Document, Features, pack
from drafthead.models.causal_lm import final_states, layers_of
from drafthead.models.drafters.checkpoint import Drift
from drafthead.models.parts import Part
from drafthead.models.target.lora import Adapter, add_lora
from drafthead.train.dataloader import Source
from drafthead.train.loss import chunk_rows

if TYPE_CHECKING:
    from peft import PeftModel


class JointSource(Source):
    """There is one copy of the target. The original's features are the cached ones, or those with the adapter off."""

    adapted: "PeftModel"

    def __init__(self, data: PreparedData, recipe: Recipe) -> None:
        super().__init__(data)
        assert recipe.train.joint
        if not data.validation:
            raise InputError(
                "train.joint measures its drift on validation prompts, and there are none", "Give more prompts."
            )
        self.recipe, self.settings, self.target = recipe, recipe.train.joint, data.train.target.whole()
        adapted = add_lora(self.target.model, self.settings)
        self.__dict__["adapted"] = adapted  # not a submodule: wrappers and checkpoints take the adapter alone
        trained = {name.replace(".", "/"): own for name, own in adapted.named_parameters() if own.requires_grad}
        self.adapter_weights = nn.ParameterDict(trained)
        self._compared: list[tuple[float, int, int]] = []  # KL, agreements and rows

    def original_target(self) -> AbstractContextManager[object]:
        return self.adapted.disable_adapter()

    def is_whole(self, done: float) -> bool:
        return done > (self.settings.heads_first or 0)

    def forward(self, batch: Batch, done: float) -> tuple[Batch, Tensor]:
        if not self.is_whole(done):
            # Distributed wrappers wait for a gradient of every weight, and a zero one moves nothing.
            return batch, 0 * torch.stack([weight.sum().to(batch.tokens.device) for weight in self.parameters()]).sum()
        final = final_states(self.target.model, batch)
        ramp = math.sin(math.pi * done / 2) if self.settings.recipe == "self_distillation" else 1
        # The heads' weight scales only the gradient that reaches the adapter: they learn as they would on their own.
        read = final.detach() + (self.settings.head_weight or 0) * ramp * (final - final.detach())
        return replace(batch, features=Features(read, {})), self._own_loss(batch, final)

    def _own_loss(self, batch: Batch, final: Tensor) -> Tensor:
        """KL from the original, or cross-entropy on the data's answers. Each chunk's logits are freed at once."""
        teacher, total = self.target.teacher, final.new_zeros(())
        gradient = torch.zeros_like(final)
        for rows in _reply_rows(batch).split(chunk_rows(final.device, len(teacher.weight))):
            states = final[rows].detach().requires_grad_()
            if self.settings.recipe == "self_distillation":
                loss = _divergence(teacher.logits(batch.features.final[rows]), teacher.logits(states))
            else:
                loss = nn.functional.cross_entropy(teacher.logits(states), batch.next_tokens[rows], reduction="sum")
            gradient[rows], total = torch.autograd.grad(loss, states)[0], total + loss.detach()
        return total + (gradient * (final - final.detach())).sum()

    def recomputable(self) -> list[Part]:
        return [(layer, "forward") for layer in layers_of("The target", self.target.model)]

    def validation(self, depth: int, batch_tokens: int) -> Iterator[Batch]:
        """The adapted target answers each first turn anew: on the original's text, a replay would not be exact."""
        target, data, self._compared = self.target, self.recipe.data, []
        writer = LocalGenerator(target, self.recipe.generation, data.seed, data.batch_size, taps=())
        stored = (self.data.validation[index] for index in ranks.share(range(len(self.data.validation))))
        prompts = [document.tokens[: document.supervised.int().argmax()].tolist() for document in stored]
        requests = [Request(prompt, min(data.max_new_tokens, data.max_length - len(prompt))) for prompt in prompts]
        for prompt, reply in zip(prompts, writer.write(requests), strict=True):
            assert reply.features is not None
            batch = pack([document := Document.of_reply(prompt, reply.tokens)], [reply.features], depth, target.device)
            with self.original_target():
                original = target.features(document.tokens, ()).final
            rows = torch.arange(len(prompt) - 1, len(original))
            for chunk in rows.split(chunk_rows(target.device, len(target.teacher.weight))):
                before, after = (target.teacher.logits(final[chunk]) for final in (original, batch.features.final))
                same = int((before.argmax(-1) == after.argmax(-1)).sum())
                self._compared.append((float(_divergence(before, after)), same, len(chunk)))
            yield batch

    def drift(self) -> Drift:
        divergence, same, rows = map(sum, zip(*ranks.gather(self._compared), strict=True))
        limits = self.settings.model_dump(include=DRIFT_LIMITS)
        return Drift(kl=max(divergence / rows, 0), top1_agreement=same / rows, tokens=rows, **limits)

    def adapter(self) -> Adapter:
        return Adapter.of(self.adapted)

    def release(self) -> None:
        self.adapted.unload()


def _reply_rows(batch: Batch) -> Tensor:
    """Those whose next token is part of a reply."""
    rows: Tensor = torch.cat([batch.anchors, batch.depth_rows[:, 0]]).unique()
    return rows


def _divergence(original: Tensor, adapted: Tensor) -> Tensor:
    return nn.functional.kl_div(adapted.log_softmax(-1), original.log_softmax(-1), reduction="sum", log_target=True)
