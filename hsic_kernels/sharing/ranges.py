"""The forward and backward pass of a call whose tiles are shared out, one range for each process.

Each sums its range, and the sums are added in float64. What follows from them goes into a table
that all processes get. They decide from that table alone, so they all take the same branch: to go
on, to sum again in float64, or each to do the whole call. On a GPU, reading it is the one wait.
"""

import warnings
from enum import IntEnum
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.backends.torch.tiles import add_row_sums, copies
from hsic_kernels.backends.workspace import Summary
from hsic_kernels.core import accuracy
from hsic_kernels.core.estimators import LITTLE_LEFT, NOTHING_LEFT, Estimator, Sums, alignment
from hsic_kernels.core.spec import (
    NO_GRADIENTS,
    Inputs,
    Needs,
    Spec,
    TileRange,
    output_count,
    result_type,
)
from hsic_kernels.engine import operators
from hsic_kernels.engine.blocks import GramBlocks, spans
from hsic_kernels.engine.fallback import BackendRetired
from hsic_kernels.engine.intercepted import REVISION
from hsic_kernels.engine.plan import Plan, plan_for
from hsic_kernels.sharing import agreement, group
from hsic_kernels.sharing.group import Peers


class Way(IntEnum):
    """How the backward pass is to go."""

    RANGE = 0
    RANGE_IN_FLOAT64 = 1
    WHOLE = 2


class Result(NamedTuple):
    values: Tensor  # (outputs,)
    way: Way
    workspace: Tensor | None = None
    mark: int = 0  # Of the plan that wrote the workspace.


class Status(NamedTuple):
    """How a process's row of the table begins. The rest is accuracy.measure."""

    failure: float  # 1 if its back end has been retired, and 2 for any other error.
    mark: float
    needs_float64: float  # What the back end itself has found, as of the median rule's ties.


class Unlike(Exception):
    """Raised in all processes at once, if their sums do not belong together."""


def forward(spec: Spec, inputs: Inputs, needs: Needs, peers: Peers) -> Result:
    """x and y are (members, n, d), and each sigma is None or a flat float64 tensor."""
    try:
        first = Pass(spec, inputs, needs, peers)
        value_holds, gradients_hold = first.verdict()
        if any(needs) and not gradients_hold:
            again = Pass(spec, _in_float64(spec, inputs), needs, peers)
            return Result(again.values(), Way.RANGE_IN_FLOAT64, again.workspace, again.mark)
        final = first if value_holds else Pass(spec, _in_float64(spec, inputs), NO_GRADIENTS, peers)
        return Result(final.values(), Way.RANGE, first.workspace, first.mark)
    except Unlike:
        warnings.warn(
            "hsic_kernels has other back ends, versions or devices in other processes, so each "
            "process computes the whole global batch",
            RuntimeWarning,
            stacklevel=1,
        )
        return Result(operators.forward(0, NO_GRADIENTS, *inputs, *spec.flatten())[0], Way.WHOLE)


def backward(
    spec: Spec, inputs: Inputs, needs: Needs, peers: Peers, result: Result, grad_output: Tensor
) -> list[Tensor]:
    """This process's shares of the gradients that `needs` asks for."""
    if result.way == Way.WHOLE:
        found: list[Tensor] = operators.backward(grad_output, None, needs, *inputs, *spec.flatten())
        return found
    assert result.workspace is not None
    # This process's tiles count in the loss of every process.
    weights = group.add_up(grad_output.double(), peers.name)
    wide = _in_float64(spec, inputs) if result.way == Way.RANGE_IN_FLOAT64 else inputs
    plan, wide = _plan(spec, wide, needs, peers)
    try:
        if _mark(plan) != result.mark:
            raise BackendRetired("it served the forward pass")
        shares = plan.backward(wide, result.workspace, weights.to(plan.dtype))
    except BackendRetired as error:  # Another one would cut the tiles differently.
        raise RuntimeError(f"a back end failed on a share of a global batch: {error}") from error
    return [
        _rounded(share, t.dtype, peers)
        for share, t in zip(shares, inputs, strict=True)
        if share is not None
    ]


class Pass:
    """Sums all ranges in the type of the result, and leaves the workspace ready for backward."""

    def __init__(self, spec: Spec, inputs: Inputs, needs: Needs, peers: Peers) -> None:
        x, y = inputs[:2]
        self._spec, self._inputs, self._peers = spec, inputs, peers
        self._estimator = Estimator.of(x.shape[1], spec.unbiased)
        outputs, failure = output_count(spec.mode, x, y), None
        # Even a process that fails takes part in both collectives, or the others would hang.
        try:
            self._plan, prepared = _plan(spec, inputs, needs, peers)
            self.workspace = base.allocate(x, (self._plan.program.workspace_bytes,), torch.uint8)
            packed = self._plan.forward(prepared, self.workspace)
        except Exception as error:
            failure = error
            packed = x.new_zeros((outputs, Sums.width(x.shape[1])), dtype=torch.float64)
        sums = Sums.of(group.add_up(packed, peers.name))
        terms, offsets = sums.finish(self._estimator)
        measured = accuracy.measure(sums, terms, spec.unbiased)
        status = measured.new_zeros(len(Status._fields))
        if failure is None:
            flag, own_terms, own_offsets = (
                region.view(self.workspace) for region in Summary.of(self._plan.problem)
            )
            own_terms.copy_(terms)
            own_offsets.copy_(offsets)
            self._terms, self._offsets, self.mark = own_terms, own_offsets, _mark(self._plan)
            status[1:2].fill_(self.mark)
            if self._plan.problem.is_differentiated and self._plan.dtype == torch.float32:
                status[2:].copy_(flag)
        else:
            status[:1].fill_(1 if isinstance(failure, BackendRetired) else 2)
        table = group.stack(torch.cat([status, measured.flatten()]), peers.name)
        on_host = table.cpu().numpy()
        self._status = Status(*on_host[:, : len(status)].T)
        self._check(failure)
        # The first process speaks for all, since another may have rounded differently.
        self._measured = on_host[0, len(status) :].reshape(measured.shape)
        self._terms.copy_(table[0, len(status) :].view(measured.shape)[1:4].T)

    def verdict(self) -> tuple[bool, bool]:
        """Whether the value and whether the gradients meet the contract."""
        plan = self._plan
        if plan.dtype == torch.float64 or not (limits := plan.backend.limits(plan.problem)):
            return True, True
        with np.errstate(all="ignore"):
            value, gradients = accuracy.judge_measured(plan.problem, self._measured, limits)
        return value.all(), gradients.all() and not np.any(self._status.needs_float64)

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

    def _check(self, failure: Exception | None) -> None:
        if failure is not None and not isinstance(failure, BackendRetired):
            raise failure
        failures, marks, _ = map(np.asarray, self._status)
        if (failures == 2).any():
            rank = failures.argmax()
            raise RuntimeError(f"process {rank} failed on its share of the global batch")
        if failures.any() or (marks != marks[0]).any():
            raise Unlike

    def _sum_centred(self, output: int) -> Tensor:
        """The three terms of unbiased CKA, from entries that have the first offsets taken off."""
        spec, peers, inputs = self._spec, self._peers, _in_float64(self._spec, self._inputs)
        matrices = []
        for side, kernel in enumerate((spec.kernel_x, spec.kernel_y)):
            x, sigma = (_member(t, output) for t in inputs[side::2])
            matrices.append(GramBlocks(x, kernel, sigma, spec.backend))
            matrices[-1].follow(self._plan)
        offsets, n = self._offsets[output], self._plan.problem.n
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


def _plan(spec: Spec, inputs: Inputs, needs: Needs, peers: Peers) -> tuple[Plan, Inputs]:
    """The plan of this process's range, and inputs whose gradients it does not round."""
    tiles, dtype = TileRange(peers.rank, peers.size), result_type(spec, inputs.x, inputs.y)
    plan, wide = plan_for(spec, inputs, needs, tiles), list(inputs)
    if plan.backend.limits(plan.problem) is None:
        dtype = torch.float64  # Nothing would tell if its shares cancel too much for float32.
    for side, x in enumerate(plan.problem.operands):
        if x.needs_grad and plan.program.grad_dtype(x) != dtype:
            wide[side] = wide[side].to(dtype)
    return plan_for(spec, Inputs(*wide), needs, tiles), Inputs(*wide)


def _member(x: Any, output: int) -> Any:
    return x if x is None else x[output % len(x), None]


def _mark(plan: Plan) -> int:
    """Plans with the same mark cut the tiles alike, and take the same constant off the entries."""
    device, backend = plan.problem.device, plan.backend
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    kind = type(backend).__name__, getattr(backend, "instruction_set", card)
    return agreement.fingerprint(REVISION, *kind, plan.program.workspace_bytes)


def _in_float64(spec: Spec, inputs: Inputs) -> Inputs:
    return inputs._replace(x=inputs.x.double(), y=inputs.y.double())


def _rounded(share: Tensor, dtype: torch.dtype, peers: Peers) -> Tensor:
    """A share of a gradient in a narrower type. Shares may cancel, so they are added up first, and
    each process then gives some rows of the sum as its share."""
    if share.dtype == dtype:
        return share
    shares = peers.split(share.shape[1])
    rounded = share.new_zeros(share.shape, dtype=dtype)
    rounded[:, peers.own(shares)] = group.scatter_sums(share, shares, peers.name)
    return rounded
