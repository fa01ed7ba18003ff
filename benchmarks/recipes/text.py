"""python -m benchmarks.recipes.text DATA --out FOLDER"""

from pathlib import Path

from benchmarks.recipes import study, tasks
from benchmarks.recipes.study import Job

OWN_SCALE = {"sigma": None, "weight": 32}
CANDIDATES = {
    "paper": {
        "k-base": [{}],
        "oe": [{"weight": w} for w in (6, 2, 0.5)],
        "conditional-i": [{"weight": 3276.8}, {"weight": 1000}, OWN_SCALE],
        "energy": [{"weight": 0.01}],
        "hood": [{"weight": 16384}],
        "hood-bank": [{"sigma": None, "weight": 128}],
    },
    # The defaults of `condi train`.
    "matched": {"k-base": [{}], "oe": [{"weight": 0.5}], "conditional-i": [OWN_SCALE]},
}
MAIN = "oe", "conditional-i"  # They get three seeds.


def candidates(folder: Path, out: Path, precision: str) -> list[Job]:
    jobs = []
    for name, tokens in ("paper", "spaces"), ("matched", "letters"):
        task = tasks.newsgroups(
            name, folder, out, preset="20ng", tokens=tokens, precision=precision
        )
        for method, tried in CANDIDATES[name].items():
            jobs += [Job(task, method, changes) for changes in tried]
    return jobs


def _seeds(job: Job) -> int:
    return 3 if job.task.name == "paper" and job.method in MAIN else 1


@study.recipe
def main(folder: Path, out: Path, precision: str) -> None:
    """The paper's text table, and its main rows again with outliers cleaned as the inliers were."""
    jobs = candidates(folder, out, precision)
    study.report(study.choose(jobs, out), _seeds, out)


if __name__ == "__main__":
    main()
