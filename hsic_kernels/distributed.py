"""The global batch of several processes, on torch.distributed."""

from typing import TYPE_CHECKING, Any, Optional, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from hsic_kernels.core import checks

if TYPE_CHECKING:  # A build without torch.distributed has no such class.
    from torch.distributed import ProcessGroup

Group: TypeAlias = Optional["ProcessGroup"]
_AVAILABLE = dist.is_available()


def processes(group: Group = None) -> int:
    """How many there are in the group: 1 without torch.distributed."""
    return dist.get_world_size(group) if _AVAILABLE and dist.is_initialized() else 1


class _Sum(torch.autograd.Function):
    """Each process's loss depends on each share, so a share's gradient is the sum over them too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad_output, ctx.group), None


def gather_rows(x: Tensor, process_group: Group = None) -> Tensor:
    """Joins each process's (n,), (n, d) or (batch, n, d) along n, in the order of their ranks.

    The shares may be unequal, or empty. Each process gets the sum of all processes' gradients for
    its own rows, so that DistributedDataParallel gives the gradient of the mean of their losses.

    Args:
        x: This process's rows. The processes' tensors may differ only in n.
        process_group: The processes that take part. By default, all.

    Example:
        >>> gather_rows(torch.zeros(4, 2)).shape  # With one process, x itself.
        torch.Size([4, 2])
    """
    checks.check_features("x", x)
    if processes(process_group) == 1:
        return x
    axis, rank = max(x.dim() - 2, 0), dist.get_rank(process_group)
    shares = _shares(x, axis, rank, process_group)
    padding = [0, 0] * (x.dim() - 1 - axis) + [sum(shares[:rank]), sum(shares[rank + 1 :])]
    # Of the integers, only 64 bits are summed by every back end of torch.distributed.
    padded = torch.nn.functional.pad(x if x.is_floating_point() else x.long(), padding)
    joined: Tensor = _Sum.apply(padded, process_group)
    return joined.to(x.dtype)


_TYPES = torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64


def _shares(x: Tensor, axis: int, rank: int, group: Group) -> list[int]:
    """Processes that disagree on the rest would hang or mix up their numbers, so all raise."""
    kind = _TYPES.index(x.dtype if x.is_floating_point() else torch.int64)
    rest = [*x.shape[:axis], *x.shape[axis + 1 :], -1, -1][:2]
    own = [x.shape[axis], kind, x.requires_grad and torch.is_grad_enabled(), *rest]
    table = x.new_zeros((processes(group), len(own)), dtype=torch.int64)
    table[rank] = torch.tensor(own)
    dist.all_reduce(table, group=group)
    found: list[list[int]] = table.tolist()
    if any(row[1:] != own[1:] for row in found):
        each = (
            f"{_TYPES[kind]}, other sizes {[s for s in rest if s >= 0]}, requires_grad={bool(grad)}"
            for _, kind, grad, *rest in found
        )
        raise ValueError(f"the processes' tensors may differ only in rows, got: {'; '.join(each)}")
    return [row[0] for row in found]
