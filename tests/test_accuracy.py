"""Every back end, held to the accuracy contract on the inputs that break the usual code."""

import hard_inputs
import pytest
import torch
from helpers import KERNELS, assert_close, assert_matches_reference, randn, value_and_gradients

from hsic_kernels import (
    IMQ,
    Distance,
    Gaussian,
    Linear,
    Matern,
    conditional_hsic,
    gram,
    hsic,
    reference,
)

each_kernel = pytest.mark.parametrize("kernel", KERNELS)
each_estimator = pytest.mark.parametrize("unbiased", [False, True], ids=["biased", "unbiased"])
# On the CPU, rows of up to 8 columns take direct differences, and wider ones a product.
each_width = pytest.mark.parametrize("d", [5, 11])
each_hard_input = pytest.mark.parametrize("case", hard_inputs.HARD)


@each_estimator
@pytest.mark.parametrize("case", hard_inputs.TRAPS)
def test_traps_at_training_size(backend, case, unbiased):
    x, y, sigma = hard_inputs.pair(case, 512, 128, dependence=0)
    assert_matches_reference("hsic", (x, y), backend, kernel=Gaussian(sigma), unbiased=unbiased)


@each_estimator
@each_kernel
@each_hard_input
@pytest.mark.parametrize("d", [3, 67])
def test_hsic(backend, d, case, kernel, unbiased):
    x, y, sigma = hard_inputs.pair(case, 141, d)
    kernel = KERNELS[kernel](sigma)
    assert_matches_reference("hsic", (x, y), backend, kernel=kernel, unbiased=unbiased)


@each_kernel
@each_hard_input
def test_conditional_hsic(backend, case, kernel):
    q, _, sigma = hard_inputs.pair(case, 131, 20)
    bank = torch.stack([hard_inputs.pair(case, 131, 20, seed)[1] for seed in range(3)])
    assert_matches_reference("conditional_hsic", (q, bank), backend, kernel=KERNELS[kernel](sigma))


@pytest.mark.parametrize("centered", [False, True])
@each_kernel
@each_hard_input
def test_gram(backend, case, kernel, centered):
    x, _, sigma = hard_inputs.pair(case, 131, 20)
    kernel = KERNELS[kernel](sigma)
    assert_matches_reference("gram", (x,), backend, kernel=kernel, centered=centered)


@each_hard_input
@pytest.mark.parametrize("kernel", [Gaussian, IMQ])
def test_bandwidth_gradients(backend, kernel, case):
    x, y, sigma = hard_inputs.pair(case, 141, 20)
    sigmas = torch.tensor(sigma), torch.tensor(0.9 * sigma)
    _, got = value_and_gradients(
        lambda a, b: hsic(x, y, kernel(a), kernel(b), backend=backend), sigmas
    )
    _, expected = value_and_gradients(
        lambda a, b: reference.hsic(x, y, kernel(a), kernel(b)), sigmas
    )
    assert_close(torch.stack(got), torch.stack(expected), 1e-4)


@each_kernel
@each_hard_input
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(backend, dtype, case, kernel):
    x, y, sigma = hard_inputs.pair(case, 100, 40)
    # Into float16's range, by a power of two. Small rows may then round to equal ones.
    scale = 2.0 ** (10 - torch.frexp(torch.cat([x, y]).abs().max()).exponent.item())
    x, y, kernel = (x * scale).to(dtype), (y * scale).to(dtype), KERNELS[kernel](sigma * scale)
    needs = [dtype == torch.bfloat16] * 2  # float16 gradients would leave its range.
    assert_matches_reference("hsic", (x, y), backend, needs, kernel=kernel)


@each_estimator
@each_kernel
def test_float64(backend, kernel, unbiased):
    x, y = randn(2, 150, 70, dtype=torch.float64)
    kernel = KERNELS[kernel](9.0)
    assert_matches_reference("hsic", (x + 10, y), backend, kernel=kernel, unbiased=unbiased)
    assert_matches_reference("gram", (x,), backend, kernel=kernel, centered=unbiased)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("d", [2, 3, 128, 131, 400])
@pytest.mark.large
def test_neighbouring_columns_that_are_nearly_equal_or_opposite(backend, d, sign):
    # A paired product leaves the products of such columns in its sums, at their largest.
    x, y = (t[:, :1] * sign ** torch.arange(d) + 0.01 * t for t in randn(2, 90, d))
    assert_matches_reference("hsic", (x, y), backend, kernel=Gaussian(0.1 * d**0.5))
    assert_matches_reference("hsic", (x, y), backend)


@pytest.mark.parametrize("seed", range(8))
def test_a_value_that_is_nearly_all_cancellation(backend, seed):
    # So wide a kernel sees only the covariance, and that is made to nearly vanish.
    x, y = randn(2, 200, seed=seed)
    x = x - x.mean()
    y = y - (x @ y / (x @ x) - 10 ** -(2 + seed / 3)) * x
    assert_matches_reference("hsic", (x, y), backend, kernel=Gaussian(100.0))


def test_one_cancelling_entry_among_others(backend):
    x, y = randn(200), randn(3, 200, 1, seed=1)
    x = x - x.mean()
    y[1, :, 0] -= (x @ y[1, :, 0] / (x @ x) - 1e-3) * x
    assert_matches_reference("hsic", (x, y), backend, kernel=Gaussian(100.0))
    assert_matches_reference(
        "conditional_hsic", (y, x.expand(2, -1)[..., None]), backend, kernel=Linear()
    )


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("kernel", ["gaussian", "imq", "median"])
@each_width
def test_scales_whose_squares_leave_float32(backend, d, kernel, scale):
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 70, d)
    kernel = KERNELS[kernel](sigma * scale)
    assert_matches_reference("hsic", (x * scale, y * scale), backend, kernel=kernel)


@pytest.mark.parametrize("kernel", ["gaussian", "imq", "median"])
@each_width
def test_rows_near_the_largest_float32(backend, d, kernel):
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 70, d)
    x[3], x[4], x[5], x[6] = 3e38, 3e38, -3e38, 1e30
    assert_matches_reference("hsic", (x, y), backend, kernel=KERNELS[kernel](sigma))


@each_width
@pytest.mark.only_on("cpp")
@pytest.mark.parametrize("kernel", [Gaussian(3.0), Gaussian(), Matern(3.0, 0.5), Distance()])
@pytest.mark.parametrize("size", [1e-42, 1e-20, 1e15, 1e30])
def test_one_column_at_the_ends_of_the_range(backend, d, size, kernel):
    x, y, _ = hard_inputs.pair(hard_inputs.duplicates, 70, d)
    x[:, 0] = size * (1 + (x[:, 0] > 0) * (size < 1))
    assert_matches_reference("hsic", (x, y), backend, kernel=kernel)


@pytest.mark.large
def test_a_thousand_equal_classes_add_up_exactly(backend):
    q, queue = randn(2, 24, 4)
    got = conditional_hsic(q, queue.repeat(1000, 1, 1), Gaussian(3.0), backend=backend)
    assert_close(got, reference.hsic(q, queue, Gaussian(3.0)), 1e-6)


@each_estimator
@each_kernel
@pytest.mark.parametrize("constant", [0.0, 0.1, -1e6])
@each_width
def test_constant_input_gives_zero(backend, d, constant, kernel, unbiased):
    kernel = KERNELS[kernel](2.0)
    value, gradients = value_and_gradients(
        lambda x, y: hsic(x, y, kernel, unbiased=unbiased, backend=backend),
        (torch.full((70, d), constant), randn(70, 2)),
    )
    assert value == 0
    assert not any(gradient.any() for gradient in gradients)


@each_kernel
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("row", [0, 1, 69])
@each_width
def test_input_that_is_not_finite_shows(backend, d, row, bad, kernel):
    kernel = KERNELS[kernel](2.0)
    x, y = randn(2, 2, 70, d)
    x[1, row, 2] = bad
    for first, second, unbiased in (x, y, False), (y, x, True):
        value, gradients = value_and_gradients(
            lambda a, b, u=unbiased: hsic(a, b, kernel, unbiased=u, backend=backend),
            (first, second),
        )
        # A gradient scaler looks for overflow in the gradients. The other entry is untouched.
        for result in value, *gradients:
            assert result[0].isfinite().all()
            assert not result[1].isfinite().all()
    assert not conditional_hsic(y[0], x, kernel, backend=backend).isfinite()
    assert not gram(x[1], kernel, backend=backend).isfinite().all()


@pytest.mark.parametrize("kernel", [Gaussian(3.0), IMQ(3.0)])
@each_width
def test_gram_is_symmetric_with_an_exact_diagonal(backend, d, kernel):
    k = gram(randn(150, d) + 50, kernel, backend=backend)
    assert torch.equal(k, k.T)
    assert (k.diagonal() == 1).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-7), (torch.float64, 5e-16)])
@pytest.mark.parametrize("kernel", [Gaussian(1.0), IMQ(1.0)])
def test_kernel_functions_entry_by_entry(backend, kernel, dtype, tolerance):
    # These distances are exact. What remains grows with the exponent, which is at most 50.
    x = torch.arange(161, dtype=dtype) / 16
    got, expected = gram(x, kernel, backend=backend)[0], reference.gram(x, kernel)[0]
    assert ((got - expected).abs() <= tolerance * (1 - expected.log()) * expected).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "d"), [(90, 12), (24, 1100)])
@pytest.mark.parametrize("narrow", [False, True])
def test_trained_features_in_tight_classes(backend, narrow, n, d, dtype):
    classes = torch.randint(10, (n,), generator=torch.Generator().manual_seed(0))
    x, y = (randn(2, 10, d)[:, classes] + 0.02 * randn(2, n, d, seed=1)).to(dtype)
    kernel = Gaussian(0.03 * d**0.5 if narrow else None)
    assert_matches_reference("hsic", (x, y), backend, [True, False], kernel=kernel)
