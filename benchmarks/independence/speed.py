"""Times, each beside what one would use in its place, and peak memory."""

import ctypes
import re
import time
from pathlib import Path

import click
import numpy as np
import torch
from scipy import sparse
from sklearn.feature_selection import mutual_info_regression

from benchmarks.independence.level import classes, tfidf
from benchmarks.independence.printing import header, row
from hsic_kernels import Gaussian, cka, hsic_scores, independence_test


def seconds(function, rounds=3):
    """The least of some runs."""
    found = []
    for _ in range(rounds):
        start = time.perf_counter()
        function()
        found.append(time.perf_counter() - start)
    return min(found)


def peak_mebibytes(function):
    """How far one run raises the process's memory. It is NaN except on Linux."""
    if not (status := Path("/proc/self/status")).exists():
        function()
        return float("nan")

    def mebibytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", status.read_text())[1]) / 1024

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # Memory that earlier calls have freed would hide what this one takes.
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the earlier peak.
    before = mebibytes("VmRSS")
    function()
    return mebibytes("VmHWM") - before


def with_memory(function):
    taken = []
    peak = peak_mebibytes(lambda: taken.append(seconds(function, 1)))
    return f"{taken[0]:.2g} s, {peak:.0f} MiB"


def compare(name, ours, rival, theirs, rounds=1):
    mine, other = seconds(ours), seconds(theirs, rounds)
    row(name, f"{mine:.2g} s", f"{rival}: {other:.2g} s", f"{other / mine:.3g}")


def exact(random):
    x, y = random.normal(size=(2, 2000, 3))
    one = lambda: independence_test(x, y, Gaussian())  # noqa: E731
    compare("n = 2,000", lambda: independence_test(x, y), "one bandwidth", one, 3)


def million(random, columns):
    x, y = random.normal(size=(2, 1_000_000, columns))
    row(f"n = 1,000,000, d = {columns}", with_memory(lambda: independence_test(x, y)), "", "")


def given(random):
    from causallearn.utils.cit import CIT

    for columns in 1, 5:
        z = random.normal(size=(100_000, columns))
        x, y = np.sin(z).sum(1) + random.normal(size=(2, len(z)))
        data, rest = np.column_stack([x, y, z])[:2000], range(2, 2 + columns)
        for name in "kci", "rcit":
            compare(
                f"n = 2,000, given d = {columns}",
                lambda data=data: independence_test(data[:, 0], data[:, 1], given=data[:, 2:]),
                name.upper(),
                lambda data=data, name=name, rest=rest: CIT(data, name)(0, 1, rest),
                1 if name == "kci" else 3,
            )
        taken = with_memory(lambda x=x, y=y, z=z: independence_test(x, y, given=z))
        row(f"n = 100,000, given d = {columns}", taken, "", "")


def scores(random):
    X = random.normal(size=(500, 5000))
    y = X[:, 0] ** 2 + random.normal(size=500)
    columns, target = torch.tensor(X.T[:, :, None]).float().contiguous(), torch.tensor(y).float()
    for rival, theirs, rounds in (
        ("`mutual_info_regression`", lambda: mutual_info_regression(X, y), 1),
        ("batched `cka`", lambda: cka(columns, target, Gaussian()), 2),
    ):
        compare("`hsic_scores`, 500 × 5,000", lambda: hsic_scores(X, y), rival, theirs, rounds)
    words, labels = sparse.csr_array(tfidf(random, 500, 5000)), classes(random, 500)
    row("The same, TF-IDF", f"{seconds(lambda: hsic_scores(words, labels)):.2g} s", "", "")


PARTS = {
    "million-5": lambda random: million(random, 5),
    "million-1": lambda random: million(random, 1),
    "exact": exact,
    "given": given,
    "scores": scores,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def speed(parts):
    header("Call", "Time", "In its place", "Ratio")
    for part in parts or PARTS:
        PARTS[part](np.random.default_rng(0))
