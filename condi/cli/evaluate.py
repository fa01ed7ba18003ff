"""What `condi eval` does."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from condi import data, outputs, pipeline
from condi.detection import evaluation, metrics
from condi.errors import InputError
from condi.reporting import report, tables, verdict
from condi.runs import METRICS, REPORT, Run


def evaluate_runs(
    folders: Sequence[Path],
    inliers: Path,
    outliers: Sequence[Path],
    scores: Sequence[str] = (),
    joint_report: Path | None = None,
    overwrite: bool = False,
    device: str | None = None,
    **columns: Any,
) -> None:
    """Tests each run, writes its metrics.json and report.html, and prints the tables."""
    if joint_report and joint_report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{joint_report}: the report's name must end in .html")
    runs = [Run(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    inputs = [file for path in (inliers, *outliers) for file in data.files_of(path)]
    inputs += [run.checkpoint for run in runs]
    for run in runs:
        outputs.check(run.folder / METRICS, outputs.METRICS, overwrite, inputs)
        outputs.check(run.folder / REPORT, outputs.REPORT, overwrite, inputs)
    if joint_report:
        outputs.check(joint_report, outputs.REPORT, overwrite, inputs)

    @cache  # Runs on the same columns read the files once.
    def read(schema: data.Schema) -> list[data.Samples]:
        rest = replace(schema, required=())
        return [data.read(inliers, True, schema), *(data.read(x, True, rest) for x in outliers)]

    console, evaluations = tables.console(), []
    for run in runs:
        detector = pipeline.restore(state := run.load(mmap=True), run, device=device)
        inlier_samples, *outlier_samples = read(detector.schema.given(**columns))
        result = evaluation.evaluate(detector, inlier_samples, outlier_samples, scores)
        trained_on = f"{zlib.crc32(str(state['source']['fingerprints']).encode()):08x}"
        result.results |= {"run": str(run.folder), "data": trained_on, "history": state["history"]}
        outputs.write_text(run.folder / METRICS, json.dumps(result.results, indent=1) + "\n")
        outputs.write_text(run.folder / REPORT, report.render([result]))
        evaluations.append(result)
    if joint_report:
        outputs.write_text(joint_report, report.render(evaluations))
    results = [result.results for result in evaluations]
    if results[1:]:
        shown = [tables.comparison(results)]
        warned = [f"{run['run']}: {x}" for run in results for x in verdict.of_run(run).warnings]
    else:
        summary, warned, shown = verdict.of_run(results[0])
        shown += tables.of_run(results[0])
        console.print(summary)
    for warning in warned:
        console.print(f"Warning: {warning}")
    console.print()
    for table in shown:
        console.print(table.title, table.for_terminal())
    console.print(f"In percent. {metrics.CONVENTION}")
    where = ", ".join(str(run.folder) for run in runs)
    console.print(f"Wrote {METRICS} and {REPORT} in {where}", soft_wrap=True)
