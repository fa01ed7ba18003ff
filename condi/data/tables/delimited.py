"""Files of lines: CSV, TSV and plain text. The csv module splits them."""

import csv
import gzip
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

from condi.data import limits
from condi.data.schema import Schema
from condi.data.tables import sheet
from condi.data.tables.sheet import HEAD, Block, Row, Sheet
from condi.errors import InputError

_DELIMITERS = "\t;|,"  # A comma comes last, since it is also found in numbers and in text.
_ANNOUNCED = re.compile(r'"?sep=(.)"?[,;\s]*')  # A first line that Excel understands.


def _open(path: Path, schema: Schema) -> IO[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    file: IO[str] = opener(path, "rt", encoding=schema.encoding or "utf-8")
    return file


def read_text(path: Path, schema: Schema) -> str:
    """The whole file, with \\n for each kind of line break, and without a byte-order mark."""
    most, parts = limits.most_bytes(path, limits.TEXT_BYTES), []
    try:
        with _open(path, schema) as file:
            while part := file.read(1 << 20):
                parts.append(part)
                if (most := most - len(part) - limits.LINE_BYTES * part.count("\n")) < 0:
                    raise limits.too_large(path, limits.TEXT_BYTES)
    except UnicodeError:
        raise _other_encoding(path, schema) from None
    if "\0" in (text := "".join(parts)):
        raise _other_encoding(path, schema, ", as it has NUL characters")
    return text.removeprefix("\ufeff")


def _other_encoding(path: Path, schema: Schema, why: str = "") -> InputError:
    return InputError(
        f"{path}: is not {schema.encoding or 'UTF-8'} text{why}; name its encoding with "
        "--encoding, such as cp1252 or utf-16"
    )


def split_lines(text: str, path: Path) -> list[str]:
    lines = text.split("\n")
    if len(longest := max(lines, key=len)) > limits.LONGEST_LINE:
        raise InputError(
            f"{path}, line {lines.index(longest) + 1}: is longer than {limits.LONGEST_LINE:,} "
            "characters"
        )
    return lines


def _rows(lines: list[str], delimiter: str, path: Path, quoted: bool = True) -> Iterator[Row]:
    """Blank lines are passed over, and so are a spreadsheet's rows of several empty cells."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    done = 0
    try:
        for cells in reader:
            if any(map(str.strip, cells)) or (len(cells) == 1 and lines[done].strip()):
                yield done + 1, cells
            done = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {done + 1}: cannot be read as CSV ({error}); a cell with a quotation "
            "mark needs quotes around it, and the mark doubled"
        ) from None


def _find_delimiter(lines: list[str], usual: str, path: Path, schema: Schema) -> str:
    """The one that shows the header's names, or else that gives most rows one number of cells."""

    def merit(delimiter: str) -> tuple[bool, float]:
        head: list[Row] = []
        with suppress(InputError):  # Quotes make no sense under a wrong one.
            head.extend(islice(_rows(lines, delimiter, path, delimiter != "\t"), HEAD))
        widths = Counter(len(cells) for _, cells in head if len(cells) > 1)
        named = [cells for _, cells in head if sheet.has_names(cells, schema.header_names())]
        if named and len(named[0]) == 1:  # One column, which any delimiter would give.
            return True, delimiter == usual
        return bool(named), 2 * bool(named) + max(widths.values(), default=0) / max(len(head), 1)

    best = max(_DELIMITERS, key=merit)
    return best if merit(best) > (False, 0.5) else usual


def _has_quoting(lines: list[str], path: Path) -> bool:
    """Of a file with tabs. Some programs put quotes around cells there, as in CSV. Others write
    each cell as it is, and a text may then start with a quotation mark that closes nothing."""
    try:
        spans = [row for row in _rows(lines, "\t", path) if any("\n" in cell for cell in row[1])]
    except InputError:
        return False
    for number, cells in spans:
        if len(cells) == 1:
            raise InputError(
                f"{path}, line {number}: its quotation mark may start a text of several lines or "
                "belong to this one; save the file as .csv or as .txt"
            )
    # If each of those lines is a whole row by itself, the quotes only met by chance.
    return not spans or not all(
        line.count("\t") == len(cells) - 1
        for _, cells in spans
        for line in filter(str.strip, "\t".join(cells).split("\n"))
    )


def _table(lines: list[str], usual: str, path: Path, schema: Schema) -> Sheet:
    first = next((place for place, line in enumerate(lines) if line.strip()), 0)
    if announced := _ANNOUNCED.fullmatch(lines[first]):
        lines[first], delimiter = "", announced[1]
    else:
        delimiter = _find_delimiter(lines, usual, path, schema)
    quoted = delimiter != "\t" or (any('"' in line for line in lines) and _has_quoting(lines, path))
    return sheet.from_rows(
        str(path), "line", _rows(lines, delimiter, path, quoted), schema, delimiter
    )


def read_csv(path: Path, schema: Schema) -> Sheet:
    return _table(split_lines(read_text(path, schema), path), ",", path, schema)


def read_tsv(path: Path, schema: Schema) -> Sheet:
    return _table(split_lines(read_text(path, schema), path), "\t", path, schema)


def read_txt(path: Path, schema: Schema) -> Sheet:
    """One text a line. But a spreadsheet saves a table with tabs under this suffix too."""
    lines = split_lines(read_text(path, schema), path)
    head = [line.split("\t") for line in islice(filter(str.strip, lines), HEAD)]
    names = [schema.header_names(), ["text"]]
    rows = [cells for cells in head if cells[1:]]
    named = any(sheet.has_names(cells, each) for cells in rows for each in names)
    if named or (rows and schema.kind in ("table", "features")):
        return _table(lines, "\t", path, schema)
    numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
    block = Block(numbers, [[lines[number - 1].strip() for number in numbers]], {})
    return Sheet(str(path), "line", [schema.text_column or "text"], [block], is_text=True)
