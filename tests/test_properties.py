"""What must hold for any input. The examples are the same on every run."""

import pytest
import torch
from helpers import KERNELS, assert_close, randn, value_and_gradients
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hsic_kernels import conditional_hsic, gram, hsic

pytestmark = pytest.mark.lengthy

quick = settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@st.composite
def cases(draw):
    n, seed = draw(st.integers(6, 150)), draw(st.integers(0, 2**31))
    x = randn(n, draw(st.integers(1, 70)), seed=seed)
    y = randn(n, draw(st.integers(1, 20)), seed=seed + 1) + x[:, :1]
    sigma = draw(st.sampled_from([0.5, 1, 30])) * x.shape[1] ** 0.5
    return x, y, KERNELS[draw(st.sampled_from(sorted(KERNELS)))](sigma), draw(st.booleans())


def assert_unchanged(backend, case, change):
    """The value, and the gradients taken through `change`, are those of the plain call."""
    x, y, kernel, unbiased = case

    def plain(a, b):
        return hsic(a, b, kernel, unbiased=unbiased, backend=backend)

    value, gradients = value_and_gradients(plain, (x, y))
    got, got_gradients = value_and_gradients(lambda a, b: plain(*change(a, b)), (x, y))
    size = torch.maximum(value.abs(), hsic(x, y, kernel, backend=backend))
    assert_close(got, value, 1e-5, size)
    for pair in zip(got_gradients, gradients, strict=True):
        assert_close(*pair, 1e-4)


@quick
@given(cases())
def test_symmetry(backend, case):
    assert_unchanged(backend, case, lambda x, y: (y, x))


@quick
@given(cases(), st.integers(-4000, 4000))
def test_shifts(backend, case, shift):
    x, y = ((z * 1024).round() / 1024 for z in case[:2])  # So that the shift itself is exact.
    assert_unchanged(backend, (x, y, *case[2:]), lambda x, y: (x + shift, y - shift))


@quick
@given(cases())
def test_rotations(backend, case):
    d = case[0].shape[1]
    rotation = torch.linalg.qr(randn(d, d, dtype=torch.float64)).Q
    assert_unchanged(backend, case, lambda x, y: (x.double() @ rotation, y))


@quick
@given(cases())
def test_joint_row_order(backend, case):
    order = randn(len(case[0])).argsort()
    assert_unchanged(backend, case, lambda x, y: (x[order], y[order]))


@quick
@given(cases())
def test_the_three_functions_agree(backend, case):
    x, y, kernel, _ = case
    bank = torch.stack([y, y.flip(0), y.square()])
    values = hsic(x, bank, kernel, backend=backend)
    assert (values >= 0).all()
    assert_close(conditional_hsic(x, bank, kernel, backend=backend), values.mean(), 1e-5)
    k, other = (gram(z, kernel, centered=True, backend=backend).double() for z in (x, y))
    assert_close((k * other).sum() / (len(x) - 1) ** 2, values[0], 1e-5)
