"""The back ends, and the choice between them."""

import warnings

# In this module, the name `torch` is the back end's folder.
from torch import device as Device

from hsic_kernels.backends.base import Backend
from hsic_kernels.backends.native.cpu import CppBackend
from hsic_kernels.backends.native.cuda import CudaBackend
from hsic_kernels.backends.torch import TorchBackend
from hsic_kernels.backends.triton import TritonBackend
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


def choose(backend: str, device: Device, *kernels: KernelSpec) -> str:
    """Returns the name of a back end that can run. One asked for by name is never replaced."""
    check_name(backend)
    obstacle = None
    for name in BACKENDS if backend == "auto" else [backend]:
        obstacle = BACKENDS[name].obstacle(device)
        for kernel in kernels:
            if obstacle is None and not BACKENDS[name].knows(kernel):
                obstacle = f"it does not have the kernel function {kernel.function!r}"
        if obstacle is None and (name == backend or not BACKENDS[name].is_emulated()):
            return name
    raise RuntimeError(f"backend={backend!r} cannot run: {obstacle}")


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
    name = choose(backend, Device(device))
    return f"{name} ({BACKENDS[name].describe()})"


# On import, because a warning inside a call would break a compiled graph.
if _obstacle := BACKENDS["cpp"].obstacle(Device("cpu")):
    warnings.warn(
        f"hsic_kernels will use its slower 'torch' back end on the CPU: {_obstacle}",
        RuntimeWarning,
        stacklevel=2,
    )
