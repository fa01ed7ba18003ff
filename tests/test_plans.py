"""Every eager call is one node on a cached plan. The operators run the same plans."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import hard_inputs
import pytest
import torch
from helpers import KERNELS, assert_close, randn, spy_on_problems, value_and_gradients
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hsic_kernels import Gaussian, GramBank, cka, conditional_hsic, gram, hsic
from hsic_kernels.core import private
from hsic_kernels.engine import plan


def is_one_node(value):
    sources = [node for node, _ in value.grad_fn.next_functions if node is not None]
    return value.grad_fn.name() == "NodeBackward" and all(hasattr(s, "variable") for s in sources)


def leaves(n=70, d=64):
    return [randn(n, d, seed=seed).requires_grad_() for seed in range(2)]


@pytest.mark.parametrize("case", hard_inputs.HARD)
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_operators_give_the_same_bits(poisoned, kernel, case):
    x, y, sigma = hard_inputs.pair(case, 100, 90)
    kernel = KERNELS[kernel](sigma)

    def results():
        calls = [
            (lambda a, b: hsic(a, b, kernel), (x, y), None),
            (lambda a, b: hsic(a, b, kernel, unbiased=True), (x.double(), y.double()), None),
            (lambda a, b: hsic(a, b, Gaussian(), kernel), (x[:, 0], y), (False, True)),
            (lambda a, b: conditional_hsic(a, b, kernel), (x, torch.stack([y, x])), (True, False)),
            (lambda a, b: cka(a, b, kernel), (x.bfloat16(), y[None]), None),
            (lambda a: gram(a, kernel), (x.T,), None),
        ]
        found = [value_and_gradients(*call) for call in calls]
        return torch.cat([t.flatten() for value, gradients in found for t in (value, *gradients)])

    eager = results()
    with BaseTorchFunctionMode():
        assert torch.equal(eager, results())


def test_every_kind_of_call_is_one_node(default_backend):
    (x, y), options = leaves(20, 5), {"backend": default_backend}
    batch, strided = randn(2, 20, 5).requires_grad_(), randn(5, 20).T.requires_grad_()
    values = [
        hsic(x, y, **options),
        hsic(torch.nn.Parameter(x), y.detach()[:, 0].long(), unbiased=True, **options),
        hsic(batch, strided, Gaussian(torch.tensor(9.0, requires_grad=True)), **options),
        hsic(x.detach().bfloat16().requires_grad_(), torch._neg_view(y.detach()), **options),
        conditional_hsic(x, batch, **options),
        cka(x, y, Gaussian(), **options),
        gram(x, centered=True, **options),
        *(GramBank(2, 3, 20, Gaussian(2.0), keep_sum=k, **options).hsic(x) for k in (True, False)),
    ]
    assert all(map(is_one_node, values))


def test_a_mode_sees_the_operators():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.append(str(operator))
            return operator(*arguments, **(options or {}))

    seen, (x, y) = [], leaves()
    with Log():
        hsic(x, y).backward()
    ours = [name for name in seen if name.startswith("hsic_kernels")]
    assert ours == ["hsic_kernels.forward.default", "hsic_kernels.backward.default"]


def test_a_plan_serves_new_data_and_new_bandwidths(monkeypatch):
    problems = spy_on_problems(monkeypatch, "cpp")
    values = {float(hsic(*randn(2, 9, 3, seed=i % 2), Gaussian(1.0 + i // 2))) for i in range(4)}
    assert (len(values), len(problems)) == (4, 1)


def test_the_cache_is_bounded():
    x = randn(plan.MOST_PLANS + 20)
    for n in range(2, len(x)):
        gram(x[:n], Gaussian(1.0))
    assert 0 < len(plan.CACHE) <= plan.MOST_PLANS


@pytest.mark.parametrize(
    "name", ["_dispatch_modes", "_transforms_are_active", "_saved_tensor_hooks", "_is_tracing"]
)
def test_without_a_private_name_calls_take_the_operators(monkeypatch, name):
    x, y = leaves()
    expected = value_and_gradients(hsic, (x, y))
    assert getattr(private, name) is not private._assume_so
    monkeypatch.setattr(private, name, private._assume_so)
    assert not is_one_node(hsic(x, y))
    torch.testing.assert_close(value_and_gradients(hsic, (x, y)), expected, rtol=0, atol=0)


def test_this_torch_has_the_other_private_names():
    x = torch.zeros(1)
    assert private.write_count(x.add_(1)) == 1
    assert torch.func.vmap(lambda t: t + private.in_func_transform())(x).item() == 2
    assert not private.in_func_transform()
    assert torch.__version__ < "2.10" or hasattr(torch.library.Library, "_register_effectful_op")
    with pytest.raises(RuntimeError, match="as told"):
        private.assert_on_device(x < 0, "as told")
    if torch.version.cuda:
        assert all(hasattr(torch._C, f"_cuda_get{name}") for name in ("Device", "CurrentRawStream"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace", [lambda f, *x: make_fx(f)(*x), lambda f, *x: torch.jit.trace(f, x)]
)
def test_a_trace_records_the_call_and_not_its_result(trace):
    x, y, z = randn(3, 30, 4)
    traced = trace(lambda a, b: hsic(a, b, Gaussian(3.0)), x, y)
    assert traced(x, z) == hsic(x, z, Gaussian(3.0))


@pytest.mark.parametrize("during", ["forward", "backward"])
def test_checkpointing_with_a_mode_for_one_pass(during):
    x, y = leaves()
    with BaseTorchFunctionMode() if during == "forward" else nullcontext():
        value = checkpoint(hsic, x, y, use_reentrant=False)
    with FlopCounterMode(display=False) if during == "backward" else nullcontext():
        (got,) = torch.autograd.grad(value, x)
    assert torch.equal(got, torch.autograd.grad(hsic(x, y), x)[0])


@pytest.mark.parametrize("index", range(2))
def test_a_hook_on_one_saved_tensor(index):
    x, y = leaves()
    value = hsic(x, y)
    assert is_one_node(value)
    value.grad_fn._raw_saved_tensors[index].register_hooks(
        lambda t: torch.stack([t, t], -1).detach(), lambda t: t[..., 0]
    )
    assert_close(torch.autograd.grad(value, x)[0], torch.autograd.grad(hsic(x, y), x)[0], 1e-6)


@pytest.mark.parametrize("change", ["free", "shrink"])
def test_an_input_that_loses_its_memory_before_backward_is_an_error(change):
    x, y = leaves()
    value = hsic(x, y)
    if change == "free":
        y.untyped_storage().resize_(0)
    else:
        y.data = y.data[:5].clone()
    with pytest.raises((RuntimeError, ValueError), match=r"shape|storage|rows"):
        value.backward()


def test_backward_frees_the_workspace_and_can_run_again():
    x, y = leaves()
    value = hsic(x, y)
    assert len(value.grad_fn.state[-1]) == 1
    first = torch.autograd.grad(value, (x, y), retain_graph=True)
    assert not value.grad_fn.state[-1]
    assert all(map(torch.equal, first, torch.autograd.grad(value, (x, y))))


def test_a_graph_outlives_the_thread_that_made_it():
    x, y = leaves()
    with ThreadPoolExecutor(1) as thread:
        value, _ = thread.submit(lambda: (hsic(x, y), hsic(y, x))).result()
    assert torch.equal(torch.autograd.grad(value, x)[0], torch.autograd.grad(hsic(x, y), x)[0])


def test_graphs_that_are_alive_together_keep_their_own_tiles():
    x, y = leaves(n=800)
    kernel = Gaussian(9.0)
    (expected,) = torch.autograd.grad(hsic(x, y, kernel), x)
    first = hsic(x, y, kernel)
    hsic(2 * y, x, kernel).backward()
    assert torch.equal(torch.autograd.grad(first, x)[0], expected)
