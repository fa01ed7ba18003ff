"""The median rule: sigma² is the lower median of the non-zero squared distances."""

from typing import NamedTuple

import torch
from torch import Tensor

MOST_ROWS = 4096
# Pairs this close to the median, relatively, are tied with it and share its gradient equally.
# It is wide enough that the order of a float64 sum does not decide which pairs those are.
TIE = 1e-12


class Sample(NamedTuple):
    """The rows that the rule looks at, of an input with more than MOST_ROWS."""

    rows: Tensor  # (members, MOST_ROWS, d), contiguous.
    slots: Tensor  # (members, n) int32: where each row of the input is in `rows`, or -1.

    @classmethod
    def of(cls, x: Tensor) -> "Sample":
        chosen = sample_indices(x)
        slots = x.new_full(x.shape[:2], -1, dtype=torch.int32)
        places = torch.arange(MOST_ROWS, dtype=torch.int32, device=x.device)
        return cls(
            _take(x, chosen).contiguous(), slots.scatter_(1, chosen, places.expand_as(chosen))
        )


def spread_rows(n: int, device: torch.device | None = None) -> Tensor:
    """One row from each of MOST_ROWS equal runs. A plain stride could be in step with the data."""
    run = torch.arange(MOST_ROWS, device=device)
    start, end = run * n // MOST_ROWS, (run + 1) * n // MOST_ROWS
    return start + (run * 40503 % 65536) * (end - start) // 65536


def sample_indices(x: Tensor) -> Tensor:
    """(members, MOST_ROWS), for (members, n, d) with more rows than that."""
    rows = spread_rows(x.shape[1], x.device)
    # A sample of equal rows would make a rare label look like a constant.
    differs = (x != x[:, :1]).any(-1)
    stays = differs[:, rows].any(-1) | ~differs.any(-1)
    last = torch.where(stays, rows[-1], differs.byte().argmax(-1))
    return torch.cat([rows[:-1].expand(x.shape[0], -1), last[:, None]], dim=1)


def sample(x: Tensor) -> Tensor:
    """The rows of (members, n, d) that the rule looks at: all of them, or MOST_ROWS."""
    return x if x.shape[1] <= MOST_ROWS else _take(x, sample_indices(x))


def _take(x: Tensor, indices: Tensor) -> Tensor:
    return x[torch.arange(x.shape[0], device=x.device)[:, None], indices]
