"""int4: only the weights are quantized, in blocks."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.conversion.precision.blocks.round_stage import RoundWeights
from pipeline.conversion.precision.blocks.rounding import Moments, Rounder
from pipeline.runtime.runners.onnxruntime import onnxruntime
from tests.support.precision import Subject, mlp, normal, parse, residual_net, rows, weights

BACKENDS = ("tensorrt-rtx", "onnxruntime")
WORDS = 203


def correlated(count, width, seed=0):
    """As a layer's inputs are: a few directions hold most of their variation."""
    return normal(count, width, seed=seed) * 0.9 ** np.arange(width, dtype=np.float32) @ weights(width, width)


def output_error(x, matrix, rounded, exact=None):
    expected = (x if exact is None else exact) @ matrix
    return np.linalg.norm(x @ rounded.values() - expected) / np.linalg.norm(expected)


def observed(x, exact=None):
    moments = Moments(x.shape[1])
    moments.add(x, exact)
    return moments


def encoder(width):
    """A table that is tied to the head, a block of attention, and a layer that runs twice."""
    table = normal(WORDS, width)
    return parse(
        f"""(int64[batch,6] ids) => (float[batch,6,{WORDS}] head) {{
            words = Gather(table, ids)
            q = MatMul(words, wq)
            k = MatMul(words, wk)
            v = MatMul(words, wv)
            kt = Transpose<perm=[0,2,1]>(k)
            scores = MatMul(q, kt)
            soft = Softmax<axis=-1>(scores)
            mixed = MatMul(soft, v)
            once = MatMul(mixed, wo)
            bent = Tanh(once)
            twice = MatMul(bent, wo)
            join = Add(twice, words)
            norm = LayerNormalization(join, gamma)
            head = MatMul(norm, flipped)
        }}""",
        table=table,
        flipped=table.T.copy(),
        gamma=np.full(width, 0.2, np.float32),
        **{f"w{name}": weights(width, width, seed=i) * 0.4 for i, name in enumerate("qkvo")},
    )


def sentences(count, seed):
    return {"ids": np.random.default_rng(seed).integers(-WORDS, WORDS, (count, 6))}


def features(count, seed):
    return {"h0": normal(count, 64, seed=seed)}


def kernels(subject, lowered):
    """The nodes that ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(subject.folder / "optimized.onnx")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(subject.stages.folder(lowered) / "model.onnx", options)
    return onnx.load(options.optimized_model_filepath).graph.node


def test_calibration_makes_up_for_rounding_on_inputs_that_it_did_not_see():
    matrix, unseen = weights(80, 48), correlated(500, 80, seed=1)
    moments = observed(correlated(2000, 80))
    nearest, fitted = Rounder(80).round(matrix, 4), Rounder(80, moments).round(matrix, 4)
    assert output_error(unseen, matrix, fitted) < 0.4 * output_error(unseen, matrix, nearest)
    assert moments.error(matrix, fitted) == pytest.approx(output_error(unseen, matrix, fitted), rel=0.1)
    assert (fitted.steps.min(), fitted.steps.max(), fitted.scales.shape) == (-8, 7, (3, 48))
    assert (fitted.scales > 0).all()
    np.testing.assert_array_equal(fitted.scales.astype(np.float16), fitted.scales)


def test_a_layer_makes_up_for_the_drift_of_its_inputs():
    matrix, drift = weights(64, 48), np.eye(64, dtype=np.float32) + 0.2 * weights(64, 64, seed=1)
    seen, unseen = normal(4000, 64), normal(500, 64, seed=1)
    blind, aware = (Rounder(64, observed(seen @ drift, exact)).round(matrix, 8) for exact in (None, seen))
    errors = [output_error(unseen @ drift, matrix, rounded, unseen) for rounded in (blind, aware)]
    assert errors[1] < 0.6 * errors[0]


@pytest.mark.parametrize("size", [0, 1e-9, 1, 1e9])
@pytest.mark.parametrize("inputs", [np.zeros((5, 64), np.float32), normal(2, 64)], ids=["silent", "two"])
def test_any_weights_and_too_few_inputs_still_round_well(size, inputs):
    matrix = weights(64, 48) * np.float32(size)
    matrix[:32, 0] = 0
    for bits, most in ((4, 0.11), (8, 0.01)):
        rounded = Rounder(64, observed(inputs)).round(matrix, bits)
        assert (rounded.scales > 0).all()
        assert np.linalg.norm(rounded.values() - matrix) <= most * np.linalg.norm(matrix)


@pytest.mark.parametrize("width", [64, 40], ids=["whole blocks", "a part of a block"])
def test_an_encoder_in_int4_on_both_backends(stages, width):
    subject = Subject(stages, encoder(width), sentences(200, 0), sentences(64, 1))
    for backend in BACKENDS:
        lowered = subject.lower("int4", backend)
        assert (lowered.info.rejection, lowered.info.lint, lowered.info.quantized_share) == (None, [], 1)
        assert {row["dtype"] for row in rows(lowered).values()} == {"int4"}
        assert 0 < rows(lowered)["q"]["error"] < 0.12
        assert subject.missed(lowered, "int4") == []
        onnx.checker.check_model(stages.folder(lowered) / "model.onnx", full_check=True)
        stored = sum(value.const_value.nbytes for value in subject.graph(lowered).initializers.values())
        assert stored < 1.05 * (WORDS + 4 * width) * 64 * 4.5 / 8  # each matrix once, with fp16 scales
    lowered = subject.lower("int4", "tensorrt-rtx")
    assert lowered.info.passes["pad_tied_tables"] == 1
    assert subject.build(lowered) > 0


def test_a_gemm_of_any_form(stages):
    proto = parse(
        """(float[batch,64] h0) => (float[batch,24] last) {
            first = Gemm<transB=1, alpha=0.5, beta=2.0>(h0, w0, b0)
            turned = Transpose(first)
            last = Gemm<transA=1>(turned, w1)
        }""",
        w0=weights(50, 64),
        b0=weights(50),
        w1=weights(50, 24),
    )
    subject = Subject(stages, proto, features(256, 0), features(64, 1))
    for backend in BACKENDS:
        lowered = subject.lower("int4", backend)
        assert [row["dtype"] for row in rows(lowered).values()] == ["int4", "int4"]
        assert subject.missed(lowered, "int4") == []
    assert subject.build(subject.lower("int4", "tensorrt-rtx")) > 0


def two_branches():
    """`loud` makes nearly all of the output, with a third of the weights."""
    return parse(
        """(float[batch,64] h0) => (float[batch,64] y) {
            loud = MatMul(h0, w0)
            a = Tanh(h0)
            quiet = MatMul(a, w1)
            b = Tanh(quiet)
            faint = MatMul(b, w2)
            y = Add(loud, faint)
        }""",
        w0=weights(64, 64),
        w1=weights(64, 64, seed=1),
        w2=weights(64, 64, seed=2) * 0.1,
    )


def test_the_search_raises_only_the_worst_layer_once_for_all_targets(stages):
    subject = Subject(stages, two_branches(), features(256, 0), features(64, 1), {"max_relative_error": 0.03})
    before = len(stages.ran)
    for backend in BACKENDS:
        lowered = subject.lower("int4", backend)
        types = {name: row["dtype"] for name, row in rows(lowered).items()}
        assert types == {"loud": "int8", "quiet": "int4", "faint": "int4"}
        assert rows(lowered)["loud"]["reason"] == "in int4 it adds too much error"
        assert lowered.info.quantized_share == pytest.approx(2 / 3)
        assert subject.missed(lowered, "int4") == []
    assert sum(isinstance(stage, RoundWeights) for stage in stages.ran[before:]) == 1
    assert subject.build(subject.lower("int4", "tensorrt-rtx")) > 0
    products = [node for node in kernels(subject, lowered) if "MatMul" in node.op_type]
    settings = [{each.name: each.i for each in node.attribute} for node in products]
    assert sorted((each["bits"], each["accuracy_level"]) for each in settings) == [(4, 4), (4, 4), (8, 4)]


@pytest.mark.parametrize(
    ("limits", "rejection"), [({"search": False}, None), ({"min_quantized_share": 0.9}, "which is 0.9")]
)
def test_the_search_can_be_held_back(stages, limits, rejection):
    subject = Subject(stages, two_branches(), features(256, 0), None, {"max_relative_error": 0.03} | limits)
    lowered = subject.lower("int4", "onnxruntime")
    assert {row["dtype"] for row in rows(lowered).values()} == {"int4"}
    assert rejection in lowered.info.rejection if rejection else lowered.info.rejection is None
    assert subject.missed(lowered, "int4")


def test_keep_float_spares_a_layer_and_the_table_that_it_is_tied_to(stages):
    subject = Subject(stages, encoder(64), sentences(64, 0), keep_float=("head", "k"))
    found = rows(subject.lower("int4", "onnxruntime"))
    assert {name for name, row in found.items() if row["dtype"] == "fp32"} == {"words", "k", "head"}
    assert found["k"]["reason"] == "keep_float names it"
    assert found["words"]["reason"] == "it shares its weights with a layer that stays in float"


def test_fp16_between_the_layers_gives_way_where_it_does_harm(stages):
    proto = parse(
        """(float[batch,64] h0) => (float[batch,64] y) {
            layer = MatMul(h0, w)
            y = Add(layer, offset)
        }""",
        w=weights(64, 64),
        offset=9000.0,
    )
    subject = Subject(stages, proto, features(256, 0), features(64, 1))
    lowered = subject.lower("int4", "tensorrt-rtx")
    types = {node.op_type: node.outputs[0].dtype for node in subject.graph(lowered)}
    assert (types["MatMul"], types["Add"]) == (ir.DataType.FLOAT16, ir.DataType.FLOAT)
    assert subject.missed(lowered, "int4") == []


@pytest.mark.parametrize(
    ("proto", "inputs", "cause"),
    [
        (residual_net(), {"x": normal(16, 16, 8, 8)}, "only matrix products and tables"),
        (mlp(width=8), {"h0": normal(16, 8)}, "under 16 inputs"),
    ],
)
def test_a_model_with_nothing_to_round_is_rejected(stages, proto, inputs, cause):
    assert cause in Subject(stages, proto, inputs).lower("int4", "onnxruntime").info.rejection
