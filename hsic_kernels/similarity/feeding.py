"""From a data loader's batch to a model's arguments."""

import inspect
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hsic_kernels.core import checks, private

_TARGETS = {"label", "labels", "target", "targets", "y"}


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    samples: int


class Feeder:
    """`choose` is the user's function of a batch, if there is one. `side` is "x" or "y".

    The first model may write to an input that the second is still to see. So it gets copies, until
    it has been seen to leave them alone.
    """

    def __init__(self, model: nn.Module, choose: Callable[[Any], Any] | None, side: str) -> None:
        self._choose, self._advice = choose, f"pass inputs_{side}, a function of the batch"
        self._guards = self._copies = side == "x"
        self._has_written = False
        self._shared: list[tuple[Tensor, int]] = []  # The last call's tensors, and their writes.
        self._parameters = inspect.signature(model.forward).parameters
        first = next(chain(model.parameters(), model.buffers()), None)
        # A model that is offloaded has no weights in place, and moves its inputs itself.
        self._device = None if first is None or first.is_meta else first.device
        types = {weights.dtype for weights in model.parameters() if weights.is_floating_point()}
        self._dtype = types.pop() if len(types) == 1 else None

    def __call__(self, batch: Any) -> Call:
        given = self._choose(batch) if self._choose else self._inputs_of(batch)
        arguments, options, self._shared = (), {}, []
        if isinstance(given, Mapping):
            options = {name: self._place(value) for name, value in given.items()}
        else:
            arguments = tuple(map(self._place, given if isinstance(given, tuple) else (given,)))
        for value in *arguments, *options.values():
            if isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0):
                return Call(arguments, options, len(value))
        raise TypeError(f"a batch of type {type(batch).__name__} has no tensor; {self._advice}")

    def check_inputs(self) -> None:
        """To be called when the model has run."""
        written = any(private.write_count(x) != writes for x, writes in self._shared)
        if written and not self._copies:
            raise RuntimeError(
                f"model_x wrote to its input in some batches only; {self._advice} that clones it"
            )
        self._has_written |= written
        self._copies, self._shared = self._has_written, []

    def _inputs_of(self, batch: Any) -> Any:
        if isinstance(batch, (tuple, list)) and batch:
            batch = batch[0]
        if not isinstance(batch, Mapping):
            return (batch,)
        inputs = {key: value for key, value in batch.items() if key not in _TARGETS}
        if known := {key: value for key, value in inputs.items() if key in self._parameters}:
            return known
        tensors = [value for value in inputs.values() if isinstance(value, (Tensor, np.ndarray))]
        tensors = [value for value in tensors if value.ndim > 1] or tensors  # Not indices.
        if len(tensors) == 1:
            return tensors[0]
        if any(p.kind == p.VAR_KEYWORD for p in self._parameters.values()):
            return inputs
        raise ValueError(
            f"the batch has the keys {list(batch)}, and the model takes {list(self._parameters)}; "
            + self._advice
        )

    def _place(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._place(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._place, value))
        if isinstance(value, np.ndarray):
            value = checks.as_tensor("a batch", value)
        if not isinstance(value, Tensor):
            return value
        dtype: torch.dtype | None = self._dtype if value.is_floating_point() else None
        # A tensor that was made in inference mode does not count its writes.
        copies = self._copies or (self._guards and value.is_inference())
        placed = value.to(self._device, dtype, copy=copies)
        if self._guards and (self._copies or placed is value) and not placed.is_inference():
            self._shared.append((placed, private.write_count(placed)))
        return placed
