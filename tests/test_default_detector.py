"""What the default detector promises: its false alarms, aliens, and data without labels."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_data
from sklearn.datasets import load_digits, load_sample_image
from torch.utils.data import TensorDataset

import condi
from benchmarks.recipes import aliens
from condi.data import Samples, holdout, lengths

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore:.*promise")]
X, Y = (each[np.random.default_rng(0).permutation(1797)] for each in load_digits(return_X_y=True))
WORDS = [
    "the engine of my car makes a loud noise when it starts on cold mornings and brakes are worn",
    "a rocket was launched into orbit around the moon with three people and their instruments",
    "she baked bread with butter and flour in the kitchen while soup was cooking for dinner",
]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(outliers=None, kind="features", **arrays_and_settings):
    arrays = {k: arrays_and_settings.pop(k) for k in (kind, "labels") if k in arrays_and_settings}
    np.savez("in.npz", **arrays)
    options = {"out": "run", "overwrite": True, "progress": False, "epochs": 6}
    return condi.train_files("in.npz", outliers, **options | arrays_and_settings)


def flagged(detector, inputs):
    return float(detector.classify(inputs).is_ood.double().mean())


def texts(count, topics, size, seed=0):
    choose = random.Random(seed).choices
    return [" ".join(choose(WORDS[topics[i % len(topics)]].split(), k=size)) for i in range(count)]


def test_repeated_rows_do_not_raise_the_false_alarms():
    twice = {"features": np.tile(X[:1000], (2, 1)), "labels": np.tile(Y[:1000], 2)}
    assert flagged(train(**twice, method="k-base"), X[1000:]) < 0.1
    assert flagged(train(**twice, method="k-base", plain_holdout=True), X[1000:]) > 0.3


def test_nor_do_they_in_a_data_set_of_ones_own():
    x = torch.tensor(X / 16, dtype=torch.float32)
    inliers = TensorDataset(x[:1000].repeat(2, 1), torch.tensor(Y[:1000]).repeat(2))
    torch.manual_seed(0)
    model, settings = condi.Classifier(torch.nn.Linear(64, 32), 32, 10), condi.Settings("k-base", 3)
    assert flagged(condi.train(model, inliers, None, settings, progress=False), x[1000:]) < 0.1


def test_the_split_keeps_copies_together_but_not_a_common_value():
    items = [f"Text {i // 3}" + " " * (i % 3) for i in range(600)] + ["ok"] * 300
    training, held_out = holdout.of_samples(Samples("x", "text", items), condi.Settings())
    seen, kept = ([items[row].strip() for row in rows] for rows in (training, held_out))
    assert set(seen) & set(kept) == {"ok"}
    assert len(set(kept)) - 1 == len(kept) - kept.count("ok") > 0
    assert len({*seen, *kept}) == 201


def test_a_rare_class_is_not_flagged_for_being_rare():
    rates = []
    for rare in range(4):
        kept = (rare != Y[:1000]) | (np.cumsum(rare == Y[:1000]) <= 15)
        with pytest.warns(UserWarning, match=f"too few rows of '{rare}' to promise"):
            detector = train(features=X[:1000][kept], labels=Y[:1000][kept], method="k-base")
        rates.append([flagged(detector, X[1000:][(rare == Y[1000:]) == own]) for own in (1, 0)])
    assert np.mean(rates, 0).max() < 0.12


def test_a_small_holdout_is_named_before_training(monkeypatch):
    monkeypatch.setattr("condi.training.loop.Trainer", None)
    with pytest.warns(UserWarning, match="with 6, expect 14%"), pytest.raises(TypeError):
        train(features=X[:60], labels=Y[:60] % 2, method="k-base")


def test_alien_vectors_are_flagged():
    x, labels = toy_data.features(600)
    detector = train(features=x, labels=labels, method="k-base")
    assert {k: flagged(detector, v) for k, v in aliens.vectors(x[:50]).items()} == dict.fromkeys(
        aliens.vectors(x[:1]), 1
    )


def test_alien_images_are_flagged():
    photo = load_sample_image("flower.jpg")[90:330:3, 180:450:3]
    corners = np.random.default_rng(0).integers(0, 64, (400, 2))
    x = np.stack([photo[top : top + 16, left : left + 16] for top, left in corners])
    settings = {"model": "wrn-10-1", "epochs": 1, "method": "k-base"}
    detector = train(kind="images", images=x[:300], labels=corners[:300, 0] > 32, **settings)
    rates = {kind: flagged(detector, each) for kind, each in aliens.images(x[300:330]).items()}
    assert min(rates.values()) == 1, rates
    assert flagged(detector, x[300:]) < 0.15


def test_texts_are_judged_by_their_words_at_every_length():
    rows = [{"text": x, "label": i % 2} for i, x in enumerate(texts(600, (0, 1), 30))]
    Path("in.json").write_text(json.dumps(rows))
    Path("out.txt").write_text("\n".join(texts(200, (2,), 4)))
    options = {"epochs": 2, "max_tokens": 30, "progress": False}
    detector = condi.train_files("in.json", "out.txt", out="run", **options)
    for size in 5, 10, 30:
        assert flagged(detector, texts(200, (0, 1), size, 1)) < 0.2
        assert flagged(detector, texts(200, (2,), size, 1)) > 0.9
    rates = {kind: flagged(detector, each) for kind, each in aliens.texts(5).items()}
    assert min(rates.values()) == 1, rates


@pytest.mark.parametrize("size", [2, 300])
@pytest.mark.parametrize("space", [" ", ""])
def test_outliers_take_the_inliers_lengths(size, space):
    inliers = texts(50, (0,), 10) + texts(50, (0,), 60)
    outliers = Samples("x", "text", [x.replace(" ", space) for x in texts(400, (2,), size)])
    found = lengths.matched(outliers, inliers, condi.Settings()).items
    assert all(x.startswith(y[:4]) for x, y in zip(found, outliers.items, strict=True))
    ratios = np.divide(*(np.quantile(list(map(len, x)), [0.2, 0.8]) for x in (found, inliers)))
    assert ratios == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("labels", [{}, {"labels": ["ok"] * 600}])
def test_inliers_need_no_classes_and_no_outliers(labels):
    with pytest.warns(UserWarning, match="so the") as notes:
        detector = train(features=toy_data.features(600)[0], **labels)
    assert [str(note.message).split(", so ")[1] for note in notes] == [
        "the method is k-base",
        "the model learns 10 clusters of it",
    ]
    new, outliers = (toy_data.features(200, 1, each)[0] for each in (False, True))
    assert set(detector.classify(new).predicted_class) == {"ok" if labels else ""}
    assert flagged(detector, new) < 0.15 < 0.95 < flagged(detector, outliers)
    resumed = condi.train_files(None, out="run", resume=True, progress=False)
    assert torch.equal(resumed(new), detector(new))
    np.savez("out.npz", features=outliers)
    toy_data.condi("eval", "run", "--inliers", "in.npz", "--outliers", "out.npz")
    assert json.loads(Path("run/metrics.json").read_text())["accuracy"] is None


@pytest.mark.parametrize(("kind", "method"), [("text", "k-base"), ("images", "conditional-i-gen")])
def test_so_do_texts_and_images(kind, method):
    if kind == "text":
        (path := Path("in.txt")).write_text("\n".join(toy_data.texts(60)[0]))
    else:
        np.save(path := Path("in.npy"), toy_data.images(40)[0])
    small = (
        ["--max-tokens", 9]
        if kind == "text"
        else ["--model", "wrn-10-1", "--outlier-batch-size", 8]
    )
    output = toy_data.condi("train", "--inliers", path, "--out", "run", "--epochs", 1, *small)
    assert f"so the method is {method}" in output
    assert "has no labels, so the model learns 2 clusters" in output
    assert condi.load("run").predict(path).isfinite().all()


def test_a_table_without_labels_says_how_to_name_them():
    Path("in.csv").write_text("a,b\n" + "".join(f"{i**2},{i % 2}\n" for i in range(30)))
    output = toy_data.condi("train", "--inliers", "in.csv", "--out", "run", "--epochs", 1)
    assert "if one of 'a', 'b' holds the labels, name it with --label-column" in output
