"""Out-of-distribution scores. A higher score means more likely an outlier."""

import torch
from torch import Tensor

from condi.models import Classifier
from condi.training import Labelled


class Scorer:
    """Takes what the scores need from the training data, then scores any inputs in one pass."""

    @torch.no_grad()
    def __init__(self, model: Classifier, inliers: Labelled, outliers: Tensor) -> None:
        self._model = model.eval()
        features = model(inliers.inputs)[1]
        means = [features[inliers.labels == label].mean(0) for label in inliers.labels.unique()]
        self._longest_mean = torch.stack(means).norm(dim=1).max()
        self._outlier_mean = model(outliers)[1].mean(0)

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the predicted classes, and each score by name."""
        logits, features = self._model(inputs)
        return logits.argmax(1), {
            # In float32, confident predictions would all tie at 1.
            "maximum softmax": -logits.double().softmax(1).amax(1),
            # The authors' -max over c of |mean_c qᵀ|, whose outer product factorises.
            "feature norm (paper)": -features.norm(dim=1) * self._longest_mean,
            "outlier distance": -(features - self._outlier_mean).norm(dim=1),
        }
