"""Inputs on which the usual HSIC code loses its digits.

Each takes standard normal rows and returns the input and a bandwidth, in units of the rows'
typical distance, at which the kernel still tells rows apart.
"""

import torch


def ordinary(x):
    return x, 1


def wide_bandwidth(x):
    return x, 20


def narrow_bandwidth(x):
    return x, 0.2


def offset(x):
    return x + 1000, 1


def collapsed(x):
    return x[0] + 1e-3 * x, 1


def _clusters(x, count, distance):
    return x + distance * x[torch.arange(len(x)) % count]


def far_clusters(x):
    return _clusters(x, 3, 1e3), 1


def very_far_clusters(x):
    # One cluster is at the origin, so it has digits that any centring rounds away.
    return x + 1e6 * (torch.arange(len(x)) % 2)[:, None], 1


def clusters_within_bandwidth(x):
    return _clusters(x, 3, 1e3), 1e3


def _wild(x, size):
    x = x.clone()
    x[1 :: max(len(x) // 3, 4)] *= size
    return x


def wild_rows(x):
    return _wild(x, 1e4), 1


def collapsed_with_wild_rows(x):
    return _wild(1e-3 * x, 1e5), 1


def collapsed_with_one_wild_row(x):
    # The unbiased estimator's centring removes this row altogether, and with it six digits.
    return torch.cat([100 * x[:1], 1e-3 * x[1:]]), 1


def duplicates(x):
    return x[torch.arange(len(x)) % (len(x) // 3 + 2)], 1


def wild_duplicates(x):
    x = x.clone()
    x[-2:] = 1e6 * x[-1]
    return x, 1


def ties(x):
    return x.round(), 1


def tiny(x):
    return 1e-6 * x, 1e-6


def huge(x):
    return 1e8 * x, 1e8


TRAPS = [ordinary, wide_bandwidth, offset, collapsed]
HARD = [
    *TRAPS,
    narrow_bandwidth,
    far_clusters,
    very_far_clusters,
    clusters_within_bandwidth,
    wild_rows,
    collapsed_with_wild_rows,
    collapsed_with_one_wild_row,
    duplicates,
    wild_duplicates,
    ties,
    tiny,
    huge,
]


def pair(case, n, d, seed=0, dependence=0.5):
    """Returns float32 x and y, both made hard in the same way, and their bandwidth."""
    generator = torch.Generator().manual_seed(seed)
    x, noise = torch.randn(2, n, d, generator=generator)
    (x, sigma), (y, _) = case(x), case(dependence * x + (1 - dependence**2) ** 0.5 * noise)
    return x, y, sigma * (2 * d) ** 0.5
