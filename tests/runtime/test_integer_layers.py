"""The emulation of int8 layers gives what exact arithmetic gives, on any CPU."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.runtime.runners import integer_layers
from pipeline.runtime.runners.emulation import faithful_session
from tests.support.backend_graphs import graph

# Each layer with the shapes of its input and its weight, and the weight's axis of output channels.
LAYERS = {
    "matmul": ("MatMul(xd, wd)", (2, 3, 64), (64, 8), 1),
    "gemm": ("Gemm(xd, wd, b)", (3, 64), (64, 8), 1),
    "transposed gemm": ("Gemm<transB=1>(xd, wd, b)", (3, 64), (8, 64), 0),
    "conv": (
        "Conv<pads=[1,2,0,1], strides=[2,1], dilations=[1,2]>(xd, wd, b)",
        (2, 8, 6, 7),
        (8, 8, 3, 3),
        0,
    ),
    "conv1d": ("Conv<pads=[1,1]>(xd, wd)", (2, 16, 9), (8, 16, 3), 0),
}


def quantized(layer, x_shape, w_shape, axis, scale=2.0**-6, zero_point=0):
    """With scales that are powers of two, float arithmetic is exact too. The values reach both ends."""
    random = np.random.default_rng(0)
    model = graph(
        f"""g (float{list(x_shape)} x) => (float y) {{
            h = Cast<to=10>(x)
            xq = QuantizeLinear(h, s, z)
            xd = DequantizeLinear(xq, s, z)
            wd = DequantizeLinear<axis={axis}>(w, ws, wz)
            out = {layer}
            y = Cast<to=1>(out)
        }}""",
        s=np.float16(scale),
        z=np.int8(zero_point),
        w=random.choice([-128, -127, 3, 127], w_shape).astype(np.int8),
        ws=(2.0 ** -random.integers(4, 8, w_shape[axis])).astype(np.float16),
        wz=np.zeros(w_shape[axis], np.int8),
        b=random.integers(-4, 4, 8).astype(np.float16),
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    x = random.choice([-200, -3.4, 0, 127, 200], x_shape).astype(np.float32) * np.float32(scale)
    return onnx.shape_inference.infer_shapes(model), {"x": x}


def emulated(model, inputs, folder):
    onnx.save(model, folder / "model.onnx")
    y = faithful_session(folder, folder)(inputs)["y"]
    ops = {node.op_type for node in ir.load(folder / "emulated/model.onnx").graph}
    return y, bool(ops & {"ConvInteger", "MatMulInteger"})


def in_floats(model, inputs, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.runtime.runners.emulation.sum_in_integers", lambda model: None)
        return emulated(model, inputs, folder)[0]


@pytest.mark.parametrize("is_unsigned", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_integer_sums_equal_exact_float_sums(name, is_unsigned, tmp_path, monkeypatch):
    if is_unsigned:
        monkeypatch.setattr(integer_layers, "_mixed_signs_are_exact", lambda **_: False)
    subject = quantized(*LAYERS[name])
    y, used_integers = emulated(*subject, tmp_path)
    assert used_integers and np.isfinite(y).all() and y.std() > 1
    np.testing.assert_array_equal(y, in_floats(*subject, tmp_path))


def test_a_sum_still_overflows_the_layers_type(tmp_path):
    y, used_integers = emulated(*quantized(*LAYERS["matmul"], scale=64), tmp_path)
    assert used_integers and np.isinf(y).any()


@pytest.mark.parametrize(
    "subject",
    [
        quantized(*LAYERS["matmul"], zero_point=3),
        quantized(*LAYERS["matmul"], scale=1024),
        quantized("MatMul(xd, wd)", (3, 8), (8, 8), 0),
        quantized("Gemm<alpha=0.5>(xd, wd, b)", (3, 64), (64, 8), 1),
        quantized("Gemm<transA=1>(xd, wd, b)", (8, 8), (8, 8), 1),
        quantized("Conv<group=2>(xd, wd)", (1, 8, 4), (8, 4, 3), 0),
        quantized("MatMul(xd, wd)", (1, 1 << 17), (1 << 17, 2), 1),
    ],
    ids=["offset", "overflowing input", "scales by row", "alpha", "transposed input", "groups", "long sums"],
)
def test_other_forms_stay_in_floats(subject, tmp_path):
    assert not emulated(*subject, tmp_path)[1]


def test_only_the_rows_that_are_read_are_dequantized(tmp_path):
    random = np.random.default_rng(0)
    steps, scales = random.integers(-128, 128, (50, 8), np.int8), random.random(50).astype(np.float16)
    text = """g (int64[2, 2] ids) => (float[2, 2, 8] y) {
        table = DequantizeLinear<axis=0>(w, ws, wz)
        rows = Gather(table, ids)
        y = Cast<to=1>(rows)
    }"""
    model = onnx.shape_inference.infer_shapes(graph(text, w=steps, ws=scales, wz=np.zeros(50, np.int8)))
    ids = np.array([[3, -1], [0, 3]])
    y, _ = emulated(model, {"ids": ids}, tmp_path)
    np.testing.assert_array_equal(y, (steps * scales[:, None])[ids])
    assert "DequantizeLinear" not in {n.op_type for n in ir.load(tmp_path / "emulated/model.onnx").graph}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_the_sums_are_the_same_on_a_cpu_without_vnni(tmp_path):
    script = """
import pathlib, sys, numpy as np
from pipeline.runtime.runners.emulation import faithful_session
for folder in map(pathlib.Path, sys.argv[1:]):
    y = faithful_session(folder, folder)({"x": np.load(folder / "x.npy")})["y"]
    np.testing.assert_array_equal(y, np.load(folder / "y.npy"))
"""
    folders = [tmp_path / name for name in ("matmul", "conv")]
    for folder in folders:
        folder.mkdir()
        model, inputs = quantized(*LAYERS[folder.name])
        np.save(folder / "x.npy", inputs["x"])
        np.save(folder / "y.npy", in_floats(model, inputs, folder))
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script, *folders], check=True)
