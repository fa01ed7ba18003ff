"""The cuda back end on CPU tensors, with csrc/cuda compiled against tests/stand_in by .ci/cuda."""

import ctypes
import importlib.util
import os
import re
from typing import NamedTuple

from hsic_kernels.backends.native.cuda import CudaBackend

PATH = os.environ.get("HSIC_KERNELS_STAND_IN")
STREAM = 0x5EED


class Emulated(CudaBackend):
    def __init__(self, **resources):
        spec = importlib.util.spec_from_file_location("_cuda", PATH)
        super().__init__(importlib.util.module_from_spec(spec), **resources)

    def obstacle(self, device):
        return None if device.type == "cpu" else f"the stand-in has no device {device}"

    def is_emulated(self):
        return True

    def describe(self):
        return "on the CPU's stand-in"

    def index_of(self, device):
        return 0


class Launch(NamedTuple):
    """What one launch did. A term is one column of one pair."""

    job: str  # Such as "Sum<float>".
    blocks: int
    products32: int
    products64: int
    differences32: int
    differences64: int


def launches_of(function):
    library = controls()
    library.start_log()
    try:
        function()
    finally:
        log = library.end_log().decode()
    lines = re.findall(r"^([\d ]+).*?gpu::(?:Both<hsic::gpu::)?(\w+(?:<\w+>)?)", log, re.MULTILINE)
    return [Launch(job, *map(int, counts.split())) for counts, job in lines]


def controls():
    """The functions at the end of runtime.cpp."""
    library = ctypes.CDLL(PATH)
    library.barriers.restype = library.end_log.restype = ctypes.c_char_p
    for counter in library.calls, library.idle_launches, library.last_stream:
        counter.restype = ctypes.c_long
    library.fail_after.argtypes = [ctypes.c_long]
    return library
