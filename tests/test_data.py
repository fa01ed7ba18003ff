"""The readers, and what is made of their samples."""

import gzip
import os
import pickle
import re

import numpy as np
import pytest
import torch
from PIL import Image
from toy_data import images

from condi import InputError, Settings, data
from condi.data.preprocessed import PreprocessedDataset
from condi.data.preprocessing import PREPROCESSING_BY_KIND

TEXTS, LABELS = ['a, "b"; c', "déjà vu"], ["3", "café"]
JSON = '{"text": "a, \\"b\\"; c", "label": 3}\n{"text": "déjà vu", "label": "café"}\n'
CSV = 'text,label\n"a, ""b""; c",3\ndéjà vu,café\n'
FORMS = {
    "x.jsonl": JSON,
    "floats.jsonl": JSON.replace("3}", "3.0}").replace('"text"', '"Text"'),
    "decomposed.ndjson": JSON.replace("café", "cafe\u0301"),
    "X.CSV": CSV,
    "semicolons.csv": 'sep=;\n;;;\nid; Label ;TEXT;\n1;3;"a, ""b""; c";\n;;;\n2; café ;déjà vu;\n',
    "x.tsv": 'label\ttext\n3\ta, "b"; c\ncafé\tdéjà vu',
}
SAVED = {
    "plain": lambda text: text,
    "with a byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
}


def fitted(samples, **settings):
    return PREPROCESSING_BY_KIND[samples.kind].fit(samples, Settings(**settings))


def tensors(samples, **settings):
    return torch.stack([x for x, _ in PreprocessedDataset(samples, fitted(samples, **settings))])


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", [*FORMS, "x.txt"])
def test_text_as_people_save_it(tmp_path, name, saved, zipped):
    content = SAVED[saved](FORMS.get(name, "\n".join(TEXTS))).encode()
    path = tmp_path / (name + ".gz" * zipped)
    path.write_bytes(gzip.compress(content) if zipped else content)
    samples = data.read(path)
    assert (samples.items, samples.labels) == (TEXTS, LABELS if name in FORMS else None)


def test_texts_are_known_by_their_lines(tmp_path):
    (path := tmp_path / "x.csv").write_text(f'\ntext\n"one\ntwo"\n\n{"long " * 50_000}\ntext\n')
    assert data.read(path).locations == [3, 6, 7]
    (path := tmp_path / "x.txt").write_text("one\u2028line\x0c\n\nlast", encoding="utf-8")
    assert data.read(path).locations == [1, 3]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.jsonl", b"", "holds no samples"),
        ("x.csv", b"text,label\n", "holds no samples"),
        ("x.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3: cannot be read as one JSON object"),
        ("x.jsonl", b'{"text": "a"}\n{"body": "a"}', "line 2: has no text in 'text'"),
        ("x.json", b'[{"text": "a"},\n]', "is not valid JSON"),
        ("x.jsonl", b'{"text": "a", "label": [1]}', "must be one name or number"),
        ("x.jsonl", b'{"text": "a", "label": 1}\n{"text": "b"}', "line 2: has no label"),
        ("x.csv", b"text,label\n,1\n,2", "all its texts are empty"),
        ("x.txt", "é".encode("latin1"), "is not UTF-8"),
        ("x.txt", "a".encode("utf-16"), "is not UTF-8"),
        ("x.txt", "a".encode("utf-16-le"), "with --encoding"),
        ("x.txt.gz", gzip.compress(b"a" * 99)[:-9], "cannot be read as text"),
        ("x.csv", b"text,label,Text\na,1,b", "two columns 'text'"),
        ("x.csv", b"label,text\n1,a, b", "line 2: has 3 fields where the header has 2"),
        ("x.csv", b'text,label\na,1\n"b,2\nc,3', "line 3: cannot be read as CSV"),
        ("x.csv", b"text,label\na,1\ntext,label", "line 3: repeats the header"),
        ("x.npz", b"PK\x03\x04", "cannot be read as a .npz file"),
        ("x.npy", b"", "cannot be read as a .npy file"),
        ("x.xls", b"", "is of no known type"),
        ("x.xlsx", b"", "cannot be read as a .xlsx file"),
        ("x.parquet", b"PAR1", "cannot be read as a .parquet file"),
        ("x.pt", pickle.dumps(os.getcwd, 2), "cannot be read as a .pt file"),
        ("test_batch", pickle.dumps(os.getcwd), "asks for posix.getcwd"),
        ("test_batch.bin", bytes(100), "cannot be read as a CIFAR batch"),
        ("x.npz", {"a": np.eye(2), "b": np.eye(2)}, "but has ['a', 'b']"),
        ("x.npz", {"features": np.ones(3)}, "must have shape (n, d), got (3,)"),
        ("x.npz", {"features": np.ones((0, 3))}, "holds no samples"),
        ("x.npz", {"features": np.array([["a"]])}, "must be real numbers"),
        ("x.npz", {"features": np.array([[1], [np.nan]])}, "row 1: holds NaN or infinity"),
        ("x.npz", {"features": np.array([[np.inf]], np.float16)}, "row 0: holds NaN or infinity"),
        ("x.npz", {"features": np.eye(2), "labels": np.eye(2)}, "labels must have shape (2,)"),
        ("x.npz", {"features": np.eye(2), "labels": [0, np.nan]}, "row 1: has no label"),
        ("x.npz", {"features": np.eye(2), "labels": [0, None]}, "Object arrays cannot be loaded"),
        ("x.npz", {"images": np.ones((2, 5, 5, 5))}, "got (2, 5, 5, 5)"),
        ("x.npz", {"images": -np.ones((2, 5, 5))}, "0 to 255 or 0 to 1, got -1 to -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else np.savez(path, **content)
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}.*{re.escape(cause)}.*$"):
        data.read(path).classes()


@pytest.mark.parametrize("other", ["Cat", "cat.", "\uff43at"])
def test_labels_that_look_alike_are_pointed_out(other):
    with pytest.warns(UserWarning, match="are taken for two classes"):
        assert len(data.Samples("x", "text", "ab", ["cat", other]).classes()) == 2


def test_classes_are_in_order_and_unknown_ones_are_refused():
    samples = data.Samples("x", "text", "abc", ["10", "-2", "9"])
    assert samples.classes() == ["-2", "9", "10"]
    assert samples.targets(["9", "10", "-2"]) == [1, 2, 0]
    with pytest.raises(InputError, match="x, row 1: unknown label '-2'; the run has '9', '10'"):
        samples.targets(["9", "10"])


@pytest.mark.parametrize(
    ("array", "labels", "given"),
    [
        ("x", "x_labels", "x.npy"),
        ("a_features", "a_labels", "a_features.npy"),
        ("features", "labels", ""),
    ],
)
def test_npy_is_mapped_and_its_labels_lie_beside_it(tmp_path, array, labels, given):
    np.save(tmp_path / array, np.asfortranarray(np.arange(4).reshape(2, 2).astype(">f4")))
    np.save(tmp_path / labels, np.array([[b"cat"], [b"dog"]]))
    samples = data.read(tmp_path / given)
    assert isinstance(samples.items, np.memmap)
    assert (tensors(samples).tolist(), samples.labels) == ([[0, 1], [2, 3]], ["cat", "dog"])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x / 255,
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.int64).transpose(0, 3, 1, 2),
        lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], 3),
    ],
)
def test_arrays_of_images(tmp_path, change):
    pixels, _ = images(3)
    np.savez(tmp_path / "x.npz", images=change(pixels))
    assert np.array_equal(tensors(data.read(tmp_path / "x.npz")).permute(0, 2, 3, 1), pixels)


@pytest.mark.parametrize("version", ["10", "100", "10.bin", "100.bin"])
def test_cifar(tmp_path, version):
    pixels = images(6, side=32)[0].transpose(0, 3, 1, 2)
    fine, binary = version.startswith("100"), ".bin" * ("bin" in version)
    parts = {"train": slice(4), "test": slice(4, 6)}
    if not fine:
        parts = {"data_batch_1": slice(2), "data_batch_2": slice(2, 4), "test_batch": slice(4, 6)}
    for name, rows in parts.items():
        flat, labels = pixels[rows].reshape(-1, 3072), list(range(6))[rows]
        content = pickle.dumps({b"data": flat, b"fine_labels" if fine else b"labels": labels}, 2)
        if not fine:  # As in the published files.
            content = content.replace(b"numpy._core", b"numpy.core")
        if binary:
            content = np.c_[np.full((len(flat), int(fine)), 9), labels, flat].astype("u1").tobytes()
        (tmp_path / (name + binary)).write_bytes(content)
    for samples, rows in (
        (data.read(tmp_path), slice(4)),
        (data.read(tmp_path, testing=True), slice(4, 6)),
        (data.read(tmp_path / (name + binary)), slice(4, 6)),
    ):
        assert np.array_equal(tensors(samples), pixels[rows])
        assert samples.labels == list("012345"[rows])


def test_images_of_each_mode_and_size(tmp_path):
    grey = Image.new("L", (8, 8), 100)
    turned, exif = grey.copy(), Image.Exif()
    turned.paste(255, (0, 0, 8, 1))
    exif[0x0112] = 3  # Upside down.
    files = {
        "a/grey.png": grey,
        "a/deep/wide.JPG": grey.resize((30, 9)).convert("CMYK"),
        "a/16.png": Image.fromarray(np.full((5, 3), 100 * 257, np.uint16)),
        "b/palette.gif": grey.convert("P"),
        "b/rgba.png": grey.convert("RGBA"),
        "c/clear.png": Image.new("LA", (8, 8), (0, 0)),
        "c/turned.png": turned,
    }
    for name, image in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name, **{"exif": exif} if image is turned else {})
    for clutter in ".DS_Store", "a/._grey.png", "b/Thumbs.db", "notes.md":
        (tmp_path / clutter).write_text("x")
    with pytest.warns(UserWarning, match=r"left out 1 file\(s\) of no image type, such as notes"):
        samples = data.read(tmp_path)
    assert (samples.locations, samples.labels) == (sorted(files), list("aaabbcc"))
    *greys, clear, upright = tensors(samples, image_size=8)
    assert all(x.shape == (3, 8, 8) and (x == 100).all() for x in greys)
    assert (clear == 255).all()
    assert upright[0, :, 0].tolist() == [100] * 7 + [255]


def test_bad_folders(tmp_path):
    def fails(message):
        with pytest.raises(InputError, match=message):
            tensors(data.read(tmp_path)), data.read(tmp_path).classes()

    fails("holds no images")
    for part in "train", "test":
        (tmp_path / part).mkdir()
        Image.fromarray(images(1)[0][0]).save(tmp_path / part / "x.png")
    fails("name one of them")
    (stray := tmp_path / "stray.png").write_bytes((tmp_path / "test/x.png").read_bytes())
    fails(r"stray\.png: has no label")
    stray.write_bytes(stray.read_bytes()[:100])
    fails(r"stray\.png: cannot be read as an image \(image file is truncated")
    (tmp_path / "test/loop").symlink_to(tmp_path)
    fails("loop: links back to a folder above it")


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        ("words", ["it", "s", "42", "café", "日", "本"]),
        ("spaces", ["it's", "42,", "café", "日本!"]),
        ("letters", ["caf"]),
    ],
)
def test_tokens(tokens, words):
    samples = data.Samples(
        "x", "text", ["It's 42, CAFE\u0301 日本! once", "it's 42, café 日本!"], "ab"
    )
    prepare = fitted(
        data.Samples("x", "text", samples.items, ["a", "b"]), tokens=tokens, max_tokens=8
    )
    assert prepare.words == words
    assert prepare(samples.items[0])[:8].tolist() == [0] * (7 - len(words)) + [
        *range(2, 2 + len(words)),
        1,
    ]
    assert prepare("new " * 20 + "café")[:8].tolist() == [1] * 8


def test_features_of_any_offset_and_scale_are_standardised():
    noise = np.random.default_rng(0).normal(size=(200, 1))
    samples = data.Samples("x", "features", np.c_[noise, 1e9 + 1e-2 * noise, 0.1 + 0 * noise])
    plain, offset, constant = fitted(samples, holdout=0).model(None, 2).embed(tensors(samples)).T
    torch.testing.assert_close(plain, offset, rtol=0, atol=1e-4)
    assert plain.std(correction=0) == pytest.approx(1)
    assert not constant.any()
