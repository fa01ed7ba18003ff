"""The Conditional-i loss."""

from numbers import Integral

import torch
from torch import Tensor, nn

from hsic_kernels import Kernel, KernelModule, conditional_hsic


class ConditionalILoss(nn.Module):
    """The mean over classes c of HSIC(outlier features, queue[c]), unweighted.

    `queue` is (num_classes, queue_size, feature_dim). It starts as standard normal noise, and
    `enqueue` replaces each class's oldest rows. `classes_per_step` draws that many classes at
    random for each call, as the paper does. By default the mean is over all of them.
    """

    queue: Tensor
    cursor: Tensor  # The slot of each class's oldest row.

    def __init__(
        self,
        num_classes: int,
        feature_dim: int,
        queue_size: int,
        kernel: Kernel,
        classes_per_step: int | None = None,
    ) -> None:
        super().__init__()
        _check_count("num_classes", num_classes, 1)
        _check_count("feature_dim", feature_dim, 1)
        _check_count("queue_size", queue_size, 2)
        if classes_per_step is not None:
            _check_count("classes_per_step", classes_per_step, 1)
            if classes_per_step > num_classes:
                raise ValueError(
                    f"classes_per_step must be at most num_classes = {num_classes}, "
                    f"got {classes_per_step}"
                )
        self.kernel = KernelModule(kernel)
        self.classes_per_step = classes_per_step
        self.register_buffer("queue", torch.randn(num_classes, queue_size, feature_dim))
        self.register_buffer("cursor", torch.zeros(num_classes, dtype=torch.int64))

    def forward(self, outlier_features: Tensor) -> Tensor:
        """Takes (rows, feature_dim), and cuts it into chunks as long as a queue.

        A shorter last chunk meets the first slots of each queue, and the chunks' losses are
        averaged by their numbers of rows. A last chunk of one row has no HSIC and is left out.
        """
        self._check_features("outlier_features", outlier_features)
        classes, size, width = self.queue.shape
        rows = outlier_features.shape[0]
        if rows < 2:
            raise ValueError(f"outlier_features must have at least 2 rows, got {rows}")
        bank, kernel = self.queue, self.kernel()
        if self.classes_per_step is not None:
            bank = bank[torch.randperm(classes, device=bank.device)[: self.classes_per_step]]
        if rows <= size:
            return conditional_hsic(outlier_features, bank[:, :rows], kernel)
        rest = rows % size
        chunks = outlier_features[: rows - rest].reshape(-1, size, width)
        loss = conditional_hsic(chunks, bank, kernel).mean()
        if rest < 2:
            return loss
        last = conditional_hsic(outlier_features[rows - rest :], bank[:, :rest], kernel)
        return torch.lerp(loss, last, rest / rows)

    @torch.no_grad()
    def enqueue(self, inlier_features: Tensor, labels: Tensor) -> None:
        """Adds (rows, feature_dim) to the queues of the labels. Rows that are not finite, as after
        an overflow in mixed precision, are skipped: they would spoil every later step."""
        self._check_features("inlier_features", inlier_features)
        self._check_labels(labels, inlier_features.shape[0])
        classes, size, _ = self.queue.shape
        features = inlier_features.to(self.queue.dtype)
        finite = features.isfinite().all(1)
        labels, order = labels.to(features.device, torch.int64)[finite].sort(stable=True)
        counts = torch.bincount(labels, minlength=classes)
        rank = torch.arange(len(labels), device=labels.device) - (counts.cumsum(0) - counts)[labels]
        newest = rank >= counts[labels] - size
        slots = (self.cursor[labels] + rank) % size
        # A new tensor, because a loss that awaits its backward pass still needs the old one.
        self.queue = self.queue.index_put(
            (labels[newest], slots[newest]), features[finite][order[newest]]
        )
        self.cursor = (self.cursor + counts) % size

    def extra_repr(self) -> str:
        return f"queue={tuple(self.queue.shape)}, classes_per_step={self.classes_per_step}"

    def _check_features(self, argument: str, features: Tensor) -> None:
        if not isinstance(features, Tensor) or features.is_complex():
            got = features.dtype if isinstance(features, Tensor) else type(features).__name__
            raise TypeError(f"{argument} must be a tensor of real numbers, got {got}")
        width = self.queue.shape[2]
        if features.dim() != 2 or features.shape[1] != width:
            raise ValueError(
                f"{argument} must have shape (rows, {width}), got {tuple(features.shape)}"
            )
        if features.device != self.queue.device:
            raise ValueError(
                f"{argument} is on {features.device} and the queue on {self.queue.device}; "
                "move the loss with .to(device)"
            )

    def _check_labels(self, labels: Tensor, rows: int) -> None:
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.is_complex():
            got = labels.dtype if isinstance(labels, Tensor) else type(labels).__name__
            raise TypeError(f"labels must be a tensor of integers, got {got}")
        if labels.shape != (rows,):
            raise ValueError(f"labels must have shape ({rows},), got {tuple(labels.shape)}")
        classes, labels = self.queue.shape[0], labels.long()
        outside = labels[(labels < 0) | (labels >= classes)]
        if len(outside):
            raise ValueError(f"labels must be from 0 to {classes - 1}, got {int(outside[0])}")


def _check_count(argument: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{argument} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{argument} must be at least {least}, got {value}")
