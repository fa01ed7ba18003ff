"""A pass as a recording of launches, which is made once and replayed for each call.

Triton's own way to launch looks at every argument to find the compiled kernel, and that takes
longer than a small kernel runs. A recording holds stand-ins for all that changes between calls. The
first replay compiles the kernels, and from then on a replay only fills in addresses.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from hsic_kernels.backends import base, gpu
from hsic_kernels.backends.triton.settings import Tiling
from hsic_kernels.backends.workspace import Layout, Region
from hsic_kernels.core import private

SCRATCH = 0  # The recording's own block. The caller's values are numbered from 1 on.
_INTERPRETER = threading.Lock()  # It has one global state.
# By GPU, kernel, tiling and the kinds of the arguments. The kernels are written so that Triton
# looks at no number, and asking it again would be most of the cost of a new shape.
COMPILED: dict[Any, Any] = {}


@dataclass(frozen=True)
class Argument:
    """Stands for one of the caller's values: a tensor, or a number if there is no `dtype`."""

    block: int
    dtype: torch.dtype | None
    aligned: bool = True  # Whether it always starts at a multiple of 16 bytes, as new memory does.
    # A batch may be taken from its member `first` on, which lies `offset` bytes into it.
    first: int = 0
    offset: int = 0


Pointer = Argument | Region
# Which of the three parts of a replay's list has an item, where, and its kind.
_Placed = tuple[int, int, Any]


class Launch(NamedTuple):
    """With no tiling, the kernel is a function of tensors that PyTorch runs."""

    kernel: Any
    programs: int
    tiling: Tiling | None
    arguments: tuple[Any, ...]


class Recording:
    def __init__(self, device: torch.device) -> None:
        self.device, self.scratch = device, Layout(SCRATCH)
        self.launches: list[Launch] = []
        self._replay: Replay | None = None

    def launch(self, kernel: Any, programs: int, tiling: Tiling, *arguments: Any) -> None:
        self.launches.append(Launch(kernel, programs, tiling, arguments))

    def launch_jobs(
        self, kernel: Any, jobs: Sequence[tuple[Any, int]], tiling: Tiling, *arguments: Any
    ) -> None:
        """One or two jobs in one launch. Each comes with its number of programs."""
        (first, programs), (second, more) = (*jobs, (None, 0))[:2]
        self.launch(kernel, programs + more, tiling, first, second, programs, *arguments)

    def launch_tasks(
        self,
        kernel: Any,
        jobs: Sequence[tuple[Any, int]],
        tiling: Tiling,
        most: int | None,
        *arguments: Any,
    ) -> None:
        """The same for a kernel that loops over its tasks, with at `most` so many programs."""
        tasks = sum(count for _, count in jobs)
        self.launch_jobs(kernel, jobs, tiling, tasks, *arguments)
        self.launches[-1] = self.launches[-1]._replace(programs=min(tasks, most or tasks))

    def call(self, function: Callable[..., Any], *arguments: Pointer) -> None:
        self.launches.append(Launch(function, 0, None, arguments))

    def run(self, like: Tensor, *values: Any) -> None:
        blocks = base.allocate(like, (self.scratch.nbytes,), torch.uint8), *values
        if not triton.knobs.runtime.interpret:
            return gpu.on_stream(self.device.index, self._run_compiled, blocks)
        with _INTERPRETER, np.errstate(all="ignore"):
            for kernel, programs, tiling, arguments in self.launches:
                tensors = substitute(arguments, lambda pointer: _value(pointer, blocks))
                kernel(*tensors) if tiling is None else run(kernel, programs, tiling, *tensors)

    def _run_compiled(self, stream: int, blocks: Sequence[Any]) -> None:
        if self._replay is None:
            self._replay = Replay(self.launches, self.device)
        self._replay(stream, blocks)


class Replay:
    """Compiled launches, and a quick way to build their nested tuples of arguments.

    For each call it makes one list: the constants, the addresses, and then each tuple, whose items
    are picked from what comes before it.
    """

    def __init__(self, launches: Sequence[Launch], device: torch.device) -> None:
        constants: list[Any] = []
        pointers: list[Pointer] = []
        tuples: list[tuple[_Placed, ...]] = []
        seen: dict[
            int, _Placed
        ] = {}  # By id. The launches of a pass share most of their arguments.

        def place(item: Any) -> _Placed:
            if (placed := seen.get(id(item))) is not None:
                return placed
            if isinstance(item, tuple):
                placed = place_tuple(item)
            elif isinstance(item, Pointer):
                placed = 1, len(pointers), (item.dtype, item.aligned)
                pointers.append(item)
            else:
                placed = 0, len(constants), item if type(item) is bool else type(item)
                constants.append(item)
            seen[id(item)] = placed
            return placed

        def place_tuple(items: tuple[Any, ...]) -> _Placed:
            tuples.append(placed := tuple(map(place, items)))
            return 2, len(tuples) - 1, tuple([kind for _, _, kind in placed])

        steps: list[tuple[Any, Any]] = []
        for kernel, programs, tiling, arguments in launches:
            if tiling is None:
                steps.append((kernel, arguments))
                continue
            _, where, kinds = place_tuple((*arguments, _options(tiling)[0]))
            if (compiled := COMPILED.get(key := (device, id(kernel), tiling, kinds))) is None:
                examples = substitute(arguments, _example)
                compiled = COMPILED[key] = run(kernel, programs, tiling, *examples, warmup=True)
                private.skip_check_of_globals(kernel)
            steps.append((private.triton_launcher(compiled, programs), where))
        starts = 0, len(constants), len(constants) + len(pointers)
        self._constants = constants
        self._pointers = [(p.block, p.offset) for p in pointers]
        self._tuples = [itemgetter(*[starts[part] + i for part, i, _ in items]) for items in tuples]
        self._steps: list[tuple[Any, Any]] = [
            (f, starts[2] + at if type(at) is int else at) for f, at in steps
        ]

    def __call__(self, stream: int, blocks: Sequence[Any]) -> None:
        bases = [block.data_ptr() if isinstance(block, Tensor) else block for block in blocks]
        items = self._constants + [bases[block] + offset for block, offset in self._pointers]
        for pick in self._tuples:
            items.append(pick(items))
        for function, at in self._steps:
            if type(at) is int:
                function(stream, items[at])
            else:
                function(*[_value(pointer, blocks) for pointer in at])


def substitute(item: Any, replace: Callable[[Pointer], Any]) -> Any:
    """Replaces each stand-in, in tuples and named tuples too."""
    if not isinstance(item, tuple):
        return replace(item) if isinstance(item, Pointer) else item
    items = [substitute(part, replace) for part in item]
    return tuple(items) if type(item) is tuple else type(item)(*items)


def _value(pointer: Pointer, blocks: Sequence[Any]) -> Any:
    block = blocks[pointer.block]
    if isinstance(pointer, Region):
        return pointer.view(block)
    return block[pointer.first :] if pointer.first else block


@dataclass
class _Example:
    """As much of a tensor as Triton looks at when it compiles."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def _example(pointer: Pointer) -> Any:
    if pointer.dtype is None:
        return 1.0
    return _Example(pointer.dtype, 16 if pointer.aligned else 8)


class _Constants:
    """A tiling whose numbers are each a tl.constexpr, as the compiler of Triton 3.6 needs them."""

    def __init__(self, tiling: Tiling) -> None:
        self._name = repr(tiling)
        vars(self).update({name: tl.constexpr(value) for name, value in asdict(tiling).items()})

    def __repr__(self) -> str:
        return self._name  # It keys the cache of compiled kernels.


@cache
def _options(tiling: Tiling) -> tuple[Any, dict[str, Any]]:
    options = {
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        "maxnreg": tiling.registers,
        # By default the assembler moves loads ahead until it has to spill.
        "ptx_options": "--register-usage-level=3",
    }
    return tiling if triton.knobs.runtime.interpret else _Constants(tiling), options


def run(kernel: Any, programs: int, tiling: Tiling, *arguments: Any, warmup: bool = False) -> Any:
    """Triton's own launch. With `warmup`, it only compiles, and returns the compiled kernel."""
    constants, options = _options(tiling)
    return kernel.run(*arguments, constants, grid=(programs,), warmup=warmup, **options)
