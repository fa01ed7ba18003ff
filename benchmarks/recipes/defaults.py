"""python -m benchmarks.recipes.defaults DATA --out FOLDER"""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks.recipes import study, tasks
from benchmarks.recipes.study import Job
from condi.reporting.tables import percent
from condi.settings import SCORES

HSIC = [32, 128, 512]  # With batches of 64, that is 0.5, 2 and 8 for each row.
WEIGHTS = {"k-base": [0], "oe": [0.5, 2], "energy": [0.01, 0.1]}
WEIGHTS |= dict.fromkeys(["conditional-i", "conditional-i-generative", "hood", "hood-bank"], HSIC)


@study.recipe
def main(folder: Path, out: Path, precision: str) -> None:
    """Validation AUROC of each method, weight and score, on five small tasks."""
    small = {"precision": precision, "model": "wrn-10-1", "image_size": 16, "epochs": 12}
    images = tasks.cifar("images", folder, out, **small)
    text = tasks.newsgroups(
        "text", folder, out, tokens="letters", max_tokens=30, epochs=3, precision=precision
    )
    jobs = [
        Job(task, method, {"weight": weight})
        for task in (tasks.digits(out), tasks.blobs(out), tasks.embeddings(text, out), images, text)
        for method, weights in WEIGHTS.items()
        for weight in weights
        if task is images or "generative" not in method
    ]
    groups = defaultdict(list)
    for job, found in zip(jobs, study.validate(jobs, out), strict=True):
        kind = job.task.name if job.task in (images, text) else "features"
        groups[kind, job.method, job.label()].append(found)
    rows = [
        [*key, " / ".join(percent([run["accuracy"]]) for run in runs)]
        + [
            percent([fmean(run["auroc"][s] for run in runs) if s in runs[0]["auroc"] else None])
            for s in SCORES
        ]
        for key, runs in groups.items()
    ]
    study.show(["Tasks", "Training", "Settings", "Accuracy on each task", *SCORES], rows)


if __name__ == "__main__":
    main()
