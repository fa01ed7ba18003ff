"""Builds the native CPU kernels. Everything else is in pyproject.toml."""

import copy
import os
import shlex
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


class BuildKernels(build_ext):
    """Builds what the compiler can. For the rest it leaves a note, which the package shows."""

    def build_extensions(self) -> None:
        self.openmp = ["-fopenmp"] if self.has_openmp() else []
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.failures = [
                failure for failure in pool.map(self.build, self.extensions) if failure
            ]

    def run(self) -> None:
        self.failures = []
        super().run()
        note = Path(self.get_ext_fullpath("hsic_kernels._any")).with_name("_build_error.txt")
        note.unlink(missing_ok=True)
        if self.failures:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(self.failures[0], encoding="utf-8")

    def build(self, extension: Extension) -> str | None:
        extension.extra_compile_args += self.openmp
        extension.extra_link_args += self.openmp
        # One source makes every library, so each needs its own folder for the object file.
        command = copy.copy(self)
        command.build_temp = os.path.join(self.build_temp, extension.name)
        command.force = True  # What an earlier build left may have had another compiler or flags.
        Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        try:
            command.build_extension(extension)
        except BUILD_ERRORS as error:
            self.warn(f"{extension.name} was not built: {error}")
            return str(error)
        return None

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint probe() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(
                    objects, "probe.so", folder, extra_postargs=["-fopenmp"], target_lang="c++"
                )
            except BUILD_ERRORS:
                return False
        return True


setup(
    ext_modules=[
        Extension(
            f"hsic_kernels._cpu_{name}",
            ["csrc/cpu/module.cpp"],
            define_macros=[("HSIC_MODULE", f"_cpu_{name}"), ("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=FLAGS + flags,
            language="c++",
            optional=True,
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
