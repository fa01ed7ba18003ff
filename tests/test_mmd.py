"""MMD of two samples, against its definition."""

import hard_inputs
import pytest
import torch
from helpers import KERNELS, assert_close, assert_matches_reference, randn

from hsic_kernels import Gaussian, Linear, median_bandwidth, mmd

each_estimator = pytest.mark.parametrize("unbiased", [False, True], ids=["biased", "unbiased"])


@each_estimator
@pytest.mark.parametrize("kernel", ["median", "linear"])
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_hard_inputs(default_backend, case, kernel, unbiased):
    x, _, sigma = hard_inputs.pair(case, 77, 9)
    options = {"kernel": KERNELS[kernel](sigma), "unbiased": unbiased}
    assert_matches_reference("mmd", (x[:46], x[46:]), default_backend, **options)


@each_estimator
@pytest.mark.parametrize(
    "shapes",
    [((2, 3), (90, 3)), ((9,), (7, 1)), ((9,), (7,)), ((2, 9, 1), (7,)), ((1, 9, 2), (3, 7, 2))],
)
def test_shapes(shapes, unbiased):
    x, y = randn(*shapes[0]), 1 + randn(*shapes[1], seed=1)
    assert_matches_reference("mmd", (x, y), "auto", kernel=Gaussian(1.5), unbiased=unbiased)


def test_known_values():
    x, y, near = torch.tensor([0.0, 1.0]), torch.tensor([1.0, 1.0, 0.0]), torch.tensor(-0.5).exp()
    # The samples put 1/2 and 2/3 of their weight on 1.
    assert_close(mmd(x, y, Gaussian(1.0)), 2 * (1 - near) / 36, 1e-6)
    assert_close(mmd(x, y, Gaussian(1.0), unbiased=True), -2 * (1 - near) / 3, 1e-6)
    assert mmd(torch.tensor([[1, 2]]), torch.tensor([[4, 6]]), Linear()) == 25


def test_the_median_rule_pools_the_rows():
    x, y = randn(30, 4), 3 * randn(20, 4, seed=1)
    assert_close(mmd(x, y), mmd(x, y, Gaussian(median_bandwidth(torch.cat([x, y])))), 1e-6)


def test_one_compiled_graph_serves_other_sizes():
    compiled = torch.compile(mmd, fullgraph=True, dynamic=True, backend="aot_eager")
    for n, m in (9, 12), (20, 7):
        x, y = randn(n, 3), randn(m, 3, seed=1)
        assert_close(compiled(x, y, unbiased=True), mmd(x, y, unbiased=True), 1e-6)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((5, 3), (5, 4)), "same number of columns, got 3 and 4"),
        (((5, 3), (1, 3)), "unbiased MMD needs n >= 2 rows, but y has n = 1"),
        (((2, 5, 3), (3, 5, 3)), "equal or 1, got 2 and 3"),
    ],
)
def test_errors(shapes, message):
    with pytest.raises(ValueError, match=message):
        mmd(*map(torch.zeros, shapes), unbiased=True)
