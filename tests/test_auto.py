"""What "auto" takes, and how it goes on when a GPU back end fails. None of this needs a GPU."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import (
    assert_bank_is_right,
    assert_close,
    assert_matches_reference,
    randn,
    random_labels,
    run_python,
    use_backend,
    value_and_gradients,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hsic_kernels import (
    Gaussian,
    GramBank,
    describe_backend,
    hsic,
    independence_test,
    pairwise_cka,
    reference,
)
from hsic_kernels.backends import BACKENDS, choose, known_answer, triton, trust
from hsic_kernels.backends.native.cpu import CppBackend
from hsic_kernels.backends.triton import TritonBackend
from hsic_kernels.backends.triton.layout import WIDEST
from hsic_kernels.backends.triton.settings import LARGE, look_up

pytestmark = pytest.mark.filterwarnings("error:hsic_kernels:RuntimeWarning")
GPU = torch.device("cuda")
CHECK = [144] * 4  # The rows of the known answer: two calls, forward and backward.
X, Y = randn(2, 12, 3)


class StandIn(CppBackend):
    """Takes the place of a GPU back end. Its `faults` run after the passes that they name."""

    def __init__(self):
        super().__init__()
        self.faults, self.rows = {}, []

    def compile(self, problem):
        self.faults.get("compile", lambda: None)()
        program = super().compile(problem)

        def after(name, run, *arguments):
            run(*arguments)
            self.rows.append(problem.n)
            self.faults.get(name, lambda *_: None)(*arguments)

        for name in "forward", "backward":
            setattr(program, name, partial(after, name, getattr(program, name)))
        return program


def fail(*_):
    raise RuntimeError("ptxas fatal")


@pytest.fixture(autouse=True)
def _a_new_process(monkeypatch):
    monkeypatch.setattr(trust, "_passed", {})
    monkeypatch.setattr(trust, "_has_switched", False)


@pytest.fixture
def first(monkeypatch, poisoned):
    """On the CPU, "auto" now tries this as "triton", and then takes "torch"."""
    for name in "cpp", "cuda":
        monkeypatch.setattr(BACKENDS[name], "obstacle", lambda device: "left out")
    use_backend(monkeypatch, "triton", StandIn())
    return BACKENDS["triton"]


@pytest.fixture
def checks(monkeypatch):
    spy = mock.Mock(wraps=known_answer.default_call)
    monkeypatch.setattr(known_answer, "default_call", spy)
    return spy


@contextmanager
def one_warning(match):
    with pytest.warns(RuntimeWarning, match=match) as caught:
        yield
    assert len([w for w in caught if "hsic_kernels" in str(w.message)]) == 1


def assert_right():
    assert_matches_reference("hsic", (X, Y), "auto")


def test_the_first_use_is_checked_and_no_other(first, checks):
    hsic(X, Y, backend="triton")
    assert not checks.called
    state = torch.get_rng_state()
    assert_right()
    hsic(X[:7], Y[:7])
    assert first.rows == [12, *CHECK, 12, 12, 7]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("where", "fault", "reason"),
    [
        ("compile", fail, "RuntimeError: ptxas fatal"),
        ("forward", lambda inputs, output, _: output.mul_(1.0001), "value within 1e-04"),
        ("forward", lambda inputs, output, _: output.mul_(torch.nan), "value within nan"),
        ("backward", lambda *a: a[-1][0][-1].zero_(), "a known answer came out wrong"),
    ],
)
def test_a_back_end_that_fails_the_check_is_passed_over(first, where, fault, reason):
    first.faults[where] = fault
    with one_warning(f"will not use its 'triton' back end on cpu.*{reason}"):
        assert_right()
    assert describe_backend().startswith("torch")
    assert 12 not in first.rows
    assert choose("triton", X.device) == "triton"


def test_each_gpu_back_end_gets_its_turn(first, monkeypatch):
    use_backend(monkeypatch, "cuda", second := StandIn())
    assert_right()
    first.faults["forward"] = second.faults["backward"] = lambda inputs, *_: (
        len(inputs[0]) == 12 and fail()
    )
    with pytest.warns(RuntimeWarning) as caught:
        assert_right()
    assert ["'triton'" in str(w.message) for w in caught] == [True, False]
    assert second.rows == [*CHECK, 12, 12]


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def inside(context):
    def call():
        with context():
            return hsic(X, Y)

    return call


def in_a_backward_pass():
    found, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: found.append(hsic(X, Y)))
    x.sum().backward()
    return found[0]


FIRST_CALLS = {
    "no_grad": inside(torch.no_grad),
    "inference_mode": inside(torch.inference_mode),
    "autocast": inside(partial(torch.autocast, "cpu", torch.bfloat16)),
    "default dtype": inside(partial(default_dtype, torch.bfloat16)),
    "default device": inside(partial(torch.device, "meta")),
    "dispatch mode": inside(partial(FlopCounterMode, display=False)),
    "checkpoint": lambda: checkpoint(hsic, X.clone().requires_grad_(), Y, use_reentrant=False),
    "torch.func": lambda: torch.func.vmap(torch.func.grad_and_value(hsic))(X[None], Y[None])[1][0],
    "backward": in_a_backward_pass,
    "compile": lambda: torch.compile(hsic, fullgraph=True, backend="eager")(X, Y),
}


@pytest.mark.parametrize("call", FIRST_CALLS)
def test_the_check_passes_wherever_the_first_call_is_made(first, call):
    torch.compiler.reset()
    assert_close(FIRST_CALLS[call](), reference.hsic(X, Y), 1e-5)
    assert first.rows[:5] == [*CHECK, 12]


def test_tracing_neither_runs_the_check_nor_records_it(first, checks):
    class Loss(torch.nn.Module):
        def forward(self, x, y):
            return hsic(x, y)

    first.faults["compile"] = fail
    exported = torch.export.export(Loss(), (X.clone().requires_grad_(), Y)).module()
    assert not checks.called
    with one_warning("ptxas fatal"):
        assert_close(exported(X, Y), reference.hsic(X, Y), 1e-5)
    trust._passed.clear()
    first.faults.clear()
    assert len(make_fx(Loss())(X[:5], Y[:5]).graph.nodes) == len(make_fx(Loss())(X, Y).graph.nodes)


def test_fake_tensors_may_be_on_a_gpu_that_is_not_there(monkeypatch, checks):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    use_backend(monkeypatch, "triton", TritonBackend())
    with FakeTensorMode():
        x = torch.empty(2, 9, 3, device="cuda")
        assert hsic(x, x).shape == (2,)
    assert not checks.called


def test_threads_wait_for_one_check(first, checks):
    together = threading.Barrier(3)

    def call(_):
        together.wait()
        return float(hsic(X, Y))

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(call, range(3)))) == 1
    assert first.rows == [*CHECK, 12, 12, 12]


def test_the_check_may_wait_for_the_device_in_sync_debug_mode(monkeypatch):
    modes = [2]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(trust, "is_capturing", lambda device: False)
    monkeypatch.setattr(known_answer, "default_call", lambda *_: known_answer.Errors(modes[-1], 0))
    assert trust.passes("cuda", BACKENDS["cuda"], GPU)
    assert modes == [2, 0, 2]


@pytest.mark.parametrize("route", [nullcontext, BaseTorchFunctionMode])
def test_graph_capture_runs_no_check_and_is_not_remembered(first, monkeypatch, route):
    x = X.clone().requires_grad_()
    with monkeypatch.context() as patch, route():
        patch.setattr(trust, "is_capturing", lambda device: True)
        with pytest.warns(RuntimeWarning, match="Make one call before the capture"):
            captured = hsic(x, Y)
    assert not first.rows
    with route():
        hsic(x, Y)
    assert first.rows == [*CHECK, 12]
    expected = torch.autograd.grad(reference.hsic(x, Y), x)[0]
    assert_close(torch.autograd.grad(captured, x)[0], expected, 1e-4)
    monkeypatch.setattr(trust, "is_capturing", lambda device: True)
    hsic(X[:7], Y[:7])
    assert first.rows[-1] == 7


@pytest.mark.parametrize("route", [nullcontext, BaseTorchFunctionMode])
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_kernel_that_fails_after_the_check(first, where, cached, route):
    with route():
        assert_right() if cached else describe_backend()
        first.faults[where] = fail
        with one_warning("ptxas fatal"):
            assert_right()
        calls = len(first.rows)
        assert_right()
    assert len(first.rows) == calls
    with pytest.raises(RuntimeError, match=r"^ptxas fatal$"):
        value_and_gradients(partial(hsic, backend="triton"), (X, Y))


def test_no_back_end_reads_the_workspace_of_another(first):
    x = randn(200, 3).requires_grad_()
    with BaseTorchFunctionMode():
        value = hsic(x, x.detach().sin())
    first.faults["compile"] = fail
    with one_warning("ptxas fatal"):
        assert_right()
    expected = torch.autograd.grad(reference.hsic(x, x.detach().sin()), x)[0]
    assert_close(torch.autograd.grad(value, x)[0], expected, 1e-4)


@pytest.mark.parametrize("checked", [False, True])
def test_a_full_device_is_not_the_fault_of_the_back_end(first, checked):
    def full(*_):
        raise torch.OutOfMemoryError

    if checked:
        describe_backend()
    first.faults["forward"] = full
    with pytest.raises(torch.OutOfMemoryError):
        hsic(X, Y)
    first.faults.clear()
    assert describe_backend().startswith("triton")


def test_a_warning_that_is_made_an_error_comes_once(first):
    assert_right()
    first.faults["forward"] = fail
    with pytest.raises(RuntimeWarning):
        assert_right()
    assert_right()


def test_blocks_of_two_back_ends_are_not_mixed(first, monkeypatch):
    layers, write = list(randn(2, 200, 3)), first.gram_block
    expected = pairwise_cka(layers, None, Gaussian())
    outcomes = iter([write, fail])
    monkeypatch.setattr(first, "gram_block", lambda *a: next(outcomes)(*a))
    with one_warning("ptxas fatal"):
        assert_close(pairwise_cka(layers, None, Gaussian()), expected, 1e-5)


@pytest.mark.parametrize("route", [nullcontext, BaseTorchFunctionMode])
@pytest.mark.parametrize("method", ["bank_rebuild", "bank_enqueue", "bank_mean", "compile"])
def test_a_bank_goes_on_with_a_sum_of_one_back_end(first, monkeypatch, method, route):
    bank, twin = (GramBank(2, 3, 12, Gaussian(2.0), keep_sum=True, seed=0) for _ in range(2))
    monkeypatch.setattr(first, method, fail)
    with one_warning("ptxas fatal"), route():
        if method == "bank_rebuild":
            bank.refresh()
        assert_bank_is_right(bank, X)
        bank.enqueue(Y, random_labels(12, 2))
    twin.backend = "torch"
    twin.enqueue(Y, random_labels(12, 2))
    assert torch.equal(bank.queue, twin.queue)
    assert torch.equal(bank.mean_gram(), twin.mean_gram())


@pytest.mark.parametrize("fault", ["refuses x", "fails"])
def test_a_test_of_independence_takes_one_back_end(first, monkeypatch, fault):
    describe_backend()
    monkeypatch.setattr(first, *(("widest", 2) if fault == "refuses x" else ("gram_block", fail)))
    test = partial(independence_test, X, Y[:, :2], method="gamma")
    with one_warning("ptxas fatal") if fault == "fails" else nullcontext():
        got = test()
    assert tuple(got) == pytest.approx(tuple(test(backend="torch")), rel=1e-9)


def test_rows_that_are_too_wide_go_to_the_next_back_end(first):
    first.widest = 2
    assert_right()
    assert not first.rows
    hsic(X[:, :2], Y[:, :2])
    assert first.rows[-1] == 12


@pytest.fixture
def card(monkeypatch):
    """A GPU on which Triton passes the probe and the check."""
    card = mock.Mock(major=8, minor=9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(BACKENDS["cuda"], "obstacle", lambda device: "left out")
    monkeypatch.setattr(trust, "passes", lambda *_: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    pytest.importorskip("triton")
    use_backend(monkeypatch, "triton", TritonBackend())
    card.probe = mock.Mock()
    monkeypatch.setattr(triton, "_host", lambda name: card.probe)
    return card


def test_who_gets_triton(card):
    assert choose("auto", GPU, width=WIDEST) == "triton"
    assert choose("auto", GPU, width=WIDEST + 1) == "torch"
    assert look_up(89, LARGE) == look_up(86, LARGE)
    with pytest.raises(RuntimeError, match="NVIDIA GPUs, and the input is on cpu"):
        choose("triton", torch.device("cpu"))
    for capability in 80, 90, 100, 103, 110, 120:
        card.major, card.minor = divmod(capability, 10)
        assert choose("auto", GPU) == ("torch" if capability in (100, 103, 110) else "triton")
        assert choose("triton", GPU) == "triton"
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"), mock.patch.dict(BACKENDS):
        BACKENDS["triton"] = TritonBackend()
        assert choose("auto", GPU) == "torch"  # Never the interpreter.
    card.major, card.minor = 7, 5
    assert choose("auto", GPU) == "torch"
    with pytest.raises(RuntimeError, match=r"capability 8\.0 or later, and cuda has 7\.5"):
        choose("triton", GPU)


@pytest.mark.parametrize(
    ("step", "lack"), [("build_driver", r"Python\.h"), ("assemble", r"capability 8\.9")]
)
def test_triton_is_probed_once(card, step, lack):
    getattr(card.probe, step).side_effect = fail
    with one_warning(f"cannot use Triton: .*{lack}.*ptxas fatal"):
        assert choose("auto", GPU) == choose("auto", GPU) == "torch"
    with pytest.raises(RuntimeError, match=f"cannot run: .*{lack}"):
        choose("triton", GPU)
    assert card.probe.build_driver.call_count == 1


def test_the_probe_asks_the_real_assembler():
    """In another process, because this one's Triton may be the interpreter."""
    pytest.importorskip("triton")
    script = (
        "import probe; probe.assemble(89)\n"
        "try: probe.assemble(199)\n"
        "except Exception as error: print(error)"
    )
    done = run_python("-c", script, cwd=os.path.dirname(triton.__file__))
    assert done.stdout.startswith("PTXAS error")
    assert "sm_199" in done.stdout
