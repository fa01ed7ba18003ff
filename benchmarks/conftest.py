"""Prints each benchmark's result beside its target, with the machine that it ran on."""

from collections.abc import Callable

import pytest
import torch

from hsic_kernels import describe_backend

_LINES = pytest.StashKey[list[str]]()


@pytest.fixture
def report(request: pytest.FixtureRequest) -> Callable[[str], None]:
    return request.config.stash.setdefault(_LINES, []).append


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    terminalreporter.section(f"{describe_backend()}, torch {torch.__version__}")
    for line in config.stash.get(_LINES, []):
        terminalreporter.line(line)
