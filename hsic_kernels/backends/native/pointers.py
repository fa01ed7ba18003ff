"""Turns problems and tensors into the numbers and addresses that the kernels in csrc take.

The native kernels trust their arguments. A plan has checked the tensors of a program, and any other
tensor's address is taken by `pointer`, which checks.
"""

from typing import Any

import torch
from torch import Tensor

from hsic_kernels.backends.base import BLOCK_STEP, Gradients
from hsic_kernels.backends.native.table import table_of
from hsic_kernels.core import bandwidth
from hsic_kernels.core.fixed_point import Bank
from hsic_kernels.core.functions import built_in
from hsic_kernels.core.spec import Inputs, KernelSpec, Operand, Problem

# The numbers are those of the enums in csrc/shared/types.h and csrc/shared/problem.h.
_METRICS = "inner_product", "distance", "given", "precomputed"
STORAGE = torch.float16, torch.bfloat16, torch.float32, torch.float64
_MODES = "paired", "class_mean", "cka", "gram", "centered_gram", "median"
_BANDWIDTHS = "none", "number", "tensor", "per_member", "median"


def _kernel(kernel: KernelSpec) -> tuple[Any, ...]:
    """struct Kernel in csrc/shared/types.h. The last item keeps a table's addresses valid."""
    metric, found = _METRICS.index(kernel.metric), built_in(kernel)
    if found or kernel.metric != "distance":
        return metric, *(found or (0, 0.0, 0.0, ())), (0, 0, 0), None
    table = table_of(kernel)
    assert table
    return metric, 0, 0.0, table.harmless, (), tuple(t.data_ptr() for t in table[:3]), table


def problem_arguments(problem: Problem) -> tuple[Any, ...]:
    """struct Problem in csrc/shared/problem.h."""

    def operand(x: Operand) -> tuple[Any, ...]:
        return (
            *(STORAGE.index(x.dtype), *x.shape, *x.strides, _kernel(x.kernel)),
            *(_BANDWIDTHS.index(x.bandwidth), x.needs_grad, x.needs_sigma_grad),
        )

    return (
        *(_MODES.index(problem.mode), operand(problem.x), operand(problem.operands[-1])),
        *(problem.unbiased, problem.dtype == torch.float64),
        *(problem.tiles or (0, 0)),
    )


def input_arguments(inputs: Inputs) -> tuple[Any, ...]:
    """Two of struct Data in csrc/shared/problem.h."""
    x, y, sigma_x, sigma_y = inputs
    if sigma_x is not None and type(sigma_x) is not float:
        sigma_x = _sigma_argument(sigma_x)
    if sigma_y is not None and type(sigma_y) is not float:
        sigma_y = _sigma_argument(sigma_y)
    return x.data_ptr(), sigma_x, 0 if y is None else y.data_ptr(), sigma_y


def _sigma_argument(sigma: Any) -> Any:
    if isinstance(sigma, bandwidth.Sample):
        return sigma.rows.data_ptr(), sigma.slots.data_ptr()
    return sigma.data_ptr() if isinstance(sigma, Tensor) else float(sigma)


def gradient_arguments(gradients: Gradients) -> list[int]:
    addresses = []
    for gradient in gradients:  # Before Python 3.12, a comprehension is a call of its own.
        addresses.append(0 if gradient is None else gradient.data_ptr())
    return addresses


def block_arguments(problem: Problem, rows: slice, cols: slice, block: Tensor) -> tuple[int, ...]:
    """The first row and the one past the last, the same for the columns, and the block."""
    down, across = (range(problem.n)[span] for span in (rows, cols))
    in_order = down == across or (down.stop <= across.start and down.stop % BLOCK_STEP == 0)
    if down.start % BLOCK_STEP or across.start % BLOCK_STEP or not in_order:
        raise ValueError(f"{rows} and {cols} are no block on or above the diagonal")
    address = pointer(block, problem.dtype, (len(down), len(across)), problem.device)
    return down.start, down.stop, across.start, across.stop, address


def bank_arguments(bank: Bank) -> tuple[Any, ...]:
    queue, gram_sum, kernel, inverse = bank
    classes, n, d = shape = queue.shape
    (digits, lowest), dtype, device = bank.format, queue.dtype, queue.device
    queue_at, storage = pointer(queue, dtype, shape, device), STORAGE.index(dtype)
    sum_at = 0 if gram_sum is None else pointer(gram_sum, torch.int64, (n, n, digits), device)
    return queue_at, storage, classes, n, d, sum_at, digits, lowest, _kernel(kernel), inverse


def enqueue_arguments(bank: Bank, cursor: Tensor, rows: Tensor, labels: Tensor) -> tuple[int, ...]:
    (classes, _, d), count, device = bank.queue.shape, rows.shape[0], bank.queue.device
    return (
        pointer(cursor, torch.int64, (classes,), device),
        pointer(rows, bank.queue.dtype, (count, d), device),
        pointer(labels, torch.int64, (count,), device),
        count,
    )


def mean_arguments(bank: Bank, matrix: Tensor) -> tuple[int, int]:
    """The matrix is new, so its address needs no check."""
    size = matrix.shape[0]
    if bank.gram_sum is None or not 0 < size <= bank.queue.shape[1]:
        raise ValueError(f"the bank keeps no sum of {size} slots")
    return size, matrix.data_ptr()


def pointer(x: Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> int:
    """The address of a contiguous tensor."""
    if not (x.dtype == dtype and x.shape == shape and x.device == device and x.is_contiguous()):
        raise ValueError(
            f"the native kernels expected a tensor of {dtype} and shape {tuple(shape)} on "
            f"{device}, got {x.dtype}, shape {tuple(x.shape)} and strides {x.stride()} on "
            f"{x.device}"
        )
    address, size = x.data_ptr(), dtype.itemsize
    if not 0 < x.nbytes <= x.untyped_storage().nbytes() - x.storage_offset() * size:
        raise ValueError(f"a tensor of shape {tuple(shape)} has no storage for its elements")
    if address % size:
        raise ValueError(f"a tensor of {dtype} starts at an unaligned address; clone it")
    return address
