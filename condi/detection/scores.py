"""Out-of-distribution scores. A higher score means more likely an outlier."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from condi.models import Classifier
from condi.settings import Settings

_CHUNK_ROWS = 8192  # At a time, against every class.


@dataclass
class Statistics:
    """What the scores need of the training data, in float64, and the scores of features alone."""

    class_means: Tensor
    whitening: Tensor  # Takes the covariance within classes to the identity.
    outlier_mean: Tensor | None
    ceiling: float  # Where ReAct clips.
    # For hood and for mahalanobis: the inliers' median, and how far above it their tail begins.
    usual: Tensor

    @classmethod
    def of(
        cls, inliers: Tensor, labels: Tensor, outliers: Tensor | None, percentile: float
    ) -> "Statistics":
        z = inliers.double()
        _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
        means = z.new_zeros(len(counts), z.shape[1]).index_add_(0, classes, z) / counts[:, None]
        residuals = z - means[classes]
        variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(z))
        # Units that no inlier ever excites have no variance.
        whitening = axes / (variances + 1e-6 * variances.mean() + 1e-30).sqrt()
        outlier_mean = None if outliers is None else outliers.double().mean(0)
        ceiling = float(np.percentile(inliers.numpy(), percentile))
        found = cls(means, whitening, outlier_mean, ceiling, z.new_empty(2, 2))
        for row, (score, tail) in enumerate([(found.hood, 0.95), (found.mahalanobis, 0.99)]):
            median, high = np.quantile(
                torch.cat([score(x) for x in z.split(_CHUNK_ROWS)]).numpy(), [0.5, tail]
            )
            found.usual[row] = z.new_tensor([median, high - median or 1])
        return found

    def to(self, device: torch.device) -> "Statistics":
        moved: dict[str, Any] = {
            k: x.to(device) if torch.is_tensor(x) else x for k, x in vars(self).items()
        }
        return Statistics(**moved)

    def norm(self, z: Tensor) -> Tensor:
        """The authors' -max over c of |mean_c zᵀ|, whose outer product factorises."""
        score: Tensor = -z.norm(dim=1) * self.class_means.norm(dim=1).max()
        return score

    def hood(self, z: Tensor) -> Tensor:
        return -(z @ self.class_means.T).abs().amax(1)

    def mahalanobis(self, z: Tensor) -> Tensor:
        """The squared distance to the nearest class."""
        centre = self.class_means.mean(0)
        whitened, means = ((x - centre) @ self.whitening for x in (z, self.class_means))
        return (whitened - means[torch.cdist(whitened.detach(), means).argmin(1)]).square().sum(1)

    def outlier_distance(self, z: Tensor) -> Tensor:
        assert self.outlier_mean is not None
        return -(z - self.outlier_mean).square().sum(1).sqrt()

    def combined(self, z: Tensor) -> Tensor:
        """Training makes outliers' features small, which hood sees and mahalanobis misses. But an
        input far from all the training data has large ones, which hood takes for an inlier's."""
        both = torch.stack([self.hood(z), self.mahalanobis(z)], 1)
        return ((both - self.usual[:, 0]) / self.usual[:, 1]).amax(1)


@torch.no_grad()
def compute(
    model: Classifier,
    statistics: Statistics,
    settings: Settings,
    inputs: Tensor,
    names: Collection[str],
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Returns the logits, the features, and the named scores.

    One pass gives every score. ODIN and Mahalanobis each take two more if they have a step.
    """

    def react(logits: Tensor, z: Tensor) -> Tensor:
        clipped: Tensor = model.head(z.clamp(max=statistics.ceiling).to(model.head.weight.dtype))
        return -clipped.double().logsumexp(1)

    formulas: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "norm": lambda _, z: statistics.norm(z),
        "hood": lambda _, z: statistics.hood(z),
        "softmax": lambda logits, _: -logits.softmax(1).amax(1),
        "odin": lambda logits, _: -(logits / settings.odin_temperature).softmax(1).amax(1),
        "mahalanobis": lambda _, z: statistics.mahalanobis(z),
        "energy": lambda logits, _: -logits.logsumexp(1),
        "react": react,
        "outlier-distance": lambda _, z: statistics.outlier_distance(z),
        "combined": lambda _, z: statistics.combined(z),
    }
    epsilons = {"odin": settings.odin_epsilon, "mahalanobis": settings.mahalanobis_epsilon}
    embedded = model.embed(inputs)

    def outputs(x: Tensor) -> list[Tensor]:
        return [part.double() for part in model.from_embedded(x)]  # Or confident rows would tie.

    def perturbed(name: str) -> list[Tensor]:
        """After a step on the input that lowers the score."""
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        with torch.inference_mode(False), torch.enable_grad(), torch.backends.cudnn.flags(False):
            x = embedded.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(formulas[name](*outputs(x)).sum(), x)
        return outputs(embedded - epsilons[name] * gradient.sign())

    logits, z = plain = outputs(embedded)
    scores = {
        name: formulas[name](*(perturbed(name) if epsilons.get(name) else plain)) for name in names
    }
    return logits, z.float(), scores
