import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from pipeline.conversion.checkpoint.formats.onnx_opset import lower_opset
from pipeline.core.batches import read_batches
from tests.support.backend_graphs import graph, normal
from tests.support.models import zoo_model

TYPES = onnx.TensorProto
RESHAPES = "size = Shape(x) flat = Flatten<axis = 0>(x) y = Reshape(flat, size)"
CASTS = 'narrow = Cast<to = {}, round_mode = "up">(x) y = CastLike(narrow, x)'
BRANCHES = """yes = Constant<value = bool {1}>() y = If(yes) <
    then_branch = t () => (float[2, 3] a) { a = Swish(x) },
    else_branch = e () => (float[2, 3] b) { b = Identity(x) }>"""


@pytest.mark.parametrize(
    ("body", "opset", "lowered"),
    [
        (RESHAPES, 20, 20),
        (RESHAPES, 25, 22),
        (CASTS.format(TYPES.FLOAT16), 25, 22),
        (CASTS.format(TYPES.FLOAT8E8M0), 25, 25),
        (CASTS.format(TYPES.FLOAT8E4M3FNUZ), 25, 25),  # opset 24 changed what becomes of infinity
        (BRANCHES, 25, 24),
    ],
)
def test_a_graph_goes_back_as_far_as_it_gives_the_same_answers(body, opset, lowered):
    source = graph(f"g (float[2, 3] x) => (float[2, 3] y) {{ {body} }}", opset)
    inputs = {"x": np.abs(normal(2, 3))}
    expected = ReferenceEvaluator(source).run(None, inputs)
    lower_opset(model := ir.from_proto(source))
    result = ir.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    assert result.opset_import[0].version == lowered
    np.testing.assert_array_equal(ReferenceEvaluator(result).run(None, inputs), expected)


def test_a_weight_of_a_new_type_keeps_the_opset():
    weight = np.ones((2, 2), ir.DataType.FLOAT8E8M0.numpy())
    model = ir.from_proto(graph("g () => (float[2, 2] y) { y = Cast<to = 1>(w) }", 24, w=weight))
    lower_opset(model)
    assert model.opset_imports[""] == 24


@pytest.mark.parametrize("opset", [25, onnx.defs.onnx_opset_version()])
def test_the_truth_comes_from_the_source_in_its_own_opset_if_that_runs(stages, tmp_path, monkeypatch, opset):
    def wrongly(model):
        lower_opset(model)
        model.graph[0].op_type = "Neg"

    if opset == 25:
        monkeypatch.setattr("pipeline.conversion.checkpoint.formats.onnx_opset.lower_opset", wrongly)
    onnx.save(graph("g (float[N, 3] x) => (float[N, 3] y) { y = Abs(x) }", opset), tmp_path / "net.onnx")
    prepared = stages.prepare(zoo_model(tmp_path / "net.onnx"))
    given, truth = (
        next(read_batches(stages.folder(each) / "validation")).arrays
        for each in (prepared.samples, prepared.reference)
    )
    np.testing.assert_array_equal(truth["y"], np.abs(given["x"]))
    assert onnx.load(stages.folder(prepared.exported) / "model.onnx").opset_import[0].version == 22
