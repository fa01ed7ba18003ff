"""Speed beside the baselines and the machine's limit.

A wrong number fails. A slow one does not: timings depend on the machine and on what else it
runs. Each test's `extra_info` is what benchmarks/report.py reads.
"""

from collections.abc import Callable
from functools import partial
from statistics import median

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks import cases, clock, contenders, peak
from benchmarks.cases import Case
from benchmarks.contenders import OURS
from condi.reporting import timing


def _groups(config: pytest.Config) -> dict[str, list[Case]]:
    return cases.groups(config.getoption("wide"), config.getoption("features"))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    every = (case for group in _groups(metafunc.config).values() for case in group)
    ids = {case: f"{case}{' target' * (case in cases.TARGETS)}" for case in every}
    metafunc.parametrize("case", ids, ids=ids.values())


@pytest.fixture(scope="session")
def limits(
    device: torch.device, tmp_path_factory: pytest.TempPathFactory, pytestconfig: pytest.Config
) -> dict[str, peak.Work]:
    found = {"matmul": peak.matrix_product(device)}
    if device.type == "cpu":
        found["peak"] = peak.multiply_adds(
            tmp_path_factory.mktemp("peak"), pytestconfig.getoption("avx2")
        )
    return found


def _on_one_thread(call: Callable[[], object]) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        call()
    finally:
        torch.set_num_threads(threads)


def test_speed(
    benchmark: BenchmarkFixture,
    request: pytest.FixtureRequest,
    case: Case,
    device: torch.device,
    rounds: int,
) -> None:
    calls, errors = contenders.checked(case, device)
    limits = request.getfixturevalue("limits") if case in cases.TARGETS else {}
    others = {name: work.run for name, work in limits.items()}
    if case in cases.LARGE and device.type == "cpu" and torch.get_num_threads() > 1:
        others["one thread"] = partial(_on_one_thread, calls[OURS])
        others["peak, one thread"] = partial(_on_one_thread, others["peak"])
    functions = calls | others
    # Only the targets' ratios need to be known closely.
    rounds = rounds if limits else min(rounds, 3)
    seconds = dict(
        zip(functions, clock.interleave([*functions.values()], rounds, device), strict=True)
    )
    times = {name: timing.ratio(each, seconds[OURS]) for name, each in seconds.items()}
    benchmark.extra_info.update(
        case=list(case),
        groups={k: v.index(case) for k, v in _groups(request.config).items() if case in v},
        seconds={name: median(each) for name, each in seconds.items()},
        times=times,
        errors=errors,
        rates={name: work.operations / median(seconds[name]) for name, work in limits.items()},
        shares={k: times[k] * case.operations / work.operations for k, work in limits.items()},
    )
    benchmark.pedantic(clock.waiting(calls[OURS], device), rounds=5, warmup_rounds=1)
