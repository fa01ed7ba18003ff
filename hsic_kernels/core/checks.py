"""Checks of the public functions' arguments. Each error names the argument and its value."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.core.arrays import Data, from_array
from hsic_kernels.core.spec import (
    GIVEN,
    PRECOMPUTED,
    Inputs,
    KernelSpec,
    Spec,
    batch_shape,
)
from hsic_kernels.kernels import Kernel, check_bandwidth


def as_tensor(argument: str, x: Data, beside: Any = None) -> Tensor:
    """Checks a tensor or an array. An array goes to the device of `beside`, if that is a tensor."""
    if isinstance(x, np.ndarray):
        x = from_array(argument, x).to(beside.device if isinstance(beside, Tensor) else "cpu")
    check_tensor(argument, x)
    return x


def check_tensor(argument: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{argument} must be a torch.Tensor or a NumPy array, got {type(x).__name__}"
        )
    if x.dtype.is_complex or x.is_quantized:
        raise TypeError(f"{argument} must hold real numbers, got {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        layout = "a nested one" if x.is_nested else x.layout
        raise TypeError(f"{argument} must be a dense tensor, got {layout}")


def check_features(argument: str, x: Tensor) -> None:
    check_tensor(argument, x)
    if not 1 <= x.dim() <= 3:
        hint = f"; for one row a sample, pass {argument}.flatten(1)" if x.dim() > 3 else ""
        raise ValueError(
            f"{argument} must have shape (n,), (n, d) or (batch, n, d), got {tuple(x.shape)}{hint}"
        )
    if x.dim() > 1 and x.shape[-1] == 0:
        raise ValueError(f"{argument} must have at least one column, got shape {tuple(x.shape)}")


def as_rows(argument: str, x: Data) -> Tensor:
    """Returns (n,) or (n, d), with all but the first dimension flattened."""
    x = as_tensor(argument, x)
    if x.dim() == 0:
        raise ValueError(f"{argument} must have shape (n, ...), got a scalar")
    return x.flatten(1) if x.dim() > 2 else x


def as_list(argument: str, xs: Iterable[Data]) -> list[Any]:
    if isinstance(xs, (Tensor, np.ndarray, Mapping)) or not isinstance(xs, Iterable):
        hint = f"; pass {argument}.values()" if isinstance(xs, Mapping) else ""
        raise TypeError(f"{argument} must be a list of tensors, got {type(xs).__name__}{hint}")
    if not (tensors := list(xs)):
        raise ValueError(f"{argument} must hold at least one tensor")
    return tensors


def check_rows(argument: str, x: Tensor, least: int, purpose: str) -> None:
    if (n := batch_shape(x)[1]) < least:
        raise ValueError(f"{purpose} needs n >= {least} rows, but {argument} has n = {n}")


def check_devices(arguments: tuple[str, str], x: Tensor, y: Tensor) -> None:
    first, second = arguments
    if x.device != y.device:
        raise ValueError(
            f"{first} and {second} must be on the same device, got {x.device} and {y.device}"
        )


def check_batches(members_x: int, members_y: int) -> None:
    if members_x != members_y and members_x != 1 and members_y != 1:
        raise ValueError(
            f"the batch sizes of x and y must be equal or 1, got {members_x} and {members_y}"
        )


def check_pair(arguments: tuple[str, str], x: Tensor, y: Tensor, unbiased: bool) -> None:
    check_devices(arguments, x, y)
    first, second = arguments
    rows_x, rows_y = batch_shape(x)[1], batch_shape(y)[1]
    if rows_x != rows_y:
        raise ValueError(
            f"{first} and {second} must have the same number of rows, got {rows_x} and {rows_y}"
        )
    if unbiased:
        check_rows(first, x, 4, "unbiased HSIC")
    check_rows(first, x, 2, "HSIC")


def check_count(argument: str, value: int, least: int, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral, torch.SymInt)):
        raise TypeError(f"{argument} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{argument} must be at least {least}, got {value}")
    if most is not None and value > most:
        raise ValueError(f"{argument} must be at most {most}, got {value}")


def check_labels(argument: str, labels: Tensor, rows: int | None = None) -> None:
    check_tensor(argument, labels)
    if labels.is_floating_point():
        raise TypeError(f"{argument} must be a tensor of integers, got {labels.dtype}")
    if labels.dim() != 1 or (labels.shape[0] == 0 if rows is None else labels.shape[0] != rows):
        shape = "(count,) with count >= 1" if rows is None else f"({rows},)"
        raise ValueError(f"{argument} must have shape {shape}, got {tuple(labels.shape)}")


def kernel_spec(argument: str, kernel: Kernel) -> KernelSpec:
    """Raises unless it is a kernel."""
    if not isinstance(getattr(type(kernel), "spec", None), KernelSpec):
        raise TypeError(f"{argument} must be a kernel, such as Gaussian(), got {kernel!r}")
    return kernel.spec


def check_has_rows(user: str, kernel: Kernel) -> None:
    if kernel_spec("kernel", kernel) == PRECOMPUTED:
        raise ValueError(f"{user} joins rows, so it cannot take Precomputed()")


def check_matrices(argument: str, x: Tensor, kernel: KernelSpec) -> None:
    if kernel == PRECOMPUTED and (x.dim() < 2 or x.shape[-1] != x.shape[-2]):
        raise ValueError(
            f"under Precomputed(), {argument} must have shape (n, n) or (batch, n, n), "
            f"got {tuple(x.shape)}"
        )


def check_sigma(argument: str, sigma: Any, members: int) -> None:
    """The type and shape of a tensor. A number was checked when its kernel was made."""
    if not isinstance(sigma, Tensor):
        return
    if sigma.is_complex() or sigma.dtype == torch.bool:
        raise TypeError(f"{argument}.sigma must hold real numbers, got {sigma.dtype}")
    if sigma.numel() != 1 and sigma.shape != (members,):
        other = f" or shape ({members},)" if members != 1 else ""
        raise ValueError(f"{argument}.sigma must have one element{other}, got {tuple(sigma.shape)}")


def check_sigma_values(kernel: Any = None, kernel_y: Any = None) -> None:
    """Takes each kernel's sigma. Off the CPU, reading one would wait, so a bad one gives NaN."""
    for argument, sigma in ("kernel.sigma", kernel), ("kernel_y.sigma", kernel_y):
        if isinstance(sigma, Tensor) and sigma.is_cpu:
            for value in sigma.tolist() if sigma.dim() == 1 else [sigma.item()]:
                check_bandwidth(argument, value)


def names(spec: Spec) -> tuple[str, str]:
    """What errors call the two inputs."""
    return ("q", "bank") if spec.mode == "class_mean" or spec.kernel_y == GIVEN else ("x", "y")


def check_call(spec: Spec, inputs: Inputs) -> None:
    """All that can be checked without reading the data."""
    x, y, sigma_x, sigma_y = inputs
    class_mean = spec.mode == "class_mean"
    name_x, name_y = names(spec)
    check_features(name_x, x)
    check_matrices(name_x, x, spec.kernel_x)
    members_x = batch_shape(x)[0]
    check_sigma("kernel", sigma_x, 1 if class_mean else members_x)
    if spec.mode in ("gram", "centered_gram", "median") and y is None:
        purpose = "the median rule" if spec.mode == "median" else "a Gram matrix"
        return check_rows(name_x, x, 1, purpose)
    check_features(name_y, y)
    check_matrices(name_y, y, spec.kernel_y)
    members_y, n, _ = batch_shape(y)
    if class_mean and (y.dim() != 3 or members_y == 0):
        raise ValueError(
            f"bank must have shape (classes, n, d) with classes >= 1, got {tuple(y.shape)}"
        )
    check_pair((name_x, name_y), x, y, spec.unbiased)
    if not class_mean:
        check_batches(members_x, members_y)
    check_sigma("kernel" if sigma_y is sigma_x else "kernel_y", sigma_y, members_y)
    if spec.kernel_y == GIVEN and (batch_shape(y) != (1, n, n) or y.dtype != torch.float64):
        raise ValueError(f"a given Gram matrix must be float64 of shape {(n, n)}")
