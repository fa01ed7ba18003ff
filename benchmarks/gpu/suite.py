"""Runs a part of one back end's tests. After a CUDA fault, a new process takes the rest."""

import json
import re
import time
from collections import Counter
from pathlib import Path

from benchmarks.gpu.processes import ROOT, Process, Result

MOST_FAULTS = 8  # A part is given up then, as each costs the start of a process.
_MOST_FAILURES = 25  # That are kept with their reasons.


def _files(tier: str) -> list[str]:
    if tier == "calls":
        return ["tests/test_gpu.py"]
    takes_one = re.compile(r"def test\w*\([^)]*\b(default_)?backend\b")
    files = sorted(ROOT.glob("tests/test_*.py"))
    return [str(file) for file in files if takes_one.search(file.read_text(encoding="utf-8"))]


def read_log(log: Path) -> dict[str, tuple[str, str]]:
    """Each test's last outcome and its reason. It is "waiting" or "running" before it has one."""
    lines = log.read_text(encoding="utf-8").split("\n")[:-1] if log.exists() else []
    return {test: (outcome, why) for test, outcome, why in map(json.loads, lines)}


def write_log(log: Path, test: str, outcome: str, why: str = "") -> None:
    with log.open("a", encoding="utf-8") as file:
        print(json.dumps([test, outcome, why]), file=file)


def run_tests(
    device: str,
    backend: str,
    deadline: float,
    log: Path,
    tier: str,
    part: int = 0,
    parts: int = 1,
    files: list[str] | None = None,
) -> Result:
    """A second call with the same log goes on where the first was stopped."""
    choice = json.dumps([device, backend, tier, part, parts, str(log)])
    command = "-m", "pytest", "-q", "-p", "benchmarks.gpu.plugin", "-p", "no:cacheprovider"
    command += f"--gpu-check={choice}", "--tb=short", "--continue-on-collection-errors"
    result: Result = {}
    for _ in range(MOST_FAULTS):
        # Other packages' plugins would only take time, or fail.
        process = Process(*command, *(files or _files(tier)), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        status, output = process.wait(deadline)
        outcomes = read_log(log)
        states = {outcome for outcome, _ in outcomes.values()}
        if status is None:
            result["unfinished"] = True
            break
        if not outcomes or status in (2, 3, 4):  # pytest itself failed.
            result["error"] = f"{output[-3000:]}\npytest ended with status {status}"
            break
        for test in (test for test, (outcome, _) in outcomes.items() if outcome == "running"):
            why = f"{output[-1500:]}\nthe process hung, or ended with status {status}"
            write_log(log, test, "failed", why)
        if "waiting" not in states:
            break
        if time.monotonic() > deadline:
            result["unfinished"] = True
            break
    else:
        result["error"] = f"given up after {MOST_FAULTS} faults"
    outcomes = read_log(log)
    result["counts"] = dict(Counter(outcome for outcome, _ in outcomes.values()))
    if failures := [(test, why) for test, (state, why) in outcomes.items() if state == "failed"]:
        result["failures"] = {test: {"error": why} for test, why in failures[:_MOST_FAILURES]}
    return result
