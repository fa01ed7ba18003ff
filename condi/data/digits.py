"""scikit-learn's bundled 8 x 8 digits, split by class for out-of-distribution detection."""

from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor
from torch.utils.data import TensorDataset

CLASSES, PIXELS = 5, 64


class Digits(NamedTuple):
    train: TensorDataset  # Digits 0 to 4.
    test: TensorDataset
    train_outliers: Tensor  # 5 to 7.
    test_outliers: Tensor  # 8 and 9, which training never sees.


def load() -> Digits:
    pixels, digits = load_digits(return_X_y=True)
    inputs, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    (inliers,) = (digits < CLASSES).nonzero()
    parts = train_test_split(inliers, test_size=0.3, stratify=digits[inliers], random_state=0)
    train, test = (TensorDataset(inputs[rows], labels[rows]) for rows in parts)
    return Digits(train, test, inputs[(labels >= CLASSES) & (labels < 8)], inputs[labels >= 8])
