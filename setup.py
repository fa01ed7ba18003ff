"""Builds the native kernels, for the CPU and for CUDA. Everything else is in pyproject.toml."""

import copy
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

BUILD_ERRORS = (CCompilerError, ExecError, PlatformError)
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-Wno-psabi"]
FLAGS += shlex.split(os.environ.get("CXXFLAGS", ""))  # Last, so that they win.

# instruction_sets() in csrc/cpu/module.cpp asks the processor for the same features.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq", "-mavx512vl"]
    INSTRUCTION_SETS["avx512"] += ["-mprfchw"]  # Every processor with AVX-512 has it.

# It has all that csrc/cpu uses of omp.h.
OPENMP_PROBE = """#include <omp.h>
extern "C" int probe(int* seen) {
#pragma omp parallel num_threads(2)
  seen[omp_get_thread_num()] = 1;
  return _OPENMP;
}
"""

STABLE_ABI = "Py_LIMITED_API", "0x030A0000"
CUDA_MODULE, CUDA_SOURCE, OLDEST_GPU = "hsic_kernels._cuda", "csrc/cuda/module.cu", 75
# The names that TORCH_CUDA_ARCH_LIST takes besides numbers. A longer one comes before its start.
FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


class NoCuda(Exception):
    """Its text completes "The CUDA kernels were left out, because"."""


def find_nvcc() -> str:
    if os.environ.get("HSIC_KERNELS_CUDA") == "0":
        raise NoCuda("HSIC_KERNELS_CUDA was 0")
    homes = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")
    places = [*(os.path.join(home, "bin") for home in homes if home), None, "/usr/local/cuda/bin"]
    for place in places:
        if nvcc := shutil.which("nvcc", path=place):
            return nvcc
    raise NoCuda("nvcc was not found in CUDA_HOME or on the PATH")


def run_nvcc(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise NoCuda(f"nvcc does not start ({error})") from None
    if done.returncode:
        output = (done.stdout + done.stderr).strip()
        # A compiler's first error tells the most, and a later step's comes last.
        brief = output if len(output) <= 1000 else f"{output[:500]} ... {output[-500:]}"
        raise NoCuda(f"nvcc failed ({brief})")
    return done.stdout + done.stderr


def cuda_targets(known: list[int], wanted: str) -> str:
    """The value for -gencode. No source depends on the architecture, so all machine code is made
    from the PTX of the oldest one, which also serves every later GPU."""
    chosen = {number for number in known if number >= OLDEST_GPU}
    entries = wanted
    for name, numbers in FAMILIES.items():
        entries = entries.replace(name, numbers)
    has_list = wanted.strip() not in ("", "native")
    if has_list:
        # Such lists are shared with other projects, and may hold GPUs that this one cannot serve.
        chosen &= {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", entries)}
    if not chosen:
        where = f"in TORCH_CUDA_ARCH_LIST={wanted!r} " * has_list
        raise NoCuda(f"no architecture {where}is 7.5 or later and known to nvcc")
    virtual = f"compute_{min(chosen)}"
    codes = [f"sm_{number}" for number in sorted(chosen)]
    codes += [virtual] * (not has_list or "+PTX" in entries)
    return f"arch={virtual},code=[{','.join(codes)}]"


def build_cuda(target: Path, *flags: str) -> str:
    """Returns what nvcc printed."""
    nvcc = find_nvcc()
    known = [int(number) for number in re.findall(r"_(\d+)", run_nvcc(nvcc, "--list-gpu-code"))]
    targets = cuda_targets(known, os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if sys.platform == "win32":
        host = [f"-L{os.path.join(sys.base_prefix, 'libs')}", "-Xcompiler=/utf-8"]
    else:
        host = ["-Xcompiler=-fPIC,-fvisibility=hidden"]
    target.parent.mkdir(parents=True, exist_ok=True)
    return run_nvcc(
        *(nvcc, "-std=c++17", "-O3", "-shared", "-cudart=static", "--threads=0", *host, *flags),
        "-nodlink",  # One translation unit has no device code to link.
        *("-gencode", targets, "-Xfatbin=-compress-all", f"-D{'='.join(STABLE_ABI)}"),
        *(f"-I{sysconfig.get_path('include')}", CUDA_SOURCE, "-o", str(target)),
    )


class BuildKernels(build_ext):
    """Builds what the compilers can. For the rest it leaves notes, which the package shows."""

    def build_extensions(self) -> None:
        self.openmp = self.find_openmp()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self.build, self.extensions))

    def run(self) -> None:
        self.notes: dict[str, str] = {}
        # If this build fails, what an earlier one left in the checkout would outlive its sources.
        for extension in self.extensions:
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().run()
        for name in "_build_error.txt", "_cuda_absent.txt":
            note = Path(self.get_ext_fullpath(CUDA_MODULE)).with_name(name)
            note.unlink(missing_ok=True)
            if name in self.notes:
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(self.notes[name], encoding="utf-8")

    def build(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.unlink(missing_ok=True)
        try:
            build_cuda(target) if extension.name == CUDA_MODULE else self.build_for_cpu(extension)
        except (*BUILD_ERRORS, NoCuda) as error:
            self.warn(f"{extension.name} was not built: {error}")
            note = "_cuda_absent.txt" if isinstance(error, NoCuda) else "_build_error.txt"
            self.notes.setdefault(note, str(error))

    def build_for_cpu(self, extension: Extension) -> None:
        extension.extra_compile_args += self.openmp[0]
        extension.extra_link_args += self.openmp[1]
        # One source makes every library, so each needs its own folder for the object file.
        command = copy.copy(self)
        command.build_temp = os.path.join(self.build_temp, extension.name)
        command.force = True  # What an earlier build left may have had another compiler or flags.
        command.build_extension(extension)

    def find_openmp(self) -> tuple[list[str], list[str]]:
        """The flags for compiling and for linking with OpenMP. Without it, there are none."""
        compiling, linking = ["-fopenmp"], ["-fopenmp"]
        if sys.platform == "darwin":
            # Apple's clang takes the flag only in this form, and comes with no omp.h or runtime.
            # torch has a runtime, and a second one would abort the process. So the library links
            # to none, and finds torch's as it loads, just as it finds Python's own functions.
            header = Path(self.build_temp, "openmp", "omp.h")
            header.parent.mkdir(parents=True, exist_ok=True)
            header.write_text('extern "C" int omp_get_thread_num();\n')
            compiling, linking = ["-Xpreprocessor", "-fopenmp", f"-I{header.parent}"], []
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(OPENMP_PROBE)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compiling)
                self.compiler.link_shared_object(
                    objects, "probe.so", folder, extra_postargs=linking, target_lang="c++"
                )
            except BUILD_ERRORS:
                return [], []
        return compiling, linking


def main() -> None:
    for_cpu = [
        Extension(
            f"hsic_kernels._cpu_{name}",
            ["csrc/cpu/module.cpp"],
            define_macros=[("HSIC_MODULE", f"_cpu_{name}"), STABLE_ABI],
            extra_compile_args=FLAGS + flags,
            language="c++",
            optional=True,
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ]
    for_cuda = Extension(CUDA_MODULE, [CUDA_SOURCE], optional=True, py_limited_api=True)
    setup(
        ext_modules=[for_cuda, *for_cpu],  # The longest first.
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )


if __name__ == "__main__":
    main()
