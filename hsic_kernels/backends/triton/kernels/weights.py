"""Writes a block of W, from which the gradients follow. With G = d(result)/dK and W = G∘slope,

    dx_i = 2/sigma² sum over j of W_ij (x_j - x_i),    dsigma = sum of W∘s / sigma,

and for the linear kernel W = G and dX = 2 W X. A precomputed matrix has G itself as its gradient.
G is a weighted sum of centred matrices: for each
output that the member takes part in, the mean of one or more terms. For CKA there is
one output, and the member's own matrix is its second term, which counts twice.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import images, near, tiles
from hsic_kernels.backends.triton.kernels.arguments import (
    LINEAR,
    Input,
    Member,
    count,
    job_for,
    kernel,
    member_of,
    own_tasks,
    padded,
    stride,
)
from hsic_kernels.backends.triton.kernels.functions import harmless, radial
from hsic_kernels.backends.triton.kernels.pairs import pairs, values

# What an output's terms are: the Gram matrix of the other input's member of that number, those of
# all its members, or the matrices that the forward pass kept.
PARTNER, CLASSES, KEPT = (tl.constexpr(source) for source in range(3))


class Terms(NamedTuple):
    """The matrices whose weighted sum is G, with the offsets that centre them and their weights.

    Its integers have been through `hide`.
    """

    other: Input | None  # Without one, the terms are a given matrix, then its transpose.
    matrices_at: Any
    offsets_at: Any
    grad_output_at: Any
    source: Any
    each: Any  # Terms in each output.
    outputs: Any  # That each member takes part in.
    own_output: Any  # 1 if that is the output of its own number, and 0 if it is all of them.
    divisor: Any
    offsets_start: Any
    offsets_stride: Any
    grad_output_stride: Any
    matrix_stride: Any
    row_stride: Any
    column_stride: Any


class Job(NamedTuple):
    """A batch of one input's members. Its integers have been through `hide`."""

    terms: Terms
    own: Input
    # For each member and each share, the images that kernels/images.py describes. For a
    # precomputed matrix, its gradient.
    images_at: Any
    sigma_parts_at: Any  # (members, shares, tiles): the sums of W∘s.
    first_member: Any
    shares: Any  # Of the terms. Each has weights of its own.
    wants_rows: Any
    wants_sigma: Any


@triton.jit
def tile_count(
    top: tl.tensor, height: tl.tensor, left: tl.tensor, width: tl.tensor, side: tl.tensor
) -> tl.tensor:
    """layout.Block.tiles, on the device."""
    down, across = tl.cdiv(height, side), tl.cdiv(width, side)
    return tl.where(top == left, tiles.triangle(down), down * across)


@triton.jit
def _term(
    terms: Terms,
    output: tl.tensor,
    index: tl.tensor,
    n: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    TYPE: tl.constexpr = tl.float64 if S.halves == 0 else tl.float32
    if terms.other is None:
        matrix_at = terms.matrices_at + stride(terms.matrix_stride) * output
        down, across = stride(terms.row_stride), stride(terms.column_stride)
        down, across = tl.where(index == 0, down, across), tl.where(index == 0, across, down)
        places = tiles.places(top, left, down, across, S)
        tile = tl.load(matrix_at + places, tiles.inside(top, left, n, S), other=0).to(TYPE)
    elif count(terms.source) == KEPT:
        side = padded(n)
        places_at = terms.matrices_at + index * side * side + tiles.places(top, left, side, 1, S)
        tile = tl.load(places_at, tiles.inside(top, left, side, S), other=0)
    else:
        source = count(terms.source)
        other = member_of(terms.other, tl.where(source == PARTNER, output, index), n)
        tile = values(other, top, left, S)
    return tile


@triton.jit
def _weight(terms: Terms, output: tl.tensor, index: tl.tensor, S: tl.constexpr) -> tl.tensor:
    TYPE: tl.constexpr = tl.float64 if S.halves == 0 else tl.float32
    grad_output_at = terms.grad_output_at + stride(terms.grad_output_stride) * output
    if not S.own_term:
        weight = tl.load(grad_output_at).to(TYPE) / count(terms.divisor)
    else:
        # The three are for x with y, x with x and y with y, and the offsets of x start at 0.
        square = tl.where(stride(terms.offsets_start) == 0, 2, 1)
        weight = tl.load(grad_output_at + index * square).to(TYPE) * (1 + index)
    return weight


@triton.jit
def _offsets(
    terms: Terms,
    own: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    first: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What centres this share of G. It comes in two parts, as its rounding adds up along a row."""
    TYPE: tl.constexpr = tl.float64 if S.halves == 0 else tl.float32
    rows, total = tl.arange(0, SIZE), tl.zeros([SIZE], tl.float64)
    each = count(terms.each)
    for term in tl.range(share, count(terms.outputs) * each, shares, disable_licm=True):
        output = own + term // each
        offsets_at = terms.offsets_at + stride(terms.offsets_stride) * output
        start = stride(terms.offsets_start)
        if S.own_term:
            start = tl.where(term % 2 == 0, start, n - start)
        offsets = tl.load(offsets_at + (start + first) + rows, rows < n - first, 0)
        total += offsets * _weight(terms, output, term % each, S)
    return total.to(TYPE), (total - total.to(TYPE)).to(TYPE)


@triton.jit
def _centred_sum(
    job: Job,
    member: tl.tensor,
    share: tl.tensor,
    n: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """G, from one share of the terms."""
    terms, shares = job.terms, count(job.shares)
    each, own = count(terms.each), member * count(terms.own_output)
    g = tl.zeros([S.rows, S.cols], tl.float64 if S.halves == 0 else tl.float32)
    for term in tl.range(share, count(terms.outputs) * each, shares, disable_licm=True):
        output = own + term // each
        if not S.own_term:
            tile = _term(terms, output, term % each, n, top, left, S)
        else:
            chosen = job_for(terms.other, job.own, 1, term % 2)[0]
            tile = values(member_of(chosen, output, n), top, left, S)
        g += tile * _weight(terms, output, term % each, S)
    down, down_rest = _offsets(terms, own, share, shares, top, n, S.rows, S)
    across, across_rest = _offsets(terms, own, share, shares, left, n, S.cols, S)
    return g - down[:, None] - across[None, :] - (down_rest[:, None] + across_rest[None, :])


@triton.jit
def _times_slope(
    x: Member,
    g: tl.tensor,
    sigma_part_at: tl.tensor,
    wants_sigma: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """W, and which of its pairs are near."""
    s, row_norms, col_norms = pairs(x, top, left, S)
    w = tiles.clear_margin(g * radial(x.kind, s, 0.0, S)[1], top, left, x.n, S)
    if wants_sigma:
        tl.store(
            sigma_part_at, tl.sum(tl.sum((w * s).to(tl.float64), 1)) * tl.where(top == left, 1, 2)
        )
    is_near = near.is_near(s, row_norms[:, None] + col_norms[None, :], harmless(x.kind, S), S)
    # Equal rows do not pull on each other, and nor does a row on itself.
    w = tl.where(is_near & (s == 0), w * 0, w)
    if top == left:
        w = tl.where(tiles.diagonal(top, left, S), 0, w)
    return w, is_near & (w != 0)


@triton.jit
def _without_diagonal(
    g: tl.tensor, diagonal: tl.tensor, top: tl.tensor, left: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Unless it counts."""
    if (top == left) & (diagonal == 0):
        g = tl.where(tiles.diagonal(top, left, S), 0, g)
    return g


@triton.jit
def _store_twice(
    matrix_at: tl.tensor,
    g: tl.tensor,
    n: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    S: tl.constexpr,
) -> None:
    inside, wide = tiles.inside(top, left, n, S), n.to(tl.int64)
    tl.store(matrix_at + tiles.places(top, left, wide, 1, S), g, inside)
    tl.store(matrix_at + tiles.places(top, left, 1, wide, S), g, inside & (top != left))


@kernel
def weigh(
    first: Job,
    second: Job,
    first_tasks: tl.int32,
    tasks: tl.int32,
    needs_float64_at: tl.tensor,  # It runs only if its own type is the one that is needed.
    n: tl.int32,
    block_top: tl.int32,
    height: tl.int32,
    block_left: tl.int32,
    width: tl.int32,
    side: tl.int32,  # Of an image, in tiles.
    each_images: tl.int32,  # 1 or 2 for each member and share.
    diagonal: tl.int32,
    factor: tl.float64,  # Of a precomputed matrix's gradient.
    S: tl.constexpr,
) -> None:
    end, step = own_tasks(tasks, S)
    if (tl.load(needs_float64_at) != 0) == (S.halves == 0):
        for ahead in tl.range(0, end, step, disable_licm=True):
            job, task = first, tl.program_id(0) + ahead
            # A single job may hold a None, and Triton 3.6 cannot return that from a function.
            if second is not None:
                job, task = job_for(first, second, first_tasks, task)
            each, shares = (
                tile_count(block_top, height, block_left, width, S.rows),
                count(job.shares),
            )
            tile, panel = task % each, task // each
            if block_top == block_left:
                down, across = tiles.upper(tile, S)
            else:
                strips = tl.cdiv(height, S.rows)
                down, across = tile % strips * S.rows, tile // strips * S.cols
            top, left = block_top + down, block_left + across
            member = count(job.first_member) + panel // shares
            g = _centred_sum(job, member, panel % shares, n, top, left, S)
            if S.writes_matrix:
                g = _without_diagonal(g, diagonal, top, left, S) * tl.full([], factor, tl.float64)
                _store_twice(job.images_at + member.to(tl.int64) * n * n, g, n, top, left, S)
            else:
                x = member_of(job.own, member, n)
                if x.kind == LINEAR:
                    g = _without_diagonal(g, diagonal, top, left, S)
                    w, is_near = tiles.clear_margin(g, top, left, n, S), tl.zeros(g.shape, tl.int1)
                else:
                    wants_sigma = count(job.wants_sigma) != 0
                    w, is_near = _times_slope(
                        x, g, job.sigma_parts_at + task, wants_sigma, top, left, S
                    )
                if count(job.wants_rows) != 0:
                    mirror = images.image_of(job.images_at, panel * each_images, side, S.rows)
                    index = panel * each_images + (block_top != block_left).to(tl.int32)
                    image = images.image_of(job.images_at, index, side, S.rows)
                    has_near = tl.max(tl.max(is_near.to(tl.int32), 1)) != 0
                    if S.halves > 0 and has_near:
                        images.store_near(image, tl.where(is_near, w, 0), down, across, 1, S)
                        if top != left:
                            images.store_near(mirror, tl.where(is_near, w, 0), across, down, 0, S)
                    images.store(image, x, w, is_near, has_near, down, across, left, 1, S)
                    if top != left:
                        images.store(mirror, x, w, is_near, has_near, across, down, top, 0, S)
