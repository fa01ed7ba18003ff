"""Times functions in turns, so that drift in the machine cancels from their ratios."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from condi.reporting import timing

_RUN_SECONDS = 0.005  # A run has as many calls as take this long.


def _run(device: torch.device, function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def repeat(function: Callable[[], object], device: torch.device, seconds: float) -> list[float]:
    """One function's wall time per call, in each of as many runs as fill `seconds`, or in two."""
    _run(device, function, 0)  # Waits for earlier work.
    first = _run(device, function, 1)
    calls = math.ceil(min(_RUN_SECONDS, seconds) / first) or 1
    runs = [first] if first > seconds else []
    while len(runs) < 2 or sum(runs) < seconds:
        runs.append(_run(device, function, calls))
    return [each / calls for each in runs]


def interleave(
    functions: Sequence[Callable[[], object]], rounds: int, device: torch.device
) -> list[list[float]]:
    """Each function's seconds per call in each round. That is wall time with the host's share,
    over runs of calls that each end in a wait for the device."""
    run = partial(_run, device)
    counts = [math.ceil(_RUN_SECONDS / min(run(f, 1), run(f, 1))) for f in functions]
    runs = [partial(run, *pair) for pair in zip(functions, counts, strict=True)]
    timings = timing.interleave(runs, rounds, 0)
    return [[t / calls for t in each] for each, calls in zip(timings, counts, strict=True)]


def waiting(function: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """The function, followed by a wait for the device."""
    if device.type != "cuda":
        return function
    return lambda: (function(), torch.cuda.synchronize(device))
