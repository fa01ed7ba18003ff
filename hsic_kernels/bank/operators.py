"""What a bank does with its tensors. The compiler sees each as an operator that works in place.

A fixed-point sum is current while it has had as many writes as its queue, by PyTorch's count.
`enqueue` advances both, as does a compiled graph that holds it. Any other write to the queue
advances only one, and the next use of the sum then computes it afresh.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hsic_kernels import backends
from hsic_kernels.backends import base
from hsic_kernels.bank import labels as label_checks
from hsic_kernels.core.fixed_point import Bank
from hsic_kernels.core.private import write_count
from hsic_kernels.core.spec import KernelSpec
from hsic_kernels.engine.autograd import is_eager
from hsic_kernels.engine.operators import opaque

_KERNEL = "str metric, str function, float[] parameters, float inverse, str backend"

# The native kernels release the GIL, and a queue and its sum must change together. A tensor has no
# place for a lock that the operators could find, so there is one for all banks.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)  # The thread that held it is not there.


def _operator(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like engine.operators.opaque, but an eager call goes straight to the function."""

    def define(function: Callable[..., Any]) -> Callable[..., Any]:
        operator = opaque(schema)(function)

        def call(*arguments: Any) -> Any:
            if is_eager(arguments[:5]) and not arguments[0].is_meta:
                return function(True, *arguments)
            return operator(*arguments)

        return call

    return define


def _open(queue: Tensor, gram_sum: Tensor | None, options: Any) -> tuple[Bank, base.Backend]:
    metric, function, parameters, inverse, backend = options
    kernel = KernelSpec(metric, function, tuple(parameters))
    name = backends.choose(backend, queue.device, kernel)
    return Bank(queue, gram_sum, kernel, inverse), backends.BACKENDS[name]


def _missed_writes(bank: Bank) -> int:
    return 0 if bank.gram_sum is None else write_count(bank.queue) - write_count(bank.gram_sum)


def _set_missed_writes(bank: Bank, count: int) -> None:
    if bank.gram_sum is not None and (excess := _missed_writes(bank) - count):
        increment_version([bank.gram_sum if excess > 0 else bank.queue] * abs(excess))


def rebuild(queue: Tensor, gram_sum: Tensor, *options: Any) -> None:
    bank, backend = _open(queue, gram_sum, options)
    with _lock:
        try:
            backend.bank_rebuild(bank)
        except BaseException:  # Such as Ctrl-C. The sum is then half made.
            _set_missed_writes(bank, 1)
            raise
        _set_missed_writes(bank, 0)


@_operator(
    "bank_enqueue(Tensor(a!) queue, Tensor(b!)? gram_sum, Tensor(c!) cursor, Tensor rows, "
    f"Tensor labels, int ignore_index, {_KERNEL}) -> ()"
)
def enqueue(
    real: bool,
    queue: Tensor,
    gram_sum: Tensor | None,
    cursor: Tensor,
    rows: Tensor,
    labels: Tensor,
    ignore_index: int,
    *options: Any,
) -> None:
    if not real or not rows.shape[0]:
        return
    bank, backend = _open(queue, gram_sum, options)
    # Always a copy: the rows may be a part of the queue.
    rows = base.allocate(queue, rows.shape, queue.dtype).copy_(rows)
    labels = label_checks.screen(rows, labels.long(), queue.shape[0], ignore_index)
    with _lock:
        missed = _missed_writes(bank)
        try:
            backend.bank_enqueue(bank, cursor, rows, labels)
        except BaseException:  # Such as Ctrl-C. The sum is then half updated.
            missed = 1
            raise
        finally:
            increment_version([queue, cursor])
            _set_missed_writes(bank, missed)


@_operator(f"bank_mean(Tensor queue, Tensor gram_sum, SymInt size, {_KERNEL}) -> Tensor")
def mean(real: bool, queue: Tensor, gram_sum: Tensor, size: int, *options: Any) -> Tensor:
    """The centred mean over classes of the Gram matrices of the first `size` slots.

    It is a function of the queue alone. The sum is its cache, which it renews if it must.
    """
    matrix = base.allocate(queue, (size, size), torch.float64)
    if real:
        bank, backend = _open(queue, gram_sum, options)
        with _lock:
            if _missed_writes(bank):
                rebuild(queue, gram_sum, *options)
            backend.bank_mean(bank, matrix)
    return matrix


@_operator("bank_copy(Tensor queue, Tensor? classes) -> Tensor")
def _copy(real: bool, queue: Tensor, classes: Tensor | None) -> Tensor:
    with _lock:
        if classes is None:
            return queue.clone(memory_format=torch.contiguous_format)
        if real and classes.is_cpu:
            label_checks.check_now("classes", classes, queue.shape[0])
        return queue.index_select(0, classes.to(queue.device, torch.int64))


def copy(queue: Tensor, classes: Tensor | None) -> Tensor:
    """Some classes or all. The compiler would drop a plain copy, or put it off until too late."""
    copied: Tensor = _copy(queue, classes)
    return copied
