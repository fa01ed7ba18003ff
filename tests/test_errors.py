"""Bad input gets an error that names the argument and its value, and never a crash."""

import itertools
import math
import re

import numpy as np
import pytest
import torch
from helpers import assert_bank_is_right, assert_close, assert_matches_reference, randn, use_backend

from hsic_kernels import (
    IMQ,
    Gaussian,
    GramBank,
    HSICLoss,
    Linear,
    conditional_hsic,
    gram,
    hsic,
    independence_test,
    pairwise_cka,
)
from hsic_kernels.backends.native import loader
from hsic_kernels.backends.native.cpu import CppBackend
from hsic_kernels.core.spec import Spec
from hsic_kernels.engine import operators

X = randn(6, 3)
BATCH = randn(2, 6, 3)
META = X.to("meta")

CASES = [
    (lambda: hsic(X, X[:5]), ValueError, "x and y must have the same number of rows, got 6 and 5"),
    (lambda: hsic(X, META), ValueError, "x and y must be on the same device, got cpu and meta"),
    (lambda: hsic(X[:1], X[:1]), ValueError, "n >= 2 rows, but x has n = 1"),
    (lambda: hsic(X[:0], X[:0]), ValueError, "n >= 2 rows, but x has n = 0"),
    (lambda: hsic(X[:3], X[:3], unbiased=True), ValueError, "n >= 4 rows, but x has n = 3"),
    (lambda: hsic(X, X.cfloat()), TypeError, "y must hold real numbers, got torch.complex64"),
    (lambda: hsic(X.tolist(), X), TypeError, "x must be a torch.Tensor or a NumPy array, got list"),
    (lambda: hsic(X.to_sparse(), X), TypeError, "x must be a dense tensor, got torch.sparse_coo"),
    (lambda: hsic(X, BATCH[None]), ValueError, "got (1, 2, 6, 3); for one row a sample, pass y.fl"),
    (
        lambda: hsic(X[0, 0], X),
        ValueError,
        "x must have shape (n,), (n, d) or (batch, n, d), got ()",
    ),
    (lambda: hsic(X[:, :0], X), ValueError, "x must have at least one column, got shape (6, 0)"),
    (lambda: hsic(BATCH, randn(3, 6, 3)), ValueError, "x and y must be equal or 1, got 2 and 3"),
    (
        lambda: hsic(X, X, "rbf"),
        TypeError,
        "kernel must be a kernel, such as Gaussian(), got 'rbf'",
    ),
    (
        lambda: hsic(X, X, Linear(), IMQ),
        TypeError,
        "kernel_y must be a kernel, such as Gaussian()",
    ),
    (lambda: hsic(X, X, backend="gpu"), ValueError, "'cpp', 'triton', 'cuda', 'torch', got 'gpu'"),
    (lambda: hsic(X, X, backend=None), ValueError, "backend must be one of"),
    (lambda: gram(META, backend="cuda"), RuntimeError, "backend='cuda' cannot run: "),
    (lambda: hsic(META, META, backend="cpp"), RuntimeError, "backend='cpp' cannot run: it runs on"),
    (lambda: HSICLoss(backend="gpu"), ValueError, "backend must be one of"),
    (lambda: HSICLoss(2.0), TypeError, "kernel must be a kernel, such as Gaussian(), got 2.0"),
    (lambda: Gaussian("2"), TypeError, "sigma must be a number, a tensor or None, got '2'"),
    (
        lambda: gram(X, IMQ(torch.ones(3))),
        ValueError,
        "kernel.sigma must have one element, got (3,)",
    ),
    (lambda: gram(BATCH, IMQ(torch.ones(3))), ValueError, "one element or shape (2,), got (3,)"),
    (lambda: gram(X, IMQ(torch.tensor(1j))), TypeError, "kernel.sigma must hold real numbers"),
    (lambda: gram(X[:0]), ValueError, "n >= 1 rows, but x has n = 0"),
    (lambda: conditional_hsic(X, X), ValueError, "bank must have shape (classes, n, d)"),
    (lambda: conditional_hsic(X, BATCH[:0]), ValueError, "classes >= 1, got (0, 6, 3)"),
    (lambda: conditional_hsic(X[:4], BATCH), ValueError, "q and bank must have the same number"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES)
def test_message(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize("sigma", [0.0, -2.0, math.inf, math.nan])
def test_a_bad_bandwidth(sigma):
    for kernel in Gaussian, IMQ:
        with pytest.raises(ValueError, match=f"sigma must be positive and finite, got {sigma}"):
            kernel(sigma)
    with pytest.raises(
        ValueError, match=f"kernel_y.sigma must be positive and finite, got {sigma}"
    ):
        hsic(X, BATCH, Linear(), Gaussian(torch.tensor([1.0, sigma])))


@pytest.mark.parametrize("sigma", [2, np.float32(2), np.int64(2), torch.tensor([[2]])])
def test_other_spellings_of_a_bandwidth(sigma):
    assert torch.equal(gram(X, Gaussian(sigma)), gram(X, Gaussian(2.0)))


def test_extreme_bandwidths(backend):
    for kernel in Gaussian, IMQ:
        assert_close(gram(X, kernel(1e-100), backend=backend), torch.eye(6), 1e-7)
        assert_close(gram(X, kernel(1e100), backend=backend), torch.ones(6, 6), 1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.lengthy
def test_random_bits_do_not_crash(backend, dtype):
    random = torch.Generator().manual_seed(0)
    for n, d in itertools.product([2, 7, 70], [1, 3, 19]):
        bits = torch.randint(256, (2, n, d * dtype.itemsize), generator=random, dtype=torch.uint8)
        for x in bits.view(dtype), bits.view(dtype).nan_to_num():
            x = x.detach().requires_grad_()
            for kernel in Gaussian(), IMQ(1e30), Linear():
                value = hsic(x, x[0], kernel, backend=backend)
                total = value.sum() + gram(x, kernel, centered=True, backend=backend).sum()
                assert torch.autograd.grad(total, x)[0].shape == x.shape
                assert x.isfinite().all() or not value.isfinite().all()


def test_a_back_end_asked_for_by_name_is_never_replaced(monkeypatch):
    monkeypatch.setattr(loader, "is_built", lambda name: False)
    use_backend(monkeypatch, "cpp", CppBackend())
    long = randn(3000)
    for call in (
        lambda: hsic(X, X, backend="cpp"),
        lambda: hsic(long, long, Linear(), backend="cpp"),
    ):
        with pytest.raises(RuntimeError, match=r"backend='cpp' cannot run: .*native library"):
            call()
    assert torch.equal(hsic(X, X), hsic(X, X, backend="torch"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_storage_freed_before_backward(dtype):
    x, y = X.clone().requires_grad_(), X.to(dtype, copy=True)
    loss = hsic(x, y, backend="cpp")
    y.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"storage|not allocated"):
        loss.backward()


def test_an_unaligned_buffer():
    x = torch.frombuffer(bytearray(73), dtype=torch.float32, offset=1).view(6, 3).copy_(X)
    assert torch.equal(hsic(x, X, backend="cpp"), hsic(X, X, backend="cpp"))


def test_the_operators_check_before_a_pointer_crosses():
    sigma = torch.ones(1, dtype=torch.float64)
    spec, needs = Spec("paired", Gaussian.spec, Gaussian.spec, False, "cpp").flatten(), [True] * 4
    for inputs in (
        (BATCH, BATCH[:, :5], sigma, sigma),
        (BATCH, randn(3, 6, 3), sigma, sigma),
        (BATCH, BATCH, sigma.repeat(3), sigma),
        (BATCH, BATCH, None, sigma),
        (BATCH[:, :, :0], BATCH, sigma, sigma),
        (BATCH[:0], BATCH[:0], sigma, sigma),
    ):
        with pytest.raises(ValueError, match=r"shape|rows|batch|sigma|bandwidth"):
            operators.forward(0, needs, *inputs, *spec)
    rest = needs, BATCH, BATCH, sigma, sigma, *spec
    values, kept = operators.forward(1 << 16, *rest)
    with pytest.raises(ValueError, match="shape"):
        operators.backward(values[:1], kept, *rest)
    # A workspace that is too short is not read.
    got, expected = (operators.backward(values, bytes_, *rest) for bytes_ in (kept[:9], kept))
    assert all(map(torch.equal, got, expected))


class Cauchy(Gaussian):
    """It inherits from a kernel that every back end has, and changes the function."""

    value = staticmethod(lambda s: 1 / (1 + s))
    value_less_one = staticmethod(lambda s: -s / (1 + s))
    slope = staticmethod(lambda s: 2 / (1 + s) ** 2)


def test_an_unknown_kernel_function_is_never_taken_for_another(default_backend):
    x, expected = randn(9, 2), 1 / (1 + torch.cdist(randn(9, 2), randn(9, 2)).square() / 4)
    calls = [
        lambda: gram(x, Cauchy(2.0), backend=default_backend),
        lambda: hsic(x, x, Linear(), Cauchy(), backend=default_backend),
        lambda: pairwise_cka([x], None, Cauchy(), backend=default_backend),
        lambda: independence_test(x, x, Cauchy(), backend=default_backend),
        lambda: GramBank(2, 2, 9, Cauchy(2.0), keep_sum=True, backend=default_backend),
    ]
    if default_backend not in ("cpp", "torch"):
        for call in calls:
            with pytest.raises(RuntimeError, match="does not have the kernel function 'cauchy'"):
                call()
        return
    for name in default_backend, "auto":
        assert_close(gram(x, Cauchy(2.0), backend=name), expected, 1e-6)
        assert_matches_reference("hsic", (x, x.square()), name, kernel=Cauchy())
        assert_bank_is_right(GramBank(2, 2, 9, Cauchy(2.0), keep_sum=True, backend=name), x)


def test_a_subclass_is_known_by_its_function_and_not_by_its_name():
    same = type("Renamed", (IMQ,), {})
    other = type("Gaussian", (Cauchy,), {"value": staticmethod(lambda s: 1 / (2 + s))})
    assert torch.equal(gram(X, same(2.0), backend="cpp"), gram(X, IMQ(2.0)))
    assert gram(X, other(2.0))[0, 0] == 0.5
