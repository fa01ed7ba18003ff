"""One input as a run of outputs sees it: a Gram matrix for each output, or one that all share."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hsic_kernels.backends.torch.distances import clear_diagonal, part
from hsic_kernels.backends.torch.median import Span
from hsic_kernels.backends.torch.tiles import (
    Entries,
    Options,
    Pull,
    Tiles,
    add_row_sums,
    copies,
    key,
)
from hsic_kernels.core.bandwidth import Sample
from hsic_kernels.core.estimators import Estimator
from hsic_kernels.core.spec import GIVEN, PRECOMPUTED, Operand


class Schedule(NamedTuple):
    """How one input is computed. None of it depends on the data."""

    operand: Operand
    options: Options
    estimator: Estimator
    sample_spans: Sequence[Span]  # Of the rows that the median rule looks at.
    is_one_tile: bool
    # Whether these fit in memory and are needed again: by the tiles after the median rule, by the
    # other input's gradient, and by its own.
    keeps_distances: bool
    keeps_values: bool
    keeps_slopes: bool


class Median(NamedTuple):
    """What the median rule has found."""

    sigma: Tensor  # (members, 1, 1)
    slopes: Tensor | None  # (members, rows of the sample, d): dsigma/dx, if x needs a gradient.


class Matrices:
    """`groups` are runs of members that are computed together. If they are `averaged`, the one
    matrix is the mean over all of them. Otherwise there is one group.

    `sigma` is as in Inputs, or a Median from an earlier pass.
    """

    sums: Tensor  # (matrices, n): of rows.
    diagonal: Tensor  # (matrices, n), if it was taken out of the tiles.

    def __init__(
        self, schedule: Schedule, x: Tensor, sigma: Any, groups: Sequence[slice], averaged: bool
    ) -> None:
        self.schedule, self._x, self._sigma = schedule, x, sigma
        self.groups, self._averaged = groups, averaged
        self.count = 1 if averaged else groups[0].stop - groups[0].start
        self.medians: list[Median] = []  # For each group, as are the next three.
        self._tiles: list[Tiles] = []
        self._pulls: list[Pull | Entries] = []
        self.sigma_gradients: list[Tensor] = []
        self._values: dict[tuple[int, int], Tensor] = {}
        # By tile and group: the pairs and the slopes, or None for what is not needed or not known.
        self._slopes: dict[tuple[int, int], dict[int, tuple[Any, Any]]] = {}

    @cached_property
    def offsets(self) -> Tensor:
        """(matrices, n), from the sums of the first pass."""
        return self.schedule.estimator.offsets(self.sums)

    def tiles(self) -> Iterator[Tiles]:
        """Each group's are set up when they are first used, while its rows are in the cache."""
        for index, members in enumerate(self.groups):
            if index == len(self._tiles):
                self._tiles.append(self._set_up(members))
            yield self._tiles[index]

    def values(self, span: Span) -> Tensor:
        """(matrices or 1, rows, cols). It is remembered until `finish_tile`."""
        if (found := self._values.get(at := key(span))) is None:
            found = self._values[at] = self._evaluate(span)
        return found

    def finish_tile(self, span: Span) -> None:
        if not self.schedule.keeps_values:
            self._values.pop(key(span), None)
        if not self.schedule.keeps_slopes:
            self._slopes.pop(key(span), None)

    def release_rows(self) -> None:
        for tiles in self._tiles:
            tiles.rows.release()

    def start_sums(self) -> None:
        """Zeros, to which the tiles add."""
        self.sums = self._x.new_zeros(self.count, self._x.shape[1], dtype=torch.float64)
        if not self.schedule.estimator.diagonal:
            self.diagonal = torch.zeros_like(self.sums)

    def add_sums(self, tile: Tensor, span: Span) -> None:
        """If the estimator does not count the diagonal, this takes it out of the tile."""
        if not self.schedule.estimator.diagonal and span[0] == span[1]:
            part(self.diagonal, span[0]).copy_(tile.diagonal(0, 1, 2))
            clear_diagonal(tile)
        add_row_sums(self.sums, tile, span)

    def start_gradients(self, to_x: Tensor | None) -> None:
        """`to_x` is (members, n, d), of all members."""
        x = self.schedule.operand
        sizes = [members.stop - members.start for members in self.groups]
        if to_x is not None and x.kernel == PRECOMPUTED:
            self._pulls = [Entries(_take(to_x, members)) for members in self.groups]
        elif to_x is not None:
            both = zip(self.tiles(), sizes, strict=True)
            self._pulls = [Pull(tiles.rows, size) for tiles, size in both]
        if _needs_sigma(x):
            self.sigma_gradients = [self._x.new_zeros(s, 1, 1, dtype=torch.float64) for s in sizes]

    def pull(self, g: Tensor, span: Span) -> None:
        """Adds a tile of G, the result's derivative by the matrix, to the gradients."""
        if self._averaged:
            g = g / self._x.shape[0]
        known = self._slopes.get(key(span), {})
        for index, tiles in enumerate(self.tiles()):
            w = g
            if tiles.radial:
                pairs, slopes = known.get(index) or (tiles.pairs(span), None)
                w = tiles.weights(g, tiles.slopes(pairs, span) if slopes is None else slopes, span)
                if self.sigma_gradients:
                    total = (w * pairs).sum((1, 2), keepdim=True).div_(tiles.sigma)
                    self.sigma_gradients[index].add_(total, alpha=copies(span))
            if self._pulls:
                self._pulls[index].add(w, span)

    def write_gradients(self, to_x: Tensor | None, to_sigma: Tensor | None, sample: Any) -> None:
        """`sample` is the input's sigma in Inputs."""
        for index, (members, tiles) in enumerate(zip(self.groups, self.tiles(), strict=True)):
            if to_sigma is not None:
                to_sigma[members] = self.sigma_gradients[index].view(-1)
            if to_x is None or isinstance(pull := self._pulls[index], Entries):
                continue
            total = pull.differences(-2 * tiles.inverse) if tiles.radial else pull.totals[0].mul_(2)
            if self.medians:
                slopes = self.medians[index].slopes
                assert slopes is not None
                if isinstance(sample, Sample):
                    slots = sample.slots[members].long()[..., None]
                    slopes = slopes.take_along_dim(slots.clamp(min=0), 1) * (slots >= 0)
                total.addcmul_(self.sigma_gradients[index], slopes)
            _take(to_x, members).copy_(total)
        self._pulls = []

    def _set_up(self, members: slice) -> Tiles:
        schedule, sigma, x = self.schedule, self._sigma, _take(self._x, members)
        operand = schedule.operand
        # A batch of stride 0 is computed once, and broadcasts.
        repeats = operand.strides[0] == 0 and operand.bandwidth != "per_member"
        if repeats and x.shape[0] > 1:
            x, members = x[:1], slice(members.start, members.start + 1)
        tiles = Tiles(x, schedule.options)
        if operand.bandwidth == "number":
            tiles.use_sigma(float(sigma))
        elif operand.bandwidth == "tensor":
            tiles.use_sigma(sigma.view(1, 1, 1))
        elif operand.bandwidth == "per_member":
            tiles.use_sigma(sigma[members].view(-1, 1, 1))
        elif isinstance(sigma, Median):
            slopes = None if sigma.slopes is None else sigma.slopes[members]
            self.medians.append(Median(sigma.sigma[members], slopes))
            tiles.use_sigma(self.medians[-1].sigma)
        elif operand.bandwidth == "median":
            rule = tiles if sigma is None else Tiles(sigma.rows[members], schedule.options)
            rule.use_median(schedule.sample_spans, schedule.keeps_distances)
            slopes = rule.median_slopes(schedule.sample_spans) if operand.needs_grad else None
            assert isinstance(rule.sigma, Tensor)
            self.medians.append(Median(rule.sigma, slopes))
            if rule is not tiles:
                tiles.use_sigma(rule.sigma)
        return tiles

    def _evaluate(self, span: Span) -> Tensor:
        schedule, x = self.schedule, self.schedule.operand
        if x.kernel == GIVEN:
            return self._x[:, span[0], span[1]].clone()
        # One group's slopes take no more room than its values do.
        remembers = x.is_differentiated and (schedule.keeps_slopes or len(self.groups) == 1)
        total = typical = None
        for index, tiles in enumerate(self.tiles()):
            pairs = tiles.pairs(span)
            values = tiles.values(pairs)
            shared = remembers and tiles.slope_is_value
            if remembers and tiles.radial:
                self._slopes.setdefault(key(span), {})[index] = (
                    None if shared and not _needs_sigma(x) else pairs,
                    values if shared else None,
                )
            if not self._averaged:
                if tiles.typical is None:
                    return values
                return values - tiles.typical if shared else values.sub_(tiles.typical)
            members = self.groups[index].stop - self.groups[index].start
            total = _add_members(total, values, members)
            if tiles.typical is not None:
                typical = _add_members(typical, tiles.typical, members)
            if schedule.is_one_tile and not x.is_differentiated:
                tiles.rows.release()
        assert total is not None
        return (total if typical is None else total.sub_(typical)).div_(x.members)


def _needs_sigma(x: Operand) -> bool:
    return x.needs_sigma_grad or (x.bandwidth == "median" and x.needs_grad)


def _take(x: Tensor, members: slice) -> Tensor:
    return x if members.stop - members.start == x.shape[0] else x[members]


def _add_members(total: Tensor | None, x: Tensor, members: int) -> Tensor:
    """Adds the sum over `members`, for all of which x may have just one entry."""
    if x.shape[0] > 1:
        x, members = x.sum(0, keepdim=True), 1
        if total is None:
            return x
    return x * members if total is None else total.add_(x, alpha=members)
