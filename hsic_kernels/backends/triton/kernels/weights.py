"""Tiles of W, from which the gradients follow. With G = d(result)/dK and W = G∘slope,

    dx_i = 2/sigma² sum over j of W_ij (x_j - x_i),    dsigma = sum of W∘s / sigma,

and for the linear kernel W = G and dX = 2 W X. G is a weighted sum of centred matrices: for each
output that the member takes part in, the mean of one or more terms. For CKA there is
one output, and the member's own matrix is its second term, which counts twice.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import tiles
from hsic_kernels.backends.triton.kernels.arguments import (
    LINEAR,
    Input,
    Member,
    count,
    either,
    member_of,
    padded,
    stride,
)
from hsic_kernels.backends.triton.kernels.functions import radial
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
    elif S.halves > 0 and count(terms.source) == KEPT:
        side = padded(n)
        places_at = terms.matrices_at + index * side * side + tiles.places(top, left, side, 1, S)
        tile = tl.load(places_at, tiles.inside(top, left, side, S), other=0)
    else:
        source = count(terms.source)
        other = member_of(terms.other, tl.where(source == PARTNER, output, index), n, S.halves)
        tile = values(other, top, left, 1, S)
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
def weights(
    x: Member,
    source: Input,  # Of x.
    terms: Terms,
    member: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    diagonal: tl.tensor,
    centred: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """W from one share of the terms, and s, which is negative for near pairs."""
    each, own = count(terms.each), member * count(terms.own_output)
    w = tl.zeros([S.rows, S.cols], tl.float64 if S.halves == 0 else tl.float32)
    for term in tl.range(share, count(terms.outputs) * each, shares, disable_licm=True):
        output = own + term // each
        if not S.own_term:
            tile = _term(terms, output, term % each, x.n, top, left, S)
        else:
            chosen = either(term % 2 == 0, terms.other, source)
            tile = values(member_of(chosen, output, x.n, S.halves), top, left, 1, S)
        w += tile * _weight(terms, output, term % each, S)
    down, down_rest = _offsets(terms, own, share, shares, top, x.n, S.rows, S)
    across, across_rest = _offsets(terms, own, share, shares, left, x.n, S.cols, S)
    w = w - down[:, None] - across[None, :] - (down_rest[:, None] + across_rest[None, :])

    if x.kind == LINEAR:
        s = tl.zeros_like(w)
    else:
        s = pairs(x, top, left, centred, S)
        w *= radial(x.kind, tl.abs(s), 0.0)[1]
    # Under a radial kernel a row does not pull on itself.
    if tiles.meets_diagonal(top, left, S) & ((diagonal == 0) | (x.kind != LINEAR)):
        w = tl.where(tiles.diagonal(top, left, S), 0, w)
    return tiles.clear_margin(w, top, left, x.n, S), s
