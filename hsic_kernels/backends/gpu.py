"""What the two GPU back ends share on the host: queuing work on the right device and stream."""

from collections.abc import Callable
from typing import Any

import torch

from hsic_kernels.core import private


def on_stream(index: int, queue_work: Callable[..., None], *arguments: Any) -> None:
    """Calls queue_work(stream, *arguments) with that GPU as the current one, and its stream."""
    if private.current_device() == index:
        return queue_work(private.current_stream(index), *arguments)
    with torch.cuda.device(index):
        return queue_work(private.current_stream(index), *arguments)
