"""CKA over a data set that comes in batches."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.core import checks
from hsic_kernels.core.estimators import alignment
from hsic_kernels.core.spec import promoted_type
from hsic_kernels.kernels import Kernel, Linear
from hsic_kernels.similarity.pairwise import Layers, pairwise_hsic

Activations = Tensor | Iterable[Tensor]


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
        first = [xs] if isinstance(xs, Tensor) else checks.as_list("xs", xs)
        second = [ys] if isinstance(ys, Tensor) else ys
        first[0] = checks.as_rows("xs[0]", first[0])  # Flattening may copy, so it is kept.
        if (rows := len(first[0])) < 4:
            raise ValueError(
                f"unbiased CKA needs 4 rows or more in each batch, and this one has {rows}; "
                "skip it, or pass drop_last=True to the DataLoader"
            )
        layers = Layers.checked(first, second, self.kernel, self.kernel_y, True, self.backend)
        # A tensor in place of a list has no dimension in the result.
        sides = (xs, layers.xs), (xs if ys is None else ys, layers.ys or layers.xs)
        shape = tuple(len(side) for given, side in sides if not isinstance(given, Tensor))
        if self._sums is not None and self._sums.shape[1:] != shape:
            raise ValueError(
                f"the batches so far give a result of shape {tuple(self._sums.shape[1:])}, and "
                f"this one {shape}; call reset() before comparing other layers"
            )
        sums = rows * pairwise_hsic(*layers.flatten()).view(3, *shape)
        self._sums = sums if self._sums is None else self._sums + sums.to(self._sums.device)
        self._device, self._dtype = first[0].device, promoted_type(*layers.xs, *layers.ys)
        self.rows += rows

    def compute(self) -> Tensor:
        """CKA over the batches so far: a scalar for two tensors, and a matrix for two lists."""
        if self._sums is None:
            raise RuntimeError("there is no batch to compute CKA from; call update() first")
        return alignment(*self._sums).to(self._dtype).to(self._device)
