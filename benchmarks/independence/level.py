"""How often independent data is rejected, as a multiple of the level."""

import click
import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfTransformer

from benchmarks.independence.printing import header, row
from hsic_kernels import hsic_scores, independence_test
from hsic_kernels.stats import permutation
from hsic_kernels.stats.gamma import Gamma
from hsic_kernels.stats.progress import Bar
from hsic_kernels.stats.table import Table
from hsic_kernels.stats.variable import Variable

LEVELS = np.array([0.05, 0.01, 0.001])


def tfidf(random, n, words=300):
    """Documents of very different lengths on 5 topics, with words that follow Zipf's law."""
    topics = random.gamma(0.5, size=(5, words)) / np.arange(1, words + 1)
    topics /= topics.sum(1, keepdims=True)
    lengths = random.lognormal(np.log(words / 15), 0.8, (n, 1))
    counts = random.poisson(lengths * topics[random.integers(5, size=n)])
    return TfidfTransformer().fit_transform(counts).toarray()


def classes(random, n, count=20):
    return random.integers(count, size=n).astype(str)


def sparse(random, shape, share=0.05):
    return random.exponential(size=shape) * (random.random(shape) < share)


NULLS = {
    "Normal, 1 column": lambda random, n: random.normal(size=(2, n)),
    "Normal, 3 columns": lambda random, n: random.normal(size=(2, n, 3)),
    "Cauchy": lambda random, n: random.standard_cauchy(size=(2, n)),
    "Rounded normal": lambda random, n: random.normal(size=(2, n)).round(),
    "95% zeros": lambda random, n: sparse(random, (2, n)),
    "95% zeros, 20 classes": lambda random, n: (sparse(random, n), classes(random, n)),
    "TF-IDF, 20 classes": lambda random, n: (tfidf(random, n), classes(random, n)),
}


def ratios(pvalues):
    return (np.ravel(pvalues)[:, None] <= LEVELS).mean(0) / LEVELS


@click.command()
@click.option("--method", default="auto", show_default=True)
@click.option("--rows", default=60, show_default=True)
@click.option("--trials", default=1500, show_default=True, help="For each kind of data.")
def level(method, rows, trials):
    """Of `independence_test`, with new data for each call."""
    header("x and y", *LEVELS)
    found = []
    for name, draw in NULLS.items():
        random = np.random.default_rng(0)
        found.append(
            [
                independence_test(*draw(random, rows), method=method, seed=trial).pvalue
                for trial in range(trials)
            ]
        )
        row(name, *ratios(found[-1]))
    row("All", *ratios(found))


def gamma_under_permutation(x, y, count, random):
    """The gamma method's p-values for so many permutations of y, and the exact ones.

    The approximation depends on a permutation only through the statistic, so it is fitted once.
    """
    cpu = torch.device("cpu")
    first, second = (Variable(Table("", side), None).blocks(cpu, "auto") for side in (x, y))
    _, largest, offsets = permutation.centre(first, second, False)
    orders = permutation.Permutations(first, count, random, Bar("", 1, False))
    traces = permutation.permuted_traces(first, second, offsets, orders)[1:]
    exact = 1 - np.searchsorted(np.sort(traces), traces - 1e-12 * largest) / count
    return Gamma(first, second).pvalues(traces, 0.001), exact


@click.command()
@click.option("--rows", default=200, show_default=True)
@click.option("--samples", default=10, show_default=True)
@click.option("--permutations", default=20_000, show_default=True, help="Of each sample.")
def tails(rows, samples, permutations):
    """Of the gamma method. Where it gives way, 999 permutations are drawn from the exact tail."""
    header("x and y", *LEVELS, "Share permuted", "Of those with p < 0.01")
    for name, draw in NULLS.items():
        random = np.random.default_rng(0)
        found, exact = np.hstack(
            [
                gamma_under_permutation(*draw(random, rows), permutations, random)
                for _ in range(samples)
            ]
        )
        permuted = np.isnan(found)
        pvalues = np.where(permuted, (1 + random.binomial(999, exact)) / 1000, found)
        row(name, *ratios(pvalues), permuted.mean(), permuted[pvalues < 0.01].mean())


@click.command()
@click.option("--rows", default=500, show_default=True)
@click.option("--trials", default=10, show_default=True, help="Each has 5,000 columns.")
def scores(rows, trials):
    """Of `hsic_scores`."""
    shape = rows, 5000
    columns = {
        "Normal": lambda random: random.normal(size=shape),
        "Cauchy": lambda random: random.standard_cauchy(size=shape),
        "Rounded normal": lambda random: random.normal(size=shape).round(),
        "95% zeros": lambda random: sparse(random, shape),
        "TF-IDF": lambda random: tfidf(random, *shape),
    }
    targets = {"a normal y": lambda random, n: random.normal(size=n), "20 classes": classes}
    header("Columns", *(f"{name}, {level}" for name in targets for level in LEVELS))
    for name, draw in columns.items():
        random, found = np.random.default_rng(0), [[], []]
        for trial in range(trials):
            X = draw(random)
            X = X[:, (X != 0).sum(0) > 1]  # One value that is not zero always gives p = 1.
            for pvalues, target in zip(found, targets.values(), strict=True):
                pvalues.extend(hsic_scores(X, target(random, rows), seed=trial)[1])
        row(name, *ratios(found[0]), *ratios(found[1]))
