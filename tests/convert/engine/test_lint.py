import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.convert.engine import builders
from pipeline.convert.engine.request import BuildRequest
from pipeline.convert.engine.steps import builder_refusal
from pipeline.convert.engine.tensorrt.lint import lint
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature, TensorSpec
from pipeline.zoo.schema import Target
from tests.support.precision import normal, parse

SHAPE = (2, 16, 16, 16)


def graph(body, opset=20, result="float[?,?,?,?]", **constants):
    return parse(f"(float{list(SHAPE)} x) => ({result} y) {{ {body} }}", opset, **constants)


def quantized(axis=0, bias="b", **changed):
    constants = {
        "step": 0.1, "zero": np.int8(0), "stored": np.ones((16, 16, 1, 1), np.int8), "b": normal(16),
        "scales": np.full(16, 0.1, np.float32), "zeros": np.zeros(16, np.int8), "b32": np.ones(16, np.int32),
    }  # fmt: skip
    body = f"""q = QuantizeLinear(x, step, zero)\n d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis={axis}>(stored, scales, zeros)
        {"whole = DequantizeLinear<axis=0>(b32, scales)" if bias == "whole" else ""}
        y = Conv(d, w, {bias})"""
    return graph(body, **constants | changed)


def build(proto, folder, compute_capability=89):
    onnx.save(proto, folder / "model.onnx")
    signature = Signature((TensorSpec("x", "float32", SHAPE),))
    builders.build("tensorrt-rtx", BuildRequest(folder / "model.onnx", signature, folder, compute_capability))


def refusal(proto, backend="tensorrt-rtx", compute_capability=89, **target):
    lowered = lint(ir.from_proto(proto))
    return builder_refusal(lowered, Target(backend=backend, **target), compute_capability)


REFUSED = {
    "zero point that is not zero": quantized(zero=np.int8(3)),
    "is for int32": quantized(bias="whole"),
    "not finite and above zero": quantized(step=0.0),
    "Det node 'y' in module 'y'": graph("y = Det(x)", result="float[?,?]"),
    "NonZero": graph("y = NonZero(x)", result="int64[?,?]"),
    "integer operator": graph("q = Cast<to=3>(x)\n y = MatMulInteger(q, q)", result="int32[?,?,?,?]"),
}


@pytest.mark.parametrize("finding", REFUSED)
def test_the_real_builder_refuses_what_the_lint_refuses(finding, tmp_path):
    assert finding in refusal(REFUSED[finding])
    with pytest.raises(ModelError):
        build(REFUSED[finding], tmp_path)


def test_the_graph_that_those_are_made_from_is_taken_by_both(tmp_path):
    assert refusal(quantized()) is None
    build(quantized(), tmp_path)


def test_fp32_attention_is_refused_before_it_can_crash_the_builder():
    assert "Attention only in fp16" in refusal(graph("y = Attention(x, x, x)", 23))


def test_what_tensorrts_manual_rules_out_is_refused():
    assert "is for uint8" in refusal(quantized(zero=np.uint8(0)))
    assert "on axis 0" in refusal(quantized(axis=1))
    per_channel = quantized(step=np.full(16, 0.1, np.float32), zero=np.zeros(16, np.int8))
    assert "an activation takes one scale" in refusal(per_channel)


def test_a_rule_holds_only_for_the_builds_that_enforce_it(tmp_path):
    assert refusal(REFUSED["NonZero"], "tensorrt") is None
    product = graph("y = MatMul(x, w)", w=normal(16, 16))
    assert refusal(product) is None
    assert "sm75" in refusal(product, compute_capability=75)
    with pytest.raises(ModelError):
        build(product, tmp_path, 75)
    product.graph.node[0].domain = "com.example"
    assert "takes a plugin" in refusal(product)
    assert refusal(product, builder={"plugins": ["example.so"]}) is None
