"""What the host hands to the kernels, and one member's view of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton import layout

_KINDS = {kernel.function: tl.constexpr(kind) for kernel, kind in layout.KINDS.items()}
LINEAR, GAUSSIAN, IMQ = _KINDS["identity"], _KINDS["gaussian"], _KINDS["imq"]

HEADER = tl.constexpr(layout.HEADER)
ROW_PAD, COLUMN_PAD = tl.constexpr(layout.ROW_PAD), tl.constexpr(layout.COLUMN_PAD)
_SIZES = (tl.int32, tl.int64)
_HIDDEN = tl.constexpr(1 << 62)


def kernel(function: Callable[..., None]) -> Any:
    """triton.jit, without a new compilation for sizes that are 1 or a multiple of 16."""
    sizes = [name for name, kind in function.__annotations__.items() if kind in _SIZES]
    return triton.jit(function, do_not_specialize=sizes)


def hide(*sizes: int) -> list[int]:
    """Encodes integers so that they all look alike to Triton. Inside a tuple, it would otherwise
    compile a kernel again for each that is 1 or a multiple of 16."""
    return [16 * size + (1 << 62) for size in sizes]


def hide_named(**sizes: int) -> dict[str, int]:
    return dict(zip(sizes, hide(*sizes.values()), strict=True))


@triton.jit
def stride(hidden: tl.tensor) -> tl.tensor:
    """Undoes `hide`, in 64 bits."""
    return (hidden - _HIDDEN) >> 4


@triton.jit
def count(hidden: tl.tensor) -> tl.tensor:
    """Undoes `hide`, in 32 bits."""
    return ((hidden - _HIDDEN) >> 4).to(tl.int32)


@triton.jit
def padded(size: tl.tensor) -> tl.tensor:
    """layout.padded, on the device."""
    return tl.cdiv(size, COLUMN_PAD) * COLUMN_PAD


class Input(NamedTuple):
    """An operand. Its integers have been through `hide`, and are read with `count` or `stride`.

    An operand with one member has strides of 0, and so answers for every output.
    """

    data_at: Any  # Columns are adjacent.
    sigma_at: Any
    headers_at: Any  # layout.py describes headers and records.
    records_at: Any
    kind: Any
    d: Any
    row_stride: Any
    data_stride: Any
    sigma_stride: Any
    step: Any  # From one member's header and record to the next: 1 or 0.


@triton.jit
def either(first: tl.tensor, a: Input, b: Input) -> Input:
    """One of two inputs whose data have the same type."""
    return Input(
        tl.where(first, a.data_at, b.data_at),
        tl.where(first, a.sigma_at, b.sigma_at),
        tl.where(first, a.headers_at, b.headers_at),
        tl.where(first, a.records_at, b.records_at),
        tl.where(first, a.kind, b.kind),
        tl.where(first, a.d, b.d),
        tl.where(first, a.row_stride, b.row_stride),
        tl.where(first, a.data_stride, b.data_stride),
        tl.where(first, a.sigma_stride, b.sigma_stride),
        tl.where(first, a.step, b.step),
    )


class Member(NamedTuple):
    """One member of an Input, with its integers decoded and its pointers moved to it."""

    data_at: Any
    header_at: Any
    norms_at: Any
    units_at: Any
    halves_at: Any
    kind: Any
    n: Any
    d: Any
    width: Any  # Of the packed rows.
    row_stride: Any
    inverse: Any  # 1 / sigma in float64: NaN for a bad bandwidth, and 1 for the linear kernel.


@triton.jit
def member_of(x: Input, index: tl.tensor, n: tl.tensor, HALVES: tl.constexpr) -> Member:
    kind, d = count(x.kind), count(x.d)
    place = stride(x.step) * index
    height = tl.cdiv(n, ROW_PAD).to(tl.int64) * ROW_PAD
    width = padded(d)
    packed = n.to(tl.int64) * (width // COLUMN_PAD) * (COLUMN_PAD // 2 * HALVES)
    record_at = x.records_at + place * (2 * height + packed)
    sigma = tl.load(x.sigma_at + stride(x.sigma_stride) * index, mask=kind != LINEAR, other=1)
    return Member(
        x.data_at + stride(x.data_stride) * index,
        x.headers_at + place * HEADER,
        record_at,
        record_at + height,
        (record_at + 2 * height).to(tl.pointer_type(tl.float16)),
        kind,
        n,
        d,
        width,
        stride(x.row_stride),
        tl.where(sigma > 0, 1 / sigma + sigma * 0, float("nan")),
    )


@triton.jit
def halves_of(
    x: Member,
    first: tl.tensor,
    start: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    HALVES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the high halves from row `first` and column `start` on, and which of them exist.
    Each low half is COLUMN_PAD further."""
    LINE: tl.constexpr = COLUMN_PAD * HALVES
    rows, columns = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    corner = (tl.cast(start // COLUMN_PAD, tl.int64) * x.n + first) * LINE
    columns_at = x.halves_at + corner + (columns // COLUMN_PAD).to(tl.int64) * x.n * LINE
    inside = (rows < x.n - first) & (columns < x.width - start)
    return columns_at + (columns % COLUMN_PAD + rows * LINE), inside


@triton.jit
def widen(raw: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """To float32, or to float64 if the numbers need it or `EXACT` asks for it."""
    if raw.dtype != tl.float64:
        raw = raw.to(tl.float32)
    if EXACT:
        raw = raw.to(tl.float64)
    return raw


@triton.jit
def load_rows(x: Member, rows: tl.tensor, columns: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """`rows` and `columns` broadcast. An infinity becomes NaN, not a row that is far away."""
    inside = (rows < x.n) & (columns < x.d)
    raw = widen(tl.load(x.data_at + rows * x.row_stride + columns, mask=inside, other=0), EXACT)
    return raw + raw * 0
