"""The HTML report: one file, with its plots inside and no scripts."""

import base64
import io
import warnings
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from condi.detection import metrics
from condi.detection.evaluation import Evaluation
from condi.reporting import mistakes, tables, verdict

_STYLE: Any = {
    "svg.fonttype": "none",  # The browser draws the text, so names in any alphabet show.
    "svg.hashsalt": "condi",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_INLIER_COLOUR = "0.55"


def _panels(count: int, height: float = 2.3) -> tuple[Figure, list[Any]]:
    """A figure with `count` axes, three to a row."""
    rows = -(-count // 3)
    figure = Figure((9.6, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, 3, place + 1) for place in range(count)]


def _short(name: str) -> str:
    return name if len(name) <= 36 else f"…{name[-35:]}"


def _histograms(evaluation: Evaluation) -> Figure:
    figure, panels = _panels(len(evaluation.outliers))
    threshold = evaluation.results["threshold"]
    for number, (axes, (name, outliers)) in enumerate(
        zip(panels, evaluation.outliers.items(), strict=True)
    ):
        both = evaluation.inliers.scores.numpy(), outliers.scores.numpy()
        # A few far scores would squeeze the rest into one bar, so the end bars take them.
        ends = [np.quantile(scores, [0.005, 0.995]) for scores in both]
        low, high = np.min(ends), np.max(ends)
        edges = np.linspace(low, max(high, low + 1e-9 * max(abs(low), 1)), 41)
        for scores, colour, label in zip(
            both, (_INLIER_COLOUR, f"C{number}"), ("inliers", "outliers"), strict=True
        ):
            counts, _ = np.histogram(scores.clip(low, high), edges)
            axes.stairs(
                100 * counts / len(scores), edges, fill=True, color=colour, alpha=0.6, label=label
            )
        if threshold is not None:
            axes.axvline(threshold, color="black", linestyle=":", linewidth=1, label="threshold")
        axes.set(title=_short(name), xlabel=evaluation.results["score"], ylabel="% of the set")
    panels[0].legend(frameon=False)
    return figure


def _roc_curves(evaluation: Evaluation) -> Figure:
    figure, (linear_scale, log_scale, legend) = _panels(3, 3.1)
    for name, outliers in evaluation.outliers.items():
        flagged, caught = metrics.roc(evaluation.inliers.scores, outliers.scores)
        for axes in linear_scale, log_scale:
            axes.plot(100 * flagged, 100 * caught, linewidth=1.2, label=f" {_short(name)}")
    for axes in linear_scale, log_scale:
        axes.axhline(95, color=_INLIER_COLOUR, linestyle=":", linewidth=1)
        axes.set(xlabel="% of inliers flagged", ylabel="% of outliers caught")
    log_scale.set(xscale="log", xlim=(0.1, 100))
    log_scale.xaxis.set_major_formatter("{x:g}")
    legend.legend(*linear_scale.get_legend_handles_labels(), loc="center left", frameon=False)
    legend.set_axis_off()
    return figure


def _training_curves(history: Sequence[dict[str, float]]) -> Figure:
    groups = [["cross_entropy"], ["accuracy", "held_out_accuracy"], ["outlier_loss"]]
    groups = [
        names for group in groups if (names := [name for name in group if name in history[0]])
    ]
    figure, panels = _panels(len(groups))
    for axes, names in zip(panels, groups, strict=True):
        for name, label in zip(names, ("training", "held out"), strict=False):
            axes.plot(
                range(1, len(history) + 1), [epoch[name] for epoch in history], ".-", label=label
            )
        axes.set(title=names[0].replace("_", " "), xlabel="epoch")
        axes.xaxis.get_major_locator().set_params(integer=True)
        if names[1:]:
            axes.legend(frameon=False)
    return figure


def _data_url(figure: Figure) -> str:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def render(runs: Sequence[Evaluation]) -> str:
    """Returns the HTML page for one run or several.

    Besides what `evaluate` puts there, each one's results must have "run", its folder, and
    "history", its training curves.
    """
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        sections = [
            evaluation.results
            | {
                "verdict": verdict.of_run(evaluation.results),
                "mistakes": mistakes.groups(evaluation),
                "tables": tables.of_run(evaluation.results),
                "diagnostic": tables.diagnostic(evaluation.results),
                "plots": {
                    "Score histograms": _data_url(_histograms(evaluation)),
                    "ROC curves": _data_url(_roc_curves(evaluation)),
                    "Training curves": _data_url(_training_curves(evaluation.results["history"])),
                },
            }
            for evaluation in runs
        ]
    source = files("condi.reporting").joinpath("report.html.jinja").read_text(encoding="utf-8")
    return (
        jinja2.Environment(autoescape=True, trim_blocks=True)
        .from_string(source)
        .render(
            runs=sections,
            comparison=tables.comparison([each.results for each in runs]) if runs[1:] else None,
            convention=metrics.CONVENTION,
        )
    )
