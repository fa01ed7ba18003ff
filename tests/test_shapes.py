"""Sizes, batches, strides and number types."""

import itertools

import pytest
import torch
from helpers import (
    KERNELS,
    assert_close,
    assert_matches_reference,
    randn,
    spy_on_problems,
    value_and_gradients,
)

from hsic_kernels import IMQ, Gaussian, Linear, conditional_hsic, gram, hsic, reference

SIZES = [(2, 1), (2, 17), (3, 2), (4, 1), (15, 15), (16, 16), (17, 33), (63, 7), (64, 64)]
SIZES += [(65, 65), (129, 1), (193, 129), (9, 1031)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kernel", ["gaussian", "imq", "linear"])
@pytest.mark.parametrize(("n", "d"), SIZES)
def test_sizes_around_the_edges_of_tiles(backend, n, d, kernel, dtype):
    x, y = randn(n, d, dtype=dtype), randn(2, n, d + 3, seed=1, dtype=dtype)
    kernel = KERNELS[kernel]((2 * d) ** 0.5)
    assert_matches_reference("hsic", (x, y[0]), backend, kernel=kernel, unbiased=n >= 4)
    assert_matches_reference("conditional_hsic", (x, y), backend, kernel=kernel)
    assert_matches_reference("gram", (x,), backend, kernel=kernel, centered=n % 2 == 1)


@pytest.mark.large
def test_more_rows_than_a_block(default_backend):
    x, y = randn(1100, 3), randn(1100, 2, seed=1)
    assert_matches_reference("hsic", (x, y + x[:, :2].abs()), default_backend)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "batches", [((3,), (3,)), ((), (3,)), ((3,), ()), ((1,), (2,)), ((1,), ())]
)
@pytest.mark.parametrize("d", [5, 64])
def test_batches_broadcast(backend, d, batches, kernel):
    x, y = randn(*batches[0], 133, d), randn(*batches[1], 133, d + 1, seed=1)
    kernel = KERNELS[kernel]((2 * d) ** 0.5)
    assert_matches_reference("hsic", (x, y), backend, kernel=kernel, unbiased=len(x) == 3)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("classes", [1, 5])
def test_each_of_a_batch_of_q_meets_every_class(backend, classes, kernel):
    q, bank = randn(3, 133, 64), randn(classes, 133, 6, seed=1)
    assert_matches_reference("conditional_hsic", (q, bank), backend, kernel=KERNELS[kernel](6.0))


def test_one_dimensional_input_and_different_kernels(backend):
    x, y = randn(2, 70)
    for kernel, kernel_y in itertools.permutations([Gaussian(), IMQ(2.0), Linear()], 2):
        assert_matches_reference("hsic", (x, x * y), backend, kernel=kernel, kernel_y=kernel_y)
    assert_matches_reference("gram", (x,), backend)


def test_a_gram_matrix_of_one_row(backend):
    x = torch.tensor([[3.0, 4.0]])
    assert gram(x, backend=backend).tolist() == [[1]]
    assert gram(x, Linear(), backend=backend).tolist() == [[25]]
    assert gram(x, centered=True, backend=backend).tolist() == [[0]]


def test_an_empty_batch(backend):
    x, y = torch.zeros(0, 5, 2), randn(5, 3)
    value, gradients = value_and_gradients(lambda a, b: hsic(a, b, backend=backend), (x, y))
    assert value.shape == (0,)
    assert torch.equal(gradients[1], torch.zeros(5, 3))
    assert gram(x, backend=backend).shape == (0, 5, 5)


LAYOUTS = {
    "transposed": lambda: randn(3, 64, 70).mT,
    "sliced": lambda: randn(6, 150, 200)[::2, 5:145:2, 1:193:3],
    "inner rows": lambda: randn(3, 80, 71)[:, 3:73, 2:66],
    "batch last": lambda: randn(70, 64, 3).permute(2, 0, 1),
    "expanded batch": lambda: randn(70, 64).expand(3, 70, 64),
    "expanded and transposed": lambda: randn(5, 70).T.expand(3, 70, 5),
    "expanded columns": lambda: randn(3, 70, 1).expand(3, 70, 64),
    "overlapping windows": lambda: randn(3, 133).unfold(1, 64, 1),
    "lazily negated": lambda: torch.complex(randn(3, 70, 5), randn(3, 70, 5)).conj().imag,
}


@pytest.mark.parametrize("kernel", ["gaussian", "median", "linear"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow("triton")
def test_strided_input(backend, layout, kernel):
    x, y = LAYOUTS[layout](), randn(3, 70, 4, seed=1)
    options = {"kernel": KERNELS[kernel](8.0)}
    # Each entry of an expanded batch gets its own gradient, as from any other operator.
    for needs in [True, True], [False, True]:
        assert_matches_reference("hsic", (x, y), backend, needs, **options)
        assert_matches_reference("hsic", (x, x), backend, needs, **options)
        assert_matches_reference("conditional_hsic", (y[0], x), backend, needs[::-1], **options)
    assert_matches_reference("hsic", (x, x), backend, [False, False], **options)
    assert_matches_reference("gram", (x,), backend, **options)
    assert_matches_reference("gram", (x,), backend, [False], **options)


@pytest.mark.parametrize(
    "use",
    [
        lambda out: out.sum(),
        lambda out: out.transpose(0, -1).flatten().cumsum(0).square().mean(),
        lambda out: torch.stack([out, 2 * out], -1).square().sum(),
    ],
    ids=["expanded", "transposed", "stepped"],
)
def test_strided_output_gradients(backend, use):
    x, y = randn(2, 3, 70, 4)
    for ours, theirs in (
        (lambda a: hsic(a, y, backend=backend), lambda a: reference.hsic(a, y)),
        (lambda a: gram(a, backend=backend), reference.gram),
    ):
        got, expected = (
            value_and_gradients(lambda a, f=f: use(f(a)), [x])[1][0] for f in (ours, theirs)
        )
        assert_close(got, expected, 1e-4)


def test_a_batch_of_stride_zero_reaches_the_back_end_once(default_backend, monkeypatch):
    problems, x = spy_on_problems(monkeypatch, default_backend), randn(20, 3).expand(4, 20, 3)
    assert hsic(x, x, backend=default_backend).shape == (4,)
    assert gram(x, Gaussian(torch.ones(1).expand(4)), backend=default_backend).shape == (4, 20, 20)
    assert [x.members for problem in problems for x in problem.operands] == [1] * 3


def test_a_bandwidth_for_each_entry(backend):
    x, y, sigma = randn(70, 4).expand(3, 70, 4), randn(3, 70, 2), torch.tensor([1.0, 2.0, 4.0])

    def both(module, **options):
        def function(x, y, sigma):
            value = module["hsic"](x, y, IMQ(sigma), **options)
            return value + module["gram"](x, Gaussian(sigma), **options).mean((1, 2))

        value, gradients = value_and_gradients(function, (x, y, sigma))
        return value, *gradients

    for got, expected in zip(
        both({"hsic": hsic, "gram": gram}, backend=backend), both(vars(reference)), strict=True
    ):
        assert_close(got, expected, 1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_input(backend, dtype, kernel):
    x, y = (randn(2, 70, 64) + 20).to(dtype)
    kernel = KERNELS[kernel](11.0)
    # The factor keeps the gradients out of float16's denormals, as a gradient scaler does.
    value, gradients = value_and_gradients(
        lambda a, b: 1024 * hsic(a, b, kernel, backend=backend), (x, y)
    )
    expected, expected_gradients = value_and_gradients(
        lambda a, b: 1024 * reference.hsic(a, b, kernel), (x.double(), y.double())
    )
    assert value.dtype == torch.float32
    assert_close(value, expected, 1e-5)
    for got, wanted in zip(gradients, expected_gradients, strict=True):
        assert got.dtype == dtype
        assert_close(got, wanted, torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("power", [-140, -26, -18, 0, 17, 22])
def test_sixteen_bit_gradients_round_as_pytorch_does(backend, dtype, power):
    x, y = randn(70, 33).to(dtype), randn(70, 3, seed=1)
    got, wide = (
        torch.autograd.grad(
            hsic(t, y, Gaussian(8.0), backend=backend), t, torch.tensor(2.0 ** (power + 12))
        )[0]
        for t in (x.clone().requires_grad_(), x.float().requires_grad_())
    )
    assert torch.equal(got, wide.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integers_and_booleans(backend, dtype):
    x = randn(70, 64)
    labels = (x[:, :2].abs() * 2).long().to(dtype)
    assert hsic(labels, labels, backend=backend).dtype == torch.float32
    assert_matches_reference("hsic", (x, labels), backend)
    assert_matches_reference("gram", (labels,), backend, kernel=Linear())


def test_time_stamps_that_float32_would_round(backend):
    x = randn(70, 64)
    stamps = 1_800_000_000 + (10 * x[:, 0]).long()
    assert_matches_reference("hsic", (x, stamps), backend)
    assert_matches_reference("gram", (stamps,), backend, centered=True)


def test_mixed_types(backend):
    x, y = randn(70, 3), randn(70, 64, seed=1, dtype=torch.float64)
    value, gradients = value_and_gradients(lambda a, b: hsic(a, b, backend=backend), (x, y))
    assert [t.dtype for t in (value, *gradients)] == [torch.float64, torch.float32, torch.float64]
    assert_close(value, reference.hsic(x, y), 1e-10)
    assert conditional_hsic(x.half(), y[None].float(), backend=backend).dtype == torch.float32


def test_rows_beyond_32_bit_offsets(default_backend):
    # Only the pages that hold the rows are ever touched.
    step, rows = 2**29 + 16, randn(5, 3)
    x = torch.empty(4 * step + 3).as_strided((5, 3), (step, 1)).copy_(rows)
    assert_matches_reference("hsic", (x, rows.square()), default_backend)
