"""What the shared suite does not show of csrc/cuda. It runs on the stand-in, from .ci/cuda."""

import re
from functools import partial
from pathlib import Path

import emulated
import hard_inputs
import pytest
import torch
from helpers import (
    KERNELS,
    assert_close,
    assert_matches_reference,
    randn,
    random_labels,
    use_backend,
    value_and_gradients,
)

from benchmarks.gpu.tour import tour
from hsic_kernels import (
    IMQ,
    Gaussian,
    GramBank,
    conditional_hsic,
    hsic,
    median_bandwidth,
    reference,
)
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.native import cuda
from hsic_kernels.core.spec import Inputs, Spec
from hsic_kernels.engine.plan import Plan

if not emulated.PATH:
    pytest.skip("needs the stand-in that .ci/cuda builds", allow_module_level=True)

ROOT, CPU = Path(__file__).parents[1], torch.device("cpu")
BARRIERS = [
    f"csrc/cuda/{path.name}:{number}"
    for path in sorted(ROOT.glob("csrc/cuda/*"))
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
    if "__syncthreads" in line
]


@pytest.fixture
def controls():
    library = emulated.controls()
    library.seed(1)
    yield library
    library.remove_barrier(b"")
    library.fail_after(-1)


def use(monkeypatch, **resources):
    use_backend(monkeypatch, "cuda", emulated.Emulated(**resources))


def test_the_tour_meets_every_barrier(controls, monkeypatch):
    use(monkeypatch, blocks=1)
    controls.barriers()
    tour(CPU, "cuda")
    assert set(controls.barriers().decode().split()) == set(BARRIERS)


@pytest.mark.parametrize("site", BARRIERS)
def test_a_removed_barrier_is_caught(controls, monkeypatch, site):
    use(monkeypatch, blocks=1)
    controls.remove_barrier(site.encode())
    with pytest.raises((ArithmeticError, RuntimeError), match=r"is off by|threads diverged"):
        tour(CPU, "cuda")


def launches(controls, function):
    """How many there are, and how many of them leave at once."""
    before = controls.calls(), controls.idle_launches()
    function()
    return controls.calls() - before[0], controls.idle_launches() - before[1]


@pytest.mark.parametrize("kernel", ["gaussian", "imq", "linear"])
@pytest.mark.parametrize(
    "case", [*hard_inputs.TRAPS, hard_inputs.far_clusters, hard_inputs.duplicates]
)
def test_float32_does_the_work(controls, case, kernel):
    """Otherwise float64 could hide any fault of float32 that ends in a doubt."""
    x, y, sigma = hard_inputs.pair(case, 70, 20)
    arguments = "hsic", (x, y), "cuda", [True, False]
    assert launches(
        controls, lambda: assert_matches_reference(*arguments, kernel=KERNELS[kernel](sigma))
    ) == (10, 4)


def work_of(x, y, function="hsic", **options):
    """The launches of a forward and a backward pass, which must meet the contract."""
    arguments = function, (x, y), "cuda", [True, False]
    return emulated.launches_of(lambda: assert_matches_reference(*arguments, **options))


def total(found, what, *jobs):
    return sum(getattr(one, what) for one in found if one.job.startswith(jobs or ""))


def test_the_median_rule_adds_no_product_and_measures_few_pairs_in_float64():
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 200, 48)
    given, default = work_of(x, y, kernel=Gaussian(sigma)), work_of(x, y)
    assert (len(given), len(default)) == (10, 15)
    assert total(default, "products32") == total(given, "products32")
    assert total(default, "products64") == 0
    assert 2 <= total(default, "differences64", "Refine") / 48 <= 20  # Of 39,800 pairs.
    assert total(default, "differences64", "Pull") == 2 * 48  # The two rows of the median pair.


def test_without_a_store_the_median_rule_costs_one_more_product(monkeypatch):
    use(monkeypatch, budget=0)
    x, y, _ = hard_inputs.pair(hard_inputs.ordinary, 70, 16)
    found = work_of(x, y)
    assert total(found, "products32", "Measure") == total(found, "products32", "Sum") > 0
    assert total(found, "products64") == 0


@pytest.mark.parametrize("noise", [0, 1e-7, 1e-5])
def test_many_blocks_select_among_many_candidates(monkeypatch, noise):
    use(monkeypatch, blocks=5)
    x = torch.eye(6)[torch.arange(90) % 6] + noise * randn(90, 6)
    results = []
    rule = partial(median_bandwidth, backend="cuda")
    found = emulated.launches_of(lambda: results.extend(value_and_gradients(rule, [x[None]])))
    assert [one.blocks for one in found if one.job in ("Narrow", "Select")] == [5] * 5
    sigma, (slope,) = value_and_gradients(lambda t: reference.median_sigma(t)[None], [x.double()])
    assert_close(results[0], sigma, 1e-12)
    assert_close(results[1][0][0], slope, 1e-6)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.float64, 64)])
def test_a_few_near_pairs_cost_a_few_pairs(dtype, bits):
    # Three far rows are close together. Two are in one tile of the diagonal, which has both orders.
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 200, 64)
    x[[70, 71, 150]] += 1e4
    found = work_of(x.to(dtype), y.to(dtype), kernel=IMQ(sigma))
    assert total(found, f"differences{bits}", "Sum", "Measure") == 4 * 64
    assert total(found, f"differences{bits}", "Pull") == 6 * 64
    assert total(found, f"differences{96 - bits}") == total(found, f"products{96 - bits}") == 0


@pytest.mark.parametrize("by_median", [False, True])
def test_ten_tight_classes_cost_a_tenth_of_the_pairs(by_median):
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 192, 64)
    x = x + 100 * randn(10, 64, seed=1)[random_labels(192, 10)]
    found = work_of(x, y, kernel=Gaussian(None if by_median else sigma), kernel_y=Gaussian(sigma))
    six_tiles, matrix = 6 * 64 * 64 * 64, 192 * 192 * 64
    assert 0.05 < total(found, "differences32", "Sum", "Measure") / six_tiles < 0.11
    assert total(found, "differences32", "Pull") / matrix < 0.11
    assert total(found, "products64") == 0


def test_tiles_of_near_pairs_among_others():
    # Sorted rows: the second strip is one far cluster, and the fourth has a few more of its rows.
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 300, 6)
    x[[*range(64, 128), 200, 201]] += 1e4
    found = work_of(x, y, kernel=IMQ(sigma))
    assert total(found, "differences32", "Pull") == (64 * 64 + 2 * 2 * 64 + 2) * 64
    assert total(found, "products64") == 0


@pytest.mark.parametrize("is_doubted", [False, True])
def test_wide_rows_fill_the_chip(monkeypatch, is_doubted):
    use(monkeypatch, blocks=8, columns=32)
    x, noise = randn(2, 20, 600)
    y = x + (0.1 if is_doubted else 1) * noise
    found = work_of(x, y, "cka" if is_doubted else "hsic", kernel=Gaussian())
    assert (total(found, "products64") > 0) == is_doubted
    # One tile has all pairs. These are the launches that read the rows.
    reading = [one for one in found if one.job == "Prepare" or any(one[2:])]
    assert {one.job.split("<")[0] for one in reading} == {"Prepare", "Measure", "Refine", "Pull"}
    assert min(one.blocks for one in reading) >= 8


def test_float64_multiplies_and_keeps_its_tiles():
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 96, 32)
    found = work_of(x.double(), y.double(), kernel=Gaussian(sigma))
    assert total(found, "products64", "Measure") == 2 * 6 * 32 * 32 * 32
    assert total(found, "products64", "Pull") == 96 * 96 * 32
    assert total(found, "products64", "Sum", "Weigh") == total(found, "differences64") == 0


def test_a_doubted_call_multiplies():
    x, noise = randn(2, 96, 32)
    found = work_of(x, x + noise / 100, "cka", kernel=Gaussian(8.0))
    assert total(found, "products64", "Sum") == 2 * 6 * 32 * 32 * 32
    assert total(found, "products64", "Pull") == 96 * 96 * 32
    assert total(found, "differences64") == 0


@pytest.mark.parametrize("kernel", ["gaussian", "median"])
@pytest.mark.parametrize(("budget", "is_kept"), [(100_000, True), (30_000, False)])
def test_the_backward_pass_keeps_its_tiles_while_they_fit(monkeypatch, budget, is_kept, kernel):
    use(monkeypatch, budget=budget)
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 100, 4)
    found = work_of(x, y, kernel=KERNELS[kernel](sigma))
    assert (total(found, "products32", "Weigh") == 0) == is_kept


def test_many_rows_and_many_classes_in_one_block(monkeypatch):
    use(monkeypatch, blocks=1)
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 600, 2)
    assert_matches_reference("hsic", (x, y), "cuda", [True, False], kernel=Gaussian(sigma))
    q, bank = randn(10, 9, 3), randn(19, 9, 2, seed=1)
    assert_matches_reference("conditional_hsic", (q, bank), "cuda", kernel=Gaussian(2.0))


def test_every_status_is_checked(controls):
    def work():
        bank = GramBank(1, 2, 3, Gaussian(1.0), keep_sum=True, seed=0, backend="cuda")
        bank.enqueue(randn(2, 2), torch.zeros(2, dtype=torch.int64))
        value_and_gradients(
            lambda x: bank.hsic(x) + hsic(x, x, IMQ(1.0), Gaussian(), backend="cuda"), [randn(3, 1)]
        )

    count, _ = launches(controls, work)
    assert controls.last_stream() == emulated.STREAM
    assert count > 30
    for failing in range(count):
        controls.fail_after(failing)
        with pytest.raises(RuntimeError, match=re.escape("the stand-in refused (injected)")):
            work()


@pytest.mark.parametrize(
    ("classes", "n", "d", "mebibytes"),
    [(1, 256, 128, 4), (1, 8192, 256, 180), (1000, 512, 512, 180), (1, 1_000_000, 128, 1200)],
)
def test_scratch_is_bounded(classes, n, d, mebibytes):
    x, spec = (
        torch.zeros(()).expand(classes, n, d),
        Spec("class_mean", IMQ.spec, IMQ.spec, False, "cuda"),
    )
    program = Plan(spec, Inputs(x[0], x, 1.0, 1.0), (True, False, False, False)).program
    assert max(program.scratch_bytes) < mebibytes << 20


def test_the_median_rule_keeps_no_float64_copy_of_wide_rows():
    x = torch.zeros(()).expand(512, 1_000_000)
    spec = Spec("paired", Gaussian.spec, Gaussian.spec, False, "cuda")
    program = Plan(spec, Inputs(x, x, None, None), (True, False, False, False)).program
    assert program.workspace_bytes < 32 << 20
    assert program.scratch_bytes[1] < 1.01 * 4 * x.numel()  # The packed rows.


@pytest.mark.parametrize("resources", [{"budget": -1}, {"blocks": 0}, {"columns": 1040}])
def test_resources_are_checked(resources):
    with pytest.raises(ValueError, match=f"expected .*{next(iter(resources))}"):
        emulated.Emulated(**resources)


def test_pointers_are_checked():
    x, y = randn(20, 3).requires_grad_(), randn(2, 20, 3)
    loss = conditional_hsic(x, y, Gaussian(1.0), backend="cuda")
    y.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no storage"):
        loss.backward()
    with pytest.raises(ValueError, match="expected a tensor on a GPU, got one on cpu"):
        cuda.CudaBackend.index_of(BACKENDS["cuda"], CPU)
    unaligned = torch.frombuffer(bytearray(241), dtype=torch.float32, offset=1).view(20, 3)
    unaligned.copy_(x.detach())
    assert torch.equal(hsic(unaligned, x, backend="cuda"), hsic(x, x, backend="cuda"))
