"""The linear kernel's route that is linear in n."""

import math

import hard_inputs
import pytest
import torch
from helpers import (
    assert_close,
    assert_matches_reference,
    randn,
    spy_on_problems,
    use_backend,
    value_and_gradients,
)
from torch.utils._python_dispatch import TorchDispatchMode

from hsic_kernels import Gaussian, Linear, cka, hsic
from hsic_kernels.backends.native import loader
from hsic_kernels.backends.native.cpu import CppBackend
from hsic_kernels.backends.torch import TorchBackend, covariance
from hsic_kernels.core.spec import LINEAR, Inputs, Spec
from hsic_kernels.engine.plan import Plan


@pytest.fixture(params=[*(f"cpp-{name}" for name in loader.instruction_sets()), "torch"])
def forced(request, monkeypatch, poisoned):
    """The name of a back end that takes covariances whatever they cost."""
    name, _, instruction_set = request.param.partition("-")
    backend = CppBackend(instruction_set) if instruction_set else TorchBackend()
    backend.covariance_overhead = -math.inf
    monkeypatch.setitem(covariance.SPAN_NUMBERS, "cpu", 1)
    use_backend(monkeypatch, name, backend)
    return name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("case", hard_inputs.HARD)
@pytest.mark.parametrize(("name", "unbiased"), [("hsic", False), ("hsic", True), ("cka", False)])
def test_accuracy(forced, name, unbiased, case, dtype):
    x, y, _ = hard_inputs.pair(case, 141, 5)
    assert_matches_reference(
        name, (x.to(dtype), y.to(dtype)), forced, kernel=Linear(), unbiased=unbiased
    )


@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_accuracy_of_unbiased_cka(forced, case):
    assert_matches_reference("cka", hard_inputs.pair(case, 141, 11)[:2], forced, unbiased=True)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("classes", "n", "d", "width"),
    [(1, 2, 1, 1), (1, 700, 17, 33), (2, 300, 64, 9), (3, 65, 130, 257), (1, 129, 200, 128)],
)
def test_shapes(forced, threads, classes, n, d, width, count):
    threads(count)
    q, bank = randn(n, d) + 3, randn(classes, n, width, seed=1) - 5
    assert_matches_reference("conditional_hsic", (q, bank), forced, kernel=Linear())
    if n > 2:
        assert_matches_reference("hsic", (q, bank), forced, kernel=Linear(), unbiased=True)
        assert_matches_reference("cka", (q, bank), forced, [False, True])
        assert_matches_reference("cka", (q, bank), forced, unbiased=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("wild", [30, -9999, 1e9, 1e30])
def test_unbiased_cka_of_a_wild_row(forced, wild, dtype):
    x, y, _ = hard_inputs.pair(hard_inputs.ordinary, 300, 12)
    x[170] = wild
    assert_matches_reference("cka", (x.to(dtype), y), forced, unbiased=True)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("noise", [3e-2, 1e-3])
def test_gradients_near_perfect_alignment(forced, noise, unbiased):
    x = randn(300, 20)
    assert_matches_reference(
        "cka", (x, x + noise * randn(300, 20, seed=1)), forced, unbiased=unbiased
    )


def test_unbiased_cka_of_rows_that_are_equal_but_one(forced):
    x = torch.full((300, 12), 0.3)
    x[5] = randn(12)
    value, gradients = value_and_gradients(
        lambda a, b: cka(a, b, unbiased=True, backend=forced), (x, randn(300, 2))
    )
    assert not any(t.any() for t in (value, *gradients))


@pytest.mark.parametrize(
    "features",
    [torch.relu, lambda x: x + 1000, lambda x: 0.1 * (x > 1), lambda x: x.sort(0).values],
    ids=["relu", "offset", "two-valued", "sorted"],
)
def test_errors_do_not_grow_with_the_rows(features):
    x, y = map(features, hard_inputs.pair(hard_inputs.ordinary, 100_000, 12)[:2])
    a, b = (t.double() - t.double().mean(0) for t in (x, y))
    assert_close(hsic(x, y, Linear()), (a.T @ b / 99_999).square().sum(), 1e-6)


@pytest.mark.parametrize("unbiased", [False, True])
def test_pytorch_copies_no_whole_input_and_reads_nothing_back(unbiased):
    """On the meta device, as on a GPU, no result can be read. Spans have a GPU's size there."""

    class Largest(TorchDispatchMode):
        numbers = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
                self.numbers = max(self.numbers, result.numel())
            return result

    x, y = torch.empty(2, 1 << 18, 128, device="meta")
    inputs = Inputs(x, y, None, None)
    plan = Plan(Spec("cka", LINEAR, LINEAR, unbiased, "torch"), inputs, (True, True, False, False))
    with Largest() as largest:
        value = plan.forward(inputs, workspace := plan.program.new_workspace(x))
        assert plan.backward(inputs, workspace, value)[0].shape == x.shape
    assert 0 < largest.numbers <= x.numel() / 3


def test_cancellation_constants_and_infinities(forced):
    x, y = randn(2, 200)
    x = x - x.mean()
    assert_matches_reference("hsic", (x, y - (x @ y / (x @ x) - 1e-6) * x), forced, kernel=Linear())
    constant = torch.full((200, 2), 0.1)
    value, gradients = value_and_gradients(
        lambda a, b: hsic(a, b, Linear(), backend=forced), (constant, y)
    )
    assert not any(t.any() for t in (value, *gradients))
    y[5] = torch.inf
    value, gradients = value_and_gradients(
        lambda a, b: hsic(a, b, Linear(), backend=forced), (x, y)
    )
    assert not any(t.isfinite().all() for t in (value, *gradients))


def test_batches(forced):
    x, y = randn(3, 50, 4), randn(3, 50, 2, seed=1)
    for inputs in (x, y), (x[0], y), (x, y[0]):
        assert_matches_reference("hsic", inputs, forced, kernel=Linear(), unbiased=True)
        assert_matches_reference("cka", inputs, forced)
    for q in x[0], x[:2]:
        assert_matches_reference("conditional_hsic", (q, y), forced, kernel=Linear())


def test_constant_and_infinite_input(forced):
    x, y = torch.full((70, 2), 0.1, dtype=torch.float64), randn(70, 3)
    value, gradients = value_and_gradients(
        lambda a, b: hsic(a, b, Linear(), backend=forced), (x, y)
    )
    assert not any(t.any() for t in (value, *gradients))
    value, gradients = value_and_gradients(lambda a, b: cka(a, b, backend=forced), (x, y))
    assert not any(t.any() for t in (value, *gradients))
    y[5, 1] = torch.inf
    assert hsic(y, y, Linear(), backend=forced).isnan()


@pytest.mark.parametrize(
    ("n", "d", "kernel", "expected"),
    [(4096, 16, Linear(), True), (256, 512, Linear(), False), (4096, 16, Gaussian(4.0), False)],
)
def test_when_it_is_taken(monkeypatch, n, d, kernel, expected):
    problems, x = spy_on_problems(monkeypatch, "cpp"), randn(n, d)
    hsic(x, x, Linear(), kernel)
    hsic(x.bfloat16()[None], x.T.contiguous().T, Linear(), kernel, unbiased=True)
    assert [problem.algorithm == "covariances" for problem in problems] == [expected] * 2


def test_a_million_rows(default_backend):
    x = randn(1_000_000)
    assert_close(hsic(x, 2 * x, Linear(), backend=default_backend), 4 * x.double().var() ** 2, 1e-6)


def test_unbiased_cka_of_many_rows_with_a_wild_one():
    # The wild row's pairs outweigh all others, and each is its product with that other row.
    x, y = randn(2, 200_000)
    y += x
    expected = torch.corrcoef(torch.stack([x[1:], y[1:]]).double())[0, 1]
    x[0] = y[0] = 1e12
    assert_close(cka(x, y, unbiased=True), expected, 1e-5)


def test_second_derivatives_of_a_million_rows():
    x = randn(1_000_000).double().requires_grad_()
    (first,) = torch.autograd.grad(hsic(x, 2 * x, Linear()), x, create_graph=True)
    (expected,) = torch.autograd.grad(4 * x.var() ** 2, x, create_graph=True)
    assert_close(*(torch.autograd.grad(g.square().sum(), x)[0] for g in (first, expected)), 1e-9)
