"""What the detector does at its threshold. The report and the terminal open with this."""

import math
from statistics import fmean
from typing import Any, NamedTuple

from condi.detection.evaluation import Results
from condi.reporting.tables import Table, percent

_NEAR_CHANCE, _BELOW_CHANCE = 0.6, 0.4  # As AUROCs.
_MOST_CLASSES = 30


class Verdict(NamedTuple):
    summary: str
    warnings: list[str]
    tables: list[Table]


def of_run(run: Results) -> Verdict:
    inliers, outliers = run["inliers"], run["outliers"]
    accuracy = "" if run["accuracy"] is None else f" Its accuracy is {run['accuracy']:.1%}."
    if run["threshold"] is None:
        return Verdict(
            f"It has no threshold, as no inliers were held out.{accuracy}", _weak(run), []
        )
    caught = [each["flagged"] for each in outliers.values()]
    spread = f" on average (from {min(caught):.1%} to {max(caught):.1%} of a set)" * bool(
        caught[1:]
    )
    summary = (
        f"At its threshold, the detector catches {fmean(caught):.1%} of the outliers{spread}, and "
        f"flags {inliers['flagged']:.1%} of the inliers.{accuracy}"
    )
    rows = [
        [name, str(each["rows"]), percent([each["flagged"]])] for name, each in outliers.items()
    ]
    tables = [Table("Outliers caught", ["Set"], ["Rows", "Caught, %"], rows), _inliers(run)]
    return Verdict(summary, _weak(run) + _too_many_alarms(run), tables)


def _inliers(run: Results) -> Table:
    classes, title = list(run["inliers"]["classes"].items()), "Inliers flagged"
    if len(classes) > _MOST_CLASSES:
        classes = sorted(classes, key=lambda item: -item[1]["flagged"])[:_MOST_CLASSES]
        title += f", in the worst {_MOST_CLASSES} classes"
    rows = [
        [name, str(each["rows"]), percent([each["flagged"]]), percent([each["accuracy"]])]
        for name, each in [
            ("All classes", run["inliers"] | {"accuracy": run["accuracy"]}),
            *classes,
        ]
    ]
    return Table(title, ["Class"], ["Rows", "Flagged, %", "Accuracy, %"], rows)


def _weak(run: Results) -> list[str]:
    found = []
    for title in run["outliers"]:
        if (auroc := run["metrics"][run["score"]][title]["auroc"]) < _NEAR_CHANCE:
            how = (
                "worse than chance: it takes them for more typical than the inliers"
                if auroc < _BELOW_CHANCE
                else "near chance: it cannot tell them from the inliers"
            )
            found.append(f"On {title}, the score {run['score']} is {how} (AUROC {auroc:.1%}).")
    return found


def _too_many_alarms(run: Results) -> list[str]:
    def is_high(each: dict[str, Any]) -> bool:
        """Whether it is over twice the rate, by two standard errors."""
        limit = 2 * run["false_alarms"]
        return bool(each["flagged"] > limit + 2 * math.sqrt(limit * (1 - limit) / each["rows"]))

    inliers, rate = run["inliers"], f"{run['false_alarms']:.0%}"
    if is_high(inliers):
        return [f"It flags far more than {rate} of these inliers. They differ from the training's."]
    high = [(name, each) for name, each in inliers["classes"].items() if is_high(each)]
    high.sort(key=lambda item: -item[1]["flagged"])
    named = ", ".join(f"{name} ({each['flagged']:.0%})" for name, each in high[:5])
    more = f" and {len(high) - 5} more" * (len(high) > 5)
    return [f"It flags far more than {rate} of the inliers of {named}{more}."] if high else []
