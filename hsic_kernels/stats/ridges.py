"""Finds a direction along which a function of several columns oscillates.

Such a ridge is easy to learn once its direction is known, and nearly impossible for a kernel on all
columns. It shows as a peak in the Fourier transform of a regression's residuals.
"""

import math

import numpy as np
import torch
from torch import Tensor

_STARTS, _CLIMBERS, _STEPS = 384, 6, 6
_SEARCHED_ROWS = 1024
_HIGHEST = 6.0  # Of the first frequencies, in radians for a standard deviation.
MOST_COLUMNS = 10  # In more, no start would be near a peak.


def ridge(columns: Tensor, residuals: Tensor, random: np.random.Generator) -> Tensor | None:
    """(n,): the rows along the direction of the highest peak, unless noise explains it."""
    n, d = columns.shape
    z = columns.clamp(-5, 5)
    deviations = z.std(0).clamp(min=1e-12)
    z = (z - z.mean(0)) / deviations
    limit = 3 * float(residuals.std())
    values = residuals.clamp(-limit, limit)
    if not (values := values - values.mean()).any():
        return None
    starts = random.normal(size=(_STARTS, d))
    lengths = _HIGHEST * random.random((_STARTS, 1)) ** 0.5
    frequencies = torch.from_numpy(starts * lengths / np.linalg.norm(starts, axis=1, keepdims=True))
    rows = torch.from_numpy(random.choice(n, min(n, _SEARCHED_ROWS), replace=False))
    some = z[rows].float(), values[rows].float()
    frequencies = frequencies[_power(*some, frequencies.float()).topk(_CLIMBERS).indices]
    frequencies = _climb(*some, frequencies.float())
    best = _climb(z, values, frequencies[_power(*some, frequencies).argmax(), None].double())
    # Under noise the power is about exponential, at each of the frequencies that can be told apart.
    if _power(z, values, best) < 7 + d * math.log(_HIGHEST / 2):
        return None
    return columns @ (best[0] / deviations)


def _power(z: Tensor, values: Tensor, frequencies: Tensor) -> Tensor:
    phases = frequencies @ z.T
    return ((phases.cos() @ values) ** 2 + (phases.sin() @ values) ** 2) / (values @ values)


def _climb(z: Tensor, values: Tensor, frequencies: Tensor) -> Tensor:
    """Newton's steps up the logarithm of the power, with the curvature of one pure wave."""
    covariance = z.T @ z / len(z)
    inverse = torch.linalg.inv(covariance + 1e-3 * torch.eye(len(covariance), dtype=z.dtype))
    for _ in range(_STEPS):
        phases = frequencies @ z.T
        cosines, sines = phases.cos() * values, phases.sin() * values
        real, imaginary = cosines.sum(1, keepdim=True), sines.sum(1, keepdim=True)
        slope = (imaginary * cosines - real * sines) @ z / (real**2 + imaginary**2).clamp(min=1e-30)
        frequencies = frequencies + (slope @ inverse).renorm(2, 0, 1)
    return frequencies
