"""Shows the progress of a pass over the data, with the time left, on standard error."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")


def track(items: Iterable[T], name: str, total: int) -> Iterator[T]:
    """Yields the items, and shows a progress bar meanwhile."""
    with ProgressBar(name, 0, total, True) as bar:
        for item in items:
            yield item
            bar.step()


class ProgressBar:
    """A context manager that counts steps from `done` to `total`.

    The bar is drawn only on a terminal, but the lines from `epoch` also go to a log file. Neither
    appears unless `shown`.
    """

    def __init__(self, name: str, done: int, total: int, shown: bool) -> None:
        console = Console(stderr=True, quiet=not shown, highlight=False, markup=False)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        self._bar = Progress(
            *columns, console=console, transient=True, disable=not (shown and console.is_terminal)
        )
        self._task = self._bar.add_task(escape(name), total=total, completed=done)
        self._left, self._done, self._start = total - done, 0, monotonic()

    def __enter__(self) -> "ProgressBar":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def step(self) -> None:
        self._left, self._done = self._left - 1, self._done + 1
        self._bar.advance(self._task)

    def epoch(self, number: int, epochs: int, record: dict[str, float]) -> None:
        """Prints a line with a finished epoch's losses and accuracies, and the time left."""
        left = timedelta(seconds=round((monotonic() - self._start) / self._done * self._left))
        summary = ", ".join(
            f"{name.replace('_', ' ')} {value:.3g}" for name, value in record.items()
        )
        self._bar.console.print(f"Epoch {number}/{epochs}: {summary}. {left} left.", soft_wrap=True)
