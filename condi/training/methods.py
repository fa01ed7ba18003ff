"""What each method adds to the cross-entropy, unweighted. All see the whole batch of a step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from condi.errors import InputError
from condi.loss import ConditionalILoss
from condi.settings import METHODS, Settings
from hsic_kernels import IMQ, Gaussian, Kernel, Linear, hsic

# The bandwidth as a share of the inliers' median distance, and how often it is measured.
_SIGMA_FRACTION, _MEASUREMENTS = 0.5, 10


class Outputs(NamedTuple):
    logits: Tensor
    features: Tensor


class LossTerm(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.weight = (
            METHODS[settings.method].weight if settings.weight is None else settings.weight
        )

    def weight_at(self, epochs_done: float) -> float:
        return self.weight

    def adapt(self, inliers: Outputs, epochs_done: float) -> None:
        """Called before each step's loss."""


class OutlierExposure(LossTerm):
    def forward(self, inliers: Outputs, labels: Tensor, outliers: Outputs) -> Tensor:
        return -outliers.logits.log_softmax(1).mean()


class Energy(LossTerm):
    def forward(self, inliers: Outputs, labels: Tensor, outliers: Outputs) -> Tensor:
        too_high = -inliers.logits.logsumexp(1) - self.settings.margin_in
        too_low = self.settings.margin_out + outliers.logits.logsumexp(1)
        return too_high.relu().square().mean() + too_low.relu().square().mean()


class _HSICTerm(LossTerm):
    """A loss made of HSIC on `rows` rows. Its weight warms up, and meanwhile it finds its scale."""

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
        span = self.warmup or self.settings.epochs / 5
        due = min(int(_MEASUREMENTS * epochs_done / span), _MEASUREMENTS) + 1
        if self.settings.sigma is None and self._measured < due:
            distance = float(torch.pdist(inliers.features.detach().double()).nanmedian())
            sigma = _SIGMA_FRACTION * distance if 0 < distance < torch.inf else self.sigma
            # It never shrinks. The loss draws features together, and it would follow them to zero.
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
    def forward(self, inliers: Outputs, labels: Tensor, outliers: Outputs) -> Tensor:
        z, q = inliers.features, outliers.features
        rows = min(len(z), len(q))
        chunks = q[: len(q) // rows * rows].unflatten(0, (-1, rows))
        return hsic(chunks, z[:rows], self.kernel()).mean()


class ConditionalI(_HSICTerm):
    """With one class, it is HOOD-bank."""

    def __init__(self, settings: Settings, num_classes: int, feature_dim: int) -> None:
        super().__init__(settings, settings.outlier_batch_size)
        sampled = settings.classes_per_step if num_classes > 1 else None
        if sampled and sampled > num_classes:
            raise InputError(f"classes_per_step is {sampled}, but there are {num_classes} classes")
        sizes = num_classes, feature_dim, settings.outlier_batch_size
        # Every process is given the whole batch, so there is nothing left to share.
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
