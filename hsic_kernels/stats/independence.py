"""`independence_test`, and its choice of method."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.core import checks
from hsic_kernels.core.estimators import Estimator
from hsic_kernels.core.spec import DELTA, with_float64
from hsic_kernels.engine.fallback import retrying
from hsic_kernels.kernels import Kernel
from hsic_kernels.stats import conditional, permutation, shifts
from hsic_kernels.stats.gamma import Gamma
from hsic_kernels.stats.modes import plain_arithmetic
from hsic_kernels.stats.progress import Bar
from hsic_kernels.stats.table import Table
from hsic_kernels.stats.variable import Variable

METHODS = "auto", "permutation", "features", "gamma"
MOST_PERMUTED_ROWS = 4096  # Beyond this, "auto" takes features.
# A test by features has the exact statistic up to so many rows, and so many numbers in x and y.
_MOST_ROWS_FOR_THE_STATISTIC, _MOST_COPIED = 16384, 1 << 24
_LONG_PASS = 1e11  # Operations that take a fused pass some seconds. It cannot report its progress.
_FEWEST_CONDITIONAL_ROWS = 20


class _Pair(NamedTuple):
    statistic: float
    pvalue: float


class IndependenceResult(_Pair):
    """The pair (`statistic`, `pvalue`), which also has the name of the `method` that ran."""

    method: str

    def __new__(cls, statistic: float, pvalue: float, method: str = "") -> "IndependenceResult":
        result = super().__new__(cls, statistic, pvalue)
        result.method = method
        return result

    def _replace(self, /, **changes: Any) -> "IndependenceResult":
        return IndependenceResult(**{**self._asdict(), "method": self.method, **changes})

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, method={self.method!r})"


@retrying
@plain_arithmetic
def independence_test(
    x: Any,
    y: Any,
    kernel: Kernel | None = None,
    kernel_y: Kernel | None = None,
    *,
    given: Any = None,
    method: str = "auto",
    permutations: int = 999,
    seed: int | None = None,
    progress: bool = True,
    backend: str = "auto",
) -> IndependenceResult:
    """Tests whether the rows of x are independent of the rows of y, or are so `given` others.

    Args:
        x: (n,) or (n, d): an array, a tensor, a sparse matrix, a data frame or a list, with no
            missing value. Strings and a data frame's categorical columns are categories.
        y: The same, with the same n.
        kernel: The kernel for x, and for y unless `kernel_y` is given. It is used on the data as it
            is. With None, the columns' units do not matter, and several bandwidths are tried.
        kernel_y: The kernel for y.
        given: What to condition on, in the same forms as x. Its units never matter.
        method: "permutation" has an exact level, and takes time n². "features" has an exact level
            too, and is linear in n. "auto" permutes up to 4,096 rows. "gamma" is a quick
            approximation with one bandwidth, which gives way to "auto" where it would not hold.
        permutations: The p-value is (1 + those that reach the statistic) / (1 + permutations).
        seed: Fixes every random choice, on any device. No global generator is used or changed.
        progress: Whether a long run shows a bar, if standard error is a terminal.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        A named tuple of the `statistic`, which is the biased HSIC, and the `pvalue`. Its attribute
        `method` is the one that ran: "permutation", "features", "gamma" or "conditional".

    Example:
        >>> z = np.linspace(-1, 1, 200)
        >>> x, y = z**2 + np.random.default_rng(0).normal(0, 0.1, (2, 200))
        >>> independence_test(x, y, seed=0).pvalue
        0.001
        >>> independence_test(x, y, given=z, seed=0).pvalue > 0.05
        True
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, got {method!r}")
    checks.check_count("permutations", permutations, 1)
    if seed is not None:
        checks.check_count("seed", seed, 0)
    backends.check_name(backend)
    tensors = [with_float64(t) for t in (x, y) if isinstance(t, Tensor)]
    if len(tensors) == 2:
        checks.check_devices(("x", "y"), *tensors)
    device = tensors[0].device if tensors else torch.device("cpu")
    first = Variable(Table("x", x), kernel)
    second = Variable(Table("y", y), kernel if kernel_y is None else kernel_y, "kernel_y")
    first.table.check_same_rows(second.table)
    first.table.check_rows(*((4, "the gamma test") if method == "gamma" else (2, "HSIC")))
    # The gamma test gives the same answer each time, even where it permutes.
    random = np.random.default_rng(0 if seed is None and method == "gamma" else seed)

    if given is not None and getattr(given, "shape", ())[1:] != (0,):  # Not with no columns.
        if method not in ("auto", "features"):
            raise ValueError(f"with given, method must be 'auto' or 'features', got {method!r}")
        first.table.check_same_rows(z := Table("given", given))
        z.check_rows(_FEWEST_CONDITIONAL_ROWS, "a conditional test")
        method = "conditional"
        with Bar("Regressing", conditional.PASSES, progress) as bar:
            found = conditional.test(first, second, Variable(z, None), permutations, random, bar)
    else:
        with Bar("Testing", 1, progress) as bar:
            test = _Unconditional(first, second, device, backend, permutations, random, bar)
            method, found = test.run(method)
    return IndependenceResult(Estimator.of(first.n).scale * found[0], found[1], method)


class _Unconditional(NamedTuple):
    x: Variable
    y: Variable
    device: torch.device
    backend: str
    permutations: int
    random: np.random.Generator
    bar: Bar

    def run(self, method: str) -> tuple[str, tuple[float, float]]:
        """The method that ran, and its tr(KHLH) and p-value."""
        x, y = self.x, self.y
        exact = "permutation" if x.n <= MOST_PERMUTED_ROWS else "features"
        method = exact if method == "auto" else method
        numbers = x.n * (x.columns + y.columns)
        if method == "features" and (x.n > _MOST_ROWS_FOR_THE_STATISTIC or numbers > _MOST_COPIED):
            return method, shifts.test(x, y, self.permutations, self.random, self.bar)
        first, second = (side.blocks(self.device, self.backend) for side in (x, y))
        if method == "gamma":
            if x.n * (numbers + 64 * x.n) > _LONG_PASS:
                self.bar.show()
            trace = (null := Gamma(first, second)).trace
            pvalue = null.pvalues(np.array([trace]), 1 / (1 + self.permutations)).item()
            if not math.isnan(pvalue):
                return method, (trace, pvalue)
            method = exact
        elif method == "features":
            trace = permutation.centre(first, second, False).product
        if method == "features":
            return method, (trace, shifts.test(x, y, self.permutations, self.random, self.bar)[1])
        permutations = permutation.Permutations(first, self.permutations, self.random, self.bar)
        if (x.is_scaled and (y.is_scaled or y.spec == DELTA)) or (y.is_scaled and x.spec == DELTA):
            return method, permutation.grid(first, second, (x.columns, y.columns), permutations)
        return method, permutation.one_kernel(first, second, permutations)
