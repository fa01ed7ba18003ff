"""Tables of an evaluation's results, for the terminal and the report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import rich.box
import rich.table
from rich.console import Console

from condi.detection.evaluation import MEAN, Results
from condi.detection.metrics import DetectionMetrics

METRIC_HEADINGS = [metric.upper() for metric in DetectionMetrics._fields]


class Table(NamedTuple):
    """A table of formatted cells. Each row has its text columns first, and then its numbers."""

    title: str
    text_columns: list[str]  # The headings of the left-aligned columns.
    number_columns: list[str]  # The headings of the right-aligned columns.
    rows: list[list[str]]

    def for_terminal(self) -> rich.table.Table:
        """Returns a rich table without the title, to be printed on `console()`."""
        shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in self.text_columns:
            shown.add_column(heading, overflow="fold")
        for heading in self.number_columns:
            shown.add_column(heading, justify="right", overflow="fold")
        for row in self.rows:
            shown.add_row(*row)
        return shown


def console() -> Console:
    """A console that prints the user's names as they are, even if they look like markup."""
    return Console(highlight=False, markup=False, emoji=False)


def percent(values: Iterable[float | None]) -> str:
    """Formats fractions as their mean in percent, and their standard deviation if several."""
    known = [100 * value for value in values if value is not None]
    spread = f" ± {stdev(known):.2f}" if known[1:] else ""
    return f"{fmean(known):.2f}{spread}" if known else "-"


def metric_cells(runs: Sequence[Results], score: str, outliers: str = MEAN) -> list[str]:
    """The cells under METRIC_HEADINGS for one score and one set of outliers, over all the runs."""
    found = [run["metrics"][score][outliers] for run in runs]
    return [percent(each[metric] for each in found) for metric in DetectionMetrics._fields]


def _main_scores(run: Results) -> list[str]:
    return list(dict.fromkeys([run["score"], run["paper_score"]]))


def _with_roles(run: Results, score: str) -> str:
    """The score's name, marked if it is the run's default or the paper's."""
    roles = {"default": run["score"], "paper's": run["paper_score"]}
    marks = [role for role, name in roles.items() if name == score]
    return f"{score} ({', '.join(marks)})" if marks else score


def of_run(run: Results) -> list[Table]:
    """One run's tables: its default score and the paper's on each set, then every score's mean."""
    titles = [*run["outliers"], MEAN] if len(run["outliers"]) > 1 else list(run["outliers"])
    found = []
    for score in _main_scores(run):
        rows = [[title, *metric_cells([run], score, title)] for title in titles]
        found.append(
            Table(f"Score: {_with_roles(run, score)}", ["Outliers"], METRIC_HEADINGS, rows)
        )
    rows = [[_with_roles(run, score), *metric_cells([run], score)] for score in run["metrics"]]
    return [*found, Table(f"Each score, {MEAN}", ["Score"], METRIC_HEADINGS, rows)]


def diagnostic(run: Results) -> Table:
    """For each set of outliers, its HSIC with the inliers."""
    rows = []
    for name, each in run["outliers"].items():
        hsic = each["hsic"]
        cells = [f"{hsic[key]:.3g}" if hsic else "-" for key in ("rows", "gaussian", "linear")]
        rows.append([name, *cells])
    title = "The outliers' dependence on the inliers"
    number_columns = ["n", "HSIC, Gaussian", "HSIC, linear"]
    return Table(title, ["Outliers"], number_columns, rows)


def comparison(runs: Sequence[Results]) -> Table:
    """Compares runs in one table. Those that differ only in their seeds are averaged.

    Groups with the same method are told apart by the settings in which they differ.
    """
    groups = defaultdict(list)
    for run in runs:
        settings = [item for item in run["settings"].items() if item[0] != "seed"]
        groups[(*settings, ("data", run.get("data"))), tuple(run["metrics"])].append(run)
    rows = []
    for (key, _), group in groups.items():
        first, method = group[0], group[0]["settings"]["method"]
        same_method = [dict(other) for other, _ in groups if dict(other)["method"] == method]
        differences = [
            f"{name} {'default' if value is None else value}"
            for name, value in key
            if any(other[name] != value for other in same_method)
        ]
        accuracy = percent(run["accuracy"] for run in group)
        for score in _main_scores(first):
            names = ", ".join([method, *differences]), _with_roles(first, score)
            rates = _rates(group) if score == first["score"] else ["-", "-"]
            rows.append([*names, str(len(group)), *rates, accuracy, *metric_cells(group, score)])
    title = f"Mean ± standard deviation over seeds, {MEAN}"
    numbers = ["Runs", "Caught", "False alarms", "Accuracy", *METRIC_HEADINGS]
    return Table(title, ["Training", "Score"], numbers, rows)


def _rates(runs: Sequence[Results]) -> list[str]:
    """At the threshold: the mean share of a set of outliers that is caught, and of the inliers."""
    runs = [run for run in runs if run["threshold"] is not None]
    caught = (fmean(each["flagged"] for each in run["outliers"].values()) for run in runs)
    return [percent(caught), percent(run["inliers"]["flagged"] for run in runs)]
