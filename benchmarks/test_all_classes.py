"""The all-class loss at ImageNet's size, against the paper's formulation."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.bank import IMAGENET, PAPER_CLASSES, Step
from condi.reporting import timing
from hsic_kernels import IMQ, Gaussian, Linear

Report = Callable[[str], None]

SIGMA = (2 * IMAGENET[2]) ** 0.5
OTHERS = {
    "IMQ": (IMQ(SIGMA),),
    "linear": (Linear(),),
    "one class a step": (Gaussian(SIGMA), 1),
    "a learned bandwidth": (Gaussian(torch.nn.Parameter(torch.tensor(SIGMA))),),
    "the median rule": (Gaussian(),),
}


@pytest.fixture(scope="module")
def step() -> Step:
    return Step(*IMAGENET)


def test_all_classes(benchmark: BenchmarkFixture, report: Report, step: Step) -> None:
    step.use(Gaussian(SIGMA))
    for _ in range(100):
        step()
    assert max(step.errors()) < 1e-4

    functions = step, partial(step.paper, PAPER_CLASSES), partial(step.paper, 1)
    ours, some, one = timing.interleave(functions, rounds=21)
    every = [seconds * IMAGENET[0] / PAPER_CLASSES for seconds in some]
    benchmark(step)
    report(f"All classes of {IMAGENET}: {median(ours) * 1e3:.1f} ms a step.")
    baselines = (f"all, scaled from {PAPER_CLASSES}", every), ("one", one)
    for name, seconds in baselines:
        ratio = timing.ratio(seconds, ours)
        benchmark.extra_info[name] = ratio
        report(f"  The paper's for {name}: {median(seconds) * 1e3:.1f} ms, {ratio:.2f} times.")


@pytest.mark.parametrize("name", OTHERS)
def test_other_settings(benchmark: BenchmarkFixture, report: Report, step: Step, name: str) -> None:
    step.use(*OTHERS[name])
    rounds = 30 if step.criterion.classes_per_step or name in ("IMQ", "linear") else 3
    value, gradient = benchmark.pedantic(step, rounds=rounds, warmup_rounds=1)
    assert value > 0
    assert gradient.isfinite().all()
    report(f"  With {name}: {benchmark.stats['median'] * 1e3:.1f} ms a step.")


def test_building_and_memory(report: Report) -> None:
    command = sys.executable, "-m", "benchmarks.bank"
    seconds, peak = map(
        float, subprocess.check_output(command, cwd=Path(__file__).parents[1]).split()
    )
    assert peak > 0
    report(f"  Building it takes {seconds:.1f} s. It peaks at {peak:.0f} MiB beyond the queue.")
