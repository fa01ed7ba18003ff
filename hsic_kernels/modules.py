"""torch.nn modules."""

from torch import Tensor, nn

from hsic_kernels import backends
from hsic_kernels.core import checks
from hsic_kernels.distributed import Group, gather_rows
from hsic_kernels.functional import hsic
from hsic_kernels.kernels import Gaussian, Kernel, Radial


class KernelModule(nn.Module):
    """Holds a kernel inside a module. Calling it returns the kernel.

    A bandwidth that is an nn.Parameter becomes a parameter of the module, and any other tensor a
    buffer, so that optimisers, state_dict and .to() find it.

    Args:
        kernel: Gaussian, IMQ or Linear.

    Example:
        >>> import torch
        >>> held = KernelModule(Gaussian(nn.Parameter(torch.tensor(2.0))))
        >>> list(held.state_dict()), held().sigma is held.sigma
        (['sigma'], True)
    """

    sigma: Tensor | None

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        checks.kernel_spec("kernel", kernel)
        sigma = kernel.sigma
        if isinstance(sigma, nn.Parameter):
            self.sigma = sigma
        else:
            self.register_buffer("sigma", sigma if isinstance(sigma, Tensor) else None)
        self._kernel = kernel if self.sigma is None else type(kernel)()

    def forward(self) -> Kernel:
        if self.sigma is not None and isinstance(self._kernel, Radial):
            return type(self._kernel)(self.sigma)
        return self._kernel

    def extra_repr(self) -> str:
        return " ".join(repr(self.forward()).split())


class HSICLoss(nn.Module):
    """`hsic` as a module, called as `loss(x, y)`. A batch gives (batch,), with no reduction.

    Args:
        kernel: The kernel for x, and for y unless `kernel_y` is given. A sigma that is an
            nn.Parameter becomes a parameter of this module.
        kernel_y: The kernel for y.
        unbiased: Takes the estimator of Song et al. (2012) in place of tr(KHLH) / (n - 1)².
        global_batch: Under torch.distributed, the rows of all processes are joined first.
        process_group: Those processes. By default, all.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Example:
        >>> import torch
        >>> HSICLoss(unbiased=True)(torch.randn(3, 32, 8), torch.randn(32, 2)).shape
        torch.Size([3])
    """

    def __init__(
        self,
        kernel: Kernel = Gaussian(),
        kernel_y: Kernel | None = None,
        *,
        unbiased: bool = False,
        global_batch: bool = False,
        process_group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        backends.check_name(backend)
        if kernel_y is not None:
            checks.kernel_spec("kernel_y", kernel_y)
        self.kernel = KernelModule(kernel)
        self.kernel_y = None if kernel_y is None else KernelModule(kernel_y)
        self.unbiased = unbiased
        self.global_batch, self.process_group = global_batch, process_group
        self.backend = backend

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """x and y are (n,), (n, d) or (batch, n, d), as for `hsic`."""
        if self.global_batch:
            x, y = (gather_rows(rows, self.process_group) for rows in (x, y))
        kernel_y = None if self.kernel_y is None else self.kernel_y()
        return hsic(x, y, self.kernel(), kernel_y, unbiased=self.unbiased, backend=self.backend)

    def extra_repr(self) -> str:
        return f"unbiased={self.unbiased}, backend={self.backend!r}"
