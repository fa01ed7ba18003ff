"""The Conditional-i loss, training, and the demo."""

import copy
import re
from collections import deque

import pytest
import torch
from click.testing import CliRunner
from helpers import assert_close, randn, value_and_gradients
from torch import nn

from condi import ConditionalILoss, cli, digits, metrics, models, paper, timing
from condi.scores import Scorer
from condi.training import Labelled, OutlierTerm, Schedule, train
from hsic_kernels import IMQ, Gaussian, reference

KERNEL = Gaussian(3.0)


@pytest.fixture
def criterion():
    torch.manual_seed(0)
    return ConditionalILoss(3, 5, 8, KERNEL)


def assert_same_loss(got, expected, q):
    (value, (gradient,)), (wanted, (wanted_gradient,)) = (
        value_and_gradients(function, [q]) for function in (got, expected)
    )
    assert_close(value, wanted, 1e-5)
    assert_close(gradient, wanted_gradient, 1e-4)


@pytest.mark.parametrize(
    ("rows", "chunks"), [(8, [8]), (24, [8, 8, 8]), (5, [5]), (19, [8, 8, 3]), (9, [8])]
)
def test_the_loss_is_the_mean_over_classes_and_chunks(criterion, rows, chunks):
    def expected(q):
        parts = q[: sum(chunks)].split(chunks)
        losses = [
            reference.conditional_hsic(p, criterion.queue[:, : len(p)], KERNEL) for p in parts
        ]
        return sum(size * loss for size, loss in zip(chunks, losses, strict=True)) / sum(chunks)

    assert_same_loss(criterion, expected, randn(rows, 5))


def test_the_papers_formulation_gives_the_same_number(criterion):
    assert_same_loss(
        lambda q: paper.conditional_hsic(q, criterion.queue, 3.0), criterion, randn(8, 5)
    )


def test_sampled_classes():
    torch.manual_seed(0)
    criterion, q = ConditionalILoss(3, 5, 8, KERNEL, classes_per_step=2), randn(8, 5)
    each = reference.hsic(q, criterion.queue, KERNEL)
    without = (each.sum() - each) / 2
    errors = torch.stack([(criterion(q) / without - 1).abs() for _ in range(30)])
    assert errors.amin(1).max() < 1e-5
    assert set(errors.argmin(1).tolist()) == {0, 1, 2}


def test_queues_are_first_in_first_out(criterion):
    queues = [deque(rows.tolist(), maxlen=8) for rows in criterion.queue]
    for seed, rows in enumerate([4, 0, 7, 40, 1, 13]):
        features, labels = randn(rows, 5, seed=seed), randn(rows, 3, seed=seed + 9).argmax(1)
        criterion.enqueue(features.requires_grad_(), labels)
        for row, label in zip(features.tolist(), labels, strict=True):
            queues[label].append(row)
        for label, expected in enumerate(queues):
            oldest_first = criterion.queue[label].roll(-int(criterion.cursor[label]), 0)
            assert oldest_first.tolist() == list(expected)
    assert not criterion.queue.requires_grad


def test_enqueue_between_forward_and_backward(criterion):
    before = criterion.queue.clone()

    def step(q):
        loss = criterion(q)
        criterion.enqueue(randn(12, 5, seed=1), torch.arange(12) % 3)
        return loss

    assert_same_loss(step, lambda q: reference.conditional_hsic(q, before, KERNEL), randn(8, 5))


def test_rows_that_overflowed_are_skipped(criterion):
    features = randn(3, 5).half()
    features[0, 1], features[2, 4] = torch.inf, torch.nan
    expected = criterion.queue.clone()
    expected[0, 0] = features[1]
    criterion.enqueue(features, torch.zeros(3, dtype=torch.uint8))
    assert torch.equal(criterion.queue, expected)


def test_state_round_trips_with_a_learned_bandwidth():
    first, second = (
        ConditionalILoss(3, 5, 8, IMQ(nn.Parameter(torch.tensor(sigma)))) for sigma in (2.0, 7.0)
    )
    features, labels = randn(7, 5), torch.arange(7) % 3
    first.enqueue(features, labels)
    second.load_state_dict(first.state_dict())
    for criterion in first, second:
        criterion.enqueue(-features, labels)
    assert torch.equal(first(features), second(features))
    first(features).backward()
    assert [bool(parameter.grad) for parameter in first.parameters()] == [True]


def test_the_loss_compiles(criterion):
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    assert_same_loss(compiled, criterion, randn(19, 5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.enqueue(randn(2, 5), torch.tensor([0, 3])), "from 0 to 2, got 3"),
        (lambda c: c.enqueue(randn(2, 5), torch.tensor([-1, 0])), "from 0 to 2, got -1"),
        (lambda c: c.enqueue(randn(2, 5), torch.zeros(2)), "integers, got torch.float32"),
        (lambda c: c.enqueue(randn(2, 5), torch.tensor([0])), "shape (2,), got (1,)"),
        (lambda c: c.enqueue(randn(1, 4), torch.tensor([0])), "shape (rows, 5), got (1, 4)"),
        (lambda c: c(randn(1, 5)), "at least 2 rows, got 1"),
        (lambda c: c(randn(8, 5).to("meta")), "outlier_features is on meta"),
        (lambda c: ConditionalILoss(3, 5, 1, KERNEL), "queue_size must be at least 2, got 1"),
        (lambda c: ConditionalILoss(3.0, 5, 8, KERNEL), "num_classes must be an integer, got 3.0"),
        (lambda c: ConditionalILoss(3, 5, 8, KERNEL, 4), "at most num_classes = 3, got 4"),
    ],
)
def test_bad_input_leaves_the_queue_whole(criterion, call, message):
    before = copy.deepcopy(criterion.state_dict())
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call(criterion)
    torch.testing.assert_close(criterion.state_dict(), before, rtol=0, atol=0)


def test_metrics_on_a_case_worked_by_hand():
    # The 19th of 20 outliers scores 2.5. Inliers 3 to 9 are then flagged.
    inliers, outliers = torch.arange(10.0), torch.tensor([0.5, 2.5] + [20.0] * 18)
    fpr95, auroc, aupr = metrics.detection(inliers, outliers)
    assert fpr95 == pytest.approx(0.7)
    assert auroc == pytest.approx((1 + 3 + 18 * 10) / 200)
    assert aupr == pytest.approx((18 + 19 / 26 + 20 / 29) / 20)
    # With scores that say nothing, precision is the share of outliers: one for five inliers.
    assert metrics.mean_detection(torch.zeros(50), torch.zeros(99), 0) == pytest.approx(
        (1, 0.5, 1 / 6)
    )


def test_the_norm_score_is_the_authors_outer_product():
    model, inliers = models.mlp(4, 6, 2), Labelled(randn(10, 4), torch.arange(10) % 2)
    inputs = randn(7, 4, seed=1)
    means = model(inliers.inputs)[1].view(5, 2, 6).mean(0)
    outer = torch.einsum("ci,qj->qcij", means, model(inputs)[1])
    scores = Scorer(model, inliers, inputs)(inputs)[1]
    assert_close(scores["feature norm (paper)"], -outer.norm(dim=(2, 3)).amax(1), 1e-6)


def test_the_digits_are_split_by_class():
    data = digits.load()
    assert data.train.labels.unique().tolist() == data.test.labels.unique().tolist() == [*range(5)]
    parts = data.train.inputs, data.test.inputs, data.train_outliers, data.test_outliers
    assert [len(part) for part in parts] == [630, 271, 542, 354]
    assert len(torch.cat(parts).unique(dim=0)) == 1797


def test_the_weight_warms_up(criterion):
    term = OutlierTerm(randn(8, 5), criterion, weight=50)
    assert [term.weight_at(epochs) for epochs in (0, 1, 5, 9)] == [0, 10, 50, 50]


def test_a_loss_that_is_not_finite_stops_training():
    inliers = Labelled(torch.full((4, 2), torch.nan), torch.arange(4) % 2)
    with pytest.raises(FloatingPointError, match="nan in epoch 1"):
        list(train(models.mlp(2, 3, 2), inliers, Schedule(2, 4, 0.1), None, seed=0))


def test_interleaving_takes_turns():
    calls = []
    seconds = timing.interleave([lambda: calls.append("a"), lambda: calls.append("b")], 2, 0)
    assert "".join(calls) == "aaabbb" * 3
    assert [len(rounds) for rounds in seconds] == [2, 2]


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
