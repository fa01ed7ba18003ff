"""CKA over a data set that comes in batches."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.core import checks
from hsic_kernels.core.arrays import Data
from hsic_kernels.core.estimators import alignment
from hsic_kernels.core.spec import promoted_type
from hsic_kernels.kernels import Kernel, Linear
from hsic_kernels.sharing.group import Group, Peers
from hsic_kernels.similarity.pairwise import Layers, as_layer, pairwise_hsic

Activations = Data | Iterable[Data]
LEAST_ROWS = 4  # Of a batch, for the unbiased estimator.
_T = TypeVar("_T")


def gather_objects(own: _T, group: Group) -> list[_T]:
    """That of each process, in the order of their ranks."""
    if (peers := Peers.of(group)) is None:
        return [own]
    found = [own] * peers.size
    dist.all_gather_object(found, own, group)
    return found


class StreamingCKA:
    """Minibatch CKA (Nguyen, Raghu and Kornblith 2021), for two layers or two lists of them.

    Each of CKA's three terms is the mean of the batches' unbiased HSIC, weighted by their rows. So
    the result does not lean on the batch size, and a short batch counts for no more than it holds.
    Only those sums are kept, and no gradient flows.

    Args:
        kernel: The kernel for the first layers, and for the second unless `kernel_y` is given.
        kernel_y: The kernel for the second layers.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Example:
        >>> metric = StreamingCKA()
        >>> for x in torch.randn(5, 32, 8):
        ...     metric.update([x, x.relu()], [2 * x])
        >>> metric.rows, metric.compute().shape
        (160, torch.Size([2, 1]))
    """

    def __init__(
        self, kernel: Kernel = Linear(), kernel_y: Kernel | None = None, *, backend: str = "auto"
    ) -> None:
        backends.check_name(backend)
        checks.kernel_spec("kernel", kernel)
        if kernel_y is not None:
            checks.kernel_spec("kernel_y", kernel_y)
        self.kernel, self.kernel_y, self.backend = kernel, kernel_y, backend
        self.reset()

    def reset(self) -> None:
        """Forgets every batch."""
        self.rows = 0
        self._sums: Tensor | None = None

    @torch.no_grad()
    def update(self, xs: Activations, ys: Activations | None = None) -> None:
        """Adds a batch of 4 rows or more. After an error, nothing has changed.

        Args:
            xs: A tensor of shape (n, ...) or a list of them, as for `pairwise_cka`.
            ys: The same. Without them, the `xs` are compared with each other.
        """
        single = Tensor, np.ndarray
        first = [xs] if isinstance(xs, single) else checks.as_list("xs", xs)
        second: Any = [ys] if isinstance(ys, single) else ys
        first[0] = x = as_layer("xs[0]", first[0])  # Flattening may copy, so it is kept.
        if (rows := len(x)) < LEAST_ROWS:
            raise ValueError(
                f"unbiased CKA needs 4 rows or more in each batch, and this one has {rows}; "
                "skip it, or pass drop_last=True to the DataLoader"
            )
        layers = Layers.checked(first, second, self.kernel, self.kernel_y, True, self.backend)
        # A tensor in place of a list has no dimension in the result.
        sides = (xs, layers.xs), (xs if ys is None else ys, layers.ys or layers.xs)
        shape = tuple(len(side) for given, side in sides if not isinstance(given, single))
        terms = pairwise_hsic(*layers.flatten()).view(3, *shape)
        self.add_terms(rows, terms, promoted_type(*layers.xs, *layers.ys), x.device)

    def compute(self, *, all_processes: bool = False, process_group: Group = None) -> Tensor:
        """CKA over the batches so far: a scalar for two tensors, and a matrix for two lists.

        Args:
            all_processes: Under torch.distributed, takes the batches of all processes, which must
                all call. Some may have none. Each keeps its own sums, and can go on adding.
            process_group: Those processes. By default, all.
        """
        if all_processes:
            whole = StreamingCKA(self.kernel, self.kernel_y)
            for state in gather_objects(self.state_dict(), process_group):
                whole.merge(state)
            return whole.compute().to(self._device if self.rows else "cpu")
        if self._sums is None:
            raise RuntimeError("there is no batch to compute CKA from; call update() first")
        return alignment(*self._sums).to(self._dtype).to(self._device)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that it has seen, on the CPU, for `torch.save`."""
        state: dict[str, Any] = {"kernels": self._describe_kernels(), "rows": self.rows}
        if self._sums is not None:
            state |= {"sums": self._sums.to("cpu", copy=True), "dtype": self._dtype}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes a state in place of its own. After an error, nothing has changed."""
        loaded = StreamingCKA(self.kernel, self.kernel_y, backend=self.backend)
        loaded.merge(state)
        vars(self).update(vars(loaded))

    def merge(self, state: Mapping[str, Any]) -> None:
        """Adds the batches in another's `state_dict`, such as that of another job."""
        if not isinstance(state, Mapping) or not {"kernels", "rows"} <= set(state):
            raise ValueError("state must come from StreamingCKA.state_dict()")
        if state["kernels"] != (own := self._describe_kernels()):
            raise ValueError(f"the state is for {state['kernels']}, and this metric for {own}")
        if rows := state["rows"]:
            device = self._device if self.rows else torch.device("cpu")
            self._add_sums(rows, state["sums"].clone(), state["dtype"], device)

    def add_terms(self, rows: int, terms: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        """Adds a batch whose HSIC of x with y, x with x and y with y is known, as (3, ...)."""
        self._add_sums(rows, rows * terms, dtype, device)

    def _add_sums(self, rows: int, sums: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        if self._sums is not None and self._sums.shape != sums.shape:
            raise ValueError(
                f"the batches so far give a result of shape {tuple(self._sums.shape[1:])}, and "
                f"this one {tuple(sums.shape[1:])}; call reset() before comparing other layers"
            )
        self._sums = sums if self._sums is None else self._sums.to(sums.device) + sums
        self._device, self._dtype = device, dtype
        self.rows += rows

    def _describe_kernels(self) -> str:
        kernels = self.kernel, self.kernel_y or self.kernel
        return " and ".join(map(_describe, kernels))


def _describe(kernel: Kernel) -> str:
    sigma = kernel.sigma.item() if isinstance(kernel.sigma, Tensor) else kernel.sigma
    numbers = ([] if sigma is None else [f"sigma={sigma:.6g}"]) + [
        *map(str, kernel.spec.parameters)
    ]
    return f"{type(kernel).__name__}({', '.join(numbers)})"
