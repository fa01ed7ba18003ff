"""ConditionalILoss: chunks, and the choice of classes."""

import re
from collections import Counter

import pytest
import torch
from helpers import assert_close, assert_same_loss, randn, random_labels
from torch import nn

from condi import ConditionalILoss
from condi.data import class_sampling
from condi.reporting import paper
from hsic_kernels import IMQ, Gaussian, reference

KERNEL = Gaussian(3.0)


def make(classes_per_step=None, kernel=KERNEL, seed=0, **options):
    return ConditionalILoss(5, 4, 8, kernel, classes_per_step, seed=seed, **options)


def chunked(queue, chunks, kernel=KERNEL):
    def loss(q):
        parts = q[: sum(chunks)].split(chunks)
        losses = [reference.conditional_hsic(p, queue[:, : len(p)], kernel) for p in parts]
        return sum(size * loss for size, loss in zip(chunks, losses, strict=True)) / sum(chunks)

    return loss


def chosen(criterion, calls):
    """The classes of each call, found from its value."""
    q = randn(8, 4, seed=1)
    each = reference.hsic(q, criterion.queue, KERNEL)
    pairs = torch.combinations(torch.arange(5), 2)
    errors = [(criterion(q) / each[pairs].mean(1) - 1).abs() for _ in range(calls)]
    assert all(error.min() < 1e-5 for error in errors)
    return [tuple(pairs[error.argmin()].tolist()) for error in errors]


@pytest.mark.parametrize("kernel", [KERNEL, IMQ()], ids=str)
@pytest.mark.parametrize(
    ("rows", "chunks"), [(8, [8]), (24, [8, 8, 8]), (5, [5]), (19, [8, 8, 3]), (9, [8])]
)
def test_the_loss_is_the_mean_over_classes_and_chunks(rows, chunks, kernel):
    criterion = make(kernel=kernel)
    criterion.enqueue(randn(30, 4, seed=2), random_labels(30, 5))
    assert_same_loss(criterion, chunked(criterion.queue, chunks, kernel), randn(rows, 4, seed=1))


@pytest.mark.parametrize("rows", [0, 1])
def test_a_batch_too_short_for_hsic_gives_zero(rows):
    criterion = make(kernel=IMQ(nn.Parameter(torch.tensor(2.0))))
    q = randn(rows, 4).requires_grad_()
    loss = criterion(q)
    assert (loss.shape, loss.item()) == ((), 0)
    assert not any(g.any() for g in torch.autograd.grad(loss, [q, *criterion.parameters()]))


def test_the_papers_formulation_gives_the_same_number():
    criterion = make()
    expected = lambda q: paper.conditional_hsic(q, criterion.queue, 3.0)  # noqa: E731
    assert_same_loss(criterion, expected, randn(8, 4, seed=1))


def test_classes_in_turn():
    assert chosen(make(2, order="in_turn"), 6) == [(0, 1), (2, 3), (0, 4), (1, 2), (3, 4), (0, 1)]


def test_classes_at_random_follow_the_seed():
    first, same, other = (chosen(make(2, seed=seed), 60) for seed in (1, 1, 2))
    assert first == same != other
    assert len(set(first)) == 10

    def by_default(seed):
        torch.manual_seed(seed)
        return chosen(make(2, seed=None), 10)

    assert by_default(3) == by_default(3) != by_default(4)


@pytest.mark.parametrize("vary", ["step", "seed"])
def test_each_choice_is_as_likely_whatever_came_before(vary):
    def draw(number):
        seed, step = torch.tensor((0, number) if vary == "step" else (number, 0))
        return frozenset(class_sampling.at_random(4, 2, seed, step).tolist())

    draws = [draw(number) for number in range(3601)]
    counts = Counter(zip(draws, draws[1:], strict=False))  # noqa: RUF007
    # With 35 degrees of freedom, chi-squared passes 66.6 once in a thousand times.
    assert len(counts) == 36
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 66.6


@pytest.mark.parametrize("order", class_sampling.ORDERS)
def test_the_choice_goes_on_from_a_state_dict(order):
    first, second = make(2, order=order), make(2, order=order, seed=9)
    chosen(first, 3)
    second.load_state_dict(first.state_dict())
    assert chosen(first, 8) == chosen(second, 8)


@pytest.mark.parametrize("classes_per_step", [None, 2])
def test_a_state_dict_of_version_0_1_loads(classes_per_step):
    state = {"queue": randn(5, 8, 4), "cursor": torch.arange(5), "kernel.sigma": torch.tensor(2.0)}
    model = nn.ModuleDict({"loss": make(classes_per_step, IMQ(torch.tensor(7.0)))})
    model.load_state_dict({f"loss.{name}": value for name, value in state.items()})
    loaded = model.loss.state_dict()
    torch.testing.assert_close({name: loaded[name] for name in state}, state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("classes_per_step", "compiler"), [(None, "aot_eager"), (2, "aot_eager"), (2, "inductor")]
)
def test_a_compiled_step_follows_an_eager_one(classes_per_step, compiler):
    def step(criterion, q, z, labels):
        loss = criterion(q)
        criterion.enqueue(z, labels)
        return loss

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    first, second = make(classes_per_step), make(classes_per_step)
    for seed in range(3):
        batch = randn(20, 4, seed=seed + 1), random_labels(20, 5, seed)
        assert_same_loss(
            lambda q, batch=batch: compiled(first, q, *batch),
            lambda q, batch=batch: step(second, q, *batch),
            randn(19, 4, seed=seed + 5),
        )
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_16_bit_features_give_a_float32_loss():
    criterion, q = make(), randn(8, 4, seed=1).bfloat16()
    criterion.enqueue(randn(9, 4, seed=2).bfloat16(), random_labels(9, 5))
    assert criterion(q).dtype == criterion.queue.dtype == torch.float32
    assert_close(criterion(q), chunked(criterion.queue, [8])(q), 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make()(randn(8, 5)), "outlier_features must have shape (rows, 4), got (8, 5)"),
        (lambda: make()(randn(8, 4).to("meta")), "outlier_features is on meta"),
        (lambda: make().enqueue(randn(4), randn(1)), "inlier_features must have shape (rows, 4)"),
        (lambda: make(6), "at most num_classes = 5, got 6"),
        (lambda: make(0), "at least 1"),
        (lambda: make(1.0), "classes_per_step must be an integer, got 1.0"),
        (lambda: make(1, order="cyclic"), "order must be 'random' or 'in_turn', got 'cyclic'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call()
