"""Columns with wild values, and constant ones."""

import numpy as np
import pytest
import torch

import condi
from condi.data import Samples, holdout
from condi.data.preprocessing import Features
from condi.detection.scores import Statistics

ROWS = 600
LABELS = np.arange(ROWS) % 3
NOISE = np.random.default_rng(0).normal(size=ROWS)
TRAINING, HELD_OUT = holdout.split(LABELS, None, condi.Settings())


def changed(array, where, value):
    array = np.array(array, float)
    array[where] = value
    return array


def scaled(inliers, new, training=False):
    """What the model makes of new values in the first column. A second one is ordinary."""
    array = np.c_[inliers, NOISE[: len(inliers)]]
    samples = Samples("x", "features", array, list(map(str, LABELS[: len(inliers)])))
    embed = Features.fit(samples, condi.Settings()).model(None, 3).embed.train(training)
    return embed(torch.from_numpy(np.c_[new, np.zeros(len(new))]))[:, 0].tolist()


@pytest.mark.parametrize("wild", [-9999, 99999, 3e38, [50, -700, 1e4, 1e6]])
def test_wild_values_leave_the_scale_alone(wild):
    inliers = changed(NOISE, TRAINING[: np.size(wild)], wild)
    assert scaled(inliers, [-2, 100]) == pytest.approx([-2, 100], 0.05)
    assert abs(scaled(inliers, [np.max(wild)])[0]) > 9000
    assert 4 < abs(scaled(inliers, [np.max(wild)], training=True)[0]) < 20


@pytest.mark.parametrize("rows", [slice(20), slice(200), HELD_OUT[:3]])
def test_a_code_that_would_set_the_threshold_is_a_usual_value(rows):
    usual, code, rounded, other = scaled(
        changed(NOISE, rows, -999.9), [2, -999.9, np.float32(-999.9), -100]
    )
    assert (usual, code, rounded) == (pytest.approx(2, 0.1), -4, -4)
    assert other < -10


def test_several_codes_leave_the_scale_alone():
    inliers = changed(NOISE, slice(180), [-999, -9999, -99999] * 60)
    usual, *codes = scaled(inliers, [2, -999, -9999, -99999])
    assert usual == pytest.approx(2, 0.1)
    assert all(-20 < code <= -4 for code in codes)


@pytest.mark.parametrize(
    ("inliers", "same", "other"),
    [
        (np.where(NOISE > 0, 0.3, 0.1 + 0.2), np.float32(0.3), 0.6),
        (np.float32(1 + 1e-7 * NOISE), 1.000001, 2),
        (1 / 3 + 1e-15 * NOISE, 0.333333, 0),
        (np.full(ROWS, 0.001), np.float32(0.001), 0.002),
        (np.full(ROWS, 1e9 + 1), np.float32(1e9 + 1), 1.002e9),
        (np.zeros(ROWS), 1e-17, 1),
        (changed(np.zeros(ROWS), TRAINING[0], 99999), 0, 1),
    ],
)
def test_a_constant_column_shows_changes_but_not_rounding(inliers, same, other):
    same, other = np.abs(scaled(inliers, [same, other]))
    assert same < 1e-3
    assert other > 15


def test_ordinary_columns_are_not_taken_for_wild_or_constant():
    for value in 1, 255:
        rare = changed(np.zeros(ROWS), TRAINING[:2], value)
        assert scaled(rare, [value]) == pytest.approx([4])
    dates = 20240101 + (NOISE > 0)
    assert scaled(dates, [20240101, 20240102]) == pytest.approx([-1, 1], 0.1)


def test_format_1_only_standardises():
    model = Features(mean=torch.ones(1).double(), spread=torch.ones(1).double()).model(None, 2)
    assert list(model.embed.state_dict()) == ["mean", "spread"]
    assert model.embed(torch.tensor([[10_001.0]])).item() == 10_000


def test_statistics_leave_out_wild_rows_but_not_a_far_class():
    z, labels = torch.from_numpy(NOISE).view(-1, 3).clone(), torch.arange(200) % 2
    z[:5], labels[:5] = z[:5] + 1000, 2
    wild = torch.cat([z, torch.full((1, 3), 1e6)])
    clean = Statistics.of(z, labels, z[5:], 99)
    found = Statistics.of(wild, torch.cat([labels, labels[-1:]]), wild[5:], 99)
    assert len(found.class_means) == 3
    torch.testing.assert_close(vars(found), vars(clean))


def test_a_run_on_untidy_columns(tmp_path):
    random = np.random.default_rng(1)

    def rows():
        constants = np.tile([0.3, 0.001, 0], (ROWS, 1))
        return np.c_[random.normal(size=(ROWS, 4)) + 5 * np.eye(4)[LABELS], constants]

    x, new = rows(), rows().astype(np.float32)
    x[TRAINING[0], :3], x[TRAINING[1], 3], x[HELD_OUT[0], 3] = -9999, 99999, 99999
    x[::2, 4] = 0.1 + 0.2
    np.savez(inliers := tmp_path / "in.npz", features=x, labels=LABELS)
    np.savez(outliers := tmp_path / "out.npz", features=random.normal(size=(200, 7)) * 3)
    condi.train_files(inliers, outliers, out=tmp_path / "run", epochs=5, progress=False)
    detector = condi.load(tmp_path / "run")
    found = detector.classify(new)
    assert (np.array(found.predicted_class, int) == LABELS).mean() > 0.98
    assert found.is_ood.float().mean() < 0.1
    for column, value in (0, -9999), (3, 99999), (3, 30), (5, 0.1), (6, 1), (0, 3e38):
        assert detector.classify(changed(new, (..., column), value)).is_ood.all()
