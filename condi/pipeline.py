"""Trains a run from files, and loads a finished run as a detector."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset

from condi import data
from condi.data.augmentation import Distort, ShiftAndMirror
from condi.data.preprocessing import PREPROCESSING_BY_KIND, Images, PreprocessedDataset
from condi.data.seeds import MODEL, seed_torch
from condi.detection.detector import Detector
from condi.errors import InputError, import_torchvision, reading
from condi.models import Classifier
from condi.runs import Checkpoint, Run
from condi.settings import Settings, defaults_for, preset_values
from condi.training.loop import train
from condi.training.trainer import choose_device

PathLike = str | os.PathLike[str]


def train_files(
    inliers: PathLike | None,
    outliers: PathLike | Sequence[PathLike] = (),
    *,
    out: PathLike,
    preset: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    workers: int = 0,
    progress: bool = True,
    **changes: Any,
) -> Detector:
    """Reads the data, builds a model that suits it, and trains a detector, as `condi train` does.

    Args:
        inliers: A file or folder of labelled images, feature vectors of shape (n, d), or texts.
            docs/data.md lists the formats. When resuming, None means the run's own path.
        outliers: One path or several, with unlabelled data of the same kind. Several are joined.
            The methods "k-base" and "conditional-i-generative" need none. When resuming, the
            default is the run's own paths.
        out: The run's folder, where the checkpoint is written.
        preset: The paper's settings for "cifar-100", "imagenet" or "20ng".
        resume: Go on from the checkpoint in `out`, if there is one. The settings and the data must
            be those that the run started with, and need not be given again.
        overwrite: Replace a run that is in `out` already.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        workers: The number of processes that load batches. With 0, this process does.
        progress: Whether to show the progress of training on standard error.
        **changes: Fields of Settings. They win over the preset, and that over the defaults.

    Returns:
        The fitted detector, which preprocesses its inputs as in training.

    Raises:
        InputError: If the data, the settings or the folder cannot be used.
        FloatingPointError: If training diverges. The last good checkpoint is kept.

    Example:
        >>> import pathlib, tempfile
        >>> import condi, numpy as np
        >>> x = np.random.default_rng(0).normal(size=(40, 4))
        >>> with tempfile.TemporaryDirectory() as name:
        ...     inliers, outliers, run = (pathlib.Path(name, p) for p in ("a.npz", "b.npz", "run"))
        ...     np.savez(inliers, features=x, labels=["cat", "dog"] * 20)
        ...     np.savez(outliers, features=x + 5)
        ...     detector = condi.train_files(inliers, outliers, out=run, epochs=1, progress=False)
        >>> detector.classes, detector.predict(x[:3]).shape
        (['cat', 'dog'], torch.Size([3]))
    """
    run, stored_settings = Run(out), None
    run.check_can_start(resume, overwrite)
    outliers = [outliers] if isinstance(outliers, str | os.PathLike) else outliers
    if resume and run.checkpoint.exists():
        stored = run.load()
        if not stored["source"]:
            raise InputError(f"{out}: was trained from Python; resume it with condi.train")
        stored_settings, (old_inliers, *old_outliers) = (
            stored["settings"],
            stored["source"]["paths"],
        )
        inliers, outliers = inliers or old_inliers, outliers or old_outliers
    if inliers is None:
        raise InputError(
            f"{out}: has no checkpoint to resume; give the inliers"
            if resume
            else "give the inliers"
        )
    method = Settings(**(stored_settings or {}) | changes).method
    changes = (preset_values(preset, method) if preset else {}) | changes

    paths = [inliers, *outliers]
    inlier_samples, *outlier_samples = sets = [data.read(path) for path in paths]
    settings = Settings(**(stored_settings or defaults_for(inlier_samples.kind, method)) | changes)
    classes, preprocessing = (
        inlier_samples.classes(),
        PREPROCESSING_BY_KIND[inlier_samples.kind].fit(inlier_samples, settings),
    )
    with torch.random.fork_rng([]):
        seed_torch(MODEL, settings.seed)
        model = preprocessing.model(settings.model, len(classes))
    transforms: dict[str, Any] = {}
    if isinstance(preprocessing, Images):
        import_torchvision("transforms")
        transforms = {
            "distort": Distort(settings.cutmix),
            "augment": ShiftAndMirror(preprocessing.size) if settings.augment else None,
        }
    parts = [PreprocessedDataset(samples, preprocessing).cached() for samples in outlier_samples]
    source = {
        "paths": [str(Path(path).absolute()) for path in paths],
        "fingerprints": [data.fingerprint(samples) for samples in sets],
        "kind": inlier_samples.kind,
        "classes": classes,
        "preprocessing": asdict(preprocessing),  # type: ignore[call-overload]
    }
    detector = train(
        model,
        PreprocessedDataset(inlier_samples, preprocessing, classes).cached(),
        ConcatDataset(parts) if parts else None,
        settings,
        out=out,
        resume=resume,
        overwrite=overwrite,
        device=device,
        workers=workers,
        progress=progress,
        source=source,
        **transforms,
    )
    detector.classes, detector.preprocessing = classes, preprocessing
    return detector


def load(run: PathLike, model: Classifier | None = None, device: str | None = None) -> Detector:
    """Opens a finished run, and returns its detector.

    Args:
        run: The folder that was `out` in training.
        model: For a run that `train` wrote, a Classifier of the same architecture, into which the
            weights are loaded. A run from `train_files` or `condi train` needs none.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.

    Raises:
        InputError: If the folder holds no finished run, or the model is missing or does not fit.

    Example:
        >>> import pathlib, tempfile
        >>> import condi, numpy as np
        >>> x = np.random.default_rng(0).normal(size=(40, 4))
        >>> with tempfile.TemporaryDirectory() as name:
        ...     inliers, run = pathlib.Path(name, "inliers.npz"), pathlib.Path(name, "run")
        ...     np.savez(inliers, features=x, labels=["cat", "dog"] * 20)
        ...     _ = condi.train_files(inliers, out=run, method="k-base", epochs=1, progress=False)
        ...     condi.load(run).predict(x[:3]).shape
        torch.Size([3])
    """
    return restore(Run(run).load(mmap=True), Run(run), model, device)


def restore(
    state: Checkpoint, run: Run, model: Classifier | None = None, device: str | None = None
) -> Detector:
    """Builds the detector from a checkpoint that has been read already. See `load`."""
    with reading(run.checkpoint, "a checkpoint of this model"):
        if not state["detector"]:
            raise InputError(f"{run.folder}: has not finished; go on with condi train --resume")
        source, settings = state["source"], Settings(**state["settings"])
        preprocessing = (
            PREPROCESSING_BY_KIND[source["kind"]](**source["preprocessing"]) if source else None
        )
        if model is None:
            if preprocessing is None:
                raise InputError(f"{run.folder}: has a model of its own; pass one to condi.load")
            with torch.random.fork_rng([]):
                model = preprocessing.model(settings.model, len(source["classes"]))
        model.load_state_dict(state["model"])
        detector = Detector(model.to(choose_device(device)).eval(), settings)
        detector.load_state_dict(state["detector"])
        if preprocessing:
            detector.classes, detector.preprocessing = source["classes"], preprocessing
        return detector
