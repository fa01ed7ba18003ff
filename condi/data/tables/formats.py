"""The tables whose cells have types: JSON, xlsx, Parquet and data frames."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from condi.data import limits
from condi.data.schema import Schema, folded
from condi.data.tables import sheet
from condi.data.tables.delimited import read_text, split_lines
from condi.data.tables.sheet import Block, Row, Sheet
from condi.errors import InputError


def _of_records(
    path: Path, unit: str, locations: Sequence[int], records: list[Any], faults: dict[int, str]
) -> Sheet:
    """A record is an object, a list of cells, or one text."""
    names: dict[str, str] = {}  # The first spelling of each.
    rows: list[dict[str, Any]] = []
    for place, record in enumerate(records):
        if isinstance(record, list):
            record = {str(i): cell for i, cell in enumerate(record, 1)}
        elif isinstance(record, str):
            record = {"text": record}
        elif not isinstance(record, dict):
            faults.setdefault(place, "is no JSON object")
            record = {}
        if record.keys() - names.values():
            record = {names.setdefault(folded(key), key): cell for key, cell in record.items()}
        rows.append(record)
    return Sheet(
        str(path), unit, list(names.values()), [Block(locations, _Columns(rows, names), faults)]
    )


class _Columns(Sequence[list[Any]]):
    """The columns of some records. Only those that are asked for are made."""

    def __init__(self, rows: list[dict[str, Any]], names: dict[str, str]) -> None:
        self._rows, self._names = rows, list(names.values())

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, place: Any) -> Any:
        return [row.get(self._names[place]) for row in self._rows]


def _of_lines(text: str, path: Path) -> Sheet:
    numbers, records, faults = [], [], {}
    for number, line in enumerate(split_lines(text, path), 1):
        if line.strip():
            numbers.append(number)
            try:
                records.append(json.loads(line))
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                faults[len(records)] = f"cannot be read as one JSON object ({cause})"
                records.append({})
    return _of_records(path, "line", numbers, records, faults)


def read_json_lines(path: Path, schema: Schema) -> Sheet:
    return _of_lines(read_text(path, schema), path)


def read_json(path: Path, schema: Schema) -> Sheet:
    """An array of records, an object of columns as pandas writes by default, or JSON Lines."""
    if not (text := read_text(path, schema)).strip():
        return _of_lines(text, path)
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _of_lines(text, path)
        raise InputError(f"{path}, line {error.lineno}: is not valid JSON ({error.msg})") from None
    match list(whole.values()) if isinstance(whole, dict) else None:
        case [[dict(), *_] as records]:  # As in {"data": [...]}.
            whole = records
    if isinstance(whole, dict) and all(isinstance(c, dict | list) for c in whole.values()):
        by_row: dict[Any, dict[str, Any]] = {}
        for name, cells in whole.items():
            for key, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
                by_row.setdefault(key, {})[name] = cell
        whole = list(by_row.values())
    if not isinstance(whole, list):
        return _of_records(path, "line", [1], [whole], {})
    return _of_records(path, "row", range(len(whole)), whole, {})


def read_xlsx(path: Path, schema: Schema) -> Sheet:
    from openpyxl import load_workbook

    def rows(page: Any) -> Iterator[Row]:
        page.reset_dimensions()  # The size that a file declares may be wrong, or vast.
        room = limits.most_bytes(path, limits.TEXT_BYTES)
        for number, cells in enumerate(page.iter_rows(values_only=True), 1):
            if (room := room - len(cells) - 1) < 0:  # Empty cells take no room in the file.
                raise limits.too_large(path, limits.TEXT_BYTES)
            if any(map(sheet.is_filled, cells)):
                yield number, cells

    def lacks_header(page: Any) -> bool:
        head = islice(rows(page), sheet.HEAD)
        return not any(sheet.has_names(cells, schema.header_names()) for _, cells in head)

    limits.check_zip(path, limits.TEXT_BYTES)
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles.
        with closing(load_workbook(file, read_only=True, data_only=True)) as book:
            shown = [page for page in book.worksheets if page.sheet_state == "visible"]
            pages = [page for page in shown if next(rows(page), None)]
            pages.sort(key=lacks_header)  # A sheet of notes may come before the data.
            found = list(rows(pages[0])) if pages else []
    if pages[1:]:
        warnings.warn(f"{path}: has {len(pages)} sheets; read {pages[0].title!r}", stacklevel=1)
    return sheet.from_rows(str(path), "row", found, schema)


def read_parquet(path: Path, schema: Schema) -> Sheet:
    from pyarrow import parquet

    def blocks(names: list[str]) -> Iterator[Block]:
        room, done = limits.most_bytes(path, limits.ARRAY_BYTES), 0
        with parquet.ParquetFile(path) as file:
            if 8 * file.metadata.num_rows * len(names) > room:
                raise limits.too_large(path, limits.ARRAY_BYTES)
            for batch in file.iter_batches(batch_size=4096, columns=names):
                if (room := room - batch.nbytes) < 0:
                    raise limits.too_large(path, limits.ARRAY_BYTES)
                yield Block(range(done, done := done + len(batch)), batch.columns, {})

    # pandas stores an index without a name as a column.
    names = [x for x in parquet.read_schema(path).names if not x.startswith("__index_level_")]
    return Sheet(str(path), "row", names, blocks(names))


def read_frame(source: str, frame: Any) -> Sheet:
    import pyarrow as pa

    def cells(column: Any) -> Any:
        try:
            return pa.array(column, from_pandas=True)
        except pa.ArrowException:  # Cells of several types.
            return [None if gap else cell for cell, gap in zip(column, column.isna(), strict=True)]

    if hasattr(frame, "iloc"):  # Only pandas has columns that Arrow cannot hold.
        names, columns = list(map(str, frame.columns)), [cells(x) for _, x in frame.items()]
    else:
        table = pa.table(frame)
        names, columns = table.column_names, table.columns
    return Sheet(source, "row", names, [Block(range(frame.shape[0]), columns, {})])
