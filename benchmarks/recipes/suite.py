"""The tasks on which the default score was chosen, and the other tasks on which it is tested.

In both, a Task's `test` is its test inliers and then its sets of test outliers. The tasks for
choosing use no row that is a test row of any task.
"""

import gzip
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits, make_blobs

from benchmarks.recipes import tasks
from benchmarks.recipes.study import Task
from condi import data

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET, DINO = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
Save = Callable[[Path, np.ndarray], Path]  # Writes these rows, and returns the file.


def _by_class(
    name: str,
    out: Path,
    save: Save,
    labels: np.ndarray,
    roles: Sequence[Collection[Any]],
    most: int = 4000,
    **settings: Any,
) -> Task:
    """`roles` is the classes of the inliers, the training outliers and the test outliers. A third
    of the inliers is for testing."""
    (folder := out / "data" / name).mkdir(parents=True, exist_ok=True)
    order = np.random.default_rng(0).permutation(len(labels))
    inliers, exposed, unseen = (order[np.isin(labels[order], list(role))] for role in roles)
    test, training = np.split(inliers[: most * 3 // 2], [min(len(inliers) // 3, most // 2)])
    return Task(
        name,
        save(folder / "training", training),
        [save(folder / "exposed", exposed[:most])] if len(exposed) else [],
        [],
        settings,
        [save(folder / "test", test), save(folder / "unseen", unseen[: most // 2])],
    )


def _arrays(kind: str, x: np.ndarray, y: np.ndarray) -> tuple[Save, np.ndarray]:
    def save(stem: Path, rows: np.ndarray) -> Path:
        np.savez(path := stem.with_suffix(".npz"), **{kind: x[rows]}, labels=y[rows])
        return path

    return save, y


def _texts(path: Path) -> tuple[Save, np.ndarray]:
    found = data.read(path)

    def save(stem: Path, rows: np.ndarray) -> Path:
        lines = (json.dumps({"text": found.items[i], "label": found.labels[i]}) for i in rows)
        (file := stem.with_suffix(".jsonl")).write_text("\n".join(lines), encoding="utf-8")
        return file

    return save, np.array(found.labels, int)


def _table(mlbench: Path, name: str, label: str) -> tuple[Save, np.ndarray]:
    """Its classes are numbered from the largest to the smallest."""
    import rdata

    frame = rdata.read_rda(mlbench / f"{name}.rda", default_encoding="ascii")[name]
    frame = frame.rename(columns={label: "label"})
    ranks = {name: rank for rank, name in enumerate(frame["label"].value_counts().index)}

    def save(stem: Path, rows: np.ndarray) -> Path:
        frame.iloc[rows].to_csv(path := stem.with_suffix(".csv"), index=False)
        return path

    return save, np.array([ranks[name] for name in frame["label"]])


def _fashion(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def _blobs(out: Path) -> Task:
    near, labels = make_blobs(4500, 16, centers=45, center_box=(-2.5, 2.5), random_state=0)
    roles = range(5), range(5, 25), range(25, 45)
    return _by_class("clusters", out, *_arrays("features", near, labels), roles)


def _lumps(out: Path) -> Task:
    """Each class is twelve small clusters, so that its mean says little."""
    x, lumps = make_blobs(
        9000, 10, centers=240, cluster_std=0.6, center_box=(-2, 2), random_state=1
    )
    return _by_class(
        "lumps", out, *_arrays("features", x, lumps % 20), (range(10), range(10, 15), range(15, 20))
    )


def for_choosing(
    folder: Path, mlbench: Path, fashion: Path, out: Path, precision: str
) -> list[Task]:
    cifar = tasks.cifar("", folder, out)
    news = tasks.newsgroups("", folder, out)
    with np.load(cifar.inliers) as file:
        images = _arrays("images", file["images"], file["labels"])
    texts, digits = _texts(news.inliers), _arrays("features", *load_digits(return_X_y=True))

    x, y = _fashion(fashion, "train")
    clothes = _arrays("features", x[:, ::3, ::3].reshape(len(x), -1), y)

    def pictures(name: str, **settings: Any) -> Task:
        roles = (0, 1, 2, 3, 4, 6), (), (5, 7, 8, 9)
        task = _by_class(name, out, *images, roles, precision=precision, **settings)
        return replace(task, outliers=cifar.outliers, test=task.test + cifar.validation)

    def posts(name: str, **settings: Any) -> Task:
        roles = [c for c in range(20) if c % 4], (), range(0, 20, 4)
        task = _by_class(
            name, out, *texts, roles, precision=precision, tokens="letters", **settings
        )
        return replace(task, outliers=news.outliers[:1], test=task.test + news.validation[::2])

    def table(name: str, label: str, *roles: Collection[int]) -> Task:
        return _by_class(name.lower(), out, *_table(mlbench, name, label), roles, 2000)

    small = {"model": "wrn-10-1", "image_size": 16, "epochs": 20, "batch_size": 64}
    return [
        _blobs(out),
        _lumps(out),
        _by_class("clothes", out, *clothes, ((0, 2, 5, 7, 8), (3, 9), (1, 4, 6)), 3000),
        _by_class("digits", out, *digits, (range(5), (5, 6), (7, 8, 9))),
        table("Vehicle", "Class", (0, 1), (2,), (3,)),
        table("Vowel", "Class", range(6), (6, 7), (8, 9, 10)),
        table("Glass", "Type", (0, 1), (2,), (3, 4, 5)),
        table("Shuttle", "Class", (0, 1), (2,), (3, 4, 5, 6)),
        pictures("six-classes-wrn", **small, outlier_batch_size=64),
        pictures("six-classes-resnet", model=RESNET),
        pictures("six-classes-dino", model=DINO),
        posts("fifteen-groups-gru", max_tokens=40),
        posts("fifteen-groups-minilm", model=MINILM),
    ]


def for_testing(
    folder: Path, mlbench: Path, fashion: Path, out: Path, precision: str
) -> list[Task]:
    def cifar(name: str, **settings: Any) -> Task:
        return tasks.cifar(name, folder, out, precision=precision, **settings)

    def news(name: str, **settings: Any) -> Task:
        return tasks.newsgroups(name, folder, out, precision=precision, **settings)

    def table(name: str, label: str, *roles: Collection[int]) -> Task:
        return _by_class(name.lower(), out, *_table(mlbench, name, label), roles)

    x, y = _fashion(fashion, "t10k")
    clothes = _arrays("features", x.reshape(len(x), -1), y), (range(5), (5, 6), (7, 8, 9))
    far = news("newsgroups-minilm", model=MINILM)
    roles = range(0, 20, 2), (), range(1, 20, 2)
    training, test = (
        _by_class(name, out, *_texts(path), roles, 20_000)
        for name, path in (("ten-groups", far.inliers), ("ten-groups-test", far.test[0]))
    )
    near = replace(far, name="ten-groups-minilm", inliers=training.inliers, test=test.test)
    return [
        _by_class("fashion-pixels", out, *clothes[0], clothes[1]),
        table("LetterRecognition", "lettr", range(0, 26, 2), range(1, 26, 4), range(3, 26, 4)),
        table("Satellite", "classes", (0, 2, 4), (1,), (3, 5)),
        far,
        near,
        news("matched", preset="20ng", tokens="letters"),
        cifar("cifar-10-dino", model=DINO),
        cifar("cifar-10-resnet", model=RESNET),
        cifar("cifar-10", model="wrn-16-1", epochs=20),
    ]
