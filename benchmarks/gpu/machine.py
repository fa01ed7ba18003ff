"""What the machine has, and the build of the native libraries for it. This imports no torch."""

import hashlib
import json
import os
import platform
import shutil
import tempfile
from datetime import datetime, timezone
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.processes import ROOT, Process, Result

# The modules that a stage cannot do without, besides those that importing the project takes.
NEEDS = {
    "tests": ["pytest"],
    "suite": ["pytest"],
    "training": ["click", "sklearn", "torchvision"],
    "sweep": ["triton"],
}

_ASK_TORCH = """
import json, sys, torch
found = {"card": "none (a rehearsal, whose figures mean nothing)"}
found |= {"torch": torch.__version__, "cuda": torch.version.cuda}
if sys.argv[1] == "cuda":
    card = torch.cuda.get_device_properties(0)
    found |= {"card": card.name, "capability": f"{card.major}.{card.minor}"}
    found |= {"multiprocessors": card.multi_processor_count, "memory_bytes": card.total_memory}
print("\\nfound", json.dumps(found))
"""


def cores() -> int:
    return len(os.sched_getaffinity(0))


def missing(stage: str) -> list[str]:
    return [name for name in NEEDS.get(stage, ()) if not find_spec(name)]


def variables(rehearse: bool, scratch: Path) -> dict[str, str]:
    """For the environment of every process."""
    chosen = {"TRITON_INTERPRET": str(int(rehearse)), "PYTHONDONTWRITEBYTECODE": ""}
    chosen |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # A core each.
    torch = find_spec("torch")
    if torch and torch.origin and not os.path.exists(torch.cached or ""):
        # Without bytecode, each of many processes would take four times as long to import it.
        chosen["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    return chosen


def source() -> str:
    """A hash of the code that is checked."""
    digest = hashlib.sha256()
    for folder in "hsic_kernels", "condi", "csrc":
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp", ".cu"):
                digest.update(path.relative_to(ROOT).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def _driver() -> str | None:
    path = Path("/sys/module/nvidia/version")
    return path.read_text(encoding="utf-8").strip() if path.exists() else None


def describe(device: str, deadline: float) -> Result:
    """The card and the versions. Raises a RuntimeError if torch cannot use the device."""
    status, log = Process("-c", _ASK_TORCH, device).wait(deadline)
    if status != 0:
        raise RuntimeError(log.strip().rpartition("\n")[2] or "torch did not answer in time")
    found: Result = json.loads(log.rpartition("\nfound ")[2].partition("\n")[0])
    return found | {
        "driver": _driver(),
        "triton": next((each.version for each in metadata.distributions(name="triton")), None),
        "python": platform.python_version(),
        "cores": cores(),
        "source": source(),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    }


def build(capability: str, deadline: float, package: Path = ROOT / "hsic_kernels") -> Result:
    """Builds the native libraries into the package, with CUDA code for this one card.

    setup.py runs away from pyproject.toml, which an older setuptools would refuse. The libraries
    are moved in when they are whole, as other processes import the package meanwhile.
    """
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as name:
        folder = Path(name)
        (folder / "csrc").symlink_to(ROOT / "csrc")
        command = str(ROOT / "setup.py"), "build_ext", "--build-lib", "built"
        status, log = Process(*command, folder=folder, TORCH_CUDA_ARCH_LIST=capability).wait(
            deadline
        )
        if status != 0:
            return {"error": "out of time" if status is None else log[-3000:]}
        for pattern in "*.so", "_*.txt":
            for old in package.glob(pattern):
                old.unlink()
        for new in folder.glob("built/hsic_kernels/*"):
            shutil.move(new, package / new.name)
    notes = [note.read_text(encoding="utf-8") for note in package.glob("_*.txt")]
    libraries = sorted(library.name for library in package.glob("*.so"))
    return {"libraries": libraries} | ({"error": "; ".join(notes)} if notes else {})
