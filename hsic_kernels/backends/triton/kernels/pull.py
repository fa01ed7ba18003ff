"""From a block of the weights that kernels/weights.py wrote, to the gradients.

A program makes one tile of dX, a strip of rows by some columns, as a matrix product of W with the
rows. No other program writes that tile, so there are no atomics. Near pairs are left out of the
product, and added by direct differences afterwards.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import header, images, near
from hsic_kernels.backends.triton.kernels.arguments import (
    LINEAR,
    Input,
    Member,
    count,
    job_for,
    kernel,
    member_of,
    own_tasks,
    slice_of,
)
from hsic_kernels.backends.triton.kernels.products import (
    centred_rows,
    load_halves,
    split_product,
    units_of,
)
from hsic_kernels.backends.triton.kernels.weights import tile_count


class Job(NamedTuple):
    """The same batch as a weights.Job. Its integers have been through `hide`."""

    own: Input
    images_at: Any
    sigma_parts_at: Any
    gradient_at: Any
    low_at: Any  # If `has_low`, float64 keeps here what rounding the gradient to float32 left over.
    to_sigmas_at: Any
    first_member: Any
    shares: Any
    wants_rows: Any
    wants_sigma: Any
    has_low: Any


class Panel(NamedTuple):
    """The weights of one strip of rows. A walk along it takes each share's tiles in turn."""

    images_at: Any
    first_image: Any
    each_images: Any  # From one share's image to the next.
    side: Any  # Of an image, in tiles.
    down: Any  # Where the strip starts in the image,
    top: Any  # and in the input.
    height: Any
    left: Any  # The row of the input that the image's first column stands for.
    tiles: Any  # In one share.
    shares: Any


@triton.jit
def _image(panel: Panel, share: tl.tensor, S: tl.constexpr) -> tl.tuple:
    index = panel.first_image + share * panel.each_images
    return images.image_of(panel.images_at, index, panel.side, S.tile)


@triton.jit
def _product(x: Member, panel: Panel, start: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The sum over the j that are not near of w_ij x_j, for centred rows."""
    rows, cols = tl.arange(0, S.rows), tl.arange(0, S.cols)
    total = tl.zeros([S.rows, S.chunk], tl.float32 if S.halves > 0 else tl.float64)
    inside = rows < panel.height
    for share in tl.range(panel.shares, disable_licm=True):
        image = _image(panel, share, S)
        for across in range(0, panel.tiles * S.tile, S.cols):
            places = (panel.down + rows[:, None]) * image.pitch + across + cols[None, :]
            if S.halves > 0:
                high_at, low_at = images.halves_at(image)
                high = tl.load(high_at + places, inside[:, None], other=0)
                b_high, b_low = load_halves(
                    x, panel.left + across, start, S.cols, S.chunk, S.halves
                )
                if S.halves == 2:
                    low = tl.load(low_at + places, inside[:, None], other=0)
                    part = split_product(high, low, b_high, b_low)
                else:
                    part = tl.dot(high, b_high)
                units_at = images.line_at(image, across // S.tile, images.UNITS) + panel.down
                total += part * tl.load(units_at + rows, inside, other=0).to(tl.float32)[:, None]
            else:
                w, partners = (
                    images.load_far(image, places, inside[:, None]),
                    panel.left + across + cols,
                )
                others = centred_rows(x, partners[:, None], start + tl.arange(0, S.chunk)[None, :])
                total = tl.dot(w, others, total, out_dtype=tl.float64)
    return total


@triton.jit
def _with_near_pairs(
    x: Member,
    total: tl.tensor,
    panel: Panel,
    begin: tl.tensor,
    end: tl.tensor,
    start: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Adds their sum of w_ij scale (x_j - x_i), over these tiles of the walk."""
    places, inside = panel.down + tl.arange(0, S.rows), tl.arange(0, S.rows) < panel.height
    rows = tl.minimum(panel.top + tl.arange(0, S.rows), x.n - 1)
    own = near.load_runs(x, rows, start, S.halves == 0, S)
    total = near.to_runs(total, S)
    # Half a tile at a time, since the weights of a whole one would not stay in registers.
    for half in tl.range(2 * begin, 2 * end, disable_licm=True):
        image, tile = _image(panel, half // 2 // panel.tiles, S), half // 2 % panel.tiles
        written = tl.load(images.line_at(image, tile, images.HAS_NEAR) + places, inside, 0) != 0
        across = tile * S.tile + half % 2 * (S.tile // 2)
        cols = across + tl.arange(0, S.tile // 2)
        w = images.load_near(
            image, places[:, None] * image.pitch + cols[None, :], written[:, None], S
        )
        total = near.pull(x, total, own, w, rows, panel.left + across, start, scale, S)
    return near.from_runs(total, S)


@triton.jit
def _differences(
    x: Member,
    total: tl.tensor,
    panel: Panel,
    start: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """From `_product` to the sum over all j of w_ij scale (x_j - x_i)."""
    rows, columns = tl.arange(0, S.rows), start + tl.arange(0, S.chunk)
    inside, steps = rows < panel.height, panel.shares * panel.tiles
    # The row sums. And the first tile with a near pair, and the one after the last.
    sums, begin, end = tl.zeros([S.rows], tl.float64), steps, 0 * steps
    for first in tl.range(0, steps, 16, disable_licm=True):
        some = first + tl.arange(0, 16)[:, None]
        image, exist = _image(panel, some // panel.tiles, S), (some < steps) & inside[None, :]
        sums_at = (
            images.line_at(image, some % panel.tiles, images.SUMS) + panel.down + rows[None, :]
        )
        sums += tl.sum(tl.load(sums_at, exist, other=0), 0)
        has_near = tl.load(sums_at + image.pitch * images.HAS_NEAR, exist, other=0) != 0
        begin = tl.minimum(begin, tl.min(tl.where(has_near, some, steps)))
        end = tl.maximum(end, tl.max(tl.where(has_near, some + 1, 0)))
    if S.halves > 0:
        high, low = load_halves(x, panel.top, start, S.rows, S.chunk, S.halves)
        own = high.to(tl.float32) + low.to(tl.float32) if S.halves == 2 else high.to(tl.float32)
        sums *= units_of(x, tl.minimum(panel.top + rows, x.n - 1), scale)
    else:
        own = centred_rows(x, panel.top + rows[:, None], columns[None, :])
    total -= sums.to(total.dtype)[:, None] * own

    if begin < end:
        total = _with_near_pairs(x, total, panel, begin, end, start, scale, S)
    return total


@triton.jit
def _pull_tile(
    job: Job,
    member: tl.tensor,
    panel: Panel,
    column: tl.tensor,
    fresh: tl.tensor,
    n: tl.tensor,
    factor: tl.tensor,
    S: tl.constexpr,
) -> None:
    d, width = count(job.own.d), count(job.own.slice_width)
    x = slice_of(job.own, member, column // width, n, S.halves)
    scale = header.read(x, header.POWER, S) if S.halves > 0 else tl.full([], 1, tl.float64)
    start = column % width // S.chunk * S.chunk
    total = _product(x, panel, start, S)
    if x.kind != LINEAR:
        total = _differences(x, total, panel, start, scale, S)
    inverse = tl.load(x.header_at + header.INVERSE)
    total = total * (inverse / scale) * (inverse * factor * 2)

    rows, columns = tl.arange(0, S.rows)[:, None], tl.arange(0, S.chunk)[None, :]
    corner = (member.to(tl.int64) * n + panel.top) * d + column
    places, inside = rows * d + columns, (rows < panel.height) & (columns < d - column)
    total += tl.load(job.gradient_at + corner + places, inside & ~fresh, other=0)
    if S.halves == 0 and job.gradient_at.dtype.element_ty == tl.float32:
        low_at, has_low = job.low_at + corner + places, inside & (count(job.has_low) != 0)
        total += tl.load(low_at, has_low & ~fresh, other=0)
        tl.debug_barrier()  # Every thread has read what is now overwritten.
        tl.store(low_at, total - total.to(tl.float32), has_low)
    tl.debug_barrier()
    tl.store(job.gradient_at + corner + places, total, inside)


@triton.jit
def _add_to_sigma(
    to_at: tl.tensor, parts_at: tl.tensor, parts: tl.tensor, factor: tl.tensor, fresh: tl.tensor
) -> None:
    sums = tl.zeros([1024], tl.float64)
    for start in range(0, parts, 1024):
        places = start + tl.arange(0, 1024)
        sums += tl.load(parts_at + places, places < parts, other=0)
    total = tl.load(to_at, ~fresh, other=0) + tl.sum(sums) * factor
    tl.debug_barrier()  # Every thread has read what one of them now overwrites.
    tl.store(to_at, total)


@kernel
def pull(
    first: Job,
    second: Job,
    first_tasks: tl.int32,
    tasks: tl.int32,
    needs_float64_at: tl.tensor,  # It runs only if its own type is the one that is needed.
    n: tl.int32,
    top: tl.int32,
    height: tl.int32,
    left: tl.int32,
    width: tl.int32,
    side: tl.int32,  # Of an image, in tiles.
    each_images: tl.int32,  # 1 or 2 for each member and share.
    fresh: tl.int32,  # Whether no earlier block has written the rows from `left` on.
    factor: tl.float64,
    S: tl.constexpr,
) -> None:
    end, step = own_tasks(tasks, S)
    if (tl.load(needs_float64_at) != 0) == (S.halves == 0):
        for ahead in tl.range(0, end, step, disable_licm=True):
            job, task = job_for(first, second, first_tasks, tl.program_id(0) + ahead)
            shares, chunks = count(job.shares), tl.cdiv(count(job.own.d), S.chunk)
            first_strips = tl.cdiv(width, S.rows)
            strips = first_strips + tl.where(top == left, 0, tl.cdiv(height, S.rows))
            # A member's last task is for its bandwidth. Neighbouring ones read the same weights.
            for_rows = strips * chunks * count(job.wants_rows)
            each = for_rows + count(job.wants_sigma)
            place, task = task // each, task % each
            member = count(job.first_member) + place
            if task < for_rows:
                mirrored = task // chunks < first_strips
                down = (task // chunks - tl.where(mirrored, 0, first_strips)) * S.rows
                panel = Panel(
                    job.images_at,
                    place * shares * each_images + tl.where(mirrored, 0, 1),
                    each_images,
                    side,
                    down,
                    tl.where(mirrored, left, top) + down,
                    tl.where(mirrored, width, height) - down,
                    tl.where(mirrored, top, left),
                    tl.cdiv(tl.where(mirrored, height, width), S.tile),
                    shares,
                )
                column = task % chunks * S.chunk
                _pull_tile(job, member, panel, column, mirrored & (fresh != 0), n, factor, S)
            else:
                inverse = tl.load(member_of(job.own, member, n).header_at + header.INVERSE)
                parts = shares * tile_count(top, height, left, width, S.tile)
                parts_at, is_first = job.sigma_parts_at + place * parts, (fresh != 0) & (left == 0)
                _add_to_sigma(
                    job.to_sigmas_at + member, parts_at, parts, inverse * factor, is_first
                )
