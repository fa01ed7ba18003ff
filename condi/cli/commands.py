"""What `condi eval` and `condi score` do."""

import csv
import io
import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import click
import torch

from condi import data, outputs, pipeline
from condi.data.preprocessed import TolerantDataset
from condi.data.samples import is_whole_number
from condi.detection import evaluation, metrics
from condi.detection.detector import Classification
from condi.errors import InputError
from condi.reporting import report, tables, verdict
from condi.runs import METRICS, REPORT, Run


class _SomeNotScored(click.ClickException):
    exit_code = 3  # Any other error gives 1, and a wrong option 2.


def evaluate(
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


def _escape_formula(name: object) -> str:
    """Puts a ' before a name that a spreadsheet would otherwise take for a formula."""
    text = str(name)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if formula and not is_whole_number(text) else text


def _as_csv(inputs: TolerantDataset, found: Classification, p_values: torch.Tensor) -> str:
    """The columns for ids and for errors are there only if there are any."""
    samples, faults = inputs.samples, inputs.faults
    writer = csv.writer(text := io.StringIO())
    writer.writerow(
        [*outputs.SCORE_COLUMNS, "p_value", *["id"] * bool(samples.ids), *["error"] * bool(faults)]
    )
    numbers = (column.tolist() for column in (found.ood_score, found.is_ood.int(), p_values))
    for index, (name, *rest) in enumerate(zip(found.predicted_class, *numbers, strict=True)):
        cells = [""] * 4 if index in faults else [_escape_formula(name), *rest]
        more = [samples.ids[index]] if samples.ids else []
        more += [faults.get(index, "")] * bool(faults)
        writer.writerow(
            [_escape_formula(samples.location(index)), *cells, *map(_escape_formula, more)]
        )
    return text.getvalue()


def score(
    folder: Path,
    path: Path,
    out: Path,
    name: str | None,
    false_alarms: float,
    overwrite: bool,
    device: str | None,
    **columns: Any,
) -> None:
    """Classifies the inputs at `path` with the run in `folder`, and writes a CSV file to `out`."""
    outputs.check(out, outputs.SCORES, overwrite, [*data.files_of(path), Run(folder).checkpoint])
    detector = pipeline.load(folder, device=device)
    assert detector.preprocessing
    threshold = detector.threshold(name, false_alarms)
    samples = data.read(path, True, detector.schema.given(**columns), keep_faults=True)
    inputs, count = TolerantDataset(samples, detector.preprocessing), len(samples)
    faults = inputs.faults
    if len(faults) < count:
        found = detector.classify(inputs, name, false_alarms)
    else:
        found = Classification([""] * count, torch.zeros(count), torch.zeros(count))
    outputs.write_text(out, _as_csv(inputs, found, detector.p_values(found.ood_score, name)))
    flagged = int(found.is_ood.sum() - found.is_ood[list(faults)].sum())
    click.echo(
        f"Flagged {flagged} of {count - len(faults)}: those whose {name or detector.score} score "
        f"is above {threshold:.6g}. Wrote {out}",
        err=outputs.is_stream(out),
    )
    if faults:
        raise _SomeNotScored(
            f"{len(faults)} of {count} could not be scored, and the column 'error' says why. "
            f"{samples.describe_location(min(faults))}: {faults[min(faults)]}"
        )
