"""A training step's share of the all-class loss: forward, enqueue and backward.

As a program, it prints the seconds that building ImageNet's criterion takes, and the MiB that it
and its steps take beyond the queue. That must be read in a process of its own, on Linux.
"""

import itertools
import time
from functools import partial

import torch
from torch import Tensor

from benchmarks import contenders
from benchmarks.peak_memory import resident_mebibytes
from condi import ConditionalILoss
from condi.reporting import paper, timing
from hsic_kernels import Gaussian, Kernel

IMAGENET = 1000, 512, 512, 256  # Classes, queue length, feature width, and inliers a step.
PAPER_CLASSES = 10  # The paper's formulation is timed on so many, and scaled.


class Step:
    """Features are standard normal, and sigma is their typical distance."""

    def __init__(
        self, classes: int, n: int, d: int, inliers: int, device: str | torch.device = "cpu"
    ) -> None:
        torch.manual_seed(0)
        self.sigma = (2 * d) ** 0.5
        with torch.device(device):
            self.criterion = ConditionalILoss(classes, d, n, Gaussian(self.sigma))
            self.criterion.cursor.random_(n)  # As late in training.
            self.q, self.z = torch.randn(n, d, requires_grad=True), torch.randn(inliers, d)
            # Other classes at each step, so that their queues are not in a cache.
            self._labels = itertools.cycle(torch.randint(classes, (64, inliers)))

    def __call__(self) -> tuple[Tensor, Tensor]:
        return timing.value_and_gradient(self._loss, self.q)

    def _loss(self, q: Tensor) -> Tensor:
        loss = self.criterion(q)
        self.criterion.enqueue(self.z, next(self._labels))
        return loss

    def paper(self, classes: int, first: int = 0) -> tuple[Tensor, Tensor]:
        """Forward and backward alone: its enqueue, which copies the queue, is left out."""
        bank = self.criterion.queue[first : first + classes]
        loss = partial(paper.conditional_hsic, bank=bank, sigma=self.sigma)
        return timing.value_and_gradient(loss, self.q)

    def errors(self) -> list[float]:
        """Of a step's value and gradient, against the paper's formulation over all classes."""
        classes = len(self.criterion.queue)
        parts = [self.paper(PAPER_CLASSES, first) for first in range(0, classes, PAPER_CLASSES)]
        expected = tuple(torch.stack(each).double().mean(0) for each in zip(*parts, strict=True))
        return contenders.errors(self(), expected)

    def use(self, kernel: Kernel, classes_per_step: int | None = None) -> None:
        self.criterion.keep_sum = False
        self.criterion.kernel, self.criterion.classes_per_step = kernel, classes_per_step
        self.criterion.keep_sum = None if classes_per_step is None else False


if __name__ == "__main__":
    before, start = resident_mebibytes("VmRSS"), time.perf_counter()
    step = Step(*IMAGENET)
    seconds = time.perf_counter() - start
    for _ in range(20):
        step()
    print(seconds, resident_mebibytes("VmHWM") - before - step.criterion.queue.nbytes / 2**20)
