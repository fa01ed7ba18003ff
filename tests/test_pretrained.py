"""Pretrained backbones, as tiny models with random weights in local folders."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_data

import condi
from condi import data
from condi.data.pretrained import Frozen

transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")
pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore:.*promise")]
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def save(name, seed=0):
    torch.manual_seed(seed)
    if name == "bert":
        words = sorted({word for topic in toy_data.TOPICS.values() for word in topic})
        ids = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
        transformers.BertTokenizer(ids).save_pretrained(name)
        model = transformers.BertModel(transformers.BertConfig(vocab_size=len(ids) + 1, **SIZES))
    elif name == "vit":  # A classifier's weights have no pooling layer.
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(name)
        config = transformers.ViTConfig(image_size=16, patch_size=4, **SIZES)
        model = transformers.ViTForImageClassification(config)
    else:
        model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
        timm.models.save_for_hf(model, name, safe_serialization=True)
        return model.eval()
    model.save_pretrained(name)
    return model.eval()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(name):
    return toy_data.training_files(Path(), "text" if name == "bert" else "images", 40)


@pytest.mark.parametrize("name", ["bert", "vit", "timm"])
def test_the_embeddings_are_the_models_own(name):
    model, samples = save(name), data.read(files(name)[0])
    frozen = Frozen.fit(samples, condi.Settings(model=name))
    found = frozen.all_at_once(samples, None)[:5, : -frozen.extra()]
    if name == "bert":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        each = (model(**tokenizer(text, return_tensors="pt")) for text in samples.items[:5])
        expected = torch.cat([x.last_hidden_state.mean(1) for x in each])
    else:
        pixels = torch.stack([frozen._inputs(path) for path in samples.items[:5]]) / 255
        assert pixels.shape[-1] == (16 if name == "vit" else 32)
        if name == "vit":
            expected = model.vit(2 * pixels - 1).last_hidden_state[:, 0]
        else:
            mean, spread = (
                torch.tensor(model.pretrained_cfg[k])[:, None, None] for k in ("mean", "std")
            )
            expected = model.forward_head(model.forward_features((pixels - mean) / spread), True)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fine_tune", [False, True])
@pytest.mark.parametrize("name", ["bert", "vit"])
def test_a_run_on_a_backbone_loads_and_scores(name, fine_tune):
    before, (inliers, outliers) = save(name).state_dict(), files(name)
    options = {"model": name, "fine_tune": fine_tune, "batch_size": 8, "outlier_batch_size": 8}
    options |= {"learning_rate": 3e-3, "epochs": 6, "max_tokens": 12, "progress": False}
    detector = condi.train_files(inliers, outliers, out="run", **options)
    assert torch.equal(condi.load("run")(outliers), detector(outliers))
    assert detector.classify(inliers).predicted_class == data.read(inliers).labels
    assert detector(outliers).median() > detector(inliers).quantile(0.9)
    stored = [x for key, x in detector.model.state_dict().items() if "position_emb" in key]
    (original,) = (x for key, x in before.items() if "position_emb" in key)
    assert [torch.equal(x, original) for x in stored] == [False] * fine_tune


def test_a_frozen_model_embeds_each_input_once_and_passes_over_a_damaged_one(monkeypatch):
    save("vit")
    (inliers, outliers), rows, embed = files("vit"), [], Frozen.embed
    monkeypatch.setattr(Frozen, "embed", lambda self, x: rows.append(len(x)) or embed(self, x))
    condi.train_files(inliers, outliers, out="run", model="vit", progress=False)
    assert sum(rows) == 40 + 40 + 20  # The first are for the embeddings' scale.
    (outliers / "3.png").write_text("no image")
    toy_data.condi("score", "run", outliers, "--out", "s.csv", status=3)
    with open("s.csv", newline="") as file:
        assert [row["input"] for row in csv.DictReader(file) if row["error"]] == ["3.png"]
    save("vit", seed=1)
    with pytest.raises(condi.InputError, match="has other weights than when the run was trained"):
        condi.load("run")(np.zeros((1, 8, 8, 3), np.uint8))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("resnet-19", "must be resnet-18 or wrn-DEPTH-WIDTH, a folder, or a name on the Hugging"),
        ("in", "cannot be read as a pretrained model"),
        ("bert", "cannot be read as a pretrained model"),
    ],
)
def test_a_wrong_model_gives_one_line(model, message):
    save("bert")
    arguments = "--inliers", files("vit")[0], "--out", "run", "--model", model
    assert message in toy_data.condi("train", *arguments, status=1).splitlines()[-1]
