"""The loss that each training method adds to the cross-entropy.

    total loss = cross_entropy(inlier logits, labels) + weight · term

In the formulas, z is the inliers' features, q the outliers' features, and HSIC the biased
estimator. Every term sees the whole batch of a step, from all processes.

"Wang et al. (2022)" is Wang, Zou, Lin, Ling, Pan, Yao and Mei, "Out-of-Distribution Detection via
Conditional Kernel Independence Model", NeurIPS 2022. It proposes Conditional-i, and compares it
with the other methods here.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from condi.errors import InputError
from condi.loss import ConditionalILoss
from condi.settings import METHODS, Settings
from hsic_kernels import IMQ, Gaussian, Kernel, Linear, hsic

# The bandwidth is this fraction of the median distance between inlier features. It is measured at
# the first step, and this many more times during the warm-up.
_SIGMA_FRACTION, _MEASUREMENTS = 0.5, 10


class Outputs(NamedTuple):
    """What the classifier gives for n inputs: (n, num_classes) and (n, feature_dim)."""

    logits: Tensor
    features: Tensor


class LossTerm(nn.Module):
    """The base class of the methods' losses.

    A subclass's `forward(inliers, labels, outliers)` returns the unweighted term as a scalar.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.weight = (
            METHODS[settings.method].weight if settings.weight is None else settings.weight
        )

    def weight_at(self, epochs_done: float) -> float:
        """The factor on the term after `epochs_done` epochs, which may be a fraction."""
        return self.weight

    def adapt(self, inliers: Outputs, epochs_done: float) -> None:
        """Lets the term tune itself to the inliers. It is called before each step's loss."""


class OutlierExposure(LossTerm):
    """`oe`: the mean over outliers and classes c of -log softmax(logits)_c.

    Outlier Exposure, a baseline in Wang et al. (2022). This is the cross-entropy from the uniform
    distribution, so it teaches the classifier to be unsure about outliers.
    """

    def forward(self, inliers: Outputs, labels: Tensor, outliers: Outputs) -> Tensor:
        return -outliers.logits.log_softmax(1).mean()


class Energy(LossTerm):
    """`energy`: mean relu(E(inlier) - margin_in)² + mean relu(margin_out - E(outlier))².

    Training with energy margins, a baseline in Wang et al. (2022). The energy E is
    -logsumexp(logits). It is pushed down for inliers and up for outliers.
    """

    def forward(self, inliers: Outputs, labels: Tensor, outliers: Outputs) -> Tensor:
        too_high = -inliers.logits.logsumexp(1) - self.settings.margin_in
        too_low = self.settings.margin_out + outliers.logits.logsumexp(1)
        return too_high.relu().square().mean() + too_low.relu().square().mean()


class _HSICTerm(LossTerm):
    """The base class of the terms that are HSIC on `rows` rows.

    HSIC shrinks as 1 / rows, so the default weight is multiplied by `rows`. The weight rises
    linearly during the warm-up, and meanwhile the bandwidth is measured, unless it is given.
    """

    def __init__(self, settings: Settings, rows: int) -> None:
        super().__init__(settings)
        if settings.weight is None:
            self.weight *= rows
        self.warmup = (
            settings.epochs / 5 if settings.warmup_epochs is None else settings.warmup_epochs
        )
        self.sigma, self._measured = settings.sigma or 1.0, 0

    def weight_at(self, epochs_done: float) -> float:
        weight = self.weight * (min(epochs_done / self.warmup, 1) if self.warmup else 1)
        # The linear kernel has no bandwidth, and its HSIC grows as the scale to the fourth.
        scaled = self.settings.kernel == "linear" and self.settings.weight is None
        return weight / (2 * self.sigma**2) ** 2 if scaled else weight

    def adapt(self, inliers: Outputs, epochs_done: float) -> None:
        """Sets sigma to half the median distance between inlier features, when that is due."""
        span = self.warmup or self.settings.epochs / 5
        due = min(int(_MEASUREMENTS * epochs_done / span), _MEASUREMENTS) + 1
        if self.settings.sigma is None and self._measured < due:
            distance = float(torch.pdist(inliers.features.detach().double()).nanmedian())
            sigma = _SIGMA_FRACTION * distance if 0 < distance < torch.inf else self.sigma
            # Sigma may only grow. The loss draws features together, and sigma would follow to zero.
            sigma = max(sigma, self.sigma) if self._measured else sigma
            self.set_extra_state({"sigma": sigma, "measured": due})

    def kernel(self) -> Kernel:
        radial = {"gaussian": Gaussian, "imq": IMQ}.get(self.settings.kernel)
        return radial(self.sigma) if radial else Linear()

    def get_extra_state(self) -> dict[str, Any]:
        return {"sigma": self.sigma, "measured": self._measured}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.sigma, self._measured = state["sigma"], state["measured"]


class Hood(_HSICTerm):
    """`hood`: HSIC(q, z), with the gradient reaching both.

    HOOD (its authors' code is jylins/hood), a baseline in Wang et al. (2022). HSIC needs equally
    many rows on both sides. So a longer q is cut into chunks as long as z, whose values are
    averaged, and rows that are left over on either side are not used.
    """

    def forward(self, inliers: Outputs, labels: Tensor, outliers: Outputs) -> Tensor:
        z, q = inliers.features, outliers.features
        rows = min(len(z), len(q))
        chunks = q[: len(q) // rows * rows].unflatten(0, (-1, rows))
        return hsic(chunks, z[:rows], self.kernel()).mean()


class ConditionalI(_HSICTerm):
    """`conditional-i`: the mean over classes c of HSIC(q, queue[c]).

    Conditional-i, from Wang et al. (2022). queue[c] holds recent detached inlier features of class
    c, and is read before the step's own inliers enter it. Two more methods use this term:

    - "conditional-i-generative", from the same paper, takes q from distorted inliers.
    - "hood-bank" is HSIC(q, queue), with one queue for all classes (`num_classes` is 1). That is
    our reading of the paper's baseline of this name.
    """

    def __init__(self, settings: Settings, num_classes: int, feature_dim: int) -> None:
        super().__init__(settings, settings.outlier_batch_size)
        sampled = settings.classes_per_step if num_classes > 1 else None
        if sampled and sampled > num_classes:
            raise InputError(f"classes_per_step is {sampled}, but there are {num_classes} classes")
        sizes = num_classes, feature_dim, settings.outlier_batch_size
        # The trainer gives every process the whole batch, so the bank need not gather it again.
        self.criterion = ConditionalILoss(
            *sizes, self.kernel(), sampled, seed=settings.seed, shared=False
        )

    def forward(self, inliers: Outputs, labels: Tensor, outliers: Outputs) -> Tensor:
        loss: Tensor = self.criterion(outliers.features)
        self.criterion.enqueue(inliers.features, labels % len(self.criterion.queue))
        return loss

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.criterion.kernel = self.kernel()  # type: ignore[assignment]


def build(settings: Settings, num_classes: int, feature_dim: int) -> LossTerm | None:
    """Returns the term of `settings.method`.

    "k-base", the plain classifier in Wang et al. (2022), is the cross-entropy alone, and gives
    None.
    """
    match settings.method:
        case "k-base":
            return None
        case "oe":
            return OutlierExposure(settings)
        case "energy":
            return Energy(settings)
        case "hood":
            return Hood(settings, min(settings.batch_size, settings.outlier_batch_size))
        case "hood-bank":
            return ConditionalI(settings, 1, feature_dim)
    return ConditionalI(settings, num_classes, feature_dim)
