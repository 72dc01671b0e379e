"""Data that holds images and texts together, of which each tower of a model takes its own."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers as tf

from pipeline.core.errors import ModelError
from tests.support.clip import captions, pictures, save_clip, save_pairs
from tests.support.samples import Sampled, factory, signature

PICTURES, CAPTIONS = pictures(3), ["cat", "dog", "owl"]
TEXT = signature(("input_ids", "int64", ("batch", "sequence")), sequence=(1, 8, 12))
IMAGE = signature(("pixel_values", "float32", ("batch", 3, 16, 16)))
PAIRS = "from tests.support.clip import pictures\npairs = list(zip(pictures(3), ['cat', 'dog', 'owl']))\n"


@pytest.fixture(scope="module")
def processors(tmp_path_factory):
    save_clip(folder := tmp_path_factory.mktemp("clip"))
    return tf.AutoTokenizer.from_pretrained(folder), tf.AutoImageProcessor.from_pretrained(folder)


@pytest.fixture
def read(tmp_path, processors):
    def sampled(graph, entry, columns=()):
        takes, kind, assets = (TEXT, "text", 0) if graph == "text" else (IMAGE, "processor", 1)
        data = {"validation": entry, "columns": columns}
        return Sampled(tmp_path, takes, data, {"kind": kind}, processors[assets], graph=graph)

    return sampled


def with_pictures(folder, name, text):
    (folder / "images").mkdir()
    for number, picture in enumerate(PICTURES):
        picture.save(folder / f"images/{number}.png")
    (folder / "README.txt").write_text("Not a caption")
    (folder / name).write_text(text)
    return folder


def rows(text_key):
    return "".join(
        json.dumps({"image": f"images/{n}.png", text_key: c}) + "\n" for n, c in enumerate(CAPTIONS)
    )


def parquet(folder, **texts):
    encoded = [io.BytesIO() for _ in PICTURES]
    for picture, stream in zip(PICTURES, encoded, strict=True):
        picture.save(stream, "PNG")
    images = [{"bytes": stream.getvalue(), "path": "a.png"} for stream in encoded]
    pq.write_table(pa.table({"image": images, "url": ["a", "b", "c"], **texts}), folder / "pairs.parquet")
    return folder / "pairs.parquet"


FORMS = {
    "a text file": lambda d: with_pictures(d, "captions.txt", "cat\ndog\nowl\n"),
    "class names": lambda d: with_pictures(d, "labels.txt", "cat\ndog\nowl\n"),
    "metadata.jsonl": lambda d: with_pictures(d, "metadata.jsonl", rows("description")),
    "csv": lambda d: with_pictures(d, "metadata.csv", "file_name,caption\n0.png,cat\n1.png,dog\n2.png,owl\n"),
    "parquet": lambda d: parquet(d, alt=CAPTIONS),
    "lists of captions": lambda d: parquet(d, captions=[[caption, "other"] for caption in CAPTIONS]),
    "pairs": lambda d: factory(d, PAIRS + "return pairs"),
    "dicts": lambda d: factory(d, PAIRS + "return ({'img': i, 'txt': t, 'label': 3} for i, t in pairs)"),
    "a loader": lambda d: factory(
        d,
        PAIRS + "from torch.utils.data import DataLoader\n"
        "return DataLoader([(np.array(image), text) for image, text in pairs], batch_size=2)",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_tower_finds_its_part(tmp_path, read, processors, form):
    (tmp_path / "data").mkdir()
    entry = FORMS[form](tmp_path / "data")
    texts, images = read("text", entry), read("image", entry)
    assert [
        processors[0].decode(row, skip_special_tokens=True) for row in texts.rows("input_ids")
    ] == CAPTIONS
    expected = processors[1](PICTURES, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(images.rows("pixel_values"), expected, atol=1e-6)
    assert texts.info.warnings == images.info.warnings == []


def test_columns_choose_among_several_texts(tmp_path, read, processors):
    entry = parquet(tmp_path, english=CAPTIONS, french=captions(3))
    with pytest.raises(ModelError, match="which column holds the text: it has english, french"):
        read("text", entry)
    with pytest.raises(ModelError, match="no column 'englsh'"):
        read("text", entry, ("image", "englsh"))
    assert len(read("image", entry, ("image", "english")).rows("pixel_values")) == 3
    [first, *_] = read("text", entry, ("image", "english")).rows("input_ids")
    assert processors[0].decode(first, skip_special_tokens=True) == "cat"


def test_arrays_go_to_the_tower_that_has_their_name(tmp_path, read):
    ids, pixels = np.arange(20).reshape(5, 4), np.ones((2, 3, 16, 16), np.float32)
    np.savez(tmp_path / "both.npz", input_ids=ids, pixel_values=pixels)
    texts, images = read("text", tmp_path / "both.npz"), read("image", tmp_path / "both.npz")
    np.testing.assert_array_equal(texts.rows("input_ids"), ids)
    np.testing.assert_array_equal(images.rows("pixel_values"), pixels)
    assert texts.info.warnings == []


def test_a_tower_that_finds_nothing_says_what_it_needs(tmp_path, read):
    (save_pairs(tmp_path / "images", 2) / "captions.txt").rename(tmp_path / "images/README.txt")
    with pytest.raises(ModelError, match=r"images: it has no text, only \.png, \.txt.*both images and texts"):
        read("text", tmp_path / "images")
    (tmp_path / "pairs.jsonl").write_text(rows("text"))
    with pytest.raises(ModelError, match=r"pairs\.jsonl: it has no images.*a folder that holds image files"):
        read("image", tmp_path / "pairs.jsonl")
