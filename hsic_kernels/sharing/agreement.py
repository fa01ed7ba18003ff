"""Checks that the processes make the same call.

If they did not, a collective would hang, abort or mix up their numbers. Each check is made by all
of them on the same table, so they raise together and stay in step.
"""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from hsic_kernels.core import private
from hsic_kernels.core.spec import Inputs, Spec
from hsic_kernels.sharing import group

_TYPES = sorted({x for x in vars(torch).values() if isinstance(x, torch.dtype)}, key=str)
# A tensor is described by its rows, type, need of a gradient, dimensions, and two other sizes.
FIELDS = 6
_MOST_TENSORS = 2
_SAME_CALL = "call the same function, with the same kernels, sigma and estimator"


def describe(tensors: Sequence[Tensor], settings: int) -> list[int]:
    """It has one length for all calls, so that even different calls can be compared."""
    numbers = []
    for x in tensors:
        axis, sizes = group.row_axis(x), list(x.shape) or [0]
        needs_grad = 1 if x.requires_grad and torch.is_grad_enabled() else 0
        others = [*sizes[:axis], *sizes[axis + 1 :], 0, 0][:2]
        numbers += [sizes[axis], _TYPES.index(x.dtype), needs_grad, x.dim(), *others]
    return numbers + [-1] * (FIELDS * _MOST_TENSORS - len(numbers)) + [settings]


def settings_of(spec: Spec, inputs: Inputs) -> int:
    """A number for the mode, the estimator, the kernels, and which kind of sigma each has."""
    text, number = f"{spec.mode} {spec.unbiased}", 0
    for kernel, sigma in zip((spec.kernel_x, spec.kernel_y), inputs[2:], strict=True):
        learns = isinstance(sigma, Tensor) and sigma.requires_grad and torch.is_grad_enabled()
        # Users' functions of one name are numbered, perhaps in another order in another process.
        function = kernel.function.rstrip("0123456789")
        text += f" {kernel.metric} {function} {kernel.parameters} {sigma is None} {learns}"
    for letter in text:  # The compiler can trace this, unlike a library's checksum.
        number = (257 * number + ord(letter)) % (2**31 - 1)
    return number


def compare_tensors(like: Tensor, description: Sequence[int], equal: bool, name: str) -> Tensor:
    """Returns all processes' descriptions, on the host. Unless `equal`, their rows may differ."""
    table = group.stack(like.new_tensor(description, dtype=torch.int64), name).cpu()
    found: list[list[int]] = table.tolist()

    def compared(numbers: list[int]) -> list[int]:
        return [number for at, number in enumerate(numbers[:-1]) if equal or at % FIELDS]

    for rank, numbers in enumerate(found):
        if compared(numbers) != compared(found[0]):
            rule = "be alike, as equal_shares=True" if equal else "differ only in their rows"
            raise ValueError(
                f"the processes' tensors must {rule}, but process 0 has {_in_words(found[0])} "
                f"and process {rank} has {_in_words(numbers)}"
            )
    if any(numbers[-1] != found[0][-1] for numbers in found):
        raise ValueError(f"the processes must {_SAME_CALL}")
    return table


def check_promise(like: Tensor, description: Sequence[int], name: str) -> None:
    """That the shares are equal. Off the CPU, the check is left to the device."""
    if like.is_cpu:
        compare_tensors(like, description, True, name)
    else:
        # Filling a tensor does not wait for the device, as copying a list to it would.
        mark = like.new_full((len(description),), fingerprint(*description), dtype=torch.int64)
        _require_same(mark, name, f"the processes must have equal shares, and {_SAME_CALL}")


def check_kernels(sigmas: Tensor, settings: int, name: str) -> None:
    """`sigmas` has all the bandwidths in float64, and `settings` the rest."""
    mark = sigmas.view(torch.int64).sum(0, keepdim=True) + fingerprint(settings, len(sigmas))
    _require_same(
        mark,
        name,
        f"processes that share the work on a global batch must {_SAME_CALL}. For a sigma from the "
        "data, use the median rule, or gather_rows first",
    )


def fingerprint(*values: object) -> int:
    """The same in every process, which `hash` is not. float64 holds it exactly."""
    return zlib.crc32(repr(values).encode())


def _require_same(mark: Tensor, name: str, message: str) -> None:
    same = (group.stack(mark, name) == mark).all()
    if not mark.is_cpu:
        private.assert_on_device(same, message)
    elif not same:
        raise ValueError(message)


def _in_words(description: Sequence[int]) -> str:
    words = []
    for start in range(0, FIELDS * _MOST_TENSORS, FIELDS):
        rows, kind, needs_grad, dims, first, second = description[start : start + FIELDS]
        if 0 <= kind < len(_TYPES):
            sizes = [first, rows, second] if dims == 3 else [rows, first, second][:dims]
            shape = str(tuple(sizes)) if dims <= 3 else f"{dims} dimensions"
            words.append(f"{shape} of {_TYPES[kind]}{' with a gradient' * needs_grad}")
    return f"[{', '.join(words)}]"
