"""Has compute-sanitizer watch a back end's own kernels on the cases of tour.py."""

import os
import re
import shutil

from benchmarks.gpu.processes import ROOT, Process, Result

_OPTIONS = {
    "error-exitcode": "1",
    "target-processes": "application-only",  # Not Triton's compilers.
    "launch-timeout": "0",  # Importing torch can take longer than the usual 10 s.
    "report-api-errors": "no",  # Libraries make calls that may fail. Ours raise if they do.
    "show-backtrace": "device",
    "print-limit": "10",
}


def find() -> str | None:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    path = os.pathsep.join([os.path.join(home, "bin"), os.environ.get("PATH", "")])
    return shutil.which("compute-sanitizer", path=path)


def kernel_filter(backend: str) -> str:
    """Ours alone: watching torch's and cuBLAS's kernels too would take minutes."""
    if backend == "cuda":
        return "kns=hsic"
    files = sorted((ROOT / "hsic_kernels/backends/triton/kernels").glob("*.py"))
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    # Triton names a kernel as its function.
    return "regex=^({})$".format("|".join(re.findall(r"^def (\w+)", text, re.MULTILINE)))


def sanitize(device: str, backend: str, deadline: float, tool: str) -> Result | None:
    """Returns None if it was stopped before it found anything."""
    if not (program := find()):
        return {"not run": "compute-sanitizer was not found in CUDA_HOME or on the PATH"}
    options = {"tool": tool, "kernel-name": kernel_filter(backend)} | _OPTIONS
    status, log = Process(
        *("-m", "benchmarks.gpu.tour", device, backend),
        under=[program, *(word for key, value in options.items() for word in (f"--{key}", value))],
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",  # With its cache, torch hides where a tensor ends.
    ).wait(deadline)
    if status == 0:
        return {"summary": log.strip().rpartition("\n")[2]}
    if status is None and not re.search(r"^=+ (Invalid|Error|Warning: Race)", log, re.MULTILINE):
        return None
    return {"error": log if len(log) < 6000 else f"{log[:4000]}\n...\n{log[-2000:]}"}
