"""Values that come from outside this project, and faults that users report in other HSIC code."""

import pytest
import torch
from helpers import assert_close, assert_matches_reference, randn
from sklearn import datasets

from hsic_kernels import IMQ, Gaussian, Linear, cka, hsic, pairwise_cka, reference

# Returned in float64, on scikit-learn's data sets, by OODHSIC/conditional-i at 80217c1 and, for
# the bandwidths other than 4, by hyppo 0.5.2's dHsic times n² / (n - 1)².
# Data set, rows, columns of x, columns of y, kernel, unbiased, value.
PEER_VALUES = [
    ("iris", 150, (0, 2), (2, 4), Gaussian(1.0999999999999996), False, 0.06857724116028066),
    ("wine", 178, (0, 6), (6, 13), Gaussian(13.658235610795415), False, 0.004673460820905124),
    ("iris", 50, (1, 2), (2, 3), Gaussian(0.3999999999999999), False, 0.0010935882772312227),
    ("iris", 150, (0, 2), (2, 4), Gaussian(4), False, 0.005146522122118313),
    ("iris", 150, (0, 2), (2, 4), Gaussian(4), True, 0.005095600719074227),
    ("iris", 150, (0, 2), (2, 4), Linear(), False, 2.0138847233648174),
    ("iris", 150, (0, 2), (2, 4), Gaussian(), False, 0.0628288878267631),
    ("wine", 178, (0, 6), (6, 13), Gaussian(4), False, 0.005380065992402807),
    ("wine", 178, (0, 6), (6, 13), Gaussian(4), True, 0.00048697509440434773),
    ("wine", 178, (0, 6), (6, 13), Linear(), False, 3386337.119463435),
    ("wine", 178, (0, 6), (6, 13), Gaussian(), False, 0.01694553806775527),
    ("iris", 50, (1, 2), (2, 3), Gaussian(4), False, 5.206305539384711e-07),
    ("iris", 50, (1, 2), (2, 3), Gaussian(4), True, 2.4910551951832083e-07),
    ("iris", 50, (1, 2), (2, 3), Linear(), False, 0.00013684224906295518),
    ("iris", 50, (1, 2), (2, 3), Gaussian(), False, 0.0020655729851710575),
]
# Gaussian CKA: unbiased from hyppo 0.5.2's Hsic, and biased from ckatorch 1.0.3's cka_base.
# Data set, rows, columns of x, columns of y, sigma of x, sigma of y, unbiased, value.
IRIS, WINE = ("iris", 150, (0, 2), (2, 4)), ("wine", 178, (0, 6), (6, 13))
SETOSA = "iris", 50, (1, 2), (2, 3)
PEER_CKA = [
    (*IRIS, 1.0999999999999996, 1.0999999999999996, True, 0.7346549813297745),
    (*IRIS, 2, 2, True, 0.7498402722989821),
    (*WINE, 13.658235610795415, 13.658235610795415, True, 0.059649995535607674),
    (*WINE, 2, 2, True, 0.01784717458565345),
    (*SETOSA, 0.3999999999999999, 0.3999999999999999, True, -0.0004919230137805909),
    (*SETOSA, 2, 2, True, 0.01612427040992869),
    (*IRIS, 1.0816653826391969, 1.9209372712298547, False, 0.775469263268227),
    (*WINE, 13.531470725682409, 280.00394175796885, False, 0.22197574899632566),
    (*SETOSA, 0.30000000000000027, 0.10000000000000009, False, 0.033466165164615674),
]


def load(name, rows, x_columns, y_columns):
    data = torch.tensor(getattr(datasets, f"load_{name}")().data[:rows])
    return data[:, slice(*x_columns)], data[:, slice(*y_columns)]


@pytest.mark.parametrize("case", PEER_CKA)
def test_peer_cka(backend, case):
    (x, y), kernels, (unbiased, expected) = load(*case[:4]), map(Gaussian, case[4:6]), case[6:]
    options = dict(zip(("kernel", "kernel_y"), kernels, strict=True), unbiased=unbiased)
    for got in (
        cka(x, y, backend=backend, **options),
        pairwise_cka([x], [y], backend=backend, **options),
        reference.cka(x, y, **options),
    ):
        assert got.item() == pytest.approx(expected, rel=1e-8, abs=0)


@pytest.mark.parametrize("case", PEER_VALUES)
def test_peer_values(backend, case):
    (x, y), (kernel, unbiased, expected) = load(*case[:4]), case[4:]
    got = hsic(x, y, kernel, unbiased=unbiased, backend=backend)
    assert got.item() == pytest.approx(expected, rel=1e-8, abs=0)
    exact = reference.hsic(x, y, kernel, unbiased=unbiased)
    assert exact.item() == pytest.approx(expected, rel=1e-8, abs=0)


def test_the_reference_is_the_papers_formulas():
    n = 12
    x, y = randn(2, n, 3).double()
    first, second = (torch.exp(-(torch.cdist(z, z) ** 2) / 8) for z in (x, y))
    h = torch.eye(n, dtype=torch.float64) - 1 / n
    biased = torch.trace(first @ h @ second @ h) / (n - 1) ** 2
    assert_close(reference.hsic(x, y, Gaussian(2)), biased, 1e-12)
    first, second = first.fill_diagonal_(0), second.fill_diagonal_(0)
    song = (
        torch.trace(first @ second)
        + first.sum() * second.sum() / ((n - 1) * (n - 2))
        - 2 / (n - 2) * (first @ second).sum()
    ) / (n * (n - 3))
    assert_close(reference.hsic(x, y, Gaussian(2), unbiased=True), song, 1e-11)


def test_unbiased_linear_hsic_of_one_to_five(backend):
    x = torch.arange(1, 6)
    got = hsic(x, x, Linear(), unbiased=True, backend=backend)
    assert got.item() == pytest.approx(31 / 6, rel=1e-6)


def test_an_offset_of_ten_thousand_changes_nothing(backend):
    x, y = randn(2, 64, 8) + 1e4
    unshifted = reference.hsic(x - 1e4, y - 1e4, Gaussian(2))
    assert_close(hsic(x, y, Gaussian(2), backend=backend), unshifted, 1e-5)


def test_float16_whose_squared_norms_overflow(backend):
    x, y = (12 * randn(2, 64, 512)).half()
    assert x.square().sum(1).isinf().any()
    got = hsic(x, y, Gaussian(300), backend=backend)
    assert_close(got, reference.hsic(x, y, Gaussian(300)), 1e-5)


def test_a_label_column_of_mostly_zeros_under_the_median_rule(backend):
    labels, x = torch.tensor([0] * 8 + [1] * 2), randn(10, 3)
    expected = reference.hsic(x, labels, Gaussian(), Gaussian(1))
    assert expected > 0
    assert_close(hsic(x, labels, backend=backend), expected, 1e-5)
    assert_matches_reference("hsic", (x, labels.float()), backend)


def test_a_negative_unbiased_value_is_not_clamped(backend):
    x, y = torch.tensor([0.0, 0, 1, 1]), torch.tensor([0.0, 1, 0, 1])
    got = hsic(x, y, Linear(), unbiased=True, backend=backend)
    assert got.item() == pytest.approx(-1 / 12, rel=1e-6)


@pytest.mark.parametrize("unbiased", [False, True])
def test_the_reference_keeps_its_digits(unbiased):
    i = torch.randperm(300, generator=torch.Generator().manual_seed(0))
    ids, stamps, small = 4_100_000_000 + i, 7_300_000_000_000 + 3 * i, i.double()
    assert reference.cka(ids, stamps, unbiased=unbiased).item() == pytest.approx(1, abs=1e-12)
    linear = reference.hsic(small, 3 * small, Linear(), unbiased=unbiased).item()
    assert reference.hsic(ids, stamps, Linear(), unbiased=unbiased).item() == pytest.approx(
        linear, 1e-12
    )
    # So wide a kernel is the linear one, over sigma².
    for kernel in Gaussian(1e12), IMQ(1e12):
        got = reference.hsic(ids, stamps, kernel, unbiased=unbiased).item()
        assert got * 1e48 == pytest.approx(linear, 1e-12)
    centred = reference.gram(stamps, Linear(), centered=True)
    assert centred[0, 0].item() == pytest.approx((3 * (small[0] - 149.5)).item() ** 2, 1e-12)
    assert reference.cka(ids, ids * 0 + 5, unbiased=unbiased) == 0
