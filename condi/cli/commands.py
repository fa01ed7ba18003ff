"""What `condi eval` and `condi score` do."""

import csv
import io
import json
import zlib
from collections.abc import Sequence
from pathlib import Path

from condi import data, pipeline
from condi.data.samples import is_whole_number
from condi.detection import evaluation, metrics
from condi.errors import InputError
from condi.reporting import report, tables
from condi.runs import METRICS, REPORT, Run, atomic_write

_COLUMNS = "input", "predicted_class", "ood_score", "is_ood"


def _write(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))  # A file's name may be any bytes.


def evaluate(
    folders: Sequence[Path],
    inliers: Path,
    outliers: Sequence[Path],
    scores: Sequence[str] = (),
    joint_report: Path | None = None,
    device: str | None = None,
) -> None:
    """Tests each run, writes its metrics.json and report.html, and prints the tables."""
    if joint_report and joint_report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{joint_report}: the report's name must end in .html")
    runs = [Run(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    inlier_samples, *outlier_samples = (
        data.read(path, testing=True) for path in (inliers, *outliers)
    )
    console, evaluations = tables.console(), []
    for run in runs:
        state = run.load(mmap=True)
        result = evaluation.evaluate(
            pipeline.restore(state, run, device=device), inlier_samples, outlier_samples, scores
        )
        trained_on = f"{zlib.crc32(str(state['source']['fingerprints']).encode()):08x}"
        result.results |= {"run": str(run.folder), "data": trained_on, "history": state["history"]}
        _write(run.folder / METRICS, json.dumps(result.results, indent=1) + "\n")
        _write(run.folder / REPORT, report.render([result]))
        evaluations.append(result)
    if joint_report:
        _write(joint_report, report.render(evaluations))
    results = [result.results for result in evaluations]
    for table in [tables.comparison(results)] if results[1:] else tables.of_run(results[0]):
        console.print(table.title, table.for_terminal())
    if not results[1:] and results[0]["accuracy"] is not None:
        console.print(f"Accuracy: {tables.percent([results[0]['accuracy']])}")
    console.print(f"In percent. {metrics.CONVENTION}")
    where = ", ".join(str(run.folder) for run in runs)
    console.print(f"Wrote {METRICS} and {REPORT} in {where}", soft_wrap=True)


def _escape_formula(name: object) -> str:
    """Puts a ' before a name that a spreadsheet would otherwise take for a formula."""
    text = str(name)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if formula and not is_whole_number(text) else text


def _holds_scores(path: Path) -> bool:
    """Whether the file is empty or starts with the header of `score`, and so may be replaced."""
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline(100).strip() in ("", ",".join(_COLUMNS))


def score(
    folder: Path,
    path: Path,
    out: Path,
    name: str | None,
    false_alarms: float,
    overwrite: bool,
    device: str | None,
) -> None:
    """Classifies the inputs at `path` with the run in `folder`, and writes a CSV file to `out`."""
    if out.is_file() and not (overwrite or _holds_scores(out)):
        raise InputError(
            f"{out}: holds something other than scores; pass --overwrite to replace it"
        )
    detector, samples = pipeline.load(folder, device=device), data.read(path, testing=True)
    classes, scores, flags = detector.classify(samples, name, false_alarms)
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_COLUMNS)
    for index, (value, flag) in enumerate(zip(scores.tolist(), flags.tolist(), strict=True)):
        writer.writerow(
            [
                _escape_formula(samples.location(index)),
                _escape_formula(classes[index]),
                value,
                int(flag),
            ]
        )
    _write(out, text.getvalue())
    tables.console().print(
        f"Flagged {int(flags.sum())} of {len(flags)}: those whose {name or detector.score} score "
        f"is above {detector.threshold(name, false_alarms):.6g}. Wrote {out}",
        soft_wrap=True,
    )
