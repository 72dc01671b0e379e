"""Tables of numeric features, JSON documents, and inputs that are nested."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.core.errors import ModelError
from tests.support.samples import FEATURES, Sampled, factory, signature

ROWS = [[1.5, -2, 30], [0.25, 5, 6]]


def read(folder, name, text, inputs=FEATURES, columns=()):
    (folder / name).write_text(text)
    return Sampled(folder, inputs, {"validation": folder / name, "columns": columns})


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("a,b,c\n1.5,-2,30\n.25,5,6\n", ()),
        ("1.5,-2,3e1\n0.25,5,6", ()),
        ("# a b c\n1.5 -2 30\n0.25 5 6\n", ()),
        ("0,1,2\n1.5,-2,30\n0.25,5,6\n", ()),
        (",0,1,2\n0,1.5,-2,30\n1,0.25,5,6\n", ()),
        ("x\ty\tz\n1.5\t-2\t30\n0.25\t5\t6\n", ()),
        ("ID,a,b,c,label\n7,1.5,-2,30,0\n8,0.25,5,6,1\n", ()),
        ("userId,a,b,c,y\n7,1.5,-2,30,0\n8,0.25,5,6,1\n", ()),
        ("id,a,b,c\n,m,s,kg\n7,1.5,-2,30\n8,0.25,5,6\n", ()),
        ("price,x0,x1,x2\n7,1.5,-2,30\n8,0.25,5,6\n", ()),
        ("1.5,-2,30,setosa\n0.25,5,6,virginica\n", ()),
        ("Export;;\nYear;2024\n\na;b;c\n1,5;-2;30\n\n0,25;5;6\n", ()),
        ("c,price,a,b\n30,9,1.5,-2\n6,9,0.25,5\n", ("a..b", "c")),
        ("7,1.5,-2,30\n8,0.25,5,6\n", ("1..3",)),
    ],
)
def test_every_form_of_a_csv_file_gives_the_same_rows(tmp_path, text, columns):
    np.testing.assert_array_equal(read(tmp_path, "t.csv", text, columns=columns).rows("x"), ROWS)


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("a,b,c,price\n1,2,3,4\n", (), r"not clear which columns.*4 columns of numbers \(a, b, c, price\)"),
        ("7,1,2,3\n8,4,5,6\n", (), "not clear which columns.*numbered from 0"),
        ("id,a,b\n1,2,3\n", (), "not clear which columns"),
        ("a,b,c\n1,2,3\n", ("a..b",), "names 2 columns"),
        ("a,b,c\n1,2,3\n", ("c..a",), "c comes after a"),
        ("a,b,c\n1,,3\n4,5,6\n", (), "line 2: column b has no value"),
        ("a,b,c\n1,oops,3\n4,5,6\n7,8,9\n", (), "line 2: column b holds 'oops'"),
        ("a,b,c\n1,2,3\n4,5\n7,8,9\n", (), "line 3: it has 2 field"),
        ("a;b;c\n1,234;2;3\n", (), "line 2: column a holds '1,234'"),
        ("a;b;c\n1,5;2.000;3\n", (), "line 2: column b holds '2.000'"),
        ("id,a,b,c\n1,1,2,3\n2,1,2,3\nTotal,2,4,6\n", (), "line 4: it seems to be the sum"),
        ("a,a,c\n1,2,3\n", (), "two of its columns"),
        ("text\nhello\n", (), "no rows of plain numbers.*tokenizer"),
    ],
)
def test_a_csv_file_that_is_unclear_or_broken_is_refused(tmp_path, text, columns, message):
    with pytest.raises(ModelError, match=message):
        read(tmp_path, "t.csv", text, columns=columns)


def test_columns_are_divided_among_the_inputs_and_ids_stay_exact(tmp_path):
    inputs = signature(("user", "int64", ("batch",)), ("dense", "float32", ("batch", 2)))
    for header, columns in (("dense_0,dense_1,user", ()), ("a,b,c", ("c", "a..b"))):
        sampled = read(tmp_path, "t.csv", f"{header}\n0.5,true,{2**60 + 1}\n", inputs, columns)
        assert (sampled.rows("user"), sampled.rows("dense")[0].tolist()) == ([2**60 + 1], [0.5, 1])


def test_a_parquet_table_leaves_out_its_ids_and_labels_and_says_so(tmp_path):
    features = dict(zip("abc", np.transpose(ROWS), strict=True))
    table = pa.table({"id": [7, 8], "name": ["p", "q"], **features, "target": [0, 1]})
    pq.write_table(table, tmp_path / "t.parquet")
    sampled = Sampled(tmp_path, FEATURES, tmp_path / "t.parquet")
    np.testing.assert_array_equal(sampled.rows("x"), ROWS)
    assert "id, name, target went unused" in sampled.info.warnings[0]
    chosen = Sampled(tmp_path, FEATURES, {"validation": tmp_path / "t.parquet", "columns": ["id", "b..c"]})
    np.testing.assert_array_equal(chosen.rows("x"), [[7, -2, 30], [8, 5, 6]])


RECORDS = [{"id": 1, "a": 1.5, "b": -2, "c": 30}, {"c": 6, "b": 5, "a": 0.25, "id": 2}]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        {"version": "1", "data": ROWS, "labels": [0, 1]},
        {"instances": [{"x": row} for row in ROWS]},
        {"inputs": {"x": ROWS}},
        {"x": ROWS},
        {"measurements": RECORDS},
        {"columns": ["a", "b", "c"], "index": [0, 1], "data": ROWS},
        dict(zip("abc", np.transpose(ROWS).tolist(), strict=True)),
    ],
)
def test_the_samples_of_a_json_document_are_found(tmp_path, document, indent):
    np.testing.assert_array_equal(
        read(tmp_path, "t.json", json.dumps(document, indent=indent)).rows("x"), ROWS
    )


def test_the_order_of_an_objects_features_is_shown_until_it_is_named(tmp_path):
    text = json.dumps([{"c": 30, "a": 1.5, "b": -2}])
    assert "taken as c, a, b" in read(tmp_path, "t.json", text).info.warnings[0]
    named = read(tmp_path, "t.json", text, columns=("a", "b", "c"))
    assert (named.rows("x")[0].tolist(), named.info.warnings) == (ROWS[0], [])


def test_a_json_document_with_two_lists_of_samples_is_refused(tmp_path):
    with pytest.raises(ModelError, match="which list holds the samples: it has train, test"):
        read(tmp_path, "t.json", json.dumps({"train": RECORDS, "test": RECORDS}))


NESTED = signature(("f.user", "float32", ("batch", 3)), ("f.xs.0", "float32", ("batch",)))


@pytest.mark.parametrize("form", ["json", "parquet", "npz", "dicts", "arguments", "dataclass"])
def test_nested_data_reaches_dotted_inputs(tmp_path, form):
    rows = [{"f": {"user": row, "xs": [position]}} for position, row in enumerate(ROWS)]
    (tmp_path / "d.json").write_text(json.dumps({"data": rows}))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "d.parquet")
    np.savez(tmp_path / "d.npz", **{"f.user": ROWS, "f.xs.0": [0, 1]})
    record = "import dataclasses\nF = dataclasses.make_dataclass('F', ['user', 'xs'])"
    code = {
        "dicts": f"return {rows}",
        "arguments": f"return [(row['f'],) for row in {rows}]",
        "dataclass": f"{record}\nreturn [{{'f': F(**row['f'])}} for row in {rows}]",
    }
    entry = factory(tmp_path, code[form]) if form in code else tmp_path / f"d.{form}"
    sampled = Sampled(tmp_path, NESTED, {"validation": entry})
    np.testing.assert_array_equal(sampled.rows("f.user"), ROWS)
    assert sampled.rows("f.xs.0") == [0, 1]
