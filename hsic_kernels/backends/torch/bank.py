"""The "torch" back end's queues and their sum. No shape depends on the data, so it never waits."""

import torch
from torch import Tensor

from hsic_kernels.core.estimators import Estimator
from hsic_kernels.core.fixed_point import DIGIT_BITS, Bank
from hsic_kernels.core.functions import function_of

_BASE = 2.0**DIGIT_BITS


def _add_terms(bank: Bank, slots: Tensor, own: Tensor, others: Tensor, weights: Tensor) -> None:
    """Adds the terms of `own` (m, r, d), which lie in `slots` (m, r), with the first k slots
    `others` (m, k, d), times the integer `weights` (m, r, k)."""
    assert bank.gram_sum is not None
    n, (digits, lowest) = len(bank.gram_sum), bank.format
    # Unlike a sum along an axis, this adds in the same order wherever a pair lies.
    gaps = torch.cdist(own.double(), others.double(), compute_mode="donot_use_mm_for_euclid_dist")
    g = gaps.square() / 2
    if bank.kernel.metric == "distance":
        radial = function_of(bank.kernel)
        g = g * 0 - radial.value_less_one((gaps * bank.inverse).square().clamp(max=2.0**1000))
    ceiling = bank.format.ceiling
    g = (g * 2.0**-lowest).nan_to_num(ceiling).clamp(0, ceiling)
    place = (((g.view(torch.int64) >> 52) - 1023) // DIGIT_BITS).clamp(1, digits - 1)
    scaled = g * ((1023 - DIGIT_BITS * place) << 52).view(torch.float64)
    pairs = slots[..., None] * n + torch.arange(others.shape[1], device=g.device)
    places = (pairs * digits + place).flatten()
    for shift, digit in (0, scaled), (1, scaled.frac() * _BASE):
        bank.gram_sum.view(-1).index_add_(0, places - shift, (digit.long() * weights).flatten())


def rebuild(bank: Bank, entries: int) -> None:
    assert bank.gram_sum is not None
    _, n, d = bank.queue.shape
    bank.gram_sum.zero_()
    height = min(max(entries // n, 1), 64, n)
    for some in bank.queue.split(max(entries // (n * max(height, d)), 1)):
        some = some.double()
        for top in range(0, n, height):
            end = min(top + height, n)
            slots = torch.arange(end, device=some.device)
            earlier = slots < slots[top:, None]
            _add_terms(
                bank, slots[top:].expand(len(some), -1), some[:, top:end], some[:, :end], earlier
            )


def enqueue(bank: Bank, cursor: Tensor, rows: Tensor, labels: Tensor, entries: int) -> None:
    queue, (classes, n, d) = bank.queue, bank.queue.shape
    # Rows that are left out sort last, under a label of their own.
    valid = rows.isfinite().all(1) & ((labels >= 0) & (labels < classes)).all()
    labels, order = torch.where(valid, labels, classes).sort(stable=True)
    bounds = torch.searchsorted(labels, torch.arange(classes + 1, device=labels.device))
    arrived, valid, labels = bounds.diff(), labels < classes, labels.clamp(max=classes - 1)
    # A class's newest `count` rows stay. They start at `start` in `order`, and at slot `first`.
    count, first = arrived.clamp(max=n)[labels], (cursor + (arrived - n).clamp(min=0))[labels]
    start = bounds[labels + 1] - count
    rank = torch.arange(len(rows), device=rows.device) - start
    slots, stays = (first + rank) % n, valid & (rank >= 0)

    def after(some: slice, places: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
        """What some rows' classes will hold in these slots, and whether it is new."""
        ranks = (places - first[some, None]) % n
        new = rows[order[(start[some, None] + ranks).clamp(max=len(rows) - 1)]]
        replaced = ranks < count[some, None]
        return torch.where(replaced[..., None], new, old), replaced

    old_rows, every = queue[labels, slots][:, None], torch.arange(n, device=rows.device)
    new_rows, _ = after(slice(None), slots[:, None], old_rows)
    step = max(entries // (n * d), 1)
    for top in range(0, len(rows) if bank.gram_sum is not None else 0, step):
        some = slice(top, top + step)
        old = queue[labels[some]]
        new, replaced = after(some, every, old)
        # A pair of two replaced slots belongs to the later one.
        weights = (stays[some, None] & (~replaced | (every < slots[some, None]))).long()[:, None]
        _add_terms(bank, slots[some, None], old_rows[some], old, -weights)
        _add_terms(bank, slots[some, None], new_rows[some], new, weights)
    # Rows that do not stay write what the slot is to hold anyway, so the order is of no matter.
    queue[labels, slots] = new_rows[:, 0]
    cursor.add_(arrived).remainder_(n)


def mean(bank: Bank, matrix: Tensor) -> None:
    assert bank.gram_sum is not None
    size, total = len(matrix), torch.zeros_like(matrix)
    for digit in reversed(bank.gram_sum[:size, :size].unbind(2)):
        total = total * _BASE + (digit + digit.T)
    total = torch.where(total < bank.format.ceiling, total, torch.nan)
    matrix.copy_(Estimator.of(size).centre(total * (-(2.0**bank.format.lowest) / len(bank.queue))))
