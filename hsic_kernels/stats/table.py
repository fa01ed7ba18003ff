"""Reads arrays, tensors, sparse matrices and data frames as columns of numbers and categories."""

import sys
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hsic_kernels.core import checks

Array: TypeAlias = NDArray[Any]
_CHECKED_AT_ONCE = 1 << 22  # Numbers.


class Part(NamedTuple):
    """Adjacent columns of numbers, or one column of categories."""

    values: Any  # (n, columns): an array or a CSR or CSC matrix. It may be the user's own memory.
    levels: int = 0  # The number of categories, whose codes the values are. 0 for numbers.

    def take(self, rows: slice | Array) -> Array:
        """A dense float64 copy."""
        if is_sparse(self.values):
            return np.asarray(self.values[rows].toarray(order="C"), np.float64)
        if isinstance(rows, slice) or not self.values.flags.c_contiguous:
            return np.array(self.values[rows], np.float64, order="C")
        return np.asarray(self.values.take(rows, 0), np.float64)


class Table:
    """An input that has passed the checks: (n,) or (n, d), with no missing or infinite value.

    Strings, and a data frame's categorical columns, become codes. Booleans stay numbers, because
    any kernel on 0 and 1 is a kernel on two categories.
    """

    def __init__(self, name: str, x: Any) -> None:
        self.name, self.parts = name, list(_parts(name, x))
        self.width = sum(part.values.shape[1] for part in self.parts)
        if not self.width:
            raise ValueError(f"{name} must have at least one column, got shape {np.shape(x)}")
        self.n: int = self.parts[0].values.shape[0]
        if len(bad := np.unique(np.concatenate([_bad_rows(part) for part in self.parts]))):
            raise ValueError(
                f"{name} has a missing or infinite value in {len(bad)} of its rows, first in row "
                f"{bad[0]}; drop those rows from every input, or fill them in"
            )

    @property
    def has_categories(self) -> bool:
        return any(part.levels for part in self.parts)

    def take(self, rows: slice | Array) -> Array:
        """(rows, width) in float64, with categories as their codes."""
        taken = [part.take(rows) for part in self.parts]
        return taken[0] if len(taken) == 1 else np.hstack(taken)

    def read_integers_as_classes(self, most: int) -> None:
        """If it is one column of integers with no more than so many values."""
        values = self.parts[0].values
        if self.width == 1 and values.dtype.kind in "iu" and not is_sparse(values):
            levels, codes = np.unique(values[:, 0], return_inverse=True)
            if len(levels) <= most:
                self.parts = [_categories(codes)]

    def check_same_rows(self, other: "Table") -> None:
        if self.n != other.n:
            raise ValueError(
                f"{self.name} and {other.name} must have the same number of rows, "
                f"got {self.n} and {other.n}"
            )

    def check_rows(self, least: int, purpose: str) -> None:
        if self.n < least:
            raise ValueError(f"{purpose} needs n >= {least} rows, but {self.name} has n = {self.n}")


def is_sparse(x: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # If nothing has imported it, x is none of its kinds.
    return sparse is not None and bool(sparse.issparse(x))


def _parts(name: str, x: Any) -> Iterator[Part]:
    if hasattr(x, "iloc"):  # pandas
        dtype, *others = {x.dtype} if x.ndim == 1 else set(x.dtypes) or {None}
        if not others and isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            yield Part(x.to_numpy().reshape(len(x), x.shape[1] if x.ndim == 2 else 1))
            return
        for column in [x] if x.ndim == 1 else (column for _, column in x.items()):
            yield _pandas_column(name, column)
    elif hasattr(x, "__arrow_c_stream__") or hasattr(x, "__arrow_c_array__"):  # Arrow and Polars
        yield from _arrow_columns(name, x)
    elif is_sparse(x):
        _check_kind(name, x.dtype, "biuf")
        matrix = x if x.ndim == 2 else x.reshape(-1, 1)
        yield Part(matrix if matrix.format in ("csr", "csc") else matrix.tocsr())
    else:
        array = _as_array(name, x)
        if array.dtype.kind in "OUST":
            yield from (_column(name, column) for column in array.T)
        else:
            yield _numbers(name, array)


def _as_array(name: str, x: Any) -> Array:
    """(n, d), with NaN or None for what is masked."""
    if isinstance(x, Tensor):
        checks.check_tensor(name, x)
        known = not x.is_floating_point() or x.dtype in (torch.float32, torch.float64)
        x = (x if known else x.float()).numpy(force=True)
    elif hasattr(x, "categories") and hasattr(x, "codes"):  # A pandas Categorical.
        x = np.array([str(code) if code >= 0 else None for code in x.codes], object)
    try:
        array = np.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers or categories: {error}") from None
    if array.dtype.kind in "US" and not isinstance(x, np.ndarray):
        array = np.array(x, object)  # numpy has made text of any numbers beside the text.
    if np.ma.is_masked(x):
        array = np.where(x.mask, np.nan if array.dtype.kind in "biuf" else np.array(None), array)
    if array.ndim not in (1, 2):
        hint = "; flatten each sample to one row" if array.ndim > 2 else ""
        raise ValueError(f"{name} must have shape (n,) or (n, d), got {array.shape}{hint}")
    return array if array.ndim == 2 else array[:, None]


def _check_kind(name: str, dtype: Any, kinds: str) -> None:
    if dtype.kind not in kinds:
        raise TypeError(f"{name} must hold real numbers or categories, but it holds {dtype}")


def _numbers(name: str, array: Array) -> Part:
    if array.dtype.kind in "mM":  # Dates and durations.
        array = np.where(np.isnat(array), np.nan, array.astype(np.int64))
    _check_kind(name, array.dtype, "biuf")
    return Part(array)


def _categories(codes: Array) -> Part:
    """Numbers the codes that occur from 0 on. A negative one marks a missing value, and stays."""
    occurs = np.bincount(codes.astype(np.int64) + 1, minlength=2)[1:] > 0
    renumbered = np.append(occurs.cumsum() - 1, -1).astype(np.int32)
    return Part(renumbered[codes][:, None], max(int(occurs.sum()), 1))


def _column(name: str, column: Array) -> Part:
    """One column of any type."""
    if column.dtype.kind not in "OUST":
        return _numbers(name, column[:, None])
    values = column.tolist()
    kinds = set(map(type, values)) - {type(None)}
    if not any(issubclass(kind, (str, bytes)) for kind in kinds):
        try:
            return Part(column.astype(np.float64)[:, None])
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold real numbers or categories: {error}") from None
    others = [v for v in values if not isinstance(v, (str, bytes))] if len(kinds) > 1 else []
    for value in others:
        if value is not None and not (isinstance(value, Real) and value != value):
            raise TypeError(
                f"a column of {name} mixes text with {value!r}; make it all numbers or all text"
            )
    # In sorted order, so that the codes do not depend on the order of the rows.
    levels = sorted((v for v in set(values) if isinstance(v, (str, bytes))), key=str)
    codes = {level: code for code, level in enumerate(levels)}
    return _categories(np.array([codes.get(value, -1) for value in values], np.int64))


def _pandas_column(name: str, column: Any) -> Part:
    if column.dtype.name == "category":
        return _categories(column.cat.codes.to_numpy())
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return _column(name, column.to_numpy())
    if column.dtype.kind in "biuf":  # A type with its own mark for missing values.
        return _column(name, column.to_numpy(np.float64, na_value=np.nan))
    if column.dtype.kind in "mM":
        return _column(name, column.to_numpy(f"{column.dtype.kind}8[us]"))
    return _column(name, column.to_numpy(object, na_value=None))


def _arrow_columns(name: str, x: Any) -> Iterator[Part]:
    import pyarrow as pa

    whole = pa.chunked_array(x if hasattr(x, "__arrow_c_stream__") else [pa.array(x)])
    for column in whole.flatten():
        if pa.types.is_dictionary(column.type):
            yield _categories(
                column.combine_chunks().indices.cast("int64").fill_null(-1).to_numpy()
            )
        else:
            yield _column(name, column.to_numpy())


def _bad_rows(part: Part) -> Array:
    values, none = part.values, np.empty(0, np.int64)
    if part.levels:
        return np.flatnonzero(values < 0)
    if values.dtype.kind != "f":
        return none
    if is_sparse(values):
        bad = ~np.isfinite(values.data)
        return values.tocoo().row[bad] if bad.any() else none
    step = max(_CHECKED_AT_ONCE // max(values.shape[1], 1), 1)
    found = [none]
    for start in range(0, len(values), step):
        if not (finite := np.isfinite(values[start : start + step])).all():
            found.append(start + np.flatnonzero(~finite.all(1)))
    return np.concatenate(found)
