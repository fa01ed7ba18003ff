"""Tiles by direct differences, without tensor cores, `S.step` columns at a time.

They repair the pairs whose digits the product has lost, and in float64 they are the exact route.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels.arguments import Member, load_rows
from hsic_kernels.backends.triton.kernels.pack import centre_of


@triton.jit
def _gaps(
    x: Member,
    rows: tl.tensor,
    cols: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """scale (x_j - x_i), as (rows, cols, columns) in the type of `scale`."""
    a = load_rows(x, rows[:, None, None], columns, S.halves == 0)
    b = load_rows(x, cols[None, :, None], columns, S.halves == 0)
    return (b - a).to(scale.dtype) * scale


@triton.jit
def distances(
    x: Member, rows: tl.tensor, cols: tl.tensor, scale: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """|scale (x_i - x_j)|²"""
    total = tl.zeros([S.rows, S.cols], scale.dtype)
    for start in range(0, x.d, S.step):
        gaps = _gaps(x, rows, cols, start + tl.arange(0, S.step)[None, None, :], scale, S)
        total += tl.sum(gaps * gaps, 2)
    return total


@triton.jit
def products(
    x: Member, rows: tl.tensor, cols: tl.tensor, centred: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """x_i · x_j in float64."""
    total = tl.zeros([S.rows, S.cols], tl.float64)
    for start in range(0, x.d, S.step):
        columns = start + tl.arange(0, S.step)[None, None, :]
        centre = tl.where(centred != 0, centre_of(x, columns, True), 0)
        a = load_rows(x, rows[:, None, None], columns, True) - centre
        total += tl.sum(a * (load_rows(x, cols[None, :, None], columns, True) - centre), 2)
    return total


@triton.jit
def _add(x: Member, to_at: tl.tensor, rows: tl.tensor, columns: tl.tensor, part: tl.tensor) -> None:
    inside = (rows[:, None] < x.n) & (columns[None, :] < x.d)
    places_at = to_at[:, None] + columns[None, :]
    tl.store(places_at, tl.load(places_at, inside) + part, inside)


@triton.jit
def pull_distances(
    x: Member,
    w: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    scale: tl.tensor,
    to_at: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Adds the sum over j of w_ij scale (x_j - x_i) to the rows that `to_at` points to."""
    tl.debug_barrier()  # Other threads of this program wrote those rows.
    for start in range(0, x.d, S.step):
        columns = start + tl.arange(0, S.step)
        gaps = _gaps(x, rows, cols, columns[None, None, :], scale, S)
        terms = tl.where(w[:, :, None] == 0, 0, w[:, :, None] * gaps)  # A gap may have overflowed.
        _add(x, to_at, rows, columns, tl.sum(terms, 1))


@triton.jit
def pull_products(
    x: Member,
    w: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    centred: tl.tensor,
    to_at: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Adds the sum over j of w_ij x_j, in float64."""
    tl.debug_barrier()
    for start in range(0, x.d, S.step):
        columns = start + tl.arange(0, S.step)
        centre = tl.where(centred != 0, centre_of(x, columns[None, None, :], True), 0)
        b = load_rows(x, cols[None, :, None], columns[None, None, :], True) - centre
        _add(x, to_at, rows, columns, tl.sum(w[:, :, None] * b, 1))


@triton.jit
def clear_rows(x: Member, rows: tl.tensor, to_at: tl.tensor, width: tl.tensor) -> None:
    tl.debug_barrier()
    for start in range(0, width, 16):
        columns = start + tl.arange(0, 16)[None, :]
        tl.store(to_at[:, None] + columns, 0, (rows[:, None] < x.n) & (columns < width))
