"""Builds the CUDA library as setup.py does, with no GPU, and inspects it.

It fails on a warning, on a kernel that spills or uses the stack, and on a library that does not
load. TORCH_CUDA_ARCH_LIST narrows it down, as it does the build.
"""

import importlib.util
import os
import re
import runpy
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
REPORT = re.compile(
    r"entry function '\w*?3runINS\d*_(?:4BothINS\d*_)?"
    r"\d+((?:(?!I[fd]E)[A-Z][a-z]+)+)(?:I(\w)E)?\w*' for '(\w+)'"
    r".*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)


def main():
    os.chdir(ROOT)
    os.environ.pop("HSIC_KERNELS_CUDA", None)
    start, setup = time.monotonic(), runpy.run_path("setup.py")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "_cuda.so")
        output = setup["build_cuda"](path, "--resource-usage", "--Werror=all-warnings")
        print(f"Built {path.stat().st_size / 2**20:.1f} MiB in {time.monotonic() - start:.0f} s.")
        library = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("_cuda", path)
        )
        assert library.runtime_version() > 0

    found = REPORT.findall(output)
    assert len(found) == output.count("entry function") > 0, output
    registers, failures = defaultdict(dict), []
    for job, kind, architecture, stack, spilled, count in found:
        name = job + {"f": " float32", "d": " float64", "": ""}[kind]
        registers[name][architecture] = count
        if int(stack) or int(spilled):
            failures.append(f"{name} on {architecture}: {stack} bytes of stack, {spilled} spilled")
    columns = sorted({row[2] for row in found}, key=lambda name: int(name[3:]))
    print(f"{'Registers':20}", *(f"{name:>6}" for name in columns))
    for name, counts in sorted(registers.items()):
        print(f"{name:20}", *(f"{counts[column]:>6}" for column in columns))
    print(*failures or ["Nothing spills."], sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
