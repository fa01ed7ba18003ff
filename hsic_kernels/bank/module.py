"""Queues of features, one for each class, that can keep the sum of their Gram matrices current."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hsic_kernels import backends
from hsic_kernels.bank import operators
from hsic_kernels.core import checks
from hsic_kernels.core.arrays import Data
from hsic_kernels.core.fixed_point import MOST_CLASSES, Format
from hsic_kernels.core.private import is_intercepted
from hsic_kernels.core.spec import GIVEN, Inputs, Spec
from hsic_kernels.engine.autograd import evaluate, is_eager
from hsic_kernels.kernels import Distance, Kernel, Linear, Radial
from hsic_kernels.modules import KernelModule
from hsic_kernels.sharing import routes
from hsic_kernels.sharing.group import Group, Peers, processes
from hsic_kernels.sharing.rows import Rows

# These are no buffers, or DistributedDataParallel would broadcast them at every step.
_STATE = "queue", "cursor"


def sum_pays_off(classes: int, d: int) -> bool:
    """Whether a step with the kept sum costs less than one that computes every class.

    The sum costs as much as 8 classes, and a part for each pair of slots that does not grow with d.
    That is fitted to benchmarks/test_bank_choice.py, whose steps enqueue half a queue's rows.
    """
    return classes > 8 + 3600 / (d + 64)


class GramBank(nn.Module):
    """First-in-first-out queues of features, one for each class, and HSIC against all of them.

    `bank.hsic(q)` is `conditional_hsic(q, bank.queue)`. With many classes, the bank keeps the sum
    of their Gram matrices current, so that this costs about as much as one class.

    Args:
        num_classes: The number of queues, up to 2²⁰.
        feature_dim: The width of their rows.
        queue_size: The number of rows in each, at least 2.
        kernel: The sum can be kept for Linear and Distance, or if sigma is a number. A tensor may
            change at any time, and the median rule does, so with those each call computes every
            class again.
        keep_sum: By default the sum is kept if the sizes say that this is faster. True or False
            decides it, as False does for a caller that only ever samples classes.
        ignore_index: `enqueue` skips the rows with this label, as cross-entropy does.
        seed: Of the standard normal noise that the queues start as. By default it comes from
            torch's global generator, or is 0 if the bank is shared by several processes.
        shared: Under torch.distributed, every process enqueues the rows of all, and so holds the
            same bank. They must then all make the same calls.
        process_group: The processes that share it. By default, all.
        equal_shares: Promises that they all pass the same number of rows, as for `gather_rows`.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Example:
        >>> from hsic_kernels import Gaussian
        >>> bank = GramBank(num_classes=10, feature_dim=8, queue_size=32, kernel=Gaussian(4.0))
        >>> bank.enqueue(torch.randn(3, 8), torch.tensor([2, -100, 2]))
        >>> int(bank.cursor.sum()), bank.hsic(torch.randn(32, 8)).shape
        (2, torch.Size([]))
    """

    queue: Tensor  # (num_classes, queue_size, feature_dim)
    cursor: Tensor  # The slot of each class's oldest row.
    kernel: KernelModule
    ignore_index, equal_shares = -100, False
    _gram_sum: Tensor | None
    _queues: operators.Queues | None  # None where the back end cannot run, as on the meta device.
    # The kernel, unless its sigma is a tensor. Calling the module is slow beside a small call.
    _plain_kernel: Kernel | None

    def __init__(
        self,
        num_classes: int,
        feature_dim: int,
        queue_size: int,
        kernel: Kernel,
        *,
        keep_sum: bool | None = None,
        ignore_index: int = -100,
        seed: int | None = None,
        shared: bool = True,
        process_group: Group = None,
        equal_shares: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        checks.check_count("num_classes", num_classes, 1, MOST_CLASSES)
        checks.check_count("feature_dim", feature_dim, 1)
        checks.check_count("queue_size", queue_size, 2)
        checks.check_count("ignore_index", ignore_index, -(2**63), 2**63 - 1)
        if seed is not None:
            checks.check_count("seed", seed, 0, 2**63 - 1)
        self.kernel, self.backend, self.keep_sum = KernelModule(kernel), backend, keep_sum
        self.shared, self.process_group, self._synchronized = shared, process_group, False
        self.ignore_index, self.equal_shares = int(ignore_index), equal_shares
        self.queue = torch.empty(num_classes, queue_size, feature_dim)
        self.cursor = torch.zeros(num_classes, dtype=torch.int64)
        if self.queue.is_meta or (seed is None and not self._is_shared()):
            self.queue.normal_()
        else:
            self.queue.normal_(generator=torch.Generator(self.queue.device).manual_seed(seed or 0))
        self.refresh()

    @property
    def keeps_sum(self) -> bool:
        """Whether it does so now, which `keep_sum`, the sizes and the kernel decide."""
        return self._gram_sum is not None

    def hsic(self, q: Data, classes: Data | None = None, *, gathered: bool = False) -> Tensor:
        """The mean over classes c of the biased HSIC of q with the first slots of queue[c].

        Args:
            q: (rows,), (rows, d) or (batch, rows, d), with 2 to queue_size rows of any width.
            classes: (count,), the labels to take the mean over, which are computed afresh. By
                default, all.
            gathered: Says that q comes from `gather_rows`, and so is the same in all processes. If
                they share the bank, they then share out the work too.

        Returns:
            A scalar, or (batch,).
        """
        # Only what is needed in order to count its rows. The call's plan has the other checks.
        if not (isinstance(q, Tensor) and 1 <= q.dim() <= 3 and q.device == self.queue.device):
            checks.check_features("q", q := checks.as_tensor("q", q, self.queue))
            self._check_device("q", q)
        rows, size = q.shape[1 if q.dim() == 3 else 0], self.queue.shape[1]
        if not 2 <= rows <= size:
            checks.check_count("the number of rows of q", rows, 2, size)
        self.synchronize()
        queue, kernel = self.queue, self._plain_kernel or self.kernel()
        peers = Peers.of(self.process_group) if gathered and self.shared else None
        run = partial(routes.of_joined, peers=peers) if peers else evaluate
        queues = None if is_intercepted((queue, classes)) else self._queues
        if classes is None and self._gram_sum is not None:
            if queues:
                matrix = queues.mean(rows)
            else:
                matrix = operators.mean(queue, self._gram_sum, rows, *self._options())
            spec = Spec("paired", kernel.spec, GIVEN, False, self.backend)
            if queue.dtype == torch.float64 and not q.is_complex():
                q = q.double()
            return run(spec, Inputs(q, matrix, kernel.sigma, None))
        if classes is not None:
            classes = checks.as_tensor("classes", classes, queue)
            checks.check_labels("classes", classes)
        queue = queue if rows == size else queue[:, :rows]
        learns = isinstance(kernel.sigma, Tensor) and kernel.sigma.requires_grad
        # An enqueue may come before the backward pass.
        if classes is not None or (torch.is_grad_enabled() and (q.requires_grad or learns)):
            queue = (operators.copy_classes if queues else operators.copy)(queue, classes)
        spec = Spec("class_mean", kernel.spec, kernel.spec, False, self.backend)
        return run(spec, Inputs(q, queue, kernel.sigma, kernel.sigma))

    def mean_gram(self, rows: int | None = None) -> Tensor:
        """The mean over classes of the centred Gram matrices of the first slots.

        Args:
            rows: How many slots. By default, all.

        Returns:
            (rows, rows) in float64. If the bank keeps no sum, it computes one for this call.
        """
        rows = self.queue.shape[1] if rows is None else rows
        checks.check_count("rows", rows, 1, self.queue.shape[1])
        self.synchronize()
        if not self._has_fixed_kernel():
            raise RuntimeError(
                "the mean Gram matrix takes Linear(), Distance() or a number for sigma"
            )
        gram_sum = self._new_sum() if self._gram_sum is None else self._gram_sum
        matrix: Tensor = operators.mean(self.queue, gram_sum, rows, *self._options())
        return matrix

    def enqueue(self, features: Data, labels: Data) -> None:
        """Replaces the oldest rows of each label's queue with `features`, in place.

        Rows that are not finite in the queue's type, as after an overflow in mixed precision, are
        skipped. Several threads may enqueue at once.

        Args:
            features: (rows, feature_dim). No gradient flows into the bank.
            labels: (rows,) integers, from 0 to num_classes - 1, or `ignore_index`. Any other is an
                error that changes nothing.
        """
        features = checks.as_tensor("features", features, self.queue)
        labels = checks.as_tensor("labels", labels, features)
        features = features.detach()
        if self._is_shared() and (peers := Peers.of(self.process_group)):
            # The other checks come after the gather, so that all processes raise.
            self._check_device("features", features)
            self.synchronize()
            own = {"features": features.to(self.queue.dtype), "labels": labels.to(features.device)}
            features, labels = Rows(own, peers, self.equal_shares).join()
        self.check_features("features", features)
        checks.check_labels("labels", labels, features.shape[0])
        arguments = self.cursor, features, labels, self.ignore_index
        if is_eager((features, labels)) and self._queues:
            self._queues.enqueue(*arguments)
        else:
            operators.enqueue(self.queue, self._gram_sum, *arguments, *self._options())

    def refresh(self) -> None:
        """Computes the sum afresh. Only a write that PyTorch cannot see, as through `queue.data` or
        NumPy, calls for this."""
        backends.check_name(self.backend)
        # PyTorch does not count the writes to a tensor that was made under inference_mode.
        with torch.inference_mode(False):
            for name in _STATE:
                if getattr(self, name).is_inference():
                    self.__dict__[name] = getattr(self, name).clone()
        kernel, (classes, _, d), device = self.kernel(), self.queue.shape, self.queue.device
        checks.check_has_rows("a bank", kernel)
        self._plain_kernel = None if isinstance(kernel.sigma, Tensor) else kernel
        self._gram_sum = self._queues = None
        wanted = self.keep_sum
        if wanted is None:
            wanted = sum_pays_off(classes, d)
        # A back end for another device waits for .to().
        if device.type == "meta" or not backends.can_run(self.backend, device):
            return
        # Apple's GPUs have no float64.
        gram_sum = (
            self._new_sum()
            if wanted and self._has_fixed_kernel() and device.type != "mps"
            else None
        )
        self._gram_sum, self._queues = (
            gram_sum,
            operators.Queues(self.queue, gram_sum, *self._options()),
        )

    def synchronize(self) -> None:
        """Gives all processes the first one's state, as DDP does for a model. The first use of a
        shared bank calls it, and later calls do nothing."""
        if self._synchronized or not self._is_shared():
            return
        for tensor in self.queue, self.cursor, *self.buffers():
            dist.broadcast(tensor, group=self.process_group, group_src=0)
        self.refresh()
        self._synchronized = True

    def check_features(self, argument: str, features: Tensor) -> None:
        """Raises unless they are (rows, feature_dim), and where the queue is."""
        _, _, width = (queue := self.queue).shape
        if not isinstance(features, Tensor) or features.dim() != 2 or features.shape[1] != width:
            checks.check_tensor(argument, features)
            raise ValueError(
                f"{argument} must have shape (rows, {width}), got {tuple(features.shape)}"
            )
        if features.device != queue.device:
            self._check_device(argument, features)

    def extra_repr(self) -> str:
        return f"queue={tuple(self.queue.shape)}, backend={self.backend!r}"

    def _check_device(self, argument: str, x: Tensor) -> None:
        if x.device != self.queue.device:
            raise ValueError(
                f"{argument} is on {x.device} and the queue on {self.queue.device}; "
                "move the module with .to(device)"
            )

    def _has_fixed_kernel(self) -> bool:
        kernel = self._plain_kernel
        if isinstance(kernel, Radial):
            # The sum holds terms from 0 to 1, which a function promises by defining this method.
            is_bounded = type(kernel).value_less_one is not Radial.value_less_one
            return is_bounded and kernel.sigma is not None
        return isinstance(kernel, (Linear, Distance))

    def _new_sum(self) -> Tensor:
        kernel, n = self.kernel(), self.queue.shape[1]
        with torch.inference_mode(False):
            gram_sum = self.cursor.new_empty(n, n, Format.of(kernel.spec).digits)
        operators.Queues(self.queue, gram_sum, *self._options()).rebuild()
        return gram_sum

    def _options(self) -> tuple[Any, ...]:
        """The operators' last arguments: the kernel, 1 / sigma, and the back end."""
        kernel = self._plain_kernel or self.kernel()
        sigma = kernel.sigma
        inverse = 1.0 if sigma is None or isinstance(sigma, Tensor) else 1 / float(sigma)
        return *kernel.spec, min(inverse, sys.float_info.max), self.backend

    def _is_shared(self) -> bool:
        return self.shared and processes(self.process_group) > 1

    # The rest keeps the sum current through all that PyTorch and users do to a module.

    def __setattr__(self, name: str, value: Any) -> None:
        built = "_gram_sum" in self.__dict__
        if name == "kernel" and not isinstance(value, KernelModule):
            value = KernelModule(value)
        if name == "backend":
            backends.check_name(value)
        if built and name in _STATE:
            old = getattr(self, name)
            if value.shape != old.shape:
                raise ValueError(
                    f"{name} must keep shape {tuple(old.shape)}, got {tuple(value.shape)}"
                )
            with torch.inference_mode(False):
                value = torch.empty_like(old).copy_(value.detach())
        super().__setattr__(name, value)
        if built and name in ("queue", "kernel", "backend", "keep_sum"):
            self.refresh()

    @contextmanager
    def _as_buffers(self) -> Iterator[None]:
        self._buffers.update({name: self.__dict__.pop(name) for name in _STATE})
        try:
            yield
        finally:
            queue, cursor = (self._buffers.pop(name) for name in _STATE)
            assert queue is not None
            assert cursor is not None
            self.__dict__.update(queue=queue.contiguous(), cursor=cursor.long().contiguous())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GramBank":
        before = self.queue
        with self._as_buffers():
            super()._apply(fn, recurse)
        if self.queue is not before:
            self.refresh()
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        with self._as_buffers():
            super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        del self._gram_sum  # With assign=True, __setattr__ must then take the tensors as they are.
        with self._as_buffers():
            super()._load_from_state_dict(*arguments)
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        # Another machine's back end may round the terms differently.
        return self.__dict__ | {"_gram_sum": None, "_queues": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # torch.multiprocessing hands every process the same memory, and each would write to it.
        if self.queue.is_cpu and self.queue.is_shared():
            self.__dict__.update(queue=self.queue.clone(), cursor=self.cursor.clone())
        self.refresh()
