"""Reads and writes a run's folder.

The checkpoint is a single file that is replaced atomically, so its parts are always from the same
step.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock, Timeout

from condi.errors import InputError, reading

FORMAT = 1  # The version of the checkpoint's contents. A change needs a migration in Run.load.
CHECKPOINT, METRICS, REPORT = "checkpoint.pt", "metrics.json", "report.html"
Checkpoint = dict[str, Any]


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yields a temporary file that replaces `path` once it is complete and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save raises the latter for a full disk.
        cause = getattr(error, "strerror", None) or str(error.__context__ or error).split("\n")[0]
        raise InputError(f"{path}: cannot be written ({cause})") from error
    finally:
        if partial.is_file():
            partial.unlink()


class Run:
    """The folder of one training run. Constructing this does not touch the disk."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.checkpoint = self.folder / CHECKPOINT

    def load(self, mmap: bool = False) -> Checkpoint:
        """Reads the checkpoint onto the CPU, and checks its format.

        With `mmap`, tensors are read only when used, so a detector never reads the loss's queues.
        """
        if not self.checkpoint.exists():
            raise InputError(f"{self.folder}: is not a run, as it has no {CHECKPOINT}")
        with reading(self.checkpoint, "a checkpoint"):
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True, mmap=mmap)
        version = state.get("condi_format") if isinstance(state, dict) else None
        if version is None:
            raise InputError(f"{self.checkpoint}: was not written by condi")
        if version != FORMAT:
            raise InputError(
                f"{self.checkpoint}: has format {version}; upgrade hsic-kernels to read it"
            )
        return dict(state)

    def save(self, state: Checkpoint) -> None:
        """Replaces the checkpoint, and deletes the metrics and the report of the one before."""
        with atomic_write(self.checkpoint) as file:
            torch.save({"condi_format": FORMAT} | state, file)
            # Results of an earlier evaluation would no longer describe this model.
            for name in (METRICS, REPORT) if self.checkpoint.exists() else ():
                (self.folder / name).unlink(missing_ok=True)

    def check_can_start(self, resume: bool, overwrite: bool) -> None:
        """Raises an InputError if training here would replace a run without being told to."""
        if resume and overwrite:
            raise InputError("choose either to resume or to overwrite")
        if self.checkpoint.exists() and not (resume or overwrite):
            raise InputError(f"{self.folder}: holds a run already; pass --resume or --overwrite")

    @contextmanager
    def lock_for_training(
        self, resume: bool, overwrite: bool, is_writer: bool
    ) -> Iterator[Checkpoint | None]:
        """Keeps other trainers out of the folder, and yields the checkpoint to resume from, if any.

        Of several processes that train together, only the one that `is_writer` takes the lock.
        """
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (
                FileLock(self.folder / ".lock").acquire(timeout=0) if is_writer else nullcontext()
            )
        except Timeout:
            raise InputError(f"{self.folder}: another process is training in it") from None
        except OSError as error:
            raise InputError(f"{self.folder}: cannot be written ({error.strerror})") from error
        with lock:
            self.check_can_start(resume, overwrite)
            yield self.load() if resume and self.checkpoint.exists() else None
