"""How often dependent data is rejected at 0.05."""

import inspect

import click
import numpy as np

from benchmarks.independence.printing import header, row
from hsic_kernels import Gaussian, independence_test


@click.command()
@click.option("--trials", default=50, show_default=True, help="For each simulation.")
@click.option("--peers/--no-peers", default=True, show_default=True)
def power(trials, peers):
    """On hyppo's 19 dependent simulations at n = 100: with noise in 1 column, and none in 5."""
    from causallearn.utils.KCI.KCI import KCI_UInd
    from hyppo.independence import Dcorr, Hsic
    from hyppo.tools import SIMULATIONS

    tests = {
        "The default": lambda x, y: independence_test(x, y, seed=0).pvalue,
        "`Gaussian()`": lambda x, y: independence_test(x, y, Gaussian(), seed=0).pvalue,
    }
    if peers:
        tests["causal-learn's KCI"] = lambda x, y: KCI_UInd().compute_pvalue(x, y)[0]
        tests["hyppo's Hsic"] = lambda x, y: Hsic().test(x, y).pvalue
        tests["hyppo's Dcorr"] = lambda x, y: Dcorr().test(x, y).pvalue
    header("Columns", *tests)
    for columns in 1, 5:
        np.random.seed(2026)
        rejected = []
        for name, simulate in SIMULATIONS.items():
            has_noise = "noise" in inspect.signature(simulate).parameters
            for _ in range(0 if name == "multimodal_independence" else trials):
                x, y = simulate(100, columns, **({"noise": columns == 1} if has_noise else {}))
                rejected.append([test(x, y.astype(float)) <= 0.05 for test in tests.values()])
        row(columns, *(f"{share:.3f}" for share in np.mean(rejected, 0)))


@click.command()
@click.option("--rows", default=1000, show_default=True)
@click.option("--trials", default=40, show_default=True)
def large(rows, trials):
    """Of features beside permutations, on weak dependence between one column of each side."""
    weak = rows**-0.5
    shapes = {
        "Line, 1 column": (1, lambda x, noise: 3 * weak * x + noise),
        "Sine, 1 column": (1, lambda x, noise: 7 * weak * np.sin(6 * x) + noise),
        "Spread, 1 column": (1, lambda x, noise: np.exp(2.5 * weak * x) * noise),
        "Parabola, 5 columns": (5, lambda x, noise: 8 * weak * x**2 + noise),
        "Line, 50 columns": (50, lambda x, noise: 14 * weak * x + noise),
    }
    methods = "permutation", "features"
    header("Dependence", *methods)
    for name, (columns, shape) in shapes.items():
        random, pvalues = np.random.default_rng(0), []
        for trial in range(trials):
            x, y = random.normal(size=(2, rows, columns))
            y[:, 0] = shape(x[:, 0], y[:, 0])
            options = {"permutations": 199, "seed": trial}
            pvalues.append([independence_test(x, y, method=m, **options).pvalue for m in methods])
        row(name, *np.mean(np.array(pvalues) <= 0.05, 0))
