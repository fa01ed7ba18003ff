"""Speed against the paper's formulation, and peak memory. Run with `pytest benchmarks`.

A missed target is reported, not failed: timings depend on the machine and on what else it runs.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from condi import paper, timing
from hsic_kernels import Gaussian, conditional_hsic

Report = Callable[[str], None]

# (classes, n, d), and the speed-up that it is to reach.
SPEEDUPS = {(1, 512, 512): 6, (100, 256, 128): 25}
MOST_MEBIBYTES = 256


@pytest.mark.parametrize("shape", SPEEDUPS, ids=str)
def test_speed(benchmark: BenchmarkFixture, report: Report, shape: tuple[int, int, int]) -> None:
    q, bank, sigma = timing.random_features(*shape)
    q.requires_grad_()
    fused = partial(conditional_hsic, bank=bank, kernel=Gaussian(sigma))
    plain = partial(paper.conditional_hsic, bank=bank, sigma=sigma)
    for got, expected in zip(
        *(timing.value_and_gradient(f, q) for f in (fused, plain)), strict=True
    ):
        assert (got - expected).norm() < 1e-4 * expected.norm()

    found = timing.compare(q, bank, sigma, rounds=21)
    benchmark.extra_info.update(found._asdict())
    benchmark(timing.value_and_gradient, fused, q)
    report(
        f"{shape}: {found.fused_seconds * 1e3:.2f} ms, the paper's {found.paper_seconds * 1e3:.1f}"
        f" ms, {found.speedup:.1f} times. Target {SPEEDUPS[shape]}: "
        + ("met" if found.speedup >= SPEEDUPS[shape] else "MISSED")
    )


def test_memory(report: Report) -> None:
    script = Path(__file__).with_name("peak_memory.py")
    peak = float(subprocess.check_output([sys.executable, script]))
    assert peak > 0
    verdict = "met" if peak < MOST_MEBIBYTES else "MISSED"
    report(
        f"n = 50,000, d = 16: {peak:.0f} MiB beyond the inputs. Target {MOST_MEBIBYTES}: {verdict}"
    )
