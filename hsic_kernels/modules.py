"""torch.nn modules."""

from dataclasses import replace

from torch import Tensor, nn

from hsic_kernels import backends
from hsic_kernels.core import checks
from hsic_kernels.functional import hsic
from hsic_kernels.kernels import Gaussian, Kernel, Radial
from hsic_kernels.sharing.group import Group


class KernelModule(nn.Module):
    """Holds a kernel inside a module. Calling it returns the kernel.

    A bandwidth that is an nn.Parameter becomes a parameter of the module, and any other tensor a
    buffer, so that optimisers, state_dict and .to() find it.

    Args:
        kernel: Any kernel.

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
        self._kernel = kernel
        if self.sigma is not None and isinstance(kernel, Radial):
            self._kernel = replace(kernel, sigma=None)

    def forward(self) -> Kernel:
        if self.sigma is not None and isinstance(self._kernel, Radial):
            return replace(self._kernel, sigma=self.sigma)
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
        global_batch: Under torch.distributed, takes the rows of all processes, which share out the
            work. All must make the call, and all get the same result.
        process_group: Those processes. By default, all.
        equal_shares: Promises that they all have the same number of rows, as for `gather_rows`.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Example:
        >>> import torch
        >>> HSICLoss(unbiased=True)(torch.randn(3, 32, 8), torch.randn(32, 2)).shape
        torch.Size([3])
    """

    equal_shares = False

    def __init__(
        self,
        kernel: Kernel = Gaussian(),
        kernel_y: Kernel | None = None,
        *,
        unbiased: bool = False,
        global_batch: bool = False,
        process_group: Group = None,
        equal_shares: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        backends.check_name(backend)
        if kernel_y is not None:
            checks.kernel_spec("kernel_y", kernel_y)
        for each in (kernel, kernel_y or kernel) if global_batch else ():
            checks.check_has_rows("a global batch", each)
        self.kernel = KernelModule(kernel)
        self.kernel_y = None if kernel_y is None else KernelModule(kernel_y)
        self.unbiased = unbiased
        self.global_batch, self.process_group = global_batch, process_group
        self.equal_shares, self.backend = equal_shares, backend

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """x and y are (n,), (n, d) or (batch, n, d), as for `hsic`."""
        return hsic(
            x,
            y,
            self.kernel(),
            None if self.kernel_y is None else self.kernel_y(),
            unbiased=self.unbiased,
            global_batch=self.global_batch,
            process_group=self.process_group,
            equal_shares=self.equal_shares,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"unbiased={self.unbiased}, backend={self.backend!r}"
