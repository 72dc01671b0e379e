import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.runtime.runners.emulation import faithful_session
from pipeline.runtime.runners.onnxruntime import Session
from tests.support.precision import Subject, attention, mlp, node, normal, padded_rows, parse, rows, weights

FP16, FP32 = ir.DataType.FLOAT16, ir.DataType.FLOAT
LOWEST = np.finfo(np.float32).min


def feed_forward():
    return parse(
        """(float[batch,32] x) => (float[batch,32] y) {
            first = MatMul(x, w0)
            up = MatMul(first, w1)
            hidden = Relu(up)
            down = MatMul(hidden, w2)
            norm = LayerNormalization(down, gamma)
            y = MatMul(norm, w0)
        }""",
        w0=weights(32, 32),
        w1=weights(32, 64) * 1000,
        w2=weights(64, 32) / 1000,
        gamma=np.ones(32, np.float32),
    )


def with_one_loud_sample(seed):
    x = normal(40, 32, seed=seed)
    x[17] *= 100
    return {"x": x}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_weights_and_tables_are_narrow_and_the_interface_is_not(stages, precision):
    proto = parse(
        "(int64[batch,4] ids) => (float[batch,4,32] y) { rows = Gather(table, ids)\n y = MatMul(rows, w) }",
        table=normal(500, 32),
        w=weights(32, 32),
    )
    subject = Subject(stages, proto, {"ids": np.arange(160).reshape(40, 4)})
    lowered = subject.lower(precision)
    graph = subject.graph(lowered)
    assert {value.dtype.bitwidth for value in graph.initializers.values()} == {16}
    assert [(v.name, v.dtype) for v in (*graph.inputs, *graph.outputs)] == [
        ("ids", ir.DataType.INT64),
        ("y", FP32),
    ]
    assert rows(lowered)["y"]["dtype"] == precision
    assert 1e-4 < subject.metrics(lowered).outputs["y"].relative_error < 1e-2
    assert subject.build(lowered)


def test_a_block_that_passes_65504_on_one_sample_stays_in_fp32(stages):
    subject = Subject(stages, feed_forward(), with_one_loud_sample(0), with_one_loud_sample(1))
    lowered = subject.lower("fp16")
    assert {name: row["dtype"] for name, row in rows(lowered).items()} == {
        "first": "fp16",
        "up": "fp32",
        "down": "fp32",
        "y": "fp16",
    }
    assert "65504" in rows(lowered)["up"]["reason"]
    assert rows(lowered)["down"]["range"] > 65504
    assert not subject.missed(lowered, "fp16")
    assert {row["dtype"] for row in rows(subject.lower("bf16")).values()} == {"bf16"}


def test_int8_keeps_fp32_around_a_layer_that_would_overflow_fp16(stages):
    subject = Subject(
        stages, feed_forward(), with_one_loud_sample(0), with_one_loud_sample(1), {"search": False}
    )
    lowered = subject.lower("int8")
    assert node(subject.graph(lowered), "MatMul", "down").inputs[0].dtype == FP32
    assert not subject.metrics(lowered).outputs["y"].problem
    assert subject.build(lowered)


def test_an_overflow_that_calibration_did_not_see_is_caught_and_located(stages):
    subject = Subject(stages, feed_forward(), {"x": normal(40, 32)}, with_one_loud_sample(1))
    lowered = subject.lower("fp16")
    assert "NaN or infinity" in subject.missed(lowered, "fp16")[0]
    assert "lower stage, in up (NaN, infinity" in subject.diagnose(lowered, "fp16")


def test_the_check_rounds_where_onnx_runtime_does_not(tmp_path):
    text = """(float[1] x) => (float[1] y) {
        h = Cast<to=10>(x)\n big = Mul(h, h)\n back = Sqrt(big)\n y = Cast<to=1>(back) }"""
    onnx.save(parse(text), tmp_path / "model.onnx")
    x = {"x": np.array([300], np.float32)}
    assert Session(tmp_path)(x)["y"] == 300
    assert faithful_session(tmp_path, tmp_path)(x)["y"] == np.inf


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e9])
def test_masks_work_on_fully_padded_rows_that_calibration_never_saw(stages, fill, precision):
    unpadded = padded_rows(30) | {"keep": np.ones((30, 1, 6), bool)}
    subject = Subject(stages, attention(fill), unpadded, padded_rows(28, seed=1))
    lowered = subject.lower(precision)
    assert node(subject.graph(lowered), "Softmax", "soft").outputs[0].dtype.bitwidth == 16
    assert not subject.missed(lowered, precision)


def test_large_scores_on_fully_padded_rows_keep_the_mask_in_fp32(stages):
    loud = padded_rows(28) | {"x": normal(28, 6, 16) * 4}
    subject = Subject(stages, attention(LOWEST), loud, loud | {"x": normal(28, 6, 16, seed=1) * 4})
    assert not subject.missed(subject.lower("fp16"), "fp16")


def test_a_huge_constant_that_is_no_mask_is_not_clamped(stages):
    proto = parse(
        """(float[batch,32] x, bool[batch,32] keep) => (float[batch,32] y) {
            m = Where(keep, x, fill)\n y = Add(m, x)
        }""",
        fill=-1e9,
    )
    x = normal(20, 32)
    subject = Subject(stages, proto, {"x": x, "keep": np.ones(x.shape, bool)}, {"x": x + 1, "keep": x > 0})
    assert not subject.missed(subject.lower("fp16"), "fp16")


def test_an_epsilon_does_not_become_zero(stages):
    proto = parse(
        "(float[batch,32] x) => (float[batch,32] y) { a = Abs(x)\n n = Max(a, eps)\n y = Div(x, n) }",
        eps=1e-12,
    )
    subject = Subject(stages, proto, {"x": np.maximum(normal(20, 32), 0)})
    assert not subject.missed(subject.lower("fp16"), "fp16")


def test_large_angles_and_computed_indices_stay_exact(stages):
    proto = parse(
        """(float[batch,32] x) => (float[batch,32] wave, float[batch,32] row) {
            angle = Mul(x, rate)\n wave = Sin(angle)
            size = Abs(x)\n place = Mul(size, rate)\n index = Cast<to=7>(place)\n row = Gather(table, index)
        }""",
        rate=1000.0,
        table=normal(6000),
    )
    subject = Subject(stages, proto, {"x": normal(20, 32)})
    assert not subject.missed(subject.lower("fp16"), "fp16")


def test_a_subgraph_still_reads_fp32(stages):
    proto = parse(
        """(float[batch,32] x) => (float[batch,32] y) {
            h = MatMul(x, w)\n total = ReduceSum<keepdims=0>(x)\n up = Greater(total, zero)
            z = If(up) <then_branch = a () => (float[batch,32] p) { p = Relu(h) },
                        else_branch = b () => (float[batch,32] q) { q = Neg(h) }>
            y = MatMul(z, w)
        }""",
        w=weights(32, 32),
        zero=0.0,
    )
    subject = Subject(stages, proto, {"x": normal(40, 32)})
    for precision in ("fp16", "int8"):
        assert not subject.missed(subject.lower(precision), precision)


def test_keep_float_names_modules_that_stay_in_fp32(stages):
    subject = Subject(stages, mlp(), {"h0": normal(20, 32)}, keep_float=("fc[01]", "head"))
    for precision in ("fp16", "int8"):
        table = rows(subject.lower(precision))
        assert [row["dtype"] for row in table.values()] == ["fp32", "fp32", precision]
        assert "keep_float" in table["fc0"]["reason"]
        unmatched, *others = subject.lower(precision).info.warnings
        assert unmatched.startswith("keep_float: head matches")
        assert [text[:22] for text in others] == ["Only 33.3% of the work"]


def test_a_new_tolerance_that_gives_the_same_graph_measures_nothing_again(stages):
    for limit in (0.9, 0.99):
        subject = Subject(stages, mlp(), {"h0": normal(20, 32)}, tolerance={"min_cosine": limit})
        subject.metrics(subject.lower("fp16")), subject.metrics(subject.lower("fp32"))
    names = [stage.name for stage in stages.ran]
    assert [names.count(name) for name in ("rehearse", "lower", "check")] == [1, 3, 2]


def test_convolutions_and_lstms_run_in_bf16_and_what_the_builder_refuses_does_not(stages):
    proto = parse(
        """(float[batch,16,8] x) => (float[16,1,batch,8] y) {
            conv = Conv<pads=[1,1]>(x, w0)\n gated = HardSwish(conv)\n up = ConvTranspose(gated, w1)
            mixed = MatMul(up, w2)\n steps = Transpose<perm=[1,0,2]>(mixed)
            y = LSTM<hidden_size=8>(steps, w3, w4)
        }""",
        w0=weights(16, 16, 3),
        w1=weights(16, 16, 1),
        w2=weights(8, 8),
        w3=weights(1, 32, 8),
        w4=weights(1, 32, 8, seed=1),
    )
    subject = Subject(stages, proto, {"x": normal(20, 16, 8)})
    lowered = subject.lower("bf16")
    assert [row["dtype"] for row in rows(lowered).values()] == ["bf16", "fp32", "bf16", "bf16"]
    assert not subject.missed(lowered, "bf16")
    assert subject.build(lowered)


def test_two_masks_do_not_add_up_to_infinity(stages):
    proto = parse(
        """(float[batch,6,16] x, bool[batch,1,6] keep) => (float[batch,6,6] y) {
            scores = MatMul(x, w)\n keys = Where(keep, zero, fill)\n queries = Transpose<perm=[0,2,1]>(keys)
            once = Add(scores, keys)\n twice = Add(once, queries)\n y = Softmax<axis=-1>(twice)
        }""",
        w=weights(16, 6),
        zero=0.0,
        fill=-1e9,
    )
    subject = Subject(stages, proto, padded_rows(28), padded_rows(14, seed=1))
    lowered = subject.lower("fp16")
    assert rows(lowered)["scores"]["dtype"] == "fp16"
    assert not subject.missed(lowered, "fp16")


@pytest.mark.parametrize(
    "body",
    [
        "big = MatMul(h, wide)\n back = Mul(big, tiny)",
        "big = MatMul(h, wide)\n back = Add(big, least)",
        "big = Mul(h, factor)\n back = MatMul(big, narrow)",
        "t = Transpose(h)\n big = MatMul(t, wide)\n back = Div(big, factor)",
    ],
)
def test_the_check_fuses_nothing_across_an_overflow(tmp_path, body):
    text = f"(float[1,1] x) => (float[1,1] y) {{ h = Cast<to=10>(x)\n {body}\n y = Cast<to=1>(back) }}"
    model = parse(text)
    values = {"wide": [[300]], "narrow": [[0.001]], "tiny": 0.001, "factor": 300, "least": [-60000]}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(value, np.float16), name) for name, value in values.items()
    )
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "model.onnx")
    assert faithful_session(tmp_path, tmp_path)({"x": np.array([[300]], np.float32)})["y"] == np.inf


def test_a_gru_builds_behind_layers_in_bf16(stages):
    proto = parse(
        """(float[batch,5,8] x) => (float[5,1,batch,8] y) {
            first = MatMul(x, w0)\n second = MatMul(first, w1)\n steps = Transpose<perm=[1,0,2]>(second)
            y = GRU<hidden_size=8, linear_before_reset=1>(steps, w2, w3)
        }""",
        w0=weights(8, 8),
        w1=weights(8, 8, seed=1),
        w2=weights(1, 24, 8),
        w3=weights(1, 24, 8, seed=1),
    )
    subject = Subject(stages, proto, {"x": normal(20, 5, 8)})
    lowered = subject.lower("bf16")
    assert [row["dtype"] for row in rows(lowered).values()] == ["bf16", "fp32", "fp32"]
    assert subject.build(lowered)
