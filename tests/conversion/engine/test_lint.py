import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.conversion.engine import builders
from pipeline.conversion.engine.request import BuildRequest
from pipeline.conversion.engine.steps import builder_refusal
from pipeline.conversion.engine.tensorrt.lint import lint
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


def ints(*values):
    return np.array(values, np.int64)


def top(k):
    body = "r = Reshape(x, s)\n y, i = TopK(r, k)"
    return graph(body, result="float[?,?]", s=ints(2, -1), k=ints(k))


def resized(attributes, batch=2, channels=16):
    sizes = ints(batch, channels, 20, 20)
    return graph(f"y = Resize<{attributes}>(x, , , s)", s=sizes)


def counted(body):
    return graph(f"{body}\n y = Range(zero, n, one)", result="int64[?]", zero=np.int64(0), one=np.int64(1))


def loop(name, addend):
    kind = f"float{list(SHAPE)}"
    return f"""{name} = Loop(times, go, x)
        <body = step (int64 i, bool on, {kind} old) => (bool still, {kind} new)
        {{ still = Identity(on)\n new = Add(old, {addend}) }}>\n"""


REFUSED = {
    "zero point that is not zero": quantized(zero=np.int8(3)),
    "is for int32": quantized(bias="whole"),
    "not finite and above zero": quantized(step=0.0),
    "Det node 'y' in module 'y'": graph("y = Det(x)", result="float[?,?]"),
    "NonZero": graph("y = NonZero(x)", result="int64[?,?]"),
    "integer operator": graph("q = Cast<to=3>(x)\n y = MatMulInteger(q, q)", result="int32[?,?,?,?]"),
    "sorts out 3,841 values": top(3841),
    "RoiAlign": graph("y = RoiAlign(x, boxes, images)", boxes=normal(1, 4), images=ints(0)),
    "NonMaxSuppression": graph(
        "b = Reshape(x, boxes)\n s = Transpose<perm=[0,2,1]>(b)\n y = NonMaxSuppression(b, s, most)",
        result="int64[?,3]",
        boxes=ints(1, -1, 4),
        most=ints(5),
    ),
    "Unique": graph("y = Unique(x)", result="float[?]"),
    "Compress": graph("y = Compress<axis=0>(x, keep)", keep=np.array([True, False])),
    "is dilated": graph("y = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(x)"),
    "other than 1 and 2": graph("y = LpPool<kernel_shape=[2,2], p=3>(x)"),
    "several outputs": graph("y, mean = LayerNormalization(x, w)", w=normal(16)),
    "training mode": graph("y = Dropout(x, p, on)", p=np.float32(0.5), on=np.array(True)),
    "half_pixel_symmetric": resized('mode="linear", coordinate_transformation_mode="half_pixel_symmetric"'),
    "aspect ratio": resized('keep_aspect_ratio_policy="not_larger"'),
    "more than the last 3 axes": resized('mode="linear"', 4, 16),
    "more than 8 axes": graph(
        "r = Reshape(x, s)\n y = ReduceSum<keepdims=0>(r)", result="float", s=ints(*[2] * 8, -1)
    ),
    "computes in uint32": graph("u = Cast<to=12>(x)\n y = Cast<to=1>(u)"),
    "computes in uint8": graph("u = Cast<to=2>(x)\n y = Cast<to=1>(u)"),
    "is in int8": graph("q = Cast<to=3>(x)\n s = Add(q, k)\n y = Cast<to=1>(s)", k=np.int8(3)),
    "'y' is float64": graph("y = Cast<to=11>(x)", result="double[?,?,?,?]"),
    "the values of 'x' decide": counted("m = ReduceMax<keepdims=0>(x)\n n = Cast<to=7>(m)"),
    "an earlier Loop": graph(loop("z", "x") + loop("y", "z"), times=np.int64(2), go=np.array(True)),
}
# The nearest that can be built.
TAKEN = [
    quantized(),
    top(3840),
    graph("y = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(x)"),
    graph("y = LpPool<kernel_shape=[2,2], p=1>(x)"),
    resized('mode="linear"', 2, 32),
    resized('mode="nearest"', 4, 32),
    graph("y = Cast<to=2>(x)", result="uint8[?,?,?,?]"),
    graph("d = Cast<to=11>(x)\n y = Cast<to=1>(d)"),
    counted("n = Size(x)"),
    counted("s = Size(x)\n like = Cast<to=7>(x)\n n = CastLike(s, like)"),
    graph(loop("z", "x") + loop("w", "x") + "y = Add(z, w)", times=np.int64(2), go=np.array(True)),
]


@pytest.mark.parametrize("finding", REFUSED)
def test_the_real_builder_refuses_what_the_lint_refuses(finding, tmp_path):
    assert finding in refusal(REFUSED[finding])
    with pytest.raises(ModelError):
        build(REFUSED[finding], tmp_path)


@pytest.mark.parametrize("proto", TAKEN)
def test_the_lint_takes_what_the_real_builder_takes(proto, tmp_path):
    assert refusal(proto) is None
    build(proto, tmp_path)


def test_the_remedy_is_one_for_that_refusal():
    assert "Use `backend: tensorrt`" in refusal(REFUSED["RoiAlign"])
    assert refusal(REFUSED["RoiAlign"], "tensorrt") is None
    assert "backend: tensorrt" not in refusal(REFUSED["Unique"])
    assert "Use an `onnxruntime` target" in refusal(REFUSED["Unique"])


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
