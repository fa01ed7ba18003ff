"""GramBank's queues and their sum, on every back end."""

from collections import deque
from unittest import mock

import hard_inputs
import pytest
import torch
from helpers import (
    KERNELS,
    assert_bank_is_right,
    assert_close,
    assert_same_loss,
    randn,
    random_labels,
)

from hsic_kernels import IMQ, Gaussian, GramBank, Linear, hsic, reference
from hsic_kernels.bank import labels as label_checks

FIXED = ["gaussian", "imq", "linear"]
TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def make(backend, kernel=Gaussian(3.0), classes=2, d=5, n=6, **options):
    return GramBank(classes, d, n, kernel, backend=backend, seed=0, **{"keep_sum": True} | options)


def assert_leaves_no_trace(bank):
    """The sum has the very bits that it would have if it were computed afresh."""
    kept = bank.mean_gram()
    bank.refresh()
    assert torch.equal(kept, bank.mean_gram())


def fill(bank, rows):
    """Enqueues (classes, rows, d), with the classes interleaved."""
    labels = torch.arange(len(rows)).repeat(rows.shape[1])
    bank.enqueue(rows.transpose(0, 1).flatten(0, 1), labels)


@pytest.mark.parametrize("keep_sum", [True, False])
def test_queues_are_first_in_first_out(backend, keep_sum):
    # The last class is never seen. The batches wrap around, are empty, and overflow a queue.
    bank = make(backend, classes=3, keep_sum=keep_sum)
    queues, address = [deque(rows.tolist(), maxlen=6) for rows in bank.queue], bank.queue.data_ptr()
    for seed, rows in enumerate([4, 0, 7, 31, 1, 9]):
        features, labels = randn(rows, 5, seed=seed + 1), random_labels(rows, 2, seed)
        bank.enqueue(features.requires_grad_(), labels)
        for row, label in zip(features.tolist(), labels, strict=True):
            queues[label].append(row)
        for label, expected in enumerate(queues):
            assert bank.queue[label].roll(-int(bank.cursor[label]), 0).tolist() == list(expected)
    assert bank.queue.data_ptr() == address
    assert not bank.queue.requires_grad
    assert_bank_is_right(bank, randn(6, 5, seed=9))


@pytest.mark.parametrize("kernel", FIXED)
@pytest.mark.parametrize(
    ("classes", "n", "d"), [(1, 2, 1), (3, 3, 8), (2, 9, 17), (1, 33, 70), (1, 67, 3)]
)
def test_ragged_sizes(backend, kernel, classes, n, d):
    bank = make(backend, KERNELS[kernel](d**0.5), classes, d, n)
    for seed, rows in enumerate([n // 2, 3, n // 2 + 1]):
        bank.enqueue(randn(rows, d, seed=seed + 1), random_labels(rows, classes, seed))
    expected = reference.gram(bank.queue, bank.kernel(), centered=True).mean(0)
    assert_close(bank.mean_gram(), expected, 1e-12)
    assert_bank_is_right(bank, randn(n, 4, seed=9))
    assert_leaves_no_trace(bank)


@pytest.mark.parametrize("kernel", FIXED)
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_hard_inputs(backend, case, kernel):
    q, rows, sigma = hard_inputs.pair(case, 20, 8)
    bank = make(backend, KERNELS[kernel](sigma), 1, 8, 20)
    fill(bank, rows[None])
    assert_bank_is_right(bank, q)


@pytest.mark.parametrize("kernel", FIXED)
def test_features_that_grow_and_then_collapse(backend, kernel):
    bank, centre = make(backend, KERNELS[kernel](3.0)), randn(5, seed=9)
    stages = (1e3, 0), (1e30, 0), (1e15, 0), (1, 0), (1e-3, 1), (1e-3, 1e3), (1e-5, 1)
    for seed, (spread, offset) in enumerate(stages):
        fill(bank, offset * centre + spread * randn(2, 6, 5, seed=seed))
        if spread < 1e15:
            # The reference's own products would round at this offset.
            rows = bank.queue.double() - bank.queue[:, :1]
            assert_same_loss(
                bank.hsic,
                lambda q, rows=rows: reference.conditional_hsic(q, rows, bank.kernel()).float(),
                randn(6, 5, seed=8),
                (1e-5, 1e-4),
            )
    fill(bank, centre.expand(2, 6, 5))
    q = randn(6, 5).requires_grad_()
    value = bank.hsic(q)
    assert value == 0
    assert not torch.autograd.grad(value, q)[0].any()


@pytest.mark.large
@pytest.mark.parametrize("kernel", FIXED)
def test_a_hundred_thousand_replacements(default_backend, kernel):
    bank, random = make(default_backend, KERNELS[kernel](4.0), 40, 8, 16), torch.Generator()
    random.manual_seed(0)
    for step in range(400):
        scale = 10 ** (3 - abs(step - 133) / 44.4)  # Up a thousandfold, and down to a thousandth.
        features = 1 + scale * torch.randn(256, 8, generator=random)
        bank.enqueue(features, torch.randint(40, (256,), generator=random))
    assert_bank_is_right(bank, 1 + 1e-3 * randn(16, 8))
    assert_leaves_no_trace(bank)


@pytest.mark.parametrize("kernel", [Gaussian(1e-9), IMQ(1e-12), Linear()], ids=str)
def test_the_smallest_sums_keep_their_digits(backend, kernel):
    bank, scale = make(backend, kernel), 1e-36 if kernel == Linear() else 1e-26
    fill(bank, scale * randn(2, 6, 5))
    rows = bank.queue.double() / (kernel.sigma or 1)
    # So near to 1, each kernel is the linear one.
    expected = reference.gram(rows, Linear(), centered=True).mean(0)
    assert_close(bank.mean_gram() / expected.norm(), expected / expected.norm(), 1e-7)


@pytest.mark.parametrize("sigma", [1e-320, 1e-200, 1e200])
@pytest.mark.parametrize("kernel", [Gaussian, IMQ])
def test_extreme_bandwidths(backend, kernel, sigma):
    expected = (torch.eye(6, dtype=torch.float64) - 1 / 6) * (sigma < 1)
    torch.testing.assert_close(make(backend, kernel(sigma)).mean_gram(), expected)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_queues_of_each_type(backend, dtype):
    bank = make(backend, d=19).to(dtype)
    bank.enqueue(randn(9, 19, seed=1), random_labels(9, 2))
    assert bank.queue.dtype == dtype
    assert_bank_is_right(bank, randn(6, 5, seed=2))
    assert_bank_is_right(bank, randn(6, 5, seed=2, dtype=torch.float64))
    assert_leaves_no_trace(bank)


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
def test_every_size_of_16_bit_number_is_read_right(backend, dtype):
    numbers = torch.arange(-(2**15), 2**15, 331).short().view(dtype)
    numbers = numbers[numbers.isfinite()]
    for number in numbers[:: 1 if backend == "cpp" else 23]:
        bank = make(backend, Linear(), 1, 1, 2).to(dtype)
        fill(bank, torch.stack([number, number * 0]).view(1, 2, 1))
        assert bank.mean_gram()[0, 0].item() == pytest.approx(float(number) ** 2 / 4, 1e-12, 0)


@pytest.mark.parametrize("rows", [2, 5, 6])
@pytest.mark.parametrize("kernel", FIXED)
def test_batches_of_fewer_rows_meet_the_first_slots(backend, kernel, rows):
    bank = make(backend, KERNELS[kernel](3.0))
    bank.queue[0, 5] *= 1e12 if rows < 6 else 1  # A row that is not met takes no digits away.
    assert_bank_is_right(bank, randn(3, rows, 4, seed=1))


def test_a_value_that_cancels_is_redone_in_float64(backend):
    x, y = randn(2, 24)
    x = x - x.mean()
    y = y - (x @ y / (x @ x) - 1e-3) * x
    bank = make(backend, Linear(), 1, 1, 24)
    fill(bank, y.view(1, 24, 1))
    assert_bank_is_right(bank, x[:, None])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_rows_that_overflowed_are_skipped(backend, dtype):
    bank, features = make(backend).to(dtype), randn(5, 5, dtype=torch.float64)
    features[0, 1], features[2, 4], features[3, 0] = torch.inf, torch.nan, -torch.inf
    features[4, 2] = 2 * torch.finfo(dtype).max  # Finite, but not in the queue's type.
    expected = bank.queue.clone()
    expected[0, 0] = features[1]
    bank.enqueue(features, torch.zeros(5, dtype=torch.uint8))
    bank.enqueue(features[2:], torch.ones(3, dtype=torch.int32))
    assert torch.equal(bank.queue, expected)
    assert bank.cursor.tolist() == [1, 0]
    assert_bank_is_right(bank, randn(6, 5, seed=1))


@pytest.mark.parametrize("kernel", FIXED)
@pytest.mark.parametrize("number", [torch.nan, torch.inf])
def test_a_queue_that_was_spoilt_recovers(backend, kernel, number):
    bank, q = make(backend, KERNELS[kernel](3.0)), randn(6, 5, seed=1)
    bank.queue[:, 1, 2] = number
    assert bank.hsic(q).isnan()
    fill(bank, randn(2, 2, 5, seed=2))
    assert_bank_is_right(bank, q)


@pytest.mark.parametrize("label", [-1, 2, 2**32, -(2**63)])
def test_a_label_out_of_range_changes_nothing(backend, monkeypatch, label):
    bank, labels = make(backend), torch.tensor([0, label, 1])
    features = randn(3, 5).index_fill(0, torch.tensor(1), torch.nan)
    before = bank.queue.clone(), bank.cursor.clone(), bank.mean_gram()
    with pytest.raises(ValueError, match=f"labels must be from 0 to 1, got {label}$"):
        bank.enqueue(features, labels)
    # On a GPU the error comes later, so the back end has to refuse the batch by itself.
    monkeypatch.setattr(label_checks, "check", mock.Mock())
    bank.enqueue(features, labels)
    torch.testing.assert_close((bank.queue, bank.cursor, bank.mean_gram()), before, rtol=0, atol=0)


@pytest.mark.parametrize("keep_sum", [True, False])
@pytest.mark.parametrize("ignored", [-100, 255, 1])
def test_rows_with_the_ignored_label_are_skipped(backend, ignored, keep_sum):
    options = {} if ignored == -100 else {"ignore_index": ignored}
    bank, twin = (make(backend, classes=3, keep_sum=keep_sum, **options) for _ in range(2))
    features, labels = randn(5, 5, seed=1), torch.tensor([ignored, 2, ignored, 0, 2])
    given = features.clone(), labels.clone()
    bank.enqueue(*given)
    bank.enqueue(features, torch.full((5,), ignored))
    twin.enqueue(features[labels != ignored], labels[labels != ignored])
    torch.testing.assert_close(bank.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(given, (features, labels), rtol=0, atol=0)
    assert_bank_is_right(bank, randn(6, 5, seed=2))
    with pytest.raises(ValueError, match=r"labels must be from 0 to 2, got 3$"):
        bank.enqueue(features[:2], torch.tensor([ignored, 3]))


def test_a_cursor_out_of_range_wraps_around(backend):
    bank = make(backend)
    bank.cursor.copy_(torch.tensor([-1, 2**40]))
    rows = randn(2, 1, 5, seed=1)
    fill(bank, rows)
    assert torch.equal(bank.queue[[0, 1], [5, 2**40 % 6]], rows[:, 0])
    assert_leaves_no_trace(bank)


def test_rows_of_the_queue_itself_and_any_strides(backend):
    bank = make(backend)
    first = bank.queue[0].clone()
    bank.enqueue(randn(5, 2).T, torch.zeros(1, dtype=torch.int64).expand(2))
    rows = bank.queue[0].clone()
    assert torch.equal(rows, torch.cat([randn(5, 2).T, first[2:]]))
    bank.enqueue(bank.queue[0], torch.zeros(12, dtype=torch.int64)[::2])
    assert torch.equal(bank.queue[0], rows.roll(2, 0))
    assert_leaves_no_trace(bank)


def test_sampled_classes(default_backend):
    bank, classes = make(default_backend, classes=4), torch.tensor([3, 0])
    assert_same_loss(
        lambda q: bank.hsic(q, classes),
        lambda q: hsic(q, bank.queue[classes, :5], Gaussian(3.0), backend="torch").mean(),
        randn(5, 3, seed=1),
    )


@pytest.mark.parametrize("backend", ["cpp-small", "torch"], indirect=True)
def test_the_sum_does_not_depend_on_the_threads(backend, threads):
    sums = []
    for count in 1, 2, 5:
        threads(count)
        bank = make(backend, classes=3, d=40, n=100)
        bank.enqueue(randn(150, 40, seed=1), random_labels(150, 3))
        sums.append(bank.mean_gram())
        assert_leaves_no_trace(bank)
    assert_close(sums[0], reference.gram(bank.queue, bank.kernel(), centered=True).mean(0), 1e-12)
    assert all(torch.equal(sums[0], other) for other in sums[1:])
