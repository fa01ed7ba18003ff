"""The training loop: it holds inliers out, runs the steps, saves, and fits the detector."""

import os
import time
from collections.abc import Iterator, Sized
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from condi import cudnn
from condi.data import holdout
from condi.data.datasets import Data
from condi.data.progress import ProgressBar
from condi.data.seeds import DISTORT, seed_torch, shuffled
from condi.detection.calibration import FALSE_ALARMS, warn_if_too_few
from condi.detection.detector import Detector, batches_of, eval_mode
from condi.errors import InputError, reading
from condi.models import Classifier
from condi.runs import Checkpoint, Run
from condi.settings import Settings
from condi.training.batches import Batches, Transform
from condi.training.inliers import Inliers
from condi.training.trainer import Trainer, choose_device, rank_and_world_size

CHECKPOINT_SECONDS = 300  # A checkpoint is written this often, and at the end of each epoch.
# The scores' statistics are computed from at most this many rows.
_MAX_INLIERS, _MAX_OUTLIERS = 200_000, 10_000


def train(
    model: Classifier,
    inliers: Data,
    outliers: Data | None = None,
    settings: Settings = Settings(),
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    augment: Transform | None = None,
    distort: Transform | None = None,
    device: str | torch.device | None = None,
    workers: int = 0,
    progress: bool = True,
) -> Detector:
    """Trains a model of your own in place, and returns its fitted detector.

    It uses DistributedDataParallel if a process group is initialised.

    Args:
        model: The classifier. It is moved to `device`.
        inliers: A Dataset of (input, label), with integer labels from 0 to num_classes - 1. The
            fraction `settings.holdout` is kept out of training to set the threshold.
        outliers: A Dataset of inputs, or a tensor of shape (m, ...). Each has the shape of an
            inlier, and labels are ignored. "k-base" and "conditional-i-generative" need none.
        settings: The method, the schedule and the score.
        out: A folder for the checkpoint. By default nothing is written.
        resume: Go on from the checkpoint in `out`, if there is one. The result is that of an
            unbroken run if the data draws random numbers only from torch's generator.
        overwrite: Replace a run that is in `out` already, once the new one has finished.
        augment: Maps a batch of training inputs, (n, ...), to an augmented one. It is applied to
            inliers and outliers alike.
        distort: Maps a batch of inliers to outliers of the same shape. Only
            "conditional-i-generative" uses it, and that method needs it.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        workers: The number of processes that load batches. With 0, this process does.
        progress: Whether to show the progress of training on standard error.

    Raises:
        InputError: If the data, the settings or the folder cannot be used.
        FloatingPointError: If training diverges. The last good checkpoint is kept.

    Example:
        >>> import condi, torch
        >>> inliers = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)
        >>> outliers = torch.randn(64, 4) + 5
        >>> model = condi.Classifier(torch.nn.Linear(4, 8), feature_dim=8, num_classes=2)
        >>> settings = condi.Settings(epochs=2)
        >>> detector = condi.train(model, inliers, outliers, settings, progress=False)
        >>> detector.predict(outliers).shape
        torch.Size([64])
    """
    for name, data in [("inliers", inliers), *[("outliers", outliers)] * (outliers is not None)]:
        if not (hasattr(data, "__getitem__") and isinstance(data, Sized) and len(data)):
            raise InputError(
                f"{name} must be a Dataset that is not empty, got {type(data).__name__}"
            )
    if stored := Run(out).load_to_resume() if resume and out is not None else None:
        # A run keeps its score and its split, whatever the defaults are by now.
        kept = "score", "plain_holdout", "match_lengths"
        unset = [name for name in kept if getattr(settings, name) == getattr(Settings, name)]
        settings = replace(settings, **{name: stored["settings"][name] for name in unset})
    del stored
    return train_on(
        model,
        Inliers.of(inliers, holdout.of_dataset(inliers, settings, workers)),
        outliers,
        settings,
        out=out,
        resume=resume,
        overwrite=overwrite,
        augment=augment,
        distort=distort,
        device=device,
        workers=workers,
        progress=progress,
    )


def train_on(
    model: Classifier,
    inliers: Inliers,
    outliers: Data | None,
    settings: Settings,
    *,
    out: str | os.PathLike[str] | None,
    resume: bool,
    overwrite: bool,
    augment: Transform | None = None,
    distort: Transform | None = None,
    device: str | torch.device | None,
    workers: int,
    progress: bool,
    source: dict[str, Any] | None = None,
) -> Detector:
    """`train`, for inliers that have been split.

    `source` is the paths, fingerprints, classes and preprocessing of files, as plain values. It is
    kept in the checkpoint, and `load` rebuilds the model from it.
    """
    generative = settings.method == "conditional-i-generative"
    check_method(settings, outliers is not None, distort is not None)
    training, held_out = inliers.training, inliers.held_out
    if held_out is not None:
        warn_if_too_few(len(held_out), FALSE_ALARMS)
    if inliers.training_parts is not None:
        training = ConcatDataset([training, inliers.training_parts])
    batch_outliers = training if generative else None if settings.method == "k-base" else outliers
    rank, world_size = rank_and_world_size()
    batches = Batches(
        training,
        batch_outliers,
        settings,
        augment,
        distort if generative else None,
        rank,
        world_size,
    )
    device, run, is_main = choose_device(device), None if out is None else Run(out), rank == 0
    sizes = [inliers.given, 0 if outliers is None else len(outliers)]
    state: Checkpoint = {"settings": asdict(settings), "sizes": sizes, "source": source}
    state |= {"step": 0, "sums": {}, "history": [], "detector": None}

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(cudnn.flags(deterministic=True, benchmark=False))
        stored = (
            stack.enter_context(run.lock_for_training(resume, overwrite, is_main)) if run else None
        )
        trainer = Trainer(model, settings, batches.steps_per_epoch, device)
        if run and stored:
            _check_resumable(run, stored, state)
            with reading(run.in_training, "a checkpoint of this model"):
                trainer.load_state_dict(state := stored | {"source": source})

        def save() -> None:
            trainer.check_finite()
            if run and is_main:
                run.save(state | trainer.state_dict())

        detector = Detector(model, settings)
        if state["detector"]:
            detector.load_state_dict(state["detector"])
            if run and is_main:
                run.finish()
            return detector
        bar = stack.enter_context(
            ProgressBar(settings.method, state["step"], len(batches), progress and is_main)
        )
        saved = state["step"] if stored else None
        try:
            for _ in _train_steps(trainer, batches, state, held_out, bar, workers):
                save()
                saved = state["step"]
        except FloatingPointError as error:
            kept = (
                f" {run.in_training} is kept, from step {saved}."
                if run and saved is not None
                else ""
            )
            raise FloatingPointError(
                f"{error} after {state['step']} steps.{kept} Try a lower learning rate or weight."
            ) from None
        trainer.broadcast_buffers()
        seed_torch(DISTORT, settings.seed)
        fit_outliers = None if outliers is None else _subsample(outliers, _MAX_OUTLIERS)
        if fit_outliers is None and generative and distort:
            fit_outliers = (distort(x) for x, _ in batches_of(_subsample(training, _MAX_OUTLIERS)))
        state["detector"] = detector.fit(
            _subsample(training, _MAX_INLIERS), fit_outliers, held_out, inliers.held_out_parts
        ).state_dict()
        save()
        if run and is_main:
            run.finish()
    return detector


def _train_steps(
    trainer: Trainer,
    batches: Batches,
    state: Checkpoint,
    held_out: Data | None,
    bar: ProgressBar,
    workers: int,
) -> Iterator[None]:
    """Runs the remaining steps, keeps `state` current, and yields whenever a checkpoint is due."""
    trainer.model.train()
    due, sums = 0.0, state["sums"]
    for batch in batches.starting_at(state["step"], workers):
        for name, value in trainer.step(state["step"], batch).items():
            sums[name] = sums.get(name, 0) + value
        state["step"] += 1
        bar.step()
        if state["step"] % batches.steps_per_epoch == 0:
            record = {name: sums.pop(name) / batches.steps_per_epoch for name in list(sums)}
            if held_out is not None:
                record["held_out_accuracy"] = _accuracy(trainer.model, held_out)
            state["history"].append(record)
            bar.epoch(len(state["history"]), trainer.settings.epochs, record)
        # The sums are empty exactly when an epoch has just ended.
        if not sums or time.monotonic() > due:
            yield
            due = time.monotonic() + CHECKPOINT_SECONDS


def _accuracy(model: Classifier, data: Data) -> float:
    with eval_mode(model) as device:
        hits = [model(x.to(device))[0].argmax(1).cpu() == labels for x, labels in batches_of(data)]
    return float(torch.cat(hits).double().mean())


def _subsample(data: Data, max_rows: int) -> Data:
    """At most `max_rows` rows of the data. They are chosen at random, but the same in every run."""
    return (
        data
        if len(data) <= max_rows
        else Subset(data, sorted(shuffled(len(data), 0)[:max_rows].tolist()))
    )


def check_method(settings: Settings, has_outliers: bool, can_distort: bool) -> None:
    if settings.method == "conditional-i-generative":
        if not can_distort:
            raise InputError(
                "conditional-i-generative needs images and a model that is not frozen, or a "
                "`distort` of your own"
            )
    elif not has_outliers and settings.method != "k-base":
        raise InputError(f"the method {settings.method} needs outliers")
    elif not has_outliers and settings.score == "outlier-distance":
        raise InputError("the score 'outlier-distance' needs training outliers")


def _check_resumable(run: Run, stored: Checkpoint, state: Checkpoint) -> None:
    """Raises an InputError unless the settings and the data are those of the stored run."""
    for name, value in state["settings"].items():
        if (old := getattr(Settings(**stored["settings"]), name)) != value:
            raise InputError(
                f"{run.folder}: was started with {name} = {old}, and cannot go on with {value}"
            )
    old, new = ((x["sizes"], (x["source"] or {}).get("fingerprints")) for x in (stored, state))
    if old != new:
        raise InputError(f"{run.folder}: was started on other data, and cannot go on with this")
