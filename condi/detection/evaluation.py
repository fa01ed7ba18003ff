"""Tests a run on labelled inliers and on sets of outliers."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from condi.data import Samples
from condi.data.samples import OUTLIER_LABEL
from condi.detection import metrics
from condi.detection.calibration import FALSE_ALARMS
from condi.detection.detector import Detector, ScoredInputs
from condi.errors import InputError
from condi.settings import METHODS
from hsic_kernels import Gaussian, Kernel, Linear, conditional_hsic

Results = dict[str, Any]  # What goes into metrics.json. Rates are fractions.
MEAN = "mean of all sets"  # The title under which the mean over the sets of outliers is stored.
_DIAGNOSTIC_ROWS = 256
_DIAGNOSTIC_KERNELS: dict[str, Kernel] = {"gaussian": Gaussian(5.0), "linear": Linear()}


class Tested(NamedTuple):
    """A test set, with each row's default score and predicted class."""

    samples: Samples
    scores: Tensor
    predicted: list[str]


@dataclass
class Evaluation:
    """The results of one run, with what else the report needs."""

    results: Results
    inliers: Tested
    outliers: dict[str, Tested]  # By title.


def _set_titles(sets: Sequence[Samples]) -> list[str]:
    """Names each set by its file, or by its number and its path if the files' names clash."""
    short = [Path(samples.source).absolute().name for samples in sets]
    ambiguous = len({*short, MEAN}) <= len(short)
    return [f"{i}: {samples.source}" for i, samples in enumerate(sets, 1)] if ambiguous else short


def _hsic_diagnostic(
    inliers: ScoredInputs, labels: Tensor, outliers: ScoredInputs
) -> dict[str, float] | None:
    """The mean over classes of HSIC between a class's features and equally many outliers' features.

    This is the diagnostic in the paper's supplement. It is None if there are too few rows.
    """
    assert inliers.features is not None
    assert outliers.features is not None
    random = torch.Generator().manual_seed(0)

    def subsample(features: Tensor) -> Tensor:
        return features[torch.randperm(len(features), generator=random)[:rows]]

    classes, counts = labels.unique(return_counts=True)
    rows = min(_DIAGNOSTIC_ROWS, int(counts.median()), len(outliers.features))
    if rows < 2:
        return None
    q = subsample(outliers.features)
    bank = torch.stack([subsample(inliers.features[labels == c]) for c in classes[counts >= rows]])
    return {"rows": rows} | {
        name: float(conditional_hsic(q, bank, kernel))
        for name, kernel in _DIAGNOSTIC_KERNELS.items()
    }


def evaluate(
    detector: Detector, inliers: Samples, outliers: Sequence[Samples], scores: Sequence[str] = ()
) -> Evaluation:
    """Measures the accuracy on the inliers, and how well each score detects each set of outliers.

    With `scores`, only those are computed besides the detector's default and the paper's.
    """
    default_score, paper_score = detector.score, METHODS[detector.settings.method].paper_score
    names = list(dict.fromkeys([default_score, paper_score, *(scores or detector.scores)]))
    if OUTLIER_LABEL not in detector.classes:
        inliers, labelled_outliers = inliers.split_off_outliers()
        outliers = [*outliers, *filter(None, [labelled_outliers])]
    if not outliers:
        raise InputError("give --outliers, or label some of the test rows -1")
    if detector.preprocessing:  # Before any time is spent.
        for samples in inliers, *outliers:
            detector.preprocessing.prepared(samples).without_faults()
    has_classes = inliers.labels and len(set(detector.classes)) > 1  # Clusters are none.
    targets = torch.tensor(inliers.targets(detector.classes)) if has_classes else None
    scored_inliers = detector.run(inliers, names, features=True)
    accuracy = (
        None if targets is None else float((scored_inliers.predicted == targets).double().mean())
    )
    threshold = detector.threshold() if detector.held_out else None

    def flagged(scored: ScoredInputs, rows: Tensor | slice = slice(None)) -> float | None:
        scores = scored.scores[default_score][rows]
        return None if threshold is None else float((scores > threshold).double().mean())

    def tested(samples: Samples, scored: ScoredInputs) -> Tested:
        predicted = [detector.classes[number] for number in scored.predicted.tolist()]
        return Tested(samples, scored.scores[default_score], predicted)

    classes = {}
    for number, name in enumerate(detector.classes):
        if targets is not None and (rows := targets == number).any():
            classes[name] = {
                "rows": int(rows.sum()),
                "flagged": flagged(scored_inliers, rows),
                "accuracy": float((scored_inliers.predicted[rows] == number).double().mean()),
            }
    table: dict[str, dict[str, Any]] = {name: {} for name in names}
    sets, tested_outliers = {}, {}
    for title, samples in zip(_set_titles(outliers), outliers, strict=True):
        scored_outliers = detector.run(samples, names, features=True)
        for name in names:
            table[name][title] = metrics.mean_detection(
                scored_inliers.scores[name], scored_outliers.scores[name], 0
            )._asdict()
        dependence = _hsic_diagnostic(
            scored_inliers,
            scored_inliers.predicted if targets is None else targets,
            scored_outliers,
        )
        sets[title] = {
            "rows": len(samples),
            "flagged": flagged(scored_outliers),
            "hsic": dependence,
        }
        tested_outliers[title] = tested(samples, scored_outliers)
    for found in table.values():
        found[MEAN] = {
            metric: fmean(each[metric] for each in found.values())
            for metric in metrics.DetectionMetrics._fields
        }
    results = {
        "convention": metrics.CONVENTION,
        "settings": asdict(detector.settings),
        "score": default_score,
        "paper_score": paper_score,
        "threshold": threshold,
        "false_alarms": FALSE_ALARMS,
        "accuracy": accuracy,
        "inliers": {
            "source": inliers.source,
            "rows": len(inliers),
            "flagged": flagged(scored_inliers),
            "classes": classes,
        },
        "outliers": sets,
        "metrics": table,
    }
    return Evaluation(results, tested(inliers, scored_inliers), tested_outliers)
