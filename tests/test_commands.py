"""condi train, eval and score, from files to files."""

import csv
import json
import re
import shutil
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import toy_data
from PIL import Image
from toy_data import condi

from condi import InputError, load
from condi.detection import metrics
from condi.runs import Run

pytestmark = pytest.mark.usefixtures("one_thread")
QUICK = {
    "features": ["--epochs", 10, "--batch-size", 16],
    "text": [
        "--epochs",
        8,
        "--weight",
        32,
        "--batch-size",
        16,
        "--outlier-batch-size",
        16,
        "--max-tokens",
        9,
    ],
    "images": [
        "--epochs",
        6,
        "--batch-size",
        16,
        "--outlier-batch-size",
        16,
        "--model",
        "wrn-10-1",
    ],
}


def train(folder, kind, name="run", *options):
    inliers, outliers = toy_data.training_files(folder, kind)
    output = condi(
        "train",
        "--inliers",
        inliers,
        "--outliers",
        outliers,
        "--out",
        folder / name,
        *QUICK[kind],
        *options,
    )
    assert re.search(r"Epoch 1/\d+: cross entropy .* 0:\d\d:\d\d left", output)
    return folder / name


def unseen_files(folder, kind, name="far"):
    return toy_data.write(folder, kind, "test", 40, 2), toy_data.write(
        folder, kind, name, 10, 3, True
    )


def errors(output):
    return [line for line in output.splitlines() if not line.startswith(("Epoch", "Note: "))]


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("features"), "features").parent


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    """Holds run, in.npz and out.npz."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))
    return Path()


@pytest.mark.parametrize("kind", QUICK)
def test_train_eval_and_score(tmp_path, kind):
    run, (inliers, outliers) = train(tmp_path, kind), unseen_files(tmp_path, kind)
    output = condi("eval", run, "--inliers", inliers, "--outliers", outliers, "--outliers", inliers)
    results = json.loads((run / "metrics.json").read_text())
    found = results["metrics"][results["score"]]
    assert results["accuracy"] > 0.9
    assert found[outliers.name]["auroc"] > 0.9
    assert found[inliers.name]["auroc"] == pytest.approx(0.5, abs=0.1)
    assert f"{100 * found[inliers.name]['auroc']:.2f}" in output
    assert "norm (paper's)" in output
    assert results["outliers"][outliers.name]["hsic"]["gaussian"] > 0

    detector, scores = load(run), []
    for path in inliers, outliers:
        condi("score", run, path, "--out", tmp_path / "scores.csv")
        rows, verdict = rows_of(tmp_path / "scores.csv"), detector.classify(path)
        assert [float(row["ood_score"]) for row in rows] == verdict.ood_score.tolist()
        assert [row["is_ood"] == "1" for row in rows] == (
            verdict.ood_score > results["threshold"]
        ).tolist()
        assert [row["predicted_class"].lstrip("'") for row in rows] == verdict.predicted_class
        assert [float(row["p_value"]) for row in rows] == detector.p_values(
            verdict.ood_score
        ).tolist()
        scores.append(verdict.ood_score)
    assert metrics.mean_detection(*scores, 0)._asdict() == found[outliers.name]

    in_memory = {
        "features": lambda: torch.from_numpy(np.load(outliers)["features"]),
        "text": lambda: toy_data.texts(10, 3, True)[0],
        "images": lambda: [Image.open(outliers / row["input"]) for row in rows],
    }
    assert torch.equal(detector.predict(in_memory[kind]()), scores[1])
    with pytest.raises(InputError, match="the input"):
        detector.predict(np.zeros((8, 8, 3)))


def test_names_stay_text(tmp_path):
    name = "<img src=x onerror=alert(1)> $a^$ [red] 日本"
    run, (inliers, outliers) = (
        train(tmp_path, "text", "<i>run"),
        unseen_files(tmp_path, "text", name),
    )
    assert "[red]" in condi("eval", run, "--inliers", inliers, "--outliers", outliers)
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "&lt;img src=x onerror=alert(1)&gt;" in page
    assert not re.search("<img src=x|<i>|<script|https?:", page)
    plots = [ElementTree.fromstring(b64decode(x)) for x in re.findall('base64,(.*?)"', page)]
    assert ["$a^$ [red] 日本" in "".join(plot.itertext()) for plot in plots] == [True, True, False]
    condi("score", run, inliers, "--out", tmp_path / "scores.csv")
    classes = {row["predicted_class"] for row in rows_of(tmp_path / "scores.csv")}
    assert classes == {"'=fruit", "<b>tools</b>"}


def test_the_report_opens_with_the_answer_and_shows_the_worst_mistakes(folder):
    x, labels = toy_data.features(90, 5)
    x[labels == 2] += 2  # This class has drifted.
    np.savez("test.npz", features=x, labels=labels)
    np.savez("same.npz", features=(same := toy_data.features(30, 6)[0]))
    output = condi("eval", "run", "--inliers", "test.npz", "--outliers", "same.npz")
    inliers, outliers = map(load("run").classify, (x, same))
    answer = (
        f"At its threshold, the detector catches {outliers.is_ood.double().mean():.1%} of the "
        f"outliers, and flags {inliers.is_ood.double().mean():.1%} of the inliers."
    )
    assert " ".join(" ".join(errors(output)).split()).startswith(answer)
    assert "On same.npz, the score joint is worse than chance" in output
    classes = json.loads(Path("run/metrics.json").read_text())["inliers"]["classes"]
    assert [each["flagged"] for each in classes.values()] == [
        inliers.is_ood[labels == label].double().mean() for label in range(3)
    ]
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert page.index(answer) < page.index("flags far more than 5%") < page.index("<table>")
    for title, rows, worst in (
        ("false alarms", x, int(inliers.ood_score.argmax())),
        ("misses", same, int(outliers.ood_score.argmin())),
    ):
        first = page.split(f"The worst {title}")[1].split("</figure>")[0]
        assert f"{rows[worst][0]:.4g}, {rows[worst][1]:.4g}" in first
        assert f"row {worst}," in first


def test_runs_are_compared_over_seeds(folder):
    runs = [
        "run",
        train(folder, "features", "b", "--seed", 1),
        train(folder, "features", "c", "--weight", 3),
    ]
    arguments = "--inliers", "in.npz", "--outliers", "out.npz", "--score", "energy"
    condi("eval", *runs, "./run", *arguments, "--report", "all.html")
    results = [json.loads(Path(run, "metrics.json").read_text()) for run in runs]
    first, second, third = (100 * x["metrics"]["norm"]["out.npz"]["aupr"] for x in results)
    page = Path("all.html").read_text(encoding="utf-8")
    rows = [re.findall("<td.*?>(.*?)</td>", row) for row in page.split("</table>")[0].split("<tr>")]
    by_norm = {row[0]: (row[2], row[-1]) for row in rows if row[1:] and row[1].startswith("norm")}
    assert by_norm == {
        "conditional-i, weight default": (
            "2",
            f"{(first + second) / 2:.2f} ± {abs(first - second) / 2**0.5:.2f}",
        ),
        "conditional-i, weight 3.0": ("1", f"{third:.2f}"),
    }


@pytest.mark.parametrize(
    ("preset", "method"), [("cifar-100", "conditional-i"), ("imagenet", "conditional-i-generative")]
)
def test_the_image_presets_run(tmp_path, preset, method):
    small = "--epochs 2 --batch-size 4 --outlier-batch-size 4 --image-size 16 --learning-rate 1e-4"
    inliers, outliers = toy_data.training_files(tmp_path, "images", 5)
    given = ["--outliers", outliers] if preset == "cifar-100" else []
    named = "--preset", preset, "--method", method
    condi("train", "--inliers", inliers, *given, *named, "--out", tmp_path / "run", *small.split())
    state = Run(tmp_path / "run").load()
    assert state["term"]["criterion.queue"].shape == (2, 4, 128 if given else 512)
    assert state["history"][1]["outlier_loss"] > 0
    assert len(load(tmp_path / "run").run(outliers).scores) == 10


TRAIN, EVAL = "train --out new --epochs 1 --inliers", "eval run --outliers out.npz --inliers"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} absent.npz", "absent.npz: there is no such file or folder"),
        (f"{TRAIN} in.npz --method oe", "the method oe needs outliers"),
        (f"{TRAIN} in.npz --fine-tune", "fine_tune needs a pretrained model"),
        (f"{TRAIN} in.npz --outliers x.txt", "x.txt: holds text, but the inliers are features"),
        (
            f"{TRAIN} in.npz --outliers narrow.npz",
            "narrow.npz: has 2 features, but the inliers have 6",
        ),
        (f"{TRAIN} in.npz --model gru", "the model for features must be mlp, got 'gru'"),
        (f"{TRAIN} in.npz --method k-base --device tpu", "device must be cpu or one of"),
        (f"{TRAIN} in.npz --method k-base --learning-rate 1e30 --epochs 3", "the loss became"),
        (f"{TRAIN} in.npz --holdout 1", "holdout must be in [0, 1), got 1.0"),
        ("train --out x.txt --inliers in.npz --method k-base", "x.txt: cannot be written"),
        ("train --out run --inliers in.npz", "run: holds a run already"),
        ("train --out run --resume --inliers out.npz", "run: was started on other data"),
        ("train --out run --resume --method oe", "was started with method = conditional-i"),
        ("train --out new --resume", "new: has no checkpoint to resume"),
        (f"{EVAL} strange.npz", "strange.npz, row 1: unknown label '7'"),
        (f"{EVAL} in.npz --report in.npz", "in.npz: the report's name must end in .html"),
        ("score . in.npz --out s.csv", ".: is not a run"),
        ("score run narrow.npz --out s.csv", "narrow.npz: has 2 features"),
        ("score run in.npz --out in.npz", "in.npz: is an input"),
        ("score run in.npz --out run", "run: cannot be written"),
    ],
)
def test_a_mistake_gives_one_line_and_loses_nothing(folder, command, message):
    np.savez("narrow.npz", features=np.eye(2))
    np.savez("strange.npz", features=np.eye(6)[:2], labels=[0, 7])
    Path("x.txt").write_text("words")
    before = {path: path.read_bytes() for path in folder.rglob("[!.]*.*")}
    (line,) = errors(condi(*command.split(), status=1))
    assert line.startswith("Error: ")
    assert message in line
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"condi_format": 3}, "has format 3; upgrade"),
        (lambda state: state["model"], "was not written by condi"),
        (lambda state: state | {"detector": None}, "has not finished; go on with"),
        (lambda state: state | {"code": print}, "cannot be read as a checkpoint"),
        (None, "cannot be read as a checkpoint"),
    ],
)
def test_a_bad_checkpoint(folder, change, message):
    path = Path("run/checkpoint.pt")
    torch.save(change(torch.load(path)), path) if change else path.write_bytes(
        path.read_bytes()[:999]
    )
    assert message in condi("score", "run", "in.npz", "--out", "s.csv", status=1)


def test_a_damaged_image_that_a_worker_meets_gives_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr("condi.data.preprocessed._MAX_CACHED_BYTES", 0)
    inliers, outliers = toy_data.training_files(tmp_path, "images", 8)
    (outliers / "2.png").write_text("no image")
    arguments = (
        "--inliers",
        inliers,
        "--outliers",
        outliers,
        "--out",
        tmp_path / "run",
        "--workers",
        1,
    )
    (line,) = errors(condi("train", *arguments, *QUICK["images"], status=1))
    assert line.startswith(f"Error: {outliers / '2.png'}: cannot be read as an image")


@pytest.mark.filterwarnings("ignore:Python 3.14 will")
def test_runs_in_format_1_still_score_and_resume(tmp_path):
    """The archive holds runs on toy_data and what they gave, with their large tensors made periodic
    so that it is small. It is never to be renewed."""
    shutil.unpack_archive(Path(__file__).with_name("runs-format-1.tar.xz"), tmp_path)
    inputs = {"features": toy_data.features, "text": toy_data.texts, "images": toy_data.images}
    for kind, expected in json.loads((tmp_path / "expected.json").read_text()).items():
        detector = load(tmp_path / kind, device="cpu")
        assert (detector.classes, detector.threshold()) == (
            expected["classes"],
            expected["threshold"],
        )
        for name, scores in detector.run(inputs[kind](3)[0]).scores.items():
            assert scores.tolist() == pytest.approx(expected[name], 1e-3)
    inliers, outliers = toy_data.training_files(tmp_path, "text")
    output = condi(
        "train",
        "--out",
        tmp_path / "unfinished",
        "--resume",
        "--inliers",
        inliers,
        "--outliers",
        outliers,
    )
    assert re.findall(r"Epoch \d", output) == ["Epoch 3"]


@pytest.mark.parametrize("factor", [10, -10, 1e6])
def test_features_far_beyond_the_training_data_are_flagged(folder, factor):
    # A ReLU network is the more confident, and its features the larger, the farther out they are.
    assert load("run").classify(factor * toy_data.features(30, 5)[0]).is_ood.all()


def test_plain_training_on_text_needs_no_outliers(tmp_path):
    inliers = toy_data.write(tmp_path, "text", "in", 20)
    arguments = "--method", "k-base", "--preset", "20ng", "--max-tokens", 9, "--epochs", 1
    assert "Its score is joint" in condi(
        "train", "--inliers", inliers, "--out", tmp_path / "run", *arguments
    )
