"""`compare_models` beside pytorch-cka, on pretrained models that it downloads.

It needs the "pretrained" and "peers" extras.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn

from benchmarks import clock, models
from condi.reporting import timing
from hsic_kernels.similarity.outputs import first_tensor

Report = Callable[[str], None]
_BATCHES = 8
pytest.importorskip("cka")


class Replay(nn.Module):
    """Hands a model's recorded outputs to hooks, so that a forward pass costs nothing."""

    def __init__(self, model: nn.Module, layers: list[str], batch: Tensor) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []

        def keep(module: nn.Module, inputs: object, output: object) -> None:
            self.outputs.append(first_tensor(output).clone())

        hooks = [model.get_submodule(name).register_forward_hook(keep) for name in layers]
        with torch.no_grad():
            model(batch)
        for hook in hooks:
            hook.remove()
        self.taps = nn.ModuleList(nn.Identity() for _ in self.outputs)

    def forward(self, _: Tensor) -> None:
        for tap, output in zip(self.taps, self.outputs, strict=True):
            tap(output)


@pytest.mark.parametrize("rows", [16, 32])
@pytest.mark.parametrize("name", models.CASES)
def test_what_follows_the_forward_passes(report: Report, rounds: int, name: str, rows: int) -> None:
    case = models.load(name, rows)
    replays = [Replay(*each, case.batch) for each in zip(case.models, case.layers, strict=True)]
    taps = [[f"taps.{i}" for i in range(len(replay.taps))] for replay in replays]
    ours, theirs, _ = models.contenders(models.Case(replays, taps, case.batch), _BATCHES).values()
    from cka import cka_from_features

    exact = cka_from_features(*([x.flatten(1).double() for x in r.outputs] for r in replays))
    errors = [float((f().clamp(min=0) - exact).abs().max()) for f in (ours, theirs)]
    assert errors[0] < 1e-5
    times = clock.interleave([ours, theirs], rounds, torch.device("cpu"))
    first, second = (statistics.median(each) * 1e3 / _BATCHES for each in times)
    ratio = timing.ratio(times[1], times[0])
    report(
        f"{name}, {tuple(exact.shape)} layers, batch {rows}: {first:.1f} ms a batch against "
        f"{second:.1f} ms, {ratio:.1f} times; largest errors {errors[0]:.0e} and {errors[1]:.0e}"
    )


@pytest.mark.parametrize("name", models.CASES)
def test_memory(report: Report, name: str) -> None:
    command = sys.executable, "-m", "benchmarks.models", name
    contenders = "compare_models", "pytorch-cka", "forward"
    peaks = {each: int(subprocess.check_output([*command, each])) for each in contenders}
    assert min(peaks.values()) > 0
    report(f"{name}, batch 32, MiB beyond the weights: {peaks}")
