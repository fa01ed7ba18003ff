"""What the shared suite does not show of csrc/cuda. It runs on the stand-in, from .ci/cuda."""

import re
from pathlib import Path

import emulated
import hard_inputs
import pytest
import torch
from helpers import KERNELS, assert_matches_reference, randn, use_backend, value_and_gradients

from benchmarks.gpu.tour import tour
from hsic_kernels import IMQ, Gaussian, GramBank, conditional_hsic, hsic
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


def test_direct_tiles_among_others(controls):
    # Far rows that are close together lie in the second and the fourth of five strips.
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, 300, 6)
    x[[70, 71, 200]] += 1e4
    inputs = "hsic", (x, y), "cuda", [True, False]
    found = launches(controls, lambda: assert_matches_reference(*inputs, kernel=IMQ(sigma)))
    assert found == (10, 4)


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
