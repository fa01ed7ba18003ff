"""Triton's interpreter, made quick enough for the suite, and as strict as a GPU on request."""

import dataclasses
from contextlib import contextmanager
from functools import lru_cache
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from threadpoolctl import ThreadpoolController
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from hsic_kernels.backends.triton import launch
from hsic_kernels.backends.triton.settings import Products, Settings, Tiling, with_halves

BUILDER = interpreter.interpreter_builder


def products(square, backward):
    """The fields of Settings that hold these tilings."""
    return {
        name: Products(*(with_halves(tiling, halves) for tiling in (*[square] * 3, backward)))
        for halves, name in enumerate(["exact", "single", "split"])
    }


def quick(capability, n):
    """The interpreter's time goes mostly by operations, so these tiles fit n, not a GPU. Above 128
    rows they are smaller: it takes three strips for a tile to have a mirror image. With one tile,
    64 columns count as wide."""
    whole = min(max(1 << (n - 1).bit_length(), 16), 512)
    side = whole if n <= 128 else whole // 4
    square = Tiling(side, side, depth=64, chunk=32, pairs=side)
    strip = Tiling(whole, whole, chunk=256, step=2)
    return Settings(
        programs=2,
        **products(square, Tiling(min(whole, 256), side, chunk=64)),
        together=True,
        pack=strip,
        collect=strip,
        square=Tiling(whole, whole),
        ties=Tiling(whole, whole, chunk=64),
        bank=dataclasses.replace(strip, chunk=32),
        narrowest_slice=32,
        stored_from=(32, 0),
    )


def speed_up():
    """Drops costs that change no result, and most of the time with them: overflow checks whose
    outcome it ignores, setting the language up for every nested call, and working out again what
    follows from a type."""
    BUILDER.options = dataclasses.replace(BUILDER.options, sanitize_overflow=False)
    # numpy's threads spin between small products, which starves other test processes.
    ThreadpoolController().select(internal_api="openblas").limit(limits=1)
    set_up = interpreter._patch_lang

    def set_up_once(function):
        scope = set_up(function)
        interpreter._patch_builtin(tl.core, BUILDER, scope)
        interpreter._patch_lang_core(tl.core, scope)
        return scope

    interpreter._patch_lang = set_up_once
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)

    to_numpy, describe, known = interpreter._get_np_dtype, tl.tensor.__init__, {}
    numpy_types = {}

    def numpy_type(kind):
        if (name := kind.scalar.name) not in numpy_types:
            numpy_types[name] = to_numpy(kind)
        return numpy_types[name]

    def describe_once(self, handle, kind):
        shape = tuple(kind.shape) if kind.is_block() else ()
        if shape not in known:
            describe(self, handle, kind)
            known[shape] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, kind, kind.scalar
        self.shape, self.numel = known[shape]

    interpreter._get_np_dtype, tl.tensor.__init__ = numpy_type, describe_once
    semantic = interpreter.interpreter_semantic
    semantic.scalar_constant = lru_cache(1024, typed=True)(semantic.scalar_constant)


def _truncate(values, largest):
    """Toward zero, to the last of 24 bits of `largest`."""
    unit = np.ldexp(1.0, np.frexp(largest)[1] - 24)
    return np.trunc(values / unit) * unit


def tensor_core_product(a, b, total):
    """A pessimistic model: exact products, added eight at a time. Each of them and the running sum
    is first cut off at the last bit of the largest, with no guard bit, and so is the result."""
    assert a.dtype == b.dtype == np.float16
    a, b, total = a.astype(np.float64), b.astype(np.float64), total.astype(np.float64)
    for k in range(0, a.shape[1], 8):
        terms = np.concatenate([a.T[k : k + 8, :, None] * b[k : k + 8, None, :], total[None]])
        total = _truncate(terms, np.abs(terms).max(0)).sum(0)
        total = _truncate(total, total)
    return total.astype(np.float32)


@contextmanager
def tensor_cores():
    """Products round as on a GPU. By itself, the interpreter would flatter them."""

    plain = BUILDER.create_dot

    def dot(a, b, total, *rest):
        if a.data.dtype == np.float64:
            return plain(a, b, total, *rest)
        return interpreter.TensorHandle(tensor_core_product(a.data, b.data, total.data), tl.float32)

    with mock.patch.object(BUILDER, "create_dot", dot):
        yield


@contextmanager
def strictly():
    """Programs run last to first, and may touch nothing outside the tensors of their launch."""
    spans = []
    run, load, store = launch.run, BUILDER.create_masked_load, BUILDER.create_masked_store
    place, atomic = BUILDER.set_grid_idx, BUILDER.create_atomic_rmw

    def checked_run(kernel, programs, tiling, *arguments):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        spans[:] = [(x.data_ptr(), x.data_ptr() + _reach(x)) for x in tensors]
        run(kernel, programs, tiling, *arguments)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high < end for start, end in spans), "out of bounds"

    def checked_load(pointers, mask, other, *rest):
        check(pointers, mask)
        # The interpreter itself takes a single 0 for no `other`.
        is_open = other is None and pointers.data.size > 1
        if is_open and pointers.get_element_ty() in (tl.float32, tl.float64):
            # A GPU leaves anything there.
            kind = pointers.get_element_ty()
            junk = np.full(pointers.data.shape, np.nan, interpreter._get_np_dtype(kind))
            other = interpreter.TensorHandle(junk, kind)
        return load(pointers, mask, other, *rest)

    def checked_store(pointers, value, mask, *rest):
        check(pointers, mask)
        return store(pointers, value, mask, *rest)

    def checked_atomic(operation, pointers, value, mask, *rest):
        check(pointers, mask)
        return atomic(operation, pointers, value, mask, *rest)

    with (
        mock.patch.object(launch, "run", checked_run),
        mock.patch.multiple(
            BUILDER,
            create_masked_load=checked_load,
            create_masked_store=checked_store,
            create_atomic_rmw=checked_atomic,
            set_grid_idx=lambda x, y, z: place(BUILDER.grid_dim[0] - 1 - x, y, z),
        ),
    ):
        yield


def _reach(x):
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size() if x.numel() else 0
