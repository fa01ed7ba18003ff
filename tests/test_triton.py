"""What the Triton back end must do beyond the shared suite, as far as a CPU can show it."""

import copy
import math
import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import hard_inputs
import numpy as np
import pytest
import torch
from conftest import VARIANTS
from helpers import (
    KERNELS,
    assert_bank_is_right,
    assert_close,
    assert_matches_reference,
    randn,
    random_labels,
    run_forward,
    use_backend,
    value_and_gradients,
)
from remote import Remote

from hsic_kernels import (
    IMQ,
    Gaussian,
    GramBank,
    Linear,
    cka,
    conditional_hsic,
    gram,
    hsic,
    reference,
)
from hsic_kernels.backends import BACKENDS, base, choose
from hsic_kernels.backends.triton import TritonBackend
from hsic_kernels.backends.triton.settings import LARGE, TABLE, Tiling, look_up
from hsic_kernels.bank import labels as label_checks
from hsic_kernels.core import private
from hsic_kernels.core.estimators import Estimator
from hsic_kernels.core.fixed_point import Bank
from hsic_kernels.core.spec import Inputs, Spec
from hsic_kernels.engine import blocks
from hsic_kernels.engine.plan import Plan

if "triton" not in VARIANTS:
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

import interpreter
from interpreter import products

from hsic_kernels.backends.triton import launch

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture
def use(monkeypatch):
    """Sets the back end's settings: those that suit the interpreter, with these changes."""

    def use(**changes):
        backend = TritonBackend(lambda *size: replace(interpreter.quick(*size), **changes))
        use_backend(monkeypatch, "triton", backend)

    return use


@pytest.fixture
def rounding(use):
    """Tensor cores that truncate, in sums as long as the longest of any shipped setting."""
    shipped = [settings.split for sizes in TABLE.values() for settings in sizes]
    depth = max(tiling.depth for pair in shipped for tiling in pair)
    cols = max(pair.backward.cols for pair in shipped)
    use(**products(Tiling(128, 128, 2, depth), Tiling(128, cols, 2, depth, chunk=32)))
    with interpreter.tensor_cores():
        yield


@pytest.mark.usefixtures("rounding")
@pytest.mark.parametrize("kernel", ["gaussian", "imq", "linear"])
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_the_split_product_meets_the_contract(case, kernel):
    x, y, sigma = hard_inputs.pair(case, 120, 32, dependence=0)
    assert_matches_reference("hsic", (x, y), "triton", [True, False], kernel=KERNELS[kernel](sigma))


@pytest.mark.usefixtures("rounding")
@pytest.mark.parametrize("kernel", ["gaussian", "linear"])
@pytest.mark.parametrize("noise", [1, 3e-2])
def test_the_split_product_serves_cka(noise, kernel):
    x = randn(120, 32)
    y = x + noise * randn(120, 32, seed=1)
    assert_matches_reference("cka", (x, y), "triton", kernel=KERNELS[kernel](8.0), unbiased=True)


def test_long_rows_do_not_pile_up_truncation(use):
    # Two groups make the products large and of one sign.
    x = randn(16, 8192) + 1.5 * randn(8192, seed=1) * (torch.arange(16) % 2)[:, None]
    use(**products(Tiling(16, 16, 2, look_up(90, 16).split.forward.depth), Tiling(16, 16, 2)))
    with interpreter.tensor_cores():
        assert_close(gram(x, Linear(), backend="triton"), reference.gram(x, Linear()), 1e-6)
    # Left to the tensor cores, the same sum misses the contract even where its inputs are exact.
    halves = x.half().numpy()
    inside = interpreter.tensor_core_product(halves, halves.T, np.zeros((16, 16)))
    exact = reference.gram(x.half(), Linear())
    assert (torch.from_numpy(inside) - exact).norm() > 1e-5 * exact.norm()


def spy_on_launches(monkeypatch, really=True):
    launches, run = [], launch.run

    def spy(kernel, programs, tiling, *arguments):
        launches.append((kernel.__name__, programs, arguments))
        if really:
            run(kernel, programs, tiling, *arguments)

    monkeypatch.setattr(launch, "run", spy)
    return launches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", [*hard_inputs.TRAPS, hard_inputs.far_clusters])
@pytest.mark.parametrize("backend", ["triton"])
def test_usual_inputs_stay_on_the_tensor_cores(backend, monkeypatch, case, dtype):
    launches = spy_on_launches(monkeypatch)
    x, y, sigma = hard_inputs.pair(case, 100, 40, dependence=0)
    hsic(x.to(dtype).requires_grad_(), y.to(dtype), Gaussian(sigma), backend=backend)
    _, _, flags, needs_float64, *_ = {name: arguments for name, _, arguments in launches}["collect"]
    assert flags.tolist()[1:3] == [0, 1]  # No program summed exactly, and the value is trusted.
    assert needs_float64[0] == 0


SHIPPED = list(
    dict.fromkeys(p for both in TABLE.values() for s in both for p in (s.single, s.split))
)


@pytest.mark.parametrize("tilings", SHIPPED)
@pytest.mark.parametrize("backend", ["triton"])
def test_shipped_tiles_stay_in_bounds_in_any_order(backend, use, tilings):
    use(single=tilings, split=tilings)
    x, y, sigma = hard_inputs.pair(hard_inputs.wild_duplicates, 131, 67)
    dtype = torch.bfloat16 if tilings.forward.halves == 1 else torch.float32
    inputs = x.to(dtype), y[:, :6].view(-1, 2, 3).transpose(0, 1).to(dtype)
    with interpreter.strictly():
        assert_matches_reference(
            "conditional_hsic", inputs, backend, [True, False], kernel=Gaussian(sigma)
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_other_shipped_kernels_stay_in_bounds(monkeypatch, dtype):
    use_backend(monkeypatch, "triton", TritonBackend())
    x, bank = randn(35, 5, dtype=dtype), randn(2, 35, 3, seed=1, dtype=dtype)
    with interpreter.strictly():
        assert_matches_reference("conditional_hsic", (x, bank), "triton", [True, False])
        assert_matches_reference("gram", (x,), "triton", kernel=Linear(), centered=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cka_and_blocks_stay_in_bounds(monkeypatch, dtype):
    use_backend(monkeypatch, "triton", TritonBackend())
    x, y = randn(70, 3, dtype=dtype), randn(70, 2, seed=1, dtype=dtype)
    with interpreter.strictly():
        assert_matches_reference("cka", (x[:19], y[:19]), "triton", unbiased=True)
        operand = blocks.GramBlocks(x[None], Linear.spec, None, "triton")
        parts = blocks.spans(70, 64)
        whole = torch.cat([operand.strip(rows, parts) for rows in parts])
    assert_close(Estimator.of(70).centre(whole), reference.gram(x, Linear(), centered=True), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_bank_stays_in_bounds_in_any_order(monkeypatch, dtype):
    use_backend(monkeypatch, "triton", TritonBackend())
    monkeypatch.setattr(label_checks, "check", mock.Mock())
    bank = GramBank(2, 33, 35 if dtype == torch.float32 else 3, IMQ(6.0), keep_sum=True, seed=0).to(
        dtype
    )
    twin, rows, labels = copy.deepcopy(bank), randn(18, 33, seed=1), random_labels(18, 2)
    rows[4, 32], bank.cursor[0], twin.cursor[0] = torch.inf, 33, 33
    twin.enqueue(rows, labels)
    with interpreter.strictly():
        bank.backend = "triton"
        for batch in labels + 1, labels, labels - 1:
            bank.enqueue(rows, batch)
        assert_bank_is_right(bank, randn(2, bank.queue.shape[1] - 1, 3, seed=2))
    assert torch.equal(bank.queue, twin.queue)


TINY = products(Tiling(16, 16, 2, 16), Tiling(32, 16, 2, 16, chunk=16))


@pytest.mark.parametrize("programs", [1, 12, 60])
@pytest.mark.parametrize("budget", [0, 1 << 20])
@pytest.mark.parametrize("backend", ["triton"])
def test_work_is_split_over_classes_outputs_and_columns(backend, use, budget, programs):
    use(**TINY, programs=programs, budget=budget)
    q, bank = randn(2, 20, 16), randn(5, 20, 3, seed=1)
    with interpreter.strictly():
        for needs in [True, False], [True, True]:
            assert_matches_reference("conditional_hsic", (q, bank), backend, needs, kernel=IMQ(4.0))
        assert_matches_reference("hsic", (q[0], bank), backend, [True, False], kernel=IMQ(4.0))


@pytest.mark.parametrize("n", [120, 135])
def test_shifts_that_do_not_fit_the_budget_take_more_launches(use, monkeypatch, n):
    use(**products(Tiling(16, 16, 2, 16), Tiling(256, 256, 2, 16, chunk=16)), budget=0)
    launches = spy_on_launches(monkeypatch)
    x, y = randn(2, n, 2)
    with interpreter.strictly():
        assert_matches_reference("hsic", (x, x * y), "triton", kernel=IMQ(1.0), unbiased=n > 128)
    assert [name for name, *_ in launches].count("sum_tiles") == 2


def test_the_exact_route_needs_no_kept_records(use):
    use(budget=0)
    x, y = randn(2, 60)
    x = x - x.mean()
    y = y - (x @ y / (x @ x) - 1e-4) * x
    with interpreter.strictly():
        inputs = x, y.repeat(2, 1)[..., None]
        assert_matches_reference("conditional_hsic", inputs, "triton", kernel=Gaussian(100.0))


@pytest.mark.parametrize(
    ("function", "classes", "n", "d"),
    [(hsic, 1, 64, 128), (hsic, 1, 512, 512), (conditional_hsic, 100, 256, 128)],
)
def test_training_sizes_take_six_launches(monkeypatch, function, classes, n, d):
    use_backend(monkeypatch, "triton", TritonBackend())
    launches = spy_on_launches(monkeypatch, really=False)
    x, y = torch.empty(n, d), torch.empty(classes, n, d)
    value_and_gradients(lambda *x: function(*x, Gaussian(1.0), backend="triton"), (x, y))
    programs = {name: count for name, count, _ in launches}
    assert len(launches) == 6
    # A program for each tile, or for each of an H100's 132 processors.
    assert programs["pull"] >= min((n // 128) ** 2, 132)
    assert programs["sum_tiles"] >= min(classes * (n // 64) ** 2 // 2, 132)


def on_meta(mode, n, d, dtype, sigma):
    """Forward and backward on tensors that have no values, so reading one back would raise."""
    x, alone = torch.empty(1, n, d, dtype=dtype, device="meta"), "gram" in mode
    inputs = Inputs(x, None, sigma, None) if alone else Inputs(x, x, sigma, sigma)
    needs = True, not alone, torch.is_tensor(sigma), torch.is_tensor(sigma) and not alone
    plan = Plan(Spec(mode, Gaussian.spec, Gaussian.spec, False, "triton"), inputs, needs)
    output, workspace, *_ = run_forward(plan, inputs)
    plan.backward(inputs, workspace, output)
    return x


@pytest.fixture
def on_any_device(monkeypatch):
    use_backend(monkeypatch, "triton", TritonBackend())
    monkeypatch.setattr(BACKENDS["triton"], "obstacle", lambda device: None)


@pytest.mark.usefixtures("on_any_device")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_nothing_is_read_back_from_the_device(monkeypatch, dtype):
    monkeypatch.setattr(launch, "run", mock.Mock())
    for mode in "paired", "cka", "centered_gram":
        for sigma in 2.0, torch.empty(1, device="meta"), None:
            x = on_meta(mode, 5000, 5, dtype, sigma)[:, :100]
    backend, labels = BACKENDS["triton"], x.new_empty(100, dtype=torch.int64)
    bank = Bank(x, labels.new_empty(100, 100, 4), IMQ.spec, 1.0)
    backend.bank_rebuild(bank)
    backend.bank_enqueue(bank, labels[:1], x[0], labels)
    backend.bank_mean(bank, x.new_empty(100, 100, dtype=torch.float64))
    assert launch.run.call_count > 50


@pytest.mark.usefixtures("on_any_device")
def test_a_million_rows_allocate_under_two_gibibytes(monkeypatch):
    live, peak = {}, [0]

    def allocate(like, shape, dtype):
        tensor = like.new_empty(shape, dtype=dtype)
        live[id(tensor)] = math.prod(shape) * dtype.itemsize * (len(shape) < 3)  # Not gradients.
        weakref.finalize(tensor, live.pop, id(tensor))
        peak[0] = max(peak[0], sum(live.values()))
        return tensor

    monkeypatch.setattr(base, "allocate", allocate)
    monkeypatch.setattr(launch, "run", lambda *_: None)
    on_meta("paired", 1_000_000, 128, torch.float32, torch.empty(1, device="meta"))
    assert 1e9 < peak[0] < 2 << 30


def test_rows_too_wide_are_refused():
    x = torch.zeros(2, 1).expand(2, 16_000_001)
    with pytest.raises(ValueError, match="up to 16000000 columns, got 16000001"):
        gram(x, Linear(), backend="triton")


def test_who_gets_it(monkeypatch):
    gpu, card = torch.device("cuda"), mock.Mock(major=8, minor=9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert choose("auto", gpu) == "torch"  # Never the interpreter.
    monkeypatch.delenv("TRITON_INTERPRET")
    use_backend(monkeypatch, "triton", TritonBackend())
    assert choose("auto", gpu) == "triton"
    assert look_up(89, LARGE) == look_up(86, LARGE)
    with pytest.raises(RuntimeError, match="NVIDIA GPUs, and the input is on cpu"):
        choose("triton", torch.device("cpu"))
    card.major, card.minor = 7, 5
    assert choose("auto", gpu) == "torch"
    with pytest.raises(RuntimeError, match=r"capability 8\.0 or later, and cuda has 7\.5"):
        choose("triton", gpu)


def test_the_bridge_that_takes_the_suite_to_a_gpu(monkeypatch):
    use_backend(monkeypatch, "triton", Remote(BACKENDS["triton"], torch.device("cpu")))
    x, y = randn(9, 30).T[1:].expand(2, 29, 9), randn(2, 29, 3)
    assert_matches_reference("hsic", (x, y), "triton")
    assert_matches_reference("gram", (y,), "triton", centered=True)


def test_a_replay_passes_what_tritons_own_launch_would(monkeypatch):
    """Each pass runs both ways, on the same blocks. The interpreter's way gets tensors."""
    launches, replayed, run = spy_on_launches(monkeypatch, really=False), [], launch.Recording.run

    def both_ways(recording, like, *values):
        scratch, own = torch.zeros(recording.scratch.nbytes, dtype=torch.uint8), launch.run
        with monkeypatch.context() as patch:
            patch.setattr(base, "allocate", lambda *_: scratch)
            run(recording, like, *values)
        monkeypatch.setattr(launch, "run", lambda kernel, *_, warmup: kernel)
        launch.Replay(recording.launches)(7, (scratch, *values))
        monkeypatch.setattr(launch, "run", own)

    def launcher(kernel, programs):
        return lambda stream, arguments: replayed.append(
            (kernel.__name__, programs, arguments[:-1])
        )

    monkeypatch.setattr(launch.Recording, "run", both_ways)
    monkeypatch.setattr(private, "triton_launcher", launcher)
    x, y = randn(20, 3), randn(2, 20, 5)
    for kernel in Gaussian(), IMQ(3), Gaussian(torch.tensor(2.0)):
        for function, inputs in (
            (hsic, (x, y)),
            (cka, (x, y)),
            (conditional_hsic, (x, y)),
            (gram, [y]),
        ):
            value_and_gradients(partial(function, kernel=kernel, backend="triton"), inputs)
    GramBank(2, 3, 20, IMQ(2.0), keep_sum=True, backend="triton").enqueue(x, random_labels(20, 2))

    def addresses(item):
        if isinstance(item, tuple | list):
            return tuple(map(addresses, item))
        return item.data_ptr() if torch.is_tensor(item) else item

    assert len(launches) > 80
    assert addresses(replayed) == addresses(launches)
