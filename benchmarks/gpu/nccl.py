"""Each route of a global batch under NCCL, in a group of one process.

Such a group would take no collective at all, so here it is treated as a larger one is. That shows
that NCCL takes every exchange, and what they add to a call. A rehearsal uses gloo.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.gpu.device import Device
from benchmarks.gpu.processes import Result
from benchmarks.gpu.workloads import CONTRACT, Workload
from benchmarks.routes import taking
from hsic_kernels import IMQ, Delta, Gaussian, GramBank, cka, gather_rows, hsic, mmd
from hsic_kernels.sharing.group import Peers

Loss = Callable[..., Tensor]


@contextmanager
def group_of_one(place: torch.device) -> Iterator[None]:
    with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo"):
        library = "nccl" if place.type == "cuda" else "gloo"
        dist.init_process_group(library, store=dist.HashStore(), rank=0, world_size=1)
        try:
            with mock.patch.object(Peers, "of", return_value=Peers("", 0, 1)):
                yield
        finally:
            dist.destroy_process_group()


def _against_bank(q: Tensor, y: Tensor, backend: str, global_batch: bool = False) -> Tensor:
    n, d = q.shape
    with q.device:
        bank = GramBank(3, d, n, Gaussian(), seed=0, backend=backend)
    return bank.hsic(gather_rows(q) if global_batch else q, gathered=global_batch)


def _cases(n: int, d: int, place: torch.device) -> dict[str, tuple[str, Loss, Tensor, Tensor]]:
    """The route, the loss and its inputs."""
    x, noise = torch.randn(2, n, d, generator=torch.Generator().manual_seed(0)).to(place)
    y, labels, imq = x + noise, (x[:, 0] > 0).long(), IMQ(d**0.5)
    hot, wild = torch.eye(2, device=place)[labels], torch.cat([100 * x[:1], 1e-3 * x[1:]])
    return {
        "median rule": ("tiles", hsic, x, y),
        "bfloat16": ("tiles", partial(hsic, kernel=imq), x.bfloat16(), y.bfloat16()),
        "labels": ("tiles", partial(hsic, kernel_y=Delta()), x, labels),
        "ties, in float64": ("tiles", hsic, hot, hot + 1e-3 * noise[:, :2]),
        "a wild row": ("tiles", partial(cka, kernel=imq, unbiased=True), wild, wild.sin()),
        "mmd": ("tiles", mmd, x, y),
        "a batch": ("members", hsic, torch.stack([x, noise]), y),
        "a bank": ("classes", _against_bank, x, y),
        "linear cka": ("covariances", cka, x, y),
    }


def _step(loss: Loss, x: Tensor, y: Tensor, **options: object) -> tuple[Tensor, Tensor]:
    value = loss(x := x.detach().requires_grad_(), y, **options).sum()
    return value.detach(), *torch.autograd.grad(value, x)


def check(device: Device, backend: str, n: int, d: int) -> Result:
    """Raises unless each route gives what one process does in float64."""
    found: Result = {}
    cases = _cases(n, d, device.place)

    def workload(name: str, **options: object) -> Workload:
        _, loss, x, y = cases[name]
        call = partial(_step, loss, x, y, backend=backend, global_batch=True, **options)
        exact = partial(_step, loss, x.double(), y, backend="torch")
        return Workload(call, exact, CONTRACT[str(x.dtype).removeprefix("torch.")])

    with group_of_one(device.place):
        for name, (route, *_) in cases.items():
            with taking(route) as taken:
                found[name] = workload(name).errors()
            if taken[-1] != route:
                raise AssertionError(f"{name} took the route {taken[-1]}, and not {route}")
        promised = workload("median rule", equal_shares=True)
        for route in "tiles", "whole":
            with taking(route):
                found[route] = promised.errors() | device.times(promised.call)
        with taking("whole"):
            if device.waits(promised.call):
                raise AssertionError("with equal shares, a call has waited for the device")
        with taking("tiles"):  # A graph takes the whole problem in their place.
            found["graph"] = promised.errors(device.capture(promised.call))
    return found
