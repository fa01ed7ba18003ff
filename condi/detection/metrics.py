"""Detection metrics by the paper's protocol. Outliers are the positive class."""

from typing import NamedTuple

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve
from torch import Tensor

from condi.data.arrays import Array

INLIERS_PER_OUTLIER, DRAWS = 5, 10
CONVENTION = (
    "Outliers are the positive class: FPR95 is the share of inliers flagged when 95% of outliers "
    "are caught. Each figure is the mean of 10 draws of at most one outlier for five inliers."
)


class DetectionMetrics(NamedTuple):
    """How well a score separates outliers from inliers. All three are fractions."""

    fpr95: float  # The share of inliers flagged when 95% of outliers are caught.
    auroc: float
    aupr: float


def _labels_and_scores(inlier_scores: Tensor, outlier_scores: Tensor) -> tuple[Array, Array]:
    truth = np.repeat([0, 1], [len(inlier_scores), len(outlier_scores)])
    return truth, np.concatenate([inlier_scores.numpy(), outlier_scores.numpy()])


def roc(inlier_scores: Tensor, outlier_scores: Tensor) -> tuple[Array, Array]:
    """The shares of inliers flagged and of outliers caught, at each threshold."""
    flagged, caught, _ = roc_curve(
        *_labels_and_scores(inlier_scores, outlier_scores), drop_intermediate=False
    )
    return flagged, caught


def detection(inlier_scores: Tensor, outlier_scores: Tensor) -> DetectionMetrics:
    """FPR95, AUROC and AUPR over all the given scores, which have shapes (n,) and (m,)."""
    truth, scores = _labels_and_scores(inlier_scores, outlier_scores)
    flagged, caught = roc(inlier_scores, outlier_scores)
    return DetectionMetrics(
        float(flagged[np.searchsorted(caught, 0.95)]),
        float(roc_auc_score(truth, scores)),
        float(average_precision_score(truth, scores)),
    )


def mean_detection(inlier_scores: Tensor, outlier_scores: Tensor, seed: int) -> DetectionMetrics:
    """The mean over DRAWS draws of one outlier for every five inliers. The seed fixes the draws."""
    random = np.random.default_rng(seed)
    size = max(1, len(inlier_scores) // INLIERS_PER_OUTLIER)
    draws = [random.permutation(len(outlier_scores))[:size].tolist() for _ in range(DRAWS)]
    found = [detection(inlier_scores, outlier_scores[draw]) for draw in draws]
    return DetectionMetrics(*np.mean(found, axis=0).tolist())
