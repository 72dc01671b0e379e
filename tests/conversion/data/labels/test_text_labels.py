import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import BertTokenizer

from pipeline.core.errors import ModelError
from tests.support.labels import LabelledSet
from tests.support.samples import factory, signature

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "##b", "?"]
SKIP = -100


def read(folder, data, labels="label", longest=10, **keys):
    inputs = [(name, "int64", ("batch", "sequence")) for name in ("input_ids", "attention_mask")]
    tokenizer = BertTokenizer({word: index for index, word in enumerate(WORDS)})
    takes = signature(*inputs, sequence=(4, 6, longest))
    found = LabelledSet(
        folder, data, labels, signature=takes, preprocess={"kind": "text"}, assets=tokenizer, **keys
    )
    return {
        " ".join(WORDS[token] for token in row if token > 3): getattr(
            label, "tolist", lambda own=label: own
        )()
        for row, label in found.pairs()
    }


def written(folder, *rows):
    (folder / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "d.jsonl"


def test_texts_keep_their_labels_past_rows_without_text(tmp_path):
    (tmp_path / "d.csv").write_text("mood,review\ngood,a b c\nbad,\nbad,b\n,c c\ngood,c\n")
    assert read(tmp_path, tmp_path / "d.csv", "mood") == {"a b c": 1, "b": 0, "c": 1}


def test_rows_without_text_cannot_be_matched_with_a_file(tmp_path):
    (tmp_path / "y.txt").write_text("0\n1\n2\n")
    with pytest.raises(ModelError, match="cannot be matched by order"):
        read(tmp_path, written(tmp_path, "a", "", "b"), tmp_path / "y.txt")


def test_class_folders_of_texts(tmp_path):
    for name, text in {"pos/1.txt": "a\nb", "neg/1.txt": "c"}.items():
        (tmp_path / "d" / name).parent.mkdir(parents=True)
        (tmp_path / "d" / name).write_text(text)
    assert read(tmp_path, tmp_path / "d", "folders") == {"a": 1, "b": 1, "c": 0}


def test_a_factory_of_texts_and_of_pairs(tmp_path):
    assert read(tmp_path, factory(tmp_path, "return [('a', 'c'), ('a b', 'b')]")) == {"a": 1, "a b": 0}
    assert read(tmp_path, factory(tmp_path, "return [('a', 'c', 1), ('b', 'b', 0)]")) == {"a c": 1, "b b": 0}


@pytest.mark.parametrize("metric", ["token_f1", "accuracy"])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_words_tag_goes_to_its_first_token(tmp_path, suffix, metric):
    rows = [
        {"id": "1", "tokens": ["abb", "c", "a?"], "label": ["B-X", "O", "B-X"]},
        {"id": "2", "tokens": ["b"], "label": ["O"]},
        {"id": "3", "tokens": ["c"] * 12, "label": ["O"] * 7 + ["B-X"] * 5},
    ]
    written(tmp_path, *rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "d.parquet")
    assert read(tmp_path, tmp_path / f"d.{suffix}", metric=metric, own=["O", "B-X"]) == {
        "a ##b ##b c a ?": [SKIP, 1, SKIP, SKIP, 0, 1, SKIP, SKIP],
        "b": [SKIP, 0, SKIP],
        "c c c c c c c c": [SKIP, *[0] * 7, 1, SKIP],
    }


def test_tags_that_are_not_as_many_as_the_words(tmp_path):
    with pytest.raises(ModelError, match="line 1: it has 2 words and 3 tags"):
        read(tmp_path, written(tmp_path, {"text": "a b", "label": [0, 1, 0]}), metric="token_f1")


def test_an_answer_becomes_its_first_and_last_token(tmp_path):
    rows = [
        {"question": "a", "context": "  ab c ab", "label": {"text": ["ab", "c ab"], "answer_start": [7, 5]}},
        {"question": "b", "context": "b c", "label": [{"text": "b", "answer_start": 0}]},
        {"question": "c", "context": "a", "label": {"text": [], "answer_start": []}},
        {"question": "?", "context": "a " * 20 + "b", "label": "b"},
    ]
    assert read(tmp_path, written(tmp_path, *rows), metric="token_f1") == {
        "a a ##b c a ##b": [[6, 7], [5, 7]],
        "b b c": [[3, 3]],
        "c a": [],
    }
    with pytest.raises(ModelError, match="its answer 'c' is not in its text"):
        read(tmp_path, written(tmp_path, rows[1] | {"context": "a", "label": "c"}), metric="token_f1")
