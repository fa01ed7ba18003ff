"""The choice of how to share out a call, by what the busiest process would spend.

Costs are in float32 multiply-adds. They follow from the sizes alone, so all processes choose alike.
"""

import math
from typing import Literal, NamedTuple

from torch import Tensor, is_grad_enabled

from hsic_kernels.backends.base import BLOCK_STEP
from hsic_kernels.core.bandwidth import MOST_ROWS
from hsic_kernels.core.labels import KEY_BYTES
from hsic_kernels.core.spec import DELTA, GIVEN, LINEAR, Inputs, Spec, batch_shape

# whole: every process does all the work.
# members: each takes some members of a batch.
# classes: each takes some classes of a bank.
# tiles: each takes a range of the tiles of the Gram matrices.
# covariances: each takes the products of its own rows, which are never gathered.
Route = Literal["whole", "members", "classes", "tiles", "covariances"]


class Prices(NamedTuple):
    exchange: float  # A small collective between two processes, with the calls around it.
    byte: float  # Sending one.
    covariance: float  # One row's part of one entry of a covariance, in the whole call.
    own_covariance: float  # The same on that route.


# Those of the CPU are fitted to benchmarks/global_batch.py. A GPU's are estimates: 100 µs and
# 50 GB/s, beside 5e13 multiply-adds a second.
CPU, GPU = Prices(1e8, 150, 3, 13), Prices(5e9, 1000, 5, 5)
# What each route adds to the whole call, in small collectives.
_EXCHANGES = {"members": 3, "classes": 4, "tiles": 7, "covariances": 1}
_PADDING = 32  # What a pair costs besides its products, as a number of columns.
_UNEVEN = 1.1  # The largest range of tiles, over the mean one.


def choose(spec: Spec, inputs: Inputs, size: int, shares: list[int] | None = None) -> Route:
    """For `size` processes. With `shares`, the inputs have only this process's rows so far."""
    costs = estimate(spec, inputs, size, shares)
    best: Route = "whole"
    for route, cost in costs.items():
        if cost < costs[best]:
            best = route
    return best


def estimate(spec: Spec, inputs: Inputs, size: int, shares: list[int] | None) -> dict[Route, float]:
    """The cost of forward plus backward, by each route that can serve."""
    x, y, *sigmas = inputs
    (members_x, n, width_x), (members_y, _, width_y) = batch_shape(x), batch_shape(y)
    n, prices = sum(shares) if shares else n, CPU if x.is_cpu else GPU
    is_mean, is_cka = spec.mode == "class_mean", spec.mode == "cka"
    outputs = members_x if is_mean else max(members_x, members_y)
    if members_x == 0 or members_y == 0:
        return {"whole": 0}

    # For all members of x and of y: their tiles, and their median rule.
    tiles, medians, searched = [], [], []
    for t, kernel, sigma in zip((x, y), (spec.kernel_x, spec.kernel_y), sigmas, strict=True):
        members, _, d = batch_shape(t)
        d = 0 if kernel == GIVEN else KEY_BYTES if kernel == DELTA else d
        tiles.append(members * n * n * (d + _PADDING + d * _needs_grad(t)))
        by_median = 1 if kernel.metric == "distance" and sigma is None else 0
        searched.append(by_median * members)
        medians.append(searched[-1] * min(n, MOST_ROWS) ** 2 * (d + _PADDING) * 0.6)
    sides = [tiles[0] + medians[0], tiles[1] + medians[1]]
    costs: dict[Route, float] = {}

    # An input that all outputs of CKA share is repeated for them, which a range cannot do.
    if not (is_cka and members_x != members_y):
        strips = (n + BLOCK_STEP - 1) // BLOCK_STEP
        part = min(_UNEVEN / size + 1 / max(strips * strips, 1), 1)
        searches = sum(searched)
        searching = sum(medians) * (1 if is_mean else _part(searches, size))
        costs["tiles"] = part * sum(tiles) + searching + prices.byte * 64 * n * outputs

    if spec.kernel_x == spec.kernel_y == LINEAR:
        pairs = members_x * members_y if is_mean else outputs
        entries = pairs * width_x * width_y
        entries += members_x * width_x**2 + members_y * width_y**2 if is_cka else 0
        if (whole := prices.covariance * n * entries) < sum(sides):
            sides = [whole * side / sum(sides) for side in sides]
        if shares and not is_mean and not spec.unbiased:
            sent = 32 * entries - _gathered_bytes(x, n) - _gathered_bytes(y, n)
            products = prices.own_covariance * max(shares) * entries
            costs["covariances"] = products + prices.byte * sent * (1 - 1 / size)

    if outputs > 1:
        part = _part(outputs, size)
        costs["members"] = sides[0] * (part if members_x > 1 else 1)
        costs["members"] += sides[1] * (part if members_y > 1 and not is_mean else 1)
    if is_mean and members_y >= size:
        costs["classes"] = sides[0] + sides[1] * _part(members_y, size)

    latency = prices.exchange * (1 + math.log2(size)) / 2
    shared = {route: cost + _EXCHANGES[route] * latency for route, cost in costs.items()}
    return {"whole": sum(sides), **shared}


def _part(count: int, size: int) -> float:
    """The most that one process gets of so many equal tasks."""
    return (count + size - 1) // size / max(count, 1)


def _gathered_bytes(x: Tensor, n: int) -> int:
    members, _, d = batch_shape(x)
    return members * n * d * x.itemsize * (1 + _needs_grad(x))


def _needs_grad(x: Tensor) -> int:
    return 1 if x.requires_grad and is_grad_enabled() else 0
