"""The public functions."""

from torch import Tensor

from hsic_kernels.core import checks, two_samples
from hsic_kernels.core.arrays import Data
from hsic_kernels.core.checks import kernel_spec
from hsic_kernels.core.spec import DISTANCE, Inputs, Mode, Spec, promoted_type, with_float64
from hsic_kernels.engine.autograd import evaluate
from hsic_kernels.kernels import Gaussian, Kernel, Linear
from hsic_kernels.sharing import routes
from hsic_kernels.sharing.group import Group, Peers

_LINEAR = Linear()


def hsic(
    x: Data,
    y: Data,
    kernel: Kernel = Gaussian(),
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
    global_batch: bool = False,
    process_group: Group = None,
    equal_shares: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The Hilbert-Schmidt independence criterion between the rows of x and the rows of y.

    It is tr(KHLH) / (n - 1)², for the Gram matrices K and L and with H = I - 11ᵀ/n.

    Args:
        x: (n,), (n, d) or (batch, n, d), of any real type and with any strides.
        y: The same, with the same n. Its width may differ, and batches broadcast.
        kernel: The kernel for x, and for y unless `kernel_y` is given.
        kernel_y: The kernel for y.
        unbiased: Takes the estimator of Song et al. (2012), which can be negative and needs n >= 4.
        global_batch: Under torch.distributed, takes the rows of all processes, which share out the
            work. All must make the call, and all get the same result.
        process_group: Those processes. By default, all.
        equal_shares: Promises that they all have the same number of rows, as for `gather_rows`.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        A scalar, or (batch,). float64 if either input is, and float32 otherwise.

    Example:
        >>> import torch
        >>> x = torch.linspace(-1, 1, 100, requires_grad=True)
        >>> loss = hsic(x, x.square())
        >>> loss.backward()
        >>> round(loss.item(), 3), x.grad.shape
        (0.032, torch.Size([100]))
    """
    call = _pair("paired", x, y, kernel, kernel_y, unbiased, backend)
    return routes.of_rows(*call, process_group, equal_shares) if global_batch else evaluate(*call)


def cka(
    x: Data,
    y: Data,
    kernel: Kernel = Linear(),
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
    global_batch: bool = False,
    process_group: Group = None,
    equal_shares: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Centred kernel alignment: hsic(x, y) / sqrt(hsic(x, x) hsic(y, y)), from one pass.

    A constant input gives 0 and a zero gradient.

    Args:
        x: (n,), (n, d) or (batch, n, d), of any real type and with any strides.
        y: The same, with the same n. Its width may differ, and batches broadcast.
        kernel: The kernel for x, and for y unless `kernel_y` is given.
        kernel_y: The kernel for y.
        unbiased: Takes the unbiased estimator for all three terms. Prefer it if d is more than n.
        global_batch: Under torch.distributed, takes the rows of all processes, which share out the
            work. All must make the call, and all get the same result.
        process_group: Those processes. By default, all.
        equal_shares: Promises that they all have the same number of rows, as for `gather_rows`.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        A scalar, or (batch,). float64 if either input is, and float32 otherwise.

    Example:
        >>> import torch
        >>> x = torch.randn(100, 8)
        >>> cka(x, 3 * x.flip(1) + 1)
        tensor(1.)
    """
    call = _pair("cka", x, y, kernel, kernel_y, unbiased, backend)
    return routes.of_rows(*call, process_group, equal_shares) if global_batch else evaluate(*call)


def conditional_hsic(
    q: Data, bank: Data, kernel: Kernel = Gaussian(), *, backend: str = "auto"
) -> Tensor:
    """The mean over classes c of the biased hsic(q, bank[c]).

    It takes one Gram matrix of q, and one backward product, however many classes there are.

    Args:
        q: (n,), (n, d) or (batch, n, d). Each entry of a batch meets every class.
        bank: (classes, n, d). Its width may differ from that of q.
        kernel: The kernel for both. A tensor sigma has one element.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        A scalar, or (batch,). float64 if either input is, and float32 otherwise.

    Example:
        >>> import torch
        >>> q, bank = torch.randn(64, 8), torch.randn(10, 64, 8)
        >>> torch.allclose(conditional_hsic(q, bank), hsic(q, bank).mean())
        True
    """
    return evaluate(*_pair("class_mean", q, bank, kernel, None, False, backend))


def mmd(
    x: Data,
    y: Data,
    kernel: Kernel = Gaussian(),
    *,
    unbiased: bool = False,
    global_batch: bool = False,
    process_group: Group = None,
    equal_shares: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The squared maximum mean discrepancy between two samples (Gretton et al., 2012).

    It is the mean of the kernel within x, plus that within y, less twice that between them.

    Args:
        x: (n,), (n, d) or (batch, n, d), of any real type and with any strides.
        y: (m,), (m, d) or (batch, m, d), of the same width. Batches broadcast.
        kernel: The median rule looks at the rows of both. `Distance()` gives the energy distance.
        unbiased: Leaves out each row's pair with itself. It can be negative, and needs n, m >= 2.
        global_batch: Under torch.distributed, takes the rows of all processes, which share out the
            work. All must make the call, and all get the same result.
        process_group: Those processes. By default, all.
        equal_shares: Promises that they all have the same number of rows, as for `gather_rows`.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        A scalar, or (batch,). float64 if either input is, and float32 otherwise.

    Example:
        >>> import torch
        >>> x, y = torch.tensor([0.0, 1.0, 2.0]), torch.tensor([3.0, 5.0])
        >>> mmd(x, y, Linear())  # The squared distance between the means.
        tensor(9.)
    """
    checks.check_has_rows("mmd", kernel)
    spec, inputs = _pair("paired", x, y, kernel, _LINEAR, unbiased, backend)
    peers = Peers.of(process_group) if global_batch else None
    if peers:
        x, y = routes.rows_of(spec, inputs, peers, equal_shares, paired=False).join()
    pooled, marks, n, m = two_samples.pool(x, y, bool(unbiased))
    inputs = Inputs(pooled, marks, kernel.sigma, None)
    value = (
        routes.of_joined(spec, inputs, peers, compared=True) if peers else evaluate(spec, inputs)
    )
    return value * two_samples.mmd_over_hsic(n, m, bool(unbiased))


def median_bandwidth(x: Data, *, backend: str = "auto") -> Tensor:
    """The sigma that the median rule takes: the lower median of the distances that are not zero.

    Args:
        x: (n,), (n, d) or (batch, n, d). Above 4,096 rows, the rule looks at a fixed sample.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        A differentiable float64 scalar, or (batch,). It is 1 if all rows are equal.

    Example:
        >>> import torch
        >>> median_bandwidth(torch.tensor([0.0, 1.0, 4.0])).item()
        3.0
    """
    spec = Spec("median", Gaussian.spec, Gaussian.spec, False, backend)
    return evaluate(spec, Inputs(x, None, None, None))


def gram(
    x: Data, kernel: Kernel = Gaussian(), *, centered: bool = False, backend: str = "auto"
) -> Tensor:
    """The Gram matrix K of the rows of x.

    Args:
        x: (n,), (n, d) or (batch, n, d), of any real type and with any strides.
        kernel: The kernel k, with K[i, j] = k(x[i], x[j]).
        centered: Gives HKH, with H = I - 11ᵀ/n, in place of K.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        (n, n), or (batch, n, n). float64 if x is, and float32 otherwise.

    Example:
        >>> import torch
        >>> gram(torch.tensor([0.0, 2.0]), Linear(), centered=True).tolist()
        [[1.0, -1.0], [-1.0, 1.0]]
    """
    both = kernel_spec("kernel", kernel)
    spec = Spec("centered_gram" if centered else "gram", both, both, False, backend)
    if both == DISTANCE:  # Distances have no bounds, and a matrix is not redone in float64.
        x = checks.as_tensor("x", x)
        return evaluate(spec, Inputs(with_float64(x).double(), None, None, None)).to(
            x.device, promoted_type(x)
        )
    return evaluate(spec, Inputs(x, None, kernel.sigma, None))


def _pair(
    mode: Mode,
    x: Data,
    y: Data,
    kernel: Kernel,
    kernel_y: Kernel | None,
    unbiased: bool,
    backend: str,
) -> tuple[Spec, Inputs]:
    first = second = kernel_spec("kernel", kernel)
    if kernel_y is None:
        kernel_y = kernel
    else:
        second = kernel_spec("kernel_y", kernel_y)
    spec = Spec(mode, first, second, bool(unbiased), backend)
    return spec, Inputs(x, y, kernel.sigma, kernel_y.sigma)
