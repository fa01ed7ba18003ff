"""The class that causal.py registers. Only this module needs causal-learn in order to load."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from causallearn.utils.cit import CIT_Base

from hsic_kernels.kernels import Kernel
from hsic_kernels.stats.independence import independence_test
from hsic_kernels.stats.table import Array, Table


class HSICTest(CIT_Base):  # type: ignore[misc]
    def __init__(
        self,
        data: Array,
        kernel: Kernel | None = None,
        permutations: int = 999,
        seed: int | None = 0,
        categorical: Iterable[int] = (),
        **options: Any,
    ) -> None:
        super().__init__(data, **options)
        Table("data", data)  # A missing value is reported now, and under this name.
        self._kernel, self._permutations, self._seed = kernel, permutations, seed
        self._categorical = {range(data.shape[1])[column] for column in categorical}
        settings = repr((kernel, permutations, seed, sorted(self._categorical)))
        self.check_cache_method_consistent("hsic", hashlib.sha256(settings.encode()).hexdigest())

    def __call__(self, X: int, Y: int, condition_set: Iterable[int] | None = None) -> float:
        first, second, given, key = self.get_formatted_XYZ_and_cachekey(X, Y, condition_set)
        if key not in self.pvalue_cache:
            kernels = [
                None if side[0] in self._categorical else self._kernel for side in (first, second)
            ]
            if kernels[0] is not None and kernels[1] is None:  # y would take x's kernel.
                first, second, kernels = second, first, kernels[::-1]
            self.pvalue_cache[key] = independence_test(
                self._columns(first),
                self._columns(second),
                kernels[0],
                kernels[1],
                given=self._columns(given) if given else None,
                permutations=self._permutations,
                seed=self._seed,
                progress=False,
            ).pvalue
        return float(self.pvalue_cache[key])

    def _columns(self, columns: list[int]) -> Array:
        values: Array = self.data[:, columns]
        if categories := [i for i, column in enumerate(columns) if column in self._categorical]:
            text = values[:, categories].astype(np.str_)
            values = values.astype(object)
            values[:, categories] = text
        return values
