"""What held-out inliers say about a score: its threshold, its p-values, and which kinds of inlier
score so high that they need an allowance."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from condi.data.holdout import is_rare

FALSE_ALARMS = 0.05
# Parts that are cut out at random say less than texts that were written short, or nothing.
_SHORT_FALSE_ALARMS = 0.1
_SHORT_GROUPS, _FEWEST_SHORT = 5, 40


def warn_if_too_few(held_out: int, false_alarms: float) -> None:
    if held_out < (needed := math.ceil(1 / false_alarms - 1 - 1e-9)):
        warnings.warn(
            f"it takes {needed:,} held-out inliers to promise {100 * false_alarms:g}% of false "
            f"alarms; with {held_out:,}, expect {100 / (held_out + 1):.2g}%",
            stacklevel=3,
        )


def threshold(held_out: Tensor, false_alarms: float) -> float:
    # The + 1 counts the new inlier among the held-out ones. If there are too few for this rate,
    # the highest score is the best threshold that they allow.
    rank = min(math.ceil((len(held_out) + 1) * (1 - false_alarms) - 1e-9), len(held_out))
    return float(held_out.kthvalue(max(rank, 1)).values)


def p_values(held_out: Tensor, scores: Tensor) -> Tensor:
    """The conformal p-value: (1 + the held-out scores that are at least as high) / (1 + all)."""
    higher = len(held_out) - torch.searchsorted(held_out.sort().values, scores.contiguous())
    return (1 + higher.double()) / (1 + len(held_out))


def class_allowances(scores: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
    """What to take off the scores of each rare class, so that no more of it is flagged than of the
    rest. `sizes` is each class's number of training rows, and the others are of held-out rows."""
    allowances, rare = torch.zeros(len(sizes), dtype=torch.float64), is_rare(sizes.numpy())
    if not len(common := scores[~torch.from_numpy(rare)[labels]]):
        return allowances
    usual, limit = float(common.median()), threshold(common, FALSE_ALARMS)
    for number in np.flatnonzero(rare):
        if count := len(own := scores[labels == number]):
            high = threshold(own, FALSE_ALARMS)
            if count < 1 / FALSE_ALARMS - 1:
                # A few rows show where the class lies, and roughly how widely, but not its tail.
                width = max(limit - usual, 2 * float(own.std(correction=0)))
                high = max(high, float(own.mean()) + width * (1 + 2 / count))
            allowances[number] = max(high - limit, 0)
    return allowances


def length_allowances(whole: Tensor, parts: Tensor, lengths: Tensor, full: float) -> Tensor:
    """What to take off a short text's score, as (log length, allowance) at some rising lengths.

    `whole` and `parts` are the scores of held-out texts and of parts of them, which have `lengths`.
    From the length `full` on there is no allowance.
    """
    short, points = lengths.argsort()[: int((lengths < full).sum())], []
    if groups := min(len(short) // _FEWEST_SHORT, _SHORT_GROUPS):
        limit = threshold(whole, FALSE_ALARMS)
        for rows in short.tensor_split(groups):
            excess = threshold(parts[rows], _SHORT_FALSE_ALARMS) - limit
            points.append([float(lengths[rows].log1p().mean()), max(excess, 0)])
    return torch.tensor([*points, [math.log1p(full), 0]], dtype=torch.float64)


def allowance_at(lengths: Tensor, allowances: Tensor) -> Tensor:
    found = np.interp(lengths.log1p().cpu().numpy(), *allowances.cpu().numpy().T)
    return torch.from_numpy(found).to(lengths.device)
