"""`python -m benchmarks.gpu`, rehearsed on the CPU with a mock of torch.cuda."""

import json
import os
import re
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from conftest import VARIANTS
from helpers import assert_close, assert_same_loss, randn, run_python

from benchmarks import baselines
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import exact, machine, plans, plugin, report, sanitizer, suite, targets
from benchmarks.gpu.device import Device
from benchmarks.gpu.measurements import Bench, changed_settings
from benchmarks.gpu.plans import JOBS, Job
from benchmarks.gpu.processes import ROOT, Process, Workers
from benchmarks.gpu.results import FOLDER, Results, has_error, path_for
from benchmarks.gpu.schedule import Schedule
from benchmarks.gpu.worker import answer
from hsic_kernels import Gaussian, reference
from hsic_kernels.backends import BACKENDS, trust
from hsic_kernels.backends.native.cpu import CppProgram
from hsic_kernels.backends.triton.settings import look_up
from hsic_kernels.core import bandwidth

pytestmark = pytest.mark.usefixtures("one_thread")
RUN = dict.fromkeys(["card", "torch", "triton", "cuda", "driver", "python", "source"], "1")
SMALL = plans.case(1, 12, 3)


def later(seconds=600):
    return time.monotonic() + seconds


@pytest.fixture
def device():
    return Device("cpu")


@pytest.fixture
def results(tmp_path):
    results = Results(tmp_path / "results.json")
    results.begin(RUN)
    results.save = lambda: None  # Hundreds of times would take seconds.
    return results


@pytest.mark.slow
def test_the_command_and_a_second_run(tmp_path):
    out = tmp_path / "results.json"
    options = "--stages", "smoke", "--contenders", "torch", "--out", out
    for _ in range(2):
        done = run_python("-m", "benchmarks.gpu", "--rehearse", "--no-build", *options, cwd=ROOT)
    stored = json.loads(out.read_bytes())
    assert [run["torch"] for run in stored["runs"]] == [torch.__version__] * 2
    assert [record["run"] for record in stored["records"].values()] == [0] * 6
    assert all(record["gradient_error"] < 1e-2 for record in stored["records"].values())
    assert "smoke     13 left, 6 passed" in done.stdout
    assert [target["met"] for target in stored["targets"]] == [None] * 7


def test_it_starts_without_any_package():
    assert "--stages" in run_python("-S", "-m", "benchmarks.gpu", "--help", cwd=ROOT).stdout


def test_where_results_go(results, capsys):
    assert path_for("NVIDIA H100 80GB HBM3") == FOLDER / "nvidia-h100-80gb-hbm3.json"
    with pytest.raises(SystemExit):
        command.main(["--rehearse", "--out", str(FOLDER / ".." / "results" / "mine.json")])
    assert "give a rehearsal another --out" in capsys.readouterr().err
    with pytest.raises(ValueError, match="another card"):
        results.begin(RUN | {"card": "2"})
    with pytest.raises(SystemExit, match="does not hold results"):
        command.main(["--show", str(FOLDER / "overhead-cpp.json")])
    assert command.main(["--show", str(results.path)]) == 0


@pytest.mark.parametrize("sigma", [2.0, None])
@pytest.mark.parametrize("ties", [False, True])
def test_the_exact_answer_in_strips(monkeypatch, sigma, ties):
    monkeypatch.setattr(exact, "ENTRIES", 500)
    monkeypatch.setattr(bandwidth, "MOST_ROWS", 20)
    q, bank = randn(30, 3).double() + 100, randn(2, 30, 2, seed=1).double()
    q = q.round() if ties else q
    value, gradient = exact.conditional_hsic(q, bank, sigma)
    wanted = reference.conditional_hsic(q.requires_grad_(), bank, Gaussian(sigma))
    assert_close(value, wanted, 1e-12)
    assert_close(gradient, torch.autograd.grad(wanted, q)[0], 1e-11)


def test_the_baselines_that_only_a_gpu_takes(monkeypatch):
    monkeypatch.setattr(baselines, "_sorting_is_faster", lambda pairs: True)
    q, bank, limits = randn(21, 3).double(), randn(2, 21, 4, seed=1).double(), (1e-10, 1e-9)
    expert = partial(baselines.expert, bank=bank, kernel=Gaussian())
    assert_same_loss(expert, partial(reference.conditional_hsic, bank=bank), q, limits)
    cka = partial(baselines.cka, bank=bank[:1], kernel=Gaussian())
    assert_same_loss(cka, partial(reference.cka, y=bank[0], kernel=Gaussian()), q, limits)


def test_every_measurement_is_rehearsed(device, results, monkeypatch):
    # torch.compile checks its options, and then stands aside. The CPU's kernels are profiled.
    compile_later = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_later(f, **options) and f)
    for job in JOBS:
        name = "auto" if (job.stage, job.contender) == ("kernels", "cuda") else job.contender
        if name in ("auto", *plans.BASELINES) and job.task != "tests":
            result, usable = answer(device, name, job.task, job.arguments)
            assert usable
            assert not has_error(result), result
            results.add(job, json.loads(json.dumps(result)))
    first = results.get(Job("speed", "auto", "time", plans.SHAPES[0]))
    assert first["programs"] == ["CppProgram"]
    assert first["wall"] > 0
    assert first["graph"]["device"] == first["device"] == 1e-3  # What the mock's events say.
    profiled = results.get(Job("kernels", "cuda", "profile", plans.SHAPES[0]))["kernels"]
    assert {kernel["name"]: kernel["launches"] for kernel in profiled}["aten::ones_like"] == 1
    assert profiled[0]["seconds"] > profiled[-1]["seconds"]
    assert [target["measured"] is None for target in targets.targets(results)] == [0] * 6 + [1]
    assert "Trained on images: 4 steps" in report.report(results)
    assert "NCCL, one process, auto: sharing the tiles adds" in report.report(results)


@pytest.mark.parametrize("task", ["check", "time", "profile", "memory"])
@pytest.mark.parametrize("factor", [1.0001, float("nan")])
def test_a_wrong_number_gets_no_figure(device, monkeypatch, task, factor):
    forward = CppProgram.forward
    monkeypatch.setattr(CppProgram, "forward", lambda *a: (forward(*a), a[2].mul_(factor)))
    result, usable = answer(device, "auto", task, SMALL)
    assert list(result) == ["error"]
    assert "value off by" in result["error"]
    assert usable


def test_what_goes_wrong_on_a_gpu(device, monkeypatch):
    timed = partial(answer, device, task="time", arguments=SMALL)

    def raising(error):
        return mock.Mock(side_effect=error)

    with monkeypatch.context() as patch:
        patch.setattr(baselines, "expert", raising(torch.OutOfMemoryError()))
        assert timed("eager") == ({"not run": "out of memory"}, True)
    with monkeypatch.context() as patch:
        patch.setattr(trust, "_passed", {})
        retire = partial(trust.retire, "triton", BACKENDS["triton"], device.place, "a reason")
        patch.setattr(Bench, "time", lambda *_, **__: retire())
        assert "a reason" in timed("auto")[0]["error"]
    assert device.waits(raising(RuntimeError("called a synchronizing CUDA operation")))
    assert device.cuda.set_sync_debug_mode.call_args == mock.call("default")

    device.cuda.graph.return_value.__exit__.side_effect = RuntimeError("capture failed")
    result, usable = timed("auto")
    assert result["wall"] > 0
    assert "capture failed" in result["graph"]["error"]
    assert not usable
    faulted = Device("cpu")
    faulted.cuda.synchronize.side_effect = torch.AcceleratorError("an illegal memory access")
    assert not faulted.recover()


def test_the_sweep(device, results, monkeypatch):
    jobs = [job for job in JOBS if "changes" in job.arguments]
    for job in jobs:
        dtype, tiling, changes = (job.arguments[key] for key in ("dtype", "tiling", "changes"))
        settings = changed_settings(dtype, tiling, changes, 90, job.arguments["n"])
        changed = getattr(settings.single if dtype == "bfloat16" else settings.split, tiling)
        assert {key: getattr(changed, key) for key in changes} == changes
        assert settings.programs == look_up(90, 2).programs
    shipped = next(job for job in JOBS if job.stage == "sweep")
    for job, seconds in (shipped, 3), (jobs[0], 4), (jobs[1], 2):
        results.add(job, {"device": seconds})
    assert "forward: 1.50 times the shipped with warps=4 depth=32 stages=4" in report.report(
        results
    )
    if "triton" in VARIANTS:
        monkeypatch.setitem(BACKENDS, "changed", None)
        monkeypatch.setattr(device, "times", lambda call: {})
        assert answer(device, *jobs[0][1:])[0]["gradient_error"] < 1e-4


def test_a_worker_is_replaced_after_a_fault_a_crash_and_a_hang(monkeypatch):
    script = """
import json, os, sys, time
for (job,) in map(json.loads, sys.stdin):
    if job == "crash": sys.exit("its last words")
    if job == "hang": time.sleep(600)
    print(json.dumps([{"process": os.getpid()}, job != "fault"]), flush=True)
"""
    monkeypatch.setattr(Workers, "_start", lambda self: Process("-c", script, piped=True))
    workers = Workers("cpu")
    first, fault, second = (workers.ask("cuda", [x], later()) for x in ("fine", "fault", "fine"))
    assert first == fault != second != workers.ask("triton", ["fine"], later())
    crashed = workers.ask("cuda", ["crash"], later())
    assert crashed == {"error": "its last words\n\nthe process ended with status 1"}
    assert workers.ask("cuda", ["hang"], later(0.1)) is None
    last = workers.ask("cuda", ["fine"], later())
    workers.close()
    with pytest.raises(ProcessLookupError):
        os.kill(last["process"], 0)


@pytest.mark.slow
def test_one_fault_fails_one_test(tmp_path):
    (file := tmp_path / "test_faults.py").write_text("""
import os, pytest
from benchmarks.gpu import device, plugin
plugin._REHEARSED = None
pytestmark = pytest.mark.parametrize("name", ["cuda", "triton"])
def test_wrong(name): assert 1 == 2
def test_fault(name): device.Device.recover = lambda self: False
def test_after_it(name): pass
def test_crash(name): os._exit(9)
""")
    result = suite.run_tests("cpu", "cuda", later(), tmp_path / "log", "calls", files=[str(file)])
    assert result["counts"] == {"failed": 3, "passed": 1}
    reasons = "assert 1 == 2", "left the GPU unusable", "ended with status 9"
    for reason, failure in zip(reasons, result["failures"].values(), strict=True):
        assert reason in failure["error"]


@pytest.mark.slow
def test_a_part_of_the_shared_suite(tmp_path):
    arguments = "cpu", "torch", later(), tmp_path / "log", "sample"
    assert suite.run_tests(*arguments) == {"counts": {"passed": 2}}
    assert suite.run_tests(*arguments[:2], later(0), tmp_path / "other", "rest")["unfinished"]


def test_the_parts_take_each_test_of_a_back_end_once(tmp_path, monkeypatch):
    class Item(SimpleNamespace):
        __hash__ = object.__hash__

    monkeypatch.setattr(plugin, "Device", lambda name: SimpleNamespace(rehearses=False))
    items = [
        Item(nodeid=f"{test}[{name}{case}]", callspec=SimpleNamespace(params={fixture: name}))
        for test, fixture in [("a", "backend"), ("b", "default_backend")]
        for name in ("triton-gpu", "triton-gpu-small", "torch", "torch-gpu")
        for case in range(10)
    ]
    taken = []
    for job in JOBS:
        if (job.contender, job.task) == ("triton", "tests") and "part" in job.arguments:
            part = plugin.Part("cuda", "triton", **job.arguments, log=tmp_path / "log")
            part.pytest_collection_modifyitems(chosen := items.copy())
            taken += [item.nodeid for item in chosen]
    assert sorted(taken) == sorted(item.nodeid for item in items if "triton" in item.nodeid)
    assert sorted(test[0] for test in taken[:6]) == [*"aaabbb"]


def scheduled(results, monkeypatch, outcome=lambda job: {}, jobs=JOBS):
    """Runs the schedule with no processes, and returns the jobs in their order."""
    order = []

    def attempt(job):
        order.append(job)
        return outcome(job)

    def result(self, job, deadline, real=Schedule._result):
        self.workers.ask = lambda *_: attempt(job)
        return attempt(job) if job.task in ("tests", "sanitize") else real(self, job, deadline)

    with monkeypatch.context() as patch:
        patch.setattr(machine, "cores", lambda: 1)
        patch.setattr(Workers, "prepare", lambda self, name: None)
        patch.setattr(Schedule, "_result", result)
        Schedule(jobs, results, "cuda", 600, results.path.parent).run(lambda deadline: None)
    return order


def test_the_order_and_what_a_second_run_does(results, monkeypatch):
    pytest.importorskip("triton")  # The last stage tries its settings.
    failing = Job("sizes", "cuda", "time", plans.case(1, 64, 1))
    order = scheduled(results, monkeypatch, lambda job: {"error": "!"} if job == failing else {})
    stages = list(dict.fromkeys(job.stage for job in order))
    assert stages == [*plans.STAGES[:3], "warm-up", *plans.STAGES[3:]]
    assert sorted(str(job) for job in order if job.task != "warm") == sorted({*map(str, JOBS)})
    assert scheduled(results, monkeypatch) == [failing]
    results.begin(RUN | {"source": "mended"})
    assert len(scheduled(results, monkeypatch)) == len(order)


def test_a_broken_back_end_is_left_out(results, monkeypatch):
    def broken(*names):
        return lambda job: {"error": "!"} if job.contender in names else {}

    assert {job.stage for job in scheduled(results, monkeypatch, broken(*plans.FUSED))} == {"smoke"}
    order = scheduled(results, monkeypatch, broken("triton"))
    assert {job.stage for job in order if job.contender == "triton"} == {"smoke"}
    assert order[-1].stage == "suite"


def test_hangs_and_a_missing_package_cost_only_their_own_jobs(results, monkeypatch):
    monkeypatch.setitem(machine.NEEDS, "training", ["no_such_package"])
    jobs = [job for job in JOBS if job.stage in ("kernels", "training", "memory")]
    order = scheduled(
        results, monkeypatch, lambda job: None if job.contender == "cuda" else {}, jobs
    )
    assert sum(job.contender == "cuda" for job in order) == 2
    assert order[-1].stage == "memory"
    assert "training  2 not run (it needs no_such_package)" in report.report(results)
    assert "and 1 more: no answer in 120 s" in report.report(results)


def test_what_compute_sanitizer_finds_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    sanitize = partial(sanitizer.sanitize, "cpu", "triton", later())
    assert "not found" in sanitize("memcheck")["not run"]
    program = tmp_path / "bin/compute-sanitizer"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\n[ "$2" = racecheck ] && echo 1 hazard && exit 1\necho "$@"\n')
    program.chmod(0o755)
    assert sanitize("memcheck")["summary"].endswith("-m benchmarks.gpu.tour cpu triton")
    assert sanitize("racecheck") == {"error": "1 hazard\n"}
    pattern = sanitizer.kernel_filter("triton").removeprefix("regex=")
    assert re.search(pattern, "sum_tiles")
    assert not re.search(pattern, "_ZN2at6native20vectorized_gather_kernel")


def test_a_failed_build_is_recorded_and_leaves_no_older_library(tmp_path, monkeypatch):
    for name in "CC", "CXX":
        monkeypatch.setenv(name, "no-such-compiler")
    monkeypatch.setenv("HSIC_KERNELS_CUDA", "0")
    (tmp_path / "_cuda.abi3.so").touch()
    built = machine.build("9.0", later(), tmp_path)
    assert built["libraries"] == []
    assert "no-such-compiler" in built["error"]


def fill(results, **seconds):
    figures = {"value_error": 0, "gradient_error": 0}
    for job in (job for job in JOBS if job.task == "time"):
        wall = {"wall": seconds[job.contender], "device": 1 / seconds[job.contender]} | figures
        results.add(job, wall | {"graph": wall})


def test_targets(results):
    def standing():
        return [(target["measured"], target["met"]) for target in targets.targets(results)]

    fill(results, auto=2, triton=2, cuda=1, torch=9, eager=4, compiled=4, paper=30)
    results.add(Job("speed", "eager", "matrix_rate", plans.MATRIX_RATE), {"per_second": 2**38})
    memory = Job("memory", "auto", "memory", plans.MILLION)
    results.add(memory, {"bytes_beyond_inputs_and_gradients": 3 << 30})
    means = (pytest.approx(15), True), (pytest.approx(2), False)
    assert standing() == [(2, True), (2, True), *means, (0.5, True), (3, False), (0.5, False)]
    assert targets.winners(results)["(1, 64, 1)"] == {"wall": "cuda", "device": "triton"}

    results.add(
        Job("sizes", "eager", "time", plans.case(1, 65536, 1)), {"not run": "out of memory"}
    )
    results.add(Job("sizes", "eager", "time", plans.case(1, 64, 1, kernel="median")), {"wall": 1})
    assert standing()[:2] == [(2, True), (0.5, False)]
    results.add(Job("speed", "auto", "time", plans.SHAPES[0]), {"error": "!"})
    assert [met for _, met in standing()[:4]] == [None, False, None, None]


def test_the_longest_summary_is_short(results):
    fill(results, **dict.fromkeys(plans.CONTENDERS, 0.1234))
    for number, job in enumerate(JOBS):
        failure = {"error": f"ValueError: {number} {'long ' * 500}", "not run": "long " * 500}
        counts = dict.fromkeys(["passed", "failed", "skipped", "waiting"], 100)
        record = results.get(job) | (failure if number % 2 else {"device": 1})
        results.add(job, record | ({"counts": counts} if job.task == "tests" else {}))
    assert 8000 < len(report.report(results)) < 11_500
