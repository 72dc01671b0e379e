import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeline.conversion.graph.passes.cleanup import clean_up
from pipeline.conversion.graph.queries import constant
from pipeline.core.errors import ModelError
from pipeline.runtime.graph.storage import GRAPH_FILE, save_graph
from tests.support.conversion import Conversion
from tests.support.graphs import floats, ops, parse, run, specialized

SCALE = np.float32(0.05)
RAMP = np.linspace(-20, 20, 4001, dtype=np.float32)
ROUND_TRIP = "(float[n] x) => (float[n] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"


def for_tensorrt(model):
    clean_up(model)
    lowered, _ = specialized(model, "tensorrt", "int8")
    onnx.checker.check_model(ir.to_proto(lowered), full_check=True)
    for node in lowered.graph:
        if node.op_type.endswith("uantizeLinear"):
            assert constant(node.inputs[2]).dtype == np.int8 and not constant(node.inputs[2]).any()
    return lowered


@settings(max_examples=30)
@given(st.integers(0, 255), st.booleans())
@example(0, False)
@example(127, False)
@example(128, True)
@example(255, False)
def test_a_range_keeps_its_ends_when_it_is_made_symmetric(offset, signed):
    zero_point = np.int8(offset - 128) if signed else np.uint8(offset)
    lowered = for_tensorrt(parse(ROUND_TRIP, s=SCALE, z=zero_point))
    low, high = -offset * SCALE, (255 - offset) * SCALE
    step = float(constant(lowered.graph[-1].inputs[1]))

    assert step == pytest.approx(SCALE if offset == 128 else max(-low, high) / 127)
    assert np.abs(run(lowered, x=RAMP)[0] - RAMP.clip(low, high)).max() <= step * 0.501
    assert offset != 128 or len(lowered.graph) == 2


def test_a_reduced_range_and_moved_integers_convert_exactly():
    text = """(float[n] x) => (float[1,n] y) {
        q = QuantizeLinear(x, s) c = Clip(q, , top) u = Unsqueeze(c, axes) y = DequantizeLinear(u, s) }"""
    model = parse(text, s=SCALE, top=np.uint8(127), axes=[0])
    expected = run(model, x=RAMP)
    np.testing.assert_array_equal(run(for_tensorrt(model), x=RAMP), expected)


def test_an_input_of_integers_keeps_its_type():
    model = parse("(uint8[n] x) => (float[n] y) { y = DequantizeLinear(x, s, z) }", s=SCALE, z=np.uint8(7))
    x = np.arange(256, dtype=np.uint8)
    np.testing.assert_allclose(run(for_tensorrt(model), x=x)[0], (np.arange(256) - 7) * SCALE, rtol=1e-6)


def quantized_linear():
    """With asymmetric weights, an int32 bias, and a ReLU that is left to the clamp."""
    text = """(float[batch,32] x) => (float[batch,16] y) {
        xq = QuantizeLinear(x, xs, xz) xd = DequantizeLinear(xq, xs, xz)
        wd = DequantizeLinear<axis = 0>(w, ws, wz) wt = Transpose(wd) bd = DequantizeLinear<axis = 0>(b, bs)
        ["/fc/Gemm"] h = Gemm(xd, wt, bd)
        yq = QuantizeLinear(h, ys) y = DequantizeLinear(yq, ys) }"""
    random = np.random.default_rng(0)
    scales = random.uniform(0.001, 0.003, 16).astype(np.float32)
    weights = {
        "w": random.integers(0, 256, (16, 32), np.uint8),
        "wz": random.integers(100, 150, 16, np.uint8),
    }
    bias = {"b": random.integers(-9000, 9000, 16, np.int32), "bs": scales * SCALE}
    return parse(text, opset=13, xs=SCALE, xz=np.uint8(90), ws=scales, ys=np.float32(0.02), **weights, **bias)


def test_an_onnx_file_with_its_own_scales_builds_an_engine(tmp_path):
    save_graph(quantized_linear(), tmp_path)
    keys = (f"source: {GRAPH_FILE}", "dims: {batch: {min: 1, opt: 4, max: 8}}")
    with pytest.raises(ModelError, match="nothing says what values x takes"):
        Conversion(tmp_path, *keys).lower("tensorrt", "int8")
    conversion = Conversion(tmp_path, *keys, "inputs: {x: {shape: [batch, 32], range: [-2, 2]}}")
    for dialect in ("onnxruntime", "tensorrt"):
        lowered = conversion.lower(dialect, "int8")
        assert conversion.misses(lowered, "int8") == []
        assert lowered.info.quantized_share == 1
    assert len(conversion.engine(lowered)) > 1000


def test_the_bias_is_float_and_the_implied_relu_is_kept():
    lowered = for_tensorrt(quantized_linear())
    gemm = next(node for node in lowered.graph if node.op_type == "Gemm")

    assert constant(gemm.inputs[2]).dtype == np.float32
    assert "Transpose" not in ops(lowered)
    assert run(lowered, x=floats(8, 32))[0].min() == 0
    np.testing.assert_allclose(
        run(lowered, x=floats(8, 32)), run(quantized_linear(), x=floats(8, 32)), atol=0.1
    )


@pytest.mark.parametrize(
    ("scale", "zero_point", "cause"),
    [
        (SCALE, np.int16(0), "is quantized to int16"),
        (np.float32([1, 2]), np.int8([0, 0]), "has an activation with a scale for each channel"),
        (np.float32(0), np.int8(0), "has the scale 0"),
    ],
)
def test_what_has_no_symmetric_int8_form_is_refused_by_the_layers_name(scale, zero_point, cause):
    text = """(float[3,2] x) => (float[3,2] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) ["/head/fc/MatMul"] y = MatMul(d, w) }"""
    with pytest.raises(ModelError, match=f"layer head.fc {cause}"):
        for_tensorrt(parse(text, opset=21, s=scale, z=zero_point, w=floats(2, 2)))
