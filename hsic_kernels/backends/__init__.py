"""The back ends, and the choice between them."""

import warnings
from collections.abc import Sequence

# In this module, the name `torch` is the back end's folder.
from torch import device as Device
from torch.cuda import current_device, is_available

from hsic_kernels.backends import trust
from hsic_kernels.backends.base import Backend
from hsic_kernels.backends.native.cpu import CppBackend
from hsic_kernels.backends.native.cuda import CudaBackend
from hsic_kernels.backends.torch import TorchBackend
from hsic_kernels.backends.triton import TritonBackend
from hsic_kernels.core.functions import as_function
from hsic_kernels.core.spec import KernelSpec

# In the order in which "auto" tries them. No measurement has yet put cuda ahead of triton.
BACKENDS: dict[str, Backend] = {
    "cpp": CppBackend(),
    "triton": TritonBackend(),
    "cuda": CudaBackend(),
    "torch": TorchBackend(),
}


def check_name(backend: str) -> None:
    if backend != "auto" and not (isinstance(backend, str) and backend in BACKENDS):
        names = ", ".join(repr(name) for name in ("auto", *BACKENDS))
        raise ValueError(f"backend must be one of {names}, got {backend!r}")


def can_run(backend: str, device: Device) -> bool:
    return backend == "auto" or BACKENDS[backend].obstacle(device) is None


def choose(
    backend: str, device: Device, *kernels: KernelSpec, width: int = 0, check: bool = True
) -> str:
    """Returns the name of a back end that can run. One asked for by name is never replaced.

    `width` is that of the widest rows. Without `check`, as for tensors that have no data, nothing
    runs on the device, and the answer for "auto" is a forecast.
    """
    check_name(backend)
    if backend != "auto":
        if obstacle := _obstacle(BACKENDS[backend], device, kernels):
            raise RuntimeError(f"backend={backend!r} cannot run: {obstacle}")
        return backend
    *others, last = BACKENDS
    for name in others:
        if _serves(name, device, kernels, width, check):
            return name
    return choose(last, device, *kernels)


def _obstacle(backend: Backend, device: Device, kernels: Sequence[KernelSpec]) -> str | None:
    if obstacle := backend.obstacle(device):
        return obstacle
    for kernel in kernels:
        if not backend.knows(as_function(kernel)):
            options = f" with {kernel.parameters}" if kernel.parameters else ""
            return f"it does not have the kernel function {kernel.function!r}{options}"
    return None


def _serves(
    name: str, device: Device, kernels: Sequence[KernelSpec], width: int, check: bool
) -> bool:
    backend = BACKENDS[name]
    if backend.is_emulated() or width > backend.widest or trust.is_retired(backend, device):
        return False
    try:
        if backend.risk(device) or _obstacle(backend, device, kernels):
            return False
    except (AssertionError, RuntimeError):
        if check:
            raise
        return False  # A fake tensor may be on a GPU that this machine does not have.
    return not (check and name in trust.CHECKED) or trust.passes(name, backend, device)


def describe_backend(backend: str = "auto", device: Device | str = "cpu") -> str:
    """Says what serves `backend` on a device, as in "cpp (avx512, 8 threads)".

    Args:
        backend: "auto", "cpp", "triton", "cuda" or "torch". One that cannot run there raises a
            RuntimeError with the reason.
        device: Where the inputs would be.

    Example:
        >>> describe_backend("torch")
        'torch (tiled PyTorch in float64)'
    """
    where = Device(device)
    if where.type == "cuda" and where.index is None and is_available():
        where = Device("cuda", current_device())
    name = choose(backend, where)
    return f"{name} ({BACKENDS[name].describe()})"


# On import, because a warning inside a call would break a compiled graph.
if _absence := BACKENDS["cpp"].obstacle(Device("cpu")):
    warnings.warn(
        f"hsic_kernels will use its slower 'torch' back end on the CPU: {_absence}",
        RuntimeWarning,
        stacklevel=2,
    )
