"""The self-check, a missing native library, memory, and the examples in the documentation."""

import copy
import doctest
import importlib
import pkgutil
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from conftest import NO_TRITON, VARIANTS
from helpers import run_python

import condi
import hsic_kernels
from hsic_kernels import __main__ as report
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.native.cpu import CppProgram

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_report_checks_each_back_end(capsys, monkeypatch):
    if NO_TRITON:
        monkeypatch.setattr(BACKENDS["triton"], "obstacle", lambda device: "left out")
    assert report.main() == 0
    output = capsys.readouterr().out
    assert f"hsic-kernels {hsic_kernels.__version__}, torch " in output
    assert all(re.search(rf"{name} +ok", output) for name in {v.split("-")[0] for v in VARIANTS})


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_the_report_catches_a_wrong_back_end(capsys, monkeypatch, factor):
    original = CppProgram.forward

    def wrong(program, inputs, output, workspace):
        original(program, inputs, output, workspace)
        output *= factor if program.problem.mode == "gram" else 1

    monkeypatch.setattr(CppProgram, "forward", wrong)
    monkeypatch.setattr(BACKENDS["triton"], "obstacle", lambda device: "left out")
    assert report.main() == 1
    assert re.search(r"cpp +FAILED", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("csrc/any", "imported from the source folder"),
        ("hsic_kernels/_build_error.txt", "compiler failed during installation (text)"),
        ("hsic_kernels/_cpu_portable.abi3.so", "does not load"),
    ],
)
@pytest.mark.slow
def test_a_missing_native_library_is_reported_once(tmp_path, file, reason):
    package = Path(hsic_kernels.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("_cpu_*"))
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("text")
    done = run_python("-W", "always::RuntimeWarning", "-m", "hsic_kernels", cwd=tmp_path)
    assert done.stderr.count("slower 'torch' back end") == 1
    assert reason in done.stderr
    assert re.search(rf"auto takes torch.*\n +cpp +unavailable: .*{re.escape(reason)}", done.stdout)


def test_a_failed_build_leaves_no_older_library(tmp_path, monkeypatch):
    shutil.copy(ROOT / "setup.py", tmp_path)
    shutil.copytree(ROOT / "hsic_kernels", tmp_path / "hsic_kernels")
    assert list(tmp_path.glob("hsic_kernels/_cpu_*"))
    monkeypatch.setenv("HSIC_KERNELS_CUDA", "0")
    run_python("setup.py", "build_ext", "--inplace", cwd=tmp_path)  # It has no csrc to compile.
    assert not list(tmp_path.glob("hsic_kernels/*.so"))
    assert (tmp_path / "hsic_kernels" / "_build_error.txt").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["cpp", "torch"])
@pytest.mark.slow
def test_memory_is_far_below_a_gram_matrix(name):
    # One float32 Gram matrix would be 549 MiB.
    script = ROOT / "benchmarks" / "peak_memory.py"
    done = run_python(script, "--rows", "12000", "--backend", name)
    assert 0 < float(done.stdout) < 256


def test_the_heat_map_example(tmp_path, capsys, one_thread):
    main = runpy.run_path(ROOT / "examples" / "compare_networks.py")["main"]
    with torch.random.fork_rng():
        main(["--steps", "2", "--out", str(tmp_path / "map.png")], standalone_mode=False)
    assert re.match(r"CKA over 797 images, from 0\.\d\d to", capsys.readouterr().out)
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_modules_and_states_that_a_release_stored():
    stored = torch.load(ROOT / "tests" / "modules-0.2.0.pt", weights_only=False)
    x, y = stored["x"], stored["y"]
    assert len(stored["modules"]) == 5
    for name, module in stored["modules"].items():
        is_bank = isinstance(module, hsic_kernels.GramBank)
        state = copy.deepcopy(stored["states"][name])  # It shares memory with the module.
        for _ in range(2):
            value = module.hsic(x) if is_bank else module(x, y)
            torch.testing.assert_close(value, stored["values"][name], rtol=1e-6, atol=0)
            if is_bank:
                module.enqueue(x, torch.tensor([0, -100, 1, 1]))
            module.load_state_dict(state)


@pytest.mark.parametrize("package", [hsic_kernels, condi], ids=lambda package: package.__name__)
def test_examples_in_docstrings(package, one_thread):
    names = [
        module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    modules = [
        importlib.import_module(name) for name in names if not re.search(r"\._|triton", name)
    ]
    with torch.random.fork_rng():
        results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 30
    assert not any(result.failed for result in results)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_examples_and_links(page):
    text, names = page.read_text(encoding="utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    for link, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / (link or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)
