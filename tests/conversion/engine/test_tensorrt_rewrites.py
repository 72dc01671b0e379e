"""Each graph is one that the real builder refuses as it is. Rewritten, it builds and computes the same."""

import numpy as np
import onnx_ir as ir
import pytest

from pipeline.conversion.engine import builders
from pipeline.conversion.engine.steps import builder_refusal
from pipeline.conversion.engine.tensorrt.lint import lint
from pipeline.conversion.graph.passes.cleanup import clean_up, finish
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange
from pipeline.runtime.runners.emulation import session_as_written
from pipeline.runtime.runners.onnxruntime import Session
from pipeline.zoo.schema import Target
from tests.support.backend_graphs import request_for
from tests.support.graphs import copy, floats, ops, parse, run, specialized

PROFILES = ({"n": DimRange(6, 9, 40), "e": DimRange(1, 20, 5000)},)
IMAGE = "float[2,4,n,7] x"


def ints(*values):
    return np.array(values, np.int64)


def case(inputs, body, outputs="y", **constants):
    model = parse(f"({inputs}) => ({outputs}) {{ {body} }}", **constants)
    finish(model)
    return model


def each(template, *forms):
    """One output for each form, so that they share a build."""
    body = "\n".join(f"y{index} = {template.replace('@', form)}" for index, form in enumerate(forms))
    return body, ", ".join(f"y{index}" for index in range(len(forms)))


REDUCTIONS = [f'reduction="{name}"' for name in ("add", "mul", "max", "min")]
MAPPING = "coordinate_transformation_mode"
# fmt: off
CASES = {
    "rows": case("float[n,3] x, int64[e,1] i, float[e,3] u", *each("ScatterND<@>(x, i, u)", *REDUCTIONS)),
    "cells": case("float[n,6,2] x, int64[e,2,2] i, float[e,2,2] u",
        'y = ScatterND<reduction="add">(x, i, u)'),
    "elements": case("float[3,n,4] x, int64[2,e,3] i, float[2,e,3] u",
        'y = ScatterElements<axis=-2, reduction="add">(x, i, u)'),
    "counts": case("int64[n] x, int64[e] i", 'y = ScatterElements<reduction="add">(x, i, i)'),
    "antialias to a size": case(IMAGE, *each("Resize<antialias=1, @>(x, , , s)", 'mode="linear"',
        'mode="cubic"', 'mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5',
        f'mode="linear", exclude_outside=1, {MAPPING}="align_corners"'), s=ints(2, 4, 4, 11)),
    "antialias by a factor": case(IMAGE, 'y = Resize<antialias=1, mode="linear", axes=[2,3]>(x, , s)',
        s=np.float32([0.4, 0.6])),
    "deformed": case("float[2,4,9,7] x, float[2,24,5,5] o, float[2,12,5,5] m",
        "y = DeformConv<group=2, offset_group=2, strides=[2,1], dilations=[1,2], pads=[1,0,1,0]>(x,w,o,b,m)",
        w=floats(6, 2, 3, 2), b=floats(6)),
    "regions": case(IMAGE, *each(
        "RoiAlign<output_height=3, output_width=2, @>(x, far, own)", "spatial_scale=0.5, sampling_ratio=2",
        f'{MAPPING}="output_half_pixel"', "spatial_scale=0.7"), own=ints(*[0, 1] * 20),
        far=(np.sort(floats(40, 2, 2), 1).reshape(40, 4) * 9 + 4)),
    "affine grid": case("float[2,2,3] t", *each("AffineGrid<align_corners=@>(t, s)", "0", "1"),
        s=ints(2, 1, 4, 5)),
    "dilated pool": case(IMAGE, *each("MaxPool<kernel_shape=[2,3], dilations=[2,1], @>(x)",
        "pads=[1,1,1,1]", "strides=[3,2], ceil_mode=1, pads=[1,0,1,0]")),
    "pool with indices": case(IMAGE,
        "r = Round(x)\n y, z = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0]>(r)", "y, z"),
    "fold": case("float[n,12,20] x",
        "y = Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,1,0]>(x, s, b)", s=ints(8, 7), b=ints(3, 2)),
    "fourier": case("float[3,n,2] x, float[3,n,1] r", *each("DFT@", "(x)", "<inverse=1>(x, l)",
        "<onesided=1>(r)", "(r, , a)", "<onesided=1, inverse=1>(x)"), l=np.int64(8), a=np.int64(0)),
    "sequences": case("float[n,4] x", """h = Shape<end=1>(x)\n r = Sub(h, one)\n s = Concat<axis=0>(one, r)
        a = SplitToSequence(x, s)\n b = SplitToSequence(x, four)\n c = SplitToSequence<keepdims=0>(x)
        y = SequenceAt(a, second)\n z = SequenceAt(b, last)\n w = SequenceAt(c, second)
        v = SequenceAt(a, last)""", "float[?,4] y, float[?,4] z, float[4] w, float[?,4] v",
        one=ints(1), four=np.int64(4), second=np.int64(1), last=np.int64(-1)),
    "bytes": case("uint8[n,4] x", """t = Transpose(x)\n s = Mul(t, k)\n y = Sub(s, t)\n m = BitwiseNot(y)
        c = Cast<to=3>(m)\n d = Add(c, j)\n z = Cast<to=1>(d)""", "y, z", k=np.uint8(7), j=np.int8(100)),
    "bits": case("int64[n,4] a, int64[4] b",
        *each("Bitwise@", "And(a, b)", "Or(a, b)", "Xor(a, b)", "Not(a)")),
    "any and all": case("bool[n,2] x", *each("Reduce@(x, a)", "Max", "Min"), a=ints(1)),
    "integers": case("int32[2,n,4] i", "r = Relu(i)\n y = MatMul(r, w)\n z = MatMul(i, v)", "y, z",
        w=np.arange(12, dtype=np.int32).reshape(4, 3), v=np.arange(4, dtype=np.int32)),
    "capitals": case("float[n,4] x", 'y = Einsum<equation="aB,Cb->BCa">(x, x)'),
}
# fmt: on


def made_up(model, **sizes):
    random = np.random.default_rng(0)

    def array(value):
        shape, dtype = [sizes.get(str(size), size) for size in value.shape], value.dtype.numpy()
        if value.name == "i":
            return random.integers(-6, 6, shape).astype(dtype)
        if value.dtype.is_integer():
            return random.integers(value.dtype.min, value.dtype.max, shape, dtype, endpoint=True)
        values = random.standard_normal(shape)
        return values > 0 if dtype.kind == "b" else values.astype(dtype)

    return {value.name: array(value) for value in model.graph.inputs}


def lowered(model):
    clean_up(model := copy(model))
    return specialized(model, "tensorrt")[0]


def build(model, folder):
    builders.build("tensorrt-rtx", request_for(ir.to_proto(model), folder, PROFILES, compute_capability=89))


def refusal(model):
    return builder_refusal(lint(model), Target(backend="tensorrt-rtx"), 89)


@pytest.mark.parametrize("name", CASES)
def test_what_the_builder_lacks_is_written_with_what_it_has(name, tmp_path):
    source, result = CASES[name], lowered(CASES[name])
    for sizes in ({"n": 6, "e": 1}, {"n": 9, "e": 70}, {"n": 16, "e": 31}):
        inputs = made_up(source, **sizes)
        for actual, expected in zip(run(result, **inputs), run(source, **inputs), strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)
    assert refusal(result) is None
    build(result, tmp_path)
    assert refusal(source)
    with pytest.raises(ModelError):
        build(source, tmp_path)


def test_a_scatter_keeps_infinity_to_its_own_row_and_takes_no_updates():
    model, x = lowered(CASES["rows"]), np.ones((6, 3), np.float32)
    added = run(model, x=x, i=ints(2, 4, 2)[:, None], u=np.float32([[np.inf], [1], [1]]).repeat(3, 1))[0]
    assert added[:, 0].tolist() == [1, 1, np.inf, 1, 2, 1]
    for result in run(model, x=x, i=np.zeros((0, 1), np.int64), u=x[:0]):
        np.testing.assert_array_equal(result, x)


def test_threads_lose_no_update_to_a_repeated_index(tmp_path):
    model = case("float[n,64] x, int64[e,1] i, float[e,64] u", 'y = ScatterND<reduction="add">(x, i, u)')
    inputs = {"x": np.zeros((2, 64), "f"), "i": np.zeros((50_000, 1), int), "u": np.ones((50_000, 64), "f")}
    clean_up(cleaned := copy(model))
    assert "ScatterND" not in ops(cleaned)
    sessions = [Session(ir.to_proto(graph).SerializeToString(), 4) for graph in (cleaned, lowered(model))]
    for session in (*sessions, session_as_written(model, tmp_path, 4)):
        assert (session(inputs)["y"] == [[50_000], [0]]).all()


def test_float64_is_checked_as_the_fp32_that_the_engine_computes_in():
    body = "d = Cast<to=11>(x)\n s = Add(d, big)\n t = Sub(s, big)\n y = Cast<to=1>(t)"
    model, x = case("float[2] x", body, big=np.float64(1e9)), np.ones(2, np.float32)
    assert run(model, x=x)[0].tolist() == [1, 1]
    assert run(lowered(model), x=x)[0].tolist() == [0, 0]
