"""The targets for an H100, forward plus backward, and how the results stand against them.

Times are wall times of eager calls with backend="auto", which is what a user gets.
"""

from statistics import geometric_mean
from typing import Any

from benchmarks.gpu.plans import AT_PEAK, FUSED, JOBS, MATRIX_RATE, SHAPES, Arguments, Job, label
from benchmarks.gpu.processes import Result
from benchmarks.gpu.results import Results

_WIDEST = 100_000  # Wider rows are measured, and have no target.
Table = dict[str, tuple[Arguments, dict[str, Result]]]


def timings(results: Results) -> Table:
    """For each timed case, its arguments and each contender's record, which may be empty."""
    table: Table = {}
    for job in (job for job in JOBS if job.task == "time"):
        row = table.setdefault(label(job.task, job.arguments), (job.arguments, {}))[1]
        row[job.contender] = results.get(job)
    return table


def ratio(row: dict[str, Result], slow: str, fast: str, key: str = "wall") -> float | None:
    times = [row.get(name, {}).get(key) for name in (slow, fast)]
    return times[0] / times[1] if all(times) else None


def winner(row: dict[str, Result], key: str = "wall") -> str | None:
    """The faster of the two fused back ends, if both have a time."""
    return min(FUSED, key=lambda name: row[name][key]) if ratio(row, *FUSED, key) else None


def winners(results: Results) -> dict[str, Any]:
    return {
        name: {key: winner(row, key) for key in ("wall", "device")}
        for name, (_, row) in timings(results).items()
        if winner(row)
    }


def _target(what: str, goal: float, measured: float | None, most: bool = False) -> Result:
    met = None if measured is None else measured <= goal if most else measured >= goal
    return {"what": what, "target": goal, "measured": measured, "met": met}


def _everywhere(what: str, goal: float, ratios: dict[str, float | None]) -> Result:
    """One case can miss such a target, but it takes all of them to meet it."""
    known = {name: value for name, value in ratios.items() if value is not None}
    found = _target(what, goal, min(known.values(), default=None))
    if found["met"] and len(known) < len(ratios):
        found["met"] = None
    missed = sorted((name for name in known if known[name] < goal), key=known.__getitem__)
    return found | {"cases": f"{len(known)} of {len(ratios)}", "missed_at": missed}


def targets(results: Results) -> list[Result]:
    """`met` is None for a target that lacks a figure."""
    table = timings(results)

    def over_eager(median: bool) -> dict[str, float | None]:
        return {
            name: ratio(row, "eager", "auto")
            for name, (case, row) in table.items()
            if case["d"] <= _WIDEST
            and (case.get("kernel") == "median") == median
            and not (row["eager"].get("not run") == "out of memory" and "wall" in row["auto"])
        }

    def mean(baseline: str) -> float | None:
        ratios = [ratio(table[label("time", case)][1], baseline, "auto") for case in SHAPES]
        return geometric_mean(ratios) if all(ratios) else None

    seconds = table[label("time", AT_PEAK)][1]["auto"].get("wall")
    rate = results.get(Job("speed", "eager", "matrix_rate", MATRIX_RATE)).get("per_second")
    share = 4 * AT_PEAK["n"] ** 2 * AT_PEAK["d"] / seconds / rate if seconds and rate else None
    (million,) = (results.get(job) for job in JOBS if job.task == "memory")
    size = million.get("bytes_beyond_inputs_and_gradients")
    choices = {
        name: ratio(row, best, "auto") if (best := winner(row)) else None
        for name, (_, row) in table.items()
    }
    return [
        _everywhere("times eager PyTorch at worst, with a given sigma", 1, over_eager(False)),
        _everywhere("times eager PyTorch at worst, by the median rule", 1, over_eager(True)),
        _target("times the paper's formulation, as a geometric mean", 10, mean("paper")),
        _target("times torch.compile, as a geometric mean", 3, mean("compiled")),
        _target("of the bfloat16 matrix rate at n = 16,384, d = 256", 0.4, share),
        _target("GiB at n = 1,000,000, d = 128", 2, None if size is None else size / 2**30, True),
        # A tenth is left for the noise between two processes.
        _everywhere("times the faster of cuda and triton at worst, for auto", 0.9, choices),
    ]
