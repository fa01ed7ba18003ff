"""Trains out-of-distribution detectors by the Conditional-i method (Wang et al., NeurIPS 2022)."""

from condi.loss import ConditionalILoss

__all__ = ["ConditionalILoss"]
