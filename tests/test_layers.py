"""`pairwise_cka` on the linear route, by covariances and by stored Gram matrices."""

import math

import hard_inputs
import pytest
import torch
from helpers import TOLERANCES, assert_close, randn, use_backend, value_and_gradients

from hsic_kernels import pairwise_cka, reference
from hsic_kernels.backends.native import loader
from hsic_kernels.backends.native.cpu import CppBackend
from hsic_kernels.backends.torch import TorchBackend, covariance
from hsic_kernels.core.spec import LINEAR, Spec
from hsic_kernels.similarity import linear, pairwise

each_estimator = pytest.mark.parametrize("unbiased", [False, True], ids=["biased", "unbiased"])
ROUTES = [f"{name}-{way}" for name in loader.instruction_sets() for way in ("covariances", "grams")]


@pytest.fixture(params=[*ROUTES, "torch-covariances", "torch-grams"])
def route(request, monkeypatch, poisoned):
    """The name of a back end that takes one algorithm whatever it costs, and no pair by itself."""
    where, algorithm = request.param.split("-")
    name, backend = ("torch", TorchBackend()) if where == "torch" else ("cpp", CppBackend(where))
    backend.covariance_overhead = math.inf if algorithm == "grams" else -math.inf
    use_backend(monkeypatch, name, backend)
    monkeypatch.setitem(covariance.SPAN_NUMBERS, "cpu", 1)
    monkeypatch.delattr(pairwise, "_pair_by_pair")
    return name


def related(n, widths):
    shared = randn(n, 4)
    return [
        (shared @ randn(4, d, seed=i + 1) + randn(n, d, seed=i + 9)) for i, d in enumerate(widths)
    ]


def assert_matches(layers, split, backend, unbiased, needs=None):
    """The first `split` layers meet the rest, or each other if there are no more."""

    def exact(*layers, unbiased=unbiased):
        xs, ys = layers[:split], layers[split:] or layers
        each = [reference.cka(x, y, unbiased=unbiased) for x in xs for y in ys]
        return torch.stack(each).view(len(xs), -1)

    def ours(*layers):
        return pairwise_cka(
            layers[:split], layers[split:] or None, unbiased=unbiased, backend=backend
        )

    needs = needs or [x.is_floating_point() for x in layers]
    doubles = [x.double() for x in layers]
    value, gradients = value_and_gradients(ours, layers, needs)
    expected, slopes = value_and_gradients(exact, doubles, needs)
    size, tolerances = (
        expected.abs().maximum(exact(*doubles, unbiased=False)),
        TOLERANCES[value.dtype],
    )
    assert ((value - expected).abs() <= tolerances[0] * size).all()
    for got, wanted in zip(gradients, slopes, strict=True):
        assert_close(got, wanted, max(tolerances[1], torch.finfo(got.dtype).eps))


@each_estimator
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_hard_layers_beside_an_easy_one(route, case, unbiased):
    x, y, _ = hard_inputs.pair(case, 70, 12)
    assert_matches([randn(70, 9, seed=5), x, y], 2, route, unbiased)


@pytest.mark.parametrize(
    ("n", "widths", "split", "count", "unbiased"),
    [
        (5, [1, 2, 3], 3, 1, False),
        (64, [64, 16, 300], 1, 1, True),
        (33, [1100, 17], 2, 3, False),
        (300, [70, 9, 130], 2, 3, True),
    ],
)
def test_shapes_and_threads(route, threads, n, widths, split, count, unbiased):
    threads(count)
    assert_matches(related(n, widths), split, route, unbiased)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_very_wide_layers(poisoned, threads, dtype, count):
    threads(count)
    assert_matches([x.relu().to(dtype) for x in related(21, [40_000, 900])], 1, "auto", True)


@pytest.mark.parametrize("route", [name for name in ROUTES if "grams" in name], indirect=True)
def test_few_rows_with_many_columns(route):
    assert_matches(related(7, [5001, 1030]), 1, route, True)
    # All rows are about equally far apart, so centring leaves little of any entry.
    x = torch.eye(9, 2000) + 1e-5 * randn(9, 2000)
    assert_matches([x, x[:, 9:20] + 1e-5 * randn(9, 11, seed=1)], 1, route, True)


def test_types_strides_and_frozen_layers(route):
    a, b, c, d = related(67, [20, 18, 11, 5])
    layers = [a.bfloat16(), b.T.contiguous().T, c.half()[:, ::2], (100 * d).long() + 2**40]
    assert_matches(layers, 2, route, False)
    assert_matches([a, b.double(), c], 3, route, True, [False, True, False])


@each_estimator
@pytest.mark.parametrize("noise", [3e-2, 1e-3])
def test_a_student_that_nearly_matches_its_teacher(route, noise, unbiased):
    x = randn(80, 24)
    assert_matches([x + noise * randn(80, 24, seed=1), x], 1, route, unbiased, [True, False])


def test_extreme_scales(route):
    x, y = related(50, [12, 10])
    assert_matches([x * 1e25, x * 1e9, y * 1e-25], 2, route, True)
    assert_matches([x * 1e9, y * 1e-9], 1, route, True)


@each_estimator
def test_a_dead_layer_has_no_part_in_the_gradients(route, unbiased):
    def gradients(*layers):
        leaves = [x.clone().requires_grad_() for x in layers]
        matrix = pairwise_cka(leaves[:1], leaves[1:], unbiased=unbiased, backend=route)
        return torch.autograd.grad(matrix.sum(), leaves)

    x, y = related(50, [12, 10])
    first, second, dead = gradients(x, y, torch.full((50, 20), 0.1))
    assert not dead.any()
    for got, expected in zip((first, second), gradients(x, y), strict=True):
        assert_close(got, expected, 1e-5)


@pytest.mark.parametrize(
    ("n", "d", "differentiated", "expected"),
    [
        (20_000, 128, False, "covariances"),
        (256, 2048, False, "grams"),
        (4096, 1024, True, "grams"),
        (4096, 1024, False, None),
    ],
)
def test_the_choice_of_an_algorithm(n, d, differentiated, expected):
    layers, spec = torch.empty(8, n, d).unbind(), Spec("cka", LINEAR, LINEAR, True, "auto")
    plan = linear.plan_for(spec, layers, [], differentiated)
    assert (plan and plan.problem.algorithm) == expected


@pytest.mark.parametrize("n", [20, 400])
def test_every_way_to_the_gradients_gives_the_same_bits(monkeypatch, n):
    def function(a, b):
        return pairwise_cka([a, b], [b.sin()], unbiased=True).sum()

    monkeypatch.delattr(pairwise, "_pair_by_pair")
    layers = [x.requires_grad_() for x in related(n, [30, 12])]
    value = function(*layers)
    expected = torch.autograd.grad(value, layers, retain_graph=True)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")(*layers)
    checkpointed = torch.utils.checkpoint.checkpoint(function, *layers, use_reentrant=False)
    for again in value, compiled, checkpointed:
        assert all(map(torch.equal, torch.autograd.grad(again, layers), expected))


@pytest.mark.parametrize(("n", "algorithm"), [(64, "grams"), (50_000, "covariances")])
def test_a_gpu_is_never_waited_for(n, algorithm):
    """Nothing can be read back from the meta device, or mixed with a tensor on the CPU."""
    layers = torch.empty(3, n, 100, device="meta", dtype=torch.bfloat16).unbind()
    plan = linear.plan_for(Spec("cka", LINEAR, LINEAR, True, "auto"), layers[:2], layers[2:], True)
    assert plan.problem.algorithm == algorithm
    workspace = plan.forward(layers, matrix := torch.empty(2, 1, device="meta"))
    found = plan.backward(layers, [True, False, True], workspace, matrix)
    assert [x is not None and x.shape == (n, 100) for x in found] == [True, False, True]


def test_channels_last_images_are_not_copied():
    images = randn(8, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert pairwise.as_layer("x", images).data_ptr() == images.data_ptr()
    other = randn(8, 3)
    got, expected = (
        value_and_gradients(lambda x: pairwise_cka([x], [other]), [x])[1][0]
        for x in (images, images.contiguous())
    )
    assert_close(got, expected, 1e-5)
