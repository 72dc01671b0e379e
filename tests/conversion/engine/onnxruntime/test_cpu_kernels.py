"""The int8 graphs for ONNX Runtime: which kernels they reach, and that those are right on any x86."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.conversion.graph.names import MODULE_KEY
from pipeline.conversion.precision.quantize.formats import INT8
from pipeline.conversion.precision.quantize.pairs import limit_pairs, paired_scale
from pipeline.runtime.runners.onnxruntime import Session
from tests.support.precision import Subject, normal, parse, rows, weights

LOUD = np.where(np.arange(64) == 5, 12, 1).astype(np.float32)


def stem_and_block():
    """Every kind of convolution that has a kernel of its own. All weights of a sign make the largest sums."""
    shapes = [(16, 3, 5, 5), (16, 16, 3, 3), (16, 1, 3, 3), (15, 16, 1, 1), (18, 5, 3, 3), (36, 1, 3, 3)]
    return parse(
        """(float[batch,3,16,16] x) => (float[batch,128] y) {
            stem = Conv<pads=[2,2,2,2], strides=[2,2]>(x, w0)\n lit = Relu(stem)
            a = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(lit)
            dense = Conv<pads=[1,1,1,1]>(a, w1)\n b = Relu(dense)
            depthwise = Conv<group=16, pads=[1,1,1,1]>(b, w2)\n join = Add(depthwise, a)\n c = Relu(join)
            odd = Conv(c, w3)\n d = Relu(odd)\n grouped = Conv<group=3>(d, w4)\n e = Relu(grouped)
            doubled = Conv<group=18>(e, w5)\n f = Relu(doubled)
            pooled = GlobalAveragePool(f)\n flat = Flatten(pooled)\n y = Gemm<transB=1>(flat, head, bias)
        }""",
        **{
            f"w{i}": (1 + normal(*shape) / 4) / np.float32(np.prod(shape[1:]))
            for i, shape in enumerate(shapes)
        },
        head=np.abs(weights(128, 36)),
        bias=weights(128),
    ), lambda count, seed: {"x": np.abs(normal(count, 1, 1, 1, seed=seed)) + normal(count, 3, 16, 16) / 4}


def encoder(norm_first=False):
    """A transformer's layer, whose norms have one loud channel."""
    join1, join2 = ("x", "mid") if norm_first else ("a", "b")
    norm = {"gamma": LOUD, "beta": weights(64) * LOUD}
    projections = "\n".join(
        f"{n}0 = MatMul(a, w{n})\n {n}1 = Add({n}0, b{n})\n {n}2 = Reshape({n}1, heads)\n"
        f"{n} = Transpose<perm={[0, 2, 3, 1] if n == 'k' else [0, 2, 1, 3]}>({n}2)"
        for n in "qkv"
    )
    proto = parse(
        f"""(float[batch,6,64] x) => (float[batch,6,64] y) {{
            a = LayerNormalization(x, gamma, beta)\n {projections}
            scores = MatMul(q, k)\n scaled = Mul(scores, quarter)\n soft = Softmax<axis=-1>(scaled)
            mixed = MatMul(soft, v)\n moved = Transpose<perm=[0,2,1,3]>(mixed)
            merged = Reshape(moved, whole)
            out = MatMul(merged, wo)\n mid = Add(out, {join1})
            b = LayerNormalization(mid, gamma, beta)
            up = MatMul(b, wu)\n act = Gelu(up)\n down = MatMul(act, wd)\n biased = Add(down, bq)
            last = Add(biased, {join2})\n y = LayerNormalization(last, ones)
        }}""",
        **{f"w{n}": weights(64, 64, seed=i) / LOUD[:, None] for i, n in enumerate("qkvu")},
        **{f"w{n}": weights(64, 64, seed=i + 4) for i, n in enumerate("od")},
        **{f"b{n}": weights(64, seed=i) for i, n in enumerate("qkv")},
        **norm,
        ones=np.ones(64, np.float32),
        heads=np.array([0, 0, 4, 16]),
        whole=np.array([0, 0, 64]),
        quarter=0.25,
    )
    for node in proto.graph.node:
        del node.metadata_props[:]
    return proto, lambda count, seed: {"x": normal(count, 6, 64, seed=seed)}


def recurrent(direction="bidirectional"):
    ways = 2 if direction == "bidirectional" else 1
    return parse(
        f"""(float[batch,5,32] x) => (float[batch,5,{ways},64] y) {{
            by_time = Transpose<perm=[1,0,2]>(x)
            states = LSTM<hidden_size=64, direction="{direction}">(by_time, w, r, b)
            y = Transpose<perm=[2,0,1,3]>(states)
        }}""",
        w=normal(ways, 256, 32, scale=0.2),
        r=normal(ways, 256, 64, scale=0.1),
        b=normal(ways, 512, scale=0.1),
    ), lambda count, seed: {"x": normal(count, 5, 32, seed=seed)}


def lowered_for_cpu(stages, model, **options):
    proto, inputs = model
    subject = Subject(stages, proto, inputs(96, 0), **options)
    lowered = subject.lower("int8", "onnxruntime")
    assert not lowered.info.rejection
    return subject, lowered, stages.folder(lowered) / "model.onnx"


def kernels(file):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(file.parent.parent / "fused.onnx"), 3
    onnxruntime.InferenceSession(file, options)
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


def error(subject, file, inputs):
    actual, expected = (Session(graph)(inputs)["y"] for graph in (file, subject.folder / "model.onnx"))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@given(
    st.integers(1, 3), st.integers(1, 3), st.integers(1, 6), st.sampled_from([1, 2, 9]), st.integers(0, 99)
)
def test_no_two_neighbouring_weights_can_saturate(groups, outputs, inputs, positions, seed):
    weight = normal(groups, outputs, inputs, positions, seed=seed) + seed % 3 - 1
    scale = paired_scale(weight, INT8, 128)
    steps = INT8.snap(weight / scale + 0.49 * np.sign(weight))
    limit_pairs(steps, 128)
    as_read = steps.swapaxes(2, 3).reshape(groups, outputs, -1)
    is_depthwise = groups > 1 and outputs == inputs == 1
    assert is_depthwise or 255 * np.abs(as_read[..., :-1:2] + as_read[..., 1::2]).max(initial=0) < 2**15
    assert np.abs(steps - weight / scale).max() < 1.5


def test_a_convolutional_network_stays_in_integers_from_its_stem_to_its_head(stages):
    subject, lowered, file = lowered_for_cpu(stages, stem_and_block())
    found = kernels(file)
    assert lowered.info.quantized_share == 1 and not lowered.info.warnings
    assert [found.count(op) for op in ("QLinearConv", "QLinearAdd", "MatMulIntegerToFloat")] == [6, 1, 1]
    assert "NhwcMaxPool" in found and not {"Conv", "FusedConv", "Add", "Gemm"} & set(found)
    stored = [tensor for tensor in onnx.load(file).graph.initializer if len(tensor.dims) == 4]
    assert {t.data_type for t in stored if t.dims[0] > 1} == {onnx.TensorProto.INT8}
    assert [16, 4, 5, 5] in [list(tensor.dims) for tensor in stored]
    assert error(subject, file, stem_and_block()[1](16, 1)) < 0.02


@pytest.mark.parametrize(("norm_first", "multiplications"), [(True, 0), (False, 2)])
def test_norms_take_over_a_transformers_smoothing_and_its_scores_are_integers(
    stages, norm_first, multiplications
):
    model = encoder(norm_first)
    subject, lowered, file = lowered_for_cpu(stages, model)
    found = kernels(file)
    assert "thrifty smoothing" in lowered.info.style
    counts = {"QLinearConv": 3, "MatMulIntegerToFloat": 4, "Mul": multiplications, "Add": 0, "Sum": 2}
    assert {op: found.count(op) for op in counts} == counts
    assert not {"SkipLayerNormalization", "MultiHeadAttention"} & set(found)
    assert error(subject, file, model[1](16, 1)) < 0.03

    passes = ("fuse_integer_products", "fold_into_norms", "keep_residuals_out_of_norms")
    _, _, plain = lowered_for_cpu(stages, model, skip_passes=passes)
    folded, unfolded = (Session(graph)(model[1](16, 1))["y"] for graph in (file, plain))
    assert np.linalg.norm(folded - unfolded) < 0.003 * np.linalg.norm(unfolded)


def test_an_fp32_residual_is_not_fused_into_the_slow_norm(stages):
    proto, inputs = encoder()
    subject = Subject(stages, proto, inputs(8, 0))
    file = stages.folder(subject.lower("fp32", "onnxruntime")) / "model.onnx"
    assert "MultiHeadAttention" in kernels(file) and "SkipLayerNormalization" not in kernels(file)
    assert error(subject, file, inputs(4, 1)) < 1e-5


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_an_lstm_is_quantized_where_the_runtime_can(stages, direction):
    model = recurrent(direction)
    subject, lowered, file = lowered_for_cpu(stages, model)
    assert (lowered.info.quantized_share, rows(lowered)["states"]["dtype"]) == (1, "int8")
    assert rows(lowered)["states"]["op"] == "LSTM" and "DynamicQuantizeLSTM" in kernels(file)
    assert file.stat().st_size < (subject.folder / "model.onnx").stat().st_size / 3
    assert error(subject, file, model[1](16, 1)) < 0.03
    assert "LSTM has no quantized form" in subject.lower("int8", "tensorrt").info.rejection


def test_an_lstm_that_needs_its_digits_stays_in_float_or_is_not_passed_off_as_int8(stages):
    proto, inputs = recurrent()
    strict = Subject(stages, proto, inputs(96, 0), tolerance={"max_relative_error": 0.002})
    assert "min_quantized_share" in strict.lower("int8", "onnxruntime").info.rejection
    kept = Subject(stages, proto, inputs(96, 0), keep_float=("states",))
    assert "keep_float names it" in kept.lower("int8", "onnxruntime").info.rejection


def test_scales_are_found_at_run_time_where_no_one_scale_will_do(stages):
    proto = parse(
        """(float[1,64] x) => (float[1,64] y) {
            h = Gemm<transB=1>(x, w)\n y = LayerNormalization(h, ones)
        }""",
        w=weights(64, 64),
        ones=np.ones(64, np.float32),
    )
    inputs = {"x": normal(96, 1, 64) * np.logspace(-2, 2, 96, dtype=np.float32)[:, None, None]}
    subject = Subject(stages, proto, inputs, dims=())
    lowered = subject.lower("int8", "onnxruntime")
    assert "at run time" in lowered.info.style and not lowered.info.rejection
    assert error(subject, stages.folder(lowered), {"x": normal(1, 64, seed=1) * 5000}) < 0.02


@pytest.mark.parametrize("width", [32, 128])
@pytest.mark.parametrize("op", ["MatMul", "Gemm<transB=1>"])
def test_a_layer_that_runs_three_times_is_stored_once(stages, op, width):
    body = f"a = {op}(x, w)\n b = Tanh(a)\n c = {op}(b, w)\n d = Tanh(c)\n y = {op}(d, w)"
    text = f"(float[batch,{width}] x) => (float[batch,{width}] y) {{ {body} }}"
    model = parse(text, w=weights(width, width)), lambda count, seed: {"x": normal(count, width, seed=seed)}
    _, _, file = lowered_for_cpu(stages, model)
    assert sum(len(tensor.dims) == 2 for tensor in onnx.load(file).graph.initializer) == 1
    _, _, repeated = lowered_for_cpu(stages, model, skip_passes=["share_repeated_weights"])
    assert np.array_equal(*(Session(graph)(model[1](16, 1))["y"] for graph in (file, repeated)))


@pytest.mark.parametrize(("other", "is_fused"), [("block.10", True), ("block.1.up", False)])
def test_attention_keeps_float_scores_unless_its_own_module_has_a_quantized_layer(stages, other, is_fused):
    proto, inputs = encoder()
    for node in proto.graph.node:
        node.metadata_props.add(key=MODULE_KEY, value=other if node.name == "up" else "block.1")
    kept = ["block.1"] if is_fused else []
    _, _, file = lowered_for_cpu(stages, (proto, inputs), keep_float=kept)
    assert ("MultiHeadAttention" in kernels(file)) == is_fused


ON_ANOTHER_CPU = """
import sys, numpy, onnxruntime
for file in sys.argv[1:]:
    [y] = onnxruntime.InferenceSession(file).run(None, {"x": numpy.load(f"{file}.x.npy")})
    numpy.save(f"{file}.y", y)
"""


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("CI") and not (platform.machine() == "x86_64" and shutil.which("qemu-x86_64")),
    reason="needs qemu-x86_64, from the package qemu-user",
)
def test_a_cpu_without_vnni_gives_the_same_results_with_default_options(stages, tmp_path):
    """Inputs far past the calibrated range make every step 255. The last graph shows that it saturates."""
    cases = {}
    for model in (stem_and_block(), encoder(), recurrent()):
        x = model[1](4, 1)["x"]
        cases[lowered_for_cpu(stages, model)[2]] = np.concatenate([x, np.abs(x) * 100])
    unpaired = parse(
        """(float[batch,64] x) => (float[batch,16] y) {
            q = QuantizeLinear(x, one)\n sums = MatMulInteger(q, w)\n y = Cast<to=1>(sums)
        }""",
        one=1.0,
        w=np.full((64, 16), 127, np.int8),
    )
    onnx.save(unpaired, tmp_path / "unpaired.onnx")
    files = [*cases, tmp_path / "unpaired.onnx"]
    for file, x in zip(files, [*cases.values(), np.full((4, 64), 255, np.float32)], strict=True):
        np.save(f"{file}.x", x)
    command = [
        "qemu-x86_64",
        "-cpu",
        "Haswell",
        os.path.realpath(sys.executable),
        "-c",
        ON_ANOTHER_CPU,
        *files,
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, check=True, env=environment, capture_output=True)

    assert np.load(f"{files[-1]}.y.npy").max() < 0.6 * 64 * 255 * 127
    for file, x in cases.items():
        here = Session(file)({"x": x})["y"]
        assert np.linalg.norm(np.load(f"{file}.y.npy") - here) < 0.002 * np.linalg.norm(here)
