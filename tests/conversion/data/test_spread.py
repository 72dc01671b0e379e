"""Samples come from all over the data. Each row here holds its own number."""

import json

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from safetensors.numpy import save_file

from pipeline.conversion.data import encoder
from pipeline.conversion.data.readers.reading import Reading
from pipeline.conversion.data.readers.selection import file_records
from pipeline.conversion.data.records import FileSource
from pipeline.core.errors import ModelError
from pipeline.runtime.preprocess.layout import Layout
from tests.support.samples import Sampled, factory, signature

ROWS = 2560  # ten times the samples taken, so that even steps would see one phase in ten
X = np.arange(ROWS, dtype=np.float32)[:, None]
NUMBERED = signature(("x", "float32", ("batch", 1)), batch=(1, 16, 64))


def assert_representative(numbers, rows=ROWS):
    """They reach every eighth of the data, and every phase of a period of ten."""
    numbers = np.ravel(numbers).astype(int)
    assert len(set(numbers)) == len(numbers) == 256
    assert np.bincount(numbers * 8 // rows, minlength=8).min() >= 16
    assert np.bincount(numbers % 10, minlength=10).min() >= 10


def _arrow_stream(file):
    table = pa.table({"x": X[:, 0]})
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=100)


def _uneven_shards(folder):
    folder.mkdir()
    for number, shard in enumerate(np.split(X, [300, 310, 2000])):
        np.savez(folder / f"{number}.npz", x=shard)


FILES = {
    "d.npy": lambda file: np.save(file, X),
    "batches.npy": lambda file: np.save(file, X.reshape(-1, 8, 1)),
    "d.npz": lambda file: np.savez(file, x=X),
    "compressed.npz": lambda file: np.savez_compressed(file, x=X),
    "d.safetensors": lambda file: save_file({"x": X}, file),
    "d.parquet": lambda file: pq.write_table(pa.table({"x": X[:, 0]}), file, row_group_size=1500),
    "d.feather": lambda file: feather.write_feather(pa.table({"x": X[:, 0]}), file, chunksize=100),
    "stream.arrow": _arrow_stream,
    "d.jsonl": lambda file: file.write_text("".join(f'{{"x": {row}}}\n' for row in X.tolist())),
    "d.json": lambda file: file.write_text(json.dumps(X.tolist())),
    "shards": _uneven_shards,
}


@pytest.mark.parametrize("name", FILES)
def test_a_sorted_file_is_sampled_all_over(tmp_path, name):
    FILES[name](tmp_path / name)
    assert_representative(Sampled(tmp_path, NUMBERED, tmp_path / name).rows("x"))


@pytest.mark.parametrize(
    "body",
    [
        "yield from X",
        "yield from X.reshape(-1, 10, 1)",
        "return list(X)",
        "return DataLoader(X, 32)",
        "return DataLoader(X, 32, shuffle=True)",
        "return DataLoader(X, batch_sampler=np.arange(len(X)).reshape(-1, 5).tolist())",
        "return DataLoader(type('Stream', (IterableDataset,), {'__iter__': lambda _: iter(X)})(), 32)",
    ],
)
def test_a_sorted_factory_is_sampled_all_over_and_alike_each_time(tmp_path, body):
    start = f"from torch.utils.data import DataLoader, IterableDataset\nX = np.arange({ROWS}.0)[:, None]"
    first, second = (
        Sampled(tmp_path, NUMBERED, {"validation": factory(tmp_path, f"{start}\n{body}")}) for _ in range(2)
    )
    assert_representative(first.rows("x"))
    assert first.result.artifact == second.result.artifact
    assert first.info.warnings == []


@pytest.mark.parametrize("returned", ["Huge()", "DataLoader(Huge(), 32)"])
def test_only_the_chosen_items_of_a_dataset_are_loaded(tmp_path, returned):
    body = f"""from torch.utils.data import DataLoader
loads = iter(range(256))
class Huge:
    __len__ = lambda self: 10**7
    __getitem__ = lambda self, n: np.array([n + 0 * next(loads)])
return {returned}"""
    assert_representative(
        Sampled(tmp_path, NUMBERED, {"validation": factory(tmp_path, body)}).rows("x"), 10**7
    )


def test_the_held_out_samples_and_the_corners_are_spread_too(tmp_path):
    np.save(tmp_path / "d.npy", X)
    held_out = Sampled(tmp_path, NUMBERED, {"calibration": tmp_path / "d.npy"})
    assert_representative(held_out.rows("x"))
    assert np.ptp(held_out.rows("x", "calibration")) > 0.95 * ROWS
    optimum = Sampled(tmp_path, NUMBERED, tmp_path / "d.npy").batches("shapes")[0].arrays["x"]
    assert (optimum[:, 0] * 16 // ROWS).tolist() == list(range(16))


def test_a_small_file_beside_a_large_one_is_not_missed(tmp_path):
    (tmp_path / "d").mkdir()
    np.savez(tmp_path / "d/bulk.npz", x=np.zeros((10**5, 1)))
    np.savez(tmp_path / "d/hard.npz", x=np.ones((3, 1)))
    assert np.sum(Sampled(tmp_path, NUMBERED, tmp_path / "d").rows("x")) == 1


def test_a_stream_is_followed_further_while_it_seems_sorted(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "_STREAM_SAMPLES", 1024)

    def sampled(values):
        body = f"from itertools import count\nreturn (np.array([float(n)]) for n in {values})"
        return Sampled(tmp_path, NUMBERED, {"validation": factory(tmp_path, body)})

    assert_representative(sampled("range(10_000)").rows("x"), 10_000)
    (warning,) = sampled("(n % 7 for n in count())").info.warnings
    assert "may be endless, so only its first 1,024 samples" in warning
    with pytest.raises(ModelError, match="seems sorted, and has not ended after 16,384 samples"):
        sampled("count()")


def read_texts(folder):
    """The numbers that the chosen texts start with, and the bytes that were read to find them."""
    before = psutil.Process().io_counters().read_chars
    records = file_records(FileSource(folder, "d"), Reading(Layout(NUMBERED), "text", (), 256, {}))
    numbers = [int(record.value.split()[0]) for record in records]
    return numbers, psutil.Process().io_counters().read_chars - before


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("d.txt", "", "{}\n"),
        ("d.jsonl", "", '{{"text": "{}"}}\n'),
        ("d.csv", "Title\nid,text\n", '0,"{}, é"\r\n'),
    ],
)
def test_little_of_a_large_text_file_is_read(tmp_path, name, header, row):
    with (tmp_path / name).open("w") as file:
        file.write(header)
        file.writelines(row.format(f"{n} {'a' * (n % 2 * 4000)}") for n in range(64_000))
    numbers, read = read_texts(tmp_path)
    assert_representative(numbers, 64_000)
    assert read < (tmp_path / name).stat().st_size / 2
    (tmp_path / name).unlink()


@pytest.mark.parametrize(("encoded", "row"), [("utf-16", "0,{} {}\n"), ("utf-8", '0,"{}\n1,-1 {}\n2,-2"\n')])
def test_a_large_csv_file_whose_rows_cannot_be_found_by_seeking_is_read_through(tmp_path, encoded, row):
    (tmp_path / "d.csv").write_text(
        "id,text\n" + "".join(row.format(n, "a" * 2000) for n in range(ROWS)), encoded
    )
    assert_representative(read_texts(tmp_path)[0])


def test_rows_with_no_text_are_made_up_for(tmp_path):
    pq.write_table(
        pa.table({"text": [None if n % 7 else str(n) for n in range(ROWS)]}), tmp_path / "d.parquet"
    )
    assert sorted(read_texts(tmp_path)[0]) == list(range(0, ROWS, 7))


@pytest.mark.parametrize("name", ["d.npz", "d.parquet"])
def test_little_of_a_large_table_is_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr("pipeline.conversion.data.readers.tables._BYTES_TO_READ", 2**20)
    x = np.random.default_rng(0).random((25_600, 256), np.float32)
    x[:, 0] = np.arange(len(x))
    if name == "d.npz":
        np.savez(tmp_path / name, x=x)
    else:
        column = pa.FixedSizeListArray.from_arrays(x.ravel(), 256)
        pq.write_table(pa.table({"x": column}), tmp_path / name, row_group_size=100, use_dictionary=False)
    reading = Reading(Layout(signature(("x", "float32", ("batch", 256)))), None, (), 256, {})
    before = psutil.Process().io_counters().read_chars
    rows = np.array([record.value["x"] for record in file_records(FileSource(tmp_path, "d"), reading)])
    assert psutil.Process().io_counters().read_chars - before < x.nbytes / 4
    assert_representative(rows[:, 0], len(x))
    np.testing.assert_array_equal(rows, x[rows[:, 0].astype(int)])
