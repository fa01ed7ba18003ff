"""The jobs of each stage. Within a stage, those that tell the most come first."""

from collections.abc import Iterator
from typing import Any, NamedTuple

FUSED = "triton", "cuda"
BACKENDS = *FUSED, "torch"
BASELINES = "eager", "compiled", "paper"
CONTENDERS = "auto", *BACKENDS, *BASELINES

Arguments = dict[str, Any]


class Job(NamedTuple):
    stage: str
    contender: str
    task: str  # A method of measurements.Bench, or "tests" or "sanitize".
    arguments: Arguments

    def __str__(self) -> str:
        return f"{self.stage}, {self.contender}: {label(self.task, self.arguments)}"


def label(task: str, arguments: Arguments) -> str:
    """As in "(1, 256, 128) median"."""
    rest = dict(arguments)
    shape = tuple(rest.pop(key) for key in ("classes", "n", "d") if key in rest)
    words = (v if isinstance(v, str) else f"{key}={v}" for key, v in rest.items())
    return " ".join([str(shape) if shape else task, *words])


def case(classes: int, n: int, d: int, **changes: str) -> Arguments:
    """`changes` are fields of benchmarks.cases.Case, or `function`, which is "cka" or "bank"."""
    return {"classes": classes, "n": n, "d": d, **changes}


def _both_bandwidths(*cases: Arguments) -> list[Arguments]:
    return [each | change for each in cases for change in ({}, {"kernel": "median"})]


# The geometric means are taken over these.
SHAPES = [
    case(1, 256, 128),
    case(1, 512, 512),
    case(20, 64, 128),
    case(100, 256, 128),
    case(16, 512, 512),
    case(1, 3072, 128),
]
AT_PEAK = case(1, 16384, 256, dtype="bfloat16")
MATRIX_RATE = {"dtype": "bfloat16"}
MILLION = case(1, 1_000_000, 128)
_MIDDLE, _LARGE, _WIDE = case(1, 4096, 256), case(1, 16384, 256), case(1, 256, 100_000)
_CKA = {"function": "cka", "dtype": "bfloat16"}

_SMOKE = [
    case(1, 300, 70),
    case(1, 300, 70, kernel="median", task="both"),
    case(3, 100, 70, features="clustered"),
    case(1, 100, 70, dtype="float64"),
    case(1, 100, 70, **_CKA),
    case(3, 100, 70, function="bank"),
]
_MAIN = [
    *_both_bandwidths(*SHAPES, _MIDDLE, _LARGE, _WIDE),
    AT_PEAK,
    _MIDDLE | {"features": "clustered"},
    _MIDDLE | {"features": "collapsed"},
    _MIDDLE | {"dtype": "float64"},
    case(1, 512, 4096, **_CKA),
    case(100, 256, 128, function="bank"),
]
_OTHERS = [
    *_both_bandwidths(case(1, 64, 1), case(1, 64, 128), case(1, 1024, 128), case(1, 4096, 1)),
    *_both_bandwidths(case(1, 64, 100_000), case(1, 512, 100_000), case(1, 2048, 10_000)),
    case(1, 64, 1_000_000),
    *_both_bandwidths(*(case(20, 256, 128, features=x) for x in ("clustered", "collapsed"))),
    *(_MIDDLE | {"kernel": "median", "features": x} for x in ("clustered", "collapsed")),
    *_both_bandwidths(case(1, 512, 512, dtype="float64"), case(1, 1024, 128, task="both")),
    _MIDDLE | _CKA,
    case(1, 512, 4096, kernel="linear", **_CKA),
    case(1000, 512, 512, function="bank"),
    case(1, 32768, 128),
    *_both_bandwidths(case(1, 65536, 128), case(1, 65536, 1)),
]
_COMPILED = [*SHAPES, _MIDDLE, _LARGE, *(x | {"kernel": "median"} for x in (SHAPES[0], _MIDDLE))]
_PROFILED = [
    *_both_bandwidths(SHAPES[0], SHAPES[3], _MIDDLE, _WIDE),
    _LARGE,
    AT_PEAK,
    _MIDDLE | {"features": "clustered"},
    _MIDDLE | {"dtype": "float64"},
]
SUITE_PARTS = 8


def _timings(stage: str, cases: list[Arguments]) -> Iterator[Job]:
    for each in cases:
        contenders = ["auto", *FUSED, "eager"]
        contenders += ["torch"] * (stage == "speed" and each["n"] <= 4096)
        contenders += ["compiled"] * (each in _COMPILED) + ["paper"] * (each in SHAPES)
        yield from (Job(stage, name, "time", each) for name in contenders)


def _sweep() -> Iterator[Job]:
    steps = [(32, 3), (32, 4), (64, 2), (64, 3)]
    squares = [{"warps": w, "depth": depth, "stages": s} for w in (4, 8) for depth, s in steps]
    products = [
        {"rows": rows, "cols": cols, "chunk": chunk, "warps": warps, "stages": stages}
        for rows, chunk, warps in [(64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8)]
        for cols, stages in steps[::3]
    ]
    large, wide, classes = case(1, 8192, 256), case(1, 1024, 1024), case(100, 512, 512)
    trials = [
        (large, {"forward": squares, "weights": squares, "backward": products}),
        (wide, {"backward": products}),
        (classes, {"mean": squares}),
    ]
    for dtype in "float32", "bfloat16":
        for shape, candidates in trials:
            shipped = shape | {"dtype": dtype}
            yield Job("sweep", "triton", "setting", shipped)
            for tiling, changes in candidates.items():
                for each in changes:
                    changed = shipped | {"tiling": tiling, "changes": each}
                    yield Job("sweep", "triton", "setting", changed)


JOBS = [
    *(Job("smoke", name, "check", each) for each in _SMOKE for name in BACKENDS),
    Job("smoke", "auto", "check", case(1, 300, 70, kernel="median")),
    *(
        Job("sanitizer", name, "sanitize", {"tool": tool})
        for tool in ("memcheck", "racecheck")
        for name in FUSED
    ),
    *(Job("tests", name, "tests", {"tier": "calls"}) for name in (*BACKENDS, "auto")),
    *(
        Job("tests", name, "tests", {"tier": "sample", "part": part, "parts": parts})
        for name, parts in zip(BACKENDS, (3, 1, 1), strict=True)
        for part in range(parts)
    ),
    *(Job("speed", "eager", "matrix_rate", {"dtype": x}) for x in ("float32", "float64")),
    Job("speed", "eager", "matrix_rate", MATRIX_RATE),
    Job("speed", "eager", "copy_rate", {}),
    *_timings("speed", _MAIN),
    *(Job("kernels", name, "profile", each) for each in _PROFILED for name in FUSED),
    *(Job("training", "auto", "train", {"kind": kind}) for kind in ("text", "images")),
    *(Job("nccl", name, "share", {"n": 2048, "d": 64}) for name in ("auto", *BACKENDS)),
    *_timings("sizes", _OTHERS),
    Job("memory", "auto", "memory", MILLION),
    *(
        Job("suite", name, "tests", {"tier": "rest", "part": part, "parts": SUITE_PARTS})
        for part in range(SUITE_PARTS)
        for name in BACKENDS
    ),
    *_sweep(),
]
STAGES = list(dict.fromkeys(job.stage for job in JOBS))
