"""The linear route beside plain float32 PyTorch, which takes covariances or Gram matrices."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence

import pytest
import torch
from torch import Tensor

from benchmarks import clock
from condi.reporting import timing
from hsic_kernels import cka, pairwise_cka

Report = Callable[[str], None]
each_estimator = pytest.mark.parametrize("unbiased", [False, True], ids=["biased", "unbiased"])
each_pass = pytest.mark.parametrize("backward", [False, True], ids=["forward", "both"])


def by_covariances(xs: Sequence[Tensor], ys: Sequence[Tensor], unbiased: bool) -> Tensor:
    """Each layer is centred once, and each pair is multiplied once."""
    layers, n = [x - x.mean(0) for x in (*xs, *ys)], len(xs[0])
    norms = [torch.linalg.vector_norm(x, dim=1).square() for x in layers] if unbiased else []
    known: dict[tuple[int, int], Tensor] = {}

    def hsic(a: int, b: int) -> Tensor:
        if (key := (min(a, b), max(a, b))) not in known:
            known[key] = (layers[a].T @ layers[b]).square().sum()
            if unbiased:
                totals = norms[a].sum() * norms[b].sum() / ((n - 1) * (n - 2))
                known[key] = known[key] - n / (n - 2) * (norms[a] @ norms[b]) + totals
        return known[key]

    others = range(len(xs) if ys else 0, len(layers))
    each = [hsic(a, b) / (hsic(a, a) * hsic(b, b)).sqrt() for a in range(len(xs)) for b in others]
    return torch.stack(each).view(len(xs), -1)


def by_grams(xs: Sequence[Tensor], ys: Sequence[Tensor], unbiased: bool) -> Tensor:
    """One Gram matrix for each layer, and one product for all pairs."""

    def directions(layers: Sequence[Tensor]) -> Tensor:
        k, n = torch.stack([x @ x.T for x in layers]), len(layers[0])
        if unbiased:
            k.diagonal(0, 1, 2).zero_()
        offsets = k.sum(2, keepdim=True) / (n - 2 * unbiased)
        offsets = offsets - offsets.sum(1, keepdim=True) / (2 * (n - unbiased))
        k = k - offsets - offsets.mT
        if unbiased:
            k.diagonal(0, 1, 2).zero_()
        return torch.nn.functional.normalize(k.flatten(1))

    first = directions(xs)
    return first @ (directions(ys) if ys else first).T


def layers_of(n: int, widths: Sequence[int], seed: int, device: torch.device) -> list[Tensor]:
    """Noisy ReLU features of inputs that all seeds share."""
    inputs = torch.randn(n, 32, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    return [
        (inputs @ torch.randn(32, d, generator=random) / 4 + torch.randn(n, d, generator=random))
        .relu()
        .to(device)
        for d in widths
    ]


def compare(
    name: str,
    functions: Sequence[Callable[[], Tensor]],
    learners: Sequence[Tensor],
    rounds: int,
    device: torch.device,
) -> str:
    """Checks that the first function and the second agree, and times them in turns."""
    for x in learners:
        x.requires_grad_()

    def run(function: Callable[[], Tensor]) -> list[Tensor]:
        value = function()
        return [value, *(torch.autograd.grad(value.sum(), learners) if learners else ())]

    for ours, theirs in zip(*map(run, functions), strict=True):
        assert (ours - theirs).norm() <= 1e-2 * theirs.norm()
    times = clock.interleave([lambda f=f: run(f) for f in functions], rounds, device)
    ms = [statistics.median(each) * 1e3 for each in times]
    passes = "with gradients" if learners else "forward"
    ratio = timing.ratio(times[1], times[0])
    return f"{name}, {passes}: {ms[0]:.2f} ms against {ms[1]:.2f} ms, {ratio:.1f} times"


@each_pass
@each_estimator
@pytest.mark.parametrize(("n", "d"), [(20_000, 256), (50_000, 64), (2_000, 100), (500_000, 1)])
def test_cka(
    report: Report,
    rounds: int,
    device: torch.device,
    n: int,
    d: int,
    unbiased: bool,
    backward: bool,
) -> None:
    x, y = layers_of(n, [d, d], 1, device)
    functions = lambda: cka(x, y, unbiased=unbiased), lambda: by_covariances([x], [y], unbiased)
    name = f"{'un' * unbiased}biased cka, ({n}, {d})"
    report(compare(name, functions, [x, y] * backward, rounds, device))


@each_pass
@each_estimator
@pytest.mark.parametrize(
    ("n", "first", "second"),
    [
        pytest.param(20_000, [64, 128, 128, 256], [], id="tall"),
        pytest.param(8_192, [32, 64, 96, 128], [64, 128, 192, 256], id="tall-distillation"),
        pytest.param(256, [256, 512, 1024, 2048], [512, 1024, 2048, 4096], id="distillation"),
        pytest.param(64, [128] * 4, [256] * 4, id="small-distillation"),
        pytest.param(128, [16_384, 8_192, 4_096], [65_536, 32_768, 16_384], id="feature-maps"),
    ],
)
def test_pairwise_cka(
    report: Report,
    rounds: int,
    device: torch.device,
    n: int,
    first: list[int],
    second: list[int],
    unbiased: bool,
    backward: bool,
) -> None:
    """Only the first list gets gradients, as a student does."""
    xs, ys = layers_of(n, first, 1, device), layers_of(n, second, 2, device)
    plain = by_covariances if n > sum(first + second) else by_grams
    functions = (
        lambda: pairwise_cka(xs, ys or None, unbiased=unbiased),
        lambda: plain(xs, ys, unbiased),
    )
    name = f"{'un' * unbiased}biased pairwise_cka, n = {n}, widths {first} and {second}"
    report(compare(name, functions, xs * backward, rounds, device))


@pytest.mark.parametrize("wild", [1e3, 1e9])
def test_a_wild_row(report: Report, device: torch.device, wild: float) -> None:
    x, y = layers_of(50_000, [64, 64], 1, device)
    x[77] = wild
    seconds = statistics.median(clock.repeat(lambda: cka(x, y, unbiased=True), device, 0.3))
    errors = [
        float(value / cka(x.double(), y.double(), unbiased=True) - 1)
        for value in (cka(x, y, unbiased=True), by_covariances([x], [y], True))
    ]
    assert abs(errors[0]) < 1e-5
    report(f"a row of {wild:g}, (50000, 64): {seconds * 1e3:.1f} ms; errors {errors}")


def test_memory(report: Report) -> None:
    rows, columns = 200_000, 128
    options = "--task", "cka", "--rows", str(rows), "--columns", str(columns)
    peak = float(
        subprocess.check_output([sys.executable, "-m", "benchmarks.peak_memory", *options])
    )
    gradients = 2 * rows * columns * 4 / 2**20
    assert peak > gradients
    report(f"unbiased cka, ({rows}, {columns}): {peak - gradients:.0f} MiB beyond the gradients")
