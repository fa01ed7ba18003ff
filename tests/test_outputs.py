"""condi replaces only what it wrote, unless asked, and never an input."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import toy_data
from toy_data import condi

from condi import InputError, load, outputs, train_files
from condi.runs import Run
from condi.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("one_thread")
EVAL = "eval run --inliers in.npz --outliers out.npz --score norm"
SCORE = "score run in.npz --out"
X = toy_data.features(5, 7)[0]


def train(**options):
    return train_files("in.npz", "out.npz", out="run", epochs=3, progress=False, **options)


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("outputs"))
        toy_data.training_files(Path(), "features")
        train()
        condi(*EVAL.split())
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(evaluated, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(evaluated, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("name", "content", "command"),
    [
        ("notes.txt", "\nmy notes", f"{SCORE} notes.txt"),
        ("s.csv", "input,predicted_class,ood_score,is_ood,checked\n", f"{SCORE} s.csv"),
        ("index.html", "<!doctype html><title>condi: mine", f"{EVAL} --report index.html"),
        ("run/report.html", "<p>mine", EVAL),
        ("run/metrics.json", '{"metrics": 1}', EVAL),
    ],
)
def test_a_file_of_the_users_is_replaced_only_when_asked(name, content, command):
    Path(name).write_text(content)
    assert "pass --overwrite" in condi(*command.split(), status=1)
    assert Path(name).read_text() == content
    if command != EVAL:
        condi(*command.split(), "--overwrite")
        assert Path(name).read_text() != content
        condi(*command.split())  # Now it is condi's own.


@pytest.mark.parametrize("out", ["in.npz", "soft", "hard", "run/checkpoint.pt", "a/../in.npz"])
def test_an_input_is_never_replaced(out):
    os.symlink("in.npz", "soft"), os.link("in.npz", "hard"), os.mkdir("a")
    assert "is an input" in condi(*SCORE.split(), out, "--overwrite", status=1)


def test_nor_is_a_file_that_comes_with_it():
    toy_data.write(Path(), "images", "photos", 2, outliers=True)
    torch.save(torch.ones(2, 6), "x.pt"), torch.save(torch.ones(2), "x_labels.pt")
    for given, out in ("photos", "photos/0.png"), ("x.pt", "x_labels.pt"):
        assert "is an input" in condi("score", "run", given, "--out", out, "--overwrite", status=1)


def test_links_pipes_and_permissions_stay_what_they_are():
    Path("real.csv").touch(0o600), os.symlink("real.csv", "link.csv"), os.mkfifo("pipe")
    condi(*SCORE.split(), "link.csv")
    assert Path("link.csv").is_symlink()
    assert Path("real.csv").stat().st_mode & 0o777 == 0o600
    with ThreadPoolExecutor() as pool:
        received = pool.submit(Path("pipe").read_bytes)
        condi(*SCORE.split(), "pipe")
    assert Path("pipe").is_fifo()
    assert received.result() == Path("real.csv").read_bytes() != b""


def test_training_leaves_the_users_files_in_its_folder():
    Path("run/checkpoint.pt").unlink()
    mine = [Path("run", name) for name in ("metrics.json", "report.html", ".lock")]
    for path in mine:
        path.write_text("mine")
    train(), train(overwrite=True)
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_the_old_detector_serves_until_the_new_one_has_finished(monkeypatch):
    old, step = load("run").predict(X), Trainer.step

    def interrupted(trainer, number, batch):
        if number == 2:
            raise KeyboardInterrupt
        return step(trainer, number, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Trainer, "step", interrupted)
        train(overwrite=True, seed=1)
    assert torch.equal(load("run").predict(X), old)
    assert Path("run/metrics.json").exists()

    train(resume=True)
    assert [path.name for path in Path("run").glob("[!.]*")] == ["checkpoint.pt"]
    new = load("run").predict(X)
    assert torch.equal(new, train(overwrite=True, seed=1).predict(X))
    assert not torch.equal(new, old)


def test_a_checkpoint_with_one_zeroed_block_is_refused():
    with zipfile.ZipFile(path := Run("run").checkpoint) as archive:
        largest = max(archive.infolist(), key=lambda entry: entry.file_size)
    with path.open("r+b") as file:
        file.seek(largest.header_offset + 1024)
        file.write(bytes(512))
    for use in lambda: load("run"), lambda: train(resume=True):
        with pytest.raises(InputError, match=r"checkpoint\.pt: is damaged"):
            use()


def test_a_checkpoint_has_checksums_even_if_torch_was_told_to_skip_them(request):
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(False)
    assert torch.equal(train(overwrite=True).predict(X), load("run").predict(X))
    assert not torch.serialization.get_crc32_options()


def test_later_output_follows_what_was_written_to_standard_output(capfd):
    outputs.write_text(Path("/dev/stdout"), "scores\n")
    os.write(1, b"later\n")
    assert capfd.readouterr().out == "scores\nlater\n"
