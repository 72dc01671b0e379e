"""ONNX sources in fp16 and bf16."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from pipeline.conversion.checkpoint.formats.onnx_floats import widen
from tests.support.conversion import Conversion
from tests.support.graphs import floats, parse, run

TYPES = {"float16": (np.float16, 10), "bfloat16": (ml_dtypes.bfloat16, 16)}


@pytest.mark.parametrize(
    ("inner", "outer"), [("float16", "float16"), ("bfloat16", "bfloat16"), ("float16", "float")]
)
def test_a_narrow_graph_has_every_precision(tmp_path, inner, outer):
    dtype, code = TYPES[inner]
    weight = floats(32, 32).astype(dtype)
    model = parse(
        f"""({outer}[batch, 32] x) => ({outer}[batch, 32] y) {{
            narrow = Cast<to={code}>(x)
            product = MatMul(narrow, w)
            y = Cast<to={1 if outer == "float" else code}>(product)
        }}""",
        w=weight,
    )
    ir.save(model, tmp_path / "m.onnx")
    x = floats(64, 32).astype("float16" if outer == "float16" else "float32")
    np.savez(tmp_path / "x.npz", x=x)
    conversion = Conversion(tmp_path, "source: m.onnx", "data: x.npz")
    for precision in ("fp32", "fp16", "int8"):
        lowered = conversion.lower("onnxruntime", precision)
        assert not conversion.misses(lowered, precision)
        for each in (conversion.lower("tensorrt", precision), lowered):
            graph = ir.load(conversion.stages.folder(each) / "model.onnx").graph
            assert [value.dtype.numpy() for value in (*graph.inputs, *graph.outputs)] == [x.dtype] * 2
    assert lowered.info.quantized_share == 1
    (y,) = run(ir.load(conversion.stages.folder(lowered) / "model.onnx"), x=x[:8])
    expected = x[:8].astype("float32") @ weight.astype("float32")
    assert y.dtype == x.dtype and np.linalg.norm(y - expected) < 0.03 * np.linalg.norm(expected)


def test_constants_branches_and_outputs_that_are_read_again_are_widened():
    model = parse(
        """(float16[2] x, bool c) => (float16[2] y, float16[2] z) {
            y = Add(x, w)
            z = If(c) <
                then_branch = a () => (float16[2] p) {
                    two = Constant<value = float16[1] {16384}>()
                    p = Mul(y, two)
                },
                else_branch = b () => (float16[2] q) { q = Neg(x) }
            >
        }""",
        w=np.float16([1, 2]),
    )
    widen(model)
    narrow = {
        node.op_type for node in model.graph.all_nodes() if node.outputs[0].dtype == ir.DataType.FLOAT16
    }
    assert narrow == {"Cast"}
    np.testing.assert_array_equal(
        run(model, x=np.float16([1, 1]), c=True), np.float16([[2, 3], [4, 6]]), strict=True
    )
