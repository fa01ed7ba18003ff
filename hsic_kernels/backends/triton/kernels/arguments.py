"""What the host hands to the kernels, and one member's view of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton import kinds, layout

PRECOMPUTED, LINEAR, GAUSSIAN, IMQ = map(tl.constexpr, kinds.KINDS.values())
FIRST_MIXTURE = tl.constexpr(kinds.FIRST_MIXTURE)

HEADER_FIELDS = tl.constexpr(layout.HEADER_FIELDS)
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


@triton.jit
def own_tasks(tasks: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A program takes the tasks at its own number plus range(0, end, step), and this returns both.

    A launch in float64 will most likely leave at once, so it may have fewer programs than tasks.
    Any other has a program for each, and the compiler then removes the loop.
    """
    if S.halves == 0:
        end, step = tasks - tl.program_id(0), tl.num_programs(0)
    else:
        end, step = 1, 1
    return end, step


@triton.jit
def job_for(
    first: tl.tuple, second: tl.tuple, first_tasks: tl.tensor, task: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """Two jobs whose pointers have the same types may share a launch. Returns the one that has
    this task, and the task's number in it."""
    job = first
    if second is not None:  # noqa: SIM102  The first test is made by the compiler.
        if task >= first_tasks:
            job, task = second, task - first_tasks
    return job, task


class Input(NamedTuple):
    """An operand. Its integers have been through `hide`, and are read with `count` or `stride`.

    An operand with one member has strides of 0, and so answers for every output.
    """

    data_at: Any  # Columns are adjacent.
    headers_at: Any  # layout.py describes headers, records, stored pairs and slices.
    records_at: Any
    stored_at: Any
    is_stored: Any
    kind: Any
    d: Any
    slices: Any
    slice_width: Any
    row_stride: Any
    data_stride: Any
    header_stride: Any
    record_stride: Any  # This and the next count in eights, which shows that they are aligned.
    stored_stride: Any


class Member(NamedTuple):
    """One member of an Input, or one slice of it, with its integers decoded and its pointers moved
    to it."""

    data_at: Any
    header_at: Any
    centre_at: Any
    squares_at: Any
    units_at: Any
    halves_at: Any
    stored_at: Any
    is_stored: Any
    kind: Any
    n: Any
    d: Any
    width: Any  # Of the packed rows.
    slices: Any
    row_stride: Any


@triton.jit
def slice_of(
    x: Input, index: tl.tensor, part: tl.tensor, n: tl.tensor, HALVES: tl.constexpr
) -> Member:
    """Slice number `part` of a member. If that is None, it has all the columns."""
    slices, d, height = count(x.slices), count(x.d), tl.cdiv(n, ROW_PAD).to(tl.int64) * ROW_PAD
    data_at = x.data_at + stride(x.data_stride) * index
    header_at = x.headers_at + stride(x.header_stride) * index
    centre_at = header_at + HEADER_FIELDS + slices
    squares_at = x.records_at + stride(x.record_stride) * index * 8
    halves_at = (squares_at + 2 * height * slices).to(tl.pointer_type(tl.float16))
    if part is not None:
        start = part * count(x.slice_width)
        data_at, centre_at = data_at + start, centre_at + start
        squares_at += 2 * height * part
        halves_at += n.to(tl.int64) * (start // COLUMN_PAD) * (COLUMN_PAD * HALVES)
        d = tl.minimum(d - start, count(x.slice_width))
    return Member(
        data_at,
        header_at,
        centre_at,
        squares_at,
        squares_at + height,
        halves_at,
        x.stored_at + stride(x.stored_stride) * index * 8,
        count(x.is_stored) != 0,
        count(x.kind),
        n,
        d,
        padded(d),
        slices,
        stride(x.row_stride),
    )


@triton.jit
def member_of(x: Input, index: tl.tensor, n: tl.tensor) -> tl.tuple:
    return slice_of(x, index, None, n, 0)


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
