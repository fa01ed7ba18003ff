"""Records and runs the bank's kernels."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from hsic_kernels.backends.triton import gram, kinds, layout
from hsic_kernels.backends.triton.kernels import bank as kernels
from hsic_kernels.backends.triton.launch import Argument, Pointer, Recording
from hsic_kernels.backends.triton.layout import divide_up
from hsic_kernels.backends.triton.settings import Settings
from hsic_kernels.core.fixed_point import Bank, Format
from hsic_kernels.core.spec import KernelSpec

# The values that each pass is replayed with, after the queue and in this order.
_SUM, _INVERSE = Argument(2, torch.int64, False), Argument(3, None)
_CURSOR, _LABELS = Argument(4, torch.int64, False), Argument(5, torch.int64, False)
_MATRIX, _QUEUE_BLOCK, _ROWS_BLOCK = Argument(4, torch.float64), 1, 6


class _Form(NamedTuple):
    """All that a recording assumes of a bank."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    kernel: KernelSpec
    settings: Settings

    @classmethod
    def of(cls, bank: Bank, settings: Settings) -> "_Form":
        return cls(bank.queue.shape, bank.queue.dtype, bank.queue.device, bank.kernel, settings)

    @property
    def queue(self) -> Argument:
        return Argument(_QUEUE_BLOCK, self.dtype, aligned=False)


def rebuild(bank: Bank, settings: Settings) -> None:
    assert bank.gram_sum is not None
    form, recording = _Form.of(bank, settings), Recording(bank.queue.device)
    _replace_terms(recording, form, form.queue, _SUM, form.shape[0] * form.shape[1], True)
    recording.run(bank.queue, bank.queue, bank.gram_sum.zero_(), bank.inverse)


def enqueue(bank: Bank, cursor: Tensor, rows: Tensor, labels: Tensor, settings: Settings) -> None:
    recording = _enqueue(_Form.of(bank, settings), rows.shape[0], bank.gram_sum is not None)
    recording.run(rows, bank.queue, bank.gram_sum, bank.inverse, cursor, labels, rows)


def mean(bank: Bank, matrix: Tensor, settings: Settings) -> None:
    recording = _mean(_Form.of(bank, settings), matrix.shape[0])
    recording.run(matrix, bank.queue, bank.gram_sum, bank.inverse, matrix)


def _replace_terms(
    to: Recording, form: _Form, rows: Pointer, places: Pointer, count: int, afresh: bool
) -> None:
    (_, n, d), settings = form.shape, form.settings
    to.launch(
        kernels.replace_terms,
        min(count * divide_up(n, settings.bank.cols), 64 * settings.programs),
        kinds.with_kernels(settings, (form.kernel,)).bank,
        *(form.queue, _SUM, rows, places, count, int(afresh), n, d),
        *(kinds.kind_of(form.kernel, [form.kernel]), _INVERSE, *Format.of(form.kernel)),
    )


@lru_cache(256)
def _enqueue(form: _Form, count: int, keeps_sum: bool) -> Recording:
    (classes, n, d), tiling, to = form.shape, form.settings.pack, Recording(form.device)
    # With nothing assumed of their alignment, `rebuild` and this run the very same compiled kernel,
    # so a term leaves with the bits that it came with.
    rows = Argument(_ROWS_BLOCK, form.dtype, aligned=False)
    places = replace(to.scratch.take(torch.int64, layout.PLACE_FIELDS * count), aligned=False)
    strips = divide_up(count, tiling.rows)
    to.launch(kernels.screen, strips, tiling, rows, _LABELS, places, count, classes, d)
    to.launch(kernels.place, strips, tiling, places, _CURSOR, count, n)
    if keeps_sum:
        _replace_terms(to, form, rows, places, count, False)
    to.launch(kernels.write, count, tiling, form.queue, _CURSOR, rows, places, count, n, d)
    return to


@lru_cache(256)
def _mean(form: _Form, size: int) -> Recording:
    (classes, n, _), (digits, lowest) = form.shape, Format.of(form.kernel)
    tiling, to = form.settings.square, Recording(form.device)
    programs, factor = divide_up(size, tiling.rows) ** 2, -(2.0**lowest) / classes
    to.launch(kernels.read, programs, tiling, _SUM, _MATRIX, size, n, digits, factor)
    gram.centre(to, _MATRIX, 1, size, form.settings)
    return to
