"""Limits that keep a small file from taking all the memory. Real data is far inside them."""

import zipfile
from pathlib import Path

from condi.errors import InputError

LONGEST_LINE = 10_000_000  # Characters.
# A compressed file may expand to so many times its size. Text and numbers come to about 10.
RATIO = 100
# And whatever its size, to so many bytes. Text takes many times that once it is split into rows.
TEXT_BYTES, ARRAY_BYTES = 64 << 20, 1 << 30
LINE_BYTES = 64  # What a line of text counts for besides its characters, since a row takes memory.


def most_bytes(path: Path, least: int) -> int:
    return max(RATIO * path.stat().st_size, least)


def too_large(path: Path, least: int) -> InputError:
    return InputError(
        f"{path}: expands to more than {least >> 20} MiB and {RATIO} times its size; "
        "save it uncompressed"
    )


def check_zip(path: Path, least: int) -> None:
    """By the sizes in the archive's directory. A reader stops there, whatever the data says."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > most_bytes(path, least):
            raise too_large(path, least)
