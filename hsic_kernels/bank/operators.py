"""What a bank does with its tensors, and the same as operators that the compiler keeps in place.

A fixed-point sum is current while it has had as many writes as its queue, by PyTorch's count.
`enqueue` advances both, as does a compiled graph that holds it. Any other write to the queue
advances only one, and the next use of the sum then computes it afresh.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hsic_kernels import backends
from hsic_kernels.backends import base, trust
from hsic_kernels.backends.base import Backend
from hsic_kernels.bank import labels as label_checks
from hsic_kernels.core.fixed_point import Bank
from hsic_kernels.core.functions import as_function
from hsic_kernels.core.private import write_count
from hsic_kernels.core.spec import KernelSpec
from hsic_kernels.engine import fallback
from hsic_kernels.engine.operators import opaque

_KERNEL = "str metric, str function, float[] parameters, float inverse, str backend"
_NEW_PAGES_FROM = 32 << 20  # Bytes. Smaller blocks are used again by glibc.

# The native kernels release the GIL, and a queue and its sum must change together. A tensor has no
# place for a lock that the operators could find, so there is one for all banks.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)  # The thread that held it is not there.


class Queues:
    """A bank's tensors and kernel, with the back end that serves them."""

    def __init__(self, queue: Tensor, gram_sum: Tensor | None, *options: Any) -> None:
        metric, function, parameters, inverse, self._name = options
        kernel = as_function(KernelSpec(metric, function, tuple(parameters)))
        self._bank = Bank(queue, gram_sum, kernel, inverse)
        self._backend = self._choose()

    def rebuild(self) -> None:
        with _lock:
            while not self._update(0, self._backend.bank_rebuild):
                pass
            if self._bank.gram_sum is not None:
                trust.note_writer(self._bank.gram_sum, self._backend)

    def enqueue(self, cursor: Tensor, rows: Tensor, labels: Tensor, ignore_index: int) -> None:
        queue = self._bank.queue
        if not rows.shape[0]:
            return
        # Always a copy: the rows may be a part of the queue.
        rows = base.allocate(queue, rows.shape, queue.dtype).copy_(rows)
        labels = label_checks.screen(rows, labels.long(), queue.shape[0], ignore_index)
        with _lock:
            missed = int(self._is_stale())
            increment_version([queue, cursor])
            while not self._update(missed, self._backend.bank_enqueue, cursor, rows, labels):
                missed = 1

    def mean(self, size: int) -> Tensor:
        """The centred mean over classes of the Gram matrices of the first `size` slots."""
        matrix = base.allocate(self._bank.queue, (size, size), torch.float64)
        with _lock:
            if self._is_stale():
                self.rebuild()
            while not self._run(self._backend.bank_mean, matrix):
                pass
        return matrix

    def _choose(self) -> Backend:
        queue, _, kernel, _ = self._bank
        name = backends.choose(self._name, queue.device, kernel, width=queue.shape[2])
        return backends.BACKENDS[name]

    def _is_stale(self) -> bool:
        """Another back end rounds the terms differently, and could not take them out exactly."""
        gram_sum = self._bank.gram_sum
        if gram_sum is None:
            return False
        return bool(self._missed_writes()) or not trust.may_read(gram_sum, self._backend)

    def _missed_writes(self) -> int:
        queue, gram_sum, _, _ = self._bank
        return 0 if gram_sum is None else write_count(queue) - write_count(gram_sum)

    def _run(self, function: Callable[..., None], *arguments: Tensor) -> bool:
        """Calls a function of the back end. False means that the next one has taken its place."""
        try:
            function(self._bank, *arguments)
        except Exception as error:
            if not fallback.retire(self._name, self._backend, self._bank.queue.device, error):
                raise
            self._backend = self._choose()
            return False
        return True

    def _update(self, missed: int, function: Callable[..., None], *arguments: Tensor) -> bool:
        """The same, after which the sum has `missed` so many writes."""
        queue, gram_sum, _, _ = self._bank
        done = False
        try:
            done = self._run(function, *arguments)
        finally:
            missed = missed if done else 1  # Ctrl-C, for one, leaves the sum half made.
            if gram_sum is not None and (excess := self._missed_writes() - missed):
                increment_version([gram_sum if excess > 0 else queue] * abs(excess))
        return done


def _empty_like(queue: Tensor) -> Tensor:
    """Contiguous. A large one is new memory from the system each time, and faulting that in would
    take eight times as long as the copy. NumPy asks for huge pages, and torch does not."""
    if not queue.is_cpu or queue.nbytes < _NEW_PAGES_FROM:
        return base.allocate(queue, queue.shape, queue.dtype)
    return torch.from_numpy(np.empty(queue.nbytes, np.uint8)).view(queue.dtype).view(queue.shape)


def copy_classes(queue: Tensor, classes: Tensor | None) -> Tensor:
    """Some classes or all, as they are between two enqueues."""
    with _lock:
        if classes is None:
            return _empty_like(queue).copy_(queue)
        if classes.is_cpu:
            label_checks.check_now("classes", classes, queue.shape[0])
        return queue.index_select(0, classes.to(queue.device, torch.int64))


@opaque(
    "bank_enqueue(Tensor(a!) queue, Tensor(b!)? gram_sum, Tensor(c!) cursor, Tensor rows, "
    f"Tensor labels, int ignore_index, {_KERNEL}) -> ()"
)
def enqueue(real: bool, queue: Tensor, gram_sum: Tensor | None, *rest: Any) -> None:
    if real:
        Queues(queue, gram_sum, *rest[4:]).enqueue(*rest[:4])


@opaque(f"bank_mean(Tensor queue, Tensor gram_sum, SymInt size, {_KERNEL}) -> Tensor")
def mean(real: bool, queue: Tensor, gram_sum: Tensor, size: int, *options: Any) -> Tensor:
    """It is a function of the queue alone. The sum is its cache, which it renews if it must."""
    if real:
        return Queues(queue, gram_sum, *options).mean(size)
    return base.allocate(queue, (size, size), torch.float64)


@opaque("bank_copy(Tensor queue, Tensor? classes) -> Tensor")
def copy(real: bool, queue: Tensor, classes: Tensor | None) -> Tensor:
    """The compiler would drop a plain copy, or put it off until the queue has changed."""
    if real:
        return copy_classes(queue, classes)
    count = (queue if classes is None else classes).shape[0]
    return base.allocate(queue, (count, *queue.shape[1:]), queue.dtype)
