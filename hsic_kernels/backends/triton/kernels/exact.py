"""The exact route: float64 from the inputs themselves, `S.step` columns at a time."""

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels.arguments import Member, load_rows
from hsic_kernels.backends.triton.kernels.pack import centre_of


@triton.jit
def _both(
    x: Member, top: tl.tensor, left: tl.tensor, start: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Rows i and rows j, along the first and second of three axes."""
    columns = start + tl.arange(0, S.step)[None, None, :]
    a = load_rows(x, top + tl.arange(0, S.rows)[:, None, None], columns, True)
    return a, load_rows(x, left + tl.arange(0, S.cols)[None, :, None], columns, True)


@triton.jit
def _origin(x: Member, start: tl.tensor, centred: tl.tensor, S: tl.constexpr) -> tl.tensor:
    centre = centre_of(x, start + tl.arange(0, S.step)[None, None, :], True)
    return tl.where(centred != 0, centre, 0)


@triton.jit
def distances(
    x: Member, top: tl.tensor, left: tl.tensor, scale: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """|scale (x_i - x_j)|²"""
    total = tl.zeros([S.rows, S.cols, S.step], tl.float64)
    for start in range(0, x.d, S.step):
        a, b = _both(x, top, left, start, S)
        gaps = (b - a) * scale
        total += gaps * gaps
    return tl.sum(total, 2)


@triton.jit
def products(
    x: Member, top: tl.tensor, left: tl.tensor, centred: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([S.rows, S.cols, S.step], tl.float64)
    for start in range(0, x.d, S.step):
        a, b = _both(x, top, left, start, S)
        origin = _origin(x, start, centred, S)
        total += (a - origin) * (b - origin)
    return tl.sum(total, 2)


@triton.jit
def pull(
    x: Member,
    w: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    scale: tl.tensor,
    linear: tl.tensor,
    centred: tl.tensor,
    to_at: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Adds the sum over j of w_ij scale (x_j - x_i), or of w_ij x_j if `linear`, to the strip of
    rows at `to_at`."""
    tl.debug_barrier()  # Other threads of this program wrote those rows.
    rows, columns = tl.arange(0, S.rows)[:, None], tl.arange(0, S.step)[None, :]
    for start in range(0, x.d, S.step):
        a, b = _both(x, top, left, start, S)
        if linear:
            a = tl.broadcast_to(_origin(x, start, centred, S), a.shape)
        # A gap between rows that do not pull may have overflowed.
        terms = tl.where(w[:, :, None] == 0, 0, w[:, :, None] * ((b - a) * scale))
        places_at = to_at + start + (rows * x.d + columns)
        inside = (rows < x.n - top) & (columns < x.d - start)
        tl.store(places_at, tl.load(places_at, inside) + tl.sum(terms, 1), inside)
