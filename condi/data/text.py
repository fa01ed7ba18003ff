"""Reads text: JSON Lines, CSV, or one sample a line, each gzipped or not."""

import csv
import gzip
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from condi.data.samples import Samples, label_name
from condi.errors import InputError, reading

Record = tuple[int, str, object]  # The line's number, the text and the label.
# Lines that a spreadsheet may put above the header: "sep=;", or a row of empty cells.
_CSV_PREAMBLE = re.compile(r"(sep=)?[,;\s]*")


def _non_blank_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _read_lines(lines: Iterable[str], path: Path) -> Iterator[Record]:
    return ((number, line.strip(), None) for number, line in _non_blank_lines(lines))


def _read_json_lines(lines: Iterable[str], path: Path) -> Iterator[Record]:
    for number, line in _non_blank_lines(lines):
        with reading(f"{path}, line {number}", "one JSON object"):
            record = json.loads(line)
        fields = (
            {_field_name(key): record[key] for key in record} if isinstance(record, dict) else {}
        )
        if not isinstance(fields.get("text"), str):
            raise InputError(f'{path}, line {number}: needs an object with a string as its "text"')
        if isinstance(fields.get("label"), list | dict):
            raise InputError(f'{path}, line {number}: its "label" must be one name or number')
        yield number, fields["text"], fields.get("label")


def _field_name(name: str) -> str:
    return name.strip().casefold()


def _read_csv(lines: Iterable[str], path: Path) -> Iterator[Record]:
    """Reads a table, with whichever delimiter gives its header a column "text"."""
    lines = iter(lines)
    first, header = next(
        (x for x in _non_blank_lines(lines) if not _CSV_PREAMBLE.fullmatch(x[1])), (0, "")
    )
    if not first:
        return
    for delimiter in ",;\t":
        names = list(
            map(_field_name, next(csv.reader([header], delimiter=delimiter, skipinitialspace=True)))
        )
        if "text" in names:
            break
    else:
        raise InputError(f'{path}, line {first}: needs a header with a column "text"')
    for name in "text", "label":
        if names.count(name) > 1:
            raise InputError(f'{path}, line {first}: has two columns "{name}"')
    csv.field_size_limit(2**31 - 1)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        number = first + rows.line_num + 1
        with reading(f"{path}, line {number}", "CSV"):
            row = next(rows, None)
        if row is None:
            return
        if not "".join(row).strip():
            continue
        if names[1:] and list(map(_field_name, row)) == names:
            raise InputError(f"{path}, line {number}: repeats the header")
        if "".join(row[len(names) :]).strip() or len(row) <= names.index("text"):
            raise InputError(
                f"{path}, line {number}: has {len(row)} fields where the header has {len(names)}; "
                f"text with a {delimiter!r} needs quotes"
            )
        fields = dict(zip(names, row, strict=False))
        yield number, fields["text"], fields.get("label")


READERS = {".txt": _read_lines, ".csv": _read_csv, ".tsv": _read_csv}
READERS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json_lines)


def suffix(path: Path) -> str:
    """The suffix that tells the format: ".jsonl" for both a.jsonl and a.jsonl.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(path: Path) -> Samples:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path, "text"), opener(path, "rt", encoding="utf-8-sig") as lines:
        records = list(READERS[suffix(path)](lines, path))
    if any("\0" in text for _, text, _ in records):
        raise InputError(f"{path}: has NUL characters; save it as UTF-8")
    if records and not any(text.strip() for _, text, _ in records):
        raise InputError(f"{path}: all its texts are empty")
    labels = [label_name(label) for *_, label in records]
    texts, locations = [text for _, text, _ in records], [number for number, *_ in records]
    return Samples(str(path), "text", texts, labels if any(labels) else None, locations)
