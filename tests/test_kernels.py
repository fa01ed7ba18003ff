"""Matern, Distance, Delta, Precomputed, several scales, and kernels that users define."""

import pickle
from dataclasses import dataclass

import hard_inputs
import numpy as np
import pytest
import torch
from helpers import (
    assert_bank_is_right,
    assert_close,
    assert_matches_reference,
    randn,
    random_labels,
    value_and_gradients,
)
from sklearn.gaussian_process import kernels as sklearn_kernels
from torch.autograd import gradcheck, gradgradcheck

from hsic_kernels import (
    IMQ,
    Delta,
    Distance,
    Gaussian,
    GramBank,
    HSICLoss,
    Linear,
    Matern,
    Precomputed,
    Radial,
    cka,
    gram,
    hsic,
    mmd,
    pairwise_cka,
    reference,
)


@dataclass(frozen=True)
class RationalQuadratic(Radial):
    alpha: float = 1.0

    def value(self, s):
        return (1 + s / (2 * self.alpha)) ** -self.alpha


FUSED = {
    "laplacian": lambda sigma: Matern(sigma, 0.5),
    "matern-1.5": lambda sigma: Matern(sigma),
    "matern-2.5": lambda sigma: Matern(sigma, nu=2.5, scales=(0.5, 3)),
    "distance": lambda sigma: Distance(),
    "scales": lambda sigma: Gaussian(sigma, (0.25, 0.5, 1, 2, 4)),
    "scaled median": lambda sigma: IMQ(scales=(0.1, 10)),
    "laplacian median": lambda sigma: Matern(nu=0.5),
}
OTHERS = {
    "delta": lambda sigma: Delta(),
    "own": lambda sigma: RationalQuadratic(sigma, alpha=2.0, scales=(1, 2)),
}
each_fused = pytest.mark.parametrize("kernel", FUSED)
each_estimator = pytest.mark.parametrize("unbiased", [False, True], ids=["biased", "unbiased"])


@each_fused
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_hard_inputs(backend, case, kernel):
    # Between them, the cases give each kernel both widths, both estimators and both functions.
    turn = hard_inputs.HARD.index(case) + list(FUSED).index(kernel)
    x, y, sigma = hard_inputs.pair(case, 71, (3, 37)[turn % 2])
    name, options = ("hsic", "cka")[turn // 2 % 2], {"unbiased": turn % 3 == 0}
    assert_matches_reference(name, (x, y), backend, kernel=FUSED[kernel](sigma), **options)


@each_fused
def test_matrices_classes_and_float64(backend, kernel):
    x, kernel = randn(2, 67, 5), FUSED[kernel](3.0)
    x[:, -9:] = x[:, :9]
    assert_matches_reference("gram", (x,), backend, kernel=kernel)
    assert_matches_reference("gram", (x.double(),), backend, kernel=kernel, centered=True)
    assert_matches_reference("conditional_hsic", (x[0].double().sin(), x), backend, kernel=kernel)


def test_two_different_mixtures_and_a_learned_bandwidth(backend):
    def both(function, **options):
        return lambda x, y, a, b: function(x, y, Matern(a, 0.5), IMQ(b, (1, 3)), **options)

    x = randn(70, 4)
    inputs = x, x.square() + randn(70, 4, seed=1), torch.tensor(2.0), torch.tensor(0.7)
    value, gradients = value_and_gradients(both(hsic, backend=backend), inputs)
    expected, expected_gradients = value_and_gradients(both(reference.hsic), inputs)
    assert_close(value, expected, 1e-5)
    for got, wanted in zip(gradients, expected_gradients, strict=True):
        assert_close(got, wanted, 1e-4)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_matern_is_that_of_scikit_learn(default_backend, nu):
    x = randn(30, 4, dtype=torch.float64)
    expected = torch.tensor(sklearn_kernels.Matern(1.7, nu=nu)(x.numpy()))
    assert_close(gram(x, Matern(1.7, nu), backend=default_backend), expected, 1e-13)


def test_an_own_kernel_is_that_of_scikit_learn():
    x = randn(30, 4, dtype=torch.float64)
    expected = torch.tensor(sklearn_kernels.RationalQuadratic(1.7, 0.3)(x.numpy()))
    assert_close(gram(x, RationalQuadratic(1.7, 0.3)), expected, 1e-13)


def test_distance_gives_the_values_of_dcor():
    x = torch.arange(12, dtype=torch.float64).view(6, 2) ** 1.5
    y = torch.tensor([3.0, -1, 4, 1, -5, 9], dtype=torch.float64)
    # distance_correlation_sqr, u_distance_correlation_sqr and energy_distance of dcor 0.7.
    assert cka(x, y, Distance()).item() == pytest.approx(0.44707065263137097, rel=1e-12)
    assert cka(x, y, Distance(), unbiased=True).item() == pytest.approx(
        -0.37487635718855083, rel=1e-12
    )
    assert mmd(x[:2], x[2:], Distance()).item() == pytest.approx(36.921739327379896, rel=1e-12)


@pytest.mark.parametrize("size", [1e-25, 1e-13, 1e13, 1e25])
def test_distance_has_no_scale(backend, size):
    x, y, _ = hard_inputs.pair(hard_inputs.ordinary, 40, 3)
    assert_matches_reference("hsic", (size * x, y / size), backend, kernel=Distance())


def test_scales_are_a_mean_of_kernels():
    x, scales = randn(20, 3, dtype=torch.float64), np.geomspace(0.1, 10, 17)  # Too many to fuse.
    for some in scales, scales[:16], torch.tensor([2.0]):
        expected = sum(gram(x, Gaussian(1.5 * float(scale))) for scale in some) / len(some)
        assert_close(gram(x, Gaussian(1.5, some)), expected, 1e-13)


LABELS = {
    "integers": lambda labels: labels,
    "beyond float64": lambda labels: labels + 2**62,
    "bytes": lambda labels: labels.to(torch.uint8),
    "floats": lambda labels: 1 + labels * 2.0**-20,
    "signed zeros": lambda labels: labels * (-1.0) ** (torch.arange(len(labels)) * (labels == 0)),
    "one-hot": lambda labels: torch.nn.functional.one_hot(labels).bool(),
    "two columns": lambda labels: torch.stack([labels // 3, labels % 3], 1),
}


@pytest.mark.parametrize("form", LABELS)
def test_delta_is_the_linear_kernel_of_one_hot_rows(backend, form):
    labels = random_labels(75, 9)
    x, one_hot = randn(75, 4) + labels[:, None] % 2, torch.nn.functional.one_hot(labels)
    options = {"unbiased": list(LABELS).index(form) % 2}
    value, gradients = value_and_gradients(
        lambda x: cka(x, LABELS[form](labels), IMQ(2.0), Delta(), backend=backend, **options), [x]
    )
    expected, expected_gradients = value_and_gradients(
        lambda x: reference.cka(x, one_hot, IMQ(2.0), Linear(), **options), [x]
    )
    assert_close(value, expected, 1e-5)
    assert_close(gradients[0], expected_gradients[0], 1e-4)


def test_delta_has_a_zero_gradient_and_hands_on_nan(default_backend):
    labels = random_labels(20, 3).float().requires_grad_()
    value = hsic(labels, labels, Delta(), backend=default_backend)
    assert_close(value, reference.hsic(labels, labels, Delta()), 1e-6)
    assert torch.equal(torch.autograd.grad(value, labels)[0], torch.zeros(20))
    expected = (labels[:, None] == labels).float()
    assert torch.equal(gram(labels, Delta(), backend=default_backend), expected)
    broken = labels.detach().index_fill(0, torch.tensor(3), torch.nan)
    assert hsic(labels, broken, Delta(), backend=default_backend).isnan()


def matrices(*batch, n=70, seed=0):
    """Near 1 everywhere, as a wide kernel's are, and not symmetric."""
    x = randn(*batch, n, 3) + 0.5 * randn(*batch, n, 3, seed=seed + 1)
    return gram(x, Gaussian(50.0), backend="torch") + 1e-4 * randn(*batch, n, n, seed=seed)


@each_estimator
@pytest.mark.parametrize("name", ["hsic", "cka"])
@pytest.mark.parametrize("other", ["matrix", "rows", "batch"])
def test_precomputed(backend, other, name, unbiased):
    k = matrices()
    inputs, kernel = {
        "matrix": ((matrices(seed=1).double().mT, k), Precomputed()),
        "rows": ((randn(70, 3), k), Gaussian()),
        "batch": ((torch.stack([matrices(seed=1), matrices(seed=2)]), k), Precomputed()),
    }[other]
    options = {"kernel": kernel, "kernel_y": Precomputed(), "unbiased": unbiased}
    assert_matches_reference(name, inputs, backend, **options)


def test_precomputed_matrices_and_classes(backend):
    k, kernel = matrices(2), Precomputed()
    assert_matches_reference("gram", (k,), backend, kernel=kernel)
    assert_matches_reference("gram", (k,), backend, kernel=kernel, centered=True)
    assert_matches_reference("conditional_hsic", (matrices(seed=1), k), backend, kernel=kernel)


@pytest.mark.parametrize("kernel", [*FUSED, *OTHERS, "precomputed"])
def test_first_and_second_derivatives(kernel):
    make = (FUSED | OTHERS).get(kernel, lambda sigma: Precomputed())
    inputs = randn(6, 6), randn(6, 2, seed=1), torch.tensor(2.5)
    inputs = [x.double().requires_grad_() for x in inputs]

    def function(x, y, sigma):
        return cka(x, y, make(sigma), Gaussian(2.0))

    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@each_fused
def test_create_graph_is_finite_at_duplicates(kernel):
    x, y, sigma = hard_inputs.pair(hard_inputs.duplicates, 20, 3)
    x, kernel = x.requires_grad_(), FUSED[kernel](sigma)
    (got,) = torch.autograd.grad(hsic(x, y, kernel), x, create_graph=True)
    assert_close(got, torch.autograd.grad(reference.hsic(x, y, kernel), x)[0], 1e-4)
    assert torch.autograd.grad(got.square().sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("kernel", ["matern-2.5", "distance", "delta", "own", "precomputed"])
def test_compiled_and_mapped(kernel):
    make = (FUSED | OTHERS).get(kernel, lambda sigma: Precomputed())
    module = HSICLoss(make(torch.tensor(3.0)), Linear())
    x, y = randn(3, 8, 8).round(), randn(8, 2, seed=1)

    def function(x):
        return hsic(x, y, make(2.0), Linear()) + module(x, y)

    expected, (gradient,) = value_and_gradients(function, [x])
    for other in torch.compile(function, backend="aot_eager", fullgraph=True), torch.vmap(function):
        value, gradients = value_and_gradients(other, [x])
        torch.testing.assert_close((value, gradients[0]), (expected, gradient))


@pytest.mark.parametrize("kernel", ["laplacian", "matern-2.5", "distance", "scales"])
def test_a_bank_keeps_its_sum(backend, kernel):
    bank = GramBank(2, 3, 9, FUSED[kernel](2.0), keep_sum=True, backend=backend)
    bank.enqueue(randn(11, 3, seed=1), random_labels(11, 2))
    expected = reference.gram(bank.queue, bank.kernel(), centered=True).mean(0)
    assert_close(bank.mean_gram(), expected, 1e-12)
    assert_bank_is_right(bank, randn(9, 4, seed=2))


@pytest.mark.parametrize("kernel", ["matern-2.5", "distance", "delta", "own"])
def test_modules_pickles_and_layers(kernel):
    make = (FUSED | OTHERS)[kernel]
    x, y = randn(12, 2).round(), randn(12, 2, seed=1).round()
    loss = pickle.loads(pickle.dumps(HSICLoss(make(torch.nn.Parameter(torch.tensor(2.0))))))
    assert_close(loss(x, y), reference.hsic(x, y, make(2.0)), 1e-5)
    assert_close(pairwise_cka([x], [y], make(2.0))[0, 0], reference.cka(x, y, make(2.0)), 1e-5)
    bank = GramBank(2, 2, 12, make(2.0))
    bank.enqueue(torch.cat([x, y]), torch.arange(24) // 12)
    assert_close(bank.hsic(x), reference.conditional_hsic(x, bank.queue, make(2.0)), 1e-5)


@pytest.mark.parametrize("case", hard_inputs.TRAPS)
def test_an_own_kernel_runs_by_default(case):
    x, y, _ = hard_inputs.pair(case, 50, 4)
    assert_matches_reference("hsic", (x, y), "auto", kernel=RationalQuadratic(alpha=0.5))


@pytest.mark.parametrize("floor", [0, 1e-30])
def test_an_own_kernel_that_is_steep(floor):
    class Laplacian(Radial):
        def value(self, s):
            return torch.exp(-s.clamp(min=floor).sqrt())

    x, y, sigma = hard_inputs.pair(hard_inputs.duplicates, 40, 4)
    x = x.double() + 1e-7 * randn(40, 4, seed=3) * (torch.arange(40) % 2)[:, None]
    got, expected = (
        value_and_gradients(lambda x, f=f, kernel=kernel: f(x, y, kernel), [x])
        for f, kernel in ((hsic, Laplacian(sigma)), (reference.hsic, Matern(sigma, 0.5)))
    )
    assert_close(got[0], expected[0], 1e-10)
    assert_close(got[1][0], expected[1][0], 1e-7)


@pytest.mark.parametrize("kernel", [Matern(2.0, scales=(1, 7)), RationalQuadratic(2.0, 7.0)])
def test_nested_transforms(kernel):
    def curvature(function):
        slope = torch.func.grad(lambda x: function(x, randn(7, 2, seed=1), kernel))
        return torch.func.grad(lambda x: slope(x).square().sum())(randn(7, 3).double())

    assert_close(curvature(hsic), curvature(reference.hsic), 1e-9)


def test_a_subclass_inherits_nothing_of_another_function():
    class Cauchy(Gaussian):
        def value(self, s):
            return 1 / (1 + s / 2)

    x, y, _ = hard_inputs.pair(hard_inputs.ordinary, 30, 4)
    got, expected = (
        value_and_gradients(lambda x, kernel=kernel: hsic(x, y, kernel), [x])
        for kernel in (Cauchy(2.0), RationalQuadratic(2.0))
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Matern(nu=1), ValueError, "nu must be 0.5, 1.5 or 2.5, got 1"),
        (lambda: Gaussian(scales=2), TypeError, "scales must be a sequence of numbers, got 2"),
        (lambda: Gaussian(scales=()), ValueError, "scales must hold at least one number"),
        (lambda: IMQ(scales=[1, 0]), ValueError, "scales must be positive and finite, got 0"),
        (lambda: RationalQuadratic(alpha="1"), TypeError, "alpha must be a number"),
        (lambda: hsic(randn(5, 3), randn(5, 5), Precomputed()), ValueError, r"x must have shape"),
        (lambda: mmd(randn(5, 5), randn(5, 5), Precomputed()), ValueError, "mmd joins rows"),
        (lambda: GramBank(2, 4, 4, Precomputed()), ValueError, "a bank joins rows"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
