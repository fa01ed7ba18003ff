"""A case of plans.py as a call of one contender, forward plus backward, with its exact answer."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import baselines, contenders
from benchmarks.cases import Case
from benchmarks.contenders import OURS, Call
from benchmarks.gpu import exact
from benchmarks.gpu.plans import BASELINES
from hsic_kernels import GramBank, Kernel, cka, conditional_hsic, hsic

# The relative errors that the contract allows, of a value and of a gradient.
CONTRACT = {"float32": (1e-5, 1e-4), "float64": (1e-10, 1e-9), "bfloat16": (2e-3, 1e-2)}


class Workload(NamedTuple):
    call: Call  # Gives the value, and then the gradients.
    expected: Callable[[], tuple[Tensor, ...]]  # What the next call should give.
    limits: tuple[float, float] | None  # A baseline's errors are recorded, and not judged.

    def errors(self, call: Call | None = None) -> dict[str, float]:
        """Makes one call. Raises an ArithmeticError if that breaks the contract."""
        wanted = self.expected()
        value, *gradients = contenders.errors((call or self.call)(), wanted)
        gradient = float(torch.tensor(gradients).max())  # Unlike max(), this hands on a NaN.
        if self.limits and not (value <= self.limits[0] and gradient <= self.limits[1]):
            raise ArithmeticError(f"value off by {value:.1e} and gradient by {gradient:.1e}")
        return {"value_error": value, "gradient_error": gradient}


def _baseline(contender: str, function: str) -> contenders.Loss:
    if contender == "paper":
        return baselines.paper
    loss = baselines.cka if function == "cka" else baselines.expert
    if contender == "eager":
        return loss
    torch.compiler.reset()
    # It is first compiled while the GPU is shared. The tuning of that time must not be kept.
    options = {"autotune_local_cache": False}
    return torch.compile(loss, fullgraph=True, dynamic=False, options=options)


def expected(
    function: str, task: str, q: Tensor, bank: Tensor, kernel: Kernel
) -> tuple[Tensor, ...]:
    if function == "cka":
        return contenders.bind("eager", baselines.cka, task, q.double(), bank.double(), kernel)()
    found = exact.conditional_hsic(q, bank, kernel.sigma)
    if task == "both":
        return *found, exact.conditional_hsic(bank[0], q[None], kernel.sigma)[1]
    return found


def _bank_step(backend: str, q: Tensor, queue: Tensor, kernel: Kernel) -> Workload:
    """A training step's share: the loss over all classes, new rows for the bank, and backward."""
    classes, n, d = queue.shape
    with q.device:
        bank = GramBank(classes, d, n, kernel, keep_sum=True, seed=0, backend=backend)
        rows, labels = torch.empty(n // 2, d), torch.arange(n // 2) * 7 % classes
    q = q.detach().requires_grad_()

    def call() -> tuple[Tensor, ...]:
        value = bank.hsic(q)
        bank.enqueue(rows.normal_(), labels)
        return value, *torch.autograd.grad(value, q)

    call()  # So that the first check is of a sum that has been updated.
    answer = partial(exact.conditional_hsic, q, bank.queue, kernel.sigma)
    return Workload(call, answer, CONTRACT["float32"])


def build(contender: str, device: torch.device, function: str = "hsic", **fields: str) -> Workload:
    """`contender` is a baseline, or else the name of a back end."""
    case = Case(**fields)
    q, bank, kernel = case.inputs(device)
    answer = cache(partial(expected, function, case.task, q, bank, kernel))
    if contender in BASELINES:
        loss = _baseline(contender, function)
        return Workload(contenders.bind(contender, loss, case.task, q, bank, kernel), answer, None)
    if function == "bank":
        return _bank_step(contender, q, bank, kernel)
    ours = cka if function == "cka" else hsic if case.classes == 1 else conditional_hsic
    # With both gradients, `bind` takes the one class out of the bank itself.
    second = bank[0] if case.classes == 1 and case.task != "both" else bank
    call = contenders.bind(OURS, partial(ours, backend=contender), case.task, q, second, kernel)
    return Workload(call, answer, CONTRACT[case.dtype])
