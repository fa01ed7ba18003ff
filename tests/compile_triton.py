"""Compiles the Triton kernels for GPUs that are not here, and prints what each one needs.

It fails if a kernel spills, asks for too much shared memory, misses the tensor cores, adds floats
atomically, or is compiled again for another n. The back end runs as usual on a stand-in for the
driver, and each launch only compiles, so Triton sees the types and alignments of a real launch.
"""

import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from types import SimpleNamespace

import click
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from hsic_kernels import (
    Delta,
    Distance,
    Gaussian,
    GramBank,
    Linear,
    Matern,
    Precomputed,
    cka,
    conditional_hsic,
    gram,
    hsic,
)
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.triton import TritonBackend, bank, launch, program
from hsic_kernels.backends.triton.settings import LARGE, TABLE, look_up
from hsic_kernels.core import private
from hsic_kernels.engine import blocks, plan

# The most that one block may ask for.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
# For float16 and for float64.
TENSOR_CORES = {80: ("HMMA", "DMMA"), 86: ("HMMA", None), 90: ("HGMMA", "DMMA")}
MULTIPLYING = {"measure", "select", "sum_tiles", "weigh", "pull", "store_tiles", "store_block"}
RUN = launch.run


class Forgetful(dict):
    """So that Triton is asked about every launch."""

    def get(self, key):
        return None


class CompileOnly(TritonBackend):
    def __init__(self, architecture, only=None):
        super().__init__(lambda _, n: look_up(architecture, n))
        self.compiled, self.only = {}, only
        driver = SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        triton.runtime.driver.set_active(driver)
        launch.run, BACKENDS["triton"] = self.compile_kernel, self
        private.current_device, private.current_stream = lambda: None, lambda index: 0
        private.triton_launcher = lambda compiled, programs: lambda stream, arguments: None
        launch.COMPILED = Forgetful()
        plan.CACHE.clear()
        for recordings in bank._enqueue, bank._mean, program._block_pass:
            recordings.cache_clear()

    def obstacle(self, device):
        return None

    def compile_kernel(self, kernel, programs, tiling, *arguments, warmup):
        if not self.only or kernel.__name__ in self.only:
            compiled = RUN(kernel, programs, tiling, *arguments, warmup=True)
            self.compiled[compiled.hash] = compiled, tiling


class Parsed(Exception):
    pass


def parse_only():
    """Takes each kernel through Triton's front end alone. That takes seconds, and is where releases
    differ most in what they accept."""

    def stop(*_):
        raise Parsed

    def parse(kernel, *arguments, warmup):
        with suppress(Parsed):
            RUN(kernel, *arguments, warmup=True)
            raise AssertionError(f"{kernel.__name__} came from a cache")
        names.add(kernel.__name__)
        return kernel

    names = set()
    CompileOnly(90)
    CUDABackend.add_stages = lambda self, stages, *_: stages.update(ttir=stop)
    launch.run, launch.COMPILED = parse, {}
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        every_launch(100, [torch.float32] * 2, True)
        for call in OTHER_KERNELS.values():
            with_gradients(call)
    print(f"Triton {triton.__version__} takes the source of {len(names)} kernels.")


def with_gradients(call):
    call(*(torch.empty(2, 100, 100, requires_grad=True) for _ in range(2))).sum().backward()


def with_a_bank(x, y):
    queues = GramBank(2, 100, 100, Distance(), keep_sum=True, backend="triton")
    queues.enqueue(y[0], torch.zeros(100, dtype=torch.int64))
    return queues.hsic(x)


# Each of these compiles kernels of its own.
OTHER_KERNELS = {
    "scales": lambda x, y: hsic(x, y, Gaussian(1.0, (0.25, 0.5, 1, 2, 4)), backend="triton"),
    "labels": lambda x, y: hsic(x, y, Matern(nu=2.5), Delta(), backend="triton"),
    "laplacian": lambda x, y: cka(x, y, Matern(1.0, 0.5), Matern(1.0), backend="triton"),
    "classes": lambda x, y: conditional_hsic(x[0], y, Matern(1.0), backend="triton"),
    "distance": with_a_bank,
    "precomputed": lambda x, y: cka(x, y, Precomputed(), Gaussian(1.0), backend="triton"),
}


def every_launch(n, types, every_kernel, members=2, d=40):
    def backward(result):
        result.backward(torch.empty_like(result))

    x, y = (torch.empty(members, n, d, dtype=t, requires_grad=t.is_floating_point) for t in types)
    backward(hsic(x, y, Gaussian(1.0), backend="triton"))
    backward(cka(x, y, Gaussian(1.0), backend="triton"))
    backward(conditional_hsic(x[0], y.detach(), Gaussian(1.0), backend="triton"))
    backward(gram(x, Gaussian(1.0), centered=True, backend="triton"))
    backward(gram(x[:, :40], backend="triton"))
    if every_kernel and n < LARGE:  # The default call, and the same on wide rows.
        backward(hsic(x, y, backend="triton"))
        hsic(*(t.detach().repeat(1, 1, 1024 // d + 1) for t in (x, y)), backend="triton")
    for rows in (x[:1], x[:1].double()) if every_kernel else ():
        blocks.GramBlocks(rows.detach(), Linear.spec, None, "triton").block(
            slice(0, n), slice(0, n)
        )
    if y.is_floating_point() and every_kernel:
        queues = GramBank(members, d, n, Gaussian(1.0), keep_sum=True, backend="triton").to(y.dtype)
        queues.enqueue(x[0], torch.zeros(n, dtype=torch.int64))
        backward(queues.hsic(x))


def dump(compiled, what):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, what, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def inspect(compiled, tiling, architecture):
    """Returns a line of the report, and whether the kernel passes."""
    usage = dump(compiled, "-res-usage")
    instruction = TENSOR_CORES[architecture][tiling.halves == 0]
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    multiplies = compiled.name in MULTIPLYING and instruction
    checks = {
        f"SPILLS {stack} bytes": stack > 0,
        "TOO MUCH SHARED MEMORY": compiled.metadata.shared > SHARED_BYTES[architecture],
        f"NO {instruction}": multiplies and instruction not in dump(compiled, "-sass"),
        "FLOATING-POINT ATOMICS": re.search(r"\b(atom|red)\.\S*\.b?f\d\d", compiled.asm["ptx"]),
    }
    faults = [fault for fault, found in checks.items() if found]
    line = (
        f"sm_{architecture} {compiled.name:12}{tiling.rows:4} x{tiling.cols:4}, {tiling.halves} "
        f"halves:{registers:4} registers,{compiled.metadata.shared / 1024:4.0f} KiB shared"
    )
    return " ".join([line, *faults]), not faults


def check(architecture, types, only):
    backend = CompileOnly(architecture, only)
    for n in 100, LARGE:
        every_launch(n, types, not only)
    before = len(backend.compiled)
    for n, members, d in (2, 3, 33), (64, 16, 64), (257, 2, 129), (LARGE + 1, 2, 48):
        every_launch(n, types, not only, members, d)
    lines = [inspect(*entry, architecture) for entry in backend.compiled.values()]
    if len(backend.compiled) > before:
        lines.append((f"COMPILED AGAIN for other sizes: the last {len(lines) - before}", False))
    return report(lines)


def check_other_kernel(architecture, name):
    backend = CompileOnly(architecture)
    with_gradients(OTHER_KERNELS[name])
    return report([inspect(*entry, architecture) for entry in backend.compiled.values()])


def report(lines):
    print("\n".join(line for line, _ in lines), flush=True)
    return all(passed for _, passed in lines)


@click.command(help=__doc__)
@click.option("--architecture", "architectures", type=int, multiple=True, default=tuple(TABLE))
@click.option("--types", multiple=True, help="Of x and y, as float16 or float32,int64.")
@click.option(
    "--kernel",
    "kernels",
    type=click.Choice(list(OTHER_KERNELS)),
    multiple=True,
    help="Only the launches of a call with this kernel.",
)
@click.option(
    "--parse", is_flag=True, help="Only see that this release of Triton takes the source."
)
def main(architectures, types, kernels, parse):
    if parse:
        return parse_only()
    if kernels:
        results = [check_other_kernel(number, name) for number in architectures for name in kernels]
        sys.exit(not all(results))
    # The other kernels' settings are the same for both types.
    plans = [(names, None) for names in types] or [("float32", None), ("bfloat16", MULTIPLYING)]
    results = [
        check(architecture, [getattr(torch, name) for name in (2 * names.split(","))[:2]], only)
        for architecture in architectures
        for names, only in plans
    ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
