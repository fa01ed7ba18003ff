"""One step of training, for every method, on one process or many."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from condi import cudnn
from condi.data.seeds import DROPOUT, seed_torch
from condi.errors import InputError
from condi.models import Classifier
from condi.settings import Settings
from condi.training import methods
from condi.training.batches import Batch
from condi.training.methods import Outputs
from hsic_kernels import gather_rows


def rank_and_world_size() -> tuple[int, int]:
    """This process's rank and the number of processes, or (0, 1) without a process group."""
    distributed = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Checks that the named device exists. With no name, it takes a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = torch.device("meta")
    gpus = torch.cuda.device_count()
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= gpus):
        raise InputError(f"device must be cpu or one of {gpus} CUDA device(s), got {name!r}")
    return device


def _precision(settings: Settings, device: torch.device) -> torch.dtype:
    """The type of the forward pass: the one in the settings, or else 16 bits on a GPU only."""
    if settings.precision:
        dtype: torch.dtype = getattr(torch, settings.precision)
        return dtype
    if device.type != "cuda":
        return torch.float32
    with torch.cuda.device(device):
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16


class Trainer:
    """Holds the model, the method's loss and the optimiser, and updates them a batch at a time."""

    def __init__(
        self, model: Classifier, settings: Settings, steps_per_epoch: int, device: torch.device
    ) -> None:
        self.model, self.settings, self.steps_per_epoch = (
            model.to(device),
            settings,
            steps_per_epoch,
        )
        self.device, self.dtype = device, _precision(settings, device)
        term = methods.build(settings, model.head.out_features, model.head.in_features)
        self.term = term and term.to(device)
        self.optimizer = self._new_optimizer(
            all(p.is_floating_point() and p.is_contiguous() for p in model.parameters())
        )
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.rank, world_size = rank_and_world_size()
        self._ddp_model: nn.Module = model
        if world_size > 1:  # A pretrained model may have parts that no embedding depends on.
            unused = settings.fine_tune
            self._ddp_model = DistributedDataParallel(model, find_unused_parameters=unused)

    def _new_optimizer(self, fused: bool) -> torch.optim.Optimizer:
        """Unless Adam is `fused`, it takes a third of a small model's step."""
        settings, parameters = self.settings, self.model.parameters()
        options: dict[str, Any] = {
            "lr": settings.learning_rate,
            "weight_decay": settings.weight_decay,
        }
        if settings.optimizer == "sgd":
            return torch.optim.SGD(parameters, momentum=0.9, nesterov=True, **options)
        return torch.optim.Adam(parameters, fused=fused or None, **options)

    def step(self, step: int, batch: Batch) -> dict[str, float]:
        """Trains on one batch, and returns the values for the training curves.

        The learning rate, the loss's weight and the dropout masks follow from the number `step`.
        """
        if self.dtype != torch.bfloat16:
            return self._step(step, batch)
        # The backward pass is inside too, as activation checkpointing runs layers again there.
        with cudnn.recurrent_layers_without_autocast(self.model):
            return self._step(step, batch)

    def _step(self, step: int, batch: Batch) -> dict[str, float]:
        settings, epochs_done = self.settings, step / self.steps_per_epoch
        seed_torch(DROPOUT, settings.seed, step, self.rank, device=self.device)
        inliers, labels, outliers = self._forward(batch)
        loss = nn.functional.cross_entropy(inliers.logits, labels)
        logged = {
            "cross_entropy": loss,
            "accuracy": (inliers.logits.argmax(1) == labels).float().mean(),
        }
        if self.term:
            self.term.adapt(inliers, epochs_done)
            logged["outlier_loss"] = self.term(inliers, labels, outliers)
            loss = loss + self.term.weight_at(epochs_done) * logged["outlier_loss"]
        total, *values = torch.stack([loss, *logged.values()]).tolist()
        if not math.isfinite(total):
            raise FloatingPointError(f"the loss became {total}")
        for group in self.optimizer.param_groups:
            group["lr"] = (
                settings.learning_rate * (1 + math.cos(math.pi * epochs_done / settings.epochs)) / 2
            )
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return dict(zip(logged, values, strict=True))

    def _forward(self, batch: Batch) -> tuple[Outputs, Tensor, Outputs | None]:
        """Returns the inliers' outputs, their labels and the outliers' outputs, of all processes.

        Every process then computes the same loss on the whole batch, whichever rows it loaded.
        """
        classes, rows = self.model.head.out_features, len(batch.labels)
        for label in map(int, batch.labels.aminmax()):
            if not 0 <= label < classes:
                raise InputError(f"labels must be from 0 to {classes - 1}, got {label}")
        # One pass for inliers and outliers, so that batch normalisation treats them alike.
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = self._ddp_model(batch.inputs.to(self.device))
        logits, features = (x.float() for x in outputs)
        labels = gather_rows(batch.labels.to(self.device))
        if not self.term:
            return self._gathered(logits, features), labels, None
        sizes = [rows, len(logits) - rows]
        inliers, outliers = zip(
            logits.split_with_sizes(sizes), features.split_with_sizes(sizes), strict=True
        )
        return self._gathered(*inliers), labels, self._gathered(*outliers)

    def _gathered(self, logits: Tensor, features: Tensor) -> Outputs:
        if self._ddp_model is self.model:
            return Outputs(logits, features)
        joined = gather_rows(torch.cat([logits, features], 1))  # One exchange for both.
        return Outputs(*joined.tensor_split([logits.shape[1]], 1))

    def check_finite(self) -> None:
        """Raises a FloatingPointError if a weight is not finite, or a buffer holds NaN.

        A step checks its loss before the update, so it cannot tell if that update overflowed.
        """
        tensors = *self.model.parameters(), *self.model.buffers()
        if any(x.isnan().any() for x in tensors) or any(
            p.isinf().any() for p in self.model.parameters()
        ):
            raise FloatingPointError("the model's weights stopped being finite")

    def broadcast_buffers(self) -> None:
        """Copies the first process's buffers, such as batch norm's statistics, to the others."""
        for buffer in self.model.buffers() if self._ddp_model is not self.model else ():
            dist.broadcast(buffer, 0)

    def _parts(self) -> dict[str, Any]:
        """The objects whose state is saved, by their keys in the checkpoint."""
        parts = {
            "model": self.model,
            "term": self.term,
            "optimizer": self.optimizer,
            "scaler": self.scaler,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A run goes on with the arithmetic that it began with.
        self.optimizer = self._new_optimizer(state["optimizer"]["param_groups"][0].get("fused"))
        for name, part in self._parts().items():
            if state[name]:  # A gradient scaler that was disabled has saved an empty state.
                part.load_state_dict(state[name])
