"""CKA and the tests of independence beside other packages, which the "peers" extra installs.

Each comparison first checks that both sides compute the same number.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor

from condi.reporting import timing
from hsic_kernels import Gaussian, cka, hsic, independence_test, pairwise_cka, reference

Report = Callable[[str], None]


def line(name: str, ours: list[float], theirs: list[float]) -> str:
    ratio = timing.ratio(theirs, ours)
    return (
        f"{name}: {statistics.median(ours) * 1e3:.0f} ms against "
        f"{statistics.median(theirs) * 1e3:.0f} ms, {ratio:.1f} times"
    )


def once(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def samples(n: int) -> tuple[np.ndarray, np.ndarray]:
    x, noise = np.random.default_rng(0).normal(size=(2, n, 3))
    return x, noise + 0.03 * x


def network(seed: int) -> list[Tensor]:
    """The activations of 20 random ReLU layers, on inputs that all networks share."""
    x, layers = torch.randn(512, 64, generator=torch.Generator().manual_seed(0)), []
    random = torch.Generator().manual_seed(seed)
    for width in np.geomspace(256, 4096, 20).round().astype(int):
        weights = torch.randn(x.shape[1], width, generator=random) * (2 / x.shape[1]) ** 0.5
        layers.append(x := (x @ weights).relu())
    return layers


def test_pairwise_cka(report: Report) -> None:
    shared, each = pytest.importorskip("cka"), pytest.importorskip("ckatorch.core")
    xs, ys = network(1), network(2)
    functions = [
        lambda: pairwise_cka(xs, ys, unbiased=True),
        lambda: shared.cka_from_features(xs, ys),
    ]
    exact = shared.cka_from_features(*([x.double() for x in side] for side in (xs, ys)))
    errors = [float(((function() - exact) / exact).abs().max()) for function in functions]
    assert errors[0] < 1e-5
    assert each.cka_base(xs[3], ys[7], unbiased=True).item() == pytest.approx(
        float(exact[3, 7]), rel=1e-4
    )

    report(line("20 x 20 layers, pytorch-cka", *timing.interleave(functions, rounds=7)))
    report(f"  largest relative errors: {errors[0]:.0e} against {errors[1]:.0e}")
    ours = once(functions[0])
    theirs = once(lambda: [each.cka_base(x, y, unbiased=True) for x in xs for y in ys])
    report(line("20 x 20 layers, ckatorch", [ours], [theirs]))


def test_permutation(report: Report) -> None:
    peer = pytest.importorskip("hyppo.independence").Hsic
    x, y = samples(2000)
    kernel = Gaussian(2.0)
    expected = cka(torch.tensor(x), torch.tensor(y), kernel, unbiased=True).item()
    assert peer(gamma=1 / 8).statistic(x, y) == pytest.approx(expected, rel=1e-6)

    # It gets every core, and time to compile in each of its processes.
    options = {"auto": False, "workers": torch.get_num_threads()}
    peer().test(x[:50], y[:50], reps=200, **options)
    before = once(lambda: independence_test(x, y))
    theirs = once(lambda: peer().test(x, y, reps=999, **options))
    after = once(lambda: independence_test(x, y))
    report(line("999 permutations, n = 2,000, hyppo", [before, after], [theirs] * 2))


def test_gamma(report: Report) -> None:
    peer = pytest.importorskip("causallearn.utils.KCI.KCI").KCI_UInd
    x, y = ((z - z.mean(0)) / z.std(0, ddof=1) for z in samples(5000))
    kernel = Gaussian(0.3 / 3**0.5)  # Its default for these n and d.
    pvalue, trace = peer().compute_pvalue(x, y)
    found = independence_test(x, y, kernel, method="gamma")
    assert found.statistic * 4999**2 == pytest.approx(trace, rel=1e-9)

    same, median, theirs = timing.interleave(
        [
            lambda: independence_test(x, y, kernel, method="gamma"),
            lambda: independence_test(x, y, method="gamma"),
            lambda: peer().compute_pvalue(x, y),
        ],
        rounds=7,
    )
    report(line("gamma, n = 5,000, causal-learn, its bandwidth", same, theirs))
    report(line("gamma, n = 5,000, causal-learn, our median rule", median, theirs))
    exact = independence_test(x, y, kernel, seed=0).pvalue
    report(f"  p: {found.pvalue:.3f} against {pvalue:.3f}; by permutation {exact:.3f}")


def test_gamma_on_many_rows(report: Report) -> None:
    command = sys.executable, Path(__file__).with_name("peak_memory.py"), "--task", "gamma"
    start = time.perf_counter()
    peak = float(subprocess.check_output([*command, "--rows", "100000", "--columns", "3"]))
    assert peak > 0
    report(
        f"gamma, n = 100,000: {time.perf_counter() - start:.1f} s with Python's start, "
        f"{peak:.0f} MiB beyond the inputs"
    )


def test_the_conventions_in_the_manual() -> None:
    """The rows of docs/migrating.md that the comparisons above leave out."""
    hyppo, each = pytest.importorskip("hyppo.d_variate"), pytest.importorskip("ckatorch.core")
    peer, ignite = pytest.importorskip("hyppo.independence"), pytest.importorskip("ignite.metrics")
    n = 50
    x, y = (torch.tensor(z) for z in samples(n))
    y = 2 * y + x
    shared = Gaussian(float(reference.median_sigma(x)))
    with_zeros = [Gaussian(float(reference.squared_distances(z).median()) ** 0.5) for z in (x, y)]
    metric = ignite.HSIC(sigma_x=2, sigma_y=3)
    metric.update((x, y))
    for theirs, ours in (
        (peer.Hsic().statistic(x.numpy(), y.numpy()), cka(x, y, shared, unbiased=True)),
        (
            hyppo.dHsic(gamma=1 / 8).statistic(x.numpy(), y.numpy()),
            hsic(x, y, Gaussian(2)) * ((n - 1) / n) ** 2,
        ),
        (each.cka_base(x, y), cka(x, y)),
        (each.cka_base(x, y, "rbf"), cka(x, y, *with_zeros)),
        (metric.compute(), hsic(x, y, Gaussian(2), Gaussian(3), unbiased=True).clamp(min=0)),
    ):
        assert float(theirs) == pytest.approx(float(ours), rel=1e-6)
