"""`joint`, the default score: what training learned, joined with distances that need no training.

    score = max(weighted mean of softplus(term) - allowances, alarm of the signs)

Each term is standardised on held-out inliers. softplus lets any term raise the score, while one
that takes an outlier for very typical, as a confident network may, cannot undo the others.
docs/scores.md describes the terms, and docs/results.md how their weights were chosen.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from condi.data import signs as measure
from condi.detection import calibration, neighbours
from condi.models import Classifier, Standardise, WithSigns

# The weights where the inputs are vectors, and where only the model's features are.
_WEIGHTS = {
    "neighbour": (4, 0),
    "plain neighbour": (4, 0),  # Only for inputs that are not like embeddings.
    "mahalanobis++": (2, 0),
    "feature neighbour": (1, 1),
    "mahalanobis": (1, 1),
    "energy": (2, 1),
    "hood": (0, 4),
    "outlier-distance": (1, 1),
}
_FEW_COLUMNS = 64
_TRUST = (0.88, 0.96), (1, 3)  # Between these AUROCs, a weight's factor goes from one to the other.
_RIDGE = 0.01
_SMALLEST_REACH = 0.25  # See data/signs.py.
_ALARM_SLOPE = 10


def is_like_embeddings(model: Classifier, width: int) -> bool:
    """Whether the inputs are many columns with one unit and a true zero. Then only their direction
    matters, as it is. A table's columns must be standardised first, and their size matters too.

    Stored runs rely on this rule.
    """
    if isinstance(embed := model.embed, WithSigns):
        return isinstance(embed.embed, Standardise)  # A frozen backbone's.
    if width <= _FEW_COLUMNS or not isinstance(embed, Standardise):
        return width > _FEW_COLUMNS
    mean, spread = embed.mean, embed.spread
    return bool(spread.max() < 8 * spread.median() and mean.norm() < 8 * spread.norm())


class Clues(NamedTuple):
    """What the score takes from n inputs, besides the learned scores. A width may be 0."""

    inputs: Tensor  # If they are vectors: standardised, or as directions if like embeddings.
    features: Tensor  # The features as directions.
    signs: Tensor
    lengths: Tensor  # (n,): of a text in tokens, and else 0.

    @classmethod
    def of(cls, model: Classifier, inputs: Tensor, embedded: Tensor, z: Tensor) -> "Clues":
        none = z.new_zeros(len(z), 0, dtype=torch.float64)
        are_vectors, lengths = embedded.dim() == 2 and embedded.is_floating_point(), none.sum(1)
        if isinstance(model.embed, WithSigns):
            signs, lengths = model.embed.signs_and_lengths(inputs)
        elif inputs.dim() == 4:
            signs = measure.of_images(inputs)
        elif are_vectors:
            signs = measure.of_vectors(inputs.reshape(len(inputs), -1), embedded)
        else:
            signs = none
        vectors = none
        if are_vectors and is_like_embeddings(model, embedded.shape[1]):
            vectors = neighbours.directions(inputs.flatten(1)[:, : embedded.shape[1]])
        elif are_vectors:
            vectors = neighbours.narrowed(embedded)
        return cls(vectors, neighbours.directions(z), signs, lengths)


class Terms(NamedTuple):
    """What is left to do for n inputs once their distances are known."""

    values: Tensor  # (n, terms)
    signs: Tensor
    lengths: Tensor
    classes: Tensor  # Those that it may be of: the predicted one, and its nearest neighbours'.


@dataclass
class Joint:
    """What the score stores. The names of its fields are keys in the checkpoint."""

    weights: dict[str, float]
    inputs: Tensor  # The Clues of some training inliers, in float32,
    features: Tensor
    labels: Tensor  # and their classes.
    class_means: Tensor | None  # Of the directions of `inputs`.
    whitening: Tensor | None
    sign_ranges: Tensor  # (3, signs): the median, and how far a sign may be below and above it.
    scales: Tensor  # (2, terms): each term's median and spread.
    usual: float  # The median of held-out inliers' scores,
    limit: float  # and their threshold, which is also the score of a sign at the end of its range.
    class_allowances: Tensor
    length_allowances: Tensor

    @classmethod
    def of(cls, model: Classifier, inliers: Clues, labels: Tensor, has_outliers: bool) -> "Joint":
        """From a sample of the training inliers. It needs `calibrate` next."""
        width, means, whitening = inliers.inputs.shape[1], None, None
        weights = {name: float(pair[not width]) for name, pair in _WEIGHTS.items()}
        weights["outlier-distance"] *= has_outliers
        weights["plain neighbour"] *= not is_like_embeddings(model, width)
        weights = {name: weight for name, weight in weights.items() if weight}
        if width:
            directions = neighbours.directions(inliers.inputs)
            means, whitening = neighbours.class_means_and_whitening(directions, labels, _RIDGE)
            for name, rows in ("neighbour", directions), ("plain neighbour", inliers.inputs):
                if name in weights:  # Where it would notice a new class by itself, it counts more.
                    auroc = neighbours.auroc_on_a_class_left_out(rows, labels)
                    weights[name] *= float(np.interp(auroc, *_TRUST))
        return cls(
            weights,
            inliers.inputs.float(),
            inliers.features.float(),
            labels,
            means,
            whitening,
            _ranges(inliers.signs),
            torch.empty(0),
            0.0,
            0.0,
            torch.zeros(model.head.out_features, dtype=torch.float64),
            torch.zeros(1, 2, dtype=torch.float64),
        )

    def terms(
        self, clues: Clues, learned: dict[str, Tensor], predicted: Tensor, stored: bool = False
    ) -> Terms:
        """`stored` says that these inputs are stored rows, so each must pass over itself."""
        found = dict(learned)
        found["feature neighbour"], rows = neighbours.nearest(clues.features, self.features, stored)
        if self.class_means is not None and self.whitening is not None:
            x, inputs = neighbours.directions(clues.inputs), self.inputs
            if "plain neighbour" in self.weights:
                found["plain neighbour"], _ = neighbours.nearest(clues.inputs, inputs, stored)
                inputs = self._directions
            found["neighbour"], rows = neighbours.nearest(x, inputs, stored)
            squared = neighbours.to_nearest_class(x, self.class_means, self.whitening)
            found["mahalanobis++"] = squared.sqrt()
        values = torch.stack([found[name] for name in self.weights], 1)
        classes = torch.cat([predicted[:, None], self.labels[rows]], 1)
        return Terms(values, clues.signs, clues.lengths, classes)

    @cached_property
    def _directions(self) -> Tensor:
        return neighbours.directions(self.inputs).float()

    def calibrate(self, inliers: Terms, labels: Tensor, sizes: Tensor, parts: Terms | None) -> None:
        """From held-out inliers, their classes, each class's number of training rows, and any
        shortened copies of them."""
        low, median, high = inliers.values.quantile(inliers.values.new_tensor([0.1, 0.5, 0.9]), 0)
        # The first is the standard deviation if the term is normal. The others serve where it ties.
        floor = 0.1 * (inliers.values - median).abs().mean(0) + 1e-6 * median.abs() + 1e-9
        self.scales = torch.stack([median, torch.maximum((high - low) / 2.56, floor)])
        self.class_allowances = calibration.class_allowances(self._mean(inliers), labels, sizes)
        means = self._mean(inliers)
        self.usual = float(means.median())
        self.limit = calibration.threshold(means, calibration.FALSE_ALARMS)
        if parts is not None:
            self.length_allowances = calibration.length_allowances(
                means, self._mean(parts), parts.lengths, float(inliers.lengths.median())
            )

    def _mean(self, terms: Terms) -> Tensor:
        weights = terms.values.new_tensor(list(self.weights.values()))
        standard = (terms.values - self.scales[0]) / self.scales[1]
        mean = (torch.nn.functional.softplus(standard) * weights).sum(1) / weights.sum()
        return mean - self.class_allowances[terms.classes].amax(1)

    def __call__(self, terms: Terms) -> Tensor:
        median, below, above = self.sign_ranges
        reached = torch.maximum((median - terms.signs) / below, (terms.signs - median) / above)
        alarms = self.limit + _ALARM_SLOPE * (reached - 1)
        # A short text's allowance begins at the usual score, and is whole at its own threshold.
        mean = self._mean(terms)
        most = calibration.allowance_at(terms.lengths, self.length_allowances)
        share = (mean - self.usual) / (self.limit + most - self.usual).clamp(min=1e-12)
        return torch.cat([(mean - most * share.clamp(0, 1))[:, None], alarms], 1).amax(1)


def _ranges(signs: Tensor) -> Tensor:
    """A range reaches a little past nearly all inliers, but not to a few that are alien too."""
    if not signs.shape[1]:
        return signs.new_empty(3, 0)
    median = signs.median(0).values
    reaches = []
    for deviations in median - signs, signs - median:
        most, nearly_all = deviations.quantile(signs.new_tensor([0.975, 0.999]), 0)
        reaches.append((1.15 * torch.minimum(nearly_all, 2 * most)).clamp(min=_SMALLEST_REACH))
    return torch.stack([median, *reaches])
