"""torch.nn modules."""

from torch import Tensor, nn

from hsic_kernels import backends, checks
from hsic_kernels.functional import hsic
from hsic_kernels.kernels import Gaussian, Kernel, Radial


class KernelModule(nn.Module):
    """Holds a kernel inside a module. Calling it returns the kernel.

    A bandwidth that is an nn.Parameter becomes a parameter of the module, and any other tensor a
    buffer, so that optimisers, state_dict and .to() find it.
    """

    sigma: Tensor | None

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        checks.check_kernel("kernel", kernel)
        sigma = kernel.sigma if isinstance(kernel, Radial) else None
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
    """`hsic` as a module: `HSICLoss(kernel)(x, y)`. A batch gives (batch,), with no reduction."""

    def __init__(
        self,
        kernel: Kernel = Gaussian(),
        kernel_y: Kernel | None = None,
        *,
        unbiased: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        backends.check_name(backend)
        if kernel_y is not None:
            checks.check_kernel("kernel_y", kernel_y)
        self.kernel = KernelModule(kernel)
        self.kernel_y = None if kernel_y is None else KernelModule(kernel_y)
        self.unbiased = unbiased
        self.backend = backend

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        kernel_y = None if self.kernel_y is None else self.kernel_y()
        return hsic(x, y, self.kernel(), kernel_y, unbiased=self.unbiased, backend=self.backend)

    def extra_repr(self) -> str:
        return f"unbiased={self.unbiased}, backend={self.backend!r}"
