import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.conversion.engine.dialects import get_dialect
from pipeline.conversion.precision.calibrate.calibration import calibrate
from pipeline.conversion.precision.layers import find_layers
from pipeline.conversion.precision.lowering import lower_model
from pipeline.conversion.precision.quantize.formats import FP8, INT8
from pipeline.conversion.precision.quantize.quantizer import Quantizer, Style
from pipeline.conversion.precision.quantize.scheme import Scheme
from pipeline.conversion.precision.rebatch import Rebatcher
from pipeline.conversion.precision.search.simulation import Simulator
from pipeline.core.backends import TRAITS
from pipeline.core.batches import Batch
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature, TensorSpec
from pipeline.runtime.graph.storage import save_graph
from pipeline.runtime.runners.emulation import faithful_session
from pipeline.runtime.runners.onnxruntime import Session
from tests.support.precision import (
    Subject,
    attention,
    is_dequantized,
    mlp,
    node,
    normal,
    padded_rows,
    parse,
    residual_net,
    rows,
    weights,
)  # fmt: skip


@st.composite
def layers(draw):
    """A node, the shape of its input, its input's channel axis, and its constants."""
    op = draw(st.sampled_from(["Conv", "ConvTranspose", "Gemm", "MatMul"]))
    bias = {"b": normal(12)} if op != "MatMul" and draw(st.booleans()) else {}
    call = "(x, w, b)" if bias else "(x, w)"
    if op == "MatMul":
        return op + call, (4, 5, 8), 2, {"w": weights(8, 12)}
    if op == "Gemm":
        flip, alpha, beta = (
            draw(st.booleans()),
            draw(st.sampled_from([1.0, 0.5])),
            draw(st.sampled_from([1.0, 2.0])),
        )
        w = weights(12, 8) if flip else weights(8, 12)
        return f"Gemm<transB={int(flip)}, alpha={alpha}, beta={beta}>{call}", (4, 8), 1, {"w": w, **bias}
    rank, groups, kernel = draw(st.integers(1, 3)), draw(st.sampled_from([1, 4])), draw(st.integers(1, 3))
    w = weights(*((12, 8 // groups) if op == "Conv" else (8, 12 // groups)), *[kernel] * rank)
    attributes = f"group={groups}, strides={[draw(st.integers(1, 2))] * rank}"
    return f"{op}<{attributes}>{call}", (4, 8, *[5] * rank), 1, {"w": w, **bias}


@settings(max_examples=80)
@given(
    layers(),
    st.builds(Style, st.just("max"), st.booleans(), st.sampled_from([0, 0.6])),
    st.sampled_from([("tensorrt", INT8), ("tensorrt", FP8), ("onnxruntime", INT8), ("vulkan", INT8)]),
)
def test_every_layer_in_every_style_passes_the_lint_and_computes_what_was_simulated(
    tmp_path_factory, case, style, form
):
    (call, shape, axis, constants), (dialect, number_format) = case, form
    x = normal(*shape) + 0.5
    np.moveaxis(x, axis, 0)[3] *= 20
    text = f"(float{list(shape)} x) => (float[{','.join('?' * len(shape))}] y) {{ y = {call} }}"
    proto = parse(text, **constants)
    model = ir.from_proto(proto)
    statistics = calibrate(
        model, [Batch("", {"x": x}, 4, 4)], Rebatcher(Signature((TensorSpec("x", "float32", shape),)))
    )
    (layer,) = found = find_layers(model.graph)
    numbers = Quantizer(found, statistics, number_format, 100, TRAITS[dialect].kernels).quantize(layer, style)
    simulator = Simulator(model, found, number_format, 1)
    simulated = simulator.finish(simulator.start([{"x": x}]), {layer: numbers})[0]["y"]

    scheme = Scheme(number_format, {layer.name: numbers})
    lowered = lower_model(model, get_dialect(dialect), number_format.name, statistics.ranges, scheme).lowered
    folder = tmp_path_factory.mktemp("layer")
    save_graph(model, folder)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert dialect != "tensorrt" or get_dialect(dialect).lint(folder) == []
    assert lowered.quantized_share == 1
    exact, written = (
        Session(proto.SerializeToString())({"x": x})["y"],
        faithful_session(folder, folder)({"x": x})["y"],
    )
    noise = np.linalg.norm(simulated - exact)
    assert 0 < noise < (0.04 if number_format is INT8 else 0.08) * np.linalg.norm(exact)
    if dialect == "tensorrt":  # fp16 tips some roundings the other way
        assert np.linalg.norm(written - exact) < 1.3 * noise
    else:
        assert np.linalg.norm(written - simulated) < 0.05 * noise


def test_convolutions_have_quantized_inputs_and_skips_and_float_outputs_and_biases(stages):
    subject = Subject(stages, residual_net(), {"x": normal(30, 16, 8, 8)})
    for precision in ("int8", "fp8"):
        lowered = subject.lower(precision)
        graph = subject.graph(lowered)
        first, last = node(graph, "Conv", "conv1"), node(graph, "Conv", "conv2")
        assert [is_dequantized(value) for value in first.inputs] == [True, True, False]
        assert first.outputs[0].dtype == ir.DataType.FLOAT16
        assert list(node(graph, "Add", "join").inputs) == [last.outputs[0], first.inputs[0]]
        assert first.inputs[1].producer().inputs[0].const_value.dtype.bitwidth == 8
        assert not subject.missed(lowered, precision)
        assert subject.build(lowered)


def test_attention_masks_and_residual_adds_stay_in_float(stages):
    subject = Subject(stages, attention(-np.inf), padded_rows(40))
    lowered = subject.lower("int8")
    graph = subject.graph(lowered)
    readers = {n.name for n in graph if any(is_dequantized(value) for value in n.inputs if value)}
    assert readers == {"q/MatMul", "k/MatMul", "v/MatMul", "out/MatMul"}
    assert sum(n.op_type == "QuantizeLinear" for n in graph) == 2
    assert subject.build(lowered)


def test_the_cpu_form_becomes_integer_kernels_that_do_not_saturate(stages, tmp_path):
    subject = Subject(stages, residual_net(), {"x": normal(30, 16, 8, 8)})
    folder = stages.folder(subject.lower("int8", "onnxruntime"))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    fused = onnxruntime.InferenceSession(folder / "model.onnx", options)
    ops = [n.op_type for n in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert (ops.count("QLinearConv"), ops.count("QLinearAdd")) == (3, 1)
    x = {"x": normal(8, 16, 8, 8, seed=1)}
    expected = faithful_session(folder, tmp_path)(x)["y"]
    assert np.linalg.norm(fused.run(None, x)[0] - expected) < 0.002 * np.linalg.norm(expected)


@pytest.mark.parametrize("dialect", ["tensorrt", "onnxruntime"])
def test_an_all_zero_filter_and_an_all_zero_layer_are_safe(stages, dialect):
    dead = weights(32, 32)
    dead[5] = 0
    subject = Subject(stages, mlp(w0=np.zeros((32, 32), np.float32), w1=dead), {"h0": normal(40, 32)})
    lowered = subject.lower("int8", dialect)
    assert (lowered.info.quantized_share, lowered.info.lint) == (1, [])
    assert not subject.missed(lowered, "int8")


def test_shared_weights_serve_both_axes_and_a_table(stages):
    proto = parse(
        """(int64[batch,4] ids) => (float[batch,4,48] y) {
            embedded = Gather(table, ids)\n once = MatMul(embedded, w)\n twice = MatMul(once, w)
            flipped = Transpose(w)\n back = MatMul(twice, flipped)
            head = Transpose(table)\n y = MatMul(back, head)
        }""",
        table=normal(48, 32),
        w=weights(32, 32),
    )
    subject = Subject(stages, proto, {"ids": np.random.default_rng(0).integers(0, 48, (60, 4))})
    lowered = subject.lower("int8")
    assert [row.dtype for row in lowered.info.layers] == ["int8"] * 4
    assert not subject.missed(lowered, "int8")
    assert subject.build(lowered)


def test_narrow_layers_stay_in_float_only_while_they_are_a_small_part(stages):
    text = "(float[batch,4,{0}] x) => (float[batch,4,2] y) {{ body = MatMul(x, w)\n y = MatMul(body, v) }}"
    wide = Subject(
        stages, parse(text.format(64), w=weights(64, 64), v=weights(64, 2)), {"x": normal(40, 4, 64)}
    )
    lowered = wide.lower("int8")
    assert "under 16" in rows(lowered)["y"]["reason"]
    assert lowered.info.quantized_share == pytest.approx(64 / 66)
    small = Subject(stages, parse(text.format(8), w=weights(8, 8), v=weights(8, 2)), {"x": normal(40, 4, 8)})
    assert small.lower("int8").info.quantized_share == 1


def test_work_that_cannot_be_quantized_counts_against_the_share(stages):
    proto = parse(
        """(float[5,batch,16] x) => (float[5,1,batch,16] y) {
            states = GRU<hidden_size=16>(x, w, r)\n y = MatMul(states, v)
        }""",
        w=weights(1, 48, 16),
        r=weights(1, 48, 16, seed=1),
        v=weights(16, 16),
    )
    lowered = Subject(stages, proto, {"x": normal(40, 5, 16)}).lower("int8")
    assert lowered.info.quantized_share == pytest.approx(1 / 7)
    assert rows(lowered)["states"]["reason"] == "GRU has no quantized form"


def test_a_quantized_source_keeps_its_scales_and_needs_no_calibration(stages):
    proto = parse(
        """(float[batch,32] x) => (float[batch,32] y) {
            q = QuantizeLinear(x, step, zero)\n d = DequantizeLinear(q, step, zero)
            w = DequantizeLinear(stored, unit, zero)\n y = MatMul(d, w)
        }""",
        step=0.0321,
        unit=0.0123,
        zero=np.int8(0),
        stored=(normal(32, 32) * 20).astype(np.int8),
    )
    subject = Subject(stages, proto, None, {"x": normal(40, 32)})
    lowered = subject.lower("int8")
    scales = {
        float(n.inputs[1].const_value.numpy().flat[0])
        for n in subject.graph(lowered)
        if "Linear" in n.op_type
    }
    assert sorted(scales) == pytest.approx([0.0123, 0.0321])
    assert (lowered.info.quantized_share, lowered.info.calibration_samples) == (1, 0)
    with pytest.raises(ModelError, match="already quantized"):
        subject.lower("fp32")


@pytest.mark.parametrize("equation", ["btd,dk->btk", "...d, dk -> ...k"])
def test_a_mostly_float_graph_says_so(stages, equation):
    proto = parse(
        f"""(float[batch,4,48] x) => (float[batch,4,16] y) {{
            mixed = Einsum<equation="{equation}">(x, w)\n y = MatMul(mixed, v)
        }}""",
        w=weights(48, 16),
        v=weights(16, 16),
    )
    lowered = Subject(stages, proto, {"x": normal(40, 4, 48)}).lower("int8")
    assert lowered.info.quantized_share == pytest.approx(1 / 4)
    assert rows(lowered)["mixed"]["reason"] == "Einsum has no quantized form"
    assert "Only 25.0% of the work is in int8" in lowered.info.warnings[0]


def test_no_share_is_claimed_where_a_branch_holds_layers(stages):
    proto = parse(
        """(float[batch,32] x) => (float[batch,32] y) {
            h = MatMul(x, w0)\n top = ReduceMax<keepdims=0>(h)\n up = Greater(top, zero)
            y = If(up) <then_branch = a () => (float[batch,32] p) { p = MatMul(h, w1) },
                        else_branch = b () => (float[batch,32] q) { q = Neg(h) }>
        }""",
        w0=weights(32, 32),
        w1=weights(32, 32, seed=1),
        zero=-100.0,
    )
    info = Subject(stages, proto, {"x": normal(40, 32)}).lower("int8", "onnxruntime").info
    assert info.quantized_share is None
    assert "an If or a Loop holds 1 of the layers" in info.warnings[0]
