import json
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import BertTokenizer

from pipeline.conversion.data.readers.text import lines
from pipeline.core.errors import ModelError
from tests.support.samples import Sampled, factory, signature

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", ",", "é"]
PAD, CLS, SEP, A, B, C, COMMA, ACCENT = 1, 2, 3, 5, 6, 7, 8, 9
EXPECTED = [[CLS, A, COMMA, B, SEP], [CLS, C, ACCENT, SEP]]
NAMES = ("input_ids", "attention_mask", "token_type_ids")


def tokenized(folder, data, names=NAMES, sequence=(2, 6, 10)):
    inputs = [(name, "int64", ("batch", "sequence")) for name in names]
    tokenizer = BertTokenizer({word: index for index, word in enumerate(WORDS)}, strip_accents=False)
    return Sampled(folder, signature(*inputs, sequence=sequence), data, {"kind": "text"}, tokenizer)


def ids(sampled, name="input_ids"):
    return [row.tolist() for row in sampled.rows(name)]


FORMS = {
    "plain.txt": "a, b\nc é\n".encode(),
    "windows.TXT": "a, b\r\n\r\n c é".encode("utf-8-sig"),
    "utf-16.txt": "a, b\nc é\n".encode("utf-16"),
    "plain.csv": 'id,text\n1,"a, b"\n2,c é\n'.encode(),
    "excel.csv": "Export 2024\r\n\r\nID; Text \r\n1;a, b\r\n;\r\n2;c é;\r\n".encode("utf-8-sig"),
    "one-column.csv": 'review\n"a,\nb"\nc é\n'.encode(),
    "excel-hint.csv": 'sep=,\ntext\n"a, b"\nc é\n'.encode(),
    "blank-cell.csv": 'text,id\n"a, b",1\n,2\nc é,3\n'.encode(),
    "tabs.tsv": "sentence\tlabel\na, b\t0\nc é\t1\n".encode(),
    "objects.jsonl": b'{"id": "x", "text": "a, b"}\n\n{"text": "c \\u00e9", "id": "y"}',
    "one-string.jsonl": '{"body": "a, b", "stars": 5}\n{"body": "c é", "stars": 1}\n'.encode(),
    "strings.jsonl": '"a, b"\n"c é"\n'.encode(),
    "array.jsonl": json.dumps(["a, b", "c é"], indent=2).encode(),
    "array.json": json.dumps([{"text": "a, b"}, {"text": "c é"}], indent=2).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tokens(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert ids(tokenized(tmp_path, tmp_path / name)) == EXPECTED


@pytest.mark.parametrize(("suffix", "form"), [("txt", "{}"), ("json", '{{"text": "{}"}}')])
def test_of_a_folder_of_single_texts_only_those_drawn_are_fetched(tmp_path, suffix, form):
    (tmp_path / "d").mkdir()
    for number, words in enumerate(product("abc", repeat=6)):
        (tmp_path / f"d/{number}.{suffix}").write_text(form.format(" ".join(words)))
    sampled = tokenized(tmp_path, tmp_path / "d")
    assert 256 <= len(sampled.fetched()) <= 258
    sampled.assert_as_from_the_whole(tmp_path / "d")


def test_drawn_files_with_no_text_are_made_up_for(tmp_path):
    (tmp_path / "d").mkdir()
    for number in range(400):
        (tmp_path / f"d/{number:03}.json").write_text(json.dumps({"text": " " if number % 7 == 3 else "a"}))
    sampled = tokenized(tmp_path, tmp_path / "d")
    assert sampled.info.validation_samples == 256
    sampled.assert_as_from_the_whole(tmp_path / "d")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('0\t"a\n1\tb\n0\tc"\n1\t"a" b\n', [[0, A], [B], [C, 0], [0, A, 0, B]]),
        ('0\t"a\tb\nb"\n1\t"c\nc"\n', [[A, B, B], [C, C]]),
        ('0\t"a\n1\t"b" c\n0\tb\n1\tc\t\n', [[0, A], [0, B, 0, C], [B], [C]]),
        ('0\tb\n1\t"a\n\n', [[B], [0, A]]),
        ('0\t"a\nb"\n1\t"""c"""\n', [[A, B], [0, C, 0]]),
    ],
    ids=["bare", "quoted with a tab", "bare with a spare tab", "bare before a blank line", "quoted"],
)
def test_a_tsv_file_may_quote_its_fields_or_not(tmp_path, rows, expected):
    (tmp_path / "d.tsv").write_text(f"label\tsentence\n{rows}")
    assert sorted(row[1:-1] for row in ids(tokenized(tmp_path, tmp_path / "d.tsv"))) == sorted(expected)


def test_a_long_field_beside_a_metadata_file(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/rows.csv").write_text(f"html,text\n{'x' * 200_000},a\n")
    (tmp_path / "d/metadata.json").write_text('{"source": "b"}')
    assert ids(tokenized(tmp_path, tmp_path / "d")) == [[CLS, A, SEP]]


def test_a_key_padding_mask_marks_the_padding(tmp_path):
    (tmp_path / "d.txt").write_text("a")
    sampled = tokenized(tmp_path, tmp_path / "d.txt", ("src", "src_key_padding_mask"), (4, 6, 8))
    assert ids(sampled, "src_key_padding_mask") == [[0, 0, 0, 1]]


def test_text_from_a_table_and_from_a_factory(tmp_path):
    pq.write_table(pa.table({"label": [0, 1], "body": ["a, b", "c é"]}), tmp_path / "d.parquet")
    for entry in (tmp_path / "d.parquet", factory(tmp_path, "return ['a, b', {'text': 'c é', 'label': 1}]")):
        assert ids(tokenized(tmp_path, {"validation": entry})) == EXPECTED


@pytest.mark.parametrize(
    ("header", "columns"), [("context,question", ()), ("answer,title", ("title", "answer"))]
)
def test_pairs(tmp_path, header, columns):
    (tmp_path / "d.csv").write_text(f"{header}\nb c,a\n")
    sampled = tokenized(tmp_path, {"validation": tmp_path / "d.csv", "columns": columns})
    assert ids(sampled) == [[CLS, A, SEP, B, C, SEP]]
    assert ids(sampled, "token_type_ids") == [[0, 0, 0, 1, 1, 1]]


def test_a_text_is_padded_only_to_the_minimum_and_truncated_at_the_maximum(tmp_path):
    (tmp_path / "d.txt").write_text("a\nb b b\n" + "c " * 50)
    sampled = tokenized(tmp_path, tmp_path / "d.txt", names=("tokens", "mask"), sequence=(4, 6, 8))
    assert ids(sampled, "tokens") == [[CLS, A, SEP, PAD], [CLS, B, B, B, SEP], [CLS, *[C] * 6, SEP]]
    assert ids(sampled, "mask") == [[1, 1, 1, 0], [1] * 5, [1] * 8]


def test_corners_have_a_full_row_and_padded_rows(tmp_path):
    (tmp_path / "d.txt").write_text("a b\nc\n")
    corners = {
        batch.name: batch.arrays for batch in tokenized(tmp_path, tmp_path / "d.txt").batches("shapes")
    }
    assert corners["opt"]["input_ids"][:2].tolist() == [[CLS, A, B, A, B, SEP], [CLS, C, SEP, PAD, PAD, PAD]]
    assert corners["min"]["input_ids"].tolist() == [[CLS, SEP]]
    np.testing.assert_array_equal(corners["max"]["attention_mask"], corners["max"]["input_ids"] != PAD)


def test_token_ids_are_taken_as_they_are(tmp_path):
    (tmp_path / "d.jsonl").write_text(
        json.dumps({"text": "a", "input_ids": [2, 7, 3], "attention_mask": [1, 1, 1]})
    )
    assert ids(tokenized(tmp_path, tmp_path / "d.jsonl", NAMES[:2])) == [[2, 7, 3]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "d.csv",
            b"title,body\na,b\n",
            r"d\.csv: it is not clear which column holds the text: it has title, body",
        ),
        ("d.csv", b"id,text\n1,a\n2,b, c\n", r"d\.csv, line 3: it has 3 field\(s\), and the header has 2"),
        ("d.csv", b'id,text\n1,"a\n2,b\n', r"d\.csv, line 2: this is not CSV"),
        ("d.tsv", b'id\ttext\n1\t"a\n2\tb\t\n', r"d\.tsv, line 2: this is not CSV .* as many fields"),
        ("d.tsv", b'text\tid\n"a\t1\nb\t2\nc"\t3\nb\n', "lines 2 to 4: it is not clear whether these are"),
        ("d.tsv", b'id\ttext\n0\t"c\nc"\n1\t"a\n\tb"\n', "lines 4 to 5: it is not clear whether these are"),
        ("d.csv", b"text,text\na,b\n", "two of its columns are named text"),
        ("d.csv", b"label\n0\n1\n", "its only column, label, holds numbers"),
        ("d.csv", b"id,text\n", "holds no samples"),
        ("d.jsonl", b'{"text": "a"}\n{"text": \n', r"d\.jsonl, line 2: this is not JSON"),
        ("d.jsonl", b'{"id": "x"}\n{"id": "y", "text": "a"}', "line 2: its text is in text, and .* in id"),
        ("d.jsonl", b"[" * 100_000, "it nests too deeply"),
        ("d.txt", "é a".encode("cp1252"), r"d\.txt: this is not UTF-8"),
        ("d.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("d.docx", b"a", r"nothing that this model can read: it holds \.docx"),
    ],
    ids=range(15),
)
def test_bad_text_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        tokenized(tmp_path, tmp_path / name)


def test_a_line_has_a_size_limit(tmp_path):
    (tmp_path / "d.txt").write_text("a" * (lines.MAX_LINE_CHARACTERS + 1))
    with pytest.raises(ModelError, match="at byte 0: the line is larger than 16 MiB"):
        tokenized(tmp_path, tmp_path / "d.txt")


def test_a_misspelt_column_gets_a_suggestion(tmp_path):
    (tmp_path / "d.csv").write_text("id,review\n1,a\n")
    with pytest.raises(ModelError, match=r"no column 'reveiw', only id, review\. Did you mean 'review'"):
        tokenized(tmp_path, {"validation": tmp_path / "d.csv", "columns": "reveiw"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,body,kind\n1,a,text\n2,b,image\n", "which column holds the text: it has id, body, kind"),
        ("body,kind\n\na,text\n\nb,image\n", "which column holds the text: it has body, kind"),
        ("1,a,text\n2,b,image\n", "whether line 1 is a header or a row"),
        ("a,text\nb,text\n", "whether line 1 is a header or a row"),
        ("review\na\ntext\nb\n", r"whether the header is line 1 \(review\) or line 3 \(text\)"),
    ],
)
def test_a_header_that_is_in_doubt_is_not_guessed(tmp_path, content, message):
    (tmp_path / "d.csv").write_text(content)
    with pytest.raises(ModelError, match=f"d.csv: it is not clear {message}"):
        tokenized(tmp_path, tmp_path / "d.csv")


@pytest.mark.parametrize(
    "content",
    [
        "id,body,kind\n1,a,text\n2,b,body\n",
        "Export,,\nid,body,kind\n1,a,text\n2,b,text\n",
        "Exported,2025\n\nid,body,kind\n1,a,text\n2,b,text\n",
        "Export\nbody\na\nb\n",
    ],
)
def test_naming_the_column_settles_the_header(tmp_path, content):
    (tmp_path / "d.csv").write_text(content)
    sampled = tokenized(tmp_path, {"validation": tmp_path / "d.csv", "columns": "body"})
    assert ids(sampled) == [[CLS, A, SEP], [CLS, B, SEP]]


SINGLES = [[CLS, word, SEP] for word in (A, B, C, A)]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("list('abca'), 2", SINGLES),
        ("list('abca'), 3", SINGLES),
        ("list('abca'), 2, collate_fn=tuple", SINGLES),
        ("[{'text': text, 'label': 1} for text in 'abca'], 2", SINGLES),
        ("list('abca'), 2, collate_fn=lambda texts: {'text': texts}", SINGLES),
        ("[('a', 'b'), ('c', 'a')], 2", [[CLS, A, SEP, B, SEP], [CLS, C, SEP, A, SEP]]),
    ],
)
def test_a_loader_of_texts_gives_its_datasets_samples(tmp_path, arguments, expected):
    entry = factory(tmp_path, f"from torch.utils.data import DataLoader\nreturn DataLoader({arguments})")
    assert ids(tokenized(tmp_path, {"validation": entry})) == expected


def test_two_texts_from_a_generator_are_a_pair_only_as_a_tuple(tmp_path):
    assert ids(tokenized(tmp_path, {"validation": factory(tmp_path, "yield 'a', 'b'")})) == [
        [CLS, A, SEP, B, SEP]
    ]
    with pytest.raises(
        ModelError, match="sample 0: it is a list of two texts, which may be a pair or a batch"
    ):
        tokenized(tmp_path, {"validation": factory(tmp_path, "yield ['a', 'b']")})
