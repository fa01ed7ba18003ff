"""`independence_test` without a condition."""

import io
import os
import pickle
import signal
import sys
import threading
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import randn
from scipy import sparse, stats

from benchmarks.independence.level import NULLS as KINDS
from benchmarks.independence.level import gamma_under_permutation
from hsic_kernels import (
    IMQ,
    Delta,
    Distance,
    Gaussian,
    Linear,
    Matern,
    Precomputed,
    Radial,
    hsic,
    independence_test,
    reference,
)
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.base import Strip
from hsic_kernels.engine import blocks
from hsic_kernels.stats import independence, permutation, progress, pvalues, tails
from hsic_kernels.stats.gamma import Gamma

pytestmark = pytest.mark.usefixtures("one_thread")
each_method = pytest.mark.parametrize("method", ["permutation", "gamma", "features"])


@dataclass(frozen=True)
class Quadratic(Radial):
    alpha: float = 2.0

    def value(self, s):
        return (1 + s) ** -self.alpha


def traces(x, y, kernel, orders):
    first, second = (reference.gram(z, kernel, centered=True) for z in (x, y))
    return torch.stack([(first * second[order][:, order]).sum() for order in orders])


def gram_blocks(x, kernel, backend="auto"):
    sigma = blocks.fixed_sigma("kernel", kernel, x.device)
    return blocks.GramBlocks(x[None].double(), kernel.spec, sigma, backend)


@pytest.mark.parametrize("strips", [1, 3])
@pytest.mark.parametrize("kernel", [Gaussian(), IMQ(2.0), Linear()], ids=lambda k: type(k).__name__)
def test_the_permutation_test_counts_as_the_textbook_does(backend, monkeypatch, kernel, strips):
    if strips > 1:  # The permutations come in two lots, too.
        monkeypatch.setattr(permutation, "STRIP_BYTES", 4 * 131 * 21)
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
    null = Gamma(*(gram_blocks(side, kernel, backend) for side in (x, y)))
    expected = found[0].item(), found.mean().item(), found.std(correction=0).item()
    assert (null.trace, null.mean, null.deviation) == pytest.approx(expected, rel=1e-9)
    first, second = null.moments.at(0), null.moments.at(1)
    variance = tails.variance(6, null.moments.squares.prod(), null.moments.diagonal_squares.prod())
    skewness = tails.third_moment(6, first, second) / variance**1.5
    assert skewness.item() == pytest.approx(stats.skew(found), rel=1e-8)


def test_groups_of_equal_rows_have_the_moments_of_those_rows():
    counts, x = torch.tensor([[3.0, 1, 0, 5, 2]]).double(), randn(5, 2).double()
    rows = x.repeat_interleave(counts[0].long(), 0)
    found = []
    for data, weights in (x, counts), (rows, torch.ones(1, 11).double()):
        centred = tails.centre_groups(reference.gram(data, Gaussian(1.0))[None], weights, 11)
        found.append(tails.moments(centred, weights, torch.tensor([4]))[:4])
    np.testing.assert_allclose(*found, rtol=1e-10)
    assert found[0][3].item() == pytest.approx((centred[0] @ centred[0] @ centred[0]).trace())


@pytest.mark.parametrize("kind", KINDS)
def test_a_gamma_p_value_is_near_the_exact_one_or_is_not_given(kind):
    random = np.random.default_rng(0)
    found, exact = gamma_under_permutation(*KINDS[kind](random, 120), 20_000, random)
    if kind.startswith("Normal"):
        assert np.isfinite(found[exact > 0.01]).all()
    for low, high in (0.002, 0.005), (0.005, 0.02), (0.02, 0.1):
        near = np.isfinite(found) & (low < exact) & (exact <= high)
        assert not near.any() or 1 / 1.5 < np.median(found[near] / exact[near]) < 1.5


def test_the_gamma_test_takes_its_shape_from_a_sample_of_many_rows(monkeypatch):
    x = randn(1100, 2)
    y = randn(1100, 2, seed=1) + 0.12 * x
    found = independence_test(x, y, method="gamma")
    monkeypatch.setattr("hsic_kernels.stats.gamma.SAMPLE_ROWS", (1100, 1100))
    whole = independence_test(x, y, method="gamma")
    assert found.method == whole.method == "gamma"
    assert 1e-5 < whole.pvalue < 1e-2
    assert found.pvalue == pytest.approx(whole.pvalue, rel=0.2)


@each_method
@pytest.mark.parametrize(("n", "ones"), [(200, 1), (600, 3)])
def test_rare_flags_that_never_coincide_are_no_evidence(method, n, ones):
    x, y = np.zeros((2, n))
    x[:ones] = y[-ones:] = 1
    assert independence_test(x, y, method=method, permutations=99, seed=0).pvalue > 0.5


@pytest.mark.parametrize("n", [60, 300])
@pytest.mark.parametrize("shares", [(1, 1), (1, 15), (3, 3), (6, 15), (15, 15)])
def test_gamma_never_exaggerates_a_table_of_two_flags(n, shares):
    first, second = (share * n // 30 for share in shares)
    flags = (torch.arange(n)[:, None] < ones for ones in (first, second))
    null = Gamma(*(gram_blocks(flag, Linear()) for flag in flags))
    both = np.arange(first + 1)
    squares, chances = (both - first * second / n) ** 2, stats.hypergeom.pmf(both, n, first, second)
    exact = (squares >= squares[:, None] - 1e-9) @ chances
    assert not (null.pvalues(squares, 0.001) < exact / 1.5).any()


def test_gamma_permutes_three_ones_against_twenty_classes():
    labels = np.arange(500) % 20
    x = np.isin(np.arange(500), [0, 20, 40])
    result = independence_test(x, labels.astype(str), method="gamma", permutations=3999, seed=0)
    assert result.method == "permutation"
    assert result.pvalue == pytest.approx(24 * 23 / 499 / 498, rel=0.6)  # Two standard errors.


def test_gamma_goes_below_the_floor_of_permutations():
    x = randn(300, 1)
    result = independence_test(x, x + randn(300, 1, seed=1), method="gamma")
    assert result.method == "gamma"
    assert 0 < result.pvalue < 1e-10


@pytest.mark.parametrize("strips", [1, 3])
@pytest.mark.lengthy
def test_the_default_takes_every_pair_of_bandwidths(backend, monkeypatch, strips):
    if strips > 1:
        monkeypatch.setattr(permutation, "STRIP_BYTES", 4 * 131 * 7)
    seen = []
    monkeypatch.setattr(pvalues, "of_largest", lambda found, _: seen.append(found) or 1.0)
    x, y = randn(131, 1).double(), randn(131, 1, seed=1).double() ** 3
    result = independence_test(x, y, permutations=9, seed=7, backend=backend)
    assert result.statistic == pytest.approx(reference.hsic(x, y).item(), rel=1e-10)
    random, scales = np.random.default_rng(7), [2, 1, 1 / 2, 1 / 4, 1 / 8]
    first, second = (
        torch.stack(
            [
                reference.gram(z, Gaussian(s * reference.median_sigma(z)), centered=True)
                for s in scales
            ]
        )
        for z in (x, y)
    )
    orders = [np.arange(131), *(random.permutation(131) for _ in range(9))]
    expected = np.stack([first.flatten(1) @ second[:, o][:, :, o].flatten(1).T for o in orders])
    found, expected = (t - t.mean(0) for t in (2 * seen[0], expected.reshape(10, 25)))
    assert (abs(found - expected) < 1e-3 * expected.std(0)).all()


def test_rows_longer_than_a_chunk_of_the_native_grid():
    n, means = 1100, torch.rand(2, 5, generator=torch.Generator().manual_seed(0))
    first, second = (Strip(randn(40, n, seed=s).float().cos().abs(), n - 40) for s in (0, 1))
    orders = torch.arange(n).repeat(2, 1).int()
    orders[1, :-40] = orders[1, :-40].flip(0)
    totals = torch.zeros(2, 2, 5, 5).double()
    for name, own in zip(("cpp", "torch"), totals, strict=True):
        BACKENDS[name].add_permuted_grid(first, second, means, orders, own)
    torch.testing.assert_close(*totals, rtol=1e-5, atol=1e-2)


@pytest.mark.parametrize("method", ["permutation", "features"])
def test_the_default_finds_what_one_bandwidth_misses(method):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 300)
    y = np.sin(7 * np.pi * x) + 0.3 * random.normal(size=300)
    assert independence_test(x, y, method=method, seed=0).pvalue <= 0.005
    assert independence_test(x, y, Gaussian(), method=method, seed=0).pvalue > 0.05


@each_method
def test_units_do_not_matter_unless_a_kernel_is_given(method):
    x, y = randn(150, 2).double().numpy(), randn(150, seed=1).double().numpy()
    y += x[:, 0] ** 2
    options = {"method": method, "seed": 0, "permutations": 199}
    expected = independence_test(x, y, **options)
    assert expected.pvalue <= 0.01
    for units in [1, 1000], [1e-200, 1e200]:
        found = independence_test((x + 5) * units, y * 1e-9, **options)
        assert found == pytest.approx(expected, rel=1e-6)
    assert independence_test(x * [1, 1000], y, Gaussian(), **options).pvalue > 0.05


def test_an_outlier_does_not_hide_its_column():
    x = randn(150, 2)
    y = x[:, 0] + randn(150, seed=1) / 2
    x[0, 0] = 1e30
    assert independence_test(x, y, seed=0).pvalue == 0.001


@each_method
def test_categories_in_any_form(method):
    random = np.random.default_rng(0)
    codes = random.integers(4, size=80)
    names, y = np.array(list("abcd"))[codes], random.normal(size=80) + 0.4 * (codes % 2)
    options = {"method": method, "seed": 0, "permutations": 99}
    expected = independence_test(names, y, **options)
    assert expected.statistic == pytest.approx(hsic(codes, y, Delta(), Gaussian()).item())
    for same in (
        names.tolist(),
        names.astype(bytes),
        pd.Series(names),
        pd.Categorical(codes),
        pd.DataFrame({"a": pd.Categorical(codes, categories=range(-1, 9))}),
        pa.table({"a": names}),
        pa.array(names).dictionary_encode(),
    ):
        assert independence_test(same, y, **options) == pytest.approx(expected, rel=1e-9)


@each_method
@pytest.mark.parametrize("column", ["colour", "flag", "day", "count", "town"])
def test_each_column_of_a_mixed_frame_counts(method, column):
    random, n = np.random.default_rng(0), 300
    codes = {"colour": 3, "flag": 2, "day": 50, "count": 50, "town": 80}
    codes = {name: random.integers(most, size=n) for name, most in codes.items()}
    frame = pd.DataFrame(
        {
            "colour": np.array(["red", "green", "blue"])[codes["colour"]],
            "flag": codes["flag"].astype(bool),
            "day": pd.to_datetime(codes["day"], unit="D", utc=True),
            "count": pd.array(codes["count"] * 10**6, "Int64"),
            "town": pd.Categorical(codes["town"]),
        }
    )
    x, y = (frame[["town", "flag"]], frame.town) if column == "town" else (frame, codes[column])
    assert independence_test(x, y, method=method, permutations=99, seed=0).pvalue <= 0.01


KERNELS = [Matern(nu=0.5), Gaussian(scales=(0.5, 2)), IMQ(1.0), Distance(), Linear(), Quadratic()]


@each_method
@pytest.mark.parametrize("kernel", [*KERNELS, Delta(), Precomputed()], ids=repr)
def test_every_kernel(monkeypatch, method, kernel):
    monkeypatch.setattr(independence, "_MOST_ROWS_FOR_THE_STATISTIC", 0)
    x, noise = randn(2, 240, 2).double().mul(1.5).round()
    sides = [x, (x + noise / 2).round(), noise]
    x, y, noise = (reference.gram(side) for side in sides) if kernel == Precomputed() else sides
    options = {"method": method, "permutations": 99, "seed": 0}
    result = independence_test(x, y, kernel, **options)
    error = 0.2 if method == "features" else 1e-9  # It is an estimate, from 7 rows in 8.
    assert result.statistic == pytest.approx(hsic(x, y, kernel).item(), rel=error)
    assert result.pvalue <= 0.01 < independence_test(x, noise, kernel, **options).pvalue


def test_large_ids_stay_apart_under_delta():
    ids = 2**60 + np.arange(40) % 2
    assert independence_test(ids, ids % 2, Delta(), seed=0).pvalue == 0.001


def test_auto_takes_features_for_many_rows_and_says_so():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 30_001))
    assert independence_test(x[:50], y[:50]).method == "permutation"
    for n in 4097, len(x):  # With the exact statistic, and with an estimate.
        result = independence_test(x[:n], x[:n] ** 2 + y[:n], seed=0)
        assert (result.method, result.pvalue) == ("features", 0.001)
    assert independence_test(x, y, seed=0).pvalue > 0.01
    rare = np.zeros(len(x))
    rare[[5, 77, 1234, 9999, 20_002, 29_000]] = 1e-3  # No sample of rows has any of them.
    assert independence_test(rare, rare, seed=0).pvalue == 0.001


def test_sorted_rows_do_not_hide_a_dependence_from_features():
    x = np.linspace(0, 1, 2000)
    y = x + np.random.default_rng(0).normal(size=2000)
    assert independence_test(x, y, method="features", seed=0).pvalue == 0.001


@pytest.mark.parametrize("options", [{}, {"method": "features"}, {"given": np.arange(60) % 17}])
def test_the_callers_modes_change_nothing(request, options):
    x, y = randn(2, 60).numpy()
    expected = independence_test(x, y, seed=0, **options)
    request.addfinalizer(partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(torch.float64)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode(), torch.device("meta"):
        assert independence_test(x, y, seed=0, **options) == expected


def test_the_result_is_a_pair_that_keeps_its_method():
    statistic, pvalue = result = independence_test([1, 2, 3, 4], [1, 2, 3, 5], seed=0)
    assert (result.statistic, result.pvalue) == (statistic, pvalue)
    for same in pickle.loads(pickle.dumps(result)), result._replace(pvalue=pvalue):
        assert (same, same.method) == (result, "permutation")
    assert repr(result).endswith("method='permutation')")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("options", [{}, {"method": "features"}, {"given": np.arange(60)}])
def test_progress_shows_only_for_a_long_run_on_a_terminal(monkeypatch, options):
    def shown(stream, **more):
        monkeypatch.setattr(sys, "stderr", stream)
        independence_test(*randn(2, 60), permutations=9, **options, **more)
        return stream.getvalue()

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1000)
    assert not shown(Terminal())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert "100%" in shown(Terminal())
    assert not shown(Terminal(), progress=False)
    assert not shown(io.StringIO())


def test_a_long_fused_pass_shows_that_it_is_at_work(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(independence, "_LONG_PASS", 0)
    independence_test(*randn(2, 60), method="gamma")
    assert "Testing" in sys.stderr.getvalue()


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_stops_a_long_run(monkeypatch):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread handles signals")
    x, y = randn(2, 1000)
    monkeypatch.setattr(permutation, "STRIP_BYTES", 8 << 20)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    (timer := threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            independence_test(x, y, permutations=10**6)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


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


@pytest.mark.parametrize(
    ("null_case", "method", "trials"),
    [
        *((case, method, 500) for case in NULLS for method in ("permutation", "gamma")),
        *((case, "features", 100) for case in ("heavy tails", "classes")),
    ],
)
@pytest.mark.slow
def test_the_level_is_right(null_case, method, trials):
    random = np.random.default_rng(0)
    found = np.array(
        [
            independence_test(
                *NULLS[null_case](random), method=method, permutations=59, seed=seed
            ).pvalue
            for seed in range(trials)
        ]
    )
    for level in 0.05, 0.2:
        deviation = (level * (1 - level) / trials) ** 0.5
        assert abs((found <= level).mean() - level) < 3 * deviation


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


@pytest.mark.parametrize("method", ["permutation", "gamma"])
def test_inputs_that_no_permutation_changes_give_one(default_backend, method):
    options = {"method": method, "permutations": 19, "backend": default_backend}
    x = randn(30, 2)
    for pair in (x, [0.1] * 30), ([7] * 30, x):
        assert independence_test(*pair, **options) == (0, 1)
    # So narrow a kernel is the identity matrix.
    assert independence_test(x, x, Gaussian(1e-5), **options).pvalue == 1
    assert independence_test(np.eye(30), x, Linear(), **options).pvalue == 1


@pytest.mark.parametrize("kernel", [None, Linear(), Distance(), Delta()], ids=repr)
def test_features_of_a_constant_give_one(kernel):
    assert independence_test(randn(30, 2), [0.1] * 30, kernel, method="features") == (0, 1)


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
        sparse.csc_array(x),
        sparse.coo_matrix(x),
        pd.DataFrame(x),
        pa.table({"a": x[:, 0], "b": x[:, 1]}),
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
        (["a", None, "b", "a"], {}, ValueError, "first in row 1"),
        (["a", "b", np.nan, "a"], {}, ValueError, "first in row 2"),
        (pd.Series(["a", "b", "a", None], dtype="category"), {}, ValueError, "first in row 3"),
        (pd.Series([1, None, 3, 4], dtype="Int64"), {}, ValueError, "first in row 1"),
        (sparse.csc_array([[0, 1], [0, 0], [np.nan, 0], [1, 1]]), {}, ValueError, "in row 2"),
        (list("1234"), {"kernel": Gaussian()}, TypeError, "text or categories, which Gaussian"),
        (np.array([1, "2", 3, 4], dtype=object), {}, TypeError, "mixes text with 1"),
        ([1, 2, 3j, 4], {}, TypeError, "complex"),
        ([[1], [2, 3], [4], [5]], {}, TypeError, "x must be an array of numbers"),
        (np.zeros((4, 0)), {}, ValueError, "at least one column"),
        (np.eye(4), {"kernel": Precomputed()}, ValueError, r"y must have shape \(n, n\)"),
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
