"""`Detector`: a trained classifier, together with a score and a threshold for outliers."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from condi import data
from condi.data import progress
from condi.data.datasets import Data, fetch, inputs_and_labels
from condi.data.preprocessed import PreprocessedDataset
from condi.data.preprocessing import Preprocessing
from condi.detection import calibration
from condi.detection.calibration import FALSE_ALARMS
from condi.detection.joint import Clues, Joint, Terms
from condi.detection.neighbours import Reservoir
from condi.detection.scores import Computed, Statistics, compute, learned, moved
from condi.errors import InputError
from condi.models import Classifier, Wrapped
from condi.settings import SCORES, Settings

_BATCH_SIZE = 256
_NOT_FINITE = "gives a score that is not finite"
_FEWEST_HELD_OUT = 10  # With fewer, `joint` is calibrated on training rows,
_CALIBRATING_ROWS = 2000  # of which it takes so many.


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
        starts = progress.track(starts, inputs.samples.source, len(rows[::_BATCH_SIZE]))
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
        model: The trained classifier. It is used on the device that it is on. Besides a Classifier,
            it may be any module whose last nn.Linear gives its logits, as in torchvision and timm.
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

    def __init__(self, model: nn.Module, settings: Settings = Settings()) -> None:
        model = model if isinstance(model, Classifier) else Wrapped(model)
        self.model, self.settings = model, settings
        self.classes = [str(number) for number in range(model.head.out_features)]
        self.preprocessing: Preprocessing | None = None
        self.schema = data.Schema()  # How it reads a table.
        self.statistics: Statistics | None = None
        self.joint: Joint | None = None
        self.held_out: dict[str, Tensor] = {}  # The held-out inliers' scores, by name.

    def fit(
        self,
        inliers: Data,
        outliers: Data | None = None,
        held_out: Data | None = None,
        shortened: Data | None = None,
    ) -> "Detector":
        """Computes the statistics that the scores need, such as the class means.

        Args:
            inliers: The training data, as a Dataset or a DataLoader of (input, label). As in
                pytorch-ood, a row with a negative label counts as an outlier.
            outliers: Training outliers, (m, ...). Only the score "outlier-distance" needs them.
            held_out: Inliers that the model was not trained on, (k, ...). Their scores set the
                threshold, which `threshold` and `classify` need. With labels, they also show what
                allowance the score "joint" must make for a rare class.
            shortened: For `train_files`: parts of held-out texts, which show the same for length.

        Returns:
            The detector itself.

        Example:
            >>> import condi, torch
            >>> detector = condi.Detector(condi.Classifier(torch.nn.Linear(4, 8), 8, 2))
            >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
            >>> detector.fit(inliers, torch.randn(9, 4) + 5, torch.randn(20, 4)) is detector
            True
        """
        features, labels = self._features(inliers, sample := Reservoir())
        outlier_features = features[labels < 0]
        if outliers is not None:
            outlier_features = torch.cat([outlier_features, self._features(outliers)[0]])
        self.statistics = Statistics.of(
            features[labels >= 0],
            labels[labels >= 0],
            outlier_features if len(outlier_features) else None,
            self.settings.react_percentile,
        )
        kept, z, *clues = sample.rows()
        self.joint = Joint.of(self.model, Clues(*clues), kept, bool(len(outlier_features)))
        sizes, self.held_out = labels[labels >= 0].bincount(minlength=len(self.classes)), {}
        found = None
        if held_out is not None:
            found, labels = self._compute(self._preprocessed(held_out), self.scores)
        if found and found.terms and len(labels) >= _FEWEST_HELD_OUT:
            terms = found.terms
        else:
            labels, z, *clues = (x[:_CALIBRATING_ROWS] for x in (kept, z, *clues))
            with eval_mode(self.model) as device:
                head = self.model.head
                logits = head(z.to(device, head.weight.dtype)).double().cpu()
            scores = learned(self.statistics, logits, z.double())
            terms = self.joint.terms(Clues(*clues), scores, logits.argmax(1), stored=True)
        self.joint.calibrate(terms, labels, sizes, shortened and self._terms(shortened))
        if found:
            self.held_out = self._finished(found, held_out).scores
        return self

    @property
    def scores(self) -> list[str]:
        """The names of the scores that this detector can give.

        "outlier-distance" is left out once it has been fitted without outliers, and "joint"
        for a run in format 1.

        Example:
            >>> import condi, torch
            >>> condi.Detector(condi.Classifier(torch.nn.Linear(4, 8), 8, 2)).scores[:3]
            ['norm', 'hood', 'softmax']
        """
        has_outliers = self.statistics is None or self.statistics.outlier_mean is not None
        lacks = {"outlier-distance": not has_outliers, "joint": self.statistics and not self.joint}
        return [name for name in SCORES if not lacks.get(name)]

    @property
    def score(self) -> str:
        """The name of the score that is used when a call names none.

        Example:
            >>> import condi, torch
            >>> condi.Detector(condi.Classifier(torch.nn.Linear(4, 8), 8, 2)).score
            'joint'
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
        1 held-out inliers. With fewer, it is their highest score, and there is a warning.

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
        held_out = self._held_out_scores(score)
        calibration.warn_if_too_few(len(held_out), false_alarms)
        return calibration.threshold(held_out, false_alarms)

    def p_values(self, ood_score: Tensor, score: str | None = None) -> Tensor:
        """Returns, for each score, the chance that a new inlier's is at least as high.

        They are conformal p-values: an inlier's is at most p with a chance of at most p. The least
        is 1 / (1 + the number of held-out inliers).

        Args:
            ood_score: Scores from `predict` or `classify`.
            score: Their name. By default `self.score`.

        Example:
            >>> import condi, torch
            >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
            >>> detector = condi.Detector(condi.Classifier(torch.nn.Identity(), 4, 2))
            >>> detector = detector.fit(inliers, held_out=torch.randn(99, 4))
            >>> detector.p_values(detector(torch.full((1, 4), 99.0))).tolist()
            [0.01]
        """
        ood_score = torch.as_tensor(ood_score, dtype=torch.float64, device="cpu")
        return calibration.p_values(self._held_out_scores(score), ood_score)

    def _held_out_scores(self, score: str | None) -> Tensor:
        self._check([score := score or self.score])
        if not self.held_out:
            raise InputError("there is no threshold, as no inliers were held out")
        return self.held_out[score]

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
        names, inputs = self._check(scores or self.scores), self._preprocessed(inputs)
        scored = self._finished(self._compute(inputs, names, features)[0], inputs)
        by_name = {name: scored.scores[name] for name in names}
        return ScoredInputs(scored.predicted, by_name, scored.features if features else None)

    def _compute(
        self, inputs: Data, names: Sequence[str], features: bool = False
    ) -> tuple[Computed, Tensor]:
        """Also returns each input's label, or its predicted class if it has none."""
        assert self.statistics
        parts = []
        with eval_mode(self.model) as device:
            # Perturbing an input takes a backward pass, which cannot use inference tensors.
            with torch.inference_mode(False):
                fitted = moved(self.statistics, device), self.joint and moved(self.joint, device)
            for batch, labels in batches_of(inputs):
                x = compute(self.model, *fitted, self.settings, batch.to(device), names)
                predicted = x.predicted.cpu()
                if isinstance(labels, Tensor) and labels.shape == predicted.shape:
                    known = (labels >= 0) & (labels < len(self.classes))
                    labels = torch.where(known.cpu(), labels.long().cpu(), predicted)
                else:
                    labels = predicted
                z = x.features if features else x.features.new_empty(len(batch), 0)
                row = [labels, predicted, z, *x.scores.values(), *(x.terms or ())]
                parts.append([column.cpu() for column in row])
        if not parts:
            raise InputError("there are no inputs to score")
        labels, predicted, z, *rest = map(torch.cat, zip(*parts, strict=True))
        terms = Terms(*rest[len(x.scores) :]) if x.terms else None
        return Computed(predicted, z, dict(zip(x.scores, rest, strict=False)), terms), labels

    def _terms(self, inputs: Data) -> Terms:
        terms = self._compute(inputs, ["joint"])[0].terms
        assert terms
        return terms

    def _finished(self, found: Computed, inputs: Data) -> ScoredInputs:
        scores = found.scores | (
            {"joint": self.joint(found.terms)} if self.joint and found.terms else {}
        )
        # A NaN is above no threshold, and would pass for an inlier.
        is_finite = torch.stack(list(scores.values())).isfinite().all(0)
        for row in (~is_finite).nonzero().flatten().tolist():
            if not isinstance(inputs, PreprocessedDataset):
                raise InputError(f"row {row}: {_NOT_FINITE}")
            inputs.refuse(row, _NOT_FINITE)
        return ScoredInputs(found.predicted, scores, found.features)

    def state_dict(self) -> dict[str, Any]:
        """Returns what `fit` computed: the statistics, and the held-out inliers' scores.

        The model's weights and the settings are not included.

        Example:
            >>> import condi, torch
            >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
            >>> detector = condi.Detector(condi.Classifier(torch.nn.Linear(4, 8), 8, 2))
            >>> list(detector.fit(inliers).state_dict())
            ['statistics', 'held_out', 'joint']
        """
        assert self.statistics
        return {
            "statistics": asdict(self.statistics),
            "held_out": self.held_out,
            "joint": self.joint and asdict(self.joint),
        }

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
        self.joint = Joint(**state["joint"]) if state.get("joint") else None
        if not self.joint and self.score == "joint":  # A state from before there was that score.
            self.settings = replace(self.settings, score="combined")

    def _check(self, names: Sequence[str]) -> Sequence[str]:
        """Returns the names, or raises an InputError for a score that it cannot give."""
        if self.statistics is None:
            raise InputError("call fit first")
        for name in names:
            if name not in self.scores:
                why = {
                    "outlier-distance": "needs training outliers",
                    "joint": "needs a run in format 2; train or fit again",
                }.get(name, f"is not in {SCORES}")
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

    def _features(self, inputs: Data, sample: Reservoir | None = None) -> tuple[Tensor, Tensor]:
        """The features of all the inputs, on the CPU, and their labels if they are the inliers.

        Of those, `sample` keeps some rows' features and Clues.
        """
        features, labels = [], []
        with eval_mode(self.model) as device:
            for batch, targets in batches_of(self._preprocessed(inputs, True, bool(sample))):
                embedded = self.model.embed(on_device := batch.to(device))
                features.append((z := self.model.from_embedded(embedded)[1]).float().cpu())
                if sample and targets is not None:
                    labels.append(targets := targets.long().cpu())
                    clues, rows = Clues.of(self.model, on_device, embedded, z), targets >= 0
                    sample.add(targets[rows], *(x.cpu()[rows] for x in (z, *clues)))
        if not features:
            raise InputError("fit needs inputs")
        if not all(z.isfinite().all() for z in features):
            raise InputError("the model's features are not finite; training may have diverged")
        every = torch.cat(labels) if labels else torch.zeros(0, dtype=torch.int64)
        if sample and not (every >= 0).any():
            raise InputError("fit needs inliers with labels")
        if sample and every.max() >= len(self.classes):
            raise InputError(f"labels must be below {len(self.classes)}, got {int(every.max())}")
        return torch.cat(features), every
