"""`python -m hsic_kernels`: versions, the state of each back end, and a check of each."""

import platform
import sys
from functools import partial

import torch
from torch import Tensor

import hsic_kernels
from hsic_kernels import IMQ, Gaussian, GramBank, Kernel, Linear, reference
from hsic_kernels.backends import BACKENDS, choose, known_answer
from hsic_kernels.backends.known_answer import Errors, compare
from hsic_kernels.backends.native.cuda import CudaBackend


def errors(backend: str, device: torch.device) -> Errors:
    """The worst over the known answer that "auto" checks, and each function and kernel."""
    rows = known_answer.random(4, 100, 24)
    x, bank = (rows[0] + 1000).requires_grad_(), rows[1:, :, :20].clone().requires_grad_()
    # Ten rows for each queue of eight wrap around.
    arrivals = rows[1, :20, :20]
    newest = arrivals.reshape(2, 10, 20)[:, 2:].roll(2, 1)

    def through_a_bank(q: Tensor, kernel: Kernel) -> Tensor:
        queues = GramBank(2, 20, 8, kernel, keep_sum=True, seed=0, backend=backend).to(device)
        queues.enqueue(arrivals.to(device), torch.arange(20, device=device) // 10)
        return queues.hsic(q)

    found = [known_answer.default_call(backend, device)]
    for kernel in Gaussian(), IMQ(6.0), Linear():
        for name in "hsic", "conditional_hsic", "cka", "gram":
            fused = partial(getattr(hsic_kernels, name), kernel=kernel, backend=backend)
            exact = partial(getattr(reference, name), kernel=kernel)
            found.append(compare(fused, exact, device, *((x,) if name == "gram" else (x, bank))))
        exact = partial(reference.conditional_hsic, bank=newest, kernel=kernel)
        found.append(compare(partial(through_a_bank, kernel=kernel), exact, device, x[:8]))
    return Errors.worst(found)


def check(backend: str, device: torch.device) -> tuple[bool, str]:
    try:
        found = errors(backend, device)
    except Exception as error:  # The report goes on to the other back ends.
        return False, f"FAILED: {type(error).__name__}: {error}"
    return found.meet_the_contract, f"{'ok' if found.meet_the_contract else 'FAILED'}: {found}"


def main() -> int:
    print(f"hsic-kernels {hsic_kernels.__version__}, torch {torch.__version__}")
    print(f"Python {platform.python_version()}, {platform.system()} on {platform.machine()}")
    devices = [torch.device("cpu")] + [torch.device("cuda", 0)] * torch.cuda.is_available()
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
            if risk := backend.risk(device):
                print(f"  {'':7}auto does not take it: {risk}")
    cuda = BACKENDS["cuda"]
    if not torch.cuda.is_available() and isinstance(cuda, CudaBackend):
        print("\nTorch finds no GPU.")
        print(f"  {'cuda':7}unavailable: {cuda.absence() or 'it needs a build of torch for CUDA'}")
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
