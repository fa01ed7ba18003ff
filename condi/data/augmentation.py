"""Random transforms of batches of images, which are (n, 3, size, size) in uint8."""

from dataclasses import dataclass

import torch
from torch import Tensor

from condi.errors import import_torchvision


@dataclass(frozen=True)
class ShiftAndMirror:
    """Shifts each image by up to an eighth of its side, and mirrors it with probability 1/2."""

    size: int

    def __call__(self, batch: Tensor) -> Tensor:
        v2, margin = import_torchvision("transforms.v2.functional"), self.size // 8
        corners = torch.randint(2 * margin + 1, (len(batch), 2)).tolist()
        images = zip(v2.pad(batch, [margin]), corners, strict=True)
        batch = torch.stack([v2.crop(x, *corner, self.size, self.size) for x, corner in images])
        return torch.where(torch.rand(len(batch), 1, 1, 1) < 0.5, v2.horizontal_flip(batch), batch)


@dataclass(frozen=True)
class Distort:
    """Makes outliers from inliers, for Conditional-i-generative (Wang et al., NeurIPS 2022).

    It applies RandAugment with 5 operations of magnitude 30, and then CutMix with alpha `cutmix`
    unless that is 0.
    """

    cutmix: float = 0

    def __call__(self, batch: Tensor) -> Tensor:
        v2 = import_torchvision("transforms.v2")
        transform = v2.Compose([v2.ToPILImage(), v2.RandAugment(5, 30), v2.PILToTensor()])
        batch = torch.stack([transform(image) for image in batch])
        if self.cutmix:
            no_labels = torch.zeros(len(batch), dtype=torch.int64)
            batch, _ = v2.CutMix(alpha=self.cutmix, num_classes=1)(batch, no_labels)
        return batch
