"""What one process computes of a call whose tiles are shared out: a range, and some medians.

The search for one median is not shared. But x and y, and each member of a batch, have one each, so
the processes divide those between them, and the tiles take the bandwidths as a tensor. In the
backward pass, the process that found a median takes the whole gradient through it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.backends.workspace import Layout, Region, Summary
from hsic_kernels.core.bandwidth import MOST_ROWS, sample_indices
from hsic_kernels.core.spec import Inputs, Needs, Spec, TileRange
from hsic_kernels.engine.intercepted import REVISION
from hsic_kernels.engine.plan import Plan, plan_for
from hsic_kernels.sharing import agreement, group
from hsic_kernels.sharing.group import Peers


def divided_medians(spec: Spec, inputs: Inputs) -> list[int]:
    """How many there are of x and of y.

    Even a single one is left to one process. The ranges' gradients of sigma may cancel almost
    entirely, as for MMD near 0, so they must be added before they go through it in float32.
    """
    kernels = spec.kernel_x, spec.kernel_y
    counts = [
        len(inputs[side]) if kernel.metric == "distance" and inputs[2 + side] is None else 0
        for side, kernel in enumerate(kernels)
    ]
    if spec.mode == "class_mean":  # It takes only one sigma as a tensor.
        return [1 if counts[0] == 1 else 0, 0]
    return counts


class _Search(NamedTuple):
    """For the medians of some members of one input."""

    side: int
    members: slice
    places: slice  # Among all divided medians.
    plan: Plan
    inputs: Inputs  # Of more rows than the rule looks at, it has room for the sample.
    workspace: Region
    chosen: Region  # The rows of that sample, or none.


class Share:
    """x and y are (members, n, d), and each sigma is None or a flat float64 tensor."""

    def __init__(self, spec: Spec, inputs: Inputs, needs: Needs, peers: Peers) -> None:
        self._peers, self._counts = peers, divided_medians(spec, inputs)
        layout, tiles = Layout(), TileRange(peers.rank, peers.size)
        self._sigmas = layout.take(torch.float64, sum(self._counts))
        # A divided median's gradient is needed if that of its rows is.
        wanted = *needs[:2], *(needs[i if self._counts[i] else 2 + i] for i in (0, 1))
        sigmas = inputs.x.new_empty(self._sigmas.shape, dtype=torch.float64)
        self._inputs = inputs
        self._inputs = _unrounded(plan_for(spec, self._with(sigmas), wanted, tiles), inputs)
        self.plan = plan_for(spec, self._with(sigmas), wanted, tiles)
        self._tiles = layout.take(torch.uint8, self.plan.program.workspace_bytes)

        self._searches: list[_Search] = []
        own = peers.own(peers.split(sum(self._counts)))
        for side, kernel in enumerate((spec.kernel_x, spec.kernel_y)):
            first = side * self._counts[0]
            places = slice(max(own.start, first), min(own.stop, first + self._counts[side]))
            if places.start < places.stop:
                members = slice(places.start - first, places.stop - first)
                x = self._inputs[side][members]
                count, n, d = x.shape
                chosen = layout.take(torch.int64, count * (n > MOST_ROWS), MOST_ROWS)
                x = base.allocate(x, (count, MOST_ROWS, d), x.dtype) if chosen.nbytes else x
                some = Inputs(x, None, None, None)
                rule = Spec("median", kernel, kernel, False, spec.backend)
                plan = plan_for(rule, some, (needs[side], False, False, False))
                region = layout.take(torch.uint8, plan.program.workspace_bytes)
                self._searches.append(_Search(side, members, places, plan, some, region, chosen))
        self.workspace_bytes = layout.nbytes

    @property
    def mark(self) -> int:
        """With the same mark, plans cut the tiles alike and take the same constant off them."""
        device, backend = self.plan.problem.device, self.plan.backend
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        kind = type(backend).__name__, getattr(backend, "instruction_set", card)
        return agreement.fingerprint(REVISION, *kind, self._tiles.nbytes)

    def find_medians(self, workspace: Tensor, sigmas: Tensor) -> None:
        """Writes its own among all divided `sigmas`."""
        for search in self._searches:
            if search.chosen.nbytes:
                x = self._inputs[search.side][search.members]
                search.chosen.view(workspace).copy_(sample_indices(x))
            found = search.plan.forward(
                self._rows(search, workspace), search.workspace.view(workspace)
            )
            sigmas[search.places] = found

    def sum_range(self, workspace: Tensor, sigmas: Tensor) -> Tensor:
        """Takes all divided medians, and returns the packed Sums."""
        self._sigmas.view(workspace).copy_(sigmas)
        return self.plan.forward(self.inputs(workspace), self._tiles.view(workspace))

    def inputs(self, workspace: Tensor) -> Inputs:
        """Those of the range, once `sum_range` has run."""
        return self._with(self._sigmas.view(workspace))

    def terms_and_offsets(self, workspace: Tensor) -> list[Tensor]:
        """The caller is to write those of all ranges there."""
        return [
            part.view(self._tiles.view(workspace)) for part in Summary.of(self.plan.problem)[1:]
        ]

    def float64_flags(self, workspace: Tensor) -> list[Tensor]:
        """One is not zero if a back end itself wants gradients in float64, as for many ties."""
        runs = [(self.plan, self._tiles), *((s.plan, s.workspace) for s in self._searches)]
        return [
            Summary.of(plan.problem).needs_float64.view(region.view(workspace))
            for plan, region in runs
            if plan.problem.is_differentiated and plan.problem.dtype == torch.float32
        ]

    def backward(self, workspace: Tensor, weights: Tensor) -> list[Tensor | None]:
        """Its shares of the four gradients. All processes must call it together."""
        tiles, weights = self._tiles.view(workspace), weights.to(self.plan.dtype)
        shares: list[Any] = self.plan.backward(self.inputs(workspace), tiles, weights)
        by_sigmas = weights.new_zeros(self._sigmas.shape, dtype=torch.float64)
        sides = [side for side in (0, 1) if self._counts[side] and self.plan.needs[side]]
        for side in sides:
            by_sigmas.split(self._counts)[side].copy_(shares[2 + side])
            shares[2 + side] = None
        if sides:
            by_sigmas = group.add_up(by_sigmas, self._peers.name)
        for search in (search for search in self._searches if search.side in sides):
            through = search.plan.backward(
                self._rows(search, workspace),
                search.workspace.view(workspace),
                by_sigmas[search.places],
            )[0]
            assert through is not None
            total = shares[search.side][search.members]
            if not search.chosen.nbytes:
                total += through
            for member, rows in enumerate(search.chosen.view(workspace)):
                total[member].index_add_(0, rows, through[member].to(total.dtype))
        return shares

    def _rows(self, search: _Search, workspace: Tensor) -> Inputs:
        x = self._inputs[search.side][search.members]
        for member, rows in enumerate(search.chosen.view(workspace)):
            torch.index_select(x[member].detach(), 0, rows, out=search.inputs.x[member])
        return search.inputs

    def _with(self, sigmas: Tensor) -> Inputs:
        x, y, *given = self._inputs
        found = sigmas.split(self._counts)
        return Inputs(x, y, *(a if len(a) else b for a, b in zip(found, given, strict=True)))


def _unrounded(plan: Plan, inputs: Inputs) -> Inputs:
    """The inputs in types whose gradients the plan's back end does not round too early."""
    problem, wide = plan.problem, list(inputs)
    # Nothing would tell if the shares of a back end that is never judged cancel too much.
    dtype = problem.dtype if plan.backend.limits(problem) else torch.float64
    for side, x in enumerate(problem.operands):
        if x.needs_grad and plan.program.grad_dtype(x) != dtype:
            wide[side] = wide[side].to(dtype)
    return Inputs(*wide)
