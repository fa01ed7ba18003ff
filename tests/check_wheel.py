"""Run where a wheel is installed. A build that lacks a compiler succeeds, so this looks inside."""

import platform
from pathlib import Path

import torch

from hsic_kernels import hsic, reference
from hsic_kernels.backends.native import loader

assert loader.is_built("portable"), loader.why_missing()
if platform.machine() == "x86_64":
    assert loader.is_built("avx2")
    assert loader.is_built("avx512")
    assert loader.load_cuda().runtime_version() > 0

torch.set_num_threads(2)
x, y = torch.randn(2, 500, 8)
torch.testing.assert_close(hsic(x, y, backend="cpp"), reference.hsic(x, y).float())

# With a second OpenMP runtime, two pools of threads would compete for the cores.
mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
(runtime,) = (Path(path) for path in mapped if "libgomp" in path and "scikit_learn" not in path)
assert runtime.parent.parts[-2:] == ("torch", "lib"), runtime
print("The wheel has its libraries, and they share torch's OpenMP.")
