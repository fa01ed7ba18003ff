"""Scores, thresholds, metrics and models."""

import re

import numpy as np
import pytest
import torch
from helpers import assert_close, randn
from scipy.spatial.distance import cdist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from condi import Classifier, Detector, InputError, Settings, models
from condi.detection import metrics, neighbours
from condi.settings import SCORES

X, LABELS, OUTLIERS, NEW = (
    randn(90, 5),
    torch.arange(90) % 3,
    randn(20, 5, seed=1),
    randn(7, 5, seed=2),
)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Classifier(nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Dropout()), 4, 3)


def fit(model, held_out=None, **settings):
    return Detector(model, Settings(**settings)).fit(TensorDataset(X, LABELS), OUTLIERS, held_out)


def textbook(model, x, nested=False):
    z, (logits, q) = model(X)[1].detach(), model(x)
    means = z.view(30, 3, 4).mean(0)
    precision = torch.linalg.inv(torch.cov((z - means[LABELS]).T, correction=0))
    gaps = q[:, None] - means
    scores = {
        "norm": -torch.einsum("ci,qj->qcij", means, q).norm(dim=(2, 3)).amax(1),
        "hood": -torch.einsum("ci,qi->qc", means, q).abs().amax(1),
        "softmax": -logits.softmax(1).amax(1),
        "odin": -(logits / 3).softmax(1).amax(1),
        "mahalanobis": torch.einsum("qci,ij,qcj->qc", gaps, precision, gaps).amin(1),
        "energy": -logits.exp().sum(1).log(),
        "react": -model.head(q.clamp(max=z.quantile(0.8))).exp().sum(1).log(),
        "outlier-distance": -torch.tensor(
            cdist(q.detach(), model(OUTLIERS)[1].detach().mean(0)[None])
        )[:, 0],
    }
    if not nested:
        usual, parts = textbook(model, X, True), []
        for name, tail in ("hood", 0.95), ("mahalanobis", 0.99):
            middle, high = usual[name].quantile(torch.tensor([0.5, tail]))
            parts.append((scores[name] - middle) / (high - middle))
        scores["combined"] = torch.maximum(*parts)
    return scores


@pytest.mark.parametrize("score", [name for name in SCORES if name != "joint"])
@pytest.mark.parametrize("epsilon", [0, 0.05])
def test_scores_follow_their_formulas(model, score, epsilon):
    steps = {"odin_epsilon": epsilon, "mahalanobis_epsilon": epsilon}
    detector = fit(model, odin_temperature=3, react_percentile=80, **steps)
    with torch.inference_mode():
        got = detector.predict(NEW, score)
    assert model.training
    x = NEW.clone().requires_grad_()
    if score in ("odin", "mahalanobis"):
        x = x - epsilon * torch.autograd.grad(textbook(model.eval(), x)[score].sum(), x)[0].sign()
    assert_close(got, textbook(model.eval(), x)[score], 1e-4)


def test_the_joint_score_follows_its_formula(model):
    held_out, model = randn(50, 5, seed=3), model.eval()
    unit = X / X.norm(dim=1, keepdim=True)
    means = unit.view(30, 3, 5).mean(0)
    covariance = torch.cov((unit - means[LABELS]).T, correction=0)
    precision = torch.linalg.inv(covariance + 0.01 * covariance.diag().mean() * torch.eye(5))

    def terms(x):
        plain, features = textbook(model, x), (model(each)[1].detach() for each in (x, X))
        found = [
            np.sqrt(2 * cdist(x, X, "cosine").min(1)),
            cdist(x, X).min(1),
            cdist(x / x.norm(dim=1, keepdim=True), means, "mahalanobis", VI=precision).min(1),
            np.sqrt(2 * cdist(*features, "cosine").min(1)),
            plain["mahalanobis"].detach().sqrt(),
            *(plain[name].detach() for name in ("energy", "outlier-distance")),
        ]
        return np.stack(found, 1)

    low, median, high = np.quantile(terms(held_out), [0.1, 0.5, 0.9], 0)
    standard = (terms(NEW) - median) / ((high - low) / 2.56)
    expected = np.average(np.log1p(np.exp(standard)), 1, [4, 4, 2, 1, 1, 2, 1])
    assert_close(fit(model, held_out).predict(NEW), torch.tensor(expected), 1e-4)


@pytest.mark.parametrize("rows", [5, 64, 203])
def test_the_nearest_rows_are_found_wherever_they_lie(rows):
    x, stored = torch.randn(300 + rows, 3, generator=torch.Generator().manual_seed(0)).split(
        [300, rows]
    )
    distances, few = neighbours.nearest(x.double(), stored)
    expected = (x.double()[:, None] - stored).norm(dim=2).topk(4, largest=False)
    assert torch.equal(few, expected.indices)
    torch.testing.assert_close(distances, expected.values[:, 0])


def test_the_neighbours_count_more_where_they_would_notice_a_new_class(model):
    apart = TensorDataset((X + 9 * torch.eye(5)[LABELS]).repeat(2, 1), LABELS.repeat(2))
    mixed = TensorDataset(X.repeat(2, 1), LABELS.repeat(2))
    weights = [Detector(model).fit(each).joint.weights["neighbour"] for each in (apart, mixed)]
    assert weights == [12, 4]


def test_batches_may_differ_in_shape():
    model = Classifier(nn.Sequential(nn.AdaptiveAvgPool1d(2), nn.Flatten()), 4, 3)
    batches = [(randn(9, 2, width), LABELS[:9]) for width in (5, 8)]
    near, far = Detector(model).fit(iter(batches))(torch.stack([randn(2, 6), 50 + randn(2, 6)]))
    assert far > near


def test_p_values_count_the_held_out_scores_and_agree_with_the_threshold(model):
    detector = fit(model, randn(99, 5, seed=3))
    verdict = detector.classify(randn(300, 5, seed=4), false_alarms=0.1)
    higher = (detector.held_out["joint"] >= verdict.ood_score[:, None]).sum(1)
    found = detector.p_values(verdict.ood_score)
    assert torch.equal(found, (1 + higher.double()) / 100)
    assert torch.equal(found <= 0.1, verdict.is_ood)
    with pytest.warns(UserWarning, match="takes 999 held-out inliers to promise 0.1%.*expect 1%"):
        detector.threshold(false_alarms=0.001)


def test_what_is_stored_is_bounded_and_keeps_a_rare_class():
    sample = neighbours.Reservoir(50)
    for start in range(0, 1000, 40):
        rows = torch.arange(start, start + 40)
        sample.add((rows % 200 == 7).long(), rows)
    labels, rows = sample.rows()
    assert (len(rows), sorted(rows[labels == 1].tolist())) == (50, [7, 207, 407, 607, 807])
    assert rows[labels == 0].float().mean() == pytest.approx(500, abs=150)
    wide = randn(20, 5000).abs()
    narrow = neighbours.narrowed(wide)
    assert narrow.shape == (20, neighbours.MOST_COLUMNS)
    assert (torch.pdist(narrow) / torch.pdist(wide) - 1).abs().max() < 0.1


@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_an_ordinary_classifier_is_taken_as_it_is(library):
    module = pytest.importorskip(library)
    model = (
        module.create_model("test_vit", num_classes=3, img_size=32)
        if library == "timm"
        else module.models.shufflenet_v2_x0_5(num_classes=3)
    )
    x, before = randn(12, 3, 32, 32), list(model.state_dict())
    found = Detector(model).fit(TensorDataset(x, LABELS[:12])).run(x, ["energy", "joint"])
    assert (model.training, list(model.state_dict())) == (True, before)
    assert_close(found.scores["energy"], -model.eval()(x).logsumexp(1), 1e-5)
    with pytest.raises(InputError, match="must end in one nn\\.Linear"):
        Detector(nn.Conv2d(3, 3, 1))


def test_one_pass_serves_every_score(model):
    detector, calls = fit(model), []
    model.encoder.register_forward_hook(lambda *_: calls.append(1))
    assert (list(detector.run(NEW).scores), len(calls)) == (list(SCORES), 1)


def test_a_loader_may_mark_outliers_with_negative_labels(model):
    joined = TensorDataset(torch.cat([X, OUTLIERS]), torch.cat([LABELS, torch.full((20,), -1)]))
    assert_close(Detector(model).fit(DataLoader(joined, 16))(NEW), fit(model).predict(NEW), 1e-6)


@pytest.mark.parametrize(("rows", "rate", "above"), [(99, 0.05, 4), (100, 0.2, 19), (5, 0.05, 0)])
def test_the_threshold_allows_for_the_next_inlier(model, rows, rate, above):
    held_out = randn(rows, 5, seed=3)
    verdict = fit(model, held_out).classify(held_out, false_alarms=rate)
    assert verdict.is_ood.sum() == above
    assert verdict.predicted_class == list(map(str, model.eval()(held_out)[0].argmax(1).tolist()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: Detector(m).predict(NEW), "call fit first"),
        (lambda m: Detector(m).fit(X), "fit needs inliers with labels"),
        (lambda m: Detector(m).fit(TensorDataset(X / 0, LABELS)), "features are not finite"),
        (
            lambda m: Detector(m).fit(TensorDataset(X, LABELS)).predict(NEW, "outlier-distance"),
            "needs training outliers",
        ),
        (lambda m: fit(m).predict(NEW, "msp"), "the score 'msp' is not in"),
        (lambda m: fit(m).classify(NEW), "no inliers were held out"),
        (lambda m: fit(m, NEW).threshold(false_alarms=5), "between 0 and 1, got 5"),
        (lambda m: fit(m).predict(NEW.index_fill(0, torch.tensor(2), torch.nan)), "row 2: gives a"),
        (lambda m: fit(Classifier(m.encoder, 5, 3)), "must give shape (rows, 5), got (90, 4)"),
    ],
)
def test_bad_input(model, call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call(model)


def test_metrics_on_a_case_worked_by_hand():
    # The 19th of 20 outliers scores 2.5. Inliers 3 to 9 are then flagged.
    inliers, outliers = torch.arange(10.0), torch.tensor([0.5, 2.5] + [20.0] * 18)
    fpr95, auroc, aupr = metrics.detection(inliers, outliers)
    assert fpr95 == pytest.approx(0.7)
    assert auroc == pytest.approx((1 + 3 + 18 * 10) / 200)
    assert aupr == pytest.approx((18 + 19 / 26 + 20 / 29) / 20)
    # With scores that say nothing, precision is the share of outliers: one for five inliers.
    assert metrics.mean_detection(torch.zeros(50), torch.zeros(99), 0) == pytest.approx(
        (1, 0.5, 1 / 6)
    )


@pytest.mark.parametrize(
    ("name", "classes", "parameters", "width"),
    [("wrn-40-2", 100, 2_255_156, 128), ("resnet-18", 1000, 11_689_512, 512)],
)
def test_image_models_have_their_published_sizes(name, classes, parameters, width):
    model = models.build(name, "images", 32, classes)
    assert sum(p.numel() for p in model.parameters()) == parameters
    logits, features = model(torch.zeros(2, 3, 32, 32, dtype=torch.uint8))
    assert (logits.shape, features.shape) == ((2, classes), (2, width))


def test_a_texts_scores_do_not_depend_on_its_batch():
    torch.manual_seed(0)
    model = models.gru(9, 2)
    tokens = torch.from_numpy(np.triu(np.random.default_rng(0).integers(1, 9, (7, 6))))
    detector = Detector(model, Settings(odin_epsilon=0.1, odin_temperature=1))
    whole = detector.fit(TensorDataset(tokens, torch.arange(7) % 2)).run(tokens, features=True)
    assert_close(whole.features, model.encoder.gru(model.embed(tokens))[0][:, -1], 1e-6)
    assert (whole.scores["odin"] < whole.scores["softmax"]).tolist() == [True] * 6 + [False]
    for first in range(1, 7):
        assert_close(detector.predict(tokens[first:], "odin"), whole.scores["odin"][first:], 1e-6)
