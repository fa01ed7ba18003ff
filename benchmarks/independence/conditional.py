"""The conditional test beside causal-learn's KCI and RCIT, alone and inside the PC algorithm."""

import time

import click
import numpy as np

from benchmarks.independence.printing import header, row
from hsic_kernels import independence_test, register_with_causal_learn


def _mix(z):
    return z.sum(1) / z.shape[1] ** 0.5


# x and y from z and from their noise.
CONFOUNDERS = {
    "Linear": lambda z, a, b: (_mix(z) + a, _mix(z) + b),
    "Smooth": lambda z, a, b: (_mix(np.tanh(2 * z)) + a / 2, _mix(z + z**2 / 2) + b / 2),
    "Distorted": lambda z, a, b: (np.tanh(_mix(z) + a), (_mix(z) + b) ** 3),
    "Spread": lambda z, a, b: (np.exp(_mix(z) / 2) * a, np.exp(_mix(z) / 2) * b),
    "Rough": lambda z, a, b: (_mix(np.sin(6 * z)) + a / 2, _mix(np.sign(np.sin(6 * z))) + b / 2),
    "Rough, joint": lambda z, a, b: (np.sin(3 * _mix(z)) + a / 2, np.sin(3 * _mix(z)) + b / 2),
}


def sample(random, confounder, rows, columns, trial=None):
    """With a trial's number, the noises depend on each other: in turn linearly, and by a square."""
    z, (a, b) = random.normal(size=(rows, columns)), random.normal(size=(2, rows))
    if trial is not None:
        b += (3 * a if trial % 2 else 3 * (a * a - 1)) / rows**0.5
    return *CONFOUNDERS[confounder](z, a, b), z


@click.command()
@click.option("--rows", default=400, show_default=True)
@click.option("--trials", default=50, show_default=True, help="For each share.")
@click.option("--columns", default=(1, 3, 5), multiple=True, show_default=True)
@click.option("--test", "names", default=("hsic", "kci", "rcit"), multiple=True, show_default=True)
def conditional(rows, trials, columns, names):
    """The shares rejected at 0.05 without dependence, and with it.

    A test that rejects too often gains power for nothing, so the last figure is the power at the
    threshold that would make its level right.
    """

    def pvalue(name, x, y, z):
        if name == "hsic":
            return independence_test(x, y, given=z, seed=0).pvalue
        from causallearn.utils.cit import CIT

        return CIT(np.column_stack([x, y, z]), name)(0, 1, range(2, 2 + z.shape[1]))

    header("Confounder", "Columns", *(f"{name}: level, power, fair power" for name in names))
    np.random.seed(0)  # RCIT's.
    for confounder in CONFOUNDERS:
        for width in columns:
            random = np.random.default_rng([width, len(confounder), rows])
            found = []
            for trial in [None] * trials + list(range(trials)):
                data = sample(random, confounder, rows, width, trial)
                found.append([pvalue(name, *data) for name in names])
            cells = []
            for null, dependent in np.transpose(found).reshape(len(names), 2, trials):
                fair = dependent < np.quantile(null, 0.05, method="higher")
                shares = np.mean([null <= 0.05, dependent <= 0.05, fair], 1)
                cells.append(", ".join(f"{share:.2f}" for share in shares))
            row(confounder, width, *cells)


EDGES = {(0, 2), (1, 2), (2, 3), (3, 5), (4, 5), (5, 6)}  # PC can orient them all.


def known_graph(random, rows):
    data = random.normal(size=(7, rows))
    data[2] = data[0] ** 2 / 2 + np.sin(2 * data[1]) + data[2] / 2
    data[3] = 2 * np.tanh(data[2] - 0.5) + data[3] / 2
    data[5] = data[3] + np.abs(2 * data[4]) + data[5] / 2
    data[6] = np.cos(data[5]) + data[6] / 2
    return data.T


@click.command()
@click.option("--rows", default=500, show_default=True)
@click.option("--trials", default=5, show_default=True)
@click.option("--test", "names", default=("hsic", "kci", "rcit", "fisherz"), multiple=True)
def graph(rows, trials, names):
    """PC at 0.01 on a non-linear graph of 7 variables and 6 edges."""
    from causallearn.search.ConstraintBased.PC import pc

    register_with_causal_learn()
    header("Test", "Whole graph right", "Edges missed", "Edges added", "Seconds")
    true = {frozenset(edge) for edge in EDGES}
    for name in names:
        random, results = np.random.default_rng(0), []
        np.random.seed(0)
        for _ in range(trials):
            data, start = known_graph(random, rows), time.perf_counter()
            marks = pc(data, 0.01, name, show_progress=False).G.graph
            seconds = time.perf_counter() - start
            found = {frozenset(edge) for edge in np.argwhere(marks).tolist()}
            arrows = set(map(tuple, np.argwhere((marks == -1) & (marks.T == 1)).tolist()))
            right = found == true and arrows == EDGES
            results.append([right, len(true - found), len(found - true), seconds])
        row(name, *np.mean(results, 0))
