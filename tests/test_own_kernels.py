"""Users' kernel functions on the CPU, which evaluates them from a table of polynomials."""

import gc

import hard_inputs
import pytest
import torch
from helpers import (
    assert_bank_is_right,
    assert_close,
    assert_matches_reference,
    randn,
    random_labels,
    spy_on_problems,
    value_and_gradients,
)

from hsic_kernels import Gaussian, GramBank, Radial, gram, hsic, reference
from hsic_kernels.backends.native.table import table_of


def kernel_of(value, **others):
    methods = {"value": value} | others
    return type("Own", (Radial,), {name: staticmethod(f) for name, f in methods.items()})


pytestmark = pytest.mark.only_on("cpp")
Cauchy = kernel_of(lambda s: 1 / (1 + s), value_less_one=lambda s: -s / (1 + s))
Bell = kernel_of(lambda s: (-s / 2).exp(), value_less_one=lambda s: (-s / 2).expm1())
TABULATED = {
    "cauchy": Cauchy,
    "steep": kernel_of(lambda s: (-(s**0.75)).exp(), value_less_one=lambda s: (-(s**0.75)).expm1()),
    "negative": kernel_of(lambda s: (1 - s) * (-s / 2).exp()),
    "wendland": kernel_of(lambda s: (1 - s.sqrt() / 2).clamp(min=0) ** 4 * (2 * s.sqrt() + 1)),
}
REFUSED = {
    "kink": lambda s: (1 - s.sqrt() / 2).clamp(min=0),
    "jump": lambda s: (-s).exp() * (s < 1.0001),
    "periodic": lambda s: (-(s.sqrt().sin() ** 2)).exp(),
    "unbounded": lambda s: -s.log1p(),
    "heavy tail": lambda s: (1 + s) ** -0.1,
}


@pytest.mark.parametrize("kernel", TABULATED)
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_hard_inputs(backend, case, kernel):
    turn = hard_inputs.HARD.index(case) + list(TABULATED).index(kernel)
    x, y, sigma = hard_inputs.pair(case, 71, (3, 37)[turn % 2])
    name, options = ("hsic", "cka")[turn // 2 % 2], {"unbiased": turn % 3 == 0}
    if kernel == "wendland" and case is hard_inputs.narrow_bandwidth:
        sigma *= 3  # Or no two rows would be within its support.
    assert_matches_reference(name, (x, y), backend, kernel=TABULATED[kernel](sigma), **options)


@pytest.mark.parametrize(("dtype", "farthest"), [(torch.float32, 12), (torch.float64, 36)])
def test_the_tail_keeps_its_relative_accuracy(backend, dtype, farthest):
    x = (torch.arange(64 * farthest) / 64).to(dtype)
    got, expected = (
        gram(x[::7], Bell(1.0), backend=backend)[0],
        (-x[::7].double().square() / 2).exp(),
    )
    assert (got / expected - 1).abs().max() < 4096 * torch.finfo(dtype).eps


@pytest.mark.parametrize("sigma", [None, 1e-9, 0.5, 1e6, 1e25])
def test_float64_at_any_bandwidth(backend, sigma):
    x, y = randn(2, 70, 9, dtype=torch.float64)
    got, expected = (
        value_and_gradients(lambda x, f=f: f(x, y, Cauchy(sigma, scales=(1, 3))), [x])
        for f in (lambda *a: hsic(*a, backend=backend), reference.hsic)
    )
    torch.testing.assert_close(got[0], expected[0], rtol=1e-10, atol=0)
    size = expected[1][0].norm()
    assert_close(got[1][0] / size, expected[1][0] / size, 1e-9)


@pytest.mark.parametrize("name", ["cpp", "torch"])
@pytest.mark.parametrize("sigma", [0.5, 3.0, 60.0])
def test_a_large_constant_in_the_function_costs_no_digits(name, sigma):
    x, y, _ = hard_inputs.pair(hard_inputs.ordinary, 70, 5)
    raised = kernel_of(lambda s: 1000 + (-s / 2).exp())
    assert_close(
        hsic(x, y, raised(sigma), backend=name), reference.hsic(x, y, Gaussian(sigma)), 1e-5
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_is_handed_on(backend, bad):
    x = randn(2, 20, 3)
    x[1, 4, 0] = bad
    assert hsic(x, x[0], Cauchy(2.0), backend=backend).isfinite().tolist() == [True, False]


@pytest.mark.parametrize("name", REFUSED)
def test_a_function_that_cannot_be_matched_takes_the_torch_back_end(monkeypatch, name):
    kernel, problems = kernel_of(REFUSED[name])(3.0), spy_on_problems(monkeypatch, "torch")
    x, y, _ = hard_inputs.pair(hard_inputs.ordinary, 30, 4)
    assert_close(hsic(x, y, kernel), reference.hsic(x, y, kernel), 1e-5)
    assert len(problems) == 1
    with pytest.raises(RuntimeError, match="does not have the kernel function 'own"):
        hsic(x, y, kernel, backend="cpp")


def test_a_bank_keeps_its_sum(backend):
    bank = GramBank(2, 3, 9, Cauchy(2.0), keep_sum=True, backend=backend)
    bank.enqueue(randn(11, 3, seed=1), random_labels(11, 2))
    assert bank.keeps_sum
    assert_bank_is_right(bank, randn(9, 4, seed=2))


def test_a_plan_outlives_the_cache_of_tables():
    x, kernel = randn(30, 4), Cauchy(2.0, scales=(1, 5))
    before = hsic(x, x, kernel, backend="cpp")
    table_of.cache_clear()
    gc.collect()
    junk = [torch.full((size,), torch.nan) for size in (512, 16_000, 64_000) for _ in range(8)]
    assert hsic(x, x, kernel, backend="cpp") == before
    del junk


@pytest.mark.parametrize(
    "wrap", [torch.vmap, torch.inference_mode(), torch.compile(backend="aot_eager", fullgraph=True)]
)
def test_the_first_call_may_be_under_a_transform(wrap):
    x, kernel = randn(2, 12, 3), kernel_of(lambda s: (1 + s) ** -2)(2.0)
    got = wrap(lambda x: hsic(x, x, kernel, backend="cpp"))(x)
    assert_close(got, reference.hsic(x, x, kernel), 1e-5)
