"""`independence_test`."""

from itertools import permutations

import numpy as np
import pytest
import torch
from helpers import randn

from hsic_kernels import IMQ, Gaussian, Linear, independence_test, reference
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.base import Strip
from hsic_kernels.engine import blocks
from hsic_kernels.stats import null

each_method = pytest.mark.parametrize("method", ["permutation", "gamma"])


def traces(x, y, kernel, orders):
    first, second = (reference.gram(z, kernel, centered=True) for z in (x, y))
    return torch.stack([(first * second[order][:, order]).sum() for order in orders])


def gamma_tail(value, mean, variance):
    return torch.special.gammaincc(mean**2 / variance, value * mean / variance).item()


@pytest.mark.parametrize("strips", [1, 3])
@pytest.mark.parametrize("kernel", [Gaussian(), IMQ(2.0), Linear()], ids=lambda k: type(k).__name__)
def test_the_permutation_test_counts_as_the_textbook_does(backend, monkeypatch, kernel, strips):
    if strips > 1:  # The permutations come in two lots, too.
        monkeypatch.setattr(null, "STRIP_BYTES", 4 * 131 * 21)
    x, y = randn(131, 3) + 1000, randn(131, 2, seed=1)
    random = np.random.default_rng(7)
    found = traces(x, y, kernel, [np.arange(131), *(random.permutation(131) for _ in range(39))])
    result = independence_test(x, y, kernel, permutations=39, seed=7, backend=backend)
    assert result.statistic == pytest.approx(reference.hsic(x, y, kernel).item(), rel=1e-10)
    assert result.pvalue == (found >= found[0]).sum().item() / 40
    assert 0.05 < result.pvalue < 0.95


@pytest.mark.parametrize("kernel", [Gaussian(), IMQ(0.5), Linear()], ids=lambda k: type(k).__name__)
def test_the_gamma_test_has_the_moments_of_all_permutations(backend, kernel):
    x, y = randn(6, 2), randn(6, 3, seed=1) ** 3
    found = traces(x, y, kernel, map(list, permutations(range(6))))
    result = independence_test(x, y, kernel, method="gamma", backend=backend)
    assert result.statistic == pytest.approx(found[0].item() / 25, rel=1e-10)
    assert result.pvalue == pytest.approx(
        gamma_tail(found[0], found.mean(), found.var(correction=0)), rel=1e-7
    )


@pytest.mark.parametrize("dependence", [0, 0.1])
def test_the_gamma_test_agrees_with_grettons_moments(dependence):
    n = 1100
    x = randn(n, 2)
    y = randn(n, 2, seed=1) + dependence * x
    first, second = (reference.gram(z, centered=True) for z in (x, y))
    means = [(reference.gram(z).sum() - n) / (n * (n - 1)) for z in (x, y)]
    mean = n * (1 - means[0]) * (1 - means[1])
    spread = (first * second).square().fill_diagonal_(0).sum() / (n * (n - 1))
    variance = n**4 * 2 * (n - 4) * (n - 5) / (n * (n - 1) * (n - 2) * (n - 3)) * spread
    expected = gamma_tail((first * second).sum(), mean, variance)
    got = independence_test(x, y, method="gamma").pvalue
    assert np.log(got) == pytest.approx(np.log(expected), rel=0.1)


def test_ties_count(default_backend):
    # With two binary variables T depends on one count alone, which many permutations share.
    random = np.random.default_rng(0)
    x, y = random.integers(2, size=(2, 30))
    random = np.random.default_rng(3)
    orders = [np.arange(30), *(random.permutation(30) for _ in range(199))]
    gaps = np.abs([30 * (x @ y[order]) - x.sum() * y.sum() for order in orders])
    assert (gaps == gaps[0]).sum() > 20
    result = independence_test(
        0.1 + 0.7 * x, y / 3, permutations=199, seed=3, backend=default_backend
    )
    assert result.pvalue == (gaps >= gaps[0]).mean()


NULLS = {
    "normal": lambda random: random.normal(size=(2, 60, 3)),
    "heavy tails": lambda random: random.standard_cauchy(size=(2, 60)),
    "ties": lambda random: random.normal(size=(2, 60, 2)).round(),
    "classes": lambda random: (np.eye(4)[random.integers(4, size=60)], random.poisson(3, size=60)),
    "binary and normal": lambda random: (random.random(60) < 0.2, random.normal(size=60)),
}


@each_method
@pytest.mark.parametrize("null_case", NULLS)
def test_the_level_is_right(one_thread, null_case, method):
    random, trials = np.random.default_rng(0), 500
    pvalues = np.array(
        [
            independence_test(
                *NULLS[null_case](random), method=method, permutations=59, seed=seed
            ).pvalue
            for seed in range(trials)
        ]
    )
    for level in 0.05, 0.2:
        deviation = (level * (1 - level) / trials) ** 0.5
        assert abs((pvalues <= level).mean() - level) < 3 * deviation


@each_method
@pytest.mark.parametrize("shape", ["parabola", "circle", "spread"])
def test_dependence_without_correlation_is_found(shape, method):
    random = np.random.default_rng(1)
    u, noise = random.uniform(-1, 1, 300), random.normal(size=300)
    x, y = {
        "parabola": (u, u**2 + 0.3 * noise),
        "circle": (np.cos(np.pi * u), np.sin(np.pi * u) + 0.1 * noise),
        "spread": (u, np.abs(u) * noise),
    }[shape]
    assert independence_test(x, y, method=method, seed=0).pvalue <= 0.005
    assert independence_test(x, y, Linear(), method=method, seed=0).pvalue > 0.05


@each_method
def test_inputs_that_no_permutation_changes_give_one(default_backend, method):
    options = {"method": method, "permutations": 19, "backend": default_backend}
    x = randn(30, 2)
    for pair in (x, [0.1] * 30), ([7] * 30, x):
        assert independence_test(*pair, **options) == (0, 1)
    # So narrow a kernel is the identity matrix.
    assert independence_test(x, x, Gaussian(1e-5), **options).pvalue == 1
    assert independence_test(np.eye(30), x, Linear(), **options).pvalue == 1


def test_the_seed_fixes_the_result_and_nothing_else(threads):
    x, y = randn(2, 300)
    states = torch.get_rng_state(), np.random.get_state()[1]
    threads(1)
    first = independence_test(x, y, seed=5)
    threads(3)
    assert independence_test(x, y, seed=5) == first
    assert len({independence_test(x[:30], y[:30]).pvalue for _ in range(8)}) > 1
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()


def test_anything_array_like():
    x, y = np.arange(24.0).reshape(12, 2) % 7, np.arange(12) % 3
    expected = independence_test(x, y, seed=0)
    assert all(type(number) is float for number in expected)
    frozen = np.broadcast_to(x, x.shape)
    for same in (
        x.tolist(),
        x.astype(object),
        x.astype(">f4"),
        x.astype(np.uint16),
        np.asfortranarray(x),
        x[::-1].copy()[::-1],
        np.ma.masked_array(x),
        frozen,
        torch.tensor(x, requires_grad=True),
        torch.tensor(x, dtype=torch.bfloat16),
    ):
        assert independence_test(same, tuple(y), seed=0) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ([1, np.nan, 3, 4], {}, ValueError, "x has a missing .* in 1 of its rows, first in row 1"),
        ([1, 2, None, 4], {}, ValueError, "first in row 2"),
        (torch.tensor([1, 2, 3, torch.inf]), {}, ValueError, "first in row 3"),
        (np.ma.masked_equal([1, 2, 3, 1], 1), {}, ValueError, "in 2 of its rows"),
        (["1", "2", "3", "4"], {}, TypeError, "x must be an array of real numbers"),
        (np.array([1, "2", 3, 4], dtype=object), {}, TypeError, "it holds text"),
        ([1, 2, 3j, 4], {}, TypeError, "complex"),
        ([[1], [2, 3], [4], [5]], {}, TypeError, "x must be an array of real numbers"),
        (np.zeros((4, 2, 2)), {}, ValueError, "flatten each sample"),
        (3.0, {}, ValueError, r"x must have shape \(n,\) or \(n, d\), got \(\)"),
        ([1, 2, 3], {}, ValueError, "same number of rows, got 3 and 4"),
        ([1e200, 2, 3, 4], {"kernel": Linear()}, ValueError, "overflow"),
        (range(4), {"method": "exact"}, ValueError, "method must be"),
        (range(4), {"permutations": 0}, ValueError, "permutations must be at least 1"),
        (range(4), {"seed": -1}, ValueError, "seed must be at least 0"),
        (range(4), {"kernel_y": "rbf"}, TypeError, "kernel_y must be a kernel"),
    ],
)
def test_errors(x, options, error, message):
    with pytest.raises(error, match=message):
        independence_test(x, [1, 2, 3, 5], **options)


def test_the_gamma_test_needs_four_rows():
    assert independence_test([1, 2], [3, 5]).pvalue == 1
    with pytest.raises(ValueError, match="the gamma test needs n >= 4"):
        independence_test([1, 2, 4], [3, 5, 4], method="gamma")


def test_blocks_and_permutations_are_checked_before_a_pointer_crosses():
    cpp, x = BACKENDS["cpp"], blocks.GramBlocks(randn(1, 200, 2), Linear.spec, None, "cpp")
    first, second = blocks.spans(200, 128)
    for rows, cols in (second, first), (slice(1, 64), second), (slice(0, 70), second):
        with pytest.raises(ValueError, match="no block"):
            x.write(rows, cols, torch.empty(128, 72))
    strip, totals = Strip(randn(2, 4).double(), 0), torch.zeros(1).double()
    for top, order in (0, [0, 1, 2, 4]), (0, [-1, 1, 2, 3]), (3, [0, 1, 2, 3]):
        with pytest.raises(ValueError, match="beyond 4 rows"):
            cpp.add_permuted_products(
                strip._replace(top=top), strip, torch.tensor([order]).int(), totals
            )
