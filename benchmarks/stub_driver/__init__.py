"""The GPU back ends on CPU tensors, with a driver that takes launches and runs nothing.

What is left to time is the host's share: Python, autograd, Triton's own launcher, and the host code
of csrc/cuda. The real driver's time for each launch is not in it, and results are meaningless.
Installing it changes the process for good. It needs Linux, gcc and g++.
"""

import ctypes
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import torch

from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.native.cuda import CudaBackend
from hsic_kernels.backends.triton import TritonBackend
from hsic_kernels.core import private

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[1]


class _Cuda(CudaBackend):
    def obstacle(self, device: torch.device) -> None:
        return None

    def index_of(self, device: torch.device) -> int:
        return device.index


class _Triton(TritonBackend):
    def obstacle(self, device: torch.device) -> None:
        return None


def install(backend: str, folder: Path) -> ctypes.c_long:
    """Builds in `folder`, and replaces that back end. Returns the counter of launches."""
    private.current_device, private.current_stream = lambda: None, lambda index: 0
    library = {"cuda": _install_cuda, "triton": _install_triton}[backend](folder)
    return ctypes.c_long.in_dll(library, "launches")


def _install_cuda(folder: Path) -> ctypes.CDLL:
    path, sources = folder / "_cuda.so", [_ROOT / "csrc/cuda/module.cu", _HERE / "runtime.cpp"]
    flags = "-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"
    includes = f"-I{_ROOT / 'tests/stand_in'}", f"-I{sysconfig.get_path('include')}"
    subprocess.run(["g++", *flags, *includes, "-x", "c++", *sources, "-o", path], check=True)
    spec = importlib.util.spec_from_file_location("_cuda", path)
    BACKENDS["cuda"] = _Cuda(importlib.util.module_from_spec(spec))
    return ctypes.CDLL(path)


def _install_triton(folder: Path) -> ctypes.CDLL:
    path = folder / "libcuda.so.1"
    flags = "-O2", "-shared", "-fPIC", f"-Wl,-soname,{path.name}"
    subprocess.run(["gcc", *flags, _HERE / "libcuda.c", "-o", path], check=True)
    (folder / "libcuda.so").symlink_to(path)  # Triton 3.5 links to it by this name.
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)

    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    BACKENDS["triton"] = _Triton()
    return library
