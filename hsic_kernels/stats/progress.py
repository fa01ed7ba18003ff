"""A progress bar on standard error, which appears only on a terminal and only for a long run."""

import sys
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 2.0


class Bar:
    """A context manager that counts work up to `total`, in any unit."""

    def __init__(self, name: str, total: float, wanted: bool) -> None:
        self._name, self._total, self._done = name, total, 0.0
        self._wanted = wanted and sys.stderr is not None and sys.stderr.isatty()
        self._start = monotonic()
        self._shown: Progress | None = None

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            self._shown.stop()

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        if monotonic() - self._start >= QUIET_SECONDS:
            self.show()
        if self._shown:
            self._shown.update(self._shown.task_ids[0], total=self._total, completed=self._done)

    def show(self) -> None:
        """Shows it at once. Until it advances, it only says that work is going on."""
        if self._shown or not self._wanted:
            return
        from rich.console import Console
        from rich.progress import Progress

        self._shown = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._shown.add_task(self._name, total=None)
        self._shown.start()
