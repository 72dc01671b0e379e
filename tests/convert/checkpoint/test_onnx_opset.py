import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from pipeline.convert.checkpoint.formats.onnx_opset import lower_opset
from tests.support.backend_graphs import graph, normal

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
