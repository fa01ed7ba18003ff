"""Runs Python in other processes, so that a fault or a hang on the GPU costs only one job."""

import atexit
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
Result = dict[str, Any]

_RUNNING: set["Process"] = set()


@atexit.register
def _stop_all() -> None:
    for process in list(_RUNNING):
        process.stop()


class Process:
    """Python, `under` a tool if one is given. What it prints is logged, unless that is `piped`."""

    def __init__(
        self,
        *arguments: str,
        under: Sequence[str] = (),
        folder: Path = ROOT,
        piped: bool = False,
        **variables: str,
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  It is closed by stop().
        self.child = subprocess.Popen(
            [*under, sys.executable, *arguments],
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else self._log,
            stderr=self._log,
            start_new_session=True,
        )
        _RUNNING.add(self)

    def stop(self) -> str:
        """Ends it and its children, and returns the log."""
        _RUNNING.discard(self)
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver stays.
            self.child.communicate(timeout=5)
        with self._log:
            self._log.seek(0)
            return self._log.read().decode(errors="replace")

    def wait(self, deadline: float) -> tuple[int | None, str]:
        """Returns its status, or None if it had to be stopped, and the log."""
        try:
            status = self.child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
        return status, self.stop()


class Workers:
    """Processes that run worker.py. Each serves one name, such as a back end's, and no other."""

    def __init__(self, device: str) -> None:
        self._device, self._lock = device, threading.Lock()
        self._idle: dict[str, list[Process]] = defaultdict(list)

    def _start(self) -> Process:
        return Process("-m", "benchmarks.gpu.worker", self._device, piped=True)

    def prepare(self, name: str) -> None:
        """Starts one ahead of its first job, so that its imports overlap with other work."""
        with self._lock:
            if not self._idle[name]:
                self._idle[name].append(self._start())

    def ask(self, name: str, request: Sequence[Any], deadline: float) -> Result | None:
        """Returns None if there is no answer by the deadline."""
        with self._lock:
            worker = self._idle[name].pop() if self._idle[name] else self._start()
        requests, answers = worker.child.stdin, worker.child.stdout
        assert requests
        assert answers
        with suppress(BrokenPipeError):  # The missing answer tells of that.
            os.write(requests.fileno(), json.dumps(request).encode() + b"\n")
        if not select.select([answers], [], [], max(deadline - time.monotonic(), 0))[0]:
            worker.stop()
            return None
        if not (line := answers.readline()).endswith(b"\n"):
            status, log = worker.wait(time.monotonic() + 5)
            return {"error": f"{log[-3000:]}\nthe process ended with status {status}".strip()}
        result, usable = json.loads(line)
        if usable:
            with self._lock:
                self._idle[name].append(worker)
        else:
            worker.stop()
        return dict(result)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                for worker in self._idle.popitem()[1]:
                    worker.stop()
