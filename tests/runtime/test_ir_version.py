import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.runtime.graph.storage import save_graph

NEGATES = "g (float[2] x) => (float[2] y) { y = Neg(x) }"
CASTS = "g (float[2] x) => (float[2] y) {{ narrow = Cast<to = {}>(x) y = Cast<to = 1>(narrow) }}"
CALLS = """g (float[2] x) => (float[2] y) { y = own.f(x) }
    <domain: "own", opset_import: ["": 13]> f (a) => (b) { b = Neg(a) }"""


def parsed(text=NEGATES, opset=13):
    header = f'<ir_version: {onnx.IR_VERSION}, opset_import: ["": {opset}, "own": 1]>'
    return ir.from_onnx_text(f"{header} {text}")


def saved_version(model, folder):
    save_graph(model, folder)
    assert model.ir_version == onnx.IR_VERSION
    return onnx.load(folder / "model.onnx").ir_version


@pytest.mark.parametrize(
    ("text", "opset", "version"),
    [
        *((NEGATES, opset, version) for opset, version in {7: 4, 13: 7, 20: 9, 22: 10, 23: 11}.items()),
        (NEGATES, 1000, onnx.IR_VERSION),
        (CALLS, 13, 8),
        (CASTS.format(onnx.TensorProto.FLOAT8E4M3FN), 13, 9),
        (CASTS.format(onnx.TensorProto.FLOAT8E8M0), 13, 12),
        ("g (int4[2] x) => (int4[2] y) { y = own.f(x) }", 13, 10),
    ],
)
def test_opsets_types_and_functions_decide(tmp_path, text, opset, version):
    assert saved_version(parsed(text, opset), tmp_path) == version


@pytest.mark.parametrize("size", [2, 4096])
def test_a_weights_type_counts_wherever_it_is_stored(tmp_path, size):
    model, dtype = parsed(), ir.DataType.FLOAT8E4M3FN
    model.graph.register_initializer(ir.Value(name="w", const_value=ir.tensor(np.zeros(size, dtype.numpy()))))
    assert saved_version(model, tmp_path) == 9


def test_a_nodes_metadata_counts_and_the_models_does_not(tmp_path):
    model = parsed()
    model.metadata_props["author"] = "someone"
    assert saved_version(model, tmp_path) == 7
    model.graph[0].metadata_props["module_path"] = "head"
    assert saved_version(model, tmp_path) == 10
