"""`independence_test` with `given`, and its use by causal-learn."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.independence.conditional import EDGES, known_graph, sample
from hsic_kernels import (
    Delta,
    Distance,
    Gaussian,
    Linear,
    Matern,
    Precomputed,
    gram,
    independence_test,
    register_with_causal_learn,
)
from hsic_kernels.stats import regression
from hsic_kernels.stats.progress import Bar

pytestmark = pytest.mark.usefixtures("one_thread")


def pvalue(x, y, z, *kernels):
    return independence_test(x, y, *kernels, given=z, permutations=199, seed=0).pvalue


def by_strata(random, strata):
    z = random.integers(strata, size=200)
    return *(3 * random.normal(size=strata)[z] + random.normal(size=(2, 200))), z.astype(str)


def flags(random):
    z = random.normal(size=200)
    return *(random.random((2, 200)) < 1 / (1 + np.exp(-2 * z))), z


def mixed(random):
    x, y, z = by_strata(random, 30)
    w = random.normal(size=200)
    return x + w**2, y + np.abs(w), pd.DataFrame({"z": z, "w": w})


def heavy(random, in_z):
    kinds = random.normal(size=(3, 200)), random.standard_cauchy((3, 200))
    z = kinds[in_z][0]
    return *(z + kinds[1 - in_z][1:]), z


NULLS = {
    **{
        name: lambda random, name=name: sample(random, name, 200, 1)
        for name in ("Distorted", "Spread", "Rough")
    },
    "a ridge": lambda random: sample(random, "Rough, joint", 200, 3),
    "outliers that z explains": lambda random: heavy(random, 1),
    "outliers in the noise": lambda random: heavy(random, 0),
    "few strata": lambda random: by_strata(random, 4),
    "small strata": lambda random: by_strata(random, 100),
    "flags": flags,
    "mixed": mixed,
}


@pytest.mark.parametrize("name", NULLS)
@pytest.mark.slow
def test_a_common_cause_is_no_dependence(name):
    random = np.random.default_rng(0)
    found = np.array([pvalue(*NULLS[name](random)) for _ in range(30)])
    assert (found <= 0.05).sum() <= 5  # More has a chance of 0.003.
    assert 0.34 < found.mean() < 0.66  # Three standard errors.


@pytest.mark.parametrize("shape", ["line", "parabola", "spread", "sign that z sets", "collider"])
def test_dependence_is_found(shape):
    z, a, b = np.random.default_rng(0).normal(size=(3, 500))
    x, y, z = {
        "line": (5 * np.sin(3 * z) + a, 5 * z**2 + 0.3 * a + b, z),
        "parabola": (z + a, z + 0.4 * a**2 + b, z),
        "spread": (z + a, z + a * b, z),
        "sign that z sets": (a, a * np.sign(z) / 2 + b, z),
        "collider": (a, b, a + b + z),
    }[shape]
    assert pvalue(x, y, z) == 0.005


def test_exclusive_or():
    x, z = np.random.default_rng(0).integers(2, size=(2, 200)).astype(bool)
    assert independence_test(x, x ^ z, seed=0).pvalue > 0.05
    assert pvalue(x, x ^ z, z) == 0.005


def test_rare_flags_that_never_coincide_are_no_evidence():
    x, y = np.zeros((2, 2000))
    x[:30] = y[-30:] = 1
    z = np.random.default_rng(0).normal(size=2000)
    assert pvalue(x, y, z) > 0.1
    assert pvalue(x, x, z) == 0.005


def test_what_z_fixes_depends_on_nothing():
    z, y = np.random.default_rng(0).normal(size=(2, 100))
    for x, given in (3 * z + 1, z), (np.ones(100), z), (z.round() ** 3, z.round()):
        assert independence_test(x, y + z, given=given, seed=0) == (0, 1)


def test_units_do_not_matter_and_no_columns_are_no_condition():
    x, y, z = sample(np.random.default_rng(0), "Smooth", 200, 2)
    expected = independence_test(x, y, given=z, seed=0)
    assert expected.method == "conditional"
    found = independence_test(1e9 * x, y / 1e9, given=z * [1e-6, 1e6] + [1, 0], seed=0)
    assert found == pytest.approx(expected, rel=0.02)
    assert independence_test(x, y, given=z[:, :0], seed=0) == independence_test(x, y, seed=0)


@pytest.mark.parametrize(
    "kernel", [Gaussian(1.0), Matern(), Distance(), Linear(), Delta(), Precomputed()], ids=repr
)
def test_every_kernel(kernel):
    z, a, b = np.random.default_rng(0).normal(size=(3, 300))
    x, free, bound = (side.round() for side in (z + a, z + b, z + a + b / 2))
    if kernel == Precomputed():
        x, free, bound = map(gram, (x, free, bound))
    assert pvalue(x, bound, z, kernel) == 0.005
    assert pvalue(x, free, z, kernel) > 0.05


def test_the_linear_kernel_given_strata_is_the_covariance_within_them():
    x, y, z = by_strata(np.random.default_rng(0), 4)
    left = [side - pd.Series(side).groupby(z).transform("mean") for side in (x, y)]
    found = independence_test(x, y, Linear(), given=z).statistic
    assert found == pytest.approx((left[0] @ left[1] / 199) ** 2, rel=1e-4)


def test_the_regression_is_the_textbooks_in_any_number_of_pieces(monkeypatch):
    monkeypatch.setattr(regression, "_ROWS_AT_ONCE", 16)
    monkeypatch.setattr(regression, "_KEPT_NUMBERS", 100)
    z, strata = torch.linspace(0, 1, 50).double() ** 2, np.arange(50) % 3
    fit = regression.Regression(strata, [term := regression.Spline(z, 8)], Bar("", 1, False))
    penalties, identity = torch.full((fit.size,), 0.3).double(), torch.eye(50).double()
    found = fit.residuals(identity, fit.weights(fit.project(identity), penalties))
    design = torch.cat([term(slice(None)), torch.eye(3).double()[strata]], 1)
    ridge = torch.cat([penalties * fit.units, torch.zeros(3)]).diag()
    expected = identity - design @ torch.linalg.solve(design.T @ design + ridge, design.T)
    torch.testing.assert_close(found, expected)
    twice = expected @ expected
    assert fit.inflation(penalties) == pytest.approx(
        50 * (twice @ twice).trace() / twice.trace() ** 2
    )


@pytest.mark.parametrize(
    ("n", "options", "message"),
    [
        (30, {"given": range(29)}, "x and given must have the same number of rows"),
        (30, {"given": [np.nan] * 30}, "given has a missing"),
        (30, {"given": range(30), "method": "gamma"}, "with given, method must be"),
        (10, {"given": range(10)}, "a conditional test needs n >= 20"),
    ],
)
def test_errors(n, options, message):
    with pytest.raises(ValueError, match=message):
        independence_test(range(n), range(n), **options)


@pytest.mark.slow
def test_pc_recovers_a_known_graph():
    pc = pytest.importorskip("causallearn.search.ConstraintBased.PC").pc
    data = known_graph(np.random.default_rng(0), 500)
    marks = pc(data, 0.01, register_with_causal_learn(), show_progress=False).G.graph
    assert set(map(tuple, np.argwhere((marks == -1) & (marks.T == 1)).tolist())) == EDGES
    assert np.count_nonzero(marks) == 2 * len(EDGES)


def test_causal_learn_hands_on_its_options():
    tests = pytest.importorskip("causallearn.utils.cit")
    x, y, z = by_strata(np.random.default_rng(0), 60)
    data, name = np.column_stack([x, y, z.astype(float)]), register_with_causal_learn("other")
    test = tests.CIT(data, name, categorical=[2], permutations=199, kernel=Linear())
    assert test(1, 0, [2]) == pytest.approx(pvalue(x, y, z, Linear()), abs=0.02)
    assert test(0, 2) == 0.005


def test_without_causal_learn(monkeypatch):
    monkeypatch.setitem(sys.modules, "causallearn.utils.cit", None)
    with pytest.raises(ImportError, match="pip install -U causal-learn"):
        register_with_causal_learn()
