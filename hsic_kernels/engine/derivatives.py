"""Second and higher derivatives, by plain PyTorch on whole n x n matrices in float64."""

import torch
from torch import Tensor

from hsic_kernels.backends.torch import covariance, median
from hsic_kernels.backends.torch.distances import MOST_SLICES, Rows
from hsic_kernels.backends.torch.tiles import is_near_one, less_one_or_not
from hsic_kernels.core import bandwidth, labels
from hsic_kernels.core.estimators import Estimator, alignment
from hsic_kernels.core.functions import Function, as_function, function_of
from hsic_kernels.core.spec import DELTA, GIVEN, LINEAR, PRECOMPUTED, Inputs, KernelSpec, Spec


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
    if spec.kernel_x == spec.kernel_y == LINEAR and narrow:
        return covariance.output(spec.mode, spec.unbiased, x, y)
    first, second = _matrices(x, spec.kernel_x, sigma_x), _matrices(y, spec.kernel_y, sigma_y)
    if spec.mode == "class_mean":
        second = second.mean(0, keepdim=True)
    if spec.unbiased:
        first, second = _without_diagonal(first), _without_diagonal(second)

    def hsic(a: Tensor, b: Tensor) -> Tensor:
        return estimator.value((a * b).sum((1, 2)), a.sum(-1), b.sum(-1))

    if spec.mode == "cka":
        return alignment(hsic(first, second), hsic(first, first), hsic(second, second))
    return hsic(first, second)


def _matrices(x: Tensor, kernel: KernelSpec, sigma: Tensor | None, centred: bool = True) -> Tensor:
    """If they are to be `centred`, they come less what that removes, as the back end's tiles do."""
    if kernel == GIVEN:
        return x
    if kernel == PRECOMPUTED:
        return (x.double() + x.mT) / 2
    if kernel == DELTA:
        keys = labels.keys(x.detach())
        return (keys == keys.mT) + (x.double() * 0).sum(2, keepdim=True)
    rows = Rows(x.detach(), "typical" if centred else "zero")
    if kernel == LINEAR:
        moved = x.double() if rows.origin is None else x.double() - rows.origin
        return moved @ moved.mT
    if sigma is None:
        sigma = _median(x) if kernel.metric == "distance" else x.new_ones(1, dtype=torch.float64)
    radial = function_of(as_function(kernel))
    squares = torch.where((sigma > 0) & sigma.isfinite(), sigma, torch.nan).square()[:, None, None]
    s = _distances(x) / squares
    if not centred:
        return _values(radial, s, False)
    typical = rows.typical_distance() / squares.detach()
    near_one = is_near_one(radial.value(typical))
    return _values(radial, s, near_one) - less_one_or_not(radial, typical, near_one)


def _values(radial: Function, s: Tensor, near_one: Tensor | bool) -> Tensor:
    """Autograd would meet the root of 0 at equal rows, so there the function is its tangent."""
    if not radial.may_take_root:
        return less_one_or_not(radial, s, near_one)
    zero = s.new_zeros(1, 1, 1)
    tangent = less_one_or_not(radial, zero, near_one) - radial.slope_at_zero / 2 * s
    return torch.where(s == 0, tangent, less_one_or_not(radial, s.masked_fill(s == 0, 1), near_one))


def _distances(x: Tensor) -> Tensor:
    """The squares, to every digit. The product formula lends them its derivatives."""
    rows, whole = Rows(x.detach()), slice(0, x.shape[1])
    assert rows.origin is not None
    moved = x.double() - rows.origin
    norms = moved.square().sum(-1, keepdim=True)
    rough = _without_diagonal(torch.baddbmm(norms + norms.mT, moved, moved.mT, alpha=-2))
    exact = rows.distances(whole, whole, MOST_SLICES, rows.fingerprints())
    return exact + (rough - rough.detach())


def _median(x: Tensor) -> Tensor:
    distances = _distances(bandwidth.sample(x))
    whole, found = slice(0, distances.shape[1]), distances.detach()
    tied = median.tied(found, median.select(lambda _: found, [(whole, whole)], True, False))
    count = tied.sum((1, 2))
    return ((distances * tied).sum((1, 2)) / count.clamp(min=1) + (count == 0)).sqrt()


def _without_diagonal(square: Tensor) -> Tensor:
    return square * (1 - torch.eye(square.shape[-1], dtype=square.dtype, device=square.device))
