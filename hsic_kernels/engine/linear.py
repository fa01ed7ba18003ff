"""The choice between tiles, in time n², and covariances, in time linear in n.

For centred X and Y under linear kernels, the sum of K∘L is |XᵀY|², and all row sums of K and L are
zero. That leaves no kernel function to fuse, only a matrix product. It is taken in float64, because
XᵀY may be a small remainder of its terms.
"""

from hsic_kernels.core.spec import LINEAR, Problem

# What either algorithm spends besides its products, as a number of columns.
_COVARIANCE_PADDING, _TILE_PADDING = 16, 64


def takes_covariances(problem: Problem, overhead: float, tile_cost: float) -> bool:
    """Whether they cost less, in float32 multiply-adds, forward plus backward."""
    if not problem.is_hsic or any(x.kernel != LINEAR for x in problem.operands):
        return False
    # One wild row's diagonal entry can outweigh all that an unbiased square is made of.
    if problem.unbiased and problem.mode != "paired":
        return False
    (x, y), n, outputs = problem.operands, problem.n, problem.outputs
    width_x, width_y = x.d + _COVARIANCE_PADDING, y.d + _COVARIANCE_PADDING
    pairs = outputs * y.members if problem.mode == "class_mean" else outputs
    covariances = (3 * pairs + outputs) * width_x * width_y
    if problem.mode == "cka":
        covariances += 4 * x.members * width_x**2 + 2 * y.members * width_y**2
    tiles = x.members * (3 * x.d + _TILE_PADDING) + y.members * (y.d + _TILE_PADDING)
    return n * covariances + overhead < tile_cost * n * n * tiles / 2
