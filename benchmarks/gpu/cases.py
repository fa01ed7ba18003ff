"""The measurements. Each case is a list of JSON values, and gives a dictionary of them."""

import platform
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks import bank as all_classes
from benchmarks import baselines, clock, contenders
from condi.reporting import timing
from hsic_kernels import Gaussian, __version__, conditional_hsic, describe_backend, hsic
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.triton import TritonBackend
from hsic_kernels.backends.triton.settings import Settings, Tiling, look_up

Result = dict[str, Any]
Loss = Callable[[Tensor], Tensor]

# Of the value and of the gradient, against float64. The baselines need only be the same function.
_CONTRACT = {"float32": (1e-5, 1e-4), "bfloat16": (2e-3, 1e-2)}
_BASELINE = 1e-2, 1e-2


class Bench:
    def __init__(self, device: torch.device, rounds: int) -> None:
        self.device, self.rounds = device, rounds
        self.absent = {name: why for name, b in BACKENDS.items() if (why := b.obstacle(device))}
        self.backends = [name for name in BACKENDS if name not in self.absent]

    def environment(self) -> Result:
        gpu = self.device.type == "cuda"
        return {
            "card": torch.cuda.get_device_name(self.device) if gpu else "none (a rehearsal)",
            "hsic_kernels": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "backends": [describe_backend(name, self.device) for name in self.backends],
            "absent": self.absent,
        }

    def matrix_rate(self, dtype: str, side: int) -> Result:
        """float32 is without tensor cores, as is PyTorch's default and so the baselines'."""
        a, b = torch.randn(2, side, side, device=self.device).to(getattr(torch, dtype))
        (seconds,) = self._interleave([lambda: a @ b])
        return {"flops_per_second": 2 * side**3 / median(seconds)}

    def speed(self, classes: int, n: int, d: int) -> Result:
        """conditional_hsic, forward plus backward in float32, beside the baselines."""
        q, bank, sigma = self._features(classes, n, d, "float32")
        torch.compiler.reset()  # Or the second shape would be compiled as a dynamic one.
        plain = {
            "paper": baselines.paper,
            "expert": baselines.expert,
            "compiled": torch.compile(baselines.expert, fullgraph=True),
        }
        given = {"bank": bank, "kernel": Gaussian(sigma)}
        losses: dict[str, Loss] = {name: partial(loss, **given) for name, loss in plain.items()}
        losses |= {name: self._fused(bank, sigma, name) for name in self.backends}
        exact, result = self._exact(q, bank, sigma), {}
        for name, loss in list(losses.items()):
            try:
                limits = _BASELINE if name in plain else _CONTRACT["float32"]
                result[name] = _check(loss, q, exact, limits)
            except Exception as error:  # The others are still worth timing.
                result[name] = {"error": f"{type(error).__name__}: {error}"}
                del losses[name]
        steps = [partial(timing.value_and_gradient, loss, q) for loss in losses.values()]
        rounds = dict(zip(losses, self._interleave(steps), strict=True))
        for name, seconds in rounds.items():
            result[name]["seconds"] = median(seconds)
            for baseline in plain.keys() & rounds.keys() if name not in plain else ():
                result[name][f"times_{baseline}"] = timing.ratio(rounds[baseline], seconds)
        return result

    def throughput(self, dtype: str, classes: int, n: int, d: int, backend: str) -> Result:
        """One back end alone. Only the (classes + 3) n²d operations needed are counted."""
        if backend in self.absent:
            return {"not run": self.absent[backend]}
        q, bank, sigma = self._features(classes, n, d, dtype)
        loss = self._fused(bank, sigma, backend)
        result = _check(loss, q, self._exact(q, bank, sigma), _CONTRACT[dtype])
        seconds = median(self._interleave([partial(timing.value_and_gradient, loss, q)])[0])
        return result | {
            "seconds": seconds,
            "flops_per_second": (classes + 3) * n * n * d / seconds,
        }

    def bank(self, *shape: int) -> Result:
        """A step of the all-class loss on the default back end, and the paper's for one class."""
        step = all_classes.Step(*shape, device=self.device)
        step()
        value, gradient = step.errors()
        if not max(value, gradient) <= _BASELINE[0]:
            raise ArithmeticError(f"value off by {value:.1e} and gradient by {gradient:.1e}")
        ours, one = self._interleave([step, partial(step.paper, 1)])
        return {"seconds": median(ours), "times_paper_for_one_class": timing.ratio(one, ours)}

    def memory(self, n: int, d: int) -> Result:
        """hsic with both gradients. Only a GPU's allocator can tell the peak."""
        x, y = (torch.randn(n, d, device=self.device, requires_grad=True) for _ in range(2))
        gpu = self.device.type == "cuda"
        if gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device) + x.nbytes + y.nbytes
        value = hsic(x, y, Gaussian((2 * d) ** 0.5), backend="triton")
        if not all(t.isfinite().all() for t in (value, *torch.autograd.grad(value, (x, y)))):
            raise FloatingPointError("the result is not finite")
        peak = torch.cuda.max_memory_allocated(self.device) - before if gpu else None
        return {"value": value.item(), "bytes_beyond_inputs_and_gradients": peak}

    def setting(self, field: str, changes: Result, dtype: str, *shape: int) -> Result:
        """`throughput` with one of the tilings changed, as a ratio to the shipped settings."""
        q, bank, sigma = self._features(*shape, dtype)
        family = "single" if dtype == "bfloat16" else "split"

        def choose(capability: int, n: int) -> Settings:
            settings = look_up(capability, n)
            products = getattr(settings, family)
            tiling: Tiling = replace(getattr(products, field), **changes)
            return replace(settings, **{family: products._replace(**{field: tiling})})

        # Plans are cached by the back end's name, so each setting has a name of its own.
        BACKENDS[name := f"triton {field} {changes} {dtype}"] = TritonBackend(choose)
        try:
            shipped, changed = (self._fused(bank, sigma, each) for each in ("triton", name))
            result = _check(changed, q, self._exact(q, bank, sigma), _CONTRACT[dtype])
            steps = [partial(timing.value_and_gradient, loss, q) for loss in (shipped, changed)]
            old, new = self._interleave(steps)
        finally:
            del BACKENDS[name]
        return result | {"seconds": median(new), "times_shipped": timing.ratio(old, new)}

    def _features(self, classes: int, n: int, d: int, dtype: str) -> tuple[Tensor, Tensor, float]:
        q, bank, sigma = timing.random_features(classes, n, d)
        q, bank = (x.to(self.device, getattr(torch, dtype)) for x in (q, bank))
        return q.requires_grad_(), bank, sigma

    @staticmethod
    def _fused(bank: Tensor, sigma: float, backend: str) -> Loss:
        return partial(conditional_hsic, bank=bank, kernel=Gaussian(sigma), backend=backend)

    @staticmethod
    def _exact(q: Tensor, bank: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
        loss = partial(baselines.expert, bank=bank.double(), kernel=Gaussian(sigma))
        return timing.value_and_gradient(loss, q.detach().double().requires_grad_())

    def _interleave(self, functions: list[Callable[[], object]]) -> list[list[float]]:
        return clock.interleave(functions, self.rounds, self.device)


def _check(
    loss: Loss, q: Tensor, exact: tuple[Tensor, Tensor], limits: tuple[float, float]
) -> Result:
    value, gradient = contenders.errors(timing.value_and_gradient(loss, q), exact)
    if not (value <= limits[0] and gradient <= limits[1]):
        raise ArithmeticError(f"value off by {value:.1e} and gradient by {gradient:.1e}")
    return {"value_error": value, "gradient_error": gradient}
