import os
from dataclasses import replace

import pytest
import torch

# Before Triton is imported, which reads it once.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from remote import Remote

from hsic_kernels.backends import BACKENDS, interface, native
from hsic_kernels.backends.cpp import CppBackend
from hsic_kernels.backends.tiled import TorchBackend
from hsic_kernels.backends.triton import TritonBackend

pytest.register_assert_rewrite("helpers")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
INTERPRETED = DEVICE.type == "cpu"


def triton_variants():
    if INTERPRETED:
        import interpreter

        interpreter.speed_up()
        BACKENDS["triton"] = TritonBackend(interpreter.QUICK)
        return {"triton": BACKENDS["triton"]}
    shipped = BACKENDS["triton"].settings(DEVICE)
    small = replace(shipped, large_from=0, programs=1, budget=0)
    return {
        "triton-gpu": Remote(TritonBackend(shipped), DEVICE),
        "triton-gpu-small": Remote(TritonBackend(small), DEVICE),
    }


# Without the native library this raises, so that the suite cannot pass on the fallback alone.
# The "small" variants take, at test sizes, the paths that large inputs take.
VARIANTS = {f"cpp-{name}": CppBackend(name) for name in native.instruction_sets()} | {
    "cpp-small": CppBackend(block=64, kept_bytes=0),
    "cpp-small-kept": CppBackend(block=128),
    "torch": TorchBackend(),
    "torch-small": TorchBackend(entries=96 * 96),
}
if BACKENDS["triton"].obstacle(DEVICE) is None:
    VARIANTS |= triton_variants()
if DEVICE.type == "cuda":
    VARIANTS["torch-gpu"] = Remote(TorchBackend(), DEVICE)
DEFAULTS = ["cpp", *(name for name in VARIANTS if name in ("triton", "triton-gpu")), "torch"]


def pytest_report_header():
    obstacle = BACKENDS["triton"].obstacle(DEVICE)
    return f"back ends: {', '.join(VARIANTS)}" + (f"; no triton: {obstacle}" if obstacle else "")


def _select(request, monkeypatch):
    name = request.param.split("-")[0]
    if request.param == "triton" and request.node.get_closest_marker("large"):
        pytest.skip("too large for Triton's interpreter")
    if request.param != name or request.fixturename == "backend":
        monkeypatch.setitem(BACKENDS, name, VARIANTS[request.param])
    return name


@pytest.fixture
def poisoned(monkeypatch):
    """Outputs and scratch start as NaN, or as 99."""
    allocate = interface.allocate

    def poison(like, shape, dtype):
        return allocate(like, shape, dtype).fill_(torch.nan if dtype.is_floating_point else 99)

    monkeypatch.setattr(interface, "allocate", poison)


@pytest.fixture(params=VARIANTS)
def backend(request, monkeypatch, poisoned):
    """The name of a back end, once for each variant of it."""
    return _select(request, monkeypatch)


@pytest.fixture(params=DEFAULTS)
def default_backend(request, monkeypatch):
    """Each back end once, for tests of the layers above."""
    return _select(request, monkeypatch)


@pytest.fixture
def threads():
    """Sets the number of threads for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
