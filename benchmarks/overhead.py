"""What a call costs besides its arithmetic: forward plus backward on 8 rows of 4 numbers.

Each time is a ratio to that of an autograd.Function that does nothing, taken in turns with it. The
GPU back ends run on a stub driver, so that their time is the host's share.
"""

import json
import platform
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import click
import cpuinfo
import torch
from torch import Tensor

from benchmarks import clock
from condi import ConditionalILoss
from condi.reporting import timing
from hsic_kernels import Gaussian, GramBank, Linear, cka, conditional_hsic, gram, hsic

Step = Callable[[], object]


class Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(x, y)
        return x.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return torch.empty_like(ctx.saved_tensors[0]), None


def step(function: Callable[..., Tensor], x: Tensor, *rest: Any, **options: Any) -> Step:
    """Forward, and the gradient of x."""
    x, call = x.detach().requires_grad_(), partial(function, **options)
    result = call(x, *rest)
    weights = torch.ones_like(result) if result.dim() else None
    return lambda: torch.autograd.grad(call(x, *rest), x, weights)


def calls(backend: str) -> dict[str, Step]:
    """Each kind of call, on tiny inputs."""
    torch.manual_seed(0)
    (x, y), (xs, ys), kernel = torch.randn(2, 8, 4), torch.randn(2, 3, 8, 4), Gaussian(3.0)
    ours = partial(step, backend=backend)
    bank = partial(GramBank, 3, 4, 8, kernel, backend=backend)
    return {
        "hsic": ours(hsic, x, y, kernel),
        "hsic, the median rule": ours(hsic, x, y),
        "hsic, linear": ours(hsic, x, y, Linear()),
        "hsic, a batch of 3": ours(hsic, xs, ys, kernel),
        "hsic, bfloat16": ours(hsic, x.bfloat16(), y.bfloat16(), kernel),
        "hsic, strided": ours(hsic, x.T.contiguous().T, torch.randn(8, 8)[:, ::2], kernel),
        "conditional_hsic, 3 classes": ours(conditional_hsic, x, ys, kernel),
        "cka": ours(cka, x, y),
        "cka, the median rule": ours(cka, x, y, Gaussian()),
        "gram": ours(gram, x, kernel),
        "GramBank.hsic, every class": step(bank(keep_sum=False).hsic, x),
        "GramBank.hsic, the kept sum": step(bank(keep_sum=True).hsic, x),
        "ConditionalILoss": step(ConditionalILoss(3, 4, 8, kernel, backend=backend), x),
    }


def changing_n(backend: str) -> Step:
    """A stream of calls, each of a shape that is not in the cache of plans."""
    shapes = [(n, d) for d in range(1, 41) for n in range(4, 34)]
    inputs = cycle([(torch.randn(*s, requires_grad=True), torch.randn(*s)) for s in shapes])

    def call() -> object:
        x, y = next(inputs)
        return torch.autograd.grad(hsic(x, y, Gaussian(3.0), backend=backend), x)

    return call


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--backend", type=click.Choice(["cpp", "cuda", "triton"]), default="cpp")
@click.option("--rounds", type=click.IntRange(1), default=41)
@click.option("--out", type=click.File("x"), help="A new file for the results, as JSON.")
def main(backend: str, rounds: int, out: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if backend != "cpp":
            from benchmarks import stub_driver

            counter = stub_driver.install(backend, Path(folder))
        empty, results = step(Empty.apply, *torch.randn(2, 8, 4)), {}
        for name, call in (calls(backend) | {"a new shape each time": changing_n(backend)}).items():
            unit, seconds = clock.interleave([empty, call], rounds, torch.device("cpu"))
            ratio, note = timing.ratio(seconds, unit), ""
            results[name] = {
                "ratio": round(ratio, 2),
                "microseconds": round(1e6 * median(seconds), 1),
            }
            if backend != "cpp":
                counter.value = 0
                call()
                results[name]["launches"], note = counter.value, f"{counter.value:4} launches"
            click.echo(f"{name:30}{ratio:6.2f}{1e6 * median(seconds):7.1f} µs{note}")
    click.echo(f"The empty function takes {1e6 * median(unit):.1f} µs.")
    if out:
        machine = {"cpu": cpuinfo.get_cpu_info()["brand_raw"], "python": platform.python_version()}
        about = machine | {
            "torch": torch.__version__,
            "empty_microseconds": round(1e6 * median(unit), 1),
        }
        click.echo(json.dumps({"backend": backend, **about, "calls": results}, indent=1), out)


if __name__ == "__main__":
    main()
