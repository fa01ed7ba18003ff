"""Every use of a private name of torch or Triton, each with a way to go on without it."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function


def _assume_so(*_: Any) -> bool:
    return True


_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", _assume_so)
_transforms_are_active = getattr(torch._C, "_are_functorch_transforms_active", _assume_so)
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", _assume_so)
_is_tracing = getattr(torch._C, "_is_tracing", _assume_so)


def is_intercepted(arguments: tuple[Any, ...]) -> bool:
    """Whether something records or transforms the operators that run, or the tensors they save.

    Activation checkpointing and offloading are among the latter. Without the names that tell, the
    answer is yes, and every call takes the registered operators.
    """
    return bool(
        is_compiling()
        or has_torch_function(arguments)
        or _dispatch_modes()
        or _transforms_are_active()
        or _saved_tensor_hooks(True)
        or _is_tracing()
    )


def in_func_transform() -> bool:
    """Whether this runs inside torch.func's grad, vmap or the like."""
    return _transforms_are_active is not _assume_so and bool(_transforms_are_active())


def write_count(x: Tensor) -> int:
    """How often PyTorch has written to x in place. Without the counter, no write is seen."""
    return getattr(x, "_version", 0)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails on the device, without waiting for it. Without that operator, nothing is checked."""
    if hasattr(torch, "_assert_async"):
        torch._assert_async(condition, message)


def process_group(name: str) -> Any:
    """The group with this `group_name`. Without the look-up, only the default group can serve."""
    if not hasattr(torch.distributed.distributed_c10d, "_resolve_process_group"):
        raise RuntimeError("this torch cannot find a process group by name; use the default one")
    return torch.distributed.distributed_c10d._resolve_process_group(cast(Any, name))


def keep_in_order(library: torch.library.Library, operator: str) -> None:
    """Has the compiler neither drop nor reorder its calls. An older torch cannot be told so."""
    if hasattr(library, "_register_effectful_op"):
        library._register_effectful_op(operator, cast(Any, torch.library).EffectType.ORDERED)


def _public_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The handle of a GPU's current stream. The public way builds an object each time.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", _public_stream
)
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def skip_check_of_globals(kernel: Any) -> None:
    """Triton would check on each look-up of a compiled kernel that no global has changed since."""
    kernel.used_global_vals = {}


def triton_launcher(compiled: Any, programs: int) -> Callable[[int, tuple[Any, ...]], None]:
    """Returns launch(stream, arguments) for a compiled kernel, which it loads on the current GPU.

    It calls the kernel's launcher directly, as Inductor's code does. The public way takes twice as
    long, to serve hooks for Triton's own profiler.
    """
    public = compiled[programs, 1, 1]
    try:
        run, handles = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    except AttributeError:
        return lambda stream, arguments: public(*arguments, stream=stream)
    return lambda stream, arguments: run(programs, 1, 1, stream, *handles, *arguments)
