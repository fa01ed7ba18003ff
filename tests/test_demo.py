"""The demo."""

import re

import pytest
import torch
from click.testing import CliRunner

from condi import cli
from condi.data import digits
from condi.reporting import timing


def test_the_digits_are_split_by_class():
    data = digits.load()
    (train, train_labels), (test, test_labels) = data.train.tensors, data.test.tensors
    assert train_labels.unique().tolist() == test_labels.unique().tolist() == [*range(5)]
    parts = train, test, data.train_outliers, data.test_outliers
    assert [len(part) for part in parts] == [630, 271, 542, 354]
    assert len(torch.cat(parts).unique(dim=0)) == 1797


def test_interleaving_takes_turns():
    calls = []
    seconds = timing.interleave([lambda: calls.append("a"), lambda: calls.append("b")], 2, 0)
    assert "".join(calls) == "aaabbb" * 3
    assert [len(rounds) for rounds in seconds] == [2, 2]


@pytest.mark.slow
def test_the_demo():
    result = CliRunner().invoke(cli.main, ["demo", "--seeds", "1"], catch_exceptions=False)
    assert result.exit_code == 0
    assert "Back end: cpp" in result.output
    assert re.search(r"\(100, 256, 128\) +[\d.]+ ms +[\d.]+ ms +[\d.]+x", result.output)
    rows = re.findall(r"maximum softmax +(\S+) +([\d.]+) +([\d.]+) +([\d.]+)", result.output)
    baseline, conditional = ([float(figure) for figure in row[1:]] for row in rows)
    assert [row[0] for row in rows] == ["Baseline", "Conditional-i"]
    assert conditional[0] > 98
    assert conditional[1] < baseline[1]
    assert conditional[2] > baseline[2] + 2
