"""Out-of-distribution scores. A higher score means more likely an outlier.

Each maps n inputs to n scores. In the formulas, z is an input's features, and mean_c the mean
feature of the training inliers of class c.

"Wang et al. (2022)" is Wang, Zou, Lin, Ling, Pan, Yao and Mei, "Out-of-Distribution Detection via
Conditional Kernel Independence Model", NeurIPS 2022.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from condi import cudnn
from condi.detection import neighbours
from condi.detection.joint import Clues, Joint, Terms
from condi.errors import InputError
from condi.models import Classifier
from condi.settings import Settings

_CHUNK_ROWS = 8192  # Fitting scores this many rows at a time, to bound its (rows, classes) arrays.
T = TypeVar("T", "Statistics", Joint)


@dataclass
class Statistics:
    """What the scores need to know of the training data, in float64.

    Its methods are the scores that depend on the features z, (n, feature_dim), and not on the
    logits. The names of its fields are keys in the checkpoint.
    """

    class_means: Tensor  # (classes, feature_dim)
    whitening: Tensor  # Takes the covariance within classes to the identity.
    outlier_mean: Tensor | None
    ceiling: float  # ReAct clips the features at this value.
    # (2, 2), for `combined`. The rows are hood and mahalanobis. The columns are the median of the
    # training inliers' scores, and the distance from there to their tail.
    usual: Tensor

    @classmethod
    def of(
        cls, inliers: Tensor, labels: Tensor, outliers: Tensor | None, percentile: float
    ) -> "Statistics":
        """Computes the statistics from the features of the training data.

        `inliers` is (n, feature_dim), `labels` (n,) and `outliers` (m, feature_dim). `percentile`
        is where ReAct clips, from 0 to 100. Rows with wild features are left out.
        """
        is_usual = ~_is_wild(inliers, labels)
        inliers, labels = inliers[is_usual], labels[is_usual]
        if outliers is not None:
            outliers = outliers[~_is_wild(outliers, labels.new_zeros(len(outliers)))]
        z = inliers.double()
        means, whitening = neighbours.class_means_and_whitening(z, labels, 1e-6)
        outlier_mean = None if outliers is None else outliers.double().mean(0)
        ceiling = float(np.percentile(inliers.numpy(), percentile))
        found = cls(means, whitening, outlier_mean, ceiling, z.new_empty(2, 2))
        for row, (score, tail) in enumerate([(found.hood, 0.95), (found.mahalanobis, 0.99)]):
            median, high = np.quantile(
                torch.cat([score(x) for x in z.split(_CHUNK_ROWS)]).numpy(), [0.5, tail]
            )
            found.usual[row] = z.new_tensor([median, high - median or 1])
        return found

    def norm(self, z: Tensor) -> Tensor:
        """`norm`: -max_c ‖mean_c zᵀ‖, which equals -‖z‖ · max_c ‖mean_c‖.

        The score of Conditional-i, from Wang et al. (2022). The second form needs no outer product.
        """
        score: Tensor = -z.norm(dim=1) * self.class_means.norm(dim=1).max()
        return score

    def hood(self, z: Tensor) -> Tensor:
        """`hood`: -max_c |mean_c · z|.

        The score of HOOD (its authors' code is jylins/hood), a baseline in Wang et al. (2022).
        """
        return -(z @ self.class_means.T).abs().amax(1)

    def mahalanobis(self, z: Tensor) -> Tensor:
        """`mahalanobis`: min_c (z - mean_c)ᵀ S⁻¹ (z - mean_c), for the within-class covariance S.

        The squared Mahalanobis distance to the nearest class, a baseline in Wang et al. (2022).
        """
        return neighbours.to_nearest_class(z, self.class_means, self.whitening)

    def outlier_distance(self, z: Tensor) -> Tensor:
        """`outlier-distance`: -‖z - the mean feature of the training outliers‖.

        This project's own score, from no paper. The HSIC losses draw the outliers' features
        together, at a point that need not be the origin.
        """
        assert self.outlier_mean is not None
        return -(z - self.outlier_mean).square().sum(1).sqrt()

    def combined(self, z: Tensor) -> Tensor:
        """`combined`: the maximum over s in (hood, mahalanobis) of (s - median) / (tail - median).

        This project's own score, from no paper. The median and the tail are of the training
        inliers' scores: the tail is the 95th percentile for hood, and the 99th for mahalanobis.

        Training makes outliers' features small, which hood sees and mahalanobis misses. But an
        input far from all the training data has large ones, which hood takes for an inlier's.
        """
        both = torch.stack([self.hood(z), self.mahalanobis(z)], 1)
        return ((both - self.usual[:, 0]) / self.usual[:, 1]).amax(1)


def _is_wild(z: Tensor, labels: Tensor) -> Tensor:
    """Which rows are over ten times as far from the centre as nine in ten are.

    One such row can outweigh all the others in a mean or a covariance. A class that lies so far out
    as a whole is not wild.
    """
    centre = z[:: len(z) // _CHUNK_ROWS + 1].median(0).values
    distances = torch.cat([(x.double() - centre).norm(dim=1) for x in z.split(_CHUNK_ROWS)])
    limit = 10 * distances.kthvalue(math.ceil(0.9 * len(z))).values
    is_far = (distances > limit) & (limit > 0)
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    is_far_class = 2 * classes[is_far].bincount(minlength=len(counts)) > counts
    wild: Tensor = is_far & ~is_far_class[classes]
    return wild


def softmax(logits: Tensor) -> Tensor:
    """`softmax`: -max_c softmax(logits)_c.

    The maximum softmax probability, which Wang et al. (2022) use for K-Base and Outlier Exposure.
    """
    return -logits.softmax(1).amax(1)


def odin(logits: Tensor, temperature: float) -> Tensor:
    """`odin`: -max_c softmax(logits / temperature)_c.

    ODIN, a baseline in Wang et al. (2022). Its perturbation of the input is in `compute`.
    """
    return softmax(logits / temperature)


def energy(logits: Tensor) -> Tensor:
    """`energy`: -logsumexp(logits).

    The energy score, a baseline in Wang et al. (2022).
    """
    return -logits.logsumexp(1)


def react(z: Tensor, head: nn.Linear, ceiling: float) -> Tensor:
    """`react`: -logsumexp(head(min(z, ceiling))).

    ReAct with the energy score, a baseline in Wang et al. (2022).
    """
    return energy(head(z.clamp(max=ceiling).to(head.weight.dtype)).double())


def learned(statistics: Statistics, logits: Tensor, z: Tensor) -> dict[str, Tensor]:
    """The terms of `joint` that are scores of their own too."""
    found = {
        "mahalanobis": statistics.mahalanobis(z).sqrt(),
        "energy": energy(logits),
        "hood": statistics.hood(z),
    }
    if statistics.outlier_mean is not None:
        found["outlier-distance"] = statistics.outlier_distance(z)
    return found


def moved(fitted: T, device: torch.device) -> T:
    tensors: dict[str, Any] = {
        field.name: x.to(device)
        for field in fields(fitted)
        if torch.is_tensor(x := getattr(fitted, field.name))
    }
    return replace(fitted, **tensors)


class Computed(NamedTuple):
    predicted: Tensor
    features: Tensor
    scores: dict[str, Tensor]  # All but `joint`,
    terms: Terms | None  # for which these are.


@torch.no_grad()
def compute(
    model: Classifier,
    statistics: Statistics,
    joint: Joint | None,
    settings: Settings,
    inputs: Tensor,
    names: Collection[str],
) -> Computed:
    """Computes the named scores of a batch.

    One forward pass gives every score. With an epsilon above 0, ODIN and Mahalanobis each take a
    backward and another forward pass, to score the perturbed input x - epsilon · sign(d score /
    dx).
    """

    formulas: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "norm": lambda _, z: statistics.norm(z),
        "hood": lambda _, z: statistics.hood(z),
        "softmax": lambda logits, _: softmax(logits),
        "odin": lambda logits, _: odin(logits, settings.odin_temperature),
        "mahalanobis": lambda _, z: statistics.mahalanobis(z),
        "energy": lambda logits, _: energy(logits),
        "react": lambda _, z: react(z, model.head, statistics.ceiling),
        "outlier-distance": lambda _, z: statistics.outlier_distance(z),
        "combined": lambda _, z: statistics.combined(z),
    }
    epsilons = {"odin": settings.odin_epsilon, "mahalanobis": settings.mahalanobis_epsilon}
    embedded = model.embed(inputs)

    def outputs(x: Tensor) -> list[Tensor]:
        # In float32 the softmax of confident rows would round to 1, and their scores would tie.
        return [part.double() for part in model.from_embedded(x)]

    def perturbed(name: str) -> list[Tensor]:
        """The logits and features after the input is perturbed so as to lower the score."""
        if not embedded.is_floating_point():
            raise InputError(f"{name} cannot take a step on token ids; set its epsilon to 0")
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        with torch.inference_mode(False), torch.enable_grad(), cudnn.flags(enabled=False):
            x = embedded.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(formulas[name](*outputs(x)).sum(), x)
        return outputs(embedded - epsilons[name] * gradient.sign())

    logits, z = plain = outputs(embedded)
    scores = {
        name: formulas[name](*(perturbed(name) if epsilons.get(name) else plain))
        for name in names
        if name != "joint"
    }
    terms = None
    if joint and "joint" in names:
        clues = Clues.of(model, inputs, embedded, z)
        terms = joint.terms(clues, learned(statistics, logits, z), logits.argmax(1))
    return Computed(logits.argmax(1), z.float(), scores, terms)
