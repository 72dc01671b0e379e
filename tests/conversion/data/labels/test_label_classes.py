"""From the data's own names and numbers to the model's outputs."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.core.errors import ModelError
from tests.support.labels import LabelledSet, numbered
from tests.support.scoring import score


def read(folder, labels, classes=(), **keys):
    rows = [{"x": x.tolist(), "label": y} for x, y in zip(numbered(len(labels)), labels, strict=True)]
    (folder / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return LabelledSet(folder, folder / "d.jsonl", {"column": "label", "classes": classes}, **keys)


@pytest.mark.parametrize(
    ("labels", "keys", "expected"),
    [
        (["dog", "cat", " dog "], {}, [1, 0, 1]),
        (["Severe", "None", "Mild"], {}, [2, 1, 0]),
        (["negative", "positive", "n/a"], {"own": ["POSITIVE", "NEGATIVE"]}, [1, 0]),
        (["neg", "pos"], {"own": ["POSITIVE", "NEGATIVE"], "classes": ["pos", "neg"]}, [1, 0]),
        (["n01443537", "n01440764"], {"own": ["tench", "goldfish"]}, [1, 0]),
        ([1, "0", 1.0, -1, "NA"], {"own": ["cat", "dog"]}, [1, 0, 1]),
        ([True, False, "TRUE"], {}, [1, 0, 1]),
        ([-1, 1], {"classes": ["-1", "1"]}, [0, 1]),
        ([1, 2], {"classes": ["1", "2", "3"]}, [0, 1]),
        ([1, 2, 3], {"own": ["1", "2", "3"]}, [0, 1, 2]),
        ([[0, 1, 1], [1, 0, 0]], {}, [[0, 1, 1], [1, 0, 0]]),
        ([[0, 2], [], [1], "[1, 2]"], {}, [[1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 1, 1]]),
        ([["b"], ["a", "b"]], {"own": ["b", "a", "c"]}, [[1, 0, 0], [1, 1, 0]]),
        ([[0, 2, 2], [1, -100, 0]], {}, [[0, 2, 2], [1, -100, 0]]),
        (["d\u00f6g", "cat", "do\u0308g"], {}, [1, 0, 1]),
        ([-1, "2,5", "nan"], {"metric": "rmse"}, [-1, 2.5]),
        ([[1, 2], [3, 4.5]], {"metric": "rmse"}, [[1, 2], [3, 4.5]]),
        ([" ten of clubs", "[noise]"], {"metric": "wer"}, ["ten of clubs", "[noise]"]),
        ([-1, 3], {"metric": None}, [-1, 3]),
        ([[0, 0, 0.5], [-1, -3, -3]], {"metric": None}, [[0, 0, 0.5], [-1, -3, -3]]),
        (["b", "a"], {"metric": None}, [1, 0]),
        ([{"rank": 2}, {"rank": 1}], {"metric": None}, [{"rank": 2}, {"rank": 1}]),
    ],
)
def test_what_labels_mean(tmp_path, labels, keys, expected):
    assert list(read(tmp_path, labels, **keys).by_number().values()) == expected


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        (
            ["pos", "neg"],
            {"own": ["good", "bad"]},
            "line 1: its label 'pos' is none of the classes good, bad",
        ),
        ([0, 2], {"own": ["good", "bad"]}, "line 2: its label is 2, and the model has the classes 0 to 1"),
        ([1, 2], {"own": ["1", "2", "3"]}, "is a class's name or its position"),
        (["crane"], {"own": ["crane", "crane", "owl"]}, "several classes named 'crane'"),
        ([-1, 1], {"own": ["bad", "good"]}, "whether its label -1 is a class"),
        ([-1, 0, 1], {}, "whether its label -1 is a class"),
        (["Cat", "cat"], {}, "whether Cat, cat are one class"),
        (["cat.", "cat"], {}, "whether cat, cat. are one class"),
        ([0, 1, "l"], {}, "mix numbers and names"),
        ([0, 0.37], {}, "line 2: its label 0.37 is no class"),
        ([-1, -1], {}, "has a label"),
        ([1, "high"], {"metric": "rmse"}, "line 2: its label 'high' is no number"),
        (["1,250"], {"metric": "rmse"}, "its label 1,250 is not clearly a number"),
        ([{"a": 1}], {}, "line 1: its label {'a': 1} is no class"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(tmp_path, labels, keys, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        read(tmp_path, labels, **keys)


def test_sorted_names_are_marked_as_such(tmp_path):
    info = read(tmp_path, ["dog", "cat"]).info
    assert (info.classes, info.classes_are_sorted) == (["cat", "dog"], True)
    assert not read(tmp_path, ["dog", "cat"], own=["dog", "cat"]).info.classes_are_sorted


def test_a_data_set_that_numbers_its_classes_otherwise_than_the_model(tmp_path):
    features = {"info": {"features": {"label": {"names": ["entailment", "neutral", "contradiction"]}}}}
    table = pa.table(
        {"x": list(numbered(4)), "label": [0, 1, 2, -1]}, metadata={"huggingface": json.dumps(features)}
    )
    pq.write_table(table, tmp_path / "d.parquet")
    found = LabelledSet(tmp_path, tmp_path / "d.parquet", own=["CONTRADICTION", "NEUTRAL", "ENTAILMENT"])
    assert found.by_number() == {0: 2, 1: 1, 2: 0}
    assert LabelledSet(tmp_path, tmp_path / "d.parquet", own=["yes", "neutral", "no"]).by_number()[0] == 0
    with pytest.raises(ModelError, match="in another order than the model, which has no contradiction"):
        LabelledSet(tmp_path, tmp_path / "d.parquet", own=["contra", "neutral", "entailment"])


def test_a_column_for_each_class(tmp_path):
    (tmp_path / "d.csv").write_text("a,toxic,b,c,threat\n0,1,0,0,1\n1,0,0,0,1\n2,,0,0,1\n")
    assert LabelledSet(tmp_path, tmp_path / "d.csv", ["toxic", "threat"]).by_number() == {
        0: [1, 1],
        1: [0, 1],
    }


def test_columns_are_matched_with_the_models_classes_by_name(tmp_path):
    (tmp_path / "d.csv").write_text("a,toxic,b,c,threat\n0,1,0,0,0\n1,0,0,0,1\n")

    def with_classes(*own):
        return LabelledSet(tmp_path, tmp_path / "d.csv", ["toxic", "threat"], own=own).by_number()

    assert with_classes("Threat", "Toxic") == {0: [0, 1], 1: [1, 0]}
    assert with_classes("LABEL_0", "LABEL_1") == {0: [1, 0], 1: [0, 1]}
    with pytest.raises(ModelError, match="in another order"):
        with_classes("toxic", "obscene", "threat")


def test_classes_without_a_column_are_not_taken_to_be_absent(tmp_path):
    labels = [label for _, label in read(tmp_path, [[1, 1], [0, 1]], own=["no", "yes", "maybe"]).pairs()]
    with pytest.raises(ModelError, match=re.escape("[3] for each sample against a label of shape [2]")):
        score("f1", np.ones((2, 3)), labels)
    assert (
        score("accuracy", np.tile([0.0, 1, 0], (2, 2, 1)), labels) == 0.75
    )  # a class for each of two tokens
