import json

import numpy as np
import onnx
import pytest
import tensorrt_rtx as trt

from pipeline.conversion.engine import builders
from pipeline.conversion.engine.tensorrt.parsing import parse
from pipeline.runtime.runners.onnxruntime import Session
from pipeline.runtime.runners.tensorrt.library import get_logger
from tests.support.backend_graphs import graph, normal, request_for


def sampling(attributes, axes=2):
    text = f"g (float[1, 2{', 4' * axes}] x) => (float[1, 2{', 3' * axes}] y)"
    return graph(f"{text} {{ y = GridSample{attributes}(x, grid) }}", grid=normal(1, *[3] * axes, axes))


@pytest.mark.parametrize(
    ("mode", "read"), [("linear", "LINEAR"), ("cubic", "CUBIC"), ("nearest", "NEAREST"), (None, "LINEAR")]
)
def test_the_parser_reads_each_grid_mode_with_weights_in_a_second_file(tmp_path, mode, read):
    model, file = sampling(f'<mode="{mode}">' if mode else ""), tmp_path / "model.onnx"
    onnx.save(model, file, save_as_external_data=True, size_threshold=0)
    saved, builder = file.read_bytes(), trt.Builder(get_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    assert parse(parser := trt.OnnxParser(network, get_logger(trt)), file), parser.get_error(0)
    (layer,) = (layer for layer in network if layer.type == trt.LayerType.GRID_SAMPLE)
    layer.__class__ = trt.IGridSampleLayer
    assert (layer.interpolation_mode.name, file.read_bytes()) == (read, saved)


def test_an_older_parser_gets_only_names_that_it_knows_also_in_a_branch(tmp_path):
    class Parser:
        def parse(self, model, path):
            self.given = onnx.printer.to_text(onnx.load_from_string(model))

    model = graph("""g (bool c, float[1, 2, 4, 4] x, float[1, 3, 3, 2] grid) => (float[1, 2, 3, 3] y) {
        y = If(c) <then_branch = t () => (float[1, 2, 3, 3] a) { a = GridSample<mode="linear">(x, grid) },
                   else_branch = e () => (float[1, 2, 3, 3] b) { b = GridSample<mode="cubic">(x, grid) }>
    }""")
    onnx.save(model, tmp_path / "model.onnx")
    parse(parser := Parser(), tmp_path / "model.onnx")
    assert '"bilinear"' in parser.given and '"bicubic"' in parser.given


def test_a_volume_is_built_in_the_mode_that_it_asks_for(tmp_path):
    def plan(attributes):
        request = request_for(sampling(attributes, axes=3), tmp_path, ({},), compute_capability=89)
        builders.build("tensorrt-rtx", request)
        return (tmp_path / "model.plan").read_bytes()

    assert plan('<mode="linear">') == plan("") != plan('<mode="nearest">')


def test_scalars_get_an_axis_and_keep_their_meaning(tmp_path):
    class Parser:
        def parse(self, model, path):
            self.run = Session(model)

    model = graph("""g (float[2, 3] x, int64 row, bool flip) => (float[3] y, float total) {
        picked = Gather(x, row)
        total = ReduceSum<keepdims = 0>(picked)
        y = If(flip) <then_branch = t () => (float[3] a) { a = Sub(total, picked) },
                      else_branch = e () => (float[3] b) { b = Gather(x, row) }>
    }""")
    builders.build("tensorrt-rtx", request := request_for(model, tmp_path, ({},), compute_capability=89))
    assert json.loads((tmp_path / "scalars.json").read_text()) == ["row", "flip", "total"]

    builder = trt.Builder(get_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    assert parse(parser := trt.OnnxParser(network, get_logger(trt)), request.graph), parser.get_error(0)
    tensors = [*map(network.get_input, range(3)), *map(network.get_output, range(2))]
    assert [tuple(tensor.shape) for tensor in tensors] == [(2, 3), (1,), (1,), (3,), (1,)]

    parse(parser := Parser(), request.graph)
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    outputs = parser.run({"x": x, "row": np.array([1]), "flip": np.array([True])})
    assert (outputs["y"].tolist(), outputs["total"].tolist()) == ([9, 8, 7], [12])


def test_a_scalar_output_that_is_a_constant_is_built(tmp_path):
    model = graph("g (float[2] x) => (float[2] y, float scale) { y = Relu(x) }", scale=np.float32(2))
    builders.build("tensorrt-rtx", request_for(model, tmp_path, ({},), compute_capability=89))
    assert json.loads((tmp_path / "scalars.json").read_text()) == ["scale"]
