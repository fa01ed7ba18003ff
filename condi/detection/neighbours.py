"""Distances to the training inliers, which need no training. What they store is bounded."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from condi.data.arrays import Array

MOST_ROWS, MOST_COLUMNS = 10_000, 1024
_GROUP = 16


@lru_cache(2)
def _shuffle(width: int) -> tuple[Array, Array]:
    # Stored runs rely on these numbers, and NumPy promises that RandomState's never change.
    random = np.random.RandomState(0)
    return random.permutation(width), 2 * random.randint(2, size=width) - 1


def narrowed(x: Tensor) -> Tensor:
    """Wider rows are added up into MOST_COLUMNS with fixed random signs, which keeps their
    distances to within a few percent (a count sketch)."""
    if (width := x.shape[1]) <= MOST_COLUMNS:
        return x.double()
    places, signs = (torch.from_numpy(each).to(x.device) for each in _shuffle(width))
    x = x[:, places].double() * signs
    x = torch.nn.functional.pad(x, (0, -width % MOST_COLUMNS))
    return x.reshape(len(x), -1, MOST_COLUMNS).sum(1)


def directions(x: Tensor) -> Tensor:
    return torch.nn.functional.normalize(narrowed(x), eps=1e-300)


def nearest(x: Tensor, stored: Tensor, skip_itself: bool = False) -> tuple[Tensor, Tensor]:
    """For each row of x, (n, d), the distance to the nearest stored one, and the nearest few.

    A product in float32 finds the best few. Those are measured in float64, so that the batch
    changes nothing.
    """
    closeness = torch.addmm(stored.norm(dim=1).square(), x.float(), stored.T, beta=-0.5)
    few = _largest(closeness, min(4, len(stored)))
    distances, order = (x[:, None] - stored[few]).norm(dim=2).sort()
    place = min(int(skip_itself), len(stored) - 1)
    return distances[:, place], few.gather(1, order)[:, place:]


def _largest(x: Tensor, count: int) -> Tensor:
    """`topk`'s indices in half its time. They lie in the groups with the largest maxima."""
    groups = x.shape[1] // _GROUP
    if groups < count:
        return x.topk(count).indices
    best = x[:, : _GROUP * groups].unflatten(1, (_GROUP, groups)).amax(1).topk(count).indices
    members = best[..., None] + groups * torch.arange(_GROUP, device=x.device)
    rest = torch.arange(_GROUP * groups, x.shape[1], device=x.device).expand(len(x), -1)
    candidates = torch.cat([members.flatten(1), rest], 1)
    return candidates.gather(1, x.gather(1, candidates).topk(count).indices)


def auroc_on_a_class_left_out(x: Tensor, labels: Tensor) -> float:
    """How well the distance to the nearest row would tell a new class from the rest."""
    some = slice(None, None, len(x) // 500 + 1)
    distances = torch.cdist(x[some], x)
    distances[distances <= 1e-5 * distances[::10].median()] = torch.inf  # Itself, and its copies.
    as_new = distances.masked_fill(labels[some, None] == labels, torch.inf).amin(1)
    is_farther = as_new[as_new.isfinite(), None] > distances.amin(1)
    return float(is_farther.double().mean().nan_to_num())


def class_means_and_whitening(x: Tensor, labels: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The whitening takes the covariance within classes to the identity. `ridge` times the mean
    variance is added to each, since a direction may have none."""
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    means = x.new_zeros(len(counts), x.shape[1]).index_add_(0, classes, x) / counts[:, None]
    residuals = x - means[classes]
    variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(x))
    return means, axes / (variances + ridge * variances.mean() + 1e-30).sqrt()


def to_nearest_class(x: Tensor, means: Tensor, whitening: Tensor) -> Tensor:
    """The squared Mahalanobis distance."""
    whitened, means = ((each - means.mean(0)) @ whitening for each in (x, means))
    return (whitened - means[torch.cdist(whitened.detach(), means).argmin(1)]).square().sum(1)


class Reservoir:
    """Keeps at most `size` random rows of a stream. Small classes keep all of theirs."""

    def __init__(self, size: int = MOST_ROWS) -> None:
        self._size = size
        self._batches: list[list[Tensor]] = []
        self._rows, self._random = 0, torch.Generator().manual_seed(0)

    def add(self, labels: Tensor, *columns: Tensor) -> None:
        keys = torch.rand(len(labels), generator=self._random, device="cpu")
        self._batches.append([keys, labels, *columns])
        self._rows += len(labels)
        if self._rows > 2 * self._size:
            self.rows()

    def rows(self) -> list[Tensor]:
        """The labels and the columns."""
        keys, labels, *columns = map(torch.cat, zip(*self._batches, strict=True))
        order = torch.from_numpy(np.lexsort((keys.numpy(), labels.numpy())))
        ranks = torch.arange(len(keys)) - torch.searchsorted(labels[order], labels[order])
        kept = order[(ranks + keys[order].double()).argsort()[: self._size]]
        self._batches, self._rows = [[x[kept] for x in (keys, labels, *columns)]], len(kept)
        return self._batches[0][1:]
