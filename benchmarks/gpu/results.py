"""The file of results. It is written after every job, and a later run adds to it."""

import json
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.gpu.plans import Job
from benchmarks.gpu.processes import ROOT, Result

FOLDER = ROOT / "benchmarks" / "results"


def path_for(card: str) -> Path:
    return FOLDER / f"{re.sub(r'[^a-z0-9]+', '-', card.lower()).strip('-')}.json"


def errors(result: Any, where: str = "") -> Iterator[tuple[str, str]]:
    """Each error in a result, at any depth, with the key that it is under."""
    if isinstance(result, dict):
        if "error" in result:
            yield where, result["error"]
        for key, value in result.items():
            yield from errors(value, key)


def has_error(result: Any) -> bool:
    return any(errors(result))


class Results:
    """`runs` has the card and the versions of each run. `records` has each job's newest result,
    under the job's name, and with the number of its run."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        stored = json.loads(path.read_bytes()) if path.exists() else {"runs": [], "records": {}}
        self.runs: list[Result] = stored["runs"]
        self.records: dict[str, Result] = stored["records"]

    def begin(self, run: Result) -> None:
        if self.runs and self.runs[0]["card"] != run["card"]:
            raise ValueError(f"{self.path} has the results of another card, {self.runs[0]['card']}")
        self.runs.append(run)
        self.save()

    def get(self, job: Job) -> Result:
        return self.records.get(str(job), {})

    def is_current(self, job: Job) -> bool:
        """Whether it has a result from the code of the newest run."""
        record = self.get(job)
        return bool(record) and self.runs[record["run"]]["source"] == self.runs[-1]["source"]

    def is_done(self, job: Job) -> bool:
        record = self.get(job)
        left = has_error(record) or "unfinished" in record or "not run" in record
        return self.is_current(job) and not left

    def add(self, job: Job, result: Result) -> None:
        with self._lock:
            self.records[str(job)] = {"run": len(self.runs) - 1} | result
        self.save()

    def save(self, **summary: Any) -> None:
        with self._lock:
            text = json.dumps({"runs": self.runs, **summary, "records": self.records}, indent=1)
            partial = self.path.with_name(f".{self.path.name}.partial")
            partial.write_text(text + "\n", encoding="utf-8")
            partial.replace(self.path)
