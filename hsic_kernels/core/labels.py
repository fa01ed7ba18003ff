"""Telling equal rows from others.

For Delta, a back end gets each row as the 8 bytes of its key. Products of such small integers are
exact in every type, so the product formula gives equal rows a distance of exactly 0, and all others
1 or more. The cost is that of 8 columns, however many classes there are.
"""

import torch
from torch import Tensor

KEY_BYTES = 8
# Odd numbers whose bits look random: the fractions of the roots of 2, 3 and 5.
_MIXERS = 0x6A09E667F3BCC909, -0x4498517A7B3558C5, 0x3C6EF372FE94F82B
_AT_ONCE = 1 << 16, 1 << 24  # Numbers that are hashed together, on the CPU and elsewhere.


def keys(x: Tensor) -> Tensor:
    """(members, n, 1) int64 for (members, n, d). Equal rows share theirs, and others do not.

    It is the number itself if there is one column, and otherwise a hash.
    """
    members, _, d = x.shape
    if d == 1:
        return _bits(x)
    salts, found = torch.arange(d, device=x.device) * _MIXERS[0], []
    for rows in x.split(max(_AT_ONCE[not x.is_cpu] // max(members * d, 1), 1), 1):
        bits = _bits(rows) + salts
        for mixer in _MIXERS[1:]:
            bits.bitwise_xor_(bits >> 32).mul_(mixer)
        found.append(bits.bitwise_xor_(bits >> 32).sum(2, keepdim=True))
    return found[0] if len(found) == 1 else torch.cat(found, 1)


def as_bytes(x: Tensor, dtype: torch.dtype) -> Tensor:
    """(members, n, KEY_BYTES), contiguous. A row that is not finite becomes NaN."""
    digits = keys(x).clone(memory_format=torch.contiguous_format).view(torch.uint8).to(dtype)
    return digits.add_((x * 0).sum(2, keepdim=True)) if x.is_floating_point() else digits


def _bits(x: Tensor) -> Tensor:
    # Adding 0 turns -0 into 0.
    return (x.double() + 0.0).view(torch.int64) if x.is_floating_point() else x.long()
