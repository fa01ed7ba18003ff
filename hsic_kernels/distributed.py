"""The global batch of several processes, on torch.distributed."""

from torch import Tensor

from hsic_kernels.core import checks
from hsic_kernels.sharing.group import Group, Peers
from hsic_kernels.sharing.rows import Rows


def gather_rows(x: Tensor, process_group: Group = None, *, equal_shares: bool = False) -> Tensor:
    """Joins each process's (n,), (n, d) or (batch, n, d) along n, in the order of their ranks.

    The shares may be unequal, or empty. Each process gets the sum of all processes' gradients for
    its own rows, so that DistributedDataParallel gives the gradient of the mean of their losses.

    Args:
        x: This process's rows. The processes' tensors may differ only in n.
        process_group: The processes that take part. By default, all.
        equal_shares: Promises that all have the same n. Then nothing waits for the device, and a
            compiled graph does not break. A broken promise is an error in all processes, which on
            a GPU is a device-side assertion.

    Example:
        >>> import torch
        >>> gather_rows(torch.zeros(4, 2)).shape  # With one process, x itself.
        torch.Size([4, 2])
    """
    if (peers := Peers.of(process_group)) is None:
        checks.check_features("x", x)
        return x
    checks.check_tensor("x", x)
    return Rows({"x": x}, peers, equal_shares).join()[0]
