"""Turns pytest-benchmark's JSON into Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean, median
from typing import Any

from benchmarks import cases
from benchmarks.cases import Case
from benchmarks.contenders import BASELINES, OURS

Record = dict[str, Any]

TITLES = {
    OURS: OURS,
    "paper": "The paper's",
    "eager": "Expert eager",
    "compiled": "torch.compile",
    "keops": "PyKeOps",
}


class Results:
    def __init__(self, data: dict[str, Any]) -> None:
        self.machine: str = data["machine_info"]["summary"]
        records = [benchmark["extra_info"] for benchmark in data["benchmarks"]]
        self.speed = {Case(*r["case"]): r for r in records if "times" in r}
        self.memory = {Case(*r["case"]): r["mebibytes"] for r in records if "mebibytes" in r}
        self.steps = [r for r in records if "step" in r]

    def group(self, name: str) -> dict[Case, Record]:
        found = [item for item in self.speed.items() if name in item[1]["groups"]]
        return dict(sorted(found, key=lambda item: item[1]["groups"][name]))


def duration(seconds: float) -> str:
    unit, name = next((u for u in ((1, "s"), (1e-3, "ms")) if seconds >= u[0]), (1e-6, "µs"))
    return f"{_figure(seconds / unit)} {name}"


def _figure(number: float) -> str:
    return f"{number:,.{0 if number >= 99.95 else 1 if number >= 9.995 else 2}f}"


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return [f"## {title}", "", f"| {' | '.join(head)} |", "|---" * len(head) + "|", *lines, ""] * (
        len(lines) > 0
    )


def _lead(record: Record) -> float:
    """Over the best baseline."""
    return min(times for name, times in record["times"].items() if name in BASELINES)


def _summary(results: Results) -> Iterator[tuple[str, float]]:
    speed = results.speed
    for name in ("paper", "eager", "compiled") if speed.keys() >= set(cases.TARGETS) else ():
        mean = geometric_mean(speed[case]["times"][name] for case in cases.TARGETS)
        yield f"{TITLES[name]}: speed-up, geometric mean over the target shapes", mean
    if "peak" in (shares := speed.get(cases.AT_PEAK, {}).get("shares", {})):
        yield f"Share of the multiply-add peak at {cases.AT_PEAK}", shares["peak"]
    for case, record in speed.items():
        if "one thread" in record["times"]:
            times = record["times"]
            bound = f"the peak's own is {times['peak, one thread'] / times['peak']:.2f}"
            yield f"Speed-up over one thread at {case}; {bound}", times["one thread"]
    if speed:
        worst = min(speed, key=lambda case: _lead(speed[case]))
        yield (f"Least lead over a baseline in {len(speed)} cases, at {worst}", _lead(speed[worst]))


def _speed(title: str, records: dict[Case, Record]) -> list[str]:
    names = [name for name in BASELINES if any(name in r["times"] for r in records.values())]
    limits = [k for k in ("peak", "matmul") if all(k in r["shares"] for r in records.values())]
    rows = (
        [
            str(case),
            duration(r["seconds"][OURS]),
            *(f"{_figure(r['times'][name])}×" if name in r["times"] else "" for name in names),
            *(f"{r['shares'][limit]:.0%}" for limit in limits),
            *(f"{max(r['errors'][name]):.0e}" for name in (OURS, "eager")),
        ]
        for case, r in records.items()
    )
    head = "(classes, n, d)", OURS, *map(TITLES.get, names), *(f"Of {limit}" for limit in limits)
    return _table(title, [*head, "Our error", "Eager's error"], rows)


def _memory(results: Results) -> list[str]:
    names = [name for name in TITLES if any(name in peaks for peaks in results.memory.values())]
    rows = (
        [str(case), *(f"{peaks[name]:,.1f}" if name in peaks else "" for name in names)]
        for case, peaks in results.memory.items()
    )
    return _table("Peak MiB beyond the inputs", ["(classes, n, d)", *map(TITLES.get, names)], rows)


def _steps(results: Results) -> list[str]:
    def cell(record: Record, method: str) -> str:
        step, loss = record["step"][method], record["loss"].get(method)
        return duration(step) + (f" ({loss / step:.1%})" if loss else "")

    methods = results.steps[0]["step"] if results.steps else ()
    rows = ([method, *(cell(record, method) for record in results.steps)] for method in methods)
    head = "Method", *(record["setup"] for record in results.steps)
    return _table("A training step, and the outlier loss's share of it", head, rows)


def markdown(results: Results) -> str:
    lines = [f"# {results.machine}", ""]
    for limit, name in ("peak", "Multiply-add peak"), ("matmul", "PyTorch's matrix product"):
        if rates := [r["rates"][limit] for r in results.speed.values() if limit in r["rates"]]:
            lines += [f"{name} ({limit}): {median(rates) / 1e9:,.0f} GFLOP/s in float32.", ""]
    rows = ([what, _figure(found)] for what, found in _summary(results))
    lines += _table("Summary", ["", "Measured"], rows)
    lines += ["A baseline's column is its time over ours. An error is the larger of the value's"]
    lines += ["and the gradient's, relative, against ours in float64.", ""]
    for name in (*cases.GROUPS, cases.WIDE_GRID):
        lines += _speed(name, results.group(name))
    return "\n".join(lines + _memory(results) + _steps(results))
