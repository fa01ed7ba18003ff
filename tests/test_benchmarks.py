"""The baselines are the same function as ours, and `python -m benchmarks` runs."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import KERNELS, assert_same_loss, randn, run_python

from benchmarks import baselines, cases, contenders, plots, report
from hsic_kernels import Gaussian, reference


@pytest.mark.parametrize("shape", [(1, 30, 4), (3, 12, 40)])
@pytest.mark.parametrize("kernel", ["gaussian", "imq", "linear", "median"])
@pytest.mark.parametrize("name", ["paper", "expert", "keops"])
def test_baselines(name, kernel, shape):
    if name == "keops" and not (kernel == "gaussian" and find_spec("pykeops")):
        pytest.skip("PyKeOps is optional, and serves the Gaussian kernel")
    q, bank = randn(*shape[1:], dtype=torch.float64), randn(*shape, seed=1, dtype=torch.float64)
    kernel = KERNELS[kernel](5.0)
    assert_same_loss(
        lambda x: getattr(baselines, name)(x, bank, kernel),
        lambda x: reference.conditional_hsic(x, bank, kernel),
        q,
        (1e-10, 1e-9),
    )


def test_a_baseline_that_is_another_function_is_refused(monkeypatch):
    expert = baselines.expert
    monkeypatch.setattr(baselines, "expert", lambda q, bank, _: expert(q, bank, Gaussian(4.01)))
    with pytest.raises(AssertionError, match="eager is another function"):
        contenders.checked(cases.Case(2, 20, 8), torch.device("cpu"))


@pytest.mark.slow
def test_the_command(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It turns pytest-benchmark off.
    (tmp_path / "1").mkdir()
    options = "--out", tmp_path, "--rounds", "1", "--device", "cpu"
    chosen = "target and 64 or MLP"
    run_python("-m", "benchmarks", *options, "-k", chosen, cwd=Path(__file__).parents[1])
    text = (tmp_path / "2/results.md").read_text(encoding="utf-8")
    for part in "Multiply-add peak", "| (20, 64, 128) |", "torch.compile", "| conditional-i |":
        assert part in text
    assert len(json.loads((tmp_path / "2/results.json").read_text())["benchmarks"]) == 2
    assert (tmp_path / "2/shapes.png").read_bytes().startswith(b"\x89PNG")


def test_features_from_a_file(tmp_path):
    path, q, bank = tmp_path / "mine.pt", randn(9, 4), randn(2, 9, 3)
    torch.save({"q": q, "bank": bank, "sigma": 2}, path)
    case = cases.groups(False, path)["Features"][-1]
    assert str(case) == "(2, 9, 3) mine"
    assert torch.equal(case.inputs(torch.device("cpu"))[1], bank)
    for content in q, {"q": q, "bank": bank}, {"q": q[1:], "bank": bank, "sigma": 2}:
        torch.save(content, path)
        with pytest.raises(ValueError, match=r"mine\.pt is no saved dictionary"):
            cases.load_features(path)


def test_figures_are_summed_up_and_growth_is_drawn(tmp_path):
    def record(index, case):
        times = {contenders.OURS: 1, "paper": 4 ** (1 + index % 2), "eager": 5.5, "compiled": 0.5}
        info = {"case": case, "times": times, "seconds": times, "shares": {"peak": 0.8}}
        info |= {
            "groups": {"Growth in n": index},
            "rates": {},
            "errors": dict.fromkeys(times, (0,)),
        }
        return {"extra_info": info}

    records = [record(*item) for item in enumerate(cases.TARGETS)]
    results = report.Results({"machine_info": {"summary": "A processor"}, "benchmarks": records})
    text = report.markdown(results)
    for verdict in "shapes | 8.00", "shapes | 5.50", "512) | 0.80", ") | 0.50":
        assert verdict in text
    plots.draw(results, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["growth.png"]


@pytest.mark.slow
def test_the_overhead_benchmark(tmp_path):
    run_python(
        "-m",
        "benchmarks.overhead",
        "--rounds",
        "1",
        "--out",
        tmp_path / "cpp.json",
        cwd=Path(__file__).parents[1],
    )
    calls = json.loads((tmp_path / "cpp.json").read_bytes())["calls"]
    assert len(calls) == 14
    assert all(call["ratio"] > 0 for call in calls.values())


@pytest.mark.skipif(sys.platform != "linux", reason="builds the stub with gcc")
@pytest.mark.parametrize(("backend", "launches"), [("cuda", 10), ("triton", 9)])
@pytest.mark.slow
def test_the_stub_driver_takes_the_launches(tmp_path, backend, launches):
    if backend == "triton" and not find_spec("triton"):
        pytest.skip("needs Triton")
    script = f"""
import pathlib, torch
from benchmarks import overhead, stub_driver
counter = stub_driver.install("{backend}", pathlib.Path("{tmp_path}"))
x, y, kernel = *torch.randn(2, 8, 4), overhead.Gaussian(1.0)
step = overhead.step(overhead.hsic, x, y, kernel, backend="{backend}")
counter.value = 0
step(), step()
print(counter.value)
"""
    assert int(run_python("-c", script, cwd=Path(__file__).parents[1]).stdout) == 2 * launches
