import pytest
import torch

from hsic_kernels import ops
from hsic_kernels.backends import BACKENDS, native
from hsic_kernels.backends.cpp import CppBackend
from hsic_kernels.backends.tiled import TorchBackend

pytest.register_assert_rewrite("helpers")

# Without the native library this raises, so that the suite cannot pass on the fallback alone.
# The "small" variants take, at test sizes, the paths that large inputs take.
VARIANTS = {f"cpp-{name}": CppBackend(name) for name in native.instruction_sets()} | {
    "cpp-small": CppBackend(block=64, kept_bytes=0),
    "cpp-small-kept": CppBackend(block=128),
    "torch": TorchBackend(),
    "torch-small": TorchBackend(entries=96 * 96),
}


@pytest.fixture(params=VARIANTS)
def backend(request, monkeypatch):
    """The name of a back end, once for each variant of it. Outputs start as NaN."""
    name = request.param.split("-")[0]
    monkeypatch.setitem(BACKENDS, name, VARIANTS[request.param])
    allocate = ops.allocate
    monkeypatch.setattr(ops, "allocate", lambda *arguments: allocate(*arguments).fill_(torch.nan))
    return name


@pytest.fixture(params=BACKENDS)
def default_backend(request):
    """Each back end as users get it, for tests of the layers above."""
    return request.param


@pytest.fixture
def threads():
    """Sets the number of threads for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
