"""Lets the suite, whose tensors are on the CPU, test a back end on another device."""

from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from hsic_kernels.backends.base import Backend, Program

_LARGE = 1 << 30  # Bytes. Only inputs with wide strides have so much storage.


def _call_on(device, function, *arguments):
    storages = {}

    def move(x):
        home = x.untyped_storage()
        if home.nbytes() > _LARGE:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)
        if home.data_ptr() not in storages:
            there = torch.UntypedStorage(home.nbytes(), device=device).copy_(home)
            storages[home.data_ptr()] = home, there
        empty = torch.empty(0, dtype=x.dtype, device=device)
        return empty.set_(storages[home.data_ptr()][1], x.storage_offset(), x.shape, x.stride())

    function(*tree_map_only(torch.Tensor, move, arguments))
    for home, there in storages.values():
        home.copy_(there)


def _forwarded(method):
    return lambda self, *arguments: _call_on(self.device, getattr(self.inner, method), *arguments)


class RemoteProgram(Program):
    def __init__(self, problem, inner, device):
        super().__init__(problem)
        self.inner, self.device, self.workspace_bytes = inner, device, inner.workspace_bytes

    forward = _forwarded("forward")
    backward = _forwarded("backward")


class Remote(Backend):
    """Each call copies its tensors there and back, with their strides and alignment."""

    def __init__(self, backend, device):
        self.inner, self.device = backend, torch.empty(0, device=device).device
        self.needs_adjacent_columns = backend.needs_adjacent_columns
        self.needs_one_type, self.limits = backend.needs_one_type, backend.limits
        self.covariance_overhead, self.tile_cost = backend.covariance_overhead, backend.tile_cost

    def obstacle(self, device):
        return None

    def knows(self, kernel):
        return self.inner.knows(kernel)

    def is_emulated(self):
        return True

    def describe(self):
        return f"{self.inner.describe()}, on {self.device}"

    def compile(self, problem):
        program = self.inner.compile(problem._replace(device=self.device))
        return RemoteProgram(problem, program, self.device)

    def gram_block(self, problem, *rest):
        there = problem._replace(device=self.device)
        _call_on(self.device, partial(self.inner.gram_block, there), *rest)

    add_permuted_products = _forwarded("add_permuted_products")
    bank_rebuild = _forwarded("bank_rebuild")
    bank_enqueue = _forwarded("bank_enqueue")
    bank_mean = _forwarded("bank_mean")
