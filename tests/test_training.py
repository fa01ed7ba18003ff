"""The methods, the loop, and its checkpoints."""

import copy
import re
import signal
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import toy_data
from helpers import assert_close, randn, run_torchrun
from torch import nn
from torch.utils.data import TensorDataset

import condi
from condi import InputError, Settings
from condi.data import holdout
from condi.detection import metrics
from condi.runs import Run
from condi.settings import METHODS
from condi.training import loop, methods
from condi.training.batches import Batches
from condi.training.methods import Outputs
from condi.training.trainer import Trainer
from hsic_kernels import Gaussian, reference

pytestmark = pytest.mark.usefixtures("one_thread")
SMALL = Settings(epochs=3, batch_size=16, outlier_batch_size=12, learning_rate=0.02)
INLIERS = TensorDataset(*map(torch.from_numpy, toy_data.features(60)))
OUTLIERS = torch.from_numpy(toy_data.features(31, 1, True)[0])


def distort(x):
    return x + 4 * torch.eye(6)[torch.randint(3, 6, (len(x),))]


def train(out=None, inliers=INLIERS, outliers=OUTLIERS, options=None, **changes):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1))
    options = {"augment": lambda x: x + 0.1 * torch.randn_like(x), "distort": distort} | (
        options or {}
    )
    model, settings = condi.Classifier(encoder, 16, 3), replace(SMALL, **changes)
    return condi.train(
        model, inliers, outliers, settings, out=out, progress=False, device="cpu", **options
    )


def stopped_at(step, error=KeyboardInterrupt):
    real = Trainer.step

    def stop(self, number, batch):
        if number == step:
            raise error
        return real(self, number, batch)

    return mock.patch.object(Trainer, "step", stop)


def assert_same_run(first, second, **tolerances):
    def numbers(state):
        if isinstance(state, dict):
            return {k: numbers(v) for k, v in state.items() if k not in ("settings", "source")}
        return state

    states = (numbers(Run(folder).load()) for folder in (first, second))
    torch.testing.assert_close(*states, **(tolerances or {"rtol": 0, "atol": 0}))


@pytest.mark.parametrize("method", ["oe", "energy", "hood", "hood-bank", "conditional-i"])
def test_each_term_follows_its_formula(method):
    term = methods.build(replace(SMALL, method=method, sigma=2, margin_in=-2, margin_out=-1), 3, 4)
    inliers, outliers = (Outputs(randn(n, 3, seed=n), randn(n, 4, seed=n + 1)) for n in (5, 12))
    (z, q), kernel = (inliers.features, outliers.features), Gaussian(2)
    energies = [-x.logits.exp().sum(1).log() for x in (inliers, outliers)]
    if method == "oe":
        expected = nn.functional.cross_entropy(outliers.logits, torch.full((12, 3), 1 / 3))
    elif method == "energy":
        expected = ((energies[0] + 2).relu() ** 2).mean() + ((-1 - energies[1]).relu() ** 2).mean()
    elif method == "hood":
        expected = (reference.hsic(q[:5], z, kernel) + reference.hsic(q[5:10], z, kernel)) / 2
    else:
        expected = reference.conditional_hsic(q, term.criterion.queue, kernel)
    assert_close(term(inliers, torch.tensor([0, 1, 1, 2, 1]), outliers), expected, 1e-5)
    if hasattr(term, "criterion"):
        assert term.criterion.cursor.tolist() == ([5] if method == "hood-bank" else [1, 3, 1])


@pytest.mark.parametrize(
    "changes",
    [
        {"method": method}
        for method in METHODS
        if method not in ("k-base", "conditional-i-generative")
    ]
    # A third of the outliers that it makes here are like those of the test.
    + [{"method": "conditional-i-generative", "weight": 24}]
    + [{"kernel": "imq"}, {"kernel": "linear"}, {"classes_per_step": 1}]
    + [
        {"precision": "bfloat16"},
        {"precision": "float16"},
        {"optimizer": "sgd", "learning_rate": 0.1},
    ],
    ids=str,
)
def test_each_method_helps(changes):
    x, labels = map(torch.from_numpy, toy_data.features(150, 2))
    outliers = torch.from_numpy(toy_data.features(150, 3, True)[0])

    def quality(**changes):
        detector = train(epochs=30, score="softmax", **changes)
        assert (detector.run(x).predicted == labels).double().mean() > 0.95
        return metrics.detection(detector(x), detector(outliers)).auroc

    assert quality(**changes) > max(quality(method="k-base") + 0.05, 0.9)


def test_training_through_the_fused_loss_follows_the_reference(tmp_path, monkeypatch):
    options = {"epochs": 10, "optimizer": "sgd", "learning_rate": 0.1, "plain_holdout": True}
    train(tmp_path / "fused", **options)
    monkeypatch.setattr(
        condi.ConditionalILoss,
        "forward",
        lambda self, q: reference.conditional_hsic(q, self.queue.clone(), self.kernel()).float(),
    )
    train(tmp_path / "reference", **options)
    fused, plain = (Run(tmp_path / name).load() for name in ("fused", "reference"))
    for key in "model", "history":
        torch.testing.assert_close(fused[key], plain[key], rtol=1e-4, atol=1e-5)
    assert fused["history"][-1]["outlier_loss"] < 0.7 * fused["history"][1]["outlier_loss"]


def test_the_weight_warms_up_and_the_bandwidth_settles():
    term = methods.build(replace(SMALL, epochs=10), 3, 1)
    assert [term.weight_at(epochs) / term.weight for epochs in (0, 1, 2, 9)] == [0, 0.5, 1, 1]
    sigmas = []
    for epochs, distance in (0, 0.2), (0.1, 8), (1, 6), (1.5, 1), (2, 10), (3, 99):
        term.adapt(Outputs(None, torch.tensor([[0.0], [distance]])), epochs)
        sigmas.append(term.criterion.kernel().sigma)
    assert sigmas == pytest.approx([0.1, 0.1, 3, 3, 5, 5])


def test_presets_hold_the_papers_settings():
    found = [Settings.preset(name) for name in ("cifar-100", "imagenet", "20ng")]
    assert [(s.sigma, s.weight / 16384) for s in found] == [(5, 0.03), (4, 0.06), (3, 0.2)]
    assert [(s.batch_size, s.outlier_batch_size) for s in found] == [
        (128, 256),
        (256, 512),
        (64, 64),
    ]
    changed = Settings.preset("20ng", method="oe", epochs=np.int64(2))
    assert (changed.weight, type(changed.epochs)) == (6, int)


def test_batches_cover_the_data_and_share_out():
    inliers, outliers = (
        TensorDataset(torch.arange(33), torch.zeros(33).long()),
        torch.arange(100, 109),
    )
    whole = Batches(inliers, outliers, SMALL)
    parts = [Batches(inliers, outliers, SMALL, rank=rank, world_size=2) for rank in (0, 1)]
    seen = [whole[step].inputs for step in range(len(whole))]
    assert [len(x) for x in seen] == [11 + 12] * 9
    assert (
        torch.cat(seen[:3]).bincount()[[*range(33), *range(100, 109)]].tolist()
        == [1] * 33 + [4] * 9
    )
    assert not torch.equal(seen[0], seen[3])
    assert sorted(torch.cat([part[4].inputs for part in parts])) == sorted(seen[4])


def test_each_class_keeps_a_row_to_train_on():
    rows, held_out = holdout.split([0] * 18 + [1, 2], None, replace(SMALL, holdout=0.8))
    assert (rows[2:], len(held_out), sorted(rows + held_out)) == ([18, 19], 16, [*range(20)])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"classes_per_step": 2, "optimizer": "sgd", "precision": "float16"},
        {"method": "conditional-i-generative"},
        {"method": "hood"},
        {"method": "k-base"},
    ],
    ids=str,
)
@pytest.mark.parametrize("seconds", [0, 300])
def test_a_run_that_is_stopped_again_and_again_ends_the_same(
    tmp_path, monkeypatch, changes, seconds
):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", seconds)
    train(tmp_path / "whole", **changes)
    resume = {"out": tmp_path / "broken", "options": {"resume": True}} | changes
    for step in 0, 2, 4, 7, 11:
        with stopped_at(step), pytest.raises(KeyboardInterrupt):
            train(**resume)
    fitting = mock.patch.object(condi.Detector, "fit", side_effect=KeyboardInterrupt)
    with fitting, pytest.raises(KeyboardInterrupt):
        train(**resume)
    scores = train(**resume).predict(OUTLIERS)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    with stopped_at(11):  # It has finished, so nothing is done again.
        assert torch.equal(train(**resume).predict(OUTLIERS), scores)


def test_workers_and_the_callers_generator_change_nothing(tmp_path):
    train(tmp_path / "a")
    after = torch.rand(())
    train(tmp_path / "b", options={"workers": 1}, epochs=3)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    train(seed=1, epochs=1)
    assert torch.rand(()) == after


KILLED_WHILE_SAVING = """
import os, signal, sys, torch, condi
def save(state, file, save=torch.save):
    save(state, file)
    if state["step"] > 5:
        file.truncate(100)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save
torch.set_num_threads(1)
condi.train_files(*sys.argv[1:3], out=sys.argv[3], epochs=6, batch_size=32, device="cpu")
"""


@pytest.mark.slow
def test_a_process_that_is_killed_while_it_saves(tmp_path):
    files = toy_data.training_files(tmp_path, "features")
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *files, tmp_path / "killed"])
    assert done.returncode == -signal.SIGKILL
    assert Run(tmp_path / "killed").load()["step"] == 4
    toy_data.condi("train", "--out", tmp_path / "killed", "--resume", "--device", "cpu")
    condi.train_files(*files, out=tmp_path / "whole", epochs=6, batch_size=32, device="cpu")
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.slow
def test_two_processes_go_on_as_one_would(tmp_path):
    files = toy_data.training_files(tmp_path, "features", 50)  # Batches of 15, and 7 outliers.
    options = {
        "epochs": 5,
        "batch_size": 16,
        "outlier_batch_size": 7,
        "optimizer": "sgd",
        "learning_rate": 0.05,
        "device": "cpu",
    }
    condi.train_files(*files, out=tmp_path / "one", **options)
    with stopped_at(1), pytest.raises(KeyboardInterrupt):
        condi.train_files(*files, out=tmp_path / "two", **options)
    done = run_torchrun(
        "-m", "condi", "train", "--out", tmp_path / "two", "--resume", "--device=cpu"
    )
    assert done.stderr.count("Epoch 5/5") == done.stdout.count("Finished") == 1
    one, two = (Run(tmp_path / name).load() for name in ("one", "two"))
    for key in "model", "term", "history":
        torch.testing.assert_close(two[key], one[key], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fault", ["loss", "last update"])
def test_what_is_not_finite_stops_the_run_and_keeps_the_checkpoint(tmp_path, fault):
    real = Trainer.step

    def step(self, number, batch):
        if (fault, number) == ("loss", 6):
            batch.inputs[0, 0] = torch.nan
        figures = real(self, number, batch)
        if (fault, number) == ("last update", 7):
            self.model.head.bias.data[0] = torch.inf
        return figures

    message = r"(became nan|stopped being finite) .*checkpoint\.pt is kept, from step 4"
    with mock.patch.object(Trainer, "step", step), pytest.raises(FloatingPointError, match=message):
        train(tmp_path / "run")
    train(tmp_path / "run", options={"resume": True})
    train(tmp_path / "whole")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "holds a run already; pass --resume or --overwrite"),
        ({"options": {"resume": True, "overwrite": True}}, "either to resume or to overwrite"),
        (
            {"options": {"resume": True}, "epochs": 9},
            "started with epochs = 3, and cannot go on with 9",
        ),
        ({"options": {"resume": True}, "outliers": OUTLIERS[1:]}, "started on other data"),
        ({"options": {"overwrite": True}, "outliers": None}, "conditional-i needs outliers"),
        ({"options": {"overwrite": True}, "outliers": OUTLIERS[:0]}, "outliers must be a Dataset"),
        (
            {"options": {"overwrite": True}, "outliers": OUTLIERS[:, 1:]},
            "shape (5,), but an inlier (6,)",
        ),
        ({"options": {"overwrite": True}, "inliers": OUTLIERS}, "must be an (input, label)"),
        ({"options": {"overwrite": True}, "inliers": [(OUTLIERS[0], 3)] * 9}, "from 0 to 2, got 3"),
        ({"options": {"overwrite": True}, "classes_per_step": 4}, "there are 3 classes"),
        ({"options": {"distort": None}, "method": "conditional-i-generative"}, "needs images"),
        ({"epochs": 0}, "epochs must be in [1, inf), got 0"),
        ({"epochs": 1.5}, "epochs must be of type int, got 1.5"),
        ({"sigma": float("nan")}, "sigma must be in (0, inf), got nan"),
        ({"method": "OE"}, "method must be in ("),
    ],
)
def test_a_refused_run_leaves_the_old_one(tmp_path, arguments, message):
    train(tmp_path)
    before = (tmp_path / "checkpoint.pt").read_bytes()
    with pytest.raises(InputError, match=re.escape(message)):
        train(tmp_path, **arguments)
    assert (tmp_path / "checkpoint.pt").read_bytes() == before


def test_a_second_trainer_is_kept_out(tmp_path):
    with (
        Run(tmp_path).lock_for_training(False, False, True),
        pytest.raises(InputError, match="another process"),
    ):
        train(tmp_path)


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    train(tmp_path)
    full = mock.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(InputError, match=r"cannot be written \(No space left on device\)"):
        train(tmp_path, options={"overwrite": True})
    assert Run(tmp_path).load()["detector"]
    assert not list(tmp_path.glob("*.partial"))


def test_a_run_with_a_model_of_ones_own_loads_into_it(tmp_path):
    scores = train(tmp_path).predict(OUTLIERS)
    assert torch.equal(condi.load(tmp_path, train(seed=1).model, "cpu").predict(OUTLIERS), scores)
    with pytest.raises(InputError, match=r"pass one to condi\.load"):
        condi.load(tmp_path)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_run_whose_adam_was_not_fused_goes_on_as_it_began(precision):
    settings = replace(SMALL, precision=precision)
    batches = Batches(INLIERS, OUTLIERS, settings)
    first, second = (
        Trainer(condi.models.mlp(6, 8, 3), settings, 4, torch.device("cpu")) for _ in range(2)
    )
    first.optimizer = first._new_optimizer(False)
    first.step(0, batches[0])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for trainer in first, second:
        trainer.step(1, batches[1])
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
