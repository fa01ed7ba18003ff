"""Autograd, the compiler, and the rest of what PyTorch expects of an operator."""

import copy
import io
import itertools
from functools import partial

import hard_inputs
import pytest
import torch
from helpers import (
    KERNELS,
    assert_close,
    assert_matches_reference,
    randn,
    run_forward,
    spy_on_problems,
    value_and_gradients,
)
from torch import nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import hsic_kernels
from hsic_kernels import (
    IMQ,
    Gaussian,
    GramBank,
    HSICLoss,
    Linear,
    cka,
    conditional_hsic,
    gram,
    hsic,
    reference,
)
from hsic_kernels.core.spec import Inputs, Spec
from hsic_kernels.engine import derivatives, intercepted, operators
from hsic_kernels.engine.plan import Plan

FUNCTIONS = {
    "biased": lambda x, y, k, **options: hsic(x, y, k, **options),
    "unbiased": lambda x, y, k, **options: (
        hsic(y, y.flip(0), k, unbiased=True, **options) + x.sum()
    ),
    "conditional": lambda x, y, k, **options: conditional_hsic(x, y, k, **options),
    "gram": lambda x, y, k, **options: gram(y, k, **options) + gram(x, k, centered=True, **options),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow("triton")
def test_first_and_second_derivatives(default_backend, name, kernel):
    def function(x, y, sigma):
        return FUNCTIONS[name](x, y, KERNELS[kernel](sigma), backend=default_backend)

    inputs = randn(6, 2), randn(2, 6, 2, seed=1), torch.tensor(1.5)
    inputs = [x.double().requires_grad_() for x in inputs]
    assert gradcheck(function, inputs, fast_mode=default_backend == "triton")
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_create_graph_gives_the_same_gradients(case, kernel):
    x, _, sigma = hard_inputs.pair(case, 60, 5)
    x, kernel = x.requires_grad_(), KERNELS[kernel](sigma)
    # The same tensor twice, and a bandwidth that depends on it, must not be counted twice.
    (got,) = torch.autograd.grad(hsic(x, x, kernel), x, create_graph=True)
    assert got.requires_grad
    assert_close(got, torch.autograd.grad(reference.hsic(x, x, kernel), x)[0], 1e-4)


def test_a_gradient_penalty():
    def penalty(function):
        def of(x, y):
            (gradient,) = torch.autograd.grad(function(x, y), x, create_graph=True)
            return gradient.square().sum()

        return value_and_gradients(of, randn(2, 40, 3).unbind())[1]

    for got, expected in zip(penalty(hsic), penalty(reference.hsic), strict=True):
        assert_close(got, expected, 1e-4)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=4))[1:])
def test_only_the_gradients_asked_for_are_computed(backend, needs, monkeypatch):
    problems = spy_on_problems(monkeypatch, backend)
    inputs = randn(70, 64), torch.tensor(9.0), randn(2, 70, 3, seed=1), torch.tensor([2.0])
    _, got = value_and_gradients(
        lambda x, a, y, b: hsic(x, y, Gaussian(a), IMQ(b), backend=backend), inputs, needs
    )
    _, expected = value_and_gradients(
        lambda x, a, y, b: reference.hsic(x, y, Gaussian(a), IMQ(b)), inputs, needs
    )
    ((x, y),) = (problem.operands for problem in problems)
    assert (x.needs_grad, x.needs_sigma_grad, y.needs_grad, y.needs_sigma_grad) == needs
    for pair in zip(got, expected, strict=True):
        assert_close(*pair, 1e-4)


def test_backward_twice(backend):
    x, bank = randn(70, 64).requires_grad_(), randn(3, 70, 64, seed=1)
    loss = conditional_hsic(x, bank, backend=backend) + hsic(x, bank[0], backend=backend)
    assert torch.equal(*(torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)))


def test_a_hook_may_change_the_strides_of_saved_tensors(backend):
    x, y = randn(70, 64).expand(3, 70, 64), randn(3, 70, 4, seed=1)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        assert_matches_reference("hsic", (x, y), backend, kernel=Gaussian(8.0))
        assert_matches_reference("conditional_hsic", (y[0], x), backend, kernel=Gaussian(8.0))


def test_changing_an_input_before_backward_is_an_error():
    x, y = randn(20, 3).requires_grad_(), randn(20, 3, seed=1)
    loss = hsic(x, y, Gaussian(1.0))
    y.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_results_can_be_changed_in_place():
    x = randn(20, 3).requires_grad_()
    total = hsic(x, x.detach().square()).mul_(2) + gram(x).fill_diagonal_(0).sum()
    expected = 2 * reference.hsic(x, x.detach().square()) + reference.gram(x).sum()
    assert_close(*(torch.autograd.grad(value, x)[0] for value in (total, expected)), 1e-4)


@pytest.mark.parametrize("kernel", ["gaussian", "linear"])
@pytest.mark.parametrize("given_sigma", [False, True])
def test_opcheck(default_backend, given_sigma, kernel):
    x, y = randn(1, 64, 64).requires_grad_(), randn(3, 64, 5, seed=1).requires_grad_()
    sigma = None
    if given_sigma and kernel != "linear":
        sigma = torch.tensor([6.0], dtype=torch.float64, requires_grad=True)
    kernel = KERNELS[kernel](6.0).spec
    for mode, second in ("class_mean" if given_sigma else "paired", y), ("centered_gram", None):
        spec = Spec(mode, kernel, kernel, False, default_backend).flatten()
        inputs = x, second, sigma, None if second is None else sigma
        torch.library.opcheck(intercepted.evaluate, ("", *inputs, *spec))


def test_opcheck_of_the_opaque_operators(default_backend):
    sigma = torch.tensor([6.0], dtype=torch.float64)
    x, y = randn(1, 64, 64).bfloat16(), randn(3, 64, 5, seed=1)
    for mode, inputs in ("class_mean", (x, y, sigma, None)), ("gram", (y, None, sigma, None)):
        spec = Spec(mode, Gaussian.spec, IMQ.spec, False, default_backend).flatten()
        rest = [True, False, True, False], *inputs, *spec
        output, kept = operators.forward(1 << 20, *rest)
        torch.library.opcheck(operators.forward, (0, *rest))
        torch.library.opcheck(operators.backward, (output, kept, *rest))


def mixture(x, bank, sigma, backend):
    return (
        hsic(x, bank, backend=backend).sum()
        + hsic(x.expand(3, -1, -1), bank, IMQ(sigma), Linear(), unbiased=True, backend=backend)[1]
        + conditional_hsic(x, bank, Gaussian(7), backend=backend)
        + gram(x, Gaussian(sigma), centered=True, backend=backend)[0, 1]
    )


@pytest.mark.parametrize(
    ("compiler", "dynamic"), [("inductor", False), ("aot_eager", True), ("eager", None)]
)
@pytest.mark.slow("triton")
def test_compile(default_backend, compiler, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(mixture, fullgraph=True, backend=compiler, dynamic=dynamic)
    for n in [70] if dynamic is False else [70, 71, 140]:
        inputs = randn(n, 64), randn(3, n, 5, seed=1), torch.tensor(8.0)
        got, expected = (
            value_and_gradients(lambda *x, f=f: f(*x, default_backend), inputs)
            for f in (compiled, mixture)
        )
        for pair in zip((got[0], *got[1]), (expected[0], *expected[1]), strict=True):
            assert_close(*pair, 1e-6)
    with torch.no_grad():
        assert_close(compiled(*inputs, default_backend), expected[0], 1e-6)


def test_compile_with_a_changing_number_and_many_rows():
    torch.compiler.reset()

    def function(x, sigma):
        return hsic(x, x.square(), Gaussian(sigma), Gaussian()) + hsic(x, x, Linear())

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for sigma in 1.0, 2.0, 3.0:
        x = randn(4100, 2)
        assert_close(compiled(x, sigma), function(x, sigma), 1e-6)


def test_the_compilers_cache_key_names_this_code():
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(mixture, backend=lambda graph, _: graphs.append(graph.code) or graph)
    compiled(randn(8, 2), randn(3, 8, 2), torch.tensor(1.0), "auto")
    assert graphs[0].count(intercepted.REVISION) == 4


def test_a_bad_tensor_bandwidth_gives_nan_under_compile(default_backend):
    torch.compiler.reset()
    x = randn(10, 2)
    compiled = torch.compile(
        lambda sigma: hsic(x, x, Gaussian(sigma), backend=default_backend),
        fullgraph=True,
        backend="aot_eager",
    )
    for sigma in 0.0, -1.0, torch.inf, torch.nan:
        assert compiled(torch.tensor(sigma)).isnan()


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_modes_change_nothing(default_backend, mode):
    inputs = randn(70, 64).requires_grad_(), randn(3, 70, 5, seed=1), torch.tensor(8.0)
    long = randn(2000, 2)

    def function():
        return mixture(*inputs, default_backend) + hsic(long, long, Linear())

    expected = function()
    with mode():
        got = function()
        assert got.requires_grad == torch.is_grad_enabled()
        if got.requires_grad:
            assert torch.equal(*(torch.autograd.grad(v, inputs[0])[0] for v in (got, expected)))
    assert torch.equal(got, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(default_backend, reentrant):
    x, rest = randn(70, 64).requires_grad_(), (randn(3, 70, 5), torch.tensor(8.0), default_backend)
    checkpoint(mixture, x, *rest, use_reentrant=reentrant).backward()
    assert torch.equal(x.grad, torch.autograd.grad(mixture(x, *rest), x)[0])


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)))).tangent


FORWARD_MODE = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.flip(0),))[1],
    "forward mode": dual,
    "vectorised jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORWARD_MODE)
def test_other_transforms_are_right_or_raise(name):
    x, y = randn(2, 12, 3)
    expected = FORWARD_MODE[name](lambda x: reference.hsic(x, y, Gaussian(2.0)), x)
    try:
        got = FORWARD_MODE[name](lambda x: hsic(x, y, Gaussian(2.0)), x)
    except RuntimeError:
        return
    assert_close(got, expected, 1e-4)


def with_gradients(function, x, y, sigma):
    """Joins the value and all three gradients. Each of the three arguments may be mapped."""

    def total(*inputs):
        value = function(*inputs).flatten()
        return value @ torch.linspace(1, 2, len(value), dtype=value.dtype) + 0 * inputs[1].sum()

    gradients, value = torch.func.grad_and_value(total, (0, 1, 2))(x, y, sigma)
    return torch.cat([t.flatten().float() for t in (value, *gradients)])


MAPPED = {
    "hsic": lambda m, x, y, s, **o: m.hsic(x, y, Gaussian(s), IMQ(), **o),
    "cka": lambda m, x, y, s, **o: m.cka(x, y, Linear(), IMQ(s), unbiased=True, **o),
    "linear": lambda m, x, y, s, **o: m.hsic(x[:, 0], y[0], Linear(), **o) * s,
    "conditional_hsic": lambda m, x, y, s, **o: m.conditional_hsic(x, y, Gaussian(s), **o),
    "gram": lambda m, x, y, s, **o: m.gram(x, **o) + m.gram(y, IMQ(s), centered=True, **o),
}


@pytest.mark.parametrize(
    "dims", [(0, None, None), (None, 1, None), (None, None, 0), (2, 0, 0)], ids=str
)
@pytest.mark.parametrize("name", MAPPED)
@pytest.mark.slow("triton")
def test_vmap_and_grad(default_backend, name, dims):
    stacks = randn(3, 40, 4), randn(3, 2, 40, 3, seed=1), torch.tensor([2.0, 3.0, 4.0])
    inputs = [
        t[0] if dim is None else t.movedim(0, dim) for t, dim in zip(stacks, dims, strict=True)
    ]
    entries = [
        [t[0 if dim is None else i] for t, dim in zip(stacks, dims, strict=True)] for i in range(3)
    ]
    ours, exact = (
        partial(MAPPED[name], hsic_kernels, backend=default_backend),
        partial(MAPPED[name], reference),
    )
    expected = torch.stack([exact(*entry) for entry in entries])
    assert_close(torch.func.vmap(ours, dims)(*inputs), expected, 1e-5)
    expected = torch.stack([with_gradients(exact, *entry) for entry in entries])
    assert_close(torch.func.vmap(partial(with_gradients, ours), dims)(*inputs), expected, 1e-4)


def test_vmap_is_one_call_and_grad_stores_no_matrix(monkeypatch):
    monkeypatch.setattr(derivatives, "output", None)
    problems, (x, y) = spy_on_problems(monkeypatch, "cpp"), randn(2, 5, 30, 3)
    got = torch.func.vmap(torch.func.grad(hsic))(x, y)
    assert {problem.outputs for problem in problems} == {5}
    assert torch.equal(got, torch.autograd.grad(hsic(x.requires_grad_(), y).sum(), x)[0])


NESTED = {
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "backward through vmap": lambda f, x: value_and_gradients(
        lambda x: torch.func.vmap(f)(torch.stack([x, x.square()])), [x]
    )[1][0],
    "grad of vmap": lambda f, x: torch.func.grad(
        lambda x: torch.func.vmap(f)(torch.stack([x, x.square()])).sum()
    )(x),
    "vmap of vmap": lambda f, x: torch.func.vmap(torch.func.vmap(f))(x * randn(2, 3, 1, 3)),
    "grad of grad": lambda f, x: torch.func.grad(lambda x: torch.func.grad(f)(x).square().sum())(x),
    "jacrev of jacrev": lambda f, x: torch.func.jacrev(torch.func.jacrev(f))(x),
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_transforms(name):
    x, y = randn(2, 12, 3)
    got, expected = (
        NESTED[name](lambda x, f=f: f(x, y, Gaussian(2.0)), x) for f in (hsic, reference.hsic)
    )
    assert_close(got, expected, 1e-4)


def test_transforms_of_a_bank():
    bank, q = GramBank(3, 4, 12, Gaussian(2.0), seed=0), randn(5, 12, 4)
    for bank.keep_sum in True, False:
        (expected,) = torch.autograd.grad(bank.hsic(leaf := q.clone().requires_grad_()).sum(), leaf)
        assert_close(torch.func.vmap(torch.func.grad(bank.hsic))(q), expected, 1e-6)


EXPORTED = {
    "cka": lambda x, y: cka(x, y),
    "linear": lambda x, y: hsic(x, y, Linear(), unbiased=True),
    "median": lambda x, y: hsic(x, y),
    "conditional": lambda x, y: conditional_hsic(x, torch.stack([y, y.sin()]), IMQ(2.0)),
    "gram": lambda x, y: gram(x, centered=True)[0].square().sum() + y.sum(),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", EXPORTED)
@pytest.mark.slow
def test_one_export_serves_every_n(name, strict):
    class Model(nn.Module):
        def forward(self, x, y):
            return EXPORTED[name](x, y)

    rows = {0: torch.export.Dim("n", min=4, max=100_000)}
    example = randn(20, 65).requires_grad_(), randn(20, 3)
    exported = torch.export.export(Model(), example, dynamic_shapes=(rows, rows), strict=strict)
    for n in 4, 70, 4200:
        inputs = randn(n, 65), randn(n, 3, seed=1)
        (got, slopes), (expected, wanted) = (
            value_and_gradients(f, inputs) for f in (exported.module(), Model())
        )
        assert all(map(torch.equal, (got, *slopes), (expected, *wanted)))
    assert torch.equal(exported.run_decompositions().module()(*inputs), expected)


def test_a_given_bandwidth_reads_nothing_back_from_the_device():
    # Meta tensors have no values, so any step that would wait for a GPU raises here.
    x, y = torch.empty(2, 2, 70, 5, device="meta")
    sigma = torch.empty(1, dtype=torch.float64, device="meta")
    value, gradients = value_and_gradients(
        lambda x, y, sigma: hsic(x, y, Gaussian(sigma), IMQ(2.0)), (x, y, sigma)
    )
    assert [t.shape for t in (value, *gradients)] == [(2,), x.shape, y.shape, (1,)]
    # The operators only allocate on that device, so the back end is called directly too.
    for mode in "paired", "class_mean", "cka", "centered_gram":
        inputs = Inputs(x, None, sigma, None) if "gram" in mode else Inputs(x, y, sigma, 2.0)
        spec = Spec(mode, Gaussian.spec, IMQ.spec, mode == "cka", "torch")
        plan = Plan(spec, inputs, (True, inputs.y is not None, True, False))
        output, workspace, *_ = run_forward(plan, inputs)
        assert plan.backward(inputs, workspace, output)[0].shape == x.shape


def test_the_loss_module():
    x, y = randn(2, 30, 3)
    expected = hsic(x, y, IMQ(2.0), Linear(), unbiased=True)
    loss = HSICLoss(IMQ(2.0), Linear(), unbiased=True)
    assert torch.equal(loss(x, y), expected)
    assert torch.equal(torch.compile(loss, fullgraph=True, backend="aot_eager")(x, y), expected)
    assert torch.equal(HSICLoss()(x, y), hsic(x, y))
    assert not loss.state_dict()


def test_the_loss_module_owns_a_learned_bandwidth():
    x, y = randn(2, 30, 3)
    loss = HSICLoss(Gaussian(nn.Parameter(torch.tensor(2.0))), IMQ(torch.tensor(3.0))).double()
    (sigma,) = loss.parameters()
    loss(x, y).backward()
    torch.optim.SGD(loss.parameters(), 10).step()
    assert sigma != 2
    expected = hsic(x, y, Gaussian(sigma.item()), IMQ(3.0))
    file = io.BytesIO()
    torch.save(loss.state_dict(), file)
    file.seek(0)
    loaded = HSICLoss(Gaussian(nn.Parameter(torch.tensor(1.0))), IMQ(torch.tensor(1.0)))
    loaded.load_state_dict(torch.load(file, weights_only=True), assign=True)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for module in loaded, copy.deepcopy(loss), compiled:
        assert torch.equal(module(x, y), expected)
