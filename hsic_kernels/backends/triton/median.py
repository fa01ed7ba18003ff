"""Launches the median rule."""

import torch
from torch import Tensor

from hsic_kernels.backends.triton import launch
from hsic_kernels.backends.triton.inputs import Side, scratch
from hsic_kernels.backends.triton.kernels import median as kernels
from hsic_kernels.backends.triton.layout import divide_up
from hsic_kernels.backends.triton.settings import Settings
from hsic_kernels.kernels import Linear
from hsic_kernels.problem import Operand


def find(x: Operand, sigmas: Tensor, slopes: Tensor | None, settings: Settings) -> None:
    members, n, _ = x.data.shape
    if n == 1:
        sigmas.fill_(1)
        if slopes is not None:
            slopes.zero_()
        return
    tiling, pairs = settings.square, n * (n - 1) // 2
    strips = divide_up(n, tiling.rows)
    most = max(settings.budget // (8 * pairs), 1)
    for first in range(0, members, most):
        some = slice(first, first + most)
        # Plain distances need no bandwidth, notes or records.
        rows = Side.fresh(Operand(x.data[some], None, Linear.name), 0).input
        count = min(most, members - first)
        distances = scratch(x.data, count * pairs, torch.float64)
        launch.run(kernels.measure, count * strips * strips, tiling, rows, distances, n)
        ordered = distances.view(count, pairs).sort().values
        to, programs = (sigmas, 0) if slopes is None else (slopes[some], strips)
        launch.run(
            kernels.select,
            count * max(programs, 1),
            tiling,
            *(rows, distances, ordered, sigmas[some], to, n, programs),
        )
