"""A detector's worst mistakes, as the report shows them: the images, texts or rows themselves."""

import base64
import io
from typing import NamedTuple

from condi.data import Samples, images
from condi.detection.evaluation import Evaluation, Tested

_SHOWN = 8
_SIDE, _CHARACTERS, _CELLS = 96, 240, 8


class Mistake(NamedTuple):
    place: str  # Its row, line or file name.
    score: float
    predicted: str
    label: str | None
    text: str
    image: str | None  # As a data URL.


class Group(NamedTuple):
    title: str
    mistakes: list[Mistake]


def _text(samples: Samples, row: int) -> str:
    if samples.kind == "images":
        return ""
    if samples.kind == "text":
        text: str = samples.items[row]
    elif samples.kind == "table":
        names = samples.items.names[: _CELLS + 1]
        text = ", ".join(f"{x}: {samples.items.cell(i, row)}" for i, x in enumerate(names[:_CELLS]))
        text += ", …" * (len(names) > _CELLS)
    else:
        values = samples.items[row]
        text = ", ".join([*(f"{x:.4g}" for x in values[:_CELLS]), *"…" * (len(values) > _CELLS)])
    return text[:_CHARACTERS] + "…" * (len(text) > _CHARACTERS)


def _image(samples: Samples, row: int) -> str | None:
    if samples.kind != "images":
        return None
    images.decode(samples.items[row], _SIDE).save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _worst(tested: Tested, threshold: float, are_inliers: bool) -> list[Mistake]:
    samples, scores = tested.samples, tested.scores
    rows = scores.argsort(descending=are_inliers, stable=True)[:_SHOWN].tolist()
    return [
        Mistake(
            samples.describe_location(row).removeprefix(f"{samples.source}, "),
            float(scores[row]),
            tested.predicted[row],
            samples.labels[row] if are_inliers and samples.labels else None,
            _text(samples, row),
            _image(samples, row),
        )
        for row in rows
        if (scores[row] > threshold) == are_inliers
    ]


def groups(evaluation: Evaluation) -> list[Group]:
    """The flagged inliers with the highest scores, and each set's outliers with the lowest."""
    if (threshold := evaluation.results["threshold"]) is None:
        return []
    found = [Group("The worst false alarms", _worst(evaluation.inliers, threshold, True))]
    found += (
        Group(f"The worst misses in {title}", _worst(tested, threshold, False))
        for title, tested in evaluation.outliers.items()
    )
    return [group for group in found if group.mistakes]
