"""`python -m hsic_kernels`: versions, the state of each back end, and a check of each."""

import platform
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import hsic_kernels
from hsic_kernels import IMQ, Gaussian, GramBank, Kernel, Linear, reference
from hsic_kernels.backends import BACKENDS, choose
from hsic_kernels.backends.native.cuda import CudaBackend

VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4


def errors(backend: str, device: torch.device) -> tuple[float, float]:
    """The worst relative errors of values and of gradients, over each function and kernel."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x, bank, weights = random(100, 24) + 1000, random(3, 100, 20), random(100, 100)

    def run(function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        leaves = [t.to(device, copy=True).requires_grad_() for t in inputs]
        result = function(*leaves)
        total = (result * weights.to(device)).sum() if result.dim() == 2 else result.sum()
        return result.detach(), torch.cat([g.flatten() for g in torch.autograd.grad(total, leaves)])

    def through_a_bank(q: Tensor, kernel: Kernel) -> Tensor:
        queues = GramBank(2, 20, 8, kernel, keep_sum=True, seed=0, backend=backend).to(device)
        queues.enqueue(bank[0, :20].to(device), torch.arange(20, device=device) // 10)
        return queues.hsic(q)

    def compare(got: Callable[..., Tensor], exact: Callable[..., Tensor], *inputs: Tensor) -> None:
        pairs = zip(run(got, *inputs), run(exact, *inputs), strict=True)
        found.append([float((a - b).norm() / b.norm()) for a, b in pairs])

    found: list[list[float]] = []
    for kernel in Gaussian(), IMQ(6.0), Linear():
        for name in "hsic", "conditional_hsic", "cka", "gram":
            inputs = (x,) if name == "gram" else (x, bank)
            fused = partial(getattr(hsic_kernels, name), kernel=kernel, backend=backend)
            compare(fused, partial(getattr(reference, name), kernel=kernel), *inputs)
        # Ten rows for each queue of eight have wrapped around.
        newest = bank[0, :20].view(2, 10, 20)[:, 2:].roll(2, 1).to(device)
        exact = partial(reference.conditional_hsic, bank=newest, kernel=kernel)
        compare(partial(through_a_bank, kernel=kernel), exact, x[:8])
    value, gradient = torch.tensor(found).amax(0).tolist()  # Unlike max(), this hands on a NaN.
    return value, gradient


def check(backend: str, device: torch.device) -> tuple[bool, str]:
    try:
        value, gradient = errors(backend, device)
    except Exception as error:  # The report goes on to the other back ends.
        return False, f"FAILED: {type(error).__name__}: {error}"
    passed = value <= VALUE_TOLERANCE and gradient <= GRADIENT_TOLERANCE
    verdict = "ok" if passed else "FAILED"
    return passed, f"{verdict}: value within {value:.0e}, gradient within {gradient:.0e}"


def main() -> int:
    print(f"hsic-kernels {hsic_kernels.__version__}, torch {torch.__version__}")
    print(f"Python {platform.python_version()}, {platform.system()} on {platform.machine()}")
    devices = [torch.device("cpu")] + [torch.device("cuda")] * torch.cuda.is_available()
    all_passed = True
    for device in devices:
        card = f" ({torch.cuda.get_device_name()})" if device.type == "cuda" else ""
        print(f"\nOn {device}{card}, auto takes {choose('auto', device)}.")
        for name, backend in BACKENDS.items():
            if obstacle := backend.obstacle(device):
                print(f"  {name:7}unavailable: {obstacle}")
                continue
            passed, verdict = check(name, device)
            all_passed &= passed
            print(f"  {name:7}{verdict} ({backend.describe()})")
    cuda = BACKENDS["cuda"]
    if not torch.cuda.is_available() and isinstance(cuda, CudaBackend):
        print("\nTorch finds no GPU.")
        print(f"  {'cuda':7}unavailable: {cuda.absence() or 'it needs a build of torch for CUDA'}")
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
