"""python -m benchmarks.recipes.detectors DATA --out FOLDER"""

import warnings
from pathlib import Path
from statistics import fmean

import click
import numpy as np
import torch
from torch import Tensor

import condi
from benchmarks.recipes import aliens, study, suite
from benchmarks.recipes.study import Job, Result, Task
from benchmarks.recipes.text import OWN_SCALE
from condi import data
from condi.data.preprocessed import PreprocessedDataset
from condi.detection import metrics
from condi.detection.detector import batches_of, eval_mode
from condi.reporting.tables import percent

ROWS, ALIENS = 2000, 40  # Of each test set, and of each kind.


def _some(path: Path, detector: condi.Detector, most: int) -> data.Samples:
    samples = data.read(path, schema=detector.schema)
    return samples.take(sorted(np.random.default_rng(0).permutation(len(samples))[:most].tolist()))


def _views(detector: condi.Detector, inputs: PreprocessedDataset) -> dict[str, Tensor]:
    """The features and the logits, and the input as a vector, raw and standardised."""
    parts = []
    with eval_mode(detector.model):
        for batch, _ in batches_of(inputs):
            logits, z = detector.model.from_embedded(embedded := detector.model.embed(batch))
            vectors = (batch[:, : embedded.shape[1]], embedded) if embedded.dim() == 2 else (z, z)
            parts.append([z, logits, *vectors])
    names = "features", "logits", "raw", "standardised"
    return {k: torch.cat(x).float() for k, x in zip(names, zip(*parts, strict=True), strict=True)}


def _peers(head: torch.nn.Linear, training: dict[str, Tensor], labels: Tensor) -> dict:
    """pytorch-ood's detectors that need only features or logits, each fitted on what it takes."""
    from pytorch_ood import detector as theirs

    found = {
        (kind.__name__, "logits"): kind(None)
        for kind in (
            theirs.MaxSoftmax,
            theirs.EnergyBased,
            theirs.MaxLogit,
            theirs.Entropy,
            theirs.GEN,
        )
    }
    for view in "features", "raw", "standardised":
        found["KNN", view] = theirs.KNN(None, k=min(50, len(labels) // 4))
        found["KNN, k = 1", view] = theirs.KNN(None, k=1)
        found["Mahalanobis", view], found["RMD", view] = theirs.Mahalanobis(None), theirs.RMD(None)
    same = torch.nn.Identity()
    found["KNN, k = 1, not normalised", "standardised"] = theirs.KNN(None, k=1, normalize=False)
    found["ViM", "features"] = theirs.ViM(None, head.in_features // 2, head.weight, head.bias)
    found["NNGuide", "features"] = theirs.NNGuide(same, head)
    for kind in theirs.SHE, theirs.fDBD, theirs.NCI:
        found[kind.__name__, "features"] = kind(same, head)
    scorers = {}
    for (name, view), peer in found.items():
        if view != "logits":
            peer.fit_features(training[view], labels)
        scorers[name, view] = peer.predict_logits if view == "logits" else peer.predict_features
    return scorers


def _flagged(detector: condi.Detector, inputs: object) -> float:
    return float(detector.classify(inputs).is_ood.double().mean())


def _aliens(detector: condi.Detector, inliers: data.Samples) -> dict[str, float]:
    if inliers.kind == "text":
        kinds = aliens.texts(ALIENS)
    elif inliers.kind == "images":
        kinds = aliens.images(inliers.items.array[:ALIENS])
    else:
        rows = detector.preprocessing.prepared(inliers).items[:ALIENS]
        # An array cannot stand for a table with categories.
        plain = inliers.kind == "features" or rows.shape[1] == len(inliers.items.names)
        kinds = aliens.vectors(rows) if plain else {}
    return {name: _flagged(detector, inputs) for name, inputs in kinds.items()}


def _compare(job: Job, out: Path) -> Result:
    warnings.simplefilter("ignore")
    detector = job.train(out)
    sets = [_some(path, detector, ROWS) for path in job.task.test]
    inputs = [PreprocessedDataset(samples, detector.preprocessing).cached() for samples in sets]

    def auroc(scores: list[Tensor]) -> list[float]:
        return [metrics.detection(scores[0].detach(), x.detach()).auroc for x in scores[1:]]

    found = {
        "auroc": auroc([detector.predict(each) for each in inputs]),
        "false alarms": _flagged(detector, inputs[0]),
        "aliens": _aliens(detector, sets[0]),
    }
    if sets[0].kind == "text":
        found["short"] = _flagged(detector, [" ".join(x.split()[:10]) for x in sets[0].items])
    if job.method != "oe":
        samples = _some(job.task.inliers, detector, 20_000)
        training = PreprocessedDataset(samples, detector.preprocessing, detector.classes)
        with torch.no_grad():
            peers = _peers(
                detector.model.head, _views(detector, training), torch.tensor(training.targets)
            )
            views = [_views(detector, each) for each in inputs]
            found["peers"] = {
                f"{name} on {view}": fmean(auroc([score(each[view]) for each in views]))
                for (name, view), score in peers.items()
            }
    return found


def _nearest_neighbour(run: Result) -> float:
    """The best of its forms on the input, or on the features where the input is no vector."""
    return max(x for peer, x in run["peers"].items() if "k = 1" in peer and "features" not in peer)


def _jobs(task: Task) -> list[Job]:
    """With the default settings. For the text recipe's task they are spelt out, to share runs."""
    shared = {"conditional-i": OWN_SCALE, "oe": {"weight": 0.5}} if task.name == "matched" else {}
    alone = "conditional-i-generative" if "wrn" in task.settings.get("model", "") else "k-base"
    return [Job(task, method, shared.get(method, {})) for method in ("conditional-i", "oe", alone)]


@study.recipe
@click.option("--choosing", is_flag=True, help="The tasks on which the score was chosen.")
@click.option("--mlbench", type=Path, default="/usr/lib/R/site-library/mlbench/data")
@click.option("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
def main(
    folder: Path, out: Path, precision: str, choosing: bool, mlbench: Path, fashion: Path
) -> None:
    """The default detector beside the nearest neighbour, pytorch-ood and OE, and on aliens."""
    if choosing:
        chosen = suite.for_choosing(folder, mlbench, fashion, out, precision)
    else:
        chosen = suite.for_testing(folder, mlbench, fashion, out, precision)
    results = iter(study.run(_compare, [job for task in chosen for job in _jobs(task)], out))
    runs = {task.name: [next(results) for _ in range(3)] for task in chosen}
    peers = [each[0]["peers"] for each in runs.values()]
    best = max(peers[0], key=lambda name: fmean(each[name] for each in peers))
    table = {
        name: [
            *(fmean(run["auroc"]) for run in each),
            max(_nearest_neighbour(run) for run in each[::2]),
            each[0]["peers"][best],
            each[0]["false alarms"],
        ]
        for name, each in runs.items()
    }
    table["Mean"] = np.mean(list(table.values()), 0)
    headings = ["Task", "Conditional-i", "OE", "No outliers", "Nearest neighbour", best]
    rows = ([name, *(f"{100 * x:.1f}" for x in row)] for name, row in table.items())
    study.show([*headings, "False alarms"], rows)
    rows = (
        [
            name,
            ", ".join(percent([x]) for x in each[0]["auroc"]),
            *(percent([fmean(run["aliens"].values()) if run["aliens"] else None]) for run in each),
            "; ".join(f"{kind}: {x:.0%}" for kind, x in each[0]["aliens"].items() if x < 0.99),
            percent([each[0].get("short")]),
        ]
        for name, each in runs.items()
    )
    headings = ["Task", "AUROC by set", "Aliens flagged", "With OE", "With no outliers"]
    study.show([*headings, "Kinds under 99%", "Inliers of ten words flagged"], rows)


if __name__ == "__main__":
    main()
