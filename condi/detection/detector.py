"""`Detector`: a trained classifier, together with a score and a threshold for outliers."""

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
_NOT_FINITE = "gives a score that is not finite"
FALSE_ALARMS = 0.05


class ScoredInputs(NamedTuple):
    """What `Detector.run` returns for n inputs, on the CPU."""

    predicted: Tensor  # The index of each input's class.
    scores: dict[str, Tensor]
    features: Tensor | None


class Classification(NamedTuple):
    """What `Detector.classify` returns for n inputs, on the CPU."""

    predicted_class: list[str]
    ood_score: Tensor
    is_ood: Tensor


def batches_of(inputs: Data) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yields (inputs, labels or None) from a DataLoader, an iterator, a Dataset or a tensor."""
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
    """Runs the block in evaluation mode, without gradients or autocast.

    It yields the model's device. Afterwards each module is back in the mode that it had.
    """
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
    """Scores inputs with a trained classifier. A higher score means more likely an outlier.

    Call `fit`, and then `predict` or `classify`. `train`, `train_files` and `load` return a
    detector that is fitted already.

    Inputs may be a tensor of shape (n, ...), a Dataset, a DataLoader or an iterator of batches. A
    detector for data that condi read from files also preprocesses as in training. It takes a
    `pathlib.Path`, a data frame, an array or tensor of raw data, or a list of strings or of PIL
    images, and assumes that a Dataset or a DataLoader is preprocessed already.

    Args:
        model: The trained classifier. It is used on the device that it is on.
        settings: Only `score` and the scores' parameters matter here: `odin_temperature`,
            `odin_epsilon`, `mahalanobis_epsilon` and `react_percentile`.

    Attributes:
        classes: The name of each class. They are "0", "1", ... unless they were read from files.

    Example:
        >>> import condi, torch
        >>> model = condi.Classifier(torch.nn.Linear(4, 8), feature_dim=8, num_classes=2)
        >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
        >>> detector = condi.Detector(model, condi.Settings(score="energy")).fit(inliers)
        >>> detector(torch.randn(5, 4)).shape
        torch.Size([5])
    """

    def __init__(self, model: Classifier, settings: Settings = Settings()) -> None:
        self.model, self.settings = model, settings
        self.classes = [str(number) for number in range(model.head.out_features)]
        self.preprocessing: Preprocessing | None = None
        self.schema = data.Schema()  # How it reads a table.
        self.statistics: Statistics | None = None
        self.held_out: dict[str, Tensor] = {}  # The held-out inliers' scores, by name.

    def fit(
        self, inliers: Data, outliers: Data | None = None, held_out: Data | None = None
    ) -> "Detector":
        """Computes the statistics that the scores need, such as the class means.

        Args:
            inliers: The training data, as a Dataset or a DataLoader of (input, label). As in
                pytorch-ood, a row with a negative label counts as an outlier.
            outliers: Training outliers, (m, ...). Only the score "outlier-distance" needs them.
            held_out: Inliers that the model was not trained on, (k, ...). Their scores set the
                threshold, which `threshold` and `classify` need.

        Returns:
            The detector itself.

        Example:
            >>> import condi, torch
            >>> detector = condi.Detector(condi.Classifier(torch.nn.Linear(4, 8), 8, 2))
            >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
            >>> detector.fit(inliers, torch.randn(9, 4) + 5, torch.randn(20, 4)) is detector
            True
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
        """The names of the scores that this detector can give.

        "outlier-distance" is left out once it has been fitted without outliers.

        Example:
            >>> import condi, torch
            >>> condi.Detector(condi.Classifier(torch.nn.Linear(4, 8), 8, 2)).scores[:3]
            ['norm', 'hood', 'softmax']
        """
        has_outliers = self.statistics is None or self.statistics.outlier_mean is not None
        return [name for name in SCORES if has_outliers or name != "outlier-distance"]

    @property
    def score(self) -> str:
        """The name of the score that is used when a call names none.

        Example:
            >>> import condi, torch
            >>> condi.Detector(condi.Classifier(torch.nn.Linear(4, 8), 8, 2)).score
            'combined'
        """
        return self.settings.score

    def predict(self, inputs: Data, score: str | None = None) -> Tensor:
        """Scores each input. Calling the detector does the same.

        Args:
            inputs: n inputs, in any of the forms that the class takes.
            score: One of `self.scores`. By default `self.score`.

        Returns:
            The scores, (n,), in float64 on the CPU. Higher means more likely an outlier.

        Example:
            >>> import condi, torch
            >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
            >>> detector = condi.Detector(condi.Classifier(torch.nn.Identity(), 4, 2)).fit(inliers)
            >>> near, far = detector.predict(torch.tensor([[0.0] * 4, [99.0] * 4]), "mahalanobis")
            >>> bool(far > near)
            True
        """
        (scores,) = self.run(inputs, [score or self.score]).scores.values()
        return scores

    __call__ = predict

    def threshold(self, score: str | None = None, false_alarms: float = FALSE_ALARMS) -> float:
        """Returns the score above which an input is flagged as an outlier.

        It is a quantile of the held-out inliers' scores. New inliers that are like those exceed it
        at no more than the rate `false_alarms`, on average. That takes at least 1 / false_alarms -
        1 held-out inliers. With fewer, it is their highest score.

        Args:
            score: One of `self.scores`. By default `self.score`.
            false_alarms: The fraction of inliers that may be flagged, between 0 and 1.

        Raises:
            InputError: If no inliers were held out.

        Example:
            >>> import condi, torch
            >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
            >>> detector = condi.Detector(condi.Classifier(torch.nn.Identity(), 4, 2))
            >>> detector = detector.fit(inliers, held_out=torch.randn(99, 4))
            >>> detector.threshold(false_alarms=0.01) > detector.threshold(false_alarms=0.2)
            True
        """
        if not 0 < false_alarms < 1:
            raise InputError(f"false_alarms must be between 0 and 1, got {false_alarms}")
        self._check([score := score or self.score])
        if not self.held_out:
            raise InputError("there is no threshold, as no inliers were held out")
        scores = self.held_out[score]
        # The + 1 counts the new inlier among the held-out ones. If there are too few for this
        # rate, the highest score is the best threshold that they allow.
        rank = min(math.ceil((len(scores) + 1) * (1 - false_alarms) - 1e-9), len(scores))
        return float(scores.kthvalue(max(rank, 1)).values)

    def classify(
        self, inputs: Data, score: str | None = None, false_alarms: float = FALSE_ALARMS
    ) -> Classification:
        """Predicts each input's class, and flags those whose score is above the threshold.

        Args:
            inputs: n inputs, in any of the forms that the class takes.
            score: One of `self.scores`. By default `self.score`.
            false_alarms: The fraction of inliers that may be flagged. See `threshold`.

        Returns:
            A named tuple of `predicted_class`, a list of n names; `ood_score`, (n,) in float64; and
            `is_ood`, (n,) booleans. These are the columns that `condi score` writes.

        Example:
            >>> import condi, torch
            >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
            >>> detector = condi.Detector(condi.Classifier(torch.nn.Identity(), 4, 2))
            >>> detector = detector.fit(inliers, held_out=torch.randn(99, 4))
            >>> detector.classify(torch.tensor([[0.0] * 4, [99.0] * 4]), "mahalanobis").is_ood
            tensor([False,  True])
        """
        threshold = self.threshold(score := score or self.score, false_alarms)
        predicted, scores, _ = self.run(inputs, [score])
        return Classification(
            [self.classes[i] for i in predicted.tolist()], scores[score], scores[score] > threshold
        )

    def run(
        self, inputs: Data, scores: Sequence[str] | None = None, features: bool = False
    ) -> ScoredInputs:
        """Gives the predicted classes, several scores and the features, from one pass.

        Args:
            inputs: n inputs, in any of the forms that the class takes.
            scores: Names from `self.scores`. By default all of them.
            features: Whether to return the features too.

        Returns:
            A named tuple, on the CPU, of `predicted`, (n,) class indices; `scores`, a dictionary
            from each name to (n,) in float64; and `features`, (n, feature_dim) or None.

        Raises:
            InputError: If there are no inputs, or a score is not finite.

        Example:
            >>> import condi, torch
            >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
            >>> detector = condi.Detector(condi.Classifier(torch.nn.Linear(4, 8), 8, 2))
            >>> result = detector.fit(inliers).run(torch.randn(5, 4), ["norm", "energy"], True)
            >>> list(result.scores), result.features.shape
            (['norm', 'energy'], torch.Size([5, 8]))
        """
        names, inputs, parts = self._check(scores or self.scores), self._preprocessed(inputs), []
        assert self.statistics
        with eval_mode(self.model) as device:
            # Perturbing an input takes a backward pass, which cannot use inference tensors.
            with torch.inference_mode(False):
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
        for row in (
            torch.stack(columns).isfinite().all(0).logical_not().nonzero().flatten().tolist()
        ):
            if not isinstance(inputs, PreprocessedDataset):
                raise InputError(f"row {row}: {_NOT_FINITE}")
            inputs.refuse(row, _NOT_FINITE)
        return ScoredInputs(
            predicted, dict(zip(found, columns, strict=True)), z if features else None
        )

    def state_dict(self) -> dict[str, Any]:
        """Returns what `fit` computed: the statistics, and the held-out inliers' scores.

        The model's weights and the settings are not included.

        Example:
            >>> import condi, torch
            >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
            >>> detector = condi.Detector(condi.Classifier(torch.nn.Linear(4, 8), 8, 2))
            >>> list(detector.fit(inliers).state_dict())
            ['statistics', 'held_out']
        """
        assert self.statistics
        return {"statistics": asdict(self.statistics), "held_out": self.held_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `fit` computed, so that it need not run again.

        Args:
            state: The `state_dict()` of a detector with the same model weights and settings.

        Example:
            >>> import condi, torch
            >>> x, model = torch.randn(40, 4), condi.Classifier(torch.nn.Linear(4, 8), 8, 2)
            >>> inliers = torch.utils.data.TensorDataset(x, torch.arange(40) % 2)
            >>> fitted, copy = condi.Detector(model).fit(inliers), condi.Detector(model)
            >>> copy.load_state_dict(fitted.state_dict())
            >>> torch.equal(copy.predict(x), fitted.predict(x))
            True
        """
        self.statistics, self.held_out = Statistics(**state["statistics"]), state["held_out"]

    def _check(self, names: Sequence[str]) -> Sequence[str]:
        """Returns the names, or raises an InputError for a score that it cannot give."""
        if self.statistics is None:
            raise InputError("call fit first")
        for name in names:
            if name not in self.scores:
                why = "needs training outliers" if name in SCORES else f"is not in {SCORES}"
                raise InputError(f"the score {name!r} {why}")
        return names

    def _preprocessed(self, inputs: Data, fitting: bool = False, labelled: bool = False) -> Data:
        """Reads and preprocesses raw inputs, if this detector has a preprocessing.

        `fitting` selects the training files of a CIFAR folder, and `labelled` asks for labels.
        """
        if self.preprocessing is None or isinstance(inputs, torch.utils.data.Dataset | DataLoader):
            return inputs
        if isinstance(inputs, os.PathLike) or data.tables.is_frame(inputs):
            inputs = data.read(inputs, not fitting, self.schema)
        samples = inputs if isinstance(inputs, data.Samples) else self.preprocessing.samples(inputs)
        return PreprocessedDataset(samples, self.preprocessing, self.classes if labelled else None)

    def _features(self, inputs: Data, labelled: bool = False) -> tuple[Tensor, Tensor | None]:
        """The features of all the inputs, on the CPU, and their labels if `labelled`."""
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
