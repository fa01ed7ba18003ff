"""Compiles the Triton kernels for a GPU that is not here, and prints what each one needs.

The back end runs as usual on a stand-in for the driver, and each launch only compiles. So Triton
sees the types, constants and alignments of a real launch.
"""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import click
import torch
import triton
from triton.backends.compiler import GPUTarget

from hsic_kernels import Gaussian, conditional_hsic, gram, hsic
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.triton import TritonBackend, launch
from hsic_kernels.backends.triton.settings import LARGE, TABLE, look_up

# The most that one block may ask for, from the CUDA programming guide's table of limits.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
TENSOR_CORES = {80: "HMMA", 86: "HMMA", 90: "HGMMA"}
RUN = launch.run
MULTIPLYING = {"sum_tiles", "pull", "store_tiles"}


class CompileOnly(TritonBackend):
    def __init__(self, architecture):
        super().__init__(lambda _, n: look_up(architecture, n))
        self.compiled = {}
        target = GPUTarget("cuda", architecture, 32)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: architecture,
                get_current_stream=lambda device: 0,
                get_current_target=lambda: target,
            )
        )
        launch.run, BACKENDS["triton"] = self.compile, self

    def obstacle(self, device):
        return None

    def compile(self, kernel, programs, tiling, *arguments):
        compiled = RUN(kernel, programs, tiling, *arguments, warmup=True)
        self.compiled[compiled.hash] = compiled, tiling


def every_launch(n, types):
    def backward(result):
        result.backward(torch.empty_like(result))

    x, y = (torch.empty(2, n, 24, dtype=t, requires_grad=t.is_floating_point) for t in types)
    backward(hsic(x, y, Gaussian(1.0), backend="triton"))
    backward(conditional_hsic(x[0], y.detach(), Gaussian(1.0), backend="triton"))
    backward(gram(x, Gaussian(1.0), centered=True, backend="triton"))
    backward(gram(x[:, :40], backend="triton"))


def inspect(compiled, tiling, architecture):
    """Returns a line of the report, and whether the kernel passes."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
        multiplies = compiled.name in MULTIPLYING and tiling.halves > 0
        command[1] = "-sass"
        lacks = multiplies and TENSOR_CORES[architecture] not in subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL
        )
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    faults = [
        *[f"SPILLS {stack} bytes"] * (stack > 0),
        *["TOO MUCH SHARED MEMORY"] * (compiled.metadata.shared > SHARED_BYTES[architecture]),
        *[f"NO {TENSOR_CORES[architecture]}"] * lacks,
    ]
    line = (
        f"sm_{architecture} {compiled.name:12}{tiling.rows:4} x{tiling.cols:4}, {tiling.halves} "
        f"halves:{registers:4} registers,{compiled.metadata.shared / 1024:4.0f} KiB shared"
    )
    return " ".join([line, *faults]), not faults


@click.command(help=__doc__)
@click.option("--architecture", "architectures", type=int, multiple=True, default=tuple(TABLE))
@click.option("--types", multiple=True, default=["float32", "bfloat16"], help="As float16,int64.")
def main(architectures, types):
    passed = True
    for architecture in architectures:
        backend = CompileOnly(architecture)
        for names in types:
            pair = [getattr(torch, name) for name in (2 * names.split(","))[:2]]
            for n in 100, LARGE:
                every_launch(n, pair)
        for compiled, tiling in backend.compiled.values():
            line, fine = inspect(compiled, tiling, architecture)
            print(line, flush=True)
            passed &= fine
    sys.exit(not passed)


if __name__ == "__main__":
    main()
