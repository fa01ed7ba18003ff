"""Checks that labels are in range, without waiting for a GPU.

A back end leaves out a whole batch that has such a label. This only has to tell the user.
"""

import threading
from collections import deque

import torch
from torch import Tensor

from hsic_kernels.core.private import assert_on_device

# Labels on their way to the host, each with the event of its arrival and the number of classes.
_PENDING: deque[tuple[torch.cuda.Event, Tensor, int]] = deque()
_LOCK = threading.Lock()


def screen(rows: Tensor, labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Returns the labels where `rows` are, contiguous. Rows with the ignored label become NaN in
    place, so that a back end skips them like any other row that is not finite."""
    if labels.is_cpu:
        least, most = map(int, labels.aminmax())
        if least >= 0 and most < classes and not least <= ignore_index <= most:
            return labels.contiguous().to(rows.device, non_blocking=rows.is_cuda)
    ignored = labels == ignore_index
    check(labels := labels.masked_fill(ignored, 0).contiguous(), classes)
    rows.masked_fill_(ignored[:, None].to(rows.device, non_blocking=rows.is_cuda), torch.nan)
    return labels.to(rows.device, non_blocking=rows.is_cuda)


def check(labels: Tensor, classes: int) -> None:
    if not labels.is_cuda:
        check_now("labels", labels, classes)
    elif torch.cuda.is_current_stream_capturing():
        # No Python runs when a graph is replayed.
        assert_on_device(((labels >= 0) & (labels < classes)).all(), "label out of range")
    else:
        check_later(labels, classes)


def check_later(labels: Tensor, classes: int) -> None:
    """Sends these labels off, and raises for any earlier ones that have arrived."""
    with _LOCK:
        while _PENDING and _PENDING[0][0].query():
            check_now("labels", *_PENDING.popleft()[1:], " in an earlier batch, which was left out")
    copy = labels.to("cpu", non_blocking=True)
    _PENDING.append((torch.cuda.current_stream(labels.device).record_event(), copy, classes))


def check_now(argument: str, labels: Tensor, classes: int, when: str = "") -> None:
    for label in map(int, labels.aminmax()):
        if not 0 <= label < classes:
            raise ValueError(f"{argument} must be from 0 to {classes - 1}, got {label}{when}")
