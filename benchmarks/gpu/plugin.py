"""pytest's side of suite.py: it chooses a part of one back end's tests, and logs their outcomes.

The tiers are "calls" (tests/test_gpu.py), "sample" (a few cases of every test of the shared suite)
and "rest". Within a tier, every test has its first case before any has its second.
"""

import faulthandler
import json
import os
import random
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path

import pytest

from benchmarks.gpu.device import Device
from benchmarks.gpu.suite import read_log, write_log

SAMPLE = 3  # Cases of each test.
_REHEARSED = 2  # Tests of each part.
_MOST_SECONDS = 240  # For one test, which may have to compile many kernels.


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu-check", type=json.loads)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Part(*config.getoption("gpu_check")))


class Part:
    def __init__(
        self, device: str, backend: str, tier: str, part: int, parts: int, log: str
    ) -> None:
        self.device, self.backend, self.tier, self.log = Device(device), backend, tier, Path(log)
        self.share = slice(part, None, parts)
        self.outcome, self.why = "passed", ""
        self.stderr = os.dup(2)

    def _is_ours(self, item: pytest.Item) -> bool:
        values = item.callspec.params if hasattr(item, "callspec") else {}
        if self.tier == "calls":
            return bool(values.get("name", "auto") == self.backend)
        variant = str(values.get("backend") or values.get("default_backend"))
        return variant.startswith(self.backend if self.device.rehearses else f"{self.backend}-gpu")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        tests, ranks = defaultdict(list), {}
        for item in filter(self._is_ours, items):
            tests[item.nodeid.partition("[")[0]].append(item)
        for test, cases in tests.items():
            random.Random(test).shuffle(cases)
            ranks |= {item: rank for rank, item in enumerate(cases)}
        chosen = sorted(ranks, key=ranks.__getitem__)
        if self.tier != "calls":
            chosen = [x for x in chosen if (ranks[x] < SAMPLE) == (self.tier == "sample")]
        chosen = chosen[self.share][: _REHEARSED if self.device.rehearses else None]
        earlier = read_log(self.log)
        done = {test for test, (state, _) in earlier.items() if state not in ("waiting", "running")}
        items[:] = [item for item in chosen if item.nodeid not in done]
        for item in items:
            write_log(self.log, item.nodeid, "waiting")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            write_log(self.log, report.nodeid, "failed", report.longreprtext[-1500:])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and self.outcome != "failed":
            self.outcome, self.why = report.outcome, report.longreprtext[-1500:]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.outcome, self.why = "passed", ""
        write_log(self.log, item.nodeid, "running")
        faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True, file=self.stderr)
        result = yield
        if not self.device.recover():
            write_log(self.log, item.nodeid, "failed", self.why or "it left the GPU unusable")
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        write_log(self.log, item.nodeid, self.outcome, self.why)
        return result
