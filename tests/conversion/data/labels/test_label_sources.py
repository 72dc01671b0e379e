"""Wherever the labels are, each sample gets its own."""

import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from pipeline.conversion.data.labels import steps
from pipeline.conversion.data.readers import tables
from pipeline.core.batches import count_samples
from pipeline.core.errors import ModelError
from tests.support.labels import LabelledSet, numbered
from tests.support.samples import FEATURES, Sampled, factory, signature
from tests.support.zoos import load_model

X, Y = numbered(11), np.arange(11) % 3
EXPECTED = dict(enumerate(Y.tolist()))
NAMES = ["cat", "dog", "eel"]


def lines(form, labels=Y, head=""):
    return head + "".join(form.format(*row, label) + "\n" for row, label in zip(X, labels, strict=True))


TEXT_FORMS = {
    "plain.csv": lines("{},{},{},{}", head="a,b,c,label\n"),
    "first.csv": lines("{3}.0;{0};{1};{2}", head="Export\n\n Label ;a;b;c\n").replace(".", ","),
    "names.tsv": lines("{}\t{}\t{}\t {}", [NAMES[y] for y in Y], head="a\tb\tc\tlabel\n"),
    "flat.jsonl": lines('{{"a": {}, "b": {}, "c": {}, "label": {}}}'),
    "lists.jsonl": lines('{{"label": "{3}", "x": [{0}, {1}, {2}]}}'),
    "batch.json": json.dumps({"x": X.tolist(), "label": Y.tolist()}),
}


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_a_column_of_a_text_file(tmp_path, name):
    (tmp_path / name).write_text(TEXT_FORMS[name])
    found = LabelledSet(tmp_path, tmp_path / name)
    assert (found.by_number(), found.info.samples, found.info.available) == (EXPECTED, 11, 11)
    assert not any("abel" in warning for warning in found.sampled.info.warnings + found.info.warnings)


@pytest.mark.parametrize("name", ["d.npz", "d.safetensors", "d.parquet", "folder"])
def test_an_array_or_a_column_of_a_binary_file(tmp_path, name):
    np.savez(tmp_path / "d.npz", x=X, answer=Y[:, None])
    save_file({"x": X, "answer": Y.astype(np.float32)}, tmp_path / "d.safetensors")
    pq.write_table(
        pa.table({"a": X[:, 0], "answer": Y, "b": X[:, 1], "c": X[:, 2]}), tmp_path / "d.parquet", 4
    )
    (tmp_path / "folder").mkdir()
    np.save(tmp_path / "folder/features.npy", X)
    np.save(tmp_path / "folder/answer.npy", Y)
    found = LabelledSet(tmp_path, tmp_path / name, "answer")
    assert (found.by_number(), found.sampled.info.warnings) == (EXPECTED, [])


LABEL_FILES = {
    "y.txt": lines("{3}").replace("\n", "\r\n") + "\r\n",
    "bare.csv": lines("{3}"),
    "named.csv": lines("{3}", [NAMES[y] for y in Y], head="animal\n"),
    "pandas.csv": ",label\n" + "".join(f"{at},{y}\n" for at, y in enumerate(Y)),
    "y.json": json.dumps(Y.tolist()),
    "y.jsonl": lines('{{"label": {3}, "weight": 1}}'),
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_a_file_of_labels_in_the_samples_order(tmp_path, name):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/x.csv").write_text(lines("{},{},{}"))
    (tmp_path / "d" / name).write_text(LABEL_FILES[name], newline="")
    assert LabelledSet(tmp_path, tmp_path / "d", tmp_path / "d" / name).by_number() == EXPECTED


ROWS = "x = np.array([[n, 0, 0] for n in range(11)], 'float32'); y = np.arange(11) % 3\n"
LOADER = "from torch.utils.data import DataLoader\n"
FACTORIES = {
    "tuples": "return list(zip(x, y))",
    "dicts": "return ({'x': a, 'label': b} for a, b in zip(x, y))",
    "nested": "return [({'x': a}, int(b)) for a, b in zip(x, y)]",
    "batches": "return [(x[at : at + 5], y[at : at + 5]) for at in (0, 5, 10)]",
    "fields": "from collections import namedtuple\nreturn list(map(namedtuple('R', 'label x'), y, x))",
    "loader": f"{LOADER}return DataLoader(list(zip(x, y)), batch_size=5, shuffle=True)",
}


@pytest.mark.parametrize("name", FACTORIES)
def test_a_factory(tmp_path, name):
    found = LabelledSet(tmp_path, factory(tmp_path, ROWS + FACTORIES[name]))
    assert (found.by_number(), found.info.available) == (EXPECTED, 11)


def test_a_loader_that_collates_lists_as_long_as_its_batch(tmp_path):
    body = f"{ROWS}{LOADER}return DataLoader([(a, [float(a[0]), 0.5]) for a in x], batch_size=2)"
    found = LabelledSet(tmp_path, factory(tmp_path, body), metric="rmse")
    assert found.by_number() == {n: [n, 0.5] for n in range(11)}


@pytest.mark.parametrize("seed", range(12))
def test_labels_stay_with_their_samples_and_apart_from_calibration(tmp_path, seed):
    """Through shards, drawing, sorting by shape, filled batches and rows that are dropped."""
    draw = random.Random(seed)
    size, limit = draw.randint(60, 300), draw.choice([20, 1000])
    labels = [draw.choice([None, -1, *[n % 11] * 6]) for n in range(size)]
    rows = [{"x": [float(n)] * draw.randint(2, 4), "label": label} for n, label in enumerate(labels)]
    (tmp_path / "d").mkdir()
    for number, shard in enumerate([rows[: size // 3], rows[size // 3 :]]):
        if seed % 2:
            pq.write_table(pa.Table.from_pylist(shard), tmp_path / f"d/{number}.parquet", 16)
        else:
            (tmp_path / f"d/{number}.jsonl").write_text("\n".join(map(json.dumps, shard)))
    takes = signature(("x", "float32", ("batch", "n")), n=(2, 3, 4), batch=(draw.randint(1, 3), 4, 8))
    data = {"calibration": tmp_path / "d"} | ({"validation": tmp_path / "d"} if seed % 3 == 0 else {})
    counts = {"calibration": {"samples": 15}, "validation": {"samples": 9}, "quality": {"samples": limit}}
    found = LabelledSet(tmp_path, data, signature=takes, **counts)
    truth = {n: None if label == -1 else label for n, label in enumerate(labels)}
    scored, calibrated = found.by_number(), found.by_number("calibration")
    assert scored == {n: truth[n] for n in scored} and None not in scored.values()
    assert calibrated == {n: truth[n] for n in calibrated} and len(calibrated) == 15
    assert not scored.keys() & calibrated.keys()
    assert (found.info.samples, found.info.available) == (len(scored), size) and len(scored) <= limit
    if limit > size:
        assert scored.keys() == {n for n, label in truth.items() if label is not None} - calibrated.keys()
        assert any("no label" in warning for warning in found.info.warnings)


def test_a_large_sorted_table_gives_every_class_and_the_usual_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_BYTES_TO_READ", 1)
    table = pa.table({"x": list(numbered(6000)), "label": np.arange(6000) // 60})
    pq.write_table(table, tmp_path / "d.parquet", 60)
    found = LabelledSet(tmp_path, tmp_path / "d.parquet", quality={"samples": 1100})
    assert (found.info.samples, found.info.available) == (1100, 6000)
    assert all(label == number // 60 for number, label in found.by_number().items())
    assert set(found.by_number().values()) == set(range(100))
    assert len(found.result.artifact.files) < 5, "each file is a request to a bucket"
    assert (
        found.sampled.artifact.digest
        == Sampled(tmp_path, FEATURES, tmp_path / "d.parquet").result.artifact.digest
    )


def test_the_default_count_gives_way_to_the_bytes_and_a_stated_one_does_not(tmp_path, monkeypatch):
    np.savez(tmp_path / "d.npz", x=numbered(700), label=np.arange(700) % 2)
    assert LabelledSet(tmp_path, tmp_path / "d.npz").info.samples == 700
    monkeypatch.setattr(steps, "_MOST_BYTES", 100)
    assert LabelledSet(tmp_path, tmp_path / "d.npz").info.samples == 256
    assert LabelledSet(tmp_path, tmp_path / "d.npz", quality={"samples": 300}).info.samples == 300


def test_retrieval_needs_no_labels(tmp_path):
    np.save(tmp_path / "d.npy", numbered(400))
    found = LabelledSet(tmp_path, {"calibration": tmp_path / "d.npy"}, None, "retrieval_overlap")
    assert (count_samples(found.folder / "scored"), found.info.kind) == (80, None)


def test_calibration_data_may_have_no_labels(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, label=Y)
    np.save(tmp_path / "c.npy", numbered(20, start=8))
    found = LabelledSet(tmp_path, {"calibration": tmp_path / "c.npy", "validation": tmp_path / "d.npz"})
    assert (list(found.by_number()), found.info.calibration_labels) == (list(range(8)), 0)
    assert found.info.warnings == ["The score leaves out 3 samples that the calibration data has too."]


def test_a_factory_that_never_repeats_itself_cannot_be_held_out_of(tmp_path):
    data = factory(tmp_path, "return [(np.random.default_rng().random(3, 'float32'), 0) for _ in range(20)]")
    with pytest.raises(ModelError, match="gives other samples each time"):
        LabelledSet(tmp_path, {"calibration": data})


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (
            "d.npz",
            "lable",
            "d.npz: it has no labels under 'lable', only x, label, short, empty. Did you mean 'label'?",
        ),
        ("d.npz", "short", "d.npz: it has 11 samples, and its labels have shape [10]"),
        ("d.npz", "empty", "d.npz: none of its samples has a label under 'empty'"),
        ("d.npz", "x", "`data.labels` names 'x', which the model takes as an input"),
        ("d.npz", "short.txt", "short.txt has 10 labels, and"),
        ("d.npz", "shuffled.csv", "shuffled.csv: its id does not count up"),
        ("d.npz", "wide.csv", "wide.csv: it is not clear which column holds the labels"),
        ("shards", "short.txt", "in which order"),
    ],
)
def test_labels_that_do_not_fit_are_refused(tmp_path, data, labels, message):
    np.savez(tmp_path / "d.npz", x=X, label=Y, short=Y[1:], empty=np.full(11, np.nan))
    (tmp_path / "short.txt").write_text("1\n" * 10)
    (tmp_path / "shuffled.csv").write_text("id,label\n" + "".join(f"{n * 3 % 11},1\n" for n in range(11)))
    (tmp_path / "wide.csv").write_text("age,sex\n" + "1,0\n" * 11)
    (tmp_path / "shards").mkdir()
    for number in (2, 10):
        np.save(tmp_path / f"shards/{number}.npy", X[:5])
    with pytest.raises(ModelError, match=re.escape(message)):
        LabelledSet(tmp_path, tmp_path / data, tmp_path / labels if "." in labels else labels)


def test_a_label_is_never_taken_for_a_feature(tmp_path):
    (tmp_path / "d.csv").write_text(lines("{0},{1},{3}", head="a,b,price\n"))
    with pytest.raises(ModelError, match=r"it has 2 columns of numbers \(a, b\)"):
        LabelledSet(tmp_path, tmp_path / "d.csv", "price")


@pytest.mark.parametrize(
    ("written", "columns", "file"),
    [
        ("label", ("label",), None),
        ("[a, 7]", ("a", "7"), None),
        ("Y.NPY", (), "Y.NPY"),
        ("masks/", (), "masks"),
    ],
)
def test_the_zoo_tells_a_column_from_a_file(tmp_path, written, columns, file):
    labels = load_model(tmp_path, f"data: {{validation: d.npz, labels: {written}}}").data.labels
    assert (labels.column, labels.file) == (columns, file and str(tmp_path / file))
