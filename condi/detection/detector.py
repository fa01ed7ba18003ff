"""A trained classifier with a score and a threshold."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from condi import data
from condi.data import progress
from condi.data.datasets import Data, fetch, inputs_and_labels
from condi.data.preprocessing import PreprocessedDataset, Preprocessing
from condi.detection.scores import Statistics, compute
from condi.errors import InputError
from condi.models import Classifier
from condi.settings import SCORES, Settings

_BATCH_SIZE = 256
FALSE_ALARMS = 0.05


class ScoredInputs(NamedTuple):
    predicted: Tensor  # The number of each input's class.
    scores: dict[str, Tensor]
    features: Tensor | None


class Classification(NamedTuple):
    predicted_class: list[str]
    ood_score: Tensor
    is_ood: Tensor


def batches_of(inputs: Data) -> Iterator[tuple[Tensor, Tensor | None]]:
    """From a DataLoader, an iterator of batches, a Dataset or a tensor."""
    if isinstance(inputs, DataLoader | Iterator):
        return map(inputs_and_labels, inputs)
    if isinstance(inputs, Tensor):
        return map(inputs_and_labels, inputs.split(_BATCH_SIZE))
    rows = range(len(inputs))
    starts: Iterable[int] = rows[::_BATCH_SIZE]
    if isinstance(inputs, PreprocessedDataset) and len(rows) > 4 * _BATCH_SIZE:
        starts = progress.track(starts, inputs.samples.source, math.ceil(len(rows) / _BATCH_SIZE))
    return (fetch(inputs, rows[start : start + _BATCH_SIZE]) for start in starts)


@contextmanager
def eval_mode(model: Classifier) -> Iterator[torch.device]:
    """Gives the model's device, and puts each module's mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    device = model.head.weight.device
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            model.eval()
            yield device
    finally:
        for module, mode in modes.items():
            module.training = mode


class Detector:
    """`fit`, then `predict`: a higher score means more likely an outlier.

    One that `condi.load` gives also prepares its inputs as in training, and so takes a path, or
    lists of strings or of PIL images, or arrays.
    """

    def __init__(self, model: Classifier, settings: Settings = Settings()) -> None:
        self.model, self.settings = model, settings
        self.classes = [str(number) for number in range(model.head.out_features)]
        self.preprocessing: Preprocessing | None = None
        self.statistics: Statistics | None = None
        self.held_out: dict[str, Tensor] = {}  # Each score of the held-out inliers.

    def fit(
        self, inliers: Data, outliers: Data | None = None, held_out: Data | None = None
    ) -> "Detector":
        """Takes what the scores need from the training data, and the threshold from `held_out`.

        As in pytorch-ood, a row of `inliers` with a negative label is an outlier.
        """
        features, labels = self._features(inliers, labelled=True)
        if labels is None or not (labels >= 0).any():
            raise InputError("fit needs inliers with labels")
        outlier_features = features[labels < 0]
        if outliers is not None:
            outlier_features = torch.cat([outlier_features, self._features(outliers)[0]])
        self.statistics = Statistics.of(
            features[labels >= 0],
            labels[labels >= 0],
            outlier_features if len(outlier_features) else None,
            self.settings.react_percentile,
        )
        self.held_out = {} if held_out is None else self.run(held_out).scores
        return self

    @property
    def scores(self) -> list[str]:
        """Those that it can give."""
        has_outliers = self.statistics is None or self.statistics.outlier_mean is not None
        return [name for name in SCORES if has_outliers or name != "outlier-distance"]

    @property
    def score(self) -> str:
        """The one that it gives unless told otherwise."""
        return self.settings.score

    def predict(self, inputs: Data, score: str | None = None) -> Tensor:
        (scores,) = self.run(inputs, [score or self.score]).scores.values()
        return scores

    __call__ = predict

    def threshold(self, score: str | None = None, false_alarms: float = FALSE_ALARMS) -> float:
        """New inliers score above it at no more than this rate, on average."""
        if not 0 < false_alarms < 1:
            raise InputError(f"false_alarms must be between 0 and 1, got {false_alarms}")
        self._check([score := score or self.score])
        if not self.held_out:
            raise InputError("there is no threshold, as no inliers were held out")
        scores = self.held_out[score]
        # With too few to tell, the highest is the best that can be done.
        rank = min(math.ceil((len(scores) + 1) * (1 - false_alarms) - 1e-9), len(scores))
        return float(scores.kthvalue(max(rank, 1)).values)

    def classify(
        self, inputs: Data, score: str | None = None, false_alarms: float = FALSE_ALARMS
    ) -> Classification:
        threshold = self.threshold(score := score or self.score, false_alarms)
        predicted, scores, _ = self.run(inputs, [score])
        return Classification(
            [self.classes[i] for i in predicted.tolist()], scores[score], scores[score] > threshold
        )

    def run(
        self, inputs: Data, scores: Sequence[str] | None = None, features: bool = False
    ) -> ScoredInputs:
        """Several scores from one pass: by default all. The results are on the CPU."""
        names, inputs, parts = self._check(scores or self.scores), self._preprocessed(inputs), []
        assert self.statistics
        with eval_mode(self.model) as device:
            with torch.inference_mode(False):  # A score's step may need them in a backward pass.
                statistics = self.statistics.to(device)
            for batch, _ in batches_of(inputs):
                logits, z, found = compute(
                    self.model, statistics, self.settings, batch.to(device), names
                )
                kept = z if features else z.new_empty(len(z), 0)
                parts.append([x.cpu() for x in (logits.argmax(1), kept, *found.values())])
        if not parts:
            raise InputError("there are no inputs to score")
        predicted, z, *columns = map(torch.cat, zip(*parts, strict=True))
        # A NaN is above no threshold, and would pass for an inlier.
        if not (finite := torch.stack(columns).isfinite().all(0)).all():
            row = int(finite.byte().argmin())
            where = (
                inputs.samples.describe_location(row)
                if isinstance(inputs, PreprocessedDataset)
                else f"row {row}"
            )
            raise InputError(f"{where}: gives a score that is not finite")
        return ScoredInputs(
            predicted, dict(zip(found, columns, strict=True)), z if features else None
        )

    def state_dict(self) -> dict[str, Any]:
        """All that `fit` found. The model has its own."""
        assert self.statistics
        return {"statistics": asdict(self.statistics), "held_out": self.held_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.statistics, self.held_out = Statistics(**state["statistics"]), state["held_out"]

    def _check(self, names: Sequence[str]) -> Sequence[str]:
        if self.statistics is None:
            raise InputError("call fit first")
        for name in names:
            if name not in self.scores:
                why = "needs training outliers" if name in SCORES else f"is not in {SCORES}"
                raise InputError(f"the score {name!r} {why}")
        return names

    def _preprocessed(self, inputs: Data, fitting: bool = False, labelled: bool = False) -> Data:
        if self.preprocessing is None or isinstance(inputs, torch.utils.data.Dataset | DataLoader):
            return inputs
        if isinstance(inputs, os.PathLike):
            inputs = data.read(inputs, testing=not fitting)
        samples = inputs if isinstance(inputs, data.Samples) else self.preprocessing.samples(inputs)
        return PreprocessedDataset(samples, self.preprocessing, self.classes if labelled else None)

    def _features(self, inputs: Data, labelled: bool = False) -> tuple[Tensor, Tensor | None]:
        features, labels = [], []
        with eval_mode(self.model) as device:
            for batch, targets in batches_of(self._preprocessed(inputs, True, labelled)):
                features.append(self.model(batch.to(device))[1].float().cpu())
                labels += [] if targets is None or not labelled else [targets.cpu()]
        if not features:
            raise InputError("fit needs inputs")
        if not all(z.isfinite().all() for z in features):
            raise InputError("the model's features are not finite; training may have diverged")
        return torch.cat(features), torch.cat(labels) if labels else None
