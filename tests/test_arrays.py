"""NumPy arrays in place of tensors."""

import numpy as np
import pytest
import torch
from helpers import randn

import hsic_kernels
from hsic_kernels import Gaussian, GramBank, HSICLoss, dropin, hsic, reference

X, Y = randn(2, 12, 3)


def enqueued(x, y):
    bank = GramBank(2, 3, 12, Gaussian(1.0), seed=0)
    bank.enqueue(x, y[:, 0] > 0)
    return bank.hsic(y, (y[:1, 0] > 0) * 1)


CALLS = {
    **{name: getattr(hsic_kernels, name) for name in ("hsic", "cka", "mmd")},
    "reference": reference.cka,
    "conditional": lambda x, y: hsic_kernels.conditional_hsic(x, y[None]),
    "gram": lambda x, y: hsic_kernels.gram(x),
    "median": lambda x, y: hsic_kernels.median_bandwidth(x),
    "pairwise": lambda x, y: hsic_kernels.pairwise_cka([x, y], [y]),
    "module": HSICLoss(),
    "dropin": lambda x, y: dropin.RbfHSICB(1.0)(x[None], y[None]),
    "bank": enqueued,
}


@pytest.mark.parametrize("name", CALLS)
def test_arrays_give_what_tensors_do(name):
    for x in X, X.numpy():
        assert torch.equal(CALLS[name](x, Y.numpy()), CALLS[name](X, Y))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f4"),
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: np.array([(0, row) for row in x], [("flag", "u1"), ("row", "f4", 3)])["row"],
        np.ma.masked_invalid,
    ],
)
def test_arrays_that_a_tensor_cannot_share(form):
    assert torch.equal(hsic(form(X.numpy()), Y), hsic(X, Y))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array(["a"] * 12), "y must hold real numbers of up to 64 bits, got <U1"),
        (np.ma.masked_less(Y.numpy(), 0), "y has masked entries"),
    ],
)
def test_arrays_that_are_refused(array, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hsic(X, array)
