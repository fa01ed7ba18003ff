"""Building, finding and choosing the cuda back end. None of this needs nvcc or a GPU."""

import os
import re
import runpy
from pathlib import Path
from types import ModuleType

import pytest
import torch
from helpers import use_backend

from hsic_kernels import __main__ as report
from hsic_kernels import gram
from hsic_kernels.backends import BACKENDS, choose, trust
from hsic_kernels.backends.native import loader
from hsic_kernels.backends.native.cuda import CudaBackend

GPU = torch.device("cuda")
KNOWN = [70, 75, 80, 86, 90, 100, 120]


@pytest.fixture(scope="module")
def setup():
    return runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))


@pytest.mark.parametrize(
    ("wanted", "oldest", "codes"),
    [
        ("", 75, "sm_75,sm_80,sm_86,sm_90,sm_100,sm_120,compute_75"),
        ("9.0a", 90, "sm_90"),
        ("12.0;8.6+PTX", 86, "sm_86,sm_120,compute_86"),
        ("6.1 7.0 8.0 13.5", 80, "sm_80"),
        ("Ampere;Hopper", 80, "sm_80,sm_86,sm_90,compute_80"),
    ],
)
def test_architectures(setup, wanted, oldest, codes):
    assert setup["cuda_targets"](KNOWN, wanted) == f"arch=compute_{oldest},code=[{codes}]"


@pytest.mark.parametrize(
    ("variables", "script", "reason"),
    [
        ({"HSIC_KERNELS_CUDA": "0"}, "", "HSIC_KERNELS_CUDA was 0"),
        ({}, "echo unsupported GNU version; exit 1", r"nvcc failed \(unsupported GNU version\)"),
        (
            {"TORCH_CUDA_ARCH_LIST": "90"},
            "echo sm_90",
            "no architecture in TORCH_CUDA_ARCH_LIST='90'",
        ),
    ],
)
def test_why_the_build_leaves_it_out(setup, tmp_path, monkeypatch, variables, script, reason):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    for name, value in ({"CUDA_HOME": str(tmp_path), "HSIC_KERNELS_CUDA": ""} | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(setup["NoCuda"], match=reason):
        setup["build_cuda"](tmp_path / "library.so")


def library(error=None):
    def probe():
        if error:
            raise RuntimeError(error)

    module = ModuleType("library")
    module.probe, module.runtime_version = probe, lambda: 13010
    return module


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_report_says_why_it_is_absent(tmp_path, monkeypatch, capsys):
    (tmp_path / "_cuda_absent.txt").write_text("nvcc was not found")
    monkeypatch.setattr(loader, "_PACKAGE", tmp_path)
    monkeypatch.setattr(report, "check", lambda *_: (True, "ok"))
    for backend, reason in (
        (CudaBackend(), "it was left out during installation, because nvcc was not found"),
        (CudaBackend(library("no driver")), "no driver. It needs a driver for CUDA 13"),
        (CudaBackend(library()), "it needs a build of torch for CUDA"),
    ):
        use_backend(monkeypatch, "cuda", backend)
        assert report.main() == 0
        assert re.search(f"no GPU.\n +cuda +unavailable: {reason}", capsys.readouterr().out)


def test_auto_takes_it_only_where_triton_cannot_serve(monkeypatch):
    use_backend(monkeypatch, "cuda", CudaBackend(library()))
    monkeypatch.setattr(BACKENDS["triton"], "is_emulated", lambda: False)
    monkeypatch.setattr(BACKENDS["triton"], "obstacle", lambda device: None)
    monkeypatch.setattr(BACKENDS["triton"], "risk", lambda device: None)
    monkeypatch.setattr(trust, "passes", lambda *_: True)
    assert choose("auto", GPU) == "triton"
    monkeypatch.setattr(BACKENDS["triton"], "obstacle", lambda device: "too old a card")
    assert choose("auto", GPU) == "cuda"
    assert BACKENDS["cuda"].describe() == "CUDA 13.1"
    with pytest.raises(RuntimeError, match="NVIDIA GPUs, and the input is on cpu"):
        gram(torch.zeros(3), backend="cuda")
    use_backend(monkeypatch, "cuda", CudaBackend(library("no kernel image")))
    assert choose("auto", GPU) == "torch"
    with pytest.raises(RuntimeError, match=r"no kernel image.*TORCH_CUDA_ARCH_LIST"):
        choose("cuda", GPU)


def test_a_compiled_graph_does_not_trace_the_choice(monkeypatch):
    monkeypatch.setattr(BACKENDS["cpp"], "obstacle", lambda device: os.getpid() and None)
    torch.compiler.reset()
    compiled = torch.compile(gram, fullgraph=True, backend="eager")
    assert compiled(torch.zeros(3)).tolist() == [[1] * 3] * 3
