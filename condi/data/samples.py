"""`Samples`, which every reader returns, and the rules for labels."""

import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from condi.errors import InputError

OUTLIER_LABEL = "-1"


@dataclass(frozen=True)
class Samples:
    """The raw items of one file or folder, with their labels and where each came from."""

    source: str  # The file or folder, for messages.
    kind: str  # "features", "table", "images" or "text"
    # A sequence of vectors, of pixel arrays, images or their paths, or of strings. Or a Table.
    items: Any
    labels: Sequence[str | None] | None = None
    # Each item's line number or file name. None means that they are rows 0, 1, ... of an array.
    locations: Sequence[int | str] | None = None
    unit: str = "row"  # What a location counts, if it is a number.
    ids: Sequence[str] | None = None
    faults: dict[int, str] = field(
        default_factory=dict
    )  # Why an item cannot be used, by its index.
    header: Sequence[str] = ()  # The names of all of a table's columns, for messages.

    def __post_init__(self) -> None:
        if not len(self):
            raise InputError(f"{self.source}: holds no samples")

    def __len__(self) -> int:
        return len(self.items)

    def location(self, index: int) -> int | str:
        """The item's row, line or file name, as `condi score` writes it."""
        return index if self.locations is None else self.locations[index]

    def describe_location(self, index: int) -> str:
        """The item's source and location for an error message, such as "a.csv, line 3"."""
        location = self.location(index)
        unit = "" if isinstance(location, str) else f"{self.unit} "
        return f"{self.source}, {unit}{location}"

    def without_faults(self) -> "Samples":
        """Returns itself, or raises an InputError for the first item that cannot be used."""
        if self.faults:
            index = min(self.faults)
            raise InputError(f"{self.describe_location(index)}: {self.faults[index]}")
        return self

    def split_off_outliers(self) -> tuple["Samples", "Samples | None"]:
        """Returns the rows with other labels than -1, and those with that, if there are any."""
        is_outlier = np.array([label == OUTLIER_LABEL for label in self.labels or ()])
        if not is_outlier.any():
            return self, None
        outliers = self.take(np.flatnonzero(is_outlier).tolist())
        outliers = replace(outliers, source=f"{self.source} (label -1)", labels=None)
        return self.take(np.flatnonzero(~is_outlier).tolist()), outliers

    def take(self, rows: list[int]) -> "Samples":
        def of(items: Any) -> Any:
            if isinstance(items, np.ndarray):
                return items[rows]
            return items.take(rows) if hasattr(items, "take") else [items[row] for row in rows]

        return replace(
            self.without_faults(),
            items=of(self.items),
            labels=self.labels and of(self.labels),
            locations=[self.location(row) for row in rows],
            ids=self.ids and of(self.ids),
        )

    def classes(self) -> list[str]:
        """The distinct labels, sorted by value if all are whole numbers and otherwise as text.
        Without labels it is [""].

        It refuses labels that cannot be trained on, and warns of two spellings of one name.
        """
        names = sorted(set(self._complete_labels())) if self.labels else [""]
        parts = {"train", "test", "val", "valid", "validation"}
        if names[1:] and {name.lower() for name in names} <= parts:
            raise InputError(f"{self.source}: has the parts {names} for classes; name one of them")
        by_spelling: dict[str, str] = {}
        for name in names:
            other = by_spelling.setdefault(
                unicodedata.normalize("NFKC", name).lower().strip("."), name
            )
            if other != name:
                message = f"{self.source}: {other!r} and {name!r} are taken for two classes"
                warnings.warn(message, stacklevel=1)
        return sorted(names, key=int) if all(map(is_whole_number, names)) else names

    def targets(self, classes: Sequence[str]) -> list[int]:
        """The index in `classes` of each item's label. -1 stays so, unless it is a class."""
        indices = {OUTLIER_LABEL: -1} | {name: i for i, name in enumerate(classes)}
        labels = self._complete_labels()
        for index, label in enumerate(labels):
            if label not in indices:
                raise InputError(
                    f"{self.describe_location(index)}: unknown label {label!r}; the run has "
                    f"{listed(classes)}"
                )
        return [indices[label] for label in labels]

    def advice_on_labels(self) -> str:
        """The end of a message about a table in which none were found."""
        advice = f"; if one of {listed(self.header)} holds the labels, name it with --label-column"
        return advice if self.header[1:] else ""

    def _complete_labels(self) -> list[str]:
        if self.labels is None:
            raise InputError(f"{self.source}: has no labels{self.advice_on_labels()}")
        if None in self.labels:
            raise InputError(f"{self.describe_location(self.labels.index(None))}: has no label")
        return [label for label in self.labels if label is not None]


def listed(names: Sequence[str]) -> str:
    """The first few, for a message."""
    return ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)


def is_whole_number(text: str) -> bool:
    return text.removeprefix("-").isdecimal()


def label_name(label: object) -> str | None:
    """Normalises a label, so that 3, 3.0 and "3" are one class. A missing label gives None."""
    if label is None or label != label:
        return None
    name = label.decode() if isinstance(label, bytes) else str(label)
    name = unicodedata.normalize("NFC", name).strip()
    whole, point, fraction = name.partition(".")
    return (whole if point and fraction == "0" and is_whole_number(whole) else name) or None
