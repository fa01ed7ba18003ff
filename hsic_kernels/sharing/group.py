"""A process group, and the exchanges that all else is made of. They know nothing of autograd."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Optional, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.core import private
from hsic_kernels.core.spec import promoted_type

if TYPE_CHECKING:  # A build without torch.distributed has no such class.
    from torch.distributed import ProcessGroup

Group: TypeAlias = Optional["ProcessGroup"]
Shares: TypeAlias = Sequence[int]  # How many rows, or other things, each process has.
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

    def own(self, shares: Shares) -> slice:
        """Where this process's share lies in the whole."""
        start = sum(shares[: self.rank])
        return slice(start, start + shares[self.rank])


def row_axis(x: Tensor) -> int:
    return 1 if x.dim() == 3 else 0


def stack(x: Tensor, name: str) -> Tensor:
    """All-gather: (processes, *x.shape), for an x of the same shape and type in each process."""
    return _stack_each([x], name)[0]


def add_up(x: Tensor, name: str) -> Tensor:
    """All-reduce, into a new tensor."""
    if x.nbytes * processes(_find(name)) <= _FEW_BYTES:
        return stack(x, name).sum(0)
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=_find(name))
    return total


def join(xs: Sequence[Tensor], shares: Sequence[Shares], name: str) -> list[Tensor]:
    """For each tensor, the rows of all processes, which have `shares` of them."""
    padded = [_padded(x, max(counts)) for x, counts in zip(xs, shares, strict=True)]
    joined = []
    for x, counts, stacked in zip(xs, shares, _stack_each(padded, name), strict=True):
        if (axis := row_axis(x)) == 0 and min(counts) == max(counts):
            joined.append(stacked.flatten(0, 1))
        else:
            parts = zip(stacked, counts, strict=True)
            joined.append(torch.cat([part.narrow(axis, 0, rows) for part, rows in parts], axis))
    return joined


def scatter_sums(xs: Sequence[Tensor], shares: Sequence[Shares], name: str) -> list[Tensor]:
    """Reduce-scatter: for each tensor, this process's rows of its sum over the processes.

    Each sends the others their rows, and adds up what it gets. That takes the bytes of a library's
    own reduce-scatter, and unlike it needs no padding, adds 16-bit numbers in float32, and has a
    fixed order. Under gloo it is also three times as fast.
    """
    peers, received, transfers = Peers.named(name), [], []
    for x, counts in zip(xs, shares, strict=True):
        rows = x.movedim(row_axis(x), 0).contiguous()
        own, row_bytes = counts[peers.rank], math.prod(rows.shape[1:]) * x.itemsize
        received.append(base.allocate(x, (peers.size, own, *rows.shape[1:]), x.dtype))
        sizes = [own * row_bytes] * peers.size, [count * row_bytes for count in counts]
        transfers += [(_bytes(received[-1]), _bytes(rows), *sizes)] if x.numel() else []
    _overlap(dist.all_to_all_single, transfers, name)
    return [
        parts.sum(0, dtype=promoted_type(x)).to(x.dtype).movedim(0, row_axis(x)).contiguous()
        for x, parts in zip(xs, received, strict=True)
    ]


def resized(x: Tensor, rows: int) -> list[int]:
    """The shape of x, with another number of rows."""
    return [rows if axis == row_axis(x) else size for axis, size in enumerate(x.shape)]


def _padded(x: Tensor, rows: int) -> Tensor:
    if (own := x.shape[row_axis(x)]) == rows:
        return x
    padded = x.new_zeros(resized(x, rows))
    padded.narrow(row_axis(x), 0, own).copy_(x)
    return padded


def _stack_each(xs: Sequence[Tensor], name: str) -> list[Tensor]:
    stacks = [base.allocate(x, (processes(_find(name)), *x.shape), x.dtype) for x in xs]
    pairs = zip(stacks, xs, strict=True)
    # Newer versions of torch warn of the older name.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    _overlap(
        all_gather, [(_bytes(to), _bytes(x.contiguous())) for to, x in pairs if x.numel()], name
    )
    return stacks


def _overlap(collective: Callable[..., Any], calls: Sequence[Any], name: str) -> None:
    """Starts all before it waits for any. On a GPU it is the stream that waits."""
    for work in [collective(*call, group=_find(name), async_op=True) for call in calls]:
        work.wait()


def _find(name: str) -> Group:
    return private.process_group(name) if name else None


def _bytes(x: Tensor) -> Tensor:
    """Of a contiguous tensor. Every library can send these, whatever types it knows."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
