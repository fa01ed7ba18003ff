"""python -m benchmarks.recipes.peer DATA --out FOLDER, with pytorch-ood 0.4 installed."""

from pathlib import Path

import torch
from pytorch_ood import detector as theirs
from pytorch_ood import loss as their_losses
from pytorch_ood.metrics import OODMetrics
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.recipes import study, tasks
from condi import Detector, Settings, data
from condi.data.datasets import fetch
from condi.data.preprocessed import PreprocessedDataset
from condi.detection import metrics
from condi.training import methods

EPSILON = 0.0014


def _error(got: Tensor | float, expected: Tensor | float) -> str:
    got, expected = (torch.as_tensor(x).detach().double() for x in (got, expected))
    return f"{(got - expected).norm() / expected.norm():.0e}"


@study.recipe
def main(folder: Path, out: Path, precision: str) -> None:
    """Compares the baselines' scores and losses, and the metrics, with those of pytorch-ood."""
    task = tasks.cifar(
        "peer", folder, out, model="wrn-10-1", image_size=16, epochs=4, precision=precision
    )
    trained = study.Job(task, "k-base").train(out)
    model = trained.model.eval()

    def tensors(path: Path, classes: list[str] | None = None) -> tuple[Tensor, Tensor]:
        prepared = PreprocessedDataset(data.read(path), trained.preprocessing, classes)
        images, labels = fetch(prepared, range(len(prepared)))
        return images / 255, labels

    training = TensorDataset(*tensors(task.inliers, trained.classes))
    parts = tensors(task.test[0], trained.classes), tensors(task.test[1])
    x, labels = map(torch.cat, zip(*parts, strict=True))
    settings = Settings(odin_epsilon=EPSILON, mahalanobis_epsilon=EPSILON)
    ours, loader = Detector(model, settings).fit(training).run(x).scores, DataLoader(training, 256)
    classifier = torch.nn.Sequential(model.encoder, model.head)
    peers = {
        "softmax": theirs.MaxSoftmax(classifier),
        "energy": theirs.EnergyBased(classifier),
        "odin": theirs.ODIN(classifier, eps=EPSILON, temperature=settings.odin_temperature),
        "react": theirs.ReAct(model.encoder, model.head, percentile=0.99).fit(loader),
        "mahalanobis": theirs.MahalanobisODIN(model.encoder, eps=EPSILON).fit(loader),
    }
    # Theirs is half the squared distance, under a covariance that is not divided by the rows.
    ours["mahalanobis"] = ours["mahalanobis"] / (2 * len(training))
    rows = [[name, _error(ours[name], peer.predict(x))] for name, peer in peers.items()]

    known, scores = labels >= 0, ours["energy"].float()
    inliers, outliers = (methods.Outputs(*model(x[part])) for part in (known, ~known))
    plain = cross_entropy(inliers.logits, labels[known])
    margins = settings.margin_in, settings.margin_out
    logits = torch.cat([inliers.logits, outliers.logits])
    expected = {
        "oe": their_losses.OutlierExposureLoss(1, "none")(logits, labels)[~known].mean(),
        "energy": their_losses.EnergyRegularizedLoss(1, *margins)(logits, labels) - plain,
    }
    for name, value in expected.items():
        term = methods.build(Settings(name), 0, 0)
        rows.append([f"{name} loss", _error(term(inliers, labels[known], outliers), value)])

    meter = OODMetrics()
    meter.update(scores, labels)
    found, wanted = metrics.detection(scores[known], scores[~known]), meter.compute()
    for name, got in zip(("FPR95TPR", "AUROC", "AUPR-OUT"), found, strict=True):
        rows.append([name, _error(got, wanted[name])])
    study.show(["Against pytorch-ood", "Relative difference"], rows)


if __name__ == "__main__":
    main()
