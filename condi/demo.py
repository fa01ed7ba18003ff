"""`condi demo`: a plain classifier and Conditional-i, trained and compared on digits."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from condi import digits, metrics, models, timing
from condi.loss import ConditionalILoss
from condi.scores import Scorer
from condi.training import OutlierTerm, Schedule, train
from hsic_kernels import Gaussian, describe_backend

BASELINE, CONDITIONAL_I = "Baseline", "Conditional-i"
FEATURES, QUEUE, SIGMA, WEIGHT = 128, 128, 5.0, 50.0
BATCH_SIZE, LEARNING_RATE = 64, 3e-3
CIFAR_100_SHAPE = 100, 256, 128  # The classes, queue length and feature width of the paper's run.


def train_and_test(
    method: str, data: digits.Digits, epochs: int, seed: int, on_epoch: Callable[[], None]
) -> dict[str, tuple[float, ...]]:
    """Returns accuracy, FPR95, AUROC and AUPR under each score."""
    torch.manual_seed(seed)
    model = models.mlp(digits.PIXELS, FEATURES, digits.CLASSES)
    term = None
    if method == CONDITIONAL_I:
        criterion = ConditionalILoss(digits.CLASSES, FEATURES, QUEUE, Gaussian(SIGMA))
        term = OutlierTerm(data.train_outliers, criterion, WEIGHT)
    for _ in train(model, data.train, Schedule(epochs, BATCH_SIZE, LEARNING_RATE), term, seed):
        on_epoch()
    scorer = Scorer(model, data.train, data.train_outliers)
    (predicted, inlier_scores), (_, outlier_scores) = map(
        scorer, (data.test.inputs, data.test_outliers)
    )
    accuracy = float((predicted == data.test.labels).double().mean())
    return {
        name: (accuracy, *metrics.mean_detection(inlier_scores[name], outlier_scores[name], seed))
        for name in inlier_scores
    }


def _table(words: tuple[str, ...], numbers: tuple[str, ...]) -> Table:
    table = Table(*words, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def _detection_table(epochs: int, seeds: int) -> Table:
    data = digits.load()
    results: dict[str, dict[str, list[tuple[float, ...]]]] = defaultdict(lambda: defaultdict(list))
    with Progress(console=Console(stderr=True)) as progress:
        for method in BASELINE, CONDITIONAL_I:
            task = progress.add_task(method, total=seeds * epochs)
            for seed in range(seeds):
                found = train_and_test(method, data, epochs, seed, partial(progress.advance, task))
                for score, figures in found.items():
                    results[score][method].append(figures)
    table = _table(("Score", "Training"), ("Accuracy", "FPR95", "AUROC", "AUPR"))
    for score, methods in results.items():
        for method, runs in methods.items():
            table.add_row(score, method, *(f"{100 * mean:.1f}" for mean in np.mean(runs, axis=0)))
    return table


def _timing_table() -> Table:
    table = _table(("Size of", "(classes, n, d)"), ("Fused", "Paper's formulation", "Speed-up"))
    shapes = {"this demo": (digits.CLASSES, QUEUE, FEATURES), "CIFAR-100": CIFAR_100_SHAPE}
    for name, shape in shapes.items():
        fused, paper, speedup = timing.compare(*timing.random_features(*shape), rounds=5)
        table.add_row(
            name, str(shape), f"{fused * 1e3:.2f} ms", f"{paper * 1e3:.2f} ms", f"{speedup:.1f}x"
        )
    return table


def run(epochs: int, seeds: int) -> None:
    say = Console(highlight=False, markup=False).print
    say("Inliers: digits 0-4. Training outliers: 5-7. Test outliers: 8-9, never seen.")
    say(f"Back end: {describe_backend()}\n")
    table = _detection_table(epochs, seeds)
    say(f"\nOn the test set, in percent, mean of {seeds} seed{'s' * (seeds > 1)}:", table)
    say("FPR95 is the share of inliers flagged when 95% of outliers are caught.\n")
    say("The loss on random features, forward plus backward:", _timing_table())
