"""How the device code is told of a kernel.

The commonest kernels are in every compiled kernel, and chosen by a number as it runs. Any other is
a "mixture" of one function over its scales. A call that has one compiles kernels of its own, with
the mixture's constants in their tilings, so that it costs the other calls no registers.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from hsic_kernels.backends.triton.settings import Products, Settings, Tiling
from hsic_kernels.core.functions import MOST_SCALES, BuiltIn, built_in
from hsic_kernels.core.spec import GIVEN, LINEAR, PRECOMPUTED, KernelSpec
from hsic_kernels.kernels import IMQ, Gaussian

# Functions of distance have the positive numbers.
KINDS = {PRECOMPUTED: -1, LINEAR: 0, Gaussian.spec: 1, IMQ.spec: 2}
FIRST_MIXTURE = 3


def _mixtures(kernels: Sequence[KernelSpec]) -> list[KernelSpec]:
    return sorted({*kernels} - {*KINDS, GIVEN})


def kind_of(kernel: KernelSpec, kernels: Sequence[KernelSpec]) -> int:
    """Its number, among the kernels of a call."""
    return KINDS[kernel] if kernel in KINDS else FIRST_MIXTURE + _mixtures(kernels).index(kernel)


@lru_cache(256)
def with_kernels(settings: Settings, kernels: tuple[KernelSpec, ...]) -> Settings:
    mixtures: list[BuiltIn] = list(filter(None, map(built_in, _mixtures(kernels))))

    def told(tiling: Tiling) -> Tiling:
        return replace(
            tiling,
            mixtures=len(mixtures),
            functions=tuple(m.number for m in mixtures),
            halfway=tuple(m.halfway for m in mixtures),
            harmless=tuple(m.harmless for m in mixtures),
            scales=tuple(len(m.factors) for m in mixtures),
            factors=tuple(f for m in mixtures for f in (m.factors * MOST_SCALES)[:MOST_SCALES]),
            reads_matrices=PRECOMPUTED in kernels,
        )

    single, split, exact = (
        Products(told(each.forward), told(each.mean), told(each.weights), each.backward)
        for each in (settings.single, settings.split, settings.exact)
    )
    pack, bank = told(settings.pack), told(settings.bank)
    return replace(settings, single=single, split=split, exact=exact, pack=pack, bank=bank)
