"""A whole step of `condi train` with each loss, and the share of it that the loss takes."""

from collections.abc import Callable
from functools import partial
from statistics import median

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from benchmarks import baselines, clock
from condi import Settings, models
from condi.training.batches import Batch
from condi.training.methods import ConditionalI, Outputs
from condi.training.trainer import Trainer

# The model, its kind of input, that input's size, the classes, and the inliers and outliers a step.
SETUPS = {
    "MLP on 128 features": ("mlp", "features", 128, 20, 256, 256),
    "GRU on 100 tokens": ("gru", "text", 10_000, 20, 64, 64),
    "WRN-16-1 on 32 × 32 images": ("wrn-16-1", "images", 0, 100, 128, 256),
}
METHODS = "k-base", "oe", "energy", "hood", "hood-bank", "conditional-i"


class PaperLoss(ConditionalI):
    """The same loss over all classes, in the paper's formulation."""

    def forward(self, inliers: Outputs, labels: Tensor, outliers: Outputs) -> Tensor:
        loss = baselines.paper(outliers.features, self.criterion.queue.clone(), self.kernel())
        self.criterion.enqueue(inliers.features, labels)
        return loss


def _loss_alone(trainer: Trainer, batch: Batch) -> Callable[[], Tensor]:
    """The outlier loss with its enqueue and its backward pass, on the model's outputs."""
    outputs = trainer.model(batch.inputs.to(trainer.device))
    leaves = [x.detach().float().requires_grad_() for x in outputs]
    labels, rows = batch.labels.to(trainer.device), len(batch.labels)

    def call() -> Tensor:
        inliers, outliers = (
            Outputs(*(x[:rows] for x in leaves)),
            Outputs(*(x[rows:] for x in leaves)),
        )
        loss = trainer.term(inliers, labels, outliers)
        torch.autograd.grad(loss, leaves, allow_unused=True)
        return loss.detach()

    return call


@pytest.mark.parametrize("setup", SETUPS)
def test_step(benchmark: BenchmarkFixture, setup: str, device: torch.device, rounds: int) -> None:
    model, kind, size, classes, inliers, outliers = SETUPS[setup]
    torch.manual_seed(0)
    rows = inliers + outliers
    inputs = {
        "features": torch.randn(rows, size),
        "text": torch.randint(1, 10_000, (rows, 100)),
        "images": torch.randint(256, (rows, 3, 32, 32), dtype=torch.uint8),
    }
    batch = Batch(inputs[kind], torch.randint(classes, (inliers,)))

    def trainer(method: str) -> Trainer:
        torch.manual_seed(0)
        sizes = {"batch_size": inliers, "outlier_batch_size": outliers}
        settings = Settings(method, sigma=8.0, warmup_epochs=0, **sizes)
        return Trainer(models.build(model, kind, size, classes), settings, 1000, device)

    trainers = {method: trainer(method) for method in METHODS}
    trainers["conditional-i, the paper's way"] = plain = trainer("conditional-i")
    plain.term = PaperLoss(plain.settings, classes, plain.model.head.in_features).to(device)
    plain.term.criterion.keep_sum = False
    plain.term.criterion.queue.copy_(trainers["conditional-i"].term.criterion.queue)

    # K-Base sees no outliers.
    steps = {
        name: partial(t.step, 1, batch if t.term else batch._replace(inputs=batch.inputs[:inliers]))
        for name, t in trainers.items()
    }
    losses = {name: _loss_alone(t, batch) for name, t in trainers.items() if t.term}
    fused, paper = (steps[name]()["outlier_loss"] for name in list(steps)[-2:])
    assert fused == pytest.approx(paper, rel=1e-2)

    timings = clock.interleave([*steps.values(), *losses.values()], min(rounds, 3), device)
    seconds = [median(each) for each in timings]
    benchmark.extra_info.update(
        setup=setup,
        step=dict(zip(steps, seconds, strict=False)),
        loss=dict(zip(losses, seconds[len(steps) :], strict=True)),
    )
    benchmark.pedantic(steps["conditional-i"])
