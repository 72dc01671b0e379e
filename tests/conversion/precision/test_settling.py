import numpy as np
import pytest

from pipeline.conversion.precision.search.fallback import isolate
from pipeline.runtime.runners.emulation import faithful_session
from pipeline.runtime.runners.onnxruntime import Session
from tests.support.precision import Subject, mlp, normal, parse, rows, weights


def worst_column(stages, lowered, subject, inputs, run=None):
    """The error over the spread, on inputs that no stage has seen."""
    expected = Session(subject.folder / "model.onnx")(inputs)["y"]
    actual = (run or faithful_session(stages.folder(lowered), stages.root))(inputs)["y"]
    return np.max(np.sqrt(np.mean((actual - expected) ** 2, 0)) / expected.std(0))


def on_an_offset():
    return parse(
        """(float[batch,32] x) => (float[batch,32] y) {
            a = MatMul(x, w0)\n b = Tanh(a)\n c = MatMul(b, w1)\n d = Add(c, level)\n y = Neg(d)
        }""",
        w0=weights(32, 32),
        w1=weights(32, 32, seed=1) * 0.1,
        level=290.0,
    )


def contrast(width):
    """`fine` takes small differences of inputs that share a large level. `width` sizes the other layers."""
    fine = weights(32, 16)
    proto = parse(
        """(float[batch,32] x) => (float[batch,32] y) {
            fine = MatMul(x, w0)\n small = Mul(x, hundredth)\n wide = MatMul(small, w1)\n h = Relu(wide)
            coarse = MatMul(h, w2)\n sized = Mul(coarse, pixels)\n boxes = Add(sized, centre)
            scores = Sigmoid(fine)\n y = Concat<axis=1>(boxes, scores)
        }""",
        w0=fine - fine.mean(0),
        w1=weights(32, width),
        w2=weights(width, 16),
        hundredth=0.01,
        pixels=60.0,
        centre=320.0,
    )
    levels = ({"x": 100 * np.tanh(normal(200, 1, seed=s)) * 25 + normal(200, 32, seed=s)} for s in range(3))
    return proto, *levels


@pytest.mark.parametrize(
    ("precision", "dialect"),
    [("fp16", "tensorrt"), ("fp16", "onnxruntime"), ("bf16", "tensorrt"), ("int8", "tensorrt")],
)
def test_only_the_nodes_that_carry_an_offset_return_to_fp32(stages, precision, dialect):
    subject = Subject(stages, on_an_offset(), {"x": normal(100, 32)})
    lowered = subject.lower(precision, dialect)
    types = {node.op_type: node.outputs[0].dtype.name for node in subject.graph(lowered)}

    assert not lowered.info.rejection
    assert [row["dtype"] for row in rows(lowered).values()] == [precision, precision]
    assert (types["Add"], types["Neg"]) == ("FLOAT", "FLOAT") and types["Tanh"] != "FLOAT"
    assert not subject.missed(lowered, precision)
    assert worst_column(stages, lowered, subject, {"x": normal(500, 32)}) < 0.05
    assert dialect != "tensorrt" or subject.build(lowered)


def test_without_the_search_the_lost_signal_is_rejected(stages):
    subject = Subject(stages, on_an_offset(), {"x": normal(100, 32)}, tolerance={"search": False})
    lowered = subject.lower("fp16")
    assert all("signal error" in miss for miss in subject.missed(lowered, "fp16"))
    assert subject.missed(lowered, "fp16")
    assert "`search: false`" in subject.diagnose(lowered, "fp16")


@pytest.mark.parametrize(
    ("precision", "dialect"), [("int8", "tensorrt"), ("int8", "onnxruntime"), ("fp16", "tensorrt")]
)
def test_scores_beside_boxes_keep_their_signal(stages, precision, dialect):
    proto, calibration, validation, unseen = contrast(64)
    subject = Subject(stages, proto, calibration, validation)
    lowered = subject.lower(precision, dialect)
    run = Session(stages.folder(lowered)) if dialect == "onnxruntime" else None

    assert not lowered.info.rejection
    assert [row["dtype"] for row in rows(lowered).values()] == ["fp32", precision, precision]
    assert "error" in rows(lowered)["fine"]["reason"]
    assert not subject.missed(lowered, precision)
    assert worst_column(stages, lowered, subject, unseen, run) < 0.1


def test_a_graph_that_is_mostly_fp32_is_not_passed_off_as_fp16(stages):
    proto, calibration, validation, _ = contrast(4)
    rejection = Subject(stages, proto, calibration, validation).lower("fp16").info.rejection
    assert "signal error" in rejection and "min_quantized_share, which is 0.5" in rejection


@pytest.mark.parametrize(
    ("precision", "dialect"), [("int8", "tensorrt"), ("int8", "onnxruntime"), ("fp16", "tensorrt")]
)
def test_a_sum_that_only_the_largest_shape_takes_out_of_range_is_left_wide(stages, precision, dialect):
    proto = parse(
        """(float[batch,time,32] x) => (float[batch,16] y) {
            a = MatMul(x, w0)\n b = Abs(a)\n total = ReduceSum<keepdims=0>(b, axes)\n y = MatMul(total, w1)
        }""",
        w0=weights(32, 32) * 400,
        w1=weights(32, 16) / 400,
        axes=np.array([1]),
    )
    dims = {"batch": {"min": 1, "opt": 4, "max": 4}, "time": {"min": 4, "opt": 4, "max": 400}}
    subject = Subject(stages, proto, {"x": normal(100, 4, 32)}, dims=(dims,))
    lowered = subject.lower(precision, dialect)

    assert not lowered.info.rejection
    assert [row["dtype"] for row in rows(lowered).values()] == [precision, "fp32"]
    assert not subject.missed(lowered, precision)


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("dialect", ["tensorrt", "onnxruntime"])
def test_a_recommender_with_unscaled_features_keeps_its_ranking(stages, precision, dialect):
    """Nine in ten are positive, so a constant score has a cosine of 0.997."""
    from sklearn.metrics import roc_auc_score

    sizes = np.where(np.arange(32) < 2, 1e4, 1).astype(np.float32)
    proto = parse(
        """(float[batch,32] x) => (float[batch,1] y) {
            a = MatMul(x, w0)\n b = Tanh(a)\n c = MatMul(b, w1)\n d = MatMul(c, w2)
            logit = Add(d, bias)\n y = Sigmoid(logit)
        }""",
        w0=weights(32, 32) / sizes[:, None],
        w1=weights(32, 64),
        w2=weights(64, 1) / 5,
        bias=2.2,
    )
    calibration, validation, unseen = ({"x": normal(n, 32, seed=n) * sizes} for n in (512, 256, 20_000))
    subject = Subject(stages, proto, calibration, validation)
    lowered = subject.lower(precision, dialect)
    graphs = (subject.folder / "model.onnx", stages.folder(lowered))
    expected, actual = (Session(graph)(unseen)["y"][:, 0] for graph in graphs)
    clicks = np.random.default_rng(0).random(len(expected)) < expected

    assert not lowered.info.rejection and not subject.missed(lowered, precision)
    assert roc_auc_score(clicks, actual) > roc_auc_score(clicks, expected) - 0.003 > 0.58


def test_a_bias_too_large_for_int32_is_right_on_the_cpus_own_kernels(stages):
    dead = weights(32, 32)
    dead[5] = 0
    subject = Subject(stages, mlp(depth=1, w0=dead, b0=np.ones(32, np.float32)), {"h0": normal(40, 32)})
    lowered = subject.lower("int8", "onnxruntime")
    assert lowered.info.quantized_share == 1
    assert Session(stages.folder(lowered))({"h0": normal(4, 32)})["h1"][:, 5] == pytest.approx(1)


def test_two_culprits_among_hundreds_are_isolated_in_few_trials():
    errors, trials = dict.fromkeys(range(200), 1e-6) | {17: 1.0, 150: 0.5}, []

    def alone(keys):
        trials.append(keys)
        return sum(errors[key] for key in keys)

    found = isolate(dict.fromkeys(errors, 1), alone, slack=0.5)
    assert [run for run, error in found.items() if error > 0.1] in ([(17,), (150,)], [(150,), (17,)])
    assert sorted(key for run in found for key in run) == list(errors)
    assert len(trials) <= 33


def test_onnx_runtime_loads_an_fp16_layer_that_follows_a_batch_first_lstm(stages):
    proto = parse(
        """(float[5,batch,16] x) => (float[batch,5,16] y) {
            states = LSTM<hidden_size=16>(x, w0, w1)\n joined = Squeeze(states, one)
            batch_first = Transpose<perm=[1,0,2]>(joined)\n y = MatMul(batch_first, w2)
        }""",
        w0=weights(1, 64, 16) * 8,
        w1=weights(1, 64, 16, seed=1),
        w2=weights(16, 16),
        one=np.array([1]),
    )
    subject = Subject(stages, proto, {"x": normal(20, 5, 1, 16)})
    lowered = subject.lower("fp16", "onnxruntime")
    assert [row["dtype"] for row in rows(lowered).values()] == ["fp16", "fp16"]
    run = Session(stages.folder(lowered))
    assert worst_column(stages, lowered, subject, {"x": normal(5, 16, 16)}, run) < 0.01


@pytest.mark.parametrize("has_data", [True, False])
def test_an_output_with_no_batch_axis_is_seen_to_vary_on_a_set_that_fits_one_batch(stages, has_data):
    proto = parse(
        """(float[batch,32] x) => (float[rows,4] y) {
            a = MatMul(x, w0)\n b = Add(a, level)\n y = Reshape(b, rows)
        }""",
        w0=weights(32, 32) * 0.1,
        level=290.0,
        rows=np.array([-1, 4]),
    )
    subject = Subject(
        stages,
        proto,
        None,
        {"x": normal(8, 32)} if has_data else None,
        tolerance={"search": False},
        inputs={"x": {"shape": ["batch", 32], "range": [-2, 2]}},
        dims=({"batch": {"min": 1, "opt": 256, "max": 256}},),
    )
    assert "signal error" in "".join(subject.missed(subject.lower("bf16"), "bf16"))
