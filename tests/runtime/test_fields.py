import onnx

from pipeline.runtime.graph.fields import output_names
from tests.support.backend_graphs import graph, normal


def test_the_outputs_of_a_file_are_found_without_onnx(tmp_path):
    text = "g (float[2, 32] x) => (float[2, 16] y, float[2, 32] z) { y = MatMul(x, w) z = Neg(x) }"
    onnx.save(graph(text, w=normal(32, 16)), tmp_path / "model.onnx")
    assert output_names(tmp_path / "model.onnx") == ["y", "z"]
