"""The tasks of plans.py. Each takes JSON values and gives a dictionary of them."""

import traceback
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks import contenders
from benchmarks.cases import Case
from benchmarks.gpu import nccl, workloads
from benchmarks.gpu.device import Device
from benchmarks.gpu.plans import BACKENDS as NAMES
from benchmarks.gpu.plans import BASELINES, Arguments
from benchmarks.gpu.processes import Result
from benchmarks.gpu.workloads import CONTRACT, Workload
from hsic_kernels import hsic
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.triton import TritonBackend
from hsic_kernels.backends.triton.settings import Settings, look_up
from hsic_kernels.engine import plan

_REHEARSED = {"classes": 2, "n": 12, "d": 40}  # The largest sizes of a rehearsal.


def changed_settings(
    dtype: str, tiling: str, changes: Arguments, capability: int, n: int
) -> Settings:
    """Triton's shipped settings, with some fields of one tiling for that type changed."""
    settings, family = look_up(capability, n), "single" if dtype == "bfloat16" else "split"
    products = getattr(settings, family)
    changed = products._replace(**{tiling: replace(getattr(products, tiling), **changes)})
    return replace(settings, **{family: changed})


class Bench:
    def __init__(self, device: Device, contender: str) -> None:
        self.device, self.contender = device, contender

    def run(self, task: str, arguments: Arguments) -> Result:
        name, place = self.contender, self.device.place
        if name in NAMES and (obstacle := BACKENDS[name].obstacle(place)):
            return {"not run": obstacle}
        if self.device.rehearses:
            tiny = {k: min(arguments[k], most) for k, most in _REHEARSED.items() if k in arguments}
            arguments = arguments | tiny
        plan.CACHE.clear()
        try:
            with warnings.catch_warnings():
                # "auto" would go on with another back end, and hide that this one failed.
                warnings.filterwarnings("error", "hsic_kernels will not use")
                result: Result = getattr(self, task)(**arguments)
        except torch.OutOfMemoryError:
            if name not in BASELINES:
                raise
            return {"not run": "out of memory"}
        if name == "auto":
            programs = {type(each.program).__name__ for each in plan.CACHE.values()}
            result["programs"] = sorted(programs)  # They tell which back end it took.
        return result

    def _workload(self, case: Arguments) -> Workload:
        return workloads.build(self.contender, self.device.place, **case)

    def warm(self, tiling: str | None = None, changes: Any = None, **case: Any) -> Result:
        """Fills the compilers' caches."""
        self._changed(tiling, changes, case).call()
        return {}

    def check(self, **case: Any) -> Result:
        return self._workload(case).errors()

    def time(self, **case: Any) -> Result:
        workload = self._workload(case)
        result: Result = workload.errors()
        result["peak_bytes"] = self.device.with_peak(workload.call)[1]
        result |= self.device.times(workload.call)
        if result["wall"] > 0.05:
            return result | {"graph": {"not run": "the call is too long for a graph to matter"}}
        try:
            if self.device.waits(workload.call):
                return result | {"graph": {"not run": "the call waits for the device"}}
            replay = self.device.capture(workload.call)
            return result | {"graph": workload.errors(replay) | self.device.times(replay)}
        except Exception:  # The eager figures stand.
            return result | {"graph": {"error": traceback.format_exc()[-3000:]}}

    def profile(self, **case: Any) -> Result:
        workload = self._workload(case)
        return workload.errors() | {"kernels": self.device.kernels(workload.call)}

    def matrix_rate(self, dtype: str) -> Result:
        """float32 is without tensor cores, as is PyTorch's default and so the baselines'."""
        side = 64 if self.device.rehearses else 8192
        a, b = torch.randn(2, side, side, device=self.device.place).to(getattr(torch, dtype))
        return {"per_second": 2 * side**3 / self.device.times(lambda: a @ b)["device"]}

    def copy_rate(self) -> Result:
        """Of bytes read and written."""
        a, b = torch.randn(2, 64 if self.device.rehearses else 1 << 28, device=self.device.place)
        return {"per_second": 2 * a.nbytes / self.device.times(lambda: a.copy_(b))["device"]}

    def memory(self, classes: int, n: int, d: int) -> Result:
        """hsic with both gradients. The rows repeat, so the exact answer follows from a few."""
        distinct = n // 4 if self.device.rehearses else 4000
        x, bank, kernel = Case(classes, distinct, d).inputs(self.device.place)
        copies, factor = n // distinct, (n / (n - 1) * (distinct - 1) / distinct) ** 2
        value, *gradients = workloads.expected("hsic", "both", x, bank, kernel)
        wanted = factor * value, *(factor / copies * g.repeat(copies, 1) for g in gradients)
        inputs = x.repeat(copies, 1), bank.repeat(1, copies, 1)
        loss = partial(hsic, backend=self.contender)
        call = contenders.bind(contenders.OURS, loss, "both", *inputs, kernel)
        found, peak = self.device.with_peak(call)
        errors = Workload(lambda: found, lambda: wanted, CONTRACT["float32"]).errors()
        return errors | {"bytes_beyond_inputs_and_gradients": peak - sum(t.nbytes for t in inputs)}

    def train(self, kind: str) -> Result:
        from benchmarks.gpu import training  # Its packages are needed by this task alone.

        return training.train(kind, self.device.place, self.device.rehearses)

    def share(self, n: int, d: int) -> Result:
        return nccl.check(self.device, self.contender, n, d)

    def setting(self, tiling: str | None = None, changes: Any = None, **case: Any) -> Result:
        """Triton's time with one tiling changed, or with none."""
        workload = self._changed(tiling, changes, case)
        return workload.errors() | self.device.times(workload.call)

    def _changed(self, tiling: str | None, changes: Any, case: Arguments) -> Workload:
        if tiling is None:
            return self._workload(case)
        BACKENDS["changed"] = TritonBackend(
            partial(changed_settings, case["dtype"], tiling, changes)
        )
        return workloads.build("changed", self.device.place, **case)
