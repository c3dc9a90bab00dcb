"""A norm and an MLP that compute what the usual ones do, and keep less for the backward pass.

torch.compile chooses for itself what to keep, so it is given the usual ones.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP

from drafthead.models.parts import recomputed


class LeanMLP(LlamaMLP):
    """An MLP that saves two intermediate activations for the backward pass, where `LlamaMLP` saves four."""

    def forward(self, inputs: Tensor) -> Tensor:
        # No matrix product is formed twice: recomputing stops once it has the input of the last one.
        gate_and_project = recomputed(self._gate_and_project) if _is_eager_training() else self._gate_and_project
        output: Tensor = gate_and_project(self.gate_proj(inputs), self.up_proj(inputs))
        return output

    def _gate_and_project(self, gates: Tensor, values: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.act_fn(gates) * values)
        return output


class LeanRMSNorm(nn.RMSNorm):
    """A norm that saves only its input and one scale for each vector. torch's does that only on a GPU."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not (_is_eager_training() and inputs.is_cpu and inputs.dtype == torch.float32):
            return super().forward(inputs)
        vectors = inputs.flatten(0, -2)
        normed: Tensor = _RMSNorm.apply(vectors, self.weight, self.eps)  # type: ignore[no-untyped-call]
        return normed.view(inputs.shape)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        mean_squares = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square() / len(weight)
        scales: Tensor = torch.rsqrt(mean_squares + epsilon)
        ctx.save_for_backward(vectors, weight, scales)
        return (vectors * scales).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        vectors, weight, scales = ctx.saved_tensors
        (gradients,) = output_gradients
        products = gradients * vectors
        weight_gradient = scales[:, 0] @ products
        # A vector that grows along itself is scaled back, so that part of the gradient is taken out.
        along_itself = (products @ weight)[:, None] * scales.square() / len(weight)
        vector_gradients = torch.mul(gradients, weight, out=products).addcmul_(vectors, along_itself, value=-1)
        return vector_gradients.mul_(scales), weight_gradient, None


def _is_eager_training() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()
