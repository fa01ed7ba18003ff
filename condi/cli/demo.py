"""`condi demo`: a plain classifier and Conditional-i, trained and compared on digits."""

from collections import defaultdict
from itertools import product

import numpy as np
import torch

from condi import models
from condi.data import digits, progress
from condi.detection import metrics
from condi.reporting import tables, timing
from condi.reporting.tables import Table
from condi.settings import Settings
from condi.training.loop import train
from hsic_kernels import describe_backend

METHOD_TITLES = {"k-base": "Baseline", "conditional-i": "Conditional-i"}
SCORE_TITLES = {
    "softmax": "maximum softmax",
    "norm": "feature norm (paper)",
    "outlier-distance": "outlier distance",
}
FEATURE_DIM, QUEUE_SIZE, SIGMA, WEIGHT = 128, 128, 5.0, 50.0
CIFAR_100_SHAPE = 100, 256, 128  # The classes, queue length and feature width of the paper's run.


def train_and_test(
    method: str, data: digits.Digits, epochs: int, seed: int
) -> dict[str, tuple[float, ...]]:
    """Returns accuracy, FPR95, AUROC and AUPR under each score."""
    torch.manual_seed(seed)
    model = models.mlp(digits.PIXELS, FEATURE_DIM, digits.CLASSES)
    settings = Settings(
        method,
        epochs,
        seed,
        holdout=0,
        outlier_batch_size=QUEUE_SIZE,
        weight=WEIGHT,
        warmup_epochs=5,
        sigma=SIGMA,
    )
    detector = train(model, data.train, data.train_outliers, settings, device="cpu", progress=False)
    inliers, outliers = (
        detector.run(x, list(SCORE_TITLES)) for x in (data.test, data.test_outliers)
    )
    accuracy = float((inliers.predicted == data.test.tensors[1]).double().mean())
    return {
        name: (accuracy, *metrics.mean_detection(inliers.scores[name], outliers.scores[name], seed))
        for name in SCORE_TITLES
    }


def _detection_table(epochs: int, seeds: int) -> Table:
    data, results = digits.load(), defaultdict(list)
    for method, seed in progress.track(product(METHOD_TITLES, range(seeds)), "Training", 2 * seeds):
        for score, values in train_and_test(method, data, epochs, seed).items():
            results[score, method].append(values)
    rows = [
        [
            SCORE_TITLES[score],
            METHOD_TITLES[method],
            *(f"{100 * mean:.1f}" for mean in np.mean(results[score, method], 0)),
        ]
        for score, method in product(SCORE_TITLES, METHOD_TITLES)
    ]
    title = f"On the test set, in percent, mean of {seeds} seed{'s' * (seeds > 1)}:"
    return Table(title, ["Score", "Training"], ["Accuracy", *tables.METRIC_HEADINGS], rows)


def _timing_table() -> Table:
    rows = []
    shapes = {"this demo": (digits.CLASSES, QUEUE_SIZE, FEATURE_DIM), "CIFAR-100": CIFAR_100_SHAPE}
    for name, shape in shapes.items():
        fused, paper, speedup = timing.compare(*timing.random_features(*shape), rounds=5)
        rows.append(
            [name, str(shape), f"{fused * 1e3:.2f} ms", f"{paper * 1e3:.2f} ms", f"{speedup:.1f}x"]
        )
    title = "The loss on random features, forward plus backward:"
    number_columns = ["Fused", "Paper's formulation", "Speed-up"]
    return Table(title, ["Size of", "(classes, n, d)"], number_columns, rows)


def run(epochs: int, seeds: int) -> None:
    say = tables.console().print
    say("Inliers: digits 0-4. Training outliers: 5-7. Test outliers: 8-9, never seen.")
    say(f"Back end: {describe_backend()}\n")
    table = _detection_table(epochs, seeds)
    say(f"\n{table.title}", table.for_terminal())
    say("FPR95 is the share of inliers flagged when 95% of outliers are caught.\n")
    table = _timing_table()
    say(table.title, table.for_terminal())
