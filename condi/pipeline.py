"""From files to a run's folder, and from that to a detector."""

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
    """What `condi train` does. `changes` are Settings, and win over the preset and the defaults.

    To resume, nothing but `out` is needed.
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
    """The detector of a finished run. One that was trained with a model of your own needs another
    such `model`, to load the weights into."""
    return restore(Run(run).load(mmap=True), Run(run), model, device)


def restore(
    state: Checkpoint, run: Run, model: Classifier | None = None, device: str | None = None
) -> Detector:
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
