"""Direct differences, for the pairs whose digits |a|² + |b|² - 2 a·b has lost.

Only those pairs are visited. Each row offers its first partner that is still waiting, and a step
takes several rows' offers at once.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import tiles
from hsic_kernels.backends.triton.kernels.arguments import Member, widen
from hsic_kernels.backends.triton.kernels.functions import FAR

# A pair is near if its squared distance is less than this share of |a|² + |b|². That is where
# float32 loses three bits, and float64 eight.
SHARE, _SHARE_IN_FLOAT64 = tl.constexpr(2.0**-3), tl.constexpr(2.0**-8)
_EXACT = tl.constexpr(1e29)  # Only a kernel whose distances are exact finds such norms harmless.
_RUN = tl.constexpr(16)
_OVERFLOWING = tl.constexpr(2.0**1000)


@triton.jit
def is_near(
    distances: tl.tensor, norms: tl.tensor, harmless: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if S.halves > 0:
        near = (distances < norms * SHARE) & (norms > harmless)
    else:
        near = distances < norms * tl.where(harmless < _EXACT, _SHARE_IN_FLOAT64, 0.0)
    if norms.dtype == tl.float64:
        near |= norms > _OVERFLOWING
    return near


@triton.jit
def _first(marked: tl.tensor) -> tl.tensor:
    """The first marked column in each row, or the number of columns."""
    COLS: tl.constexpr = marked.shape[1]
    return tl.min(tl.where(marked, tl.arange(0, COLS)[None, :], COLS), 1)


@triton.jit
def _distances(
    x: Member, first: tl.tensor, second: tl.tensor, scale: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """|scale (a - b)|² for two lists of rows."""
    EXACT: tl.constexpr = scale.dtype == tl.float64
    # A warp takes a pair. Its loads lie at constant offsets, and are in flight together.
    lanes = tl.arange(0, S.chunk // 2)[None, :]
    a_at = x.data_at + tl.minimum(first, x.n - 1)[:, None] * x.row_stride + lanes
    b_at = x.data_at + tl.minimum(second, x.n - 1)[:, None] * x.row_stride + lanes
    total = tl.zeros([S.pairs, S.chunk // 2], scale.dtype)
    for start in range(0, x.d, 2 * S.chunk):
        for offset in tl.static_range(0, 2 * S.chunk, S.chunk // 2):
            inside = lanes + offset < x.d - start
            a = widen(tl.load(a_at + start + offset, inside, other=0), EXACT)
            b = widen(tl.load(b_at + start + offset, inside, other=0), EXACT)
            gaps = (b - a).to(scale.dtype) * scale
            total += gaps * gaps
    found = tl.sum(total, 1)
    return found if EXACT else tl.where(found > FAR, FAR, found)


@triton.jit
def measure(
    x: Member,
    tile: tl.tensor,
    marked: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Gives the marked pairs their true squared distances, of rows times `scale`. The diagonal is
    left as it is."""
    if tiles.meets_diagonal(top, left, S):
        tile = tl.where(marked & ~tiles.diagonal(top, left, S), -1, tile)
    else:
        tile = tl.where(marked, -1, tile)
    partners = _first(tile < 0)
    while tl.min(partners) < S.cols:
        waiting = partners < S.cols
        slots = tl.where(waiting, tl.cumsum(waiting.to(tl.int32)) - 1, S.pairs)
        taken = tl.arange(0, S.pairs)[:, None] == slots[None, :]
        offers = tl.arange(0, S.rows) * S.cols + partners
        pairs = tl.sum(tl.where(taken, offers[None, :], 0), 1)
        found = _distances(x, top + pairs // S.cols, left + pairs % S.cols, scale, S)
        by_row = tl.sum(tl.where(taken, found[:, None], 0), 0)
        done = tl.where(slots < S.pairs, partners, -1)[:, None] == tl.arange(0, S.cols)[None, :]
        tile = tl.where(done, by_row[:, None], tile)
        partners = _first(tile < 0)
    return tile


@triton.jit
def load_runs(
    x: Member, rows: tl.tensor, start: tl.tensor, EXACT: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """`S.chunk` columns of any rows, as (runs, rows, _RUN). In this shape a thread has several
    numbers of each of a few rows, and so needs few addresses."""
    runs = tl.arange(0, S.chunk // _RUN)[:, None, None] * _RUN
    rows_at = (
        x.data_at + start + rows[None, :, None] * x.row_stride + tl.arange(0, _RUN)[None, None, :]
    )
    inside = runs + tl.arange(0, _RUN)[None, None, :] < x.d - start
    return widen(tl.load(rows_at + runs, inside, other=0), EXACT)


@triton.jit
def to_runs(tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.permute(tl.reshape(tile, [S.rows, S.chunk // _RUN, _RUN]), 1, 0, 2)


@triton.jit
def from_runs(runs: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.permute(runs, 1, 0, 2), [S.rows, S.chunk])


@triton.jit
def pull(
    x: Member,
    total: tl.tensor,
    own: tl.tensor,
    w: tl.tensor,
    rows: tl.tensor,
    left: tl.tensor,
    start: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Adds the sum over j of w_ij scale (x_j - x_i) to `total`, for these rows i. Most of w is 0,
    and its first j is `left`. `own` is `load_runs` of the rows, and `total` has its shape."""
    COLS: tl.constexpr = w.shape[1]
    partners = _first(w != 0)
    while tl.min(partners) < COLS:
        taken = partners[:, None] == tl.arange(0, COLS)[None, :]
        others = tl.where(
            partners < COLS, partners + left, rows
        )  # A row that is done meets itself.
        gaps = load_runs(x, others, start, total.dtype == tl.float64, S) - own
        total += tl.sum(tl.where(taken, w, 0), 1)[None, :, None] * (gaps.to(total.dtype) * scale)
        w = tl.where(taken, 0, w)
        partners = _first(w != 0)
    return total
