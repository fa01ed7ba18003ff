"""Trains out-of-distribution detectors by the Conditional-i method (Wang et al., NeurIPS 2022).

`train_files` trains on files, as `condi train` does, and `load` opens the run that it writes.
`train` takes a `Classifier` and data sets of your own. All three return a `Detector`. For a
training loop of your own, `ConditionalILoss` is the loss alone.
"""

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
