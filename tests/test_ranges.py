"""Sums and gradients over ranges of tiles add up to those of the whole call."""

import hard_inputs
import pytest
import torch
from helpers import KERNELS, TOLERANCES, assert_close, randn, run_forward, value_and_gradients

from hsic_kernels import IMQ, Linear, reference
from hsic_kernels.core import accuracy
from hsic_kernels.core.estimators import Estimator, Sums, alignment
from hsic_kernels.core.spec import Inputs, Spec, TileRange
from hsic_kernels.engine.plan import Plan

REFERENCES = {
    "paired": reference.hsic,
    "cka": reference.cka,
    "class_mean": reference.conditional_hsic,
}


def in_parts(spec, inputs, needs, parts):
    """Returns the values, the gradients as value_and_gradients weighs them, and the verdicts."""
    plans = [Plan(spec, inputs, needs, tiles=TileRange(part, parts)) for part in range(parts)]
    runs = [run_forward(plan, inputs) for plan in plans]
    problem, sums = plans[0].problem, Sums.of(sum(run[0] for run in runs))
    terms, offsets = sums.finish(Estimator.of(problem.n, spec.unbiased))
    values = (alignment(*terms.T) if spec.mode == "cka" else terms[:, 0]).view(plans[0].shape)
    weights, shares = randn(*values.shape, seed=99).to(problem.dtype), []
    for plan, (_, workspace, _, own_terms, own_offsets) in zip(plans, runs, strict=True):
        own_terms.copy_(terms), own_offsets.copy_(offsets)
        shares.append(
            [t.double() for t in plan.backward(inputs, workspace, weights) if t is not None]
        )
    return (
        values,
        [sum(each) for each in zip(*shares, strict=True)],
        accuracy.judge_measured(problem, accuracy.measure(sums, terms, spec.unbiased)),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "parts"), [(20, 3), (270, 2), (200, 5)])
@pytest.mark.parametrize(
    ("mode", "kernel", "unbiased"),
    [
        ("paired", "median", True),
        ("paired", "linear", False),
        ("cka", "imq", False),
        ("class_mean", "gaussian", False),
    ],
)
@pytest.mark.slow("triton")
def test_the_parts_add_up(backend, mode, kernel, unbiased, n, parts, dtype):
    x, y, sigma = hard_inputs.pair(
        hard_inputs.far_clusters if n == 200 else hard_inputs.ordinary, n, 64
    )
    x, y, kernel = x.to(dtype), torch.stack([y, y.flip(0)]).to(dtype), KERNELS[kernel](sigma)
    y = y[0] if mode == "cka" else y
    options = {"unbiased": True} if unbiased else {}
    expected, wanted = value_and_gradients(
        lambda *t: REFERENCES[mode](*t, kernel, **options), (x, y)
    )
    spec = Spec(mode, kernel.spec, kernel.spec, unbiased, backend)
    inputs = Inputs(x, y, kernel.sigma, kernel.sigma)
    values, gradients, holds = in_parts(spec, inputs, (True, True, False, False), parts)
    if dtype == torch.float32 and not all(verdict.all() for verdict in holds):
        assert n == 200  # The caller has to ask for float64 itself.
        values, gradients, _ = in_parts(
            spec, inputs._replace(x=x.double()), (True, True, False, False), parts
        )
    assert_close(values, expected, TOLERANCES[dtype][0])
    for pair in zip(gradients, wanted, strict=True):
        assert_close(*pair, TOLERANCES[dtype][1])


def test_a_learned_bandwidth(backend):
    x, y, sigma = *randn(2, 140, 3), torch.tensor(2.0)
    _, (expected,) = value_and_gradients(lambda s: reference.hsic(x, y, IMQ(s), Linear()), [sigma])
    spec = Spec("paired", IMQ.spec, Linear.spec, False, backend)
    _, (got,), _ = in_parts(spec, Inputs(x, y, sigma, None), (False, False, True, False), 3)
    assert_close(got, expected, 1e-4)


def test_the_sums_say_when_float32_is_not_enough(default_backend):
    x, y = randn(2, 100)
    x = x - x.mean()
    spec = Spec("paired", Linear.spec, Linear.spec, False, default_backend)
    for rest, expected in (1, True), (1e-4, False):
        inputs = Inputs(x, y - (x @ y / (x @ x) - rest) * x, None, None)
        assert (
            list(map(bool, in_parts(spec, inputs, (True, False, False, False), 2)[2]))
            == [expected] * 2
        )


@pytest.mark.large
@pytest.mark.parametrize(("n", "parts"), [(3000, 3), (2000, 2)])
def test_the_ranges_share_the_work_evenly(default_backend, n, parts):
    # With so narrow a kernel on two values, the sum of K∘K counts the pairs that a range visits.
    x = (torch.arange(n) % 2).float()
    spec, inputs = Spec("cka", IMQ.spec, IMQ.spec, False, default_backend), Inputs(x, x, 1e-6, 1e-6)
    plans = [
        Plan(spec, inputs, (False,) * 4, tiles=TileRange(part, parts)) for part in range(parts)
    ]
    counts = torch.stack([Sums.of(run_forward(plan, inputs)[0]).products[0, 1] for plan in plans])
    assert counts.max() < 1.15 * counts.mean()
