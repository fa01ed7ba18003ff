"""What the recipes share: runs on one core each, and choosing among them on validation data.

Each run and each result is kept in the output folder, so a recipe that is stopped goes on.
"""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import torch

import condi
from benchmarks.recipes import embeddings
from condi import data
from condi.detection import evaluation, metrics
from condi.reporting import tables
from condi.runs import Run
from condi.settings import METHODS

Result = dict[str, Any]
# A candidate may lose this much held-out accuracy against K-Base.
ACCURACY_SLACK = 0.03


@dataclass(frozen=True)
class Task:
    name: str
    inliers: Path
    outliers: list[Path]
    validation: list[Path]  # Outliers. The inliers are those that training held out.
    settings: dict[str, Any]
    test: list[Path] = field(default_factory=list)  # The inliers, then the outliers.


@dataclass(frozen=True)
class Job:
    task: Task
    method: str
    changes: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    def label(self) -> str:
        return (
            ", ".join(f"{k} {v:g}" for k, v in self.changes.items() if v is not None) or "defaults"
        )

    def folder(self, out: Path) -> Path:
        return (
            out
            / self.task.name
            / self.method
            / self.label().replace(", ", "_").replace(" ", "-")
            / str(self.seed)
        )

    def train(self, out: Path) -> condi.Detector:
        exposed = self.method not in ("k-base", "conditional-i-generative")
        settings = self.task.settings | self.changes | {"method": self.method, "seed": self.seed}
        outliers = self.task.outliers if exposed else ()
        return condi.train_files(
            self.task.inliers,
            outliers,
            out=self.folder(out),
            resume=True,
            progress=False,
            **settings,
        )


def _scores(job: Job, detector: condi.Detector) -> list[str]:
    """With a step on the input, Mahalanobis is slow, and the paper has it only for K-Base."""
    slow = job.method != "k-base" and detector.settings.mahalanobis_epsilon > 0
    return [score for score in detector.scores if not (slow and score == "mahalanobis")]


def _validate(job: Job, out: Path) -> Result:
    detector = job.train(out)
    found = [detector.run(path, _scores(job, detector)).scores for path in job.task.validation]
    return {
        "accuracy": Run(job.folder(out)).load()["history"][-1]["held_out_accuracy"],
        "auroc": {
            score: fmean(metrics.detection(known, scores[score]).auroc for scores in found)
            for score, known in detector.held_out.items()
            if score in found[0]
        },
    }


def _test(job: Job, out: Path) -> Result:
    detector, (inliers, *outliers) = job.train(out), map(data.read, job.task.test)
    return evaluation.evaluate(detector, inliers, outliers, _scores(job, detector)).results


def _remembered(stage: Callable[[Job, Path], Result], job: Job, out: Path) -> Result:
    path = job.folder(out) / f"{stage.__name__.strip('_')}.json"
    if not path.exists():
        torch.set_num_threads(1)
        embeddings.keep_in(out)
        path.write_text(json.dumps(stage(job, out)), encoding="utf-8")
        click.echo(f"Wrote {path}", err=True)
    return dict(json.loads(path.read_text(encoding="utf-8")))


def run(stage: Callable[[Job, Path], Result], jobs: Sequence[Job], out: Path) -> list[Result]:
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 8), get_context("spawn")) as pool:
        return list(pool.map(_remembered, [stage] * len(jobs), jobs, [out] * len(jobs)))


def validate(jobs: Sequence[Job], out: Path) -> list[Result]:
    return run(_validate, jobs, out)


def choose(jobs: Sequence[Job], out: Path) -> list[Job]:
    """For each task and method, the candidate whose default score does best in validation."""
    tried, chosen = list(zip(jobs, validate(jobs, out), strict=True)), {}
    plain = {job.task.name: found["accuracy"] for job, found in tried if job.method == "k-base"}
    rows = []
    for job, found in tried:
        key, auroc = (job.task.name, job.method), found["auroc"][condi.Settings.score]
        merit = found["accuracy"] >= plain[job.task.name] - ACCURACY_SLACK, auroc
        if key not in chosen or merit > chosen[key][0]:
            chosen[key] = merit, job
        rows.append([*key, job.label(), *(tables.percent([x]) for x in (found["accuracy"], auroc))])
    show(["Validation", "Training", "Settings", "Accuracy", "AUROC"], rows)
    return [job for _, job in chosen.values()]


def report(chosen: Sequence[Job], seeds: Callable[[Job], int], out: Path) -> None:
    """Only here are the test sets read."""
    jobs = [replace(job, seed=seed) for job in chosen for seed in range(seeds(job))]
    results, rows, by_set = iter(run(_test, jobs, out)), [], []
    score = condi.Settings.score
    for job in chosen:
        runs, paper = [next(results) for _ in range(seeds(job))], METHODS[job.method].paper_score
        accuracy = tables.percent(each["accuracy"] for each in runs)
        others = ["odin", "mahalanobis", "energy", "react"] * (job.method == "k-base")
        others += ["outlier-distance"] * (job.method != "k-base")
        for name in dict.fromkeys([paper, *others, score]):
            mark = "†" * (name == paper)
            words = job.task.name, job.method, job.label(), name + mark, str(len(runs)), accuracy
            rows.append([*words, *tables.metric_cells(runs, name)])
        each = (tables.metric_cells(runs, score, title)[1] for title in runs[0]["outliers"])
        by_set.append([job.task.name, job.method, *each])
    show(
        ["Test", "Training", "Settings", "Score", "Seeds", "Accuracy", "FPR95", "AUROC", "AUPR"],
        rows,
    )
    click.echo("† the paper's score\n")
    show(["AUROC by set", "Training", *runs[0]["outliers"]], by_set)


def show(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in headings, ["---"] * len(headings), *rows:
        click.echo(f"| {' | '.join(row)} |")
    click.echo()


def recipe(main: Callable[..., None]) -> click.Command:
    """Gives main(folder, out, precision, ...) its command line."""
    folder = click.Path(exists=True, file_okay=False, path_type=Path)
    for decorate in (
        click.argument("folder", type=folder),
        click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True),
        click.option(
            "--precision",
            default="bfloat16",
            show_default=True,
            help="On a CPU without bfloat16, float32 is faster.",
        ),
    ):
        main = decorate(main)
    return click.command(help=main.__doc__)(main)
