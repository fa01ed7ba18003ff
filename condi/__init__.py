"""Trains out-of-distribution detectors by the Conditional-i method (Wang et al., NeurIPS 2022)."""

from condi.detection.detector import Detector
from condi.errors import InputError
from condi.loss import ConditionalILoss
from condi.models import Classifier
from condi.pipeline import load, train_files
from condi.settings import Settings
from condi.training.loop import train

__all__ = [
    "Classifier",
    "ConditionalILoss",
    "Detector",
    "InputError",
    "Settings",
    "load",
    "train",
    "train_files",
]
