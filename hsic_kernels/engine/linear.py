"""The choice of an algorithm for linear kernels, by the multiply-adds that each would take.

For centred X and Y, the sum of K∘L is |XᵀY|², and all row sums of K and L are zero. That leaves no
kernel function to fuse, only a matrix product, whose time is linear in n. Tiles take time n², but
only linear in the widths.
"""

from hsic_kernels.backends.base import Backend
from hsic_kernels.core.layers import LayerProblem
from hsic_kernels.core.spec import LINEAR, Problem

# What either algorithm spends besides its products, as a number of columns.
_COVARIANCE_PADDING, _TILE_PADDING, _PAIR_PADDING = 16, 64, 4
_ROBUST = 3  # Without its own route, a back end takes so many times as long for unbiased CKA.


def takes_covariances(problem: Problem, backend: Backend) -> bool:
    if not problem.is_hsic or any(x.kernel != LINEAR for x in problem.operands):
        return False
    return covariances_cost_less(LayerProblem.of(problem), backend)


def covariances_cost_less(problem: LayerProblem, backend: Backend) -> bool:
    """The backward pass takes about twice the forward pass in both, and so is left out."""
    n, operands, products = problem.n, problem.operands, problem.products
    widths = [x.d + _COVARIANCE_PADDING for x in operands]
    own = backend.has_linear_route
    covariances = sum(
        problem.members(a, b) * widths[a] * widths[b] / (2 if a == b and own else 1)
        for a, b in products
    )
    if not own:  # They are float64 then.
        covariances *= 2 * (_ROBUST if problem.unbiased and problem.mode == "cka" else 1)
    tiles = sum(x.members * (x.d + _TILE_PADDING) for x in operands) + _PAIR_PADDING * len(products)
    return n * covariances + backend.covariance_overhead / 2 < backend.tile_cost * n * n * tiles / 2
