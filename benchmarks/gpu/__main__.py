"""Builds the project, tests it on the GPU at hand, and times it, offline.

Whatever fails is recorded, and the rest goes on. Run again, it does only what has not yet passed
with the same code. docs/gpu-check.md has the stages.
"""

import argparse  # Not click: this process must start whatever packages the machine lacks.
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import machine, plans, report, sanitizer, targets
from benchmarks.gpu.results import FOLDER, Results, has_error, path_for
from benchmarks.gpu.schedule import Schedule, say


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add, usual = parser.add_argument, [stage for stage in plans.STAGES if stage != "sweep"]
    add(
        "--stages", nargs="+", choices=plans.STAGES, default=usual, help="All but sweep by default."
    )
    add("--sweep", action="store_const", dest="stages", const=["sweep"], help="That stage alone.")
    add("--contenders", nargs="+", choices=plans.CONTENDERS, default=plans.CONTENDERS)
    add("--seconds", type=float, default=540, help="It stops after so many. By default 540.")
    add("--out", type=Path, help="By default the card's file in benchmarks/results.")
    add("--no-build", action="store_true", help="Use the native libraries that are there.")
    add("--rehearse", action="store_true", help="Try this command on the CPU, at tiny sizes.")
    add("--show", type=Path, metavar="FILE", help="Only print the summary of these results.")
    options = parser.parse_args(arguments)
    if options.rehearse:
        options.out = options.out or Path("gpu-results.json")
        if options.out.resolve().is_relative_to(FOLDER.resolve()):
            parser.error(
                "benchmarks/results is for measurements, so give a rehearsal another --out"
            )
    if options.out and not options.out.parent.is_dir():
        parser.error(f"there is no folder {options.out.parent}")
    if options.show and not options.show.is_file():
        parser.error(f"there is no file {options.show}")
    return options


def _open(path: Path, run: dict[str, object] | None = None) -> Results:
    try:
        results = Results(path)
    except (ValueError, KeyError, TypeError):
        sys.exit(f"{path} does not hold results of this command.")
    try:
        if run:
            results.begin(run)
    except (ValueError, OSError) as error:
        sys.exit(f"Cannot write the results: {error}")
    return results


def _check(options: argparse.Namespace, scratch: Path) -> int:
    start, device = time.monotonic(), "cpu" if options.rehearse else "cuda"
    os.environ.update(machine.variables(options.rehearse, scratch))
    for stage in options.stages:
        if missing := machine.missing(stage):
            say(f"The stage {stage} will not run, as it needs {' and '.join(missing)}.")
    if "sanitizer" in options.stages and not sanitizer.find():
        say("The stage sanitizer will not run, as it needs compute-sanitizer.")
    try:
        run = machine.describe(device, start + options.seconds)
    except RuntimeError as error:
        sys.exit(f"It cannot use a GPU here: {error}")
    results = _open(options.out or path_for(run["card"]), run)
    say(f"Checking {run['card']}, into {results.path}.")

    def build(deadline: float) -> None:
        if not options.no_build:
            run["build"] = machine.build(run.get("capability", "9.0"), deadline)

    jobs = [
        x for x in plans.JOBS if x.stage in options.stages and x.contender in options.contenders
    ]
    seconds = start + options.seconds - time.monotonic()
    Schedule(jobs, results, device, seconds, scratch).run(build)
    run["seconds"] = round(time.monotonic() - start)
    results.save(targets=targets.targets(results), winners=targets.winners(results))
    print(report.report(results))
    print(f"Wrote {results.path} after {run['seconds']} s.")
    # A setting that does not fit the card is a finding of the sweep, not a failure.
    records = [results.get(job) for job in jobs if "changes" not in job.arguments]
    if has_error(run) or any(map(has_error, records)):
        return 1
    return 3 if any(not record or "unfinished" in record for record in records) else 0


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    if options.show:
        print(report.report(_open(options.show)))
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        return _check(options, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
