"""What `condi score` does."""

import csv
import io
from pathlib import Path
from typing import Any

import click
import torch

from condi import data, outputs, pipeline
from condi.data.preprocessed import TolerantDataset
from condi.data.samples import is_whole_number
from condi.detection.detector import Classification
from condi.runs import Run


class _SomeNotScored(click.ClickException):
    exit_code = 3  # Any other error gives 1, and a wrong option 2.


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


def run(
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
