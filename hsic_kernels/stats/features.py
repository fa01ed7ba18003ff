"""Nyström features: a few numbers for each row, whose inner products are nearly the kernel.

They are the kernel between the row and some landmark rows, turned to the leading eigenvectors of
the landmarks' centred Gram matrix. That serves any kernel, up to what centring removes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.core import labels
from hsic_kernels.core.functions import as_function, function_of
from hsic_kernels.core.spec import DELTA, LINEAR, PRECOMPUTED
from hsic_kernels.functional import median_bandwidth
from hsic_kernels.stats.table import Array
from hsic_kernels.stats.variable import Variable, category_vectors

_SAMPLE_ROWS = 1024  # For the median rule, and to choose landmarks from.
_FEWEST_LANDMARKS = 48
_MANY_ROWS = 250_000  # From here on, time matters more than landmarks to spare.
_CACHED = 1 << 18  # Numbers that several operators in a row find in the cache.


class Features:
    """At most `width` features for each of the `scales`, which multiply the default kernel's sigma.

    Any other kernel has one set of features. Eigenvalues below `cutoff` times the largest are left
    out. The kernel is `unit` times the inner product, which keeps float32 in range.
    """

    def __init__(
        self,
        variable: Variable,
        random: np.random.Generator,
        width: int,
        scales: Sequence[float] = (1.0,),
        cutoff: float = 1e-3,
    ) -> None:
        self._variable, spec = variable, variable.spec
        self.scales = list(scales) if variable.is_scaled else [1.0]
        self.unit = 1.0
        if spec == DELTA:
            self._vectors = torch.from_numpy(category_vectors(variable.codes.max() + 1, width))
            self.widths = [self._vectors.shape[1]]
            return
        sample = random.choice(variable.n, min(variable.n, max(_SAMPLE_ROWS, 2 * width)), False)
        count = 2 * width if variable.n < _MANY_ROWS else width * 5 // 4
        self._index = _landmarks(variable, sample, max(count, _FEWEST_LANDMARKS))
        self._origin, self._length = torch.zeros(()), 1.0
        if spec != PRECOMPUTED:
            self._place_landmarks(sample)
        self._turns = [_turn(gram, width, cutoff) for gram in self._kernels(self._index)]
        if spec == LINEAR and variable.table.width <= width:  # The rows are their own features.
            self._turns = []
        self.widths = [turn.shape[1] for turn in self._turns] or [variable.table.width]
        self._shift = torch.zeros(())
        if not variable.is_default:
            typical = self._exact(self._index)
            self._shift = typical.mean(0)
            self.unit = float((typical - self._shift).abs().max()) ** 2 or 1.0

    def __call__(self, index: Array) -> Tensor:
        """(rows, the sum of the widths) in float32."""
        if self._variable.spec == DELTA:
            return self._vectors[torch.from_numpy(self._variable.codes[index]).long()]
        step = max(_CACHED // max(len(self._index), self._variable.table.width), 256)
        parts = [self._exact(index[top : top + step]) for top in range(0, len(index), step)]
        found = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self._variable.is_default:
            return found
        return found.sub_(self._shift).mul_(self.unit**-0.5).float()

    def _place_landmarks(self, sample: Array) -> None:
        variable = self._variable
        rows = variable.rows(self._index)
        self._origin = rows.median(0).values
        if variable.kernel.sigma is not None:
            self._length = float(variable.kernel.sigma)
        elif variable.spec.metric == "distance":
            self._length = float(median_bandwidth(variable.rows(np.union1d(sample, self._index))))
        self._rows = (rows - self._origin) / self._length
        self._squares = self._rows.square().sum(1)

    def _exact(self, index: Array) -> Tensor:
        if not self._turns:
            return self._variable.rows(index) - self._origin
        pairs = zip(self._kernels(index), self._turns, strict=True)
        return torch.cat([kernel @ turn for kernel, turn in pairs], 1)

    def _kernels(self, index: Array) -> list[Tensor]:
        """(rows, landmarks) for each scale: in float32 for the default, and else in float64."""
        spec, rows = self._variable.spec, self._variable.rows(index)
        if spec == PRECOMPUTED:
            return [rows[:, self._index]]
        rows = rows.sub_(self._origin).div_(self._length)
        if spec == LINEAR:
            return [rows @ self._rows.T]
        if rows.shape[1] == 1:
            s = (rows - self._rows.T).square_()
        else:
            norms = rows.square().sum(1, keepdim=True) + self._squares
            s = torch.addmm(norms, rows, self._rows.T, alpha=-2)
            # Equal rows must be 0 apart, for a kernel that is steep there.
            s = s if self._variable.is_default else s.mul_(s > 1e-14 * norms)
        if not self._variable.is_default:
            return [function_of(as_function(spec)).value_less_one(s)]
        s = s.float()
        # The lower limit keeps denormals, which are slow, out of the products.
        return [(s * (-0.5 / scale**2)).clamp_(-40, 0).exp_() for scale in self.scales]


def _landmarks(variable: Variable, sample: Array, count: int) -> Array:
    """Up to `count` rows that differ from each other."""
    keys = labels.keys(variable.rows(sample)[None]).flatten().numpy()
    found = sample[np.sort(np.unique(keys, return_index=True)[1])]
    if len(found) < count and len(sample) < variable.n:  # The sample may have missed rare rows.
        codes = variable.codes
        examples = np.empty(codes.max() + 1, np.int64)
        examples[codes] = np.arange(variable.n)
        found = np.concatenate([found, np.delete(examples, codes[found])])
    return np.asarray(found[:count])


def _turn(gram: Tensor, width: int, cutoff: float) -> Tensor:
    """(landmarks, features), which takes a row's kernel values to its features."""
    if not gram.isfinite().all():
        raise ValueError("the kernel's values overflow float64; scale x and y down")
    centred = gram.double() - gram.double().mean(0)
    centred -= centred.mean(1, keepdim=True)
    values, vectors = torch.linalg.eigh((centred + centred.T) / 2)
    values, vectors = values.flip(0)[:width], vectors.flip(1)[:, :width]
    noise = 16 * len(gram) ** 0.5 * torch.finfo(gram.dtype).eps * gram.abs().max()
    # Relative to the second, so that one far landmark does not hide all else.
    kept = (values > cutoff * values[:2][-1]) & (values > noise)
    if not kept.any():
        return gram.new_zeros(len(gram), 1)
    return torch.div(vectors[:, kept], values[kept].sqrt()).to(gram.dtype)
