import tracemalloc

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from safetensors.numpy import save_file

from pipeline.core.errors import ModelError
from tests.support.samples import FEATURES, Sampled, factory, features, signature

GRIDS = signature(("x", "float32", ("batch", 2, 3)))
X = np.arange(60, dtype=np.float32).reshape(10, 2, 3)


def _arrow_stream(file):
    table = pa.table({"x": X.tolist()})
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write(table)


def _a_file_each(folder):
    folder.mkdir()
    for number, grid in enumerate(X):
        np.save(folder / f"{number}.npy", grid)


def _shards(folder):
    folder.mkdir()
    np.savez(folder / "a.npz", x=X[:3])
    np.savez(folder / "b.npz", x=X[3:])
    (folder / "README.md").write_text("notes")


FORMS = {
    "plain.npz": lambda file: np.savez(file, x=X),
    "compressed.npz": lambda file: np.savez_compressed(file, x=X),
    "unnamed.npz": lambda file: np.savez(file, X),
    "with-objects-beside.npz": lambda file: np.savez(file, x=X, labels=np.array([{}, None])),
    "plain.npy": lambda file: np.save(file, X),
    "column-order.npy": lambda file: np.save(file, np.asfortranarray(X)),
    "big-endian.npy": lambda file: np.save(file, X.astype(">f4")),
    "float64.npy": lambda file: np.save(file, X.astype(np.float64)),
    "int16.npy": lambda file: np.save(file, X.astype(np.int16)),
    "batches-of-one.npy": lambda file: np.save(file, X[:, None]),
    "plain.safetensors": lambda file: save_file({"x": X}, file),
    "bfloat16.safetensors": lambda file: save_file({"x": X.astype(ml_dtypes.bfloat16)}, file),
    "nested.parquet": lambda file: pq.write_table(pa.table({"id": range(10), "x": X.tolist()}), file),
    "flat.parquet": lambda file: pq.write_table(pa.table({"x": X.reshape(10, 6).tolist()}), file),
    "tensor.arrow": lambda file: feather.write_feather(
        pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(X)}), file, chunksize=3
    ),
    "stream.arrow": _arrow_stream,
    "lists.jsonl": lambda file: file.write_text("".join(f'{{"x": {grid}}}\n' for grid in X.tolist())),
    "a-file-each": _a_file_each,
    "shards": _shards,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_samples(tmp_path, name):
    FORMS[name](tmp_path / name)
    np.testing.assert_array_equal(Sampled(tmp_path, GRIDS, tmp_path / name).rows("x"), X, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "yield from X",
        "return [{'x': x, 'label': 0} for x in X]",
        "return [(x,) for x in X]",
        "return X.tolist()",
        "return [X[:7], X[7:]]",
        "from torch.utils.data import DataLoader\nreturn DataLoader([(x,) for x in X], 4)",
    ],
)
def test_every_form_from_a_factory_gives_the_same_samples(tmp_path, body):
    entry = factory(tmp_path, f"X = np.arange(60, dtype='float32').reshape(10, 2, 3)\n{body}")
    np.testing.assert_array_equal(Sampled(tmp_path, GRIDS, {"validation": entry}).rows("x"), X, strict=True)


def test_several_inputs_by_file_name_and_by_column(tmp_path):
    pair = signature(("a", "float32", ("batch", 3)), ("b", "int64", ("batch",)))
    (tmp_path / "d").mkdir()
    np.save(tmp_path / "d/a.npy", features(5))
    np.save(tmp_path / "d/b.npy", np.arange(5))
    pq.write_table(pa.table({"n": range(5), "f": features(5).tolist()}), tmp_path / "t.parquet")
    by_name = Sampled(tmp_path, pair, tmp_path / "d")
    by_column = Sampled(tmp_path, pair, {"validation": tmp_path / "t.parquet", "columns": ("f", "n")})
    assert by_name.rows("b") == [0, 1, 2, 3, 4]
    assert by_column.result.artifact == by_name.result.artifact


def test_npy_files_that_may_be_labels_are_not_read_in_silence(tmp_path):
    state = signature(("state", "float32", ("batch", 3)))
    (tmp_path / "d").mkdir()
    np.save(tmp_path / "d/features.npy", features(5))
    np.save(tmp_path / "d/targets.npy", features(5, seed=1))
    (warning,) = Sampled(tmp_path, state, tmp_path / "d").info.warnings
    assert warning.endswith("name it state.npy.")
    (tmp_path / "d/features.npy").rename(tmp_path / "d/state.npy")
    np.testing.assert_array_equal(Sampled(tmp_path, state, tmp_path / "d").rows("state"), features(5))


def test_a_column_for_each_feature(tmp_path):
    pq.write_table(pa.table({"p": [1, 2], "q": [3.0, 4.0], "r": [True, False]}), tmp_path / "t.parquet")
    sampled = Sampled(tmp_path, FEATURES, {"validation": tmp_path / "t.parquet", "columns": ("q", "p", "r")})
    np.testing.assert_array_equal(sampled.rows("x"), [[3, 1, 1], [4, 2, 0]])


def _with(value):
    array = features(5)
    array[3, 1] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": _with(np.nan)}, r"d\.npz, sample 3: x holds NaN at \[1\]"),
        ({"x": _with(-np.inf)}, r"d\.npz, sample 3: x holds an infinity"),
        ({"x": np.full((2, 3), 1e300)}, r"holds 1e\+300, which the model's float32 cannot"),
        ({"x": np.full((2, 3), 2**24 + 1)}, "holds 16777217, which the model's float32 cannot"),
        ({"x": np.zeros((5, 4))}, r"d\.npz: x has shape \[5, 4\], and the model takes \[batch, 3\]"),
        ({"x": np.zeros(3)}, r"x has shape \[3\], and the model takes \[batch, 3\]"),
        ({"y": features(5)}, r"the data has y, and the model takes x \(float32 \[batch, 3\]\)"),
        ({"x": np.zeros((0, 3))}, r"d\.npz holds no samples"),
        ({"x": np.array([[None] * 3])}, "pickled Python objects"),
        ({"x": np.array([["1", "2", "3"]])}, "x holds text"),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(ModelError, match=message):
        Sampled(tmp_path, FEATURES, tmp_path / "d.npz")


@pytest.mark.parametrize(("dtype", "value"), [("int64", 0.5), ("uint8", -1), ("int8", 200), ("bool", 2)])
def test_a_cast_that_would_change_a_value_is_refused(tmp_path, dtype, value):
    np.save(tmp_path / "d.npy", np.array([1, value]))
    with pytest.raises(ModelError, match=f"sample 1: x is .* and holds {value}, which the model's {dtype}"):
        Sampled(tmp_path, signature(("x", dtype, ("batch",))), tmp_path / "d.npy")


def test_rounding_and_unused_arrays_are_reported(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.full((2, 3), 0.1), labels=np.zeros(2))
    unused, rounded = Sampled(tmp_path, FEATURES, tmp_path / "d.npz").info.warnings
    assert "labels went unused" in unused
    assert "rounded from float64 to float32" in rounded


def test_inputs_must_agree_with_each_other_and_the_dims(tmp_path):
    pair = signature(("a", "float32", ("batch", "n")), ("b", "float32", ("batch", "n")), n=(2, 3, 4))
    for a, b, message in [
        ((5, 3), (4, 3), r"differ on axis 0: a \[5, 3\], b \[4, 3\]"),
        ((5, 3), (5, 2), "n is 3 in a and 2 elsewhere"),
        ((5, 9), (5, 9), "n is 9, and the model's dims allow 2 to 4"),
    ]:
        np.savez(tmp_path / "d.npz", a=np.zeros(a), b=np.zeros(b))
        with pytest.raises(ModelError, match=message):
            Sampled(tmp_path, pair, tmp_path / "d.npz")


@pytest.mark.parametrize(
    "name", ["plain.npz", "plain.npy", "plain.safetensors", "nested.parquet", "tensor.arrow"]
)
def test_broken_files_are_named(tmp_path, name):
    file = tmp_path / name
    FORMS[name](file)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    for content, message in [
        (file.read_bytes()[:-40], "cut off"),
        (b"", "empty"),
        (pointer, "a Git LFS pointer"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ModelError, match=f"^{file}: the file is {message}"):
            Sampled(tmp_path, GRIDS, file)


def test_a_null_in_a_table_is_named(tmp_path):
    pq.write_table(pa.table({"x": [[1.0, 2.0, 3.0], None]}), tmp_path / "t.parquet")
    with pytest.raises(ModelError, match=r"t\.parquet, row 1: x is null"):
        Sampled(tmp_path, FEATURES, tmp_path / "t.parquet")


def test_a_large_file_is_streamed(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", x=np.zeros((1024, 16384), np.float32))
    wide = signature(("x", "float32", ("batch", 16384)))
    Sampled(tmp_path, wide, {})
    tracemalloc.start()
    sampled = Sampled(tmp_path, wide, tmp_path / "d.npz", validation={"samples": 400})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sampled.info.validation_samples == 400
    assert peak < 400 * 16384 * 4 / 4


def test_raw_data_without_preprocessing_says_what_to_add(tmp_path):
    (tmp_path / "d.txt").write_text("words")
    for entry in (tmp_path / "d.txt", factory(tmp_path, "yield 'words'")):
        with pytest.raises(ModelError, match="add preprocess:"):
            Sampled(tmp_path, FEATURES, {"validation": entry})
