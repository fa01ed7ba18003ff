"""The options of `python -m benchmarks`, and a summary with the machine that it ran on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from hsic_kernels import describe_backend
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.native.cpu import CppBackend

_LINES = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.addoption("--rounds", type=int, default=7)
    parser.addoption("--wide", action="store_true")
    parser.addoption("--features", type=Path)
    parser.addoption("--avx2", action="store_true")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("avx2"):
        BACKENDS["cpp"] = CppBackend("avx2")


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> torch.device:
    return torch.device(pytestconfig.getoption("device"))


@pytest.fixture(scope="session")
def rounds(pytestconfig: pytest.Config) -> int:
    return pytestconfig.getoption("rounds")


@pytest.fixture
def report(request: pytest.FixtureRequest) -> Callable[[str], None]:
    return request.config.stash.setdefault(_LINES, []).append


def _software(config: pytest.Config) -> str:
    return f"{describe_backend(device=config.getoption('device'))}, torch {torch.__version__}"


def pytest_benchmark_update_machine_info(config: pytest.Config, machine_info: Any) -> None:
    device, cpu = torch.device(config.getoption("device")), machine_info["cpu"]
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = cpu.get("brand_raw", machine_info["machine"])
    machine_info["summary"] = f"{name}, {_software(config)}"


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if lines := config.stash.get(_LINES, []):
        terminalreporter.section(_software(config))
        terminalreporter.line("\n".join(lines))
