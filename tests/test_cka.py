"""`cka`, on every back end."""

import hard_inputs
import numpy as np
import pytest
import torch
from helpers import (
    KERNELS,
    assert_close,
    assert_matches_reference,
    randn,
    spy_on_problems,
    takes_float64,
    value_and_gradients,
)

from hsic_kernels import IMQ, Gaussian, Linear, cka, reference

each_kernel = pytest.mark.parametrize("kernel", KERNELS)
each_estimator = pytest.mark.parametrize("unbiased", [False, True], ids=["biased", "unbiased"])


def test_the_published_check(backend):
    random = np.random.RandomState(1337)
    x = torch.tensor(random.randn(100, 10))
    y = torch.tensor(random.randn(100, 10)) + x
    assert cka(x, y, backend=backend).item() == pytest.approx(0.55761, abs=5e-6)
    assert cka(x, y, unbiased=True, backend=backend).item() == pytest.approx(0.51346, abs=5e-6)


@each_estimator
@each_kernel
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_hard_inputs(backend, case, kernel, unbiased):
    x, y, sigma = hard_inputs.pair(case, 141, 20)
    kernel = KERNELS[kernel](sigma)
    assert_matches_reference("cka", (x, y), backend, kernel=kernel, unbiased=unbiased)


@each_estimator
@pytest.mark.parametrize("kernel", [Linear(), Gaussian()], ids=["linear", "median"])
@pytest.mark.parametrize("scales", [(1e10, 1e10), (1e-10, 1e-10), (1e10, 1e-10), (1e25, 1e-25)])
def test_scale_changes_nothing(backend, scales, kernel, unbiased):
    x, y, _ = hard_inputs.pair(hard_inputs.ordinary, 70, 9)
    expected, slopes = value_and_gradients(
        lambda a, b: reference.cka(a, b, kernel, unbiased=unbiased), (x, y)
    )
    value, gradients = value_and_gradients(
        lambda a, b: cka(a, b, kernel, unbiased=unbiased, backend=backend),
        (x * scales[0], y * scales[1]),
    )
    assert value.dtype == torch.float32
    assert_close(value, expected, 1e-5)
    for gradient, scale, slope in zip(gradients, scales, slopes, strict=True):
        assert_close(gradient * scale, slope, 1e-4)


@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
@pytest.mark.parametrize("noise", [1e-1, 3e-2, 1e-2, 1e-4])
def test_gradients_near_perfect_alignment(backend, noise, kernel):
    x = randn(100, 12)
    y = x + noise * randn(100, 12, seed=1)
    assert_matches_reference("cka", (x, y), backend, kernel=KERNELS[kernel](5.0))


@pytest.mark.parametrize("noise", [3e-2, 1e-2])
def test_long_rows_near_perfect_alignment(backend, noise):
    x = randn(20, 2048)
    y = x + noise * randn(20, 2048, seed=1)
    assert_matches_reference("cka", (x, y), backend, kernel=IMQ(64.0), unbiased=True)


@each_estimator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_input_is_aligned_with_itself(backend, dtype, unbiased):
    x = randn(4, 30, 5, dtype=dtype)
    value = cka(x, 3 * x.flip(2) + 1, unbiased=unbiased, backend=backend)
    assert ((value >= 1 - 1e-12) & (value <= 1)).all()


@each_estimator
@each_kernel
def test_constant_input_gives_zero(backend, kernel, unbiased):
    kernel, constant = KERNELS[kernel](2.0), torch.full((70, 3), 0.1)
    for inputs in (constant, randn(70, 2)), (randn(70, 2), constant), (constant, constant):
        value, gradients = value_and_gradients(
            lambda x, y: cka(x, y, kernel, unbiased=unbiased, backend=backend), inputs
        )
        assert value == 0
        assert not any(gradient.any() for gradient in gradients)


@each_kernel
def test_input_that_unbiased_centring_removes_gives_zero(backend, kernel):
    kernel, one_differs = KERNELS[kernel](2.0), torch.full((37, 3), 0.3)
    one_differs[5] = torch.tensor([1.7, -0.2, 0.9])
    for x in one_differs, 1.3 * torch.eye(37):
        value, gradients = value_and_gradients(
            lambda a, b: cka(a, b, kernel, unbiased=True, backend=backend), (x, randn(37, 2))
        )
        assert value == 0
        assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("kernel", [Linear(), Gaussian()], ids=["linear", "median"])
def test_input_that_is_not_finite_shows(backend, kernel, bad):
    x, y = randn(2, 3, 20, 3)
    x[1:, 4, 2], y[2] = bad, 0
    assert cka(x, y, kernel, backend=backend).isfinite().tolist() == [True, False, False]


@pytest.mark.parametrize("needs", [[True, True], [True, False], [False, True]], ids=str)
@pytest.mark.parametrize("batches", [(3, 3), (1, 3), (3, 1)], ids=str)
def test_batches_broadcast(backend, batches, needs):
    x, y = randn(batches[0], 70, 64), randn(batches[1], 70, 5, seed=1)
    assert_matches_reference("cka", (x, y), backend, needs, kernel=Linear(), kernel_y=IMQ())


def test_bandwidth_gradients(backend):
    x, y = randn(40, 6), randn(3, 40, 2, seed=1)
    sigmas = torch.tensor(3.0), torch.tensor([1.0, 2.0, 4.0])
    (_, got), (_, expected) = (
        value_and_gradients(lambda a, b, f=f: f(x, y, Gaussian(a), IMQ(b)), sigmas)
        for f in (lambda *arguments: cka(*arguments, backend=backend), reference.cka)
    )
    for gradient, wanted in zip(got, expected, strict=True):
        assert_close(gradient, wanted, 1e-4)


@each_estimator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types(backend, dtype, unbiased):
    x, y, _ = hard_inputs.pair(hard_inputs.ordinary, 100, 40)
    assert_matches_reference("cka", (x.to(dtype), y.to(dtype)), backend, unbiased=unbiased)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float64])
def test_mixed_types(backend, dtype):
    x, y = randn(50, 7), (3 * randn(50, 2, seed=1)).to(dtype)
    assert_matches_reference("cka", (x, y), backend, [True, False], kernel_y=Gaussian(4.0))


@pytest.mark.parametrize("case", [hard_inputs.offset, hard_inputs.collapsed_with_one_wild_row])
@each_estimator
def test_many_narrow_rows(case, unbiased, monkeypatch):
    x, y, _ = hard_inputs.pair(case, 900, 3)
    problems = spy_on_problems(monkeypatch, "cpp")
    assert_matches_reference("cka", (x, torch.stack([y, y.flip(0)])), "auto", unbiased=unbiased)
    assert [problem.algorithm for problem in problems] == ["covariances"]


@each_estimator
def test_wide_layers_stay_in_float32(unbiased):
    x, y, _ = hard_inputs.pair(hard_inputs.ordinary, 256, 2048)
    assert not takes_float64("cka", x.relu(), y.relu(), Linear(), "cpp", unbiased)


@each_estimator
def test_first_and_second_derivatives(unbiased):
    inputs = [x.requires_grad_() for x in (randn(6, 2).double(), randn(2, 6, 3, seed=1).double())]

    def function(x, y):
        return cka(x, y, Linear(), Gaussian(), unbiased=unbiased)

    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("kernel", [Linear(), Gaussian()], ids=["linear", "median"])
def test_compile(kernel):
    def function(x, y):
        return cka(x, y, kernel, unbiased=True)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    inputs = randn(30, 4), randn(2, 30, 3, seed=1)
    (got, slopes), (expected, wanted) = (
        value_and_gradients(f, inputs) for f in (compiled, function)
    )
    for pair in zip((got, *slopes), (expected, *wanted), strict=True):
        assert_close(*pair, 1e-6)


def test_an_empty_batch():
    assert cka(randn(0, 5, 2), randn(5, 3)).shape == (0,)


@pytest.mark.parametrize("unbiased", [False, True])
def test_entries_that_overflow_float32_without_a_gradient(backend, unbiased):
    x, noise = randn(2, 24, 5)
    inputs, options = (1e20 * x, x + noise), {"kernel": Linear(), "unbiased": unbiased}
    assert_matches_reference("cka", inputs, backend, [False, False], **options)
