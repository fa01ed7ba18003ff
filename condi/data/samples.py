"""`Samples`, which every reader returns, and the rules for labels."""

import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from condi.errors import InputError


@dataclass(frozen=True)
class Samples:
    """The raw items of one file or folder, with their labels and where each came from."""

    source: str  # The file or folder, for messages.
    kind: str  # "features", "images" or "text"
    items: Any  # A sequence of vectors, of pixel arrays, images or their paths, or of strings.
    labels: Sequence[str | None] | None = None
    # Each item's line number or file name. None means that they are rows 0, 1, ... of an array.
    locations: Sequence[int | str] | None = None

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
        unit = "" if isinstance(location, str) else "row " if self.locations is None else "line "
        return f"{self.source}, {unit}{location}"

    def classes(self) -> list[str]:
        """The distinct labels, sorted by value if all are whole numbers and otherwise as text.

        It refuses labels that cannot be trained on, and warns of two spellings of one name.
        """
        names = sorted(set(self._complete_labels()))
        if len(names) < 2:
            raise InputError(f"{self.source}: needs two classes or more, but has only {names[0]!r}")
        if {name.lower() for name in names} <= {"train", "test", "val", "valid", "validation"}:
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
        """The index in `classes` of each item's label."""
        indices, labels = {name: i for i, name in enumerate(classes)}, self._complete_labels()
        for index, label in enumerate(labels):
            if label not in indices:
                known = ", ".join(map(repr, classes[:5])) + ", ..." * (len(classes) > 5)
                raise InputError(
                    f"{self.describe_location(index)}: unknown label {label!r}; the run has {known}"
                )
        return [indices[label] for label in labels]

    def _complete_labels(self) -> list[str]:
        if self.labels is None:
            raise InputError(f"{self.source}: has no labels, which inliers need")
        if None in self.labels:
            raise InputError(f"{self.describe_location(self.labels.index(None))}: has no label")
        return [label for label in self.labels if label is not None]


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
