"""What the Triton back end must do beyond the shared suite, as far as a CPU can show it."""

import copy
from collections import Counter, defaultdict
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
    takes_float64,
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
    independence_test,
    median_bandwidth,
    reference,
)
from hsic_kernels.backends import BACKENDS, base
from hsic_kernels.backends.triton import TritonBackend
from hsic_kernels.backends.triton.settings import TABLE, Tiling, look_up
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
from hsic_kernels.backends.triton.kernels import measure, near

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
    square = Tiling(cols, cols, 2, depth, pairs=cols)
    use(**products(square, Tiling(128, cols, 2, depth, chunk=32)))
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
    assert flags.tolist() == [0, 0]  # The value is not doubted.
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
    use(**TINY, budget=0)
    launches = spy_on_launches(monkeypatch)
    x, y = randn(2, n, 2)
    with interpreter.strictly():
        options = {"kernel": IMQ(1.0), "unbiased": n > 128}
        assert_matches_reference("hsic", (x, x * y), "triton", [False, False], **options)
    assert [name for name, *_ in launches].count("sum_tiles") == 4  # Two in each type.


@pytest.mark.parametrize("labels", [False, True])
def test_weights_that_do_not_fit_the_budget_come_in_blocks(use, monkeypatch, labels):
    use(**products(Tiling(32, 32, pairs=32), Tiling(64, 32)), budget=0)
    launches = spy_on_launches(monkeypatch)
    # Labels have so many ties that float64 takes over, and their gradient cancels across blocks.
    x = torch.eye(2)[torch.arange(100) % 3 % 2]
    x, y = x if labels else 100 * x + randn(100, 2, seed=1), x + 1e-3 * randn(100, 2)
    with interpreter.strictly():
        assert_matches_reference("hsic", (x, y), "triton", [True, False], kernel_y=IMQ(1.0))
    assert [name for name, *_ in launches].count("pull") == 6  # Three in each type.


@pytest.mark.parametrize(
    ("name", "case", "kernel"),
    [
        ("hsic", hard_inputs.ordinary, "median"),
        ("hsic", hard_inputs.far_clusters, "imq"),
        ("hsic", hard_inputs.wild_rows, "linear"),
        ("cka", hard_inputs.collapsed_with_one_wild_row, "median"),
        ("gram", hard_inputs.duplicates, "median"),
    ],
)
def test_wide_rows_are_cut_into_slices(use, monkeypatch, name, case, kernel):
    use(**TINY, programs=9)
    launches = spy_on_launches(monkeypatch)
    x, y, sigma = hard_inputs.pair(case, 19, 100)
    x[:, :40] *= 1e-3  # The slices of a row have units of their own.
    inputs, options = (x, y), {"unbiased": True}
    if name == "gram":
        inputs, options = (x,), {"centered": True}
    with interpreter.strictly(), interpreter.tensor_cores():
        needs = [True, False][: len(inputs)]
        assert_matches_reference(
            name, inputs, "triton", needs, kernel=KERNELS[kernel](sigma), **options
        )
    assert launches[1][:2] == ("measure", len(inputs) * 3 * 3)  # Three tiles of three slices.


def test_blocks_of_wide_rows_are_parts_of_one_matrix(use):
    use(**products(Tiling(128, 128), Tiling(128, 128)), programs=3)
    x, y = randn(2, 70, 200) * torch.linspace(0, 1, 200) ** randn(70, 1).exp()
    operand, parts = blocks.GramBlocks(x[None], IMQ.spec, None, "triton"), blocks.spans(70, 64)
    with interpreter.strictly():
        whole = operand.block(slice(0, 70), slice(0, 70))
        assert_close(torch.cat([operand.strip(rows, parts) for rows in parts]), whole, 1e-6)
    got, expected = (independence_test(x, y, method="gamma", backend=b) for b in ("triton", "cpp"))
    assert tuple(got) == pytest.approx(tuple(expected), rel=1e-6)


@pytest.fixture
def measured(monkeypatch):
    """Counts the steps over near pairs, and the products of a whole tile in float64."""
    counts, plain = Counter(), interpreter.BUILDER.create_dot

    def count(name, function):
        return lambda *arguments: counts.update([name]) or function(*arguments)

    def dot(a, *rest):
        counts["float64"] += a.data.dtype == np.float64
        return plain(a, *rest)

    monkeypatch.setattr(near, "_distances", count("forward", near._distances))
    monkeypatch.setattr(near, "load_runs", count("backward", near.load_runs))
    monkeypatch.setattr(interpreter.BUILDER, "create_dot", dot)
    return counts


def test_a_near_pair_takes_one_step_in_one_tile(use, measured):
    use(**products(Tiling(32, 32), Tiling(32, 32)))
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 96, 8)
    x[[5, 70]] += 1e4
    assert_matches_reference("hsic", (x, y), "triton", [True, False], kernel=IMQ(sigma))
    # It is measured in each pass, and each of its two rows loads itself and the other.
    assert +measured == {"forward": 2, "backward": 4}


def test_the_median_rule_measures_few_pairs_in_float64(use, measured):
    use(**products(Tiling(64, 64), Tiling(64, 64)))
    with interpreter.tensor_cores():
        sigma = median_bandwidth(x := randn(1, 192, 24), backend="triton")
    assert_close(sigma[0], reference.median_sigma(x[0]), 1e-12)
    assert measured["float64"] == 0
    assert 0 < measured["forward"] <= 6  # A step for each tile at the most.


def test_the_error_of_a_stored_distance_is_within_its_bound(use):
    use(**products(Tiling(16, 16, 2, look_up(90, 16).split.mean.depth), Tiling(16, 16)), programs=1)
    # Terms of one sign and of one size give truncation its worst.
    x = (1 + 0.3 * randn(16, 2048)) * torch.tensor([1.0, 0, -1, 0])[torch.arange(16) % 4, None]
    inputs = Inputs(x, None, None, None)
    plan = Plan(Spec("gram", Gaussian.spec, Gaussian.spec, False, "triton"), inputs, (False,) * 4)
    with interpreter.tensor_cores():
        stored = plan.program.context.sides[0].stored.view(run_forward(plan, inputs)[1])[0]
    norms, errors = stored[:16], stored[16:].view(16, 16) - torch.cdist(*[x.double()] * 2) ** 2
    assert 0 < (errors.abs() / (norms + norms[:, None] + 1e-9)).max() < measure.ERROR.value / 2


@pytest.mark.parametrize("d", [300, 4000])
def test_cka_of_long_bfloat16_rows_stays_on_the_tensor_cores(use, d):
    use(**products(Tiling(32, 32, depth=512), Tiling(32, 32)))
    x, y = (randn(32, 4, seed=seed) @ randn(4, d, seed=2) for seed in (0, 1))
    assert not takes_float64("cka", x.bfloat16(), (x + y).bfloat16(), Gaussian(d**0.5), "triton")


def test_the_exact_route_needs_no_kept_records(use):
    use(budget=0)
    x, y = randn(2, 60)
    x = x - x.mean()
    y = y - (x @ y / (x @ x) - 1e-4) * x
    with interpreter.strictly():
        inputs = x, y.repeat(2, 1)[..., None]
        assert_matches_reference("conditional_hsic", inputs, "triton", kernel=Gaussian(100.0))


def programs_of(mode, classes, n, d, sigma, dtype=torch.float32):
    """The program of a call with one gradient, and the programs of each launch of each kernel."""
    x, y = (torch.empty(members, n, d, dtype=dtype, device="meta") for members in (1, classes))
    spec = Spec(mode, Gaussian.spec, Gaussian.spec, False, "triton")
    program = Plan(spec, Inputs(x, y, sigma, sigma), (True, False, False, False)).program
    found = defaultdict(list)
    for each in program.forward_pass.launches + program.backward_pass.launches:
        found[each.kernel.__name__].append(each.programs)
    return program, found


@pytest.mark.usefixtures("on_any_device")
@pytest.mark.parametrize(
    ("classes", "n", "d", "given", "default"),
    [(1, 64, 128, 9, 14), (1, 512, 512, 10, 15), (100, 256, 128, 9, 15), (1, 4096, 256, 10, 16)],
)
def test_the_launches_of_training_sizes(classes, n, d, given, default):
    for sigma, expected in (1.0, given), (None, default):
        _, programs = programs_of("class_mean", classes, n, d, sigma)
        assert sum(map(len, programs.values())) == expected
        # A program for each tile, or for each of an H100's 132 processors.
        assert programs["pull"][0] >= min(n * d // 128**2, 128)
        assert programs["sum_tiles"][0] >= min(classes * (n // 64) ** 2 // 2, 132)


@pytest.mark.usefixtures("on_any_device")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "d"), [(64, 100_000), (256, 30_000), (512, 1_000_000)])
def test_wide_rows_fill_the_chip(n, d, dtype):
    _, programs = programs_of("cka", 1, n, d, None, dtype)
    packing = ["pack"] * (dtype != torch.float64)
    for name in *packing, "measure", "select", "pull", "add_through_sigma":
        assert min(programs[name]) >= 132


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
def test_a_million_rows_allocate_under_two_gibibytes():
    program, _ = programs_of("paired", 1, 1_000_000, 128, None)
    scratch = max(each.scratch.nbytes for each in (program.forward_pass, program.backward_pass))
    assert 1e9 < program.workspace_bytes + scratch < 2 << 30


def test_rows_too_wide_are_refused():
    x = torch.zeros(2, 1).expand(2, 16_000_001)
    with pytest.raises(ValueError, match="up to 16000000 columns, got 16000001"):
        gram(x, Linear(), backend="triton")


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
        launch.Replay(recording.launches, recording.device)(7, (scratch, *values))
        monkeypatch.setattr(launch, "run", own)

    def launcher(kernel, programs):
        return lambda stream, arguments: replayed.append(
            (kernel.__name__, programs, arguments[:-1])
        )

    monkeypatch.setattr(launch, "COMPILED", {})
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
