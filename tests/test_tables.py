"""Tables and arrays as people have them, and the limits on them."""

import csv
import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import toy_data
from safetensors.torch import save_file
from toy_data import condi

from condi import InputError, load, train_files
from condi.data import Schema, limits, read
from condi.data.tables import encoding

pytestmark = pytest.mark.usefixtures("one_thread")
FRAME = pd.DataFrame(
    {
        "Größe": [1234.5, -0.25, 3e-7, None, 8.0],
        "count": [1, 2000, 3, 4, 7],
        "colour": ["red", "dark, blue", "red", "dark, blue", None],
        "sold": [True, False, True, False, True],
        "label": ["a", "b", "a", "b", "3"],
    }
)
# Größe and its flag, count, three flags for colour and three for sold.
ENCODED = [
    [1234.5, 0, 1, 0, 1, 0, 0, 1, 0],
    [-0.25, 0, 2000, 1, 0, 0, 1, 0, 0],
    [3e-7, 0, 3, 0, 1, 0, 0, 1, 0],
    [4.00000015, 1, 4, 1, 0, 0, 1, 0, 0],
    [8, 0, 7, 0, 0, 1, 0, 1, 0],
]
CSV = FRAME.to_csv(index=False)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(name, schema=Schema().given(**options))


def encoded(samples):
    return encoding.encode(samples, encoding.fit(samples)).without_faults().items.tolist()


def in_excel(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame().to_excel(book, sheet_name="Empty")
        FRAME.to_excel(book, sheet_name="Data", index=False, startrow=2)
        book.sheets["Data"]["A1"] = "Stock in 2026"


WRITERS = {
    "plain.csv": CSV,
    "index.csv": FRAME.to_csv(),
    "read again.csv": FRAME.to_csv().replace(",", "Unnamed: 0,", 1),
    "id.csv": FRAME.to_csv(index_label="ID"),
    "quoted.csv": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "german.csv": FRAME.to_csv(index=False, sep=";", decimal=",").replace("1234", "1.234"),
    "french.csv": FRAME.to_csv(index=False, sep=";", decimal=",").replace("2000", "2\u202f000"),
    "thousands.csv": CSV.replace("1234.5", '"1,234.5"').replace("2000", '"2,000"'),
    "title.csv": f"\ufeffStock,,,,\r\nExported,2026,,,\r\n,,,,\r\n{CSV},,,,\n",
    "case.csv": CSV.replace("red", "RED ", 1).replace("True", "TRUE").replace("label", " Label"),
    "words for gaps.csv": FRAME.to_csv(index=False, na_rep="N/A").replace("-0", "\u22120"),
    "bars.csv": FRAME.to_csv(index=False, sep="|"),
    "excel.txt": FRAME.to_csv(index=False, sep="\t"),
    "commas.tsv": FRAME.to_csv(index=False, sep="\t", decimal=","),
    "records.json": FRAME.to_json(orient="records", indent=1),
    "columns.json": FRAME.to_json(),
    "wrapped.json": '{"data": ' + FRAME.to_json(orient="records") + "}",
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "x.csv.gz": lambda path: FRAME.to_csv(path, index=False),
    "x.parquet": FRAME.set_axis([9, 3, 5, 1, 2]).astype({"colour": "category"}).to_parquet,
    "x.xlsx": in_excel,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_as_people_save_it(name):
    writer = WRITERS[name]
    writer(name) if callable(writer) else Path(name).write_bytes(writer.encode())
    samples = read(name)
    assert (samples.items.names, samples.labels) == (list(FRAME)[:4], list(FRAME["label"]))
    assert encoded(samples) == ENCODED


@pytest.mark.parametrize(
    "frame", [FRAME, FRAME.convert_dtypes(), FRAME.astype(object), pa.table(FRAME)], ids=type
)
def test_a_data_frame(frame):
    assert encoded(read(frame)) == ENCODED


def test_a_column_of_vectors_and_one_of_mixed_cells():
    frame = pd.DataFrame({"embedding": [[1.5, 2], [3, 4]], "size": [5, "6.5"]})
    assert encoded(read(frame)) == [[1.5, 2, 5], [3, 4, 6.5]]
    with pytest.raises(InputError, match="line 3: 'v' is no list of 2 numbers"):
        encoded(written("x.jsonl", '{"v": [1, 2]}\n{"v": [3, 4]}\n{"v": [5]}'))


@pytest.mark.parametrize("content", ["5.1,0,a\n4.9,1,b\n", "Iris\n5,1;0;a\n4,9;1;b"])
def test_a_table_without_a_header_keeps_its_first_row(content):
    with pytest.warns(UserWarning, match="has no header, so its columns are called 1 to 3"):
        samples = written("x.csv", content, label_column=3)
    assert (encoded(samples), samples.labels) == ([[5.1, 0], [4.9, 1]], ["a", "b"])


def test_numbers_may_be_names():
    assert encoded(written("x.csv", "0,1\n7,8\n")) == [[7, 8]]
    assert encoded(written("x.csv", "400.5,401,label\n7,8,a\n")) == [[7, 8]]


@pytest.mark.parametrize(
    ("content", "point", "comma"), [("a;b\n1.234;5", 1.234, 1234), ("a\tb\n1,234\t5", 1234, 1.234)]
)
def test_a_number_that_can_be_read_in_two_ways(content, point, comma):
    with pytest.raises(InputError, match=r"line 2: 'a' holds '1.234', .* pass --decimal"):
        encoded(written("x.csv", content))
    for mark, expected in (".", point), (",", comma):
        assert encoded(written("x.csv", content, decimal=mark))[0][0] == expected
        assert encoded(written("x.csv", f"{content}{mark}5"))[0][0] == expected


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ("12 kg,x", "line 32: 'weight' holds '12 kg', which is no number"),
        ("inf,x", "line 32: 'weight' holds infinity"),
        ("1,x,y", "line 32: has 3 fields where the header has 2"),
        ("1,x", "'name' has 31 different values, such as 'n0', .* --ignore-column"),
    ],
)
def test_what_is_no_feature_is_named(last, cause):
    content = "weight,name\n" + "".join(f"{i * 0.7},n{i}\n" for i in range(30)) + last
    with pytest.raises(InputError, match=cause):
        encoded(written("x.csv", content, ignore_columns=[] if last == "1,x" else "name"))


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("x.tsv", '"No\tn\nfine\tp\n27"\tp\n', ['"No', "fine", '27"']),
        ("x.tsv", '"Best" he said\tn\n"b"\tp\n', ['"Best" he said', '"b"']),
        ("x.tsv", '"two\nlines"\tn\n"a ""b""\tc"\tp\n', ["two\nlines", 'a "b"\tc']),
        ("x.txt", "first\tn\n\tp\n", ["first", ""]),
    ],
)
def test_quotes_between_tabs(name, content, texts):
    samples = written(name, "text\tlabel\n" + content)
    assert (samples.items, samples.labels) == (texts, ["n", "p", "p"][: len(texts)])


def test_one_column_of_text():
    assert written("x.csv", 'text\nfirst\n""\n\nthird').items == ["first", "", "third"]
    assert written("x.json", '["first", "a, b"]').items == ["first", "a, b"]
    assert written("x.txt", "text\nwith\ta tab").items == ["text", "with\ta tab"]
    with pytest.raises(InputError, match="line 2: its quotation mark may start"):
        written("x.tsv", 'text\n"No\nfine\n27"')


@pytest.mark.parametrize("name", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings(name):
    content = "Review,Stars\r\ncafé,1\r\n".encode(name)
    with pytest.raises(InputError, match=r"is not UTF-8 text.*; name its encoding with --encoding"):
        written("x.csv", content)
    samples = written("x.csv", content, encoding=name, text_column="review", label_column="stars")
    assert (samples.items, samples.labels) == (["café"], ["1"])


X, Y = torch.arange(6.0).view(3, 2), torch.tensor([0, 1, 0])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npz", lambda path: np.savez(path, X=X, y=Y)),
        (
            "x.pt",
            lambda path: torch.save({"embeddings": X.bfloat16(), "labels": list("010")}, path),
        ),
        ("x.pth", lambda path: torch.save((X.clone().requires_grad_(), Y), path)),
        ("x.pt", lambda path: (torch.save(X, path), torch.save(Y, "x_labels.pt"))),
        ("x.safetensors", lambda path: save_file({"features": X.half(), "labels": Y}, path)),
    ],
)
def test_embeddings(name, save):
    save(name)
    samples = read(name)
    assert (samples.kind, samples.items.tolist(), samples.labels) == (
        "features",
        X.tolist(),
        [*"010"],
    )


def shop(rows, seed, outliers=False):
    x, labels = toy_data.features(rows, seed, outliers)
    frame = pd.DataFrame(x.astype(float).round(4), columns=list("abcdef"))
    towns = np.random.default_rng(seed).choice(["Bonn", "Lyon"], rows)
    return frame.assign(town=towns, kind=labels, key=[f"={seed}-{row}" for row in range(rows)])


def scores(*options, status=0):
    output = condi("score", "run", *options, "--out", "s.csv", status=status)
    with open("s.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file)), output


QUICK = "--epochs", 8, "--batch-size", 16, "--out", "run"


def test_a_detector_from_a_table():
    shop(90, 0).to_csv("in.csv", index=False)
    shop(30, 1, True).drop(columns=["kind", "key"]).to_parquet("out.parquet")
    files = "--inliers", "in.csv", "--outliers", "out.parquet"
    assert "out.parquet: has no column 'kind'" in condi("train", *files, *QUICK, status=1)
    condi("train", *files, *QUICK, "--label-column", "Kind", "--id-column", "key")
    condi("eval", "run", *files)
    assert json.loads(Path("run/metrics.json").read_text())["accuracy"] > 0.95
    assert "Finished" in condi("train", "--out", "run", "--resume")

    new = shop(12, 2)
    expected = load("run").classify(new)
    assert expected.predicted_class == list(map(str, new["kind"]))
    shuffled = new[new.columns[::-1]].rename(columns=str.upper).assign(text="not for the model")
    shuffled.to_csv("new.csv", index=False, sep=";", decimal=",")
    rows, _ = scores("new.csv")
    assert [float(row["ood_score"]) for row in rows] == expected.ood_score.tolist()
    assert [(row["input"], row["id"]) for row in rows[:2]] == [("2", "'=2-0"), ("3", "'=2-1")]

    new.drop(columns="c").to_csv("new.csv")
    assert "new.csv: has no column 'c'" in scores("new.csv", status=1)[1]
    assert "has no column 'typo'" in scores("in.csv", "--id-column", "typo", status=1)[1]

    damaged = new.astype(object)
    damaged.loc[0, "a"], damaged.loc[2, "b"] = "n.a.?", None
    Path("new.csv").write_text(damaged.to_csv(index=False) + "1," * 12)
    rows, output = scores("new.csv", status=3)
    assert "3 of 13 could not be scored" in output
    assert {row["input"]: row["error"] for row in rows if not row["is_ood"]} == {
        "2": "'a' holds 'n.a.?', which is no number",
        "4": "'b' is empty, which it never is in the training inliers",
        "14": "has 12 fields where the header has 9; text with a ',' needs quotes",
    }
    assert [float(row["ood_score"]) for row in rows[3:12]] == pytest.approx(expected.ood_score[3:])


def test_a_table_of_numbers_and_an_array_train_the_same_detector():
    (x, y), (far, _) = toy_data.features(60), toy_data.features(20, 1, True)
    np.savez("in.npz", X=x, y=y), np.save("out.npy", far)
    options = {"epochs": 2, "progress": False}
    from_array = train_files("in.npz", pd.DataFrame(far), out="a", **options)
    from_frame = train_files(pd.DataFrame(x).assign(label=y), "out.npy", out="b", **options)
    assert torch.equal(from_array.predict(pd.DataFrame(far)), from_frame.predict(far))
    with pytest.raises(InputError, match="was started on a data frame"):
        train_files(None, out="b", resume=True)


@pytest.mark.parametrize(
    ("others", "options", "classes"),
    [
        ([0, 1, 2], [], "0 1 2"),
        ([0, 1, 2], ["--keep-minus-one"], "-1 0 1 2"),
        ([1, 1, 1], [], "-1 1"),
        ([-2, 0, 1], [], "-2 -1 0 1"),
    ],
)
def test_the_label_minus_one(others, options, classes):
    (x, y), (far, _) = toy_data.features(60), toy_data.features(20, 1, True)
    np.savez("in.npz", X=np.r_[far, x], y=np.r_[[-1] * 20, np.take(others, y)])
    is_class = "-1" in classes
    method = ["--method", "k-base"] * is_class  # Any other needs outliers.
    output = condi("train", "--inliers", "in.npz", *QUICK, *options, *method)
    assert load("run").classes == classes.split()
    assert ("Note: in.npz: " in output) != bool(options)
    if not is_class:
        condi("eval", "run", "--inliers", "in.npz")
        results = json.loads(Path("run/metrics.json").read_text())
        assert (results["inliers"]["rows"], results["accuracy"]) == (60, 1)
        assert results["outliers"]["in.npz (label -1)"]["rows"] == 20


@pytest.mark.parametrize("kind", ["features", "text", "images"])
def test_an_input_that_cannot_be_used_gets_its_line(kind):
    model = {"model": "wrn-10-1"} if kind == "images" else {}
    inliers = toy_data.write(Path(), kind, "in", 12)
    train_files(inliers, out="run", method="k-base", epochs=1, progress=False, **model)
    path = toy_data.write(Path(), kind, "new", 4, 1, True)
    clean, _ = scores(path)
    if kind == "features":
        x = np.load(path)["features"]
        x[0, 2] = np.nan
        np.savez(path, features=x)
    elif kind == "text":
        path.write_text(path.read_text()[1:])
    else:
        (path / "0.png").write_bytes(b"")
    (first, *rest), output = scores(path, status=3)
    cause = {
        "features": "holds NaN",
        "text": "cannot be read as one JSON",
        "images": "cannot be read",
    }
    assert first["error"].startswith(cause[kind])
    assert (first["input"], first["is_ood"], first["ood_score"]) == (clean[0]["input"], "", "")
    assert rest == [row | {"error": ""} for row in clean[1:]]
    assert "1 of 4 could not be scored" in output
    if kind == "images":
        assert scores(path / "0.png", status=3)[0][0]["error"] == first["error"]


def test_a_small_file_cannot_take_all_the_memory(monkeypatch):
    monkeypatch.setattr(limits, "TEXT_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "ARRAY_BYTES", 1 << 20)
    Path("x.txt.gz").write_bytes(gzip.compress(b"a\n" * 2_000_000))
    np.savez_compressed("x.npz", features=np.zeros((2000, 1000)))
    pd.DataFrame({"a": np.zeros(1_000_000)}).to_parquet("x.parquet")
    with zipfile.ZipFile("x.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(4 << 20))
    for name in "x.txt.gz", "x.npz", "x.parquet", "x.xlsx":
        with pytest.raises(InputError, match=f"^{name}: expands to more than 1 MiB and 100 times"):
            read(name)
    with pytest.raises(InputError, match=r"x\.txt, line 2: is longer than 10,000,000 characters"):
        written("x.txt", "a\n" + "b" * (limits.LONGEST_LINE + 1))


def test_running_out_of_memory_on_the_cpu_gives_one_line(monkeypatch):
    monkeypatch.setattr(
        "condi.pipeline.train_on", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8)
    )
    inliers = toy_data.write(Path(), "features", "in", 12)
    output = condi("train", "--inliers", inliers, *QUICK, "--method", "k-base", status=1)
    assert output == "Error: out of memory; try smaller batches or less data\n"


def test_the_sheet_with_the_header_is_read_and_not_the_notes_before_it(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "x.xlsx") as book:
        pd.DataFrame({"About": ["Stock", "in 2026"]}).to_excel(book, sheet_name="Read me")
        FRAME.to_excel(book, sheet_name="Data", index=False)
    with pytest.warns(UserWarning, match="has 2 sheets; read 'Data'"):
        assert read(path).labels == list(map(str, FRAME["label"]))
