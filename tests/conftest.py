import gc
import math
import os
import random
from dataclasses import replace
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

# Before Triton is imported, which reads it once.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import emulated
from remote import Remote

from hsic_kernels import reference
from hsic_kernels.backends import BACKENDS, base
from hsic_kernels.backends.native import loader
from hsic_kernels.backends.native.cpu import CppBackend
from hsic_kernels.backends.native.cuda import CudaBackend
from hsic_kernels.backends.torch import TorchBackend
from hsic_kernels.backends.triton import TritonBackend
from hsic_kernels.backends.triton.settings import LARGE, look_up
from hsic_kernels.core import private
from hsic_kernels.engine import plan

pytest.register_assert_rewrite("helpers")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
INTERPRETED = DEVICE.type == "cpu"
NO_TRITON = BACKENDS["triton"].obstacle(DEVICE)
if INTERPRETED and NO_TRITON is None and Version(version("triton")) < Version("3.8"):
    NO_TRITON = "the tests hook into the interpreter of Triton 3.8"
NO_CUDA = None if emulated.PATH else BACKENDS["cuda"].obstacle(DEVICE)


def triton_variants():
    if INTERPRETED:
        import interpreter

        interpreter.speed_up()
        BACKENDS["triton"] = TritonBackend(interpreter.quick)
        return {"triton": BACKENDS["triton"]}
    major, minor = torch.cuda.get_device_capability()
    small = replace(look_up(10 * major + minor, LARGE), programs=1, budget=0)
    # This one stores its pairs and cuts its rows into slices, as for wide rows.
    wide = replace(look_up(10 * major + minor, 2), narrowest_slice=32, stored_from=(0, 0))
    return {
        "triton-gpu": Remote(TritonBackend(lambda _, n: look_up(10 * major + minor, n)), DEVICE),
        "triton-gpu-small": Remote(TritonBackend(lambda *_: small), DEVICE),
        "triton-gpu-wide": Remote(TritonBackend(lambda *_: wide), DEVICE),
    }


def cuda_variants():
    # With no budget, every tile is a region of its own. The middle one has a few tiles in each.
    # The small one stores no pairs, and the middle one takes rows of 17 numbers as wide.
    resources = {
        "": {},
        "-small": {"budget": 0, "blocks": 1, "columns": 32},
        "-middle": {"budget": 280_000, "blocks": 7, "columns": 16},
    }
    if emulated.PATH:
        variants = {f"cuda{k}": emulated.Emulated(**v) for k, v in resources.items()}
        BACKENDS["cuda"] = variants["cuda"]
        private.current_device, private.current_stream = lambda: 0, lambda index: emulated.STREAM
        return variants
    if NO_CUDA:
        return {}
    return {f"cuda-gpu{k}": Remote(CudaBackend(**v), DEVICE) for k, v in resources.items()}


def by_tiles(backend):
    """Linear kernels take tiles then, as they do for wide rows."""
    backend.covariance_overhead = math.inf
    return backend


# Without the native library this raises, so that the suite cannot pass on the fallback alone.
# The "small" variants take, at test sizes, the paths that large inputs take.
VARIANTS = {f"cpp-{name}": CppBackend(name) for name in loader.instruction_sets()} | {
    "cpp-small": by_tiles(CppBackend(block=64, kept_bytes=0)),
    "cpp-small-kept": by_tiles(CppBackend(block=128)),
    "torch": TorchBackend(),
    "torch-small": TorchBackend(entries=96 * 96),
}
if NO_TRITON is None:
    VARIANTS |= triton_variants()
VARIANTS |= cuda_variants()
if DEVICE.type == "cuda":
    VARIANTS["torch-gpu"] = Remote(TorchBackend(), DEVICE)
MAIN = "cpp", next(iter(VARIANTS)), "torch"  # The second is the best instruction set.
DEFAULTS = ["cpp", *(v for v in VARIANTS if v.removesuffix("-gpu") in ("triton", "cuda")), "torch"]


def squared_distances_in_strips(x):
    """The bits of reference.squared_distances, from temporaries of under 128 KiB. AddressSanitizer
    maps fresh pages for each larger one, which would take most of the time of a run under it."""
    height = max(15_000 // max(x.shape[:-1].numel(), 1), 1)
    columns, strips = x.unbind(-1), []
    for rows in x.split(height, -2):
        pairs = zip(rows.unbind(-1), columns, strict=True)
        strips.append(sum((a[..., :, None] - b[..., None, :]) ** 2 for a, b in pairs))
    return torch.cat(strips, -2)


if "libasan" in os.environ.get("LD_PRELOAD", ""):
    reference.squared_distances = squared_distances_in_strips


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all of torch, and every test's item.


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="Every case on every back end.")
    parser.addoption("--slow", action="store_true", help="The slow tests, in place of the others.")
    parser.addoption("--sample", action="store_true", help="Thin the main back ends' cases too.")


def _is_whole(config):
    return config.args_source == config.ArgsSource.TESTPATHS and not config.option.keyword


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole suite takes two processes, unless -n or a debugger says otherwise. Each takes
    neighbouring tests, which share their fixtures and their exact answers."""
    options = config.option
    is_free = getattr(options, "numprocesses", 0) is None and not hasattr(config, "workerinput")
    if _is_whole(config) and is_free and INTERPRETED and not options.usepdb:
        options.numprocesses = min(os.cpu_count(), 2)
        options.dist = "loadfile" if options.slow else "worksteal"
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _on_stand_in(variant):
    return isinstance(VARIANTS.get(variant), emulated.Emulated)


def _variant_of(item):
    values = item.callspec.params if hasattr(item, "callspec") else {}
    return values.get("backend") or values.get("default_backend")


def _applies(item):
    marker, variant = item.get_closest_marker("only_on"), _variant_of(item)
    return not (marker and variant) or variant.split("-")[0] in marker.args


def _is_slow(item):
    marker = item.get_closest_marker("slow")
    return bool(marker) and (not marker.args or _variant_of(item) in marker.args)


def pytest_collection_modifyitems(config, items):
    """The main back ends get every case, and each other variant that runs on the CPU a quarter of
    each test's, up to 32. Triton's interpreter takes 0.1 to 1 s a call, so it gets up to 2, and
    none of the tests that loop over many. Each variant on the stand-in for CUDA gets up to 8.

    The whole suite leaves out the slow tests. Files or tests that are asked for by name do not.
    """
    items[:] = filter(_applies, items)
    if config.getoption("exhaustive"):
        return
    tests = {}
    for item in items:
        variant = _variant_of(item)
        is_whole = variant in MAIN and not config.getoption("sample")
        if variant and not is_whole and not isinstance(VARIANTS.get(variant), Remote):
            tests.setdefault((item.function, variant), []).append(item)
    dropped = []
    for (_, variant), cases in tests.items():
        slow = (
            ("lengthy", "large") if _on_stand_in(variant) else ("lengthy",) * (variant == "triton")
        )
        kept = min((len(cases) + 3) // 4, 2 if variant == "triton" else 8 if slow else 32)
        kept *= not any(map(cases[0].get_closest_marker, slow))
        generator = random.Random(variant + os.environ.get("HSIC_KERNELS_SAMPLE", ""))
        dropped += generator.sample(cases, len(cases) - kept)
    if _is_whole(config) or config.getoption("slow"):
        dropped += [item for item in items if _is_slow(item) != config.getoption("slow")]
    dropped = set(dropped)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_report_header():
    return f"back ends: {', '.join(VARIANTS)}" + (f"; no triton: {NO_TRITON}" if NO_TRITON else "")


def _select(request, monkeypatch):
    name = request.param.split("-")[0]
    if request.param == "triton" and request.node.get_closest_marker("large"):
        pytest.skip("too large for Triton's interpreter")
    if request.param != name or request.fixturename == "backend":
        monkeypatch.setitem(BACKENDS, name, VARIANTS[request.param])
    return name


@pytest.fixture(autouse=True)
def _no_earlier_plans():
    """A plan holds on to its back end, which a test may have replaced."""
    plan.CACHE.clear()


@pytest.fixture
def poisoned(monkeypatch):
    """Outputs and scratch start as NaN. Integers start as 99, and bytes as those of a NaN."""
    allocate = base.allocate

    def poison(like, shape, dtype):
        junk = 255 if dtype == torch.uint8 else torch.nan if dtype.is_floating_point else 99
        return allocate(like, shape, dtype).fill_(junk)

    monkeypatch.setattr(base, "allocate", poison)


@pytest.fixture(params=VARIANTS)
def backend(request, monkeypatch, poisoned):
    """The name of a back end, once for each variant of it."""
    return _select(request, monkeypatch)


@pytest.fixture(params=DEFAULTS)
def default_backend(request, monkeypatch):
    """Each back end once, for tests of the layers above."""
    return _select(request, monkeypatch)


@pytest.fixture
def threads():
    """Sets the number of threads for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def one_thread(threads):
    """Tiny models are slower on more."""
    threads(1)
