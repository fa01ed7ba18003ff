"""Keeps what CKA needs of a model's layers' outputs.

A later operation in place, such as a ReLU or a residual sum, may overwrite an output. So each is
dealt with inside its hook. A large one is reduced to its Gram matrix there and then, and a small
one is copied.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hsic_kernels.core import private
from hsic_kernels.kernels import Kernel
from hsic_kernels.similarity import modules, outputs
from hsic_kernels.similarity.outputs import Masks, Tokens, Unusable
from hsic_kernels.similarity.triangles import triangles

# With more rows, the narrow layers' Gram matrices would take far more memory than they do.
_MOST_ROWS = 2048
_FEWEST_NUMBERS = 1 << 17  # Fewer are quicker to copy, and to take all in one call afterwards.


class Record(NamedTuple):
    """One layer in one batch."""

    label: str
    data: Tensor  # Its rows, or its triangle as (1, n (n - 1) / 2).
    is_triangle: bool
    rows: int
    dtype: torch.dtype


class Recorder:
    """`names` are the user's, or None for the default layers. `argument` is what errors call them.

    The first batch settles the `labels`. A default layer that cannot be compared is then left out
    and noted in `skipped`, where a named one is an error.
    """

    def __init__(
        self,
        argument: str,
        model: nn.Module,
        names: Iterable[str] | None,
        tokens: Tokens,
        kernel: Kernel,
        backend: str,
    ) -> None:
        self._argument, self._is_default = argument, names is None
        self._tokens, self._kernel, self._backend = tokens, kernel, backend
        self._layers = (
            modules.default_layers(model)
            if names is None
            else modules.named_layers(argument, model, names)
        )
        self.labels: list[str] = []
        self.skipped: dict[str, str] = {}

    def watches_as(self, other: "Recorder") -> bool:
        same = list(self._layers.items()) == list(other._layers.items())
        return same and self._is_default == other._is_default

    def reasons(self) -> str:
        return "; ".join(f"{label!r} {why}" for label, why in list(self.skipped.items())[:3])

    @contextmanager
    def recording(self, samples: int, masks: Masks) -> Iterator[list[Record]]:
        """The model is to run once inside. Afterwards, the list has a record for each label."""
        records: list[Record] = []
        found: dict[str, Record] = {}
        calls: Counter[str] = Counter()
        seen: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        wanted = set(self.labels)

        def hook(name: str, module: nn.Module, _: Any, output: Any) -> None:
            calls[name] += 1
            label, x = _label(name, calls[name]), outputs.first_tensor(output)
            if self._is_default and wanted and label not in wanted:
                return
            if self._is_default and not wanted and x is not None and _is_repeat(x, seen):
                return
            try:
                x = outputs.by_sample(module, x, samples, mask := masks.of(name))
                found[label] = self._record(label, outputs.as_rows(label, x, self._tokens, mask), x)
            except Unusable as reason:
                if wanted or not self._is_default:
                    raise ValueError(f"{self._argument}: {label!r} {reason}") from None
                self.skipped[label] = str(reason)

        with ExitStack() as hooks:
            for name, module in self._layers.items():
                hooks.enter_context(module.register_forward_hook(partial(hook, name)))
            yield records
        if not wanted:
            self._settle(found, calls)
        elif changed := wanted ^ set(found):
            raise ValueError(
                f"{self._argument}: {sorted(changed)} ran in some batches and not in others; "
                "name layers that run equally often in each"
            )
        records += [found[label] for label in self.labels]

    def _record(self, label: str, rows: Tensor, output: Tensor) -> Record:
        n, size = len(rows), rows.numel()
        is_large = size >= max(2 * n * n, _FEWEST_NUMBERS) and 4 <= n <= _MOST_ROWS
        if is_large and self._tokens != "each":
            return Record(
                label, triangles([rows], self._kernel, self._backend), True, n, rows.dtype
            )
        is_view = rows.untyped_storage().data_ptr() == output.untyped_storage().data_ptr()
        return Record(label, rows.clone() if is_view else rows, False, n, rows.dtype)

    def _settle(self, found: dict[str, Record], calls: Counter[str]) -> None:
        """Default layers come in the order in which they ran, and named ones in the given one."""
        if self._is_default:
            if not found:
                raise ValueError(
                    f"no default layer can serve as {self._argument}: {self.reasons()}"
                )
            self.labels = list(found)
            return
        if idle := [name for name in self._layers if not calls[name]]:
            raise ValueError(
                f"{self._argument}: {idle} did not run. Only a module that is itself called has "
                "an output; for a ModuleList, name its members, as in 'layers.*'"
            )
        self.labels = [_label(name, i + 1) for name in self._layers for i in range(calls[name])]


def _label(name: str, call: int) -> str:
    return name if call == 1 else f"{name}#{call}"


def _is_repeat(x: Tensor, seen: dict[int, tuple[weakref.ref[Tensor], int]]) -> bool:
    """Whether a module has only handed on another's output, as dropout and containers do."""
    if x.is_inference():  # Such a tensor does not count its writes.
        return False
    before = seen.get(id(x))
    seen[id(x)] = weakref.ref(x), (writes := private.write_count(x))
    return before is not None and before[0]() is x and before[1] == writes
