"""Work of our own on real tensors, which the caller's PyTorch must neither see nor change."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def in_a_new_thread(function: Callable[[], _T]) -> _T:
    """PyTorch's modes belong to a thread, so a new one has none of the caller's: no_grad, autocast,
    a default device, torch.func, dispatch modes, hooks on saved tensors, or a tracer."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    # After Ctrl-C, a daemon does not hold up the exit.
    threading.Thread(target=run, name="hsic_kernels", daemon=True).start()
    return future.result()
