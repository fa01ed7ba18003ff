"""Classes for inliers that have no labels, or all the same one: k-means of the inputs."""

import warnings
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from condi.data.arrays import Array
from condi.data.datasets import Data, fetch
from condi.models import Classifier, WithSigns

_MOST_CLUSTERS, _ROWS_A_CLUSTER = 10, 50
_FITTED_ROWS, _BATCH_SIZE = 10_000, 1024
_HASHED_WORDS = 1024


def count_for(rows: int) -> int:
    return int(np.clip(rows // _ROWS_A_CLUSTER, 2, _MOST_CLUSTERS))


def _vectors(model: Classifier, inputs: torch.Tensor) -> Array:
    """Standardised features as they are, images at 8 × 8 pixels, and texts as counts of words."""
    if inputs.dim() == 4:
        vectors = torch.nn.functional.adaptive_avg_pool2d(inputs.float(), 8).flatten(1)
    elif inputs.is_floating_point():
        vectors = model.embed(inputs)
    else:
        ids = inputs[:, : -cast(WithSigns, model.embed).extra].long()
        counts = torch.zeros(len(ids), _HASHED_WORDS)
        counts.scatter_add_(1, ids % _HASHED_WORDS, (ids > 1).float())
        vectors = torch.nn.functional.normalize(counts.sqrt())
    return vectors.numpy()


@torch.no_grad()
def assign(inliers: Data, training: list[int], model: Classifier) -> list[int]:
    """Each inlier's cluster. They are fitted on the `training` rows, and as many as the model's
    classes."""
    from sklearn.cluster import KMeans

    def vectors(rows: Sequence[int]) -> Array:
        return _vectors(model, fetch(inliers, rows)[0])

    some = training[:: len(training) // _FITTED_ROWS + 1]
    fitted = [vectors(some[i : i + _BATCH_SIZE]) for i in range(0, len(some), _BATCH_SIZE)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        kmeans = KMeans(min(model.head.out_features, len(some)), n_init=3, random_state=0)
        kmeans.fit(np.concatenate(fitted))
    rows = range(len(inliers))
    batches = (vectors(rows[start : start + _BATCH_SIZE]) for start in rows[::_BATCH_SIZE])
    return [int(cluster) for batch in batches for cluster in kmeans.predict(batch)]
