import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.conversion.validate.measure import measure
from pipeline.core.batches import Batch, write_batches
from pipeline.core.errors import ModelError
from pipeline.core.tolerance import Limits, MetricBounds
from pipeline.runtime.judging.comparison import Comparison
from pipeline.runtime.judging.figures import Metrics
from pipeline.runtime.judging.verdict import Headline, headline, judge
from pipeline.zoo.schema import DEFAULT_TOLERANCES
from tests.support.graphs import floats

CASES = {"opt": 4, "min": 1, "max": 9}


def tolerance(precision="fp32", **changes):
    return Limits(**DEFAULT_TOLERANCES[precision] | changes)


def figures(actual, expected, logits=(), batch_size=None):
    comparison, step = Comparison(logits), batch_size or len(expected)
    for start in range(0, len(expected), step):
        part = expected[start : start + step]
        comparison.add({"y": actual[start : start + step]}, Batch("", {"y": part}, len(part), len(part)))
    return comparison.result()["y"]


@pytest.fixture
def measured(tmp_path):
    """Metrics of `variant` against `model`, which are functions from a [batch, 32] array to the output."""

    def call(model, variant, batches=3, cases=CASES, **options):
        sizes = {"validation": dict.fromkeys(map(str, range(batches)), 6), "shapes": cases}
        for part, named in sizes.items():
            xs = [(name, floats(n, 32, seed=i)) for i, (name, n) in enumerate(named.items())]
            write_batches(tmp_path / "in" / part, (Batch(k, {"x": x}, len(x), len(x)) for k, x in xs))
            write_batches(tmp_path / "ref" / part, (Batch(k, {"y": model(x)}, len(x), len(x)) for k, x in xs))

        def run(inputs):
            output = variant(inputs["x"])
            return output if isinstance(output, dict) else {"y": output}

        metrics = measure(run, tmp_path / "in", tmp_path / "ref", **options)
        return msgspec.json.decode(msgspec.json.encode(metrics), type=Metrics)

    return call


def same(x):
    return x


def masked(x, fill=-np.inf):
    return np.where(np.arange(32) % 5 == 0, np.float32(fill), x)


@given(st.integers(1, 12), st.integers(1, 40), st.integers(1, 12))
def test_figures_follow_their_definitions_whatever_the_batching(samples, width, batch_size):
    expected = floats(samples, width).astype(np.float64)
    actual = expected + 0.3 * floats(samples, width, seed=1)
    rows = (1, -1) if width < 16 else (samples, -1)
    a, b = actual.reshape(rows), expected.reshape(rows)
    cosine = np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))

    result = figures(actual, expected, batch_size=batch_size)

    assert result.cosine == pytest.approx(cosine)
    assert result.relative_error == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b))


def test_samples_that_only_fill_a_batch_are_not_counted():
    expected, comparison = floats(4, 32), Comparison()
    comparison.add({"y": expected * np.float32([[1], [1], [3], [3]])}, Batch("", {"y": expected}, 2, 4))
    result = comparison.result()["y"]
    assert (result.samples, result.relative_error) == (2, 0)


def test_logits_get_agreement_and_a_cosine_that_an_offset_does_not_flatter():
    expected = np.float32([[0, 3, 1], [0, 1, 1.5], [5, 0, 0], [0, 0, 1]]) + 100
    actual = np.float32([[0, 3, 1], [0, 1.6, 1.5], [5, 0, 0], [2, 0, 1]]) + 100
    result = figures(actual, expected, ["y"])

    assert (result.top1_agreement, result.decisive_samples) == (0.5, 3)
    assert result.decisive_agreement == pytest.approx(2 / 3)
    assert result.centred_cosine < 0.8 < 0.999 < result.cosine


@pytest.mark.parametrize(
    "model",
    [
        same,
        masked,
        np.zeros_like,
        lambda x: x > 0,
        lambda x: x.argmax(1),
        lambda x: np.asarray(x.sum()),
        lambda x: x.T @ x,
        lambda x: x[x > 2.5],
        lambda x: x * np.float32(1e37),
    ],
    ids=["float", "infinities", "zeros", "bool", "int", "scalar", "no batch axis", "at times empty", "huge"],
)
def test_an_exact_copy_passes(measured, model):
    metrics = measured(model, model)
    assert judge(metrics, tolerance()) == []
    top1 = None if metrics.outputs["y"].top1_agreement is None else 1
    assert headline(metrics) == Headline(pytest.approx(1), 0, 0, top1)


@pytest.mark.parametrize(
    ("model", "variant", "miss"),
    [
        (same, lambda x: 1.02 * x, "relative error 0.02, above max_relative_error 0.01"),
        (same, np.zeros_like, "cosine 0, below min_cosine"),
        (np.zeros_like, lambda x: 1e-6 * x, "no finite relative error"),
        (same, lambda x: x[:, None], "has shape [6, 1, 32], and the reference [6, 32]"),
        (same, lambda x: x.astype(np.float16), "is float16, and the reference float32"),
        (same, lambda x: {}, "output y is missing"),
        (same, lambda x: {"y": x, "z": x}, "output z has no reference"),
        (same, masked, "NaN or infinity where the reference has none"),
        (same, lambda x: masked(x, np.nan), "NaN or infinity where the reference has none"),
        (masked, lambda x: masked(x, np.inf), "lacks an infinity"),
        (masked, lambda x: masked(x, np.nan), "lacks an infinity"),
        (masked, lambda x: masked(-x), "cosine -1"),
        (lambda x: masked(x, np.nan), lambda x: masked(x, np.nan), "NaN in the reference itself"),
        (lambda x: x[:, :0], lambda x: x[:, :0], "empty for every sample"),
        (lambda x: x.argmax(1) + 1000, lambda x: x.argmax(1) + 1001, "share of equal values 0"),
    ],
)
def test_a_wrong_or_unmeasurable_output_fails(measured, model, variant, miss):
    assert miss in "\n".join(judge(measured(model, variant), tolerance()))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("width", [1, 32])
def test_a_result_that_is_wrong_at_one_shape_only_fails(measured, case, width):
    metrics = measured(lambda x: x[:, :width], lambda x: x[:, :width] + (len(x) == CASES[case]))
    missed = judge(metrics, tolerance("int8"))
    assert missed and all(miss.startswith(f"at the {case} shape, output y") for miss in missed)


def test_a_lone_score_near_zero_is_judged_at_the_usual_size_of_scores(measured):
    def model(x):
        return x[:, 0] * np.float32(len(x) > 1)

    assert judge(measured(model, lambda x: model(x) + np.float32(0.01)), tolerance("int8")) == []


def test_nothing_measured_is_not_a_pass(measured):
    assert judge(Metrics(samples=0, outputs={}, shapes={}), tolerance())
    assert judge(measured(same, same, batches=0), tolerance()) == [
        "no sample was compared with the reference"
    ]
    assert "min, opt and max" in judge(measured(same, same, cases={}), tolerance())[0]
    assert "listed as logits" in judge(measured(same, same, logits=["scores"]), tolerance())[0]
    scores = measured(lambda x: x[:, 0], lambda x: x[:, 0])
    assert "cannot be measured" in judge(scores, tolerance(min_top1_agreement=0.5))[0]


@pytest.mark.parametrize(("margin", "miss"), [(2, "decisive agreement 0,"), (0.1, "decisive on no sample")])
def test_a_changed_class_fails_however_close_the_logits(measured, margin, miss):
    def favouring(label):
        return lambda x: np.tile(np.float32(1000 + margin * (np.arange(32) == label)), (len(x), 1))

    assert judge(measured(favouring(0), favouring(1)), tolerance()) == []
    assert judge(measured(favouring(0), favouring(1)), tolerance(min_top1_agreement=0.5))
    metrics = measured(favouring(0), favouring(1), logits=["y"])
    assert miss in judge(metrics, tolerance())[0]
    assert headline(metrics).top1_agreement == 0


@pytest.mark.parametrize(("value", "passes"), [(0.5, True), (0.1, False), (0.9, False), (np.nan, False)])
def test_a_users_metric_gates(measured, value, passes):
    metrics = measured(same, same, metric=lambda outputs, reference: value)
    assert (judge(metrics, tolerance(metric=MetricBounds(min=0.4, max=0.6))) == []) == passes


def test_a_crash_at_one_shape_names_it(measured):
    def variant(x):
        if len(x) == CASES["max"]:
            raise ModelError("cannot reshape")
        return x

    with pytest.raises(ModelError, match=r"At the max shape.*cannot reshape"):
        measured(same, variant)


@pytest.mark.parametrize(
    ("spread", "noise", "passes"), [(0.5, 0.17, True), (0, 0.17, False), (1.5, 0.35, False)]
)
def test_one_sample_at_a_corner_may_scatter_only_as_the_validation_samples_do(spread, noise, passes):
    expected, error = floats(257, 400), floats(400, 257).T
    sizes = np.exp(spread * np.linspace(-1, 1, 256, dtype=np.float32))[:, None]
    usual = expected[1:] + error[1:] * sizes * (0.125 / np.sqrt(np.mean(sizes**2)))
    metrics = Metrics(
        samples=256,
        outputs={"y": figures(usual, expected[1:])},
        shapes={"min": {"y": figures(expected[:1] + error[:1] * noise, expected[:1])}},
    )
    assert metrics.shapes["min"]["y"].cosine < 0.99 < metrics.outputs["y"].cosine
    assert (judge(metrics, tolerance("int8")) == []) == passes


def test_a_figure_that_is_not_finite_is_stored_as_null_and_one_that_does_not_apply_is_left_out(measured):
    stored = msgspec.to_builtins(measured(np.zeros_like, lambda x: {"y": x, "z": x}))
    assert list(stored) == ["version", "samples", "outputs", "shapes"]
    assert stored["outputs"]["z"] == {"problem": "has no reference to be compared with"}
    y = stored["outputs"]["y"]
    assert (y["relative_error"], y["logits"]) == (None, False)
    assert not {"problem", "unequal_values", "centred_cosine", "decisive_agreement"} & y.keys()


@pytest.mark.parametrize(("signal", "has_signal"), [({}, False), ({"signal_error": None}, True)])
def test_metrics_from_before_the_signal_was_measured_are_known_and_stay_as_they_are(signal, has_signal):
    stored = {"version": 1, "samples": 2, "outputs": {"y": {"values": 2, **signal}}, "shapes": {}}
    metrics = msgspec.convert(stored, Metrics)
    assert (metrics.has_signal, msgspec.to_builtins(metrics)) == (has_signal, stored)


@pytest.mark.parametrize(("name", "subject"), [("output", "the output"), ("output_1", "output_1")])
def test_an_unnamed_output_is_not_called_output_twice(name, subject):
    metrics = Metrics(samples=4, outputs={name: figures(1.02 * floats(4, 32), floats(4, 32))}, shapes={})
    assert judge(metrics, tolerance())[0].startswith(f"{subject} has relative error")
