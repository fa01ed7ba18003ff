"""Takes from a table its labels and ids, and either its text or its features."""

import re
from collections.abc import Sequence
from typing import Any

from condi.data.samples import Samples, label_name, listed
from condi.data.schema import Schema, folded
from condi.data.tables.sheet import Sheet
from condi.errors import InputError

# The index that pandas or R writes, which has no name until pandas has read the file again.
_UNNAMED = re.compile(r"(unnamed: \d+)?")


class _Header:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(sheet.names):
            self._places.setdefault(folded(name), []).append(place)

    def find(self, *names: str | None, case_decides: bool = False) -> int | None:
        """The place of the first of these names that it has, in any letter case."""
        for name in filter(None, names):
            places = self._places.get(folded(name), [])
            if case_decides and places[1:]:
                places = [place for place in places if self._sheet.names[place] == name] or places
            if places[1:]:
                raise InputError(f"{self._sheet.source}: has two columns {name!r}")
            if places:
                return places[0]
        return None

    def require(self, name: str, advice: str = "", case_decides: bool = False) -> int:
        if (place := self.find(name, case_decides=case_decides)) is None:
            others = listed(self._sheet.names)
            raise InputError(f"{self._sheet.source}: has no column {name!r}, but {others}{advice}")
        return place


def _plain(column: Any) -> Sequence[Any]:
    cells: Sequence[Any] = column.to_pylist() if hasattr(column, "to_pylist") else column
    return cells


def samples_of(sheet: Sheet, schema: Schema) -> Samples:
    if not sheet.names:
        first = next((block for block in sheet.blocks if block.faults), None)
        if first:
            place = min(first.faults)
            raise InputError(
                f"{sheet.source}, {sheet.unit} {first.locations[place]}: {first.faults[place]}"
            )
        raise InputError(f"{sheet.source}: holds no samples")
    header = _Header(sheet)
    for name in schema.required:
        header.require(name)
    label, text = header.find(schema.label_column, "label"), None
    if sheet.is_text or schema.kind not in ("table", "features"):
        text = header.find(schema.text_column, "text")
    if schema.kind == "text" and text is None:
        header.require(schema.text_column or "text", "; name one with --text-column")
    # A table of text has no use for its other columns, so nothing is assumed of them.
    ids = header.find(schema.id_column, "id" if text is None else None)
    if text is not None:
        used = [text]
    elif schema.features:
        used = [header.require(name, case_decides=True) for name in schema.features]
    else:
        others = {label, ids, *(header.find(name) for name in schema.ignore_columns)}
        named = (p for p, name in enumerate(sheet.names) if not _UNNAMED.fullmatch(folded(name)))
        used = [header.require(sheet.names[p], case_decides=True) for p in named if p not in others]
        if not used:
            raise InputError(f"{sheet.source}: has no column of features")

    if text is None:
        from condi.data.tables import cells  # It imports Arrow, which text does without.

    locations: list[int] = []
    faults: dict[int, str] = {}
    plain: dict[int, list[Any]] = {p: [] for p in (label, ids, text) if p is not None}
    chunks: list[list[Any]] = [[] for _ in used if text is None]
    for block in sheet.blocks:
        faults |= {len(locations) + place: cause for place, cause in block.faults.items()}
        locations += block.locations
        for place, column in plain.items():
            column += _plain(block.columns[place])
        for place, column in zip(used, chunks, strict=False):
            column.append(cells.to_arrow(block.columns[place]))
    items: Any
    if not locations:
        items = []
    elif text is None:
        names = list(schema.features) or [sheet.names[place] for place in used]
        items = cells.Table.of(names, chunks, schema.decimal, sheet.delimiter)
    else:
        items = _texts(plain[text], sheet.names[text], faults)
        if not faults and not any(map(str.strip, items)):
            raise InputError(f"{sheet.source}: all its texts are empty")
    return Samples(
        sheet.source,
        "table" if text is None else "text",
        items,
        None if label is None else _labels(plain[label], faults),
        locations,
        sheet.unit,
        None if ids is None else ["" if cell is None else str(cell) for cell in plain[ids]],
        faults,
        [name for name in sheet.names if name],
    )


def _texts(column: list[Any], name: str, faults: dict[int, str]) -> list[str]:
    for row, cell in enumerate(column):
        if not isinstance(cell, str):
            if cell is None or isinstance(cell, list | dict | bytes):
                faults.setdefault(row, f"has no text in {name!r}")
            column[row] = "" if row in faults else str(cell)  # A spreadsheet makes 42 a number.
    return column


def _labels(column: list[Any], faults: dict[int, str]) -> list[str | None] | None:
    for row, cell in enumerate(column):
        if isinstance(cell, list | dict):
            faults.setdefault(row, "its label must be one name or number")
    labels = list(map(label_name, column))
    return labels if any(labels) else None
