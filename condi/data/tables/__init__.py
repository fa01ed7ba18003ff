"""Reads tables: delimited text, JSON, Parquet, xlsx and data frames, and plain lines of text.

Each format gives a header and blocks of rows (`sheet.py`). `select.py` takes from them either a
column of text or the columns of features, and `cells.py` says what a feature's cells mean.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from condi.data.samples import Samples
from condi.data.schema import Schema
from condi.data.tables import delimited, formats, select
from condi.data.tables.sheet import Sheet
from condi.errors import reading

_TEXT: dict[str, Callable[[Path, Schema], Sheet]] = {
    ".csv": delimited.read_csv,
    ".tsv": delimited.read_tsv,
    ".txt": delimited.read_txt,
    ".json": formats.read_json,
    ".jsonl": formats.read_json_lines,
    ".ndjson": formats.read_json_lines,
}
READERS = _TEXT | {".parquet": formats.read_parquet, ".xlsx": formats.read_xlsx}


def suffix(path: Path) -> str:
    """The suffix that tells the format: ".jsonl" for both a.jsonl and a.jsonl.gz."""
    inner = Path(path.name.lower().removesuffix(".gz")).suffix
    return inner if inner in _TEXT else path.suffix.lower()


def read(path: Path, schema: Schema) -> Samples:
    kind = suffix(path)
    with reading(path, "text" if kind in _TEXT else f"a {kind} file"):
        return select.samples_of(READERS[kind](path, schema), schema)


def is_frame(x: Any) -> bool:
    """Whether it is a data frame of pandas or Polars, or an Arrow table."""
    return hasattr(x, "columns") and hasattr(x, "shape")


def from_frame(source: str, frame: Any, schema: Schema) -> Samples:
    with reading(source, "a table"):
        return select.samples_of(formats.read_frame(source, frame), schema)
