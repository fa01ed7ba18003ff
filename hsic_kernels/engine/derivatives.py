"""Second and higher derivatives, by plain PyTorch on whole n x n matrices in float64."""

import torch
from torch import Tensor

from hsic_kernels.backends.torch import covariance
from hsic_kernels.backends.torch.tiles import Tiles, without_diagonal
from hsic_kernels.core import bandwidth
from hsic_kernels.core.estimators import Estimator, alignment
from hsic_kernels.core.spec import LINEAR, Inputs, KernelSpec, Spec
from hsic_kernels.kernels import Gaussian

_ALL = slice(None)


def output(spec: Spec, inputs: Inputs) -> Tensor:
    """What the back ends compute, differentiable to any order, for (members, n, d) inputs."""
    x, y, sigma_x, sigma_y = inputs
    estimator = Estimator.of(x.shape[1], spec.unbiased)
    if spec.mode == "median":
        return _median(x)
    if y is None:
        centred = spec.mode == "centered_gram"
        matrices = _matrices(x, spec.kernel_x, sigma_x, centred)
        return estimator.centre(matrices) if centred else matrices
    narrow = max(x.shape[2], y.shape[2]) < x.shape[1]
    if (
        spec.kernel_x == spec.kernel_y == LINEAR
        and narrow
        and (spec.mode, spec.unbiased) != ("cka", True)
    ):
        return covariance.output(spec.mode, estimator, x, y)
    first, second = _matrices(x, spec.kernel_x, sigma_x), _matrices(y, spec.kernel_y, sigma_y)
    if spec.mode == "class_mean":
        second = second.mean(0, keepdim=True)
    if spec.unbiased:
        first, second = without_diagonal(first), without_diagonal(second)

    def hsic(a: Tensor, b: Tensor) -> Tensor:
        return estimator.value((a * b).sum((1, 2)), a.sum(-1), b.sum(-1))

    if spec.mode == "cka":
        return alignment(hsic(first, second), hsic(first, first), hsic(second, second))
    return hsic(first, second)


def _matrices(x: Tensor, kernel: KernelSpec, sigma: Tensor | None, centred: bool = True) -> Tensor:
    if sigma is None and kernel.metric == "distance":
        sigma = _median(x)
    tiles = Tiles(x, kernel, sigma, centred)
    return tiles.values(tiles.pairs(_ALL, _ALL))


def _median(x: Tensor) -> Tensor:
    x = bandwidth.sample(x)
    tied = torch.stack([bandwidth.find(member)[1] for member in x])
    distances = Tiles(x, Gaussian.spec, None, centred=False).pairs(_ALL, _ALL)
    count = tied.sum((1, 2))
    return ((distances * tied).sum((1, 2)) / count.clamp(min=1) + (count == 0)).sqrt()
