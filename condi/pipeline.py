"""Trains a run from files, and loads a finished run as a detector."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset

from condi import data
from condi.data import Schema, clusters, holdout, lengths
from condi.data.augmentation import Distort, ShiftAndMirror
from condi.data.preprocessed import PreprocessedDataset
from condi.data.preprocessing import PREPROCESSING_BY_KIND, Images, Preprocessing
from condi.data.pretrained import FINE_TUNED, Frozen
from condi.data.samples import OUTLIER_LABEL
from condi.data.seeds import MODEL, seed_torch
from condi.detection.detector import Detector
from condi.errors import InputError, import_torchvision, reading
from condi.models import Classifier, is_built_in
from condi.runs import Checkpoint, Run
from condi.settings import Settings, defaults_for, preset_values
from condi.training.inliers import (
    Inliers,
    for_clusters,
    note_rare_classes,
    with_parts,
    without_outliers,
)
from condi.training.loop import check_method, train_on
from condi.training.trainer import choose_device

PathLike = str | os.PathLike[str]
Source = Any  # A path, or a data frame.


def train_files(
    inliers: Source | None,
    outliers: Source | Sequence[Source] | None = (),
    *,
    out: PathLike,
    preset: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    workers: int = 0,
    progress: bool = True,
    label_column: str | None = None,
    text_column: str | None = None,
    id_column: str | None = None,
    ignore_columns: Sequence[str] = (),
    encoding: str | None = None,
    decimal: str | None = None,
    keep_minus_one: bool = False,
    **changes: Any,
) -> Detector:
    """Reads the data, builds a model that suits it, and trains a detector, as `condi train` does.

    Args:
        inliers: A file or folder of images, feature vectors, rows of a table or texts,
            or a data frame. docs/data.md lists the formats. When resuming, None means the run's
            own path. Without labels, or with one class, the model learns clusters.
        outliers: One of those or several, with unlabelled data of the same kind, which are joined.
            With none, the default method is "k-base", or "conditional-i-generative" for images
            from scratch. When resuming, the default is the run's own paths.
        out: The run's folder, where the checkpoint is written.
        preset: The paper's settings for "cifar-100", "imagenet" or "20ng".
        resume: Go on from the checkpoint in `out`, if there is one. The settings and the data must
            be those that the run started with, and need not be given again.
        overwrite: Replace a run that is in `out` already, once the new one has finished.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        workers: The number of processes that load batches. With 0, this process does.
        progress: Whether to show the progress of training on standard error.
        label_column: The column of a table that holds the labels. By default "label".
        text_column: The column that holds the text, which is then all that the model sees. By
            default "text". A table without it is a table of features.
        id_column: A column that is no feature, and that `condi score` copies to its output. For a
            table of features, by default "id".
        ignore_columns: Other columns that are no features.
        encoding: That of the text files, such as "cp1252" or "utf-16". By default UTF-8.
        decimal: "." or ",", for a table whose numbers do not show their decimal mark.
        keep_minus_one: Whether the label -1 is a class. Otherwise its rows are outliers.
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
    run = Run(out)
    run.check_can_start(resume, overwrite)
    is_one = isinstance(outliers, str | os.PathLike) or data.tables.is_frame(outliers)
    outliers = [outliers] if is_one else list(outliers or ())
    stored = run.load_to_resume() if resume else None
    if stored and not stored["source"]:
        raise InputError(f"{out}: was trained from Python; resume it with condi.train")
    before, stored_settings = (stored["source"], stored["settings"]) if stored else (None, None)
    del stored  # The loss's queues can be large.
    if before:
        old_inliers, *old_outliers = before["paths"]
        inliers, outliers = old_inliers if inliers is None else inliers, outliers or old_outliers
        if any(source is None for source in (inliers, *outliers)):
            raise InputError(f"{out}: was started on a data frame; give that again to resume it")
    if inliers is None:
        raise InputError(
            f"{out}: has no checkpoint to resume; give the inliers"
            if resume
            else "give the inliers"
        )
    Settings(**(stored_settings or {}) | changes)  # A mistake shows before any file is read.

    schema = _schema_of(before).given(
        label_column=label_column,
        text_column=text_column,
        id_column=id_column,
        ignore_columns=ignore_columns,
        encoding=encoding,
        decimal=decimal,
    )
    whole = data.read(inliers, schema=schema)
    features = tuple(whole.items.names) if whole.kind == "table" else ()
    schema = replace(schema, kind=whole.kind, features=features, required=())
    splits = OUTLIER_LABEL not in before["classes"] if before else not keep_minus_one
    inlier_samples, *labelled_outliers = without_outliers(whole) if splits else [whole]
    classes = before["classes"] if before else inlier_samples.classes()
    sets = [whole, *(data.read(source, schema=schema) for source in outliers)]
    outlier_samples = [*sets[1:], *labelled_outliers]
    given = stored_settings or defaults_for(whole.kind, changes, bool(outlier_samples))
    method = changes.get("method", given.get("method", Settings.method))
    settings = Settings(**given | (preset_values(preset, method) if preset else {}) | changes)
    maker = _preprocessing_class(whole.kind, settings)
    check_method(settings, bool(outlier_samples), issubclass(maker, Images))
    if not (outlier_samples or before or "method" in changes):
        warnings.warn(f"there are no outliers, so the method is {method}", stacklevel=1)
    if before:  # Another release may fit the same data in another way.
        preprocessing = maker(**before["preprocessing"])
    else:
        preprocessing = maker.fit(inlier_samples, settings)
    preprocessing.device = choose_device(device)
    for samples in outlier_samples:  # Before any time is spent on the inliers.
        preprocessing.prepared(samples)
    rows = holdout.of_samples(preprocessing.prepared(inlier_samples), settings)
    if not before:
        note_rare_classes(inlier_samples, rows)
    if len(classes) == 1:
        classes = for_clusters(inlier_samples, classes[0], len(rows.training))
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
    is_labelled = len(set(classes)) > 1
    every = PreprocessedDataset(inlier_samples, preprocessing, classes if is_labelled else None)
    every = every.cached()
    if not is_labelled:
        every.targets = (
            before["clusters"] if before else clusters.assign(every, rows.training, model)
        )
    split = Inliers.of(every, rows)
    if whole.kind == "text" and settings.match_lengths:
        split, texts = with_parts(split, every, rows, preprocessing, settings)
        outlier_samples = [lengths.matched(each, texts, settings) for each in outlier_samples]
    parts = [PreprocessedDataset(samples, preprocessing).cached() for samples in outlier_samples]
    source = {
        "paths": [
            None if data.tables.is_frame(each) else str(Path(each).absolute())
            for each in (inliers, *outliers)
        ],
        "fingerprints": [data.fingerprint(preprocessing.prepared(samples)) for samples in sets],
        "kind": inlier_samples.kind,
        "classes": classes,
        "clusters": None if is_labelled else every.targets,
        "schema": asdict(schema),
        "preprocessing": asdict(preprocessing),  # type: ignore[call-overload]
    }
    detector = train_on(
        model,
        split,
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
    return _reading_files(detector, source, preprocessing)


def _schema_of(source: dict[str, Any] | None) -> Schema:
    return Schema(**{"kind": source["kind"]} | source.get("schema", {})) if source else Schema()


def _preprocessing_class(kind: str, settings: Settings) -> type[Preprocessing]:
    if kind in FINE_TUNED and not is_built_in(settings.model):
        return FINE_TUNED[kind] if settings.fine_tune else Frozen
    if settings.fine_tune:
        raise InputError("fine_tune needs a pretrained model, and images or text")
    return PREPROCESSING_BY_KIND[kind]


def _reading_files(
    detector: Detector, source: dict[str, Any], preprocessing: Preprocessing
) -> Detector:
    detector.classes, detector.preprocessing = source["classes"], preprocessing
    detector.schema = _schema_of(source).for_later_files()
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
        preprocessing = None
        if source:
            maker = _preprocessing_class(source["kind"], settings)
            preprocessing = maker(**source["preprocessing"])
            preprocessing.device = choose_device(device)
        if model is None:
            if preprocessing is None:
                raise InputError(f"{run.folder}: has a model of its own; pass one to condi.load")
            with torch.random.fork_rng([]):
                model = preprocessing.model(settings.model, len(source["classes"]))
        model.load_state_dict(state["model"])
        detector = Detector(model.to(choose_device(device)).eval(), settings)
        detector.load_state_dict(state["detector"])
        return _reading_files(detector, source, preprocessing) if preprocessing else detector
