"""A summary of the results in under 12,000 characters, with what matters most at its end."""

import re
from collections import Counter
from collections.abc import Iterator

from benchmarks.gpu import targets
from benchmarks.gpu.plans import CONTENDERS, FUSED, JOBS, STAGES, Job, label
from benchmarks.gpu.processes import Result
from benchmarks.gpu.results import Results, errors, has_error

_MOST_FAILURES = 8
_SHORT = {"bfloat16": "bf16", "float64": "f64", ", ": ",", "clustered": "clus", "collapsed": "coll"}


def _short(text: str) -> str:
    return re.sub("|".join(_SHORT), lambda match: _SHORT[match[0]], text)


def _milliseconds(record: Result, key: str = "wall") -> str:
    if key not in record:
        return "FAIL" if "error" in record else "-"
    value = 1e3 * record[key]
    inexact = not max(record["value_error"], record["gradient_error"]) <= 1e-2
    return f"{value:.{3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0}f}" + (
        "*" * inexact
    )


def _timings(results: Results) -> Iterator[str]:
    rows = {k: row for k, (_, row) in targets.timings(results).items() if any(row.values())}
    if not rows:
        return
    yield "Milliseconds of wall time. dev: device time. graph: wall time of a replay. *: inexact."
    names = [*CONTENDERS[:5], "compile", "paper", "tr.dev", "cu.dev", "tr.graph", "cu.graph"]
    yield f"{'':28}{''.join(f' {name:>6}' for name in names)} won"
    for name, row in rows.items():
        cells = [_milliseconds(row.get(each, {})) for each in CONTENDERS]
        cells += [_milliseconds(row[each], "device") for each in FUSED]
        cells += [_milliseconds(row[each].get("graph", {})) for each in FUSED]
        figures = "".join(f" {cell:>6}" for cell in cells)
        yield f"{_short(name):28}{figures} {targets.winner(row) or '-'}"


def _sweep(results: Results) -> Iterator[str]:
    """The best change to each tiling, against the shipped settings."""
    best: dict[str, tuple[float, Job]] = {}
    for job in (job for job in JOBS if "changes" in job.arguments):
        case = {k: v for k, v in job.arguments.items() if k not in ("tiling", "changes")}
        row = {"shipped": results.get(job._replace(arguments=case)), "changed": results.get(job)}
        name = f"{label(job.task, case)} {job.arguments['tiling']}"
        gain = targets.ratio(row, "shipped", "changed", "device")
        if gain and gain > best.get(name, (0, job))[0]:
            best[name] = gain, job
    for name, (gain, job) in best.items():
        changes = " ".join(f"{key}={value}" for key, value in job.arguments["changes"].items())
        yield f"{_short(name)}: {gain:.2f} times the shipped with {changes}"


def _others(results: Results) -> Iterator[str]:
    rates = []
    for job in JOBS:
        record = results.get(job)
        if "per_second" in record:
            rates.append(
                f"{job.arguments.get('dtype', 'bytes')} {record['per_second'] / 1e12:.3g}e12"
            )
        if "epochs" in record:
            accuracy = record["epochs"][-1]["held_out_accuracy"]
            yield (
                f"Trained on {job.arguments['kind']}: {record['steps']} steps in "
                f"{record['seconds']:.0f} s, to a held-out accuracy of {accuracy:.2f}"
            )
        if job.task == "share" and "tiles" in record:
            extra = 1e3 * (record["tiles"]["wall"] - record["whole"]["wall"])
            yield f"NCCL, one process, {job.contender}: sharing the tiles adds {extra:.2f} ms"
    if rates:
        yield f"The card's rates a second: {', '.join(rates)}"


def _reason(error: str) -> str:
    """The line that says the most: a sanitizer's first finding, or the last exception."""
    lines = error.strip().splitlines() or [""]
    found = [x for x in lines if re.match(r"=+ (Invalid|Error|Warning)", x)][:1]
    found = found or [x for x in lines if re.match(r"(E +)?[\w.]*(Error|Exception)\b|E +assert", x)]
    return (found or lines)[-1][:130]


def _failures(results: Results) -> Iterator[str]:
    """One line for each distinct reason of each contender."""
    found: dict[tuple[str, str], list[str]] = {}
    for job in (job for job in JOBS if "changes" not in job.arguments):
        for where, error in errors(results.get(job)):
            name = where if job.task == "tests" and where else f"{job} {where}".strip()
            found.setdefault((job.contender, _reason(error)), []).append(name)
    for _, error in errors(results.runs[-1]):
        yield f"FAILED the build: {_reason(error)}"
    for (_, reason), names in list(found.items())[:_MOST_FAILURES]:
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        yield f"FAILED {names[0][-80:]}{more}: {reason}"
    if len(found) > _MOST_FAILURES:
        yield f"The file has {len(found) - _MOST_FAILURES} more kinds of failure."


def _state(results: Results, job: Job) -> str:
    record = results.get(job)
    if record and not results.is_current(job):
        return "of other code"
    if has_error(record):
        return "failed"
    return "not run" if "not run" in record else "left" if not results.is_done(job) else "passed"


def _stages(results: Results) -> Iterator[str]:
    for stage in STAGES:
        jobs = [job for job in JOBS if job.stage == stage]
        states = Counter(_state(results, job) for job in jobs)
        tests = sum((Counter(results.get(job).get("counts", {})) for job in jobs), Counter())
        line = f"{stage:10}" + ", ".join(f"{count} {state}" for state, count in states.items())
        line += f". Tests: {', '.join(f'{n} {state}' for state, n in tests.items())}" * bool(tests)
        why = next((x["not run"] for x in map(results.get, jobs) if "not run" in x), None)
        yield line + (f" ({why[:90]})" if why else "")


def _targets(results: Results) -> Iterator[str]:
    for target in targets.targets(results):
        verdict = {True: "met", False: "MISSED", None: "not measured"}[target["met"]]
        figure = "-" if target["measured"] is None else f"{target['measured']:.3g}"
        line = f"{figure} {target['what']}. Target {target['target']}: {verdict}"
        if missed := target.get("missed_at"):
            line += f" in {len(missed)} cases, most at {_short(missed[0])}"
        yield line + (f" ({target['cases']} measured)" if "cases" in target else "")


def report(results: Results) -> str:
    run = results.runs[-1]
    versions = (f"{name} {run[name]}" for name in ("torch", "triton", "cuda", "driver", "python"))
    parts = _timings, _sweep, _others, _failures, _stages, _targets
    lines = [line for part in parts for line in part(results)]
    return "\n".join([*lines, f"Card: {run['card']}. {', '.join(versions)}"])
