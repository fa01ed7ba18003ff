"""The native SIMD back end for the CPU. The kernels are in csrc/cpu.

They trust their arguments, so every pointer is taken by `_pointer`, which checks the tensor.
"""

from typing import Any

import torch
from torch import Tensor

from hsic_kernels import median
from hsic_kernels.backends import native
from hsic_kernels.backends.interface import Backend, Gradient, State
from hsic_kernels.estimators import Estimator
from hsic_kernels.problem import Operand, Problem

_KERNELS = {"gaussian": 0, "imq": 1, "linear": 2}  # enum Kernel in arguments.h
_TILE = 64  # kTile in tiles.h
_WIDE_INTEGERS = (torch.int32, torch.int64, torch.uint32, torch.uint64)


class CppBackend(Backend):
    """`block` is the side of the square of a Gram matrix that is in scratch memory at once.
    `kept_bytes` is the most that each input's tiles may take between forward and backward.
    """

    def __init__(
        self, instruction_set: str | None = None, block: int = 1024, kept_bytes: int = 30 << 20
    ) -> None:
        if block <= 0 or block % _TILE:
            raise ValueError(f"block must be a positive multiple of {_TILE}, got {block}")
        self._block, self._kept_bytes = block, kept_bytes
        self._missing: str | None = None
        try:
            usable = native.instruction_sets()
            self.instruction_set = instruction_set or usable[0]
            if self.instruction_set not in usable:
                raise ValueError(f"instruction_set must be in {usable}, got {instruction_set!r}")
            self._library = native.load(self.instruction_set)
        except ImportError as error:
            self._missing = str(error)

    def obstacle(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"it runs on the CPU, and the input is on {device}"
        return self._missing

    def describe(self) -> str:
        if not self._library.threaded():
            return f"{self.instruction_set}, 1 thread: the compiler had no OpenMP"
        threads = torch.get_num_threads()
        return f"{self.instruction_set}, {threads} thread{'s' * (threads > 1)}"

    def kept_sizes(self, problem: Problem) -> tuple[int, int]:
        side = (problem.n + _TILE - 1) // _TILE
        matrix = side * (side + 1) // 2 * _TILE * _TILE

        def size(x: Operand, averaged: bool) -> int:
            # With few rows or columns, computing a tile again beats moving it through memory.
            if not averaged and (problem.n < _TILE // 2 or x.data.shape[2] < 16):
                return 0
            length = matrix if averaged else x.members * matrix
            return length if length * problem.dtype.itemsize <= self._kept_bytes else 0

        return size(problem.x, False), size(problem.y, problem.average)

    def hsic_forward(self, problem: Problem, values: Tensor, state: State) -> None:
        with _Call(problem.dtype, problem.x, problem.y) as call:
            doubtful = self._library.hsic_forward(
                call.is_double,
                self._problem(call, problem, state),
                Estimator.of(problem.n),
                call.output(values, (problem.outputs,)),
            )
        if doubtful:
            self._redo_in_float64(problem, doubtful, values)

    def _redo_in_float64(self, problem: Problem, outputs: list[int], values: Tensor) -> None:
        """For values that cancelled too far to have five digits left in float32."""

        def widened(x: Operand, whole: bool) -> Operand:
            if whole or x.members == 1:
                return Operand(_convert(x.data, torch.float64), x.sigma, x.kernel)
            sigma = None if x.sigma is None else x.sigma.expand(x.members)[outputs]
            return Operand(x.data[outputs].double(), sigma, x.kernel)

        x, y = widened(problem.x, False), widened(problem.y, problem.average)
        exact = x.data.new_empty(len(outputs))
        state = State(exact.new_empty(len(outputs), 2, problem.n), exact[:0], exact[:0])
        self.hsic_forward(problem._replace(x=x, y=y), exact, state)
        values[outputs] = exact.to(values.dtype)

    def hsic_backward(
        self, problem: Problem, state: State, incoming: Tensor, to_x: Gradient, to_y: Gradient
    ) -> None:
        incoming = incoming.double().contiguous()
        with _Call(problem.dtype, problem.x, problem.y) as call:
            self._library.hsic_backward(
                call.is_double,
                self._problem(call, problem, state),
                _pointer(incoming, torch.float64, (problem.outputs,)),
                call.gradient(problem.x, to_x),
                call.gradient(problem.y, to_y),
            )

    def gram_forward(self, x: Operand, centred: bool, matrices: Tensor) -> None:
        members, n, _ = x.data.shape
        with _Call(x.dtype, x) as call:
            self._library.gram_forward(
                *self._gram(call, n, centred), call.output(matrices, (members, n, n))
            )

    def gram_backward(self, x: Operand, centred: bool, incoming: Tensor, to_x: Gradient) -> None:
        members, n, _ = x.data.shape
        with _Call(x.dtype, x) as call:
            incoming = incoming.to(call.dtype)
            address = _pointer(incoming, call.dtype, (members, n, n), strided=True)
            self._library.gram_backward(
                *self._gram(call, n, centred), (address, *incoming.stride()), call.gradient(x, to_x)
            )

    def median(self, x: Operand, sigmas: Tensor, slopes: Tensor | None) -> None:
        with _Call(x.dtype, x, needs_sigma=False) as call:
            self._library.median(
                call.is_double,
                *call.inputs,
                median.TIE,
                self._resources(),
                _pointer(sigmas, torch.float64, (x.members,)),
                call.output(slopes, x.data.shape),
            )

    def _resources(self) -> tuple[int, int]:
        return torch.get_num_threads(), self._block

    def _gram(self, call: "_Call", n: int, centred: bool) -> tuple[Any, ...]:
        return call.is_double, *call.inputs, Estimator.of(n) if centred else None, self._resources()

    def _problem(self, call: "_Call", problem: Problem, state: State) -> tuple[Any, ...]:
        x, y, outputs = problem.x, problem.y, problem.outputs
        members_fit = problem.average or (x.members in (1, outputs) and y.members in (1, outputs))
        if y.data.shape[1] != problem.n or not members_fit:
            raise ValueError(f"shapes {tuple(x.data.shape)} and {tuple(y.data.shape)} do not match")
        kept = [0, 0]
        if call.dtype == problem.dtype and (state.kept_x.numel() or state.kept_y.numel()):
            sizes = zip(state[1:], self.kept_sizes(problem), strict=True)
            kept = [_pointer(tiles, call.dtype, (size,)) if size else 0 for tiles, size in sizes]
        offsets = _pointer(state.offsets, torch.float64, (outputs, 2, problem.n))
        return *call.inputs, *kept, problem.average, problem.estimator, offsets, self._resources()


class _Call:
    """The inputs of one native call, all in one type, and kept alive until it ends."""

    def __init__(self, dtype: torch.dtype, *operands: Operand, needs_sigma: bool = True) -> None:
        self.is_double = dtype == torch.float64 or any(_too_wide(x.data) for x in operands)
        self.dtype = torch.float64 if self.is_double else torch.float32
        self._data = [_convert(x.data, self.dtype) for x in operands]
        self._stand_ins: list[tuple[Tensor, Tensor]] = []
        self.inputs = [
            (
                _pointer(data, self.dtype, data.shape, strided=True),
                *data.shape,
                *data.stride()[:2],
                _KERNELS[x.kernel],
                *(_sigma(x) if needs_sigma and x.kernel != "linear" else (0, 0)),
            )
            for x, data in zip(operands, self._data, strict=True)
        ]

    def output(self, tensor: Tensor | None, shape: tuple[int, ...]) -> int:
        if tensor is None:
            return 0
        if tensor.dtype != self.dtype:
            self._stand_ins.append((tensor, torch.empty_like(tensor, dtype=self.dtype)))
            tensor = self._stand_ins[-1][1]
        return _pointer(tensor, self.dtype, shape)

    def gradient(self, x: Operand, to: Gradient) -> tuple[int, int]:
        if to.sigma is not None and x.kernel == "linear":
            raise ValueError("the linear kernel has no bandwidth to differentiate")
        sigma = 0 if to.sigma is None else _pointer(to.sigma, torch.float64, (x.members,))
        return self.output(to.data, x.data.shape), sigma

    def __enter__(self) -> "_Call":
        return self

    def __exit__(self, *_: object) -> None:
        for tensor, stand_in in self._stand_ins:
            tensor.copy_(stand_in)


def _too_wide(x: Tensor) -> bool:
    """Whether these are integers that float32 would round, such as time stamps."""
    return x.dtype in _WIDE_INTEGERS and bool(x.double().abs().max() > 2**24)


def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns x in this type with adjacent columns. It copies only if it must, and repeats once."""
    if x.dtype == dtype and (x.stride(2) == 1 or x.shape[2] == 1):
        return x
    distinct = x[:1] if x.stride(0) == 0 else x
    return x.new_empty(distinct.shape, dtype=dtype).copy_(distinct).expand(x.shape)


def _sigma(x: Operand) -> tuple[int, int]:
    if x.sigma is None:
        raise ValueError(f"the {x.kernel} kernel needs a bandwidth")
    if x.sigma.shape == (1,):
        return _pointer(x.sigma, torch.float64, (1,)), 0
    return _pointer(x.sigma, torch.float64, (x.members,), strided=True), x.sigma.stride(0)


def _pointer(x: Tensor, dtype: torch.dtype, shape: tuple[int, ...], strided: bool = False) -> int:
    contiguous = x.is_contiguous()
    if not (x.is_cpu and x.dtype == dtype and x.shape == shape and (strided or contiguous)):
        raise ValueError(
            f"the native kernels expected a CPU tensor of {dtype} and shape {tuple(shape)}, got "
            f"{x.dtype}, shape {tuple(x.shape)} and strides {x.stride()} on {x.device}"
        )
    reach = x.numel()
    if reach and not contiguous:
        reach = 1 + sum((size - 1) * step for size, step in zip(shape, x.stride(), strict=True))
    # Sharded training frees a tensor's storage and leaves its shape.
    if not 0 < reach <= x.untyped_storage().nbytes() // dtype.itemsize - x.storage_offset():
        raise ValueError(f"a tensor of shape {tuple(shape)} has no storage for its elements")
    address = x.data_ptr()
    if address % dtype.itemsize:
        raise ValueError(f"a tensor of {dtype} starts at an unaligned address; clone it")
    return address
