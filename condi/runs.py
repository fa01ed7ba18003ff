"""Reads and writes a run's folder.

The checkpoint is a single file that is replaced atomically, so its parts are always from the same
step. While a new run is to replace an old one, it has a checkpoint of its own beside that.
"""

import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from condi import outputs
from condi.errors import InputError, reading

# The version of the checkpoint's contents. Format 2 added to them. A new field of the preprocessing
# or the detector has a default that does what format 1 did, and `_load` fills in the new settings.
FORMAT = 2
CHECKPOINT, REPLACEMENT = "checkpoint.pt", "replacement.pt"
METRICS, REPORT = "metrics.json", "report.html"
Checkpoint = dict[str, Any]


def _load(path: Path, mmap: bool) -> Checkpoint:
    with reading(path, "a checkpoint"):
        # torch.load looks at no checksum, and would take damaged weights as they are.
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise InputError(f"{path}: is damaged, as {damaged} fails its checksum")
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    version = state.get("condi_format") if isinstance(state, dict) else None
    if version is None:
        raise InputError(f"{path}: was not written by condi")
    if version not in range(1, FORMAT + 1):
        raise InputError(f"{path}: has format {version}; upgrade hsic-kernels to read it")
    if version == 1:
        state["settings"] |= {"plain_holdout": True, "match_lengths": False}
    return dict(state)


@contextmanager
def _with_checksums() -> Iterator[None]:
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


class Run:
    """The folder of one training run. Constructing this does not touch the disk."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.checkpoint = self.folder / CHECKPOINT
        self._replacement = self.folder / REPLACEMENT
        self.in_training = self.checkpoint  # Where `save` writes, once the folder is locked.

    def load(self, mmap: bool = False) -> Checkpoint:
        """Reads the checkpoint onto the CPU, and checks its checksums and its format.

        With `mmap`, a detector does not hold the loss's queues in memory.
        """
        if not self.checkpoint.exists():
            raise InputError(f"{self.folder}: is not a run, as it has no {CHECKPOINT}")
        return _load(self.checkpoint, mmap)

    def load_to_resume(self) -> Checkpoint | None:
        """The checkpoint of the run that was started last, if there is one."""
        found = [path for path in (self._replacement, self.checkpoint) if path.exists()]
        return _load(found[0], False) if found else None

    def save(self, state: Checkpoint) -> None:
        with outputs.writing(self.in_training) as file, _with_checksums():
            torch.save(state | {"condi_format": FORMAT}, file)

    def finish(self) -> None:
        """Puts a run that has been saved as finished in the place of the one that it replaces."""
        if self.in_training != self.checkpoint:
            # Results of an earlier evaluation would no longer describe this model.
            outputs.remove_own(self.folder / METRICS, outputs.METRICS)
            outputs.remove_own(self.folder / REPORT, outputs.REPORT)
            shutil.move(self.in_training, os.path.realpath(self.checkpoint))
            self.in_training = self.checkpoint

    def check_can_start(self, resume: bool, overwrite: bool) -> None:
        """Raises an InputError if training here would replace a run without being told to."""
        if resume and overwrite:
            raise InputError("choose either to resume or to overwrite")
        if (self.checkpoint.exists() or self._replacement.exists()) and not (resume or overwrite):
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
                FileLock(self.folder / ".condi.lock").acquire(timeout=0)
                if is_writer
                else nullcontext()
            )
        except Timeout:
            raise InputError(f"{self.folder}: another process is training in it") from None
        except OSError as error:
            raise InputError(f"{self.folder}: cannot be written ({error.strerror})") from error
        with lock:
            self.check_can_start(resume, overwrite)
            if self._replacement.exists() or (overwrite and self.checkpoint.exists()):
                self.in_training = self._replacement
            yield self.load_to_resume() if resume else None
