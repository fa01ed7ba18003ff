"""A process group, and the exchanges that all else is made of. They know nothing of autograd."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Optional, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.core import private
from hsic_kernels.core.spec import promoted_type

if TYPE_CHECKING:  # A build without torch.distributed has no such class.
    from torch.distributed import ProcessGroup

Group: TypeAlias = Optional["ProcessGroup"]
_AVAILABLE = dist.is_available()
# Up to so many bytes of all processes, a sum is quicker by a gather than by an all-reduce, which
# has twice the rounds.
_FEW_BYTES = 1 << 20


def processes(group: Group = None) -> int:
    """How many there are in the group: 1 without torch.distributed, and -1 from outside of it."""
    return dist.get_world_size(group) if _AVAILABLE and dist.is_initialized() else 1


class Peers(NamedTuple):
    """A group by its name, which an operator can take. The default group has the empty one."""

    name: str
    rank: int
    size: int

    @classmethod
    def of(cls, group: Group) -> "Peers | None":
        """None for a process that is alone."""
        if (size := processes(group)) == 1:
            return None
        if size < 0:
            raise ValueError("this process is not a member of process_group")
        return cls("" if group is None else group.group_name, dist.get_rank(group), size)

    @classmethod
    def named(cls, name: str) -> "Peers":
        group = _find(name)
        return cls(name, dist.get_rank(group), dist.get_world_size(group))

    def split(self, count: int) -> list[int]:
        """Even shares of so many things."""
        return [(count + rank) // self.size for rank in range(self.size)]

    def own(self, shares: Sequence[int]) -> slice:
        """Where this process's share lies in the whole."""
        start = sum(shares[: self.rank])
        return slice(start, start + shares[self.rank])


def row_axis(x: Tensor) -> int:
    return 1 if x.dim() == 3 else 0


def stack(x: Tensor, name: str) -> Tensor:
    """All-gather: (processes, *x.shape), for an x of the same shape and type in each process."""
    group = _find(name)
    stacked = base.allocate(x, (dist.get_world_size(group), *x.shape), x.dtype)
    if x.numel():
        # Newer versions of torch warn of the older name.
        all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        all_gather(_bytes(stacked), _bytes(x.contiguous()), group=group)
    return stacked


def add_up(x: Tensor, name: str) -> Tensor:
    """All-reduce, into a new tensor."""
    if x.nbytes * processes(_find(name)) <= _FEW_BYTES:
        return stack(x, name).sum(0)
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=_find(name))
    return total


def join(x: Tensor, shares: Sequence[int], name: str) -> Tensor:
    """The rows of all processes, which have `shares` of them."""
    axis, most = row_axis(x), max(shares)
    if x.shape[axis] < most:
        padded = x.new_zeros(resized(x, most))
        padded.narrow(axis, 0, x.shape[axis]).copy_(x)
        x = padded
    stacked = stack(x, name)
    if axis == 0 and min(shares) == most:
        return stacked.flatten(0, 1)
    parts = zip(stacked, shares, strict=True)
    return torch.cat([part.narrow(axis, 0, rows) for part, rows in parts], axis)


def scatter_sums(x: Tensor, shares: Sequence[int], name: str) -> Tensor:
    """Reduce-scatter: this process's rows of the sum of all processes' x.

    Each sends the others their rows, and adds up what it gets. That takes the bytes of a library's
    own reduce-scatter, and unlike it needs no padding, adds 16-bit numbers in float32, and has a
    fixed order. Under gloo it is also three times as fast.
    """
    peers, rows = Peers.named(name), x.movedim(row_axis(x), 0).contiguous()
    own, row_bytes = shares[peers.rank], math.prod(rows.shape[1:]) * x.itemsize
    received = base.allocate(x, (peers.size, own, *rows.shape[1:]), x.dtype)
    if x.numel():
        sizes = [own * row_bytes] * peers.size, [count * row_bytes for count in shares]
        dist.all_to_all_single(_bytes(received), _bytes(rows), *sizes, group=_find(name))
    total = received.sum(0, dtype=promoted_type(x)).to(x.dtype)
    return total.movedim(0, row_axis(x)).contiguous()


def resized(x: Tensor, rows: int) -> list[int]:
    """The shape of x, with another number of rows."""
    return [rows if axis == row_axis(x) else size for axis, size in enumerate(x.shape)]


def _find(name: str) -> Group:
    return private.process_group(name) if name else None


def _bytes(x: Tensor) -> Tensor:
    """Of a contiguous tensor. Every library can send these, whatever types it knows."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
