"""Tests a run on labelled inliers and on sets of outliers."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from condi.data import Samples
from condi.detection import metrics
from condi.detection.detector import Detector, Scored
from condi.settings import METHODS
from hsic_kernels import Gaussian, Kernel, Linear, conditional_hsic

Results = dict[str, Any]  # What goes into metrics.json. Rates are fractions.
MEAN = "mean of all sets"
_DIAGNOSTIC_ROWS = 256
_DIAGNOSTIC_KERNELS: dict[str, Kernel] = {"gaussian": Gaussian(5.0), "linear": Linear()}


@dataclass
class Evaluation:
    results: Results
    inliers: Tensor  # The detector's own score of each input.
    outliers: dict[str, Tensor]


def _names(sets: Sequence[Samples]) -> list[str]:
    short = [Path(samples.source).absolute().name for samples in sets]
    alike = len({*short, MEAN}) <= len(short)
    return [f"{i}: {samples.source}" for i, samples in enumerate(sets, 1)] if alike else short


def _dependence(inliers: Scored, labels: Tensor, outliers: Scored) -> dict[str, float] | None:
    """The mean over classes of HSIC between equally many of their features and the outliers'."""
    assert inliers.features is not None
    assert outliers.features is not None
    random = torch.Generator().manual_seed(0)

    def some(features: Tensor) -> Tensor:
        return features[torch.randperm(len(features), generator=random)[:rows]]

    classes, counts = labels.unique(return_counts=True)
    rows = min(_DIAGNOSTIC_ROWS, int(counts.median()), len(outliers.features))
    if rows < 2:
        return None
    q = some(outliers.features)
    bank = torch.stack([some(inliers.features[labels == c]) for c in classes[counts >= rows]])
    return {"rows": rows} | {
        name: float(conditional_hsic(q, bank, kernel))
        for name, kernel in _DIAGNOSTIC_KERNELS.items()
    }


def evaluate(
    detector: Detector, inliers: Samples, outliers: Sequence[Samples], scores: Sequence[str] = ()
) -> Evaluation:
    """With `scores`, only those are computed besides the detector's own and the paper's."""
    own, paper = detector.score, METHODS[detector.settings.method].paper_score
    names = list(dict.fromkeys([own, paper, *(scores or detector.scores)]))
    if detector.preprocessing:
        for samples in inliers, *outliers:
            detector.preprocessing.check(samples)
    targets = torch.tensor(inliers.targets(detector.classes)) if inliers.labels else None
    known = detector.run(inliers, names, features=True)
    accuracy = None if targets is None else float((known.predicted == targets).double().mean())
    threshold = detector.threshold() if detector.held_out else None

    def flagged(scored: Scored) -> float | None:
        return (
            None if threshold is None else float((scored.scores[own] > threshold).double().mean())
        )

    table: dict[str, dict[str, Any]] = {name: {} for name in names}
    sets, kept = {}, {}
    for title, samples in zip(_names(outliers), outliers, strict=True):
        other = detector.run(samples, names, features=True)
        for name in names:
            table[name][title] = metrics.mean_detection(
                known.scores[name], other.scores[name], 0
            )._asdict()
        dependence = _dependence(known, known.predicted if targets is None else targets, other)
        sets[title] = {"rows": len(samples), "flagged": flagged(other), "hsic": dependence}
        kept[title] = other.scores[own]
    for found in table.values():
        found[MEAN] = {
            metric: fmean(each[metric] for each in found.values())
            for metric in metrics.Detection._fields
        }
    results = {
        "convention": metrics.CONVENTION,
        "settings": asdict(detector.settings),
        "score": own,
        "paper_score": paper,
        "threshold": threshold,
        "accuracy": accuracy,
        "inliers": {"source": inliers.source, "rows": len(inliers), "flagged": flagged(known)},
        "outliers": sets,
        "metrics": table,
    }
    return Evaluation(results, known.scores[own], kept)
