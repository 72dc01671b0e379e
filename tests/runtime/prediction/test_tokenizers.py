"""A saved tokenizer gives without transformers the tokens that it gives with it."""

import json

import pytest
import transformers as tf
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from pipeline.conversion.checkpoint.formats.transformers_inputs import save_tokenizer
from pipeline.runtime.preprocess.tokenizer import read_tokenizer

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "[", "]", "sep"]
TEXTS = [
    ["a b"],
    [""],
    ["  A\tb\n [SEP] <s> </s> <mask> Ünï 東京 🙂"],
    ["a b c " * 9],
    ["a", "b c"],
    ["a", ""],
    ["a b " * 9, "c"],
    ["a b " * 9, "c b " * 7],
]


def bert(**settings):
    return tf.BertTokenizer({word: number for number, word in enumerate(WORDS)}, **settings)


def assert_reads_as_transformers(source, folder):
    save_tokenizer(source, folder)
    theirs, ours = tf.AutoTokenizer.from_pretrained(source), read_tokenizer(folder, 12)
    for texts in TEXTS:
        expected = theirs(*texts, truncation=True, max_length=12, return_token_type_ids=True)
        is_cut = len(theirs(*texts).input_ids) > 12
        assert ours(texts, add_special_tokens=True) == (expected.input_ids, expected.token_type_ids, is_cut)
    assert ours.pad_id == (theirs.eos_token_id if theirs.pad_token is None else theirs.pad_token_id)


@pytest.mark.parametrize("settings", [{}, {"truncation_side": "left"}, {"split_special_tokens": True}])
def test_its_settings_are_followed(tmp_path, settings):
    bert(**settings).save_pretrained(tmp_path / "source")
    assert_reads_as_transformers(tmp_path / "source", tmp_path / "release")


def test_one_without_a_file_is_left_to_transformers(tmp_path):
    tf.ByT5Tokenizer().save_pretrained(tmp_path / "source")
    (tmp_path / "source/vocab.txt").write_text("unused")
    assert_reads_as_transformers(tmp_path / "source", tmp_path / "release")
    assert not (tmp_path / "release/tokenizer.json").exists()


@pytest.mark.hub
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"])
def test_real_ones(tmp_path, name):
    patterns = ["config.json", "tokenizer*.json", "special_tokens_map.json"]
    source = snapshot_download(name, allow_patterns=patterns, local_dir=tmp_path / "source")
    assert_reads_as_transformers(tmp_path / source, tmp_path / "release")


def test_the_lengths_of_training_are_neither_shipped_nor_obeyed(tmp_path):
    tokenizer = bert(model_max_length=20)
    tokenizer(["a"], padding="max_length", truncation=True, max_length=8)
    tokenizer.save_pretrained(source := tmp_path / "source")
    assert json.loads((source / "tokenizer.json").read_text())["padding"]["strategy"] == {"Fixed": 8}
    earlier = read_tokenizer(source, 20)  # as earlier releases have it
    assert [len(earlier([text], add_special_tokens=True).ids) for text in ("a", "a " * 30)] == [3, 20]

    save_tokenizer(source, tmp_path / "release")
    shipped = Tokenizer.from_file(str(tmp_path / "release/tokenizer.json"))
    assert [len(shipped.encode(text).ids) for text in ("a", "a " * 30)] == [3, 20]
    assert [len(each.ids) for each in shipped.encode_batch(["a", "a b"])] == [4, 4]
