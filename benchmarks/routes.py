"""Overrides the choice of how a global batch is shared out, in order to time or check each way."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from hsic_kernels.core.spec import Inputs, Spec
from hsic_kernels.sharing import costs


@contextmanager
def taking(route: str | None) -> Iterator[list[str]]:
    """Takes that route wherever it can serve, or with None the usual. Yields the routes taken."""
    taken, usual = [], costs.choose

    def choose(spec: Spec, inputs: Inputs, size: int, shares: list[int] | None = None) -> str:
        if route is None:
            taken.append(usual(spec, inputs, size, shares))
        else:
            taken.append(route if route in costs.estimate(spec, inputs, size, shares) else "whole")
        return taken[-1]

    with mock.patch.object(costs, "choose", choose):
        yield taken
