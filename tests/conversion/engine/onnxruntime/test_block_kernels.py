import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from pipeline.conversion.graph.passes import cleanup
from pipeline.runtime.runners.onnxruntime import Session
from tests.support.graphs import floats, ops, parse, run, specialized

TIED = """(int64[2, 3] tokens, float[5, 64] x) => (float[2, 3, 64] rows, float[5, 40] scores) {
    table = DequantizeLinear<axis=1, block_size=32>(steps, scales)
    rows = Gather(table, tokens)
    again = DequantizeLinear<axis=1, block_size=32>(steps, scales)
    head = Transpose(again)
    scores = MatMul(x, head)
}"""
GEMM = """(float[5, 64] x) => (float[5, 40] y) {{
    weight = DequantizeLinear<axis=0, block_size=32>(steps, scales)
    y = Gemm<alpha={alpha}>(x, weight, bias)
}}"""
TYPES = pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.int8])


def graph(text, dtype, shape, blocks, **more):
    limits = ml_dtypes.iinfo(dtype)
    steps = np.random.default_rng(0).integers(limits.min, limits.max + 1, shape).astype(dtype)
    scales = floats(*blocks).astype(np.float16).astype(np.float32) / -limits.min
    model = parse(text, opset=21, steps=steps, scales=scales, **more)
    cleanup.finish(model)
    return model


def assert_close_in_int8(result, expected):
    assert np.linalg.norm(result - expected) < 0.01 * np.linalg.norm(expected)


@TYPES
def test_a_table_and_its_tied_head_are_packed_once(dtype):
    model = graph(TIED, dtype, (40, 64), (40, 2))
    fused, _ = specialized(model, "onnxruntime")
    assert [ops(fused)[kind] for kind in ("GatherBlockQuantized", "MatMulNBits", "DequantizeLinear")] == [
        1,
        1,
        0,
    ]
    assert sum(value.const_value.size >= 40 * 32 for value in fused.graph.initializers.values()) == 1
    inputs = {"tokens": [[0, 39, 7], [7, 1, 2]], "x": floats(5, 64)}
    (rows, scores), (true_rows, true_scores) = run(fused, **inputs), run(model, **inputs)
    np.testing.assert_allclose(rows, true_rows, rtol=1e-3)
    assert_close_in_int8(scores, true_scores)
    optimized = Session(ir.to_proto(fused).SerializeToString())
    assert_close_in_int8(optimized(inputs)["scores"], true_scores)


@TYPES
@pytest.mark.parametrize(("alpha", "count"), [(1.0, 1), (0.5, 0)])
def test_a_gemm_keeps_its_bias_and_factor(dtype, alpha, count):
    model = graph(GEMM.format(alpha=alpha), dtype, (64, 40), (2, 40), bias=floats(40))
    fused, counts = specialized(model, "onnxruntime")
    assert counts["fuse_block_weights"] == count
    assert_close_in_int8(*run(fused, x=floats(5, 64)), *run(model, x=floats(5, 64)))
