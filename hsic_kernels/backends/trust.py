"""Which GPU back ends "auto" may use in this process.

One is checked against a known answer on its first use on a device. If that fails, or if it raises
in a later call, as when a kernel does not compile, it is retired there with one warning.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hsic_kernels.backends import known_answer
from hsic_kernels.backends.base import Backend
from hsic_kernels.core.unseen import in_a_new_thread

CHECKED = "triton", "cuda"
# These say nothing against a back end: the device is full, or some earlier work has faulted on it.
DEVICE_ERRORS = torch.OutOfMemoryError, torch.AcceleratorError

_lock = threading.RLock()
_passed: dict[tuple[Backend, torch.device], bool] = {}
# Whether "auto" may have given the same call to one back end at one time and to another later.
_has_switched = False
_writers: "WeakKeyDictionary[torch.UntypedStorage, Backend]" = WeakKeyDictionary()


def is_retired(backend: Backend, device: torch.device) -> bool:
    return _passed.get((backend, device)) is False


def passes(name: str, backend: Backend, device: torch.device) -> bool:
    """Whether it gives the known answer. Inside graph capture, one that is unchecked does not."""
    global _has_switched
    if (key := (backend, device)) not in _passed and is_capturing(device):
        _has_switched = True
        warnings.warn(
            f"hsic_kernels cannot check its {name!r} back end during graph capture, so this graph "
            "takes a slower one. Make one call before the capture.",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    if key not in _passed:
        with _lock:
            if key not in _passed:  # Another thread may have checked it meanwhile.
                _check(name, backend, device)
    return _passed[key]


def retire(name: str, backend: Backend, device: torch.device, reason: Exception | str) -> None:
    global _has_switched
    with _lock:
        if is_retired(backend, device):
            return
        _has_switched |= (backend, device) in _passed
        _passed[backend, device] = False
    if isinstance(reason, Exception):
        reason = f"{type(reason).__name__}: {reason}"
    warnings.warn(
        f"hsic_kernels will not use its {name!r} back end on {device}, because it failed "
        f"({reason}). `python -m hsic_kernels` checks each back end.{backend.advice}",
        RuntimeWarning,
        stacklevel=1,
    )


def note_writer(x: Tensor, backend: Backend) -> None:
    """For a workspace or a bank's sum, which only the back end that wrote it may read."""
    if _has_switched:
        _writers[x.untyped_storage()] = backend


def may_read(x: Tensor, backend: Backend) -> bool:
    return not _has_switched or _writers.get(x.untyped_storage()) is backend


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _check(name: str, backend: Backend, device: torch.device) -> None:
    def run() -> known_answer.Errors:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # The caller may be autograd's own thread for this device, and that is waiting for this one.
        with torch.autograd.set_multithreading_enabled(False):
            return known_answer.default_call(name, device)

    try:
        with _waits_allowed(device):
            errors = in_a_new_thread(run)
    except DEVICE_ERRORS:
        raise
    except Exception as error:
        return retire(name, backend, device, error)
    if not errors.meet_the_contract:
        return retire(name, backend, device, f"a known answer came out wrong: {errors}")
    _passed[backend, device] = True


@contextmanager
def _waits_allowed(device: torch.device) -> Iterator[None]:
    """Reading the result waits for the device, which sync debug mode would report."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
