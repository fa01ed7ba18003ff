"""`hsic_scores`."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.feature_selection import SelectFdr, SelectKBest

from benchmarks.independence.level import classes, tfidf
from hsic_kernels import (
    IMQ,
    Delta,
    Distance,
    Gaussian,
    Linear,
    Matern,
    Precomputed,
    cka,
    gram,
    hsic_scores,
)
from hsic_kernels.stats import bins, sequential

pytestmark = pytest.mark.usefixtures("one_thread")


def columns_and_target(n=200):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, n))
    X = np.column_stack([a, b, a.round(), a > 1, np.exp(2 * a), a / b, np.maximum(a - 1, 0)])
    return X, a**2 + a + random.normal(size=n)


def exact(X, y, *kernels):
    return cka(X.T[:, :, None], y, *kernels, unbiased=True).numpy()


@pytest.mark.parametrize("n", [200, 1500])
def test_a_score_is_the_unbiased_cka(n):
    X, y = columns_and_target(n)
    np.testing.assert_allclose(hsic_scores(X, y)[0], exact(X, y, Gaussian()), atol=0.015)
    few, labels = X[:, 2:4], y.clip(0, 3).astype(int)  # With a bin for each value, it is exact.
    found = hsic_scores(few, labels)[0]
    np.testing.assert_allclose(found, exact(few, labels, Gaussian(), Delta()), rtol=1e-6)


@pytest.mark.parametrize(
    "kernel", [Gaussian(0.7), IMQ(scales=(1, 2)), Matern(), Distance(), Linear(), Delta()], ids=repr
)
def test_every_kernel(kernel):
    X, y = columns_and_target()
    y = y.round()
    np.testing.assert_allclose(hsic_scores(X, y, kernel)[0], exact(X, y, kernel), atol=1e-3)


def test_a_target_of_several_columns_or_a_gram_matrix():
    X, y = columns_and_target()
    y = np.column_stack([y, X[:, 1]])
    expected = exact(X, y, Gaussian())
    for target, kernel in (y, Gaussian()), (gram(y), Precomputed()):
        np.testing.assert_allclose(
            hsic_scores(X, target, Gaussian(), kernel)[0], expected, atol=1e-3
        )


@pytest.mark.parametrize("kernel", [None, Delta()], ids=repr)
def test_sparse_and_dense_input_agree(monkeypatch, kernel):
    random = np.random.default_rng(0)
    X = random.normal(size=(150, 60)).round(1) * (random.random((150, 60)) < np.linspace(0, 1, 60))
    y = classes(random, 150, 5)
    expected = hsic_scores(X, y, kernel)
    monkeypatch.setattr(bins, "_ENTRIES_AT_ONCE", 500)
    monkeypatch.setattr(sequential, "_MOST_WAITING", 100)
    for same in sparse.csr_matrix(X), sparse.coo_array(X), pd.DataFrame(X):
        scores, pvalues = hsic_scores(same, y, kernel)
        np.testing.assert_allclose(scores, expected[0], atol=1e-9)
        np.testing.assert_allclose(np.log(pvalues), np.log(expected[1]), atol=1)  # Other draws.


def test_a_frame_with_categories():
    random = np.random.default_rng(0)
    codes, noise = random.integers(40, size=(2, 600))
    X = pd.DataFrame(
        {
            "noise": noise / 7,
            "town": codes.astype(str),
            "id": np.arange(600).astype(str),
            "constant": 1,
            "kind": pd.Categorical(noise),
            "flag": codes % 2 == 0,
        }
    )
    y = codes % 2 + random.normal(size=600) / 2
    scores, pvalues = hsic_scores(X, y)
    assert scores[1] == pytest.approx(exact(codes[:, None], y, Delta(), Gaussian()), abs=1e-3)
    assert (scores[3], pvalues[3]) == (0, 1)
    assert list(X.columns[pvalues < 0.001]) == ["town", "flag"]
    assert pvalues[1] < 1e-4


def test_integers_are_classes_and_floats_are_quantities():
    X, y = columns_and_target()
    labels = y.clip(0, 5).astype(int)
    np.testing.assert_array_equal(hsic_scores(X, labels), hsic_scores(X, labels.astype(str)))
    found = hsic_scores(X, labels.astype(float))[0]
    np.testing.assert_allclose(found, exact(X, labels, Gaussian()), atol=0.015)


@pytest.mark.parametrize("kind", ["normal", "cauchy", "sparse", "tfidf"])
@pytest.mark.parametrize("target", ["normal", "classes"])
def test_the_level_is_right(kind, target):
    random, shape = np.random.default_rng(0), (200, 3000)
    X = {
        "normal": lambda: random.normal(size=shape),
        "cauchy": lambda: random.standard_cauchy(size=shape),
        "sparse": lambda: random.exponential(size=shape) * (random.random(shape) < 0.05),
        "tfidf": lambda: tfidf(random, *shape),
    }[kind]()
    found = []
    # Words depend on each other, so that with one target their rejections would come together.
    for some in np.array_split(X[:, (X != 0).sum(0) > 5], 8, axis=1):
        y = random.normal(size=200) if target == "normal" else classes(random, 200)
        found.append(hsic_scores(some, y, permutations=1999)[1])
    pvalues = np.concatenate(found)
    assert 1 / 1.5 < (pvalues <= 0.05).mean() / 0.05 < 1.5
    assert (pvalues <= 0.001).sum() <= stats.poisson(0.001 * len(pvalues)).ppf(0.999)


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array])
def test_rare_flags_get_their_exact_p_values(form):
    X = np.zeros((500, 3))
    X[[0, 20, 40], 0] = X[[0, 1, 2], 1] = X[7, 2] = 1
    pvalues = hsic_scores(form(X), np.arange(500) % 20)[1]
    assert pvalues[0] == pytest.approx(24 * 23 / 499 / 498, rel=0.5)
    assert pvalues[1:].tolist() == [1, 1]


@pytest.mark.parametrize("size", [2, 5, 20])
def test_draws_are_the_first_rows_of_permutations(size):
    rows = sequential._draws(np.random.default_rng(0), 20, size, 4000)
    assert all(len(set(draw)) == size for draw in rows.tolist())
    for place in 0, -1:
        assert stats.chisquare(np.bincount(rows[:, place])).pvalue > 0.001


def test_scikit_learns_selectors():
    random = np.random.default_rng(0)
    X = random.normal(size=(400, 200)) * 10.0 ** random.integers(-9, 9, 200)
    a, b, c = (X / X.std(0))[:, [3, 50, 199]].T
    y = a**2 + 2 * np.abs(b) + c
    for selector in SelectKBest(hsic_scores, k=3), SelectFdr(hsic_scores, alpha=0.01):
        assert selector.fit(X, y).get_support(indices=True).tolist() == [3, 50, 199]


def test_a_constant_target_and_very_few_rows():
    X, y = columns_and_target(6)
    for target in np.ones(6), ["a"] * 6:
        np.testing.assert_array_equal(hsic_scores(X, target), [[0] * 7, [1] * 7])
    assert (hsic_scores(X, y)[1] > 1 / 2000).all()


@pytest.mark.parametrize(
    ("X", "options", "error", "message"),
    [
        (np.ones((4, 2)), {}, ValueError, "X and y must have the same number of rows"),
        (np.full((5, 2), np.nan), {}, ValueError, "X has a missing"),
        (np.eye(5), {"kernel": Precomputed()}, ValueError, "no Gram matrix"),
        (list("abcab"), {"kernel": Linear()}, TypeError, "which Linear cannot take"),
        (np.eye(5), {"permutations": 0}, ValueError, "permutations must be at least 1"),
    ],
)
def test_errors(X, options, error, message):
    with pytest.raises(error, match=message):
        hsic_scores(X, [1, 2, 3, 5, 8], **options)
