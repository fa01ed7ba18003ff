"""What the cells of a table of features mean: numbers, categories or vectors.

The same table gives the same answer whether its cells came as text or with types.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from condi.data.arrays import Array
from condi.data.samples import label_name
from condi.data.schema import folded

MISSING = "", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a", "<na>"
_EXPONENT = r"([eE][-+]?\d+)?"
# How a number is written with each decimal mark. The other mark may group its thousands.
_WRITTEN = {
    mark: rf"^[-+]?((\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}$"
    for mark, group in (".,", ",.")
}
_NOT_FINITE = r"(?i)^[-+]?inf(inity)?$"
_SPACED_THOUSANDS = "(\\d)[ '\u00a0\u202f\u2019](\\d{3})"


def to_arrow(cells: Any) -> Any:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    try:
        array = pa.array(cells)
    except (pa.ArrowException, OverflowError):  # Cells of several types.
        array = pa.array([None if cell is None else str(cell) for cell in cells], pa.string())
    return array.cast(pa.string()) if pa.types.is_null(array.type) else array


def _any(mask: Any) -> bool:
    return bool(pc.any(mask).as_py())


def _flags(mask: Any) -> Array:
    return np.asarray(pc.fill_null(mask, False))


class Numbers(NamedTuple):
    values: Array  # float64, with NaN where a cell is missing or is one of the following.
    foreign: Array  # Which cells hold something else than a number.
    ambiguous: Array  # Which could have a decimal mark or a mark for thousands, as 1,234 could.


@dataclass(frozen=True)
class Table:
    """The columns of features of a table, as Arrow arrays."""

    names: Sequence[str]
    columns: Sequence[Any]
    decimal: str | None  # The mark, if the user has named it.
    delimiter: str | None

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        chunks: list[list[Any]],
        decimal: str | None,
        delimiter: str | None,
    ) -> "Table":
        def joined(parts: list[Any]) -> Any:
            if len({part.type for part in parts}) > 1:
                parts = [part.cast(pa.string()) for part in parts]
            pieces = [piece for part in parts for piece in getattr(part, "chunks", [part])]
            return pa.chunked_array(pieces, parts[0].type).combine_chunks()

        return cls(names, list(map(joined, chunks)), decimal, delimiter)

    def __len__(self) -> int:
        return len(self.columns[0])

    def take(self, rows: Sequence[int]) -> "Table":
        columns = [column.take(pa.array(rows)) for column in self.columns]
        return replace(self, columns=columns, decimal=self.decimal or self._mark_in_use)

    def cell(self, place: int, row: int) -> str:
        return str(self.columns[place][row].as_py()).strip()[:50]

    def is_vector(self, place: int) -> bool:
        return hasattr(self.columns[place], "value_lengths")

    def is_categorical(self, place: int) -> bool:
        """Whether its type says so."""
        kind = self.columns[place].type
        return bool(pa.types.is_dictionary(kind) or pa.types.is_boolean(kind))

    def vectors(self, place: int, width: int | None = None) -> tuple[Array, Array]:
        """Returns (n, width), and which rows are no list of that many numbers."""
        column = self.columns[place]
        lengths = np.asarray(pc.fill_null(pc.list_value_length(column), -1))
        width = width or max(int(np.median(lengths)), 1)
        values, fits = np.zeros((len(column), width)), lengths == width
        flat = pc.list_flatten(column.filter(pa.array(fits))).cast(pa.float64())
        values[fits] = flat.to_numpy(zero_copy_only=False).reshape(-1, width)
        return values, ~fits

    def categories(self, place: int) -> tuple[list[str], Array]:
        """Returns the distinct names, with "" for what is missing, and each row's place in them."""
        encoded = pc.dictionary_encode(self._text(place))
        names = [
            folded(label_name(cell) or "").rstrip(".") for cell in encoded.dictionary.to_pylist()
        ]
        return ["" if name in MISSING else name for name in names], np.asarray(encoded.indices)

    def numbers(self, place: int) -> Numbers:
        if place not in self._numbers:
            self._numbers[place] = self._read_numbers(place)
        return self._numbers[place]

    @cached_property
    def _numbers(self) -> dict[int, Numbers]:
        return {}

    def _read_numbers(self, place: int) -> Numbers:
        column, none = self.columns[place], np.zeros(len(self), bool)
        kind = column.type
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            return Numbers(values, none, none)
        text = self._text(place)
        if self.decimal == "." or (self.decimal is None and not self._may_have_commas):
            try:  # As nearly always, it is what a program wrote.
                return Numbers(text.cast(pa.float64()).to_numpy(), none, none)
            except pa.ArrowInvalid:
                pass
        text = self._tidy(text)
        fits = {mark: _flags(pc.match_substring_regex(text, x)) for mark, x in _WRITTEN.items()}
        own = [mark for mark, other in (".,", ",.") if (fits[mark] & ~fits[other]).any()]
        mark = self.decimal or (own[0] if len(own) == 1 else None) or self._mark_in_use
        ambiguous = none
        if mark is None:
            doubtful = "[.,]" if self._may_have_commas else ","
            ambiguous = fits["."] & fits[","] & _flags(pc.match_substring_regex(text, doubtful))
        mark = mark or "."
        readable = (fits[mark] | _flags(pc.match_substring_regex(text, _NOT_FINITE))) & ~ambiguous
        plain = pc.replace_substring(pc.replace_substring(text, ".,"[mark == "."], ""), ",", ".")
        values = pc.if_else(pa.array(readable), plain, None).cast(pa.float64())
        missing = _flags(pc.is_in(pc.utf8_lower(text), pa.array(MISSING)))
        return Numbers(
            values.to_numpy(zero_copy_only=False), ~(readable | missing | ambiguous), ambiguous
        )

    def _text(self, place: int) -> Any:
        column = self.columns[place]
        if pa.types.is_nested(column.type):
            column = pa.array([None if x is None else str(x) for x in column.to_pylist()])
        return pc.fill_null(column.cast(pa.large_string()), "")

    @staticmethod
    def _tidy(text: Any) -> Any:
        text = pc.replace_substring(pc.utf8_trim_whitespace(text), "\u2212", "-")
        for _ in range(2):  # Neighbouring groups share a digit, so a pass takes every other one.
            text = pc.replace_substring_regex(text, _SPACED_THOUSANDS, r"\1\2")
        return text

    def _shows(self, mark: str) -> bool:
        """Whether any cell is a number only if this is the decimal mark."""
        for place, column in enumerate(self.columns):
            is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
            if is_text and _any(found := pc.match_substring(column, mark)):
                text = self._tidy(self._text(place).filter(found))
                own, other = (
                    pc.match_substring_regex(text, _WRITTEN[x]) for x in (mark, ".,"[mark == "."])
                )
                if _any(pc.and_not(own, other)):
                    return True
        return False

    @cached_property
    def _shows_commas(self) -> bool:
        return self._shows(",")

    @property
    def _may_have_commas(self) -> bool:
        """Spreadsheets save with semicolons where the decimal mark is a comma."""
        return self.delimiter == ";" or self._shows_commas

    @cached_property
    def _mark_in_use(self) -> str | None:
        """The table's decimal mark, if its cells show one and not the other."""
        shows_points = self._shows(".")
        return None if shows_points == self._shows_commas else ".,"[self._shows_commas]
