"""The "torch" back end's two routes: one that looks at the data, and one for GPUs that does not."""

import math
from contextlib import nullcontext
from functools import partial

import hard_inputs
import pytest
import torch
from helpers import (
    KERNELS,
    assert_close,
    assert_matches_reference,
    randn,
    use_backend,
    value_and_gradients,
)
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import hsic_kernels
from hsic_kernels import IMQ, Gaussian, Linear, gram, median_bandwidth, reference
from hsic_kernels.backends.torch import TorchBackend
from hsic_kernels.backends.torch.distances import Rows
from hsic_kernels.core.spec import Inputs, Spec
from hsic_kernels.engine.plan import Plan
from hsic_kernels.kernels import Radial


@pytest.fixture(params=[True, False], ids=["cpu", "gpu"])
def looks(request, monkeypatch, poisoned):
    use_backend(monkeypatch, "torch", TorchBackend(24 * 24, request.param))
    return request.param


def far_apart(ratio, n=40, d=9, dtype=torch.float64):
    """Three clusters of unit spread. They differ in a column of their own too, to keep it."""
    x = randn(n, d, dtype=dtype)
    x[:, 1:] += ratio * randn(3, d - 1, seed=1, dtype=dtype)[torch.arange(n) % 3]
    return x


@pytest.mark.parametrize("d", [1, 9, 3000])
@pytest.mark.parametrize(("slices", "ratio"), [(1, 1), (2, 1e3), (3, 1e6), (4, 1e15)])
@pytest.mark.parametrize("cols", [slice(0, 10), slice(10, 22)])
def test_each_slice_keeps_more_digits(cols, slices, ratio, d):
    x = randn(1, 22, d, dtype=torch.float64)
    x[:, ::2] += ratio * (1 + x[:, :1].abs())
    expected = (x[:, :10, None] - x[:, None, cols]).square().sum(-1)
    got = Rows(x).distances(slice(0, 10), cols, slices, None)
    assert ((got - expected).abs() <= 1e-13 * (expected + d)).all()


def test_fingerprints_tell_rows_apart_by_any_bit():
    signs = 1.0 - 2 * (torch.arange(1 << 14)[:, None] >> torch.arange(14) & 1)
    assert len(Rows(signs[None]).fingerprints().unique()) == len(signs)
    rows = torch.tensor([[0.0, 1], [-0.0, 1], [1, 0], [0, 1 + 2**-52]], dtype=torch.float64)
    first, same, *others = Rows(rows[None]).fingerprints().flatten().tolist()
    assert first == same
    assert first not in others


@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_the_route_for_gpus_meets_the_contract(monkeypatch, case):
    use_backend(monkeypatch, "torch", TorchBackend(24 * 24, looks=False))
    x, y, sigma = hard_inputs.pair(case, 41, 5)
    monkeypatch.setattr(TorchBackend, "covariance_overhead", math.inf)
    for kernel, unbiased in (Gaussian(), True), (IMQ(sigma), False), (Linear(), True):
        assert_matches_reference("hsic", (x, y), "torch", kernel=kernel, unbiased=unbiased)
    assert_close(median_bandwidth(x[None], backend="torch")[0], reference.median_sigma(x), 1e-12)


@pytest.mark.parametrize("ratio", [1e2, 1e5, 1e8, 1e10])
def test_clusters_far_apart(looks, ratio):
    x, y = far_apart(ratio), randn(40, 2, seed=2).double()
    call = partial(hsic_kernels.hsic, kernel=Gaussian(4.0), backend="torch")
    value, (gradient, _) = value_and_gradients(call, (x, y))
    exact, (wanted, _) = value_and_gradients(partial(reference.hsic, kernel=Gaussian(4.0)), (x, y))
    assert_close(value, exact, 1e-10 if looks or ratio <= 1e8 else 1e-7)
    assert_close(gradient, wanted, 1e-14 * ratio)


def test_a_median_inside_clusters_that_are_far_apart(looks):
    x = randn(1, 41, 3, dtype=torch.float64)
    x[:, :9] += 1e7
    assert_close(median_bandwidth(x, backend="torch")[0], reference.median_sigma(x[0]), 1e-12)


@pytest.mark.parametrize("kernel", ["gaussian", "median"])
def test_a_wild_first_row(looks, kernel):
    x, y = randn(2, 20, 3)
    x[0] = 1e30
    assert_matches_reference("hsic", (x, y), "torch", kernel=KERNELS[kernel](2.0))


def test_equal_rows_add_no_noise_to_a_gradient_that_is_nearly_zero(looks):
    x, y = randn(2, 30, 50)
    x[25] = x[3]
    assert_matches_reference("hsic", (x, y), "torch", [True, False], kernel=Gaussian(1.0))


def test_a_function_that_is_steep_at_zero(looks):
    class Laplacian(Radial):
        value = staticmethod(lambda s: (-s.sqrt()).exp())
        value_less_one = staticmethod(lambda s: (-s.sqrt()).expm1())
        slope = staticmethod(lambda s: (-s.sqrt()).exp() / s.sqrt().clamp(min=1e-100))

    x = randn(30, 4, dtype=torch.float64)
    x[25], x[26] = x[3], x[4] + 1e-7
    kernel = Laplacian(2.0)
    assert (gram(x, kernel, backend="torch") - reference.gram(x, kernel)).abs().max() < 1e-14


@pytest.mark.parametrize("route", [nullcontext, BaseTorchFunctionMode], ids=["kept", "bytes"])
@pytest.mark.parametrize("n", [9, 90], ids=["groups", "tiles"])
@pytest.mark.parametrize("name", ["hsic", "cka", "conditional_hsic", "gram"])
def test_batches_in_several_groups(monkeypatch, poisoned, name, n, route):
    use_backend(monkeypatch, "torch", TorchBackend(256 if n == 9 else 900))
    x, y = randn(2, 5, n, 3, dtype=torch.float64)
    sigmas = 1 + torch.arange(5.0, dtype=torch.float64) ** 3
    options = {"centered": True} if name == "gram" else {}
    cases = [
        ((x, y), Gaussian()),
        ((x[0], y), IMQ(2.0)),
        ((x, y[:1].expand(5, -1, -1)), Gaussian()),
    ]
    for inputs, kernel in cases[: 1 if name == "gram" else 3]:
        with route():
            inputs = inputs[: 1 if name == "gram" else 2]
            assert_matches_reference(name, inputs, "torch", kernel=kernel, **options)
    if name == "hsic":
        got, expected = (
            value_and_gradients(lambda s, f=f: f(x, y[0], Gaussian(s), Linear()), [sigmas])[1][0]
            for f in (partial(hsic_kernels.hsic, backend="torch"), reference.hsic)
        )
        assert_close(got, expected, 1e-9)


@pytest.mark.parametrize(
    ("mode", "unbiased"), [("class_mean", False), ("cka", True), ("centered_gram", False)]
)
def test_off_the_cpu_nothing_is_read_back_or_taken_directly(monkeypatch, mode, unbiased):
    """Meta tensors have no values, and no operator whose shape depends on them."""
    monkeypatch.setattr(torch, "cdist", None)
    x = torch.empty(2, 30, 4, device="meta")
    inputs = Inputs(x, None if mode == "centered_gram" else x, None, None)
    spec = Spec(mode, Gaussian.spec, Gaussian.spec, unbiased, "torch")
    plan = Plan(spec, inputs, (True, False, False, False))
    output = plan.forward(inputs, workspace := plan.program.new_workspace(x))
    assert plan.backward(inputs, workspace, output)[0].shape == x.shape


@pytest.mark.parametrize("kernel", [Gaussian(9.0), Gaussian()])
def test_trained_features_take_one_product_for_each_class(kernel):
    classes, n, d = 6, 50, 40
    x = randn(1 + classes, n, d)
    x = x[:, torch.arange(n) % 10] + 1e-3 * x
    inputs = Inputs(x[0], x[1:], kernel.sigma, kernel.sigma)
    spec = Spec("class_mean", kernel.spec, kernel.spec, False, "torch")
    plan = Plan(spec, inputs, (True, False, False, False))
    products = {torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * a[2] * b[2]}
    with FlopCounterMode(display=False, custom_mapping=products) as counter:
        output = plan.forward(inputs, workspace := plan.program.new_workspace(x))
        plan.backward(inputs, workspace, output)
    # Besides, q has one for its matrix, one for its gradient, and one for the median's.
    assert counter.get_total_flops() == (classes + 2 + (kernel.sigma is None)) * 2 * n * n * d
