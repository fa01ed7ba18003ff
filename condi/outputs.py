"""The one rule for everything that condi writes, and the way that it is written.

condi replaces only what it can tell that it wrote, unless it is asked to, and never an input.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from condi.errors import InputError

SCORE_COLUMNS = "input", "predicted_class", "ood_score", "is_ood"
_REPORT_OPENING = (
    b'<!doctype html> <html lang="en"> <head> <meta charset="utf-8"> '
    b'<meta name="viewport" content="width=device-width, initial-scale=1"> <title>condi: '
)


class Kind(NamedTuple):
    """A kind of file that condi writes."""

    name: str
    is_it: Callable[[IO[bytes]], bool]

    def wrote(self, path: Path) -> bool:
        try:
            with path.open("rb") as file:
                return self.is_it(file)
        except (OSError, ValueError, RecursionError):
            return False


def _is_scores(file: IO[bytes]) -> bool:
    header = ",".join(SCORE_COLUMNS) + r"(,p_value(,id)?(,error)?)?\r?\n?"
    return bool(re.fullmatch(header.encode(), file.readline(100)))


def _is_metrics(file: IO[bytes]) -> bool:
    found = json.loads(file.read(1 << 26))
    return isinstance(found, dict) and {"convention", "paper_score", "metrics"} <= found.keys()


SCORES = Kind("scores", _is_scores)
METRICS = Kind("condi's metrics", _is_metrics)
REPORT = Kind(
    "condi's report", lambda f: b" ".join(f.read(999).split()).startswith(_REPORT_OPENING)
)


def _descriptor(path: Path) -> int | None:
    """1 or 2, if this process's own output goes there."""
    for descriptor in 1, 2:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device, or where this process's own output goes."""
    return bool(_descriptor(path)) or (path.exists() and not (path.is_file() or path.is_dir()))


def check(path: Path, kind: Kind, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Raises an InputError unless this kind of output may be written there.

    An input that is a folder stands for all that is in it, apart from earlier output.
    """
    if path.is_dir():
        raise InputError(f"{path}: cannot be written (it is a folder)")
    if not path.is_file():
        return
    is_own, places = kind.wrote(path), (path.resolve(), path.parent.resolve() / path.name)
    for source in filter(Path.exists, inputs):
        inside = any(place.is_relative_to(source.resolve()) for place in places)
        if path.samefile(source) or (inside and not is_own and path.stat().st_size):
            raise InputError(f"{path}: is an input, and is never replaced")
    if not (is_own or overwrite or is_stream(path) or path.stat().st_size == 0):
        raise InputError(
            f"{path}: holds something other than {kind.name}; pass --overwrite to replace it"
        )


def remove_own(path: Path, kind: Kind) -> None:
    if path.is_file() and kind.wrote(path):
        path.unlink()


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a temporary file that replaces `path` once it is complete and on the disk.

    A symbolic link is written through, a file keeps its permissions, and a stream is added to.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.partial")
    try:
        if is_stream(path):
            # Opened anew, a file would not move the position at which later output goes.
            own = _descriptor(path)
            with open(os.dup(own) if own else path, "ab") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # Left by a process that was killed.
        try:
            with partial.open("xb") as file:
                if target.is_file():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # torch.save raises the latter for a full disk.
        cause = getattr(error, "strerror", None) or str(error.__context__ or error).split("\n")[0]
        raise InputError(f"{path}: cannot be written ({cause})") from error


def write_text(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))  # A file's name may be any bytes.
