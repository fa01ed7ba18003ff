"""The forward and backward pass of a call whose tiles are shared out, one range for each process.

Each sums its range, and the sums are added in float64. What follows from them goes into a table
that all processes get. They decide from that table alone, so they all take the same branch: to go
on, to sum again in float64, or each to do the whole call. On a GPU, reading it is the one wait.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.backends.torch.tiles import add_row_sums, copies
from hsic_kernels.core import accuracy, labels
from hsic_kernels.core.estimators import LITTLE_LEFT, NOTHING_LEFT, Estimator, Sums, alignment
from hsic_kernels.core.spec import (
    DELTA,
    NO_GRADIENTS,
    Inputs,
    Needs,
    Spec,
    output_count,
)
from hsic_kernels.engine import operators
from hsic_kernels.engine.blocks import GramBlocks, spans
from hsic_kernels.engine.fallback import BackendRetired
from hsic_kernels.sharing import group
from hsic_kernels.sharing.group import Peers
from hsic_kernels.sharing.share import Share, divided_medians


class Way(IntEnum):
    """How the backward pass is to go."""

    RANGE = 0
    RANGE_IN_FLOAT64 = 1
    WHOLE = 2


class Result(NamedTuple):
    values: Tensor  # (outputs,)
    way: Way
    workspace: Tensor | None = None  # None if it is larger in some process than the capacity.
    mark: int = 0  # Of the share that wrote the workspace.


class Status(NamedTuple):
    """How a process's row of the table begins. The rest is accuracy.measure."""

    failure: Any  # 1 if its back end has been retired, and 2 for any other error.
    mark: Any
    workspace_bytes: Any
    needs_float64: Any


class Unlike(Exception):
    """Raised in all processes at once, if their sums do not belong together."""


def forward(
    spec: Spec, inputs: Inputs, needs: Needs, peers: Peers, capacity: int | None = None
) -> Result:
    """The inputs are as for a Share. With a `capacity`, the workspace has that many bytes."""
    try:
        first = kept = final = Pass(spec, inputs, needs, peers, capacity)
        value_holds, gradients_hold = first.verdict()
        if any(needs) and not gradients_hold:
            kept = final = Pass(spec, _in_float64(spec, inputs), needs, peers, capacity)
        elif not value_holds:
            final = Pass(spec, _in_float64(spec, first.inputs), NO_GRADIENTS, peers)
    except Unlike:
        warnings.warn(
            "hsic_kernels has other back ends, versions or devices in other processes, so each "
            "process computes the whole global batch",
            RuntimeWarning,
            stacklevel=1,
        )
        return Result(operators.forward(0, NO_GRADIENTS, *inputs, *spec.flatten())[0], Way.WHOLE)
    way = Way.RANGE if kept is first else Way.RANGE_IN_FLOAT64
    fits = capacity is None or kept.status.workspace_bytes.max() <= capacity
    return Result(final.values(), way, kept.workspace if fits else None, kept.share.mark)


def backward(
    spec: Spec, inputs: Inputs, needs: Needs, peers: Peers, result: Result, grad_output: Tensor
) -> list[Tensor]:
    """This process's shares of the gradients that `needs` asks for."""
    if result.way != Way.WHOLE and result.workspace is None:
        result = forward(spec, inputs, needs, peers)
    if result.workspace is None:
        found: list[Tensor] = operators.backward(grad_output, None, needs, *inputs, *spec.flatten())
        return found
    # This process's tiles count in the loss of every process.
    weights = group.add_up(grad_output.double(), peers.name)
    wide = _in_float64(spec, inputs) if result.way == Way.RANGE_IN_FLOAT64 else inputs
    try:
        if (share := Share(spec, wide, needs, peers)).mark != result.mark:
            raise BackendRetired("it served the forward pass")
        shares = share.backward(result.workspace, weights)
    except BackendRetired as error:  # Another one would cut the tiles differently.
        raise RuntimeError(f"a back end failed on a share of a global batch: {error}") from error
    return [
        _rounded(gradient, t.dtype, peers)
        for gradient, t in zip(shares, inputs, strict=True)
        if gradient is not None
    ]


class Pass:
    """Sums all ranges in the type of the result, and leaves the workspace ready for backward."""

    def __init__(
        self, spec: Spec, inputs: Inputs, needs: Needs, peers: Peers, capacity: int | None = None
    ) -> None:
        x, y = inputs[:2]
        self._spec, self._peers = spec, peers
        self._estimator = Estimator.of(x.shape[1], spec.unbiased)
        self._failure: Exception | None = None
        sigmas = x.new_zeros(sum(divided_medians(spec, inputs)), dtype=torch.float64)
        with self._going_on():
            self.share = Share(spec, inputs, needs, peers)
            size = max(self.share.workspace_bytes, capacity or 0)
            self.workspace = base.allocate(x, (size,), torch.uint8)
            self.share.find_medians(self.workspace, sigmas)
        sigmas = group.add_up(sigmas, peers.name)
        if not self._failure:
            with self._going_on():
                packed = self.share.sum_range(self.workspace, sigmas)
        if self._failure:
            shape = output_count(spec.mode, x, y), Sums.width(x.shape[1])
            packed = x.new_zeros(shape, dtype=torch.float64)
        sums = Sums.of(group.add_up(packed, peers.name))
        terms, offsets = sums.finish(self._estimator)
        measured, fields = accuracy.measure(sums, terms, spec.unbiased), len(Status._fields)
        table = group.stack(torch.cat([self._own_status(x), measured.flatten()]), peers.name)
        on_host = table.cpu().numpy()
        self.status = Status(*on_host[:, :fields].T)
        self._check()
        # The first process speaks for all, since another may have rounded differently.
        self._measured = on_host[0, fields:].reshape(measured.shape)
        self.inputs = self.share.inputs(self.workspace)
        self._terms, self._offsets = self.share.terms_and_offsets(self.workspace)
        self._terms.copy_(table[0, fields:].view(measured.shape)[1:4].T)
        self._offsets.copy_(offsets)

    def verdict(self) -> tuple[bool, bool]:
        """Whether the value and whether the gradients meet the contract."""
        plan = self.share.plan
        if plan.dtype == torch.float64 or not (limits := plan.backend.limits(plan.problem)):
            return True, True
        with np.errstate(all="ignore"):
            value, gradients = accuracy.judge_measured(plan.problem, self._measured, limits)
        return value.all(), gradients.all() and not self.status.needs_float64.any()

    def values(self) -> Tensor:
        if self._spec.mode != "cka":
            return self._terms[:, 0]
        squares, uncentred = self._measured[2:4], self._measured[4:6]
        if self._spec.unbiased:
            for output in np.flatnonzero((squares < LITTLE_LEFT * uncentred).any(0)).tolist():
                terms = self._terms[output].copy_(self._sum_centred(output))
                noise = terms.new_tensor(NOTHING_LEFT * uncentred[:, output])
                terms[1:].masked_fill_(terms[1:] < noise, 0)
        return alignment(*self._terms.T)

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        """Even a process that fails takes part in the collectives, or the others would hang."""
        try:
            yield
        except Exception as error:
            self._failure = error

    def _own_status(self, like: Tensor) -> Tensor:
        if self._failure:
            numbers, flags = (1 if isinstance(self._failure, BackendRetired) else 2, 0, 0, 0), []
        else:
            numbers = 0, self.share.mark, self.share.workspace_bytes, 0
            flags = self.share.float64_flags(self.workspace)
        status = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        status = status.to(like.device, non_blocking=True)
        for flag in flags:
            status[-1:] += flag != 0
        return status

    def _check(self) -> None:
        if self._failure and not isinstance(self._failure, BackendRetired):
            raise self._failure
        failures, marks = self.status[:2]
        if (failures == 2).any():
            rank = failures.argmax()
            raise RuntimeError(f"process {rank} failed on its share of the global batch")
        if failures.any() or (marks != marks[0]).any():
            raise Unlike

    def _sum_centred(self, output: int) -> Tensor:
        """The three terms of unbiased CKA, from entries that have the first offsets taken off."""
        spec, peers, inputs = self._spec, self._peers, _in_float64(self._spec, self.inputs)
        matrices = []
        for side, kernel in enumerate((spec.kernel_x, spec.kernel_y)):
            x, sigma = (_member(t, output) for t in inputs[side::2])
            matrices.append(GramBlocks(x, kernel, sigma, spec.backend))
            matrices[-1].follow(self.share.plan)
        offsets, n = self._offsets[output], self.share.plan.problem.n
        packed = offsets.new_zeros(1, Sums.width(n))
        sums = Sums.of(packed)
        blocks = combinations_with_replacement(spans(n, 512 if offsets.is_cpu else 2048), 2)
        for rows, cols in list(blocks)[peers.rank :: peers.size]:
            both = torch.stack([matrix.block(rows, cols) for matrix in matrices])
            both -= offsets[:, rows, None] + offsets[:, None, cols]
            if rows == cols:
                both.diagonal(0, 1, 2).zero_()
            add_row_sums(sums.rows[0], both, (rows, cols))
            products = (both[[0, 0, 1]] * both[[1, 0, 1]]).sum((1, 2))
            sums.products[0, :3] += copies((rows, cols)) * products
        return Sums.of(group.add_up(packed, peers.name)).finish(self._estimator)[0][0]


def _member(x: Any, output: int) -> Any:
    return x if x is None else x[output % len(x), None]


def _in_float64(spec: Spec, inputs: Inputs) -> Inputs:
    """Under Delta, integers go by their bytes: float64 would make large ones equal."""
    x, y = (
        labels.as_bytes(t, torch.float64)
        if k == DELTA and not t.is_floating_point()
        else t.double()
        for t, k in zip(inputs[:2], (spec.kernel_x, spec.kernel_y), strict=True)
    )
    return inputs._replace(x=x, y=y)


def _rounded(share: Tensor, dtype: torch.dtype, peers: Peers) -> Tensor:
    """A share of a gradient in a narrower type. Shares may cancel, so they are added up first, and
    each process then gives some rows of the sum as its share."""
    if share.dtype == dtype:
        return share
    shares = peers.split(share.shape[1])
    rounded = share.new_zeros(share.shape, dtype=dtype)
    rounded[:, peers.own(shares)] = group.scatter_sums([share], [shares], peers.name)[0]
    return rounded
