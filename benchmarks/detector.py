"""Times condi's reading, training and scoring of tables of random sizes, beside plain code.

Reading is timed beside pandas. Training is timed beside the loop that a user would write for the
same model, batches and loss, and scoring beside the same model and searches for neighbours.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

import condi
from benchmarks import baselines, clock
from benchmarks.sweep import Shapes
from condi import data, models
from condi.data.tables import encoding
from hsic_kernels import Gaussian

CPU, CLASSES, EPOCHS = torch.device("cpu"), 10, 5
Case = tuple[str, Callable[[], object], Callable[[], object]]


def _read(path: Path) -> object:
    samples = data.read(path)
    return encoding.encode(samples, encoding.fit(samples)).items


def reading(table: pd.DataFrame, folder: Path) -> Iterator[Case]:
    lines = {"lines": True, "orient": "records"}
    for suffix, write, read in (
        ("csv", partial(table.to_csv, index=False), pd.read_csv),
        ("jsonl", partial(table.to_json, **lines), partial(pd.read_json, **lines)),
        ("parquet", table.to_parquet, pd.read_parquet),
    ):
        write(path := folder / f"table.{suffix}")

        def plain(path: Path = path, read: Callable[[Path], pd.DataFrame] = read) -> object:
            return np.ascontiguousarray(read(path).drop(columns="label"))

        yield f"Reading .{suffix}", partial(_read, path), plain


def _plain_training(x: Tensor, labels: Tensor, outliers: Tensor, settings: condi.Settings) -> None:
    """It holds nothing out, writes no checkpoint and fits no score."""
    model, size = models.mlp(x.shape[1], 128, CLASSES), settings.outlier_batch_size
    optimizer = torch.optim.Adam(model.parameters())
    queues, cursors = torch.randn(CLASSES, size, 128), [0] * CLASSES
    for _ in range(settings.epochs):
        for rows in torch.randperm(len(x)).split(settings.batch_size):
            if settings.method == "k-base":
                loss = cross_entropy(model(x[rows])[0], labels[rows])
            else:
                others = outliers[torch.randint(len(outliers), (size,))]
                logits, z = model(torch.cat([x[rows], others]))
                loss = cross_entropy(logits[: len(rows)], labels[rows])
                loss = loss + baselines.expert(z[len(rows) :], queues, Gaussian(16.0))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for label in range(CLASSES) if settings.method != "k-base" else ():
                new = z.detach()[: len(rows)][labels[rows] == label]
                queues[label, (cursors[label] + torch.arange(len(new))) % size] = new
                cursors[label] += len(new)


@torch.no_grad()
def _plain_scoring(model: condi.Classifier, x: Tensor, stored: Tensor) -> None:
    """The three nearest neighbours of the default score, without its other terms."""

    def views(rows: Tensor) -> tuple[Tensor, ...]:
        return rows, normalize(rows), normalize(model(rows)[1])

    known = views(stored)
    for batch in x.split(256):
        for new, old in zip(views(batch), known, strict=True):
            torch.cdist(new, old).min(1)


def training_and_scoring(table: pd.DataFrame, folder: Path) -> Iterator[Case]:
    x = torch.tensor(table.drop(columns="label").to_numpy()).float().contiguous()
    labels, outliers = torch.tensor(table.label.to_numpy()), 3 * torch.randn_like(x)
    others = pd.DataFrame(outliers.numpy(), columns=table.columns[:-1])
    for method in "k-base", "conditional-i":
        options = {"out": folder / "run", "overwrite": True, "progress": False, "device": "cpu"}
        train = partial(condi.train_files, table, others, method=method, epochs=EPOCHS, **options)
        detector = train()
        trained = int(len(x) * (1 - detector.settings.holdout))
        plain = partial(_plain_training, x[:trained], labels, outliers, detector.settings)
        yield f"`train_files`, {method}, {EPOCHS} epochs", train, plain
    stored = x[: len(detector.joint.inputs)]
    yield "Scoring", partial(detector, table), partial(_plain_scoring, detector.model, x, stored)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seed", default=0)
@click.option("--rounds", default=3, type=click.IntRange(1))
def main(seed: int, rounds: int) -> None:
    warnings.simplefilter("ignore")
    random = np.random.default_rng(seed)
    click.echo("| Job | Rows, columns | Seconds | Times plain code |\n|---|---|---|---|")
    for large in False, True:
        size = Shapes(seed, large, CPU).size
        n, d = size(500, 8000, 30_000), size(4, 30, 64)
        labels = random.integers(CLASSES, size=n)
        numbers = random.normal(size=(n, d)) + random.normal(size=(CLASSES, d))[labels]
        table = pd.DataFrame(numbers.round(5)).add_prefix("x").assign(label=labels)
        with tempfile.TemporaryDirectory() as folder:
            for group in reading, training_and_scoring:
                for name, *functions in group(table, Path(folder)):
                    ours, plain = clock.interleave(functions, rounds, CPU)
                    ratio = median(b / a for a, b in zip(ours, plain, strict=True))
                    click.echo(f"| {name} | {n:,}, {d} | {median(ours):.3g} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
