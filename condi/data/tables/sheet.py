"""`Sheet`, which every format gives, and the search for a header among rows of cells."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from condi.data.schema import Schema, folded

Row = tuple[int, Sequence[Any]]  # Its line or row number, and its cells.
HEAD = 50  # Rows among which the header is looked for.
_BLOCK_ROWS = 400  # So few die young, before Python's garbage collector looks at them.
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)


class Block(NamedTuple):
    """Some rows of a table."""

    locations: Sequence[int]
    columns: Sequence[Any]  # Each is a sequence of cells, or an Arrow array.
    faults: dict[int, str]  # Why a row cannot be used, by its place in the block.


class Sheet(NamedTuple):
    source: str
    unit: str  # What its locations count: "line" or "row".
    names: Sequence[str]
    blocks: Iterable[Block]
    delimiter: str | None = None
    is_text: bool = False  # Whether it can be nothing else.


def is_filled(cell: Any) -> bool:
    return cell is not None and (not isinstance(cell, str) or bool(cell.strip()))


def _width(cells: Sequence[Any]) -> int:
    """Without the empty cells at its end."""
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if is_filled(cell)), 0)


def _names(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells[: _width(cells)]]


def has_names(cells: Sequence[Any], names: Iterable[str]) -> bool:
    return set(map(folded, names)) <= set(map(folded, _names(cells)))


def _is_data(cells: Sequence[Any]) -> bool:
    """Whether at least half its cells are numbers, other than the 0, 1, ... that pandas writes."""
    filled = list(filter(None, _names(cells)))
    numbers = list(filter(_NUMBER.fullmatch, filled))
    counts = len(numbers) > 1 and numbers == [str(i) for i in range(len(numbers))]
    return 2 * len(numbers) >= max(len(filled), 1) and not counts


def find_header(head: Sequence[Row], schema: Schema) -> tuple[int, list[str] | None]:
    """Returns the place of the first row of data, and the names above it, if there are any.

    The header is the first row with the names that are looked for, or else the first that is as
    wide as the table. What comes before it is a title.
    """
    wanted = schema.header_names()
    if not all(name.isdecimal() for name in wanted):  # Those could be a row of data.
        for place, (_, cells) in enumerate(head):
            if has_names(cells, wanted):
                return place + 1, _names(cells)
    widths = Counter(_width(cells) for _, cells in head)
    width = max(widths, key=lambda w: (widths[w], w))
    for place, (_, cells) in enumerate(head):
        # The first column may be an index without a name.
        if len(cells) >= width and all(map(is_filled, cells[min(1, width - 1) : width])):
            if not _is_data(cells) or has_names(cells, ["label"]):
                return place + 1, _names(cells)
            break
    return next((place for place, (_, cells) in enumerate(head) if _is_data(cells)), 0), None


def from_rows(
    source: str, unit: str, rows: Iterable[Row], schema: Schema, delimiter: str | None = None
) -> Sheet:
    """For rows among which there may be a title and a header, but no blank one."""
    rows = iter(rows)
    if not (head := list(islice(rows, HEAD))):
        return Sheet(source, unit, [], [])
    start, names = find_header(head, schema)
    if names is None:
        names = [str(i + 1) for i in range(max(_width(cells) for _, cells in head[start:]))]
        if schema.kind is None:
            message = f"{source}: has no header, so its columns are called 1 to {len(names)}"
            warnings.warn(message, stacklevel=1)
    blocks = _blocks(chain(head[start:], rows), names, delimiter)
    return Sheet(source, unit, names, blocks, delimiter)


def _repeats(header: list[str], cells: Sequence[Any]) -> bool:
    """As where files were joined. A glance at one cell spares most rows the whole comparison."""
    alike = len(header) > 1 and str(cells[-1]).strip().casefold() == header[-1]
    return alike and not header[-1].isdecimal() and list(map(folded, _names(cells))) == header


def _blocks(rows: Iterator[Row], names: list[str], delimiter: str | None) -> Iterator[Block]:
    width, header = len(names), list(map(folded, names))
    while some := list(islice(rows, _BLOCK_ROWS)):
        lines, faults = [cells for _, cells in some], {}
        for place, cells in enumerate(lines):
            if len(cells) != width:
                if _width(cells) > width:
                    faults[place] = f"has {_width(cells)} fields where the header has {width}" + (
                        f"; text with a {delimiter!r} needs quotes" if delimiter else ""
                    )
                # A spreadsheet leaves out the empty cells at the end of a row.
                lines[place] = cells = [*cells[:width], *[None] * (width - len(cells))]
            if _repeats(header, cells):
                faults[place] = "repeats the header"
        yield Block([number for number, _ in some], list(zip(*lines, strict=True)), faults)
