"""The training loop."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from condi.loss import ConditionalILoss
from condi.models import Classifier


class Labelled(NamedTuple):
    inputs: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Schedule:
    """Adam, with a learning rate that falls along a cosine."""

    epochs: int
    batch_size: int
    learning_rate: float


@dataclass(frozen=True)
class OutlierTerm:
    """Adds weight · criterion(features of a batch of outliers) to the cross-entropy."""

    outliers: Tensor
    criterion: ConditionalILoss
    weight: float  # The authors' code uses 16384 λ.
    warmup_epochs: float = 5  # The weight rises linearly from 0, while the queues fill.

    def weight_at(self, epochs_done: float) -> float:
        if epochs_done >= self.warmup_epochs:
            return self.weight
        return self.weight * epochs_done / self.warmup_epochs


def train(
    model: Classifier, inliers: Labelled, schedule: Schedule, term: OutlierTerm | None, seed: int
) -> Iterator[float]:
    """Trains as it is iterated, and yields each epoch's mean loss.

    One seed gives the same inlier batches with and without the outlier term.
    """
    steps = math.ceil(len(inliers.labels) / schedule.batch_size)
    parameters = [*model.parameters(), *(term.criterion.parameters() if term else ())]
    optimizer = torch.optim.Adam(parameters, schedule.learning_rate)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, schedule.epochs * steps)
    inlier_order, outlier_order = (torch.Generator().manual_seed(2 * seed + i) for i in (0, 1))
    for epoch in range(schedule.epochs):
        model.train()
        losses = []
        order = torch.randperm(len(inliers.labels), generator=inlier_order)
        for step, batch in enumerate(order.split(schedule.batch_size)):
            inputs, labels = inliers.inputs[batch], inliers.labels[batch]
            if term:
                # One pass for both, so that any batch normalisation treats them alike.
                drawn = torch.randperm(len(term.outliers), generator=outlier_order)
                inputs = torch.cat([inputs, term.outliers[drawn[: term.criterion.queue.shape[1]]]])
            logits, features = model(inputs)
            loss = cross_entropy(logits[: len(batch)], labels)
            if term:
                weight = term.weight_at(epoch + step / steps)
                loss = loss + weight * term.criterion(features[len(batch) :])
                term.criterion.enqueue(features[: len(batch)], labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            cosine.step()
            losses.append(loss.detach())
        mean = float(torch.stack(losses).mean())
        if not math.isfinite(mean):
            raise FloatingPointError(f"the loss became {mean} in epoch {epoch + 1}")
        yield mean
