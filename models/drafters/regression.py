"""The linear algebra by which first weights are fitted to data.

Products are formed in float32. Systems are solved in float64, so that a result hardly depends on the number of threads.
"""

import torch
from torch import Tensor


class Regression:
    """A linear least-squares problem whose rows come in batches."""

    def __init__(self, num_inputs: int, num_outputs: int, device: torch.device) -> None:
        self.num_rows = 0
        self.moments = torch.zeros(num_inputs, num_inputs, device=device)
        self.products = torch.zeros(num_inputs, num_outputs, device=device)

    def add(self, inputs: Tensor, outputs: Tensor) -> None:
        """Add these rows."""
        self.num_rows += len(inputs)
        self.moments.addmm_(inputs.T, inputs)
        self.products.addmm_(inputs.T, outputs)

    def mean_moments(self) -> Tensor:
        """Return the mean outer product of the inputs."""
        return self.moments / max(1, self.num_rows)

    def solve(self, ridge: float) -> Tensor:
        """Return the weight [outputs, inputs]. The penalty is `ridge` times the mean square of an input."""
        moments = _precise(self.moments)
        moments.diagonal().add_(ridge * moments.diagonal().mean() + 1e-6)
        weight: Tensor = torch.linalg.solve(moments, _precise(self.products))
        return weight.T.float().to(self.moments.device)


def ridge_regression(inputs: Tensor, outputs: Tensor, ridge: float) -> Tensor:
    """Return the weight [outputs, inputs] of the linear map between these rows, by ridge regression."""
    regression = Regression(inputs.shape[1], outputs.shape[1], inputs.device)
    regression.add(inputs, outputs)
    return regression.solve(ridge)


def matrix_power(moments: Tensor, exponent: float, floor: float) -> Tensor:
    """Return a power of a symmetric matrix, whose eigenvalues are first scaled to a mean of 1 and raised by `floor`."""
    values, vectors = torch.linalg.eigh(_precise(moments))
    values = values.clamp(min=0) / values.mean().clamp(min=1e-30) + floor
    power: Tensor = (vectors * values**exponent) @ vectors.T
    return power.float().to(moments.device)


def principal_axes(moments: Tensor) -> Tensor:
    """Return the eigenvectors of a symmetric matrix as rows, the largest first."""
    axes: Tensor = torch.linalg.eigh(_precise(moments)).eigenvectors.flip(1).T
    signs = axes.pow(3).sum(1, keepdim=True).sign()  # an eigenvector's sign is arbitrary, and the same run must repeat
    return (axes * signs.where(signs != 0, 1)).float().to(moments.device)


def _precise(matrix: Tensor) -> Tensor:
    """Return a copy in float64, which Apple's GPUs lack."""
    return (matrix.cpu() if matrix.is_mps else matrix).to(torch.float64, copy=True)
