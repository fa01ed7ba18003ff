"""The cuda back end on CPU tensors, with csrc/cuda compiled against tests/stand_in by .ci/cuda."""

import ctypes
import importlib.util
import os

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


def controls():
    """The functions at the end of runtime.cpp."""
    library = ctypes.CDLL(PATH)
    library.barriers.restype = ctypes.c_char_p
    for counter in library.calls, library.idle_launches, library.last_stream:
        counter.restype = ctypes.c_long
    library.fail_after.argtypes = [ctypes.c_long]
    return library
