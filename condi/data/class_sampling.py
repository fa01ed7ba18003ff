"""Chooses the classes for a step of ConditionalILoss, from a seed and the step's number.

No generator's state is involved. So the choice is the same on every process and device, resumes
from a state_dict, works under torch.compile, and never waits for the device.
"""

import torch
from torch import Tensor

_MASK = 2**32 - 1


def _mix(x: Tensor) -> Tensor:
    """A permutation of 32-bit numbers, in which each bit depends on all. No product overflows."""
    for factor in 0x2C1B3C6D, 0x297A2D39, 0x5BD1E995:
        x = ((x ^ (x >> 15)) * factor + 1) & _MASK
    return x ^ (x >> 16)


def at_random(num_classes: int, count: int, seed: Tensor, step: Tensor) -> Tensor:
    """Returns `count` distinct classes: those with the highest of distinct, pseudo-random keys."""
    key = _mix(_mix(_mix(seed >> 32) ^ (seed & _MASK)) ^ (step & _MASK))
    return _mix(_mix(torch.arange(num_classes, device=step.device)) ^ key).topk(count).indices


def in_turn(num_classes: int, count: int, seed: Tensor, step: Tensor) -> Tensor:
    """Returns the `count` classes after those of the step before, wrapping round at the end."""
    return (step * count + torch.arange(count, device=step.device)) % num_classes


ORDERS = {"random": at_random, "in_turn": in_turn}
