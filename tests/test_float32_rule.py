"""The rule for trusting float32, and all else that Python and C++ each spell out."""

import random
import re
from pathlib import Path

import pytest
import torch
from helpers import assert_close, randn, takes_float64

from hsic_kernels import Linear, hsic, reference
from hsic_kernels.backends import BACKENDS, workspace
from hsic_kernels.core import accuracy, bandwidth, fixed_point

SHARED = Path(__file__).parents[1] / "csrc" / "shared"


def constants(header):
    """Those of a header, by their names in Python: kSquarePerRow is SQUARE_PER_ROW."""
    text = (SHARED / header).read_text(encoding="utf-8")
    return {
        re.sub(r"\B([A-Z])", r"_\1", name).upper(): (
            float.fromhex(number) if number.startswith("0x") else float(number)
        )
        for name, number in re.findall(
            r"^ *(?:static )?constexpr \w+ k(\w+) = ([^;,]+);", text, re.MULTILINE
        )
    }


def test_the_constants_agree():
    limits = {name.upper(): value for name, value in accuracy.FLOAT32._asdict().items()}
    assert constants("accuracy.h") == limits | {"ROWS_PER_TIE": accuracy.ROWS_PER_TIE}
    assert constants("digits.h") == {"DIGIT_BITS": fixed_point.DIGIT_BITS}
    sizes = {"MOST_ROWS": bandwidth.MOST_ROWS, "TIE": bandwidth.TIE}
    assert constants("problem.h") == sizes | {"ALIGNMENT": workspace.ALIGNMENT}


@pytest.mark.parametrize("cka", [False, True])
def test_cpp_and_python_give_the_same_verdicts(cka):
    generator, rows = random.Random(0), []

    def draw(low, high):
        return (
            generator.choice([0, torch.nan])
            if generator.random() < 0.01
            else 10 ** generator.uniform(low, high)
        )

    for _ in range(5000):
        n, whole = draw(0.5, 5), [draw(-52, 52) if generator.random() < 0.3 else 1.0 for _ in "xy"]
        centred = [w * draw(-5.5, 0) ** generator.choice([0.1, 1]) for w in whole]
        size, cross = (
            (whole[0] * whole[1]) ** 0.5 * draw(-7, 0),
            (centred[0] * centred[1]) ** 0.5 * (1 - draw(-6, 0)),
        )
        rows.append(
            [n, size, cross, *centred, *whole, size**2 * draw(-2, 7), draw(0, 1), draw(0, 1)]
        )
    moments = accuracy.Moments(*torch.tensor(rows, dtype=torch.float64).T)
    expected = torch.stack(accuracy.judge(moments, accuracy.FLOAT32, cka), 1)
    found = torch.tensor([BACKENDS["cpp"].library.judge(row, cka) for row in rows])
    assert torch.equal(found.bool(), expected)
    assert len(expected.unique(dim=0)) == (3 if cka else 4)


def test_two_wild_rows_that_cancel(backend):
    # Few entries are large, so only the sum of the squared terms shows what is lost.
    x, y = randn(2, 240, 1)
    x[:2, 0], y[:2, 0] = torch.tensor([3001.7, -3001.7]), torch.tensor([2503.3, 2503.3 * 0.89])
    assert_close(hsic(x, y, Linear(), backend=backend), reference.hsic(x, y, Linear()), 1e-5)


@pytest.mark.parametrize(("rest", "expected"), [(1, False), (1e-4, True)])
def test_every_fused_back_end_draws_the_line_alike(default_backend, rest, expected):
    x, y = randn(2, 100)
    x = x - x.mean()
    y = y - (x @ y / (x @ x) - rest) * x
    assert takes_float64("paired", x, y, Linear(), default_backend) == (
        expected and default_backend != "torch"
    )
