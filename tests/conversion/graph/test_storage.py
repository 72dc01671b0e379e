import os
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import psutil
import pytest

from pipeline.core.errors import ModelError
from pipeline.runtime.graph import storage
from pipeline.runtime.graph.storage import DATA_FILE, GRAPH_FILE, load_graph, save_graph
from tests.support.graphs import floats, parse, run


@pytest.fixture(params=[2**30, 0], ids=["one file", "external data"])
def max_inline_bytes(request, monkeypatch):
    monkeypatch.setattr(storage, "MAX_INLINE_BYTES", request.param)
    return request.param


def linear(width=32):
    text = f"(float[2,{width}] x) => (float[2,{width}] y) {{ h = MatMul(x, w) y = Add(h, b) }}"
    return parse(text, w=floats(width, width), b=floats(width))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_onnx_reads_what_we_write_and_a_second_trip_changes_no_byte(tmp_path, max_inline_bytes):
    model = linear()
    save_graph(model, tmp_path)
    written = contents(tmp_path)

    assert (DATA_FILE in written) == (max_inline_bytes == 0)
    assert list(model.graph.initializers) == ["w", "b"]
    onnx.checker.check_model(tmp_path / GRAPH_FILE, full_check=True)
    theirs = ir.from_proto(onnx.load(tmp_path / GRAPH_FILE))
    np.testing.assert_array_equal(run(theirs, x=floats(2, 32)), run(model, x=floats(2, 32)))

    save_graph(load_graph(tmp_path), tmp_path)  # over the files that it is mapped from
    assert contents(tmp_path) == written


def test_loading_copies_no_weights(tmp_path, max_inline_bytes):
    save_graph(linear(1024), tmp_path)
    tracemalloc.start()
    weight = load_graph(tmp_path).graph.initializers["w"].const_value.numpy()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < weight.nbytes / 10
    np.testing.assert_array_equal(weight, floats(1024, 1024))


def test_a_graph_that_a_library_keeps_holds_none_of_its_weights_once_it_is_saved(tmp_path, max_inline_bytes):
    save_graph(linear(1024), tmp_path / "first")
    kept = load_graph(tmp_path / "first")
    save_graph(kept, tmp_path / "second")

    mapped = [part for part in psutil.Process().memory_maps() if part.path.startswith(str(tmp_path))]
    assert mapped and sum(part.rss for part in mapped) == 0
    np.testing.assert_array_equal(kept.graph.initializers["w"].const_value.numpy(), floats(1024, 1024))


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, bool, np.int64]
)
def test_every_kind_of_weight_survives(tmp_path, max_inline_bytes, dtype):
    weight = (np.arange(63 * 65) % 7).reshape(63, 65).astype(dtype).T
    model = linear()
    model.graph.initializers["w"].const_value = ir.Tensor(weight)
    save_graph(model, tmp_path)

    loaded = load_graph(tmp_path).graph.initializers["w"].const_value.numpy()
    assert loaded.dtype == weight.dtype
    assert loaded.tolist() == weight.tolist()


def test_reads_onnx_external_data_for_attributes_and_through_hard_links(tmp_path):
    model = parse("(float[2] x) => (float[2] y) { c = Constant<value = float[2] {1, 2}>() y = Add(x, c) }")
    model.graph[0].attributes["value"] = ir.AttrTensor("value", ir.tensor(floats(2), name="c"))
    options = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(ir.to_proto(model), tmp_path / "theirs.onnx", location="weights", **options)
    os.link(tmp_path / "weights", tmp_path / "link")

    save_graph(load_graph(tmp_path, "theirs.onnx"), tmp_path / "ours")

    np.testing.assert_array_equal(run(load_graph(tmp_path / "ours"), x=floats(2))[0], 2 * floats(2))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (GRAPH_FILE, lambda data: b"", "is empty"),
        (GRAPH_FILE, lambda data: data[:-9], "cut off"),
        (GRAPH_FILE, lambda data: b"version https://git-lfs", "not a usable ONNX model"),
        (
            GRAPH_FILE,
            lambda data: data.replace(b"model.onnx.data", b"../el.onnx.data"),
            "outside the model's",
        ),
        (
            GRAPH_FILE,
            lambda data: data.replace(b"model.onnx.data", b"other.onnx.data"),
            "other.onnx.data is missing",
        ),
        (DATA_FILE, lambda data: data[:100], "w has 100 of its 4096 bytes"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(monkeypatch, tmp_path, file, damage, cause):
    monkeypatch.setattr(storage, "MAX_INLINE_BYTES", 0)
    save_graph(linear(), tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))

    with pytest.raises(ModelError, match=cause) as raised:
        load_graph(tmp_path)
    assert str(tmp_path) in str(raised.value)
