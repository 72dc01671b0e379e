"""The search with `quality.max_drop`."""

import numpy as np
import pytest

from pipeline.conversion.precision.lower_stage import Lower
from pipeline.runtime.runners.onnxruntime import Session
from tests.support.precision import Subject, mlp, normal, parse, rows, weights

FIRST, REST = weights(16, 32), (weights(32, 64), weights(64, 16) * 10)
LOOSE = {"min_cosine": 0.5, "max_relative_error": 0.9, "max_signal_error": 0.9, "min_decisive_agreement": 0.1}


def samples(count, seed):
    signal, common = normal(count, 16, seed=seed), normal(count, 16, seed=seed + 9) * 20
    labels = (signal @ FIRST @ REST[0] @ REST[1]).argmax(axis=1)
    return {"x": np.hstack([common + signal, common]), "label": labels}


HELD_OUT = samples(400, seed=1)


def classifier(stages, quality, calibration=None, validation=HELD_OUT, **tolerance):
    """`fragile` takes the small difference of large inputs, and only `max_drop` minds."""
    proto = parse(
        """(float[batch,32] x) => (float[batch,16] y) {
            fragile = MatMul(x, w0)\n wide = MatMul(fragile, w1)\n y = MatMul(wide, w2)
        }""",
        w0=np.concatenate([FIRST, -FIRST]),
        w1=REST[0],
        w2=REST[1],
    )
    options = {"data": {"labels": "label"}, "quality": quality, "settings": {"method": "max"}}
    options["dims"] = ({"batch": {"min": 1, "opt": 64, "max": 64}},)
    return Subject(stages, proto, calibration or samples(128, 0), validation, LOOSE | tolerance, **options)


def accuracy(stages, lowered):
    outputs = Session(stages.folder(lowered), 1)({"x": HELD_OUT["x"]})
    return (outputs["y"].argmax(axis=1) == HELD_OUT["label"]).mean()


@pytest.mark.parametrize("has_labels", [True, False])
def test_the_search_spares_what_would_cost_too_much_accuracy(stages, has_labels):
    unaimed = classifier(stages, {}).lower("int8", "onnxruntime")
    assert unaimed.info.quantized_share == 1 and accuracy(stages, unaimed) < 0.9

    calibration = None if has_labels else {"x": samples(128, 0)["x"]}
    aimed = classifier(stages, {"max_drop": 0.05}, calibration).lower("int8", "onnxruntime")
    assert accuracy(stages, aimed) >= 0.95
    assert [row["dtype"] for row in rows(aimed).values()] == ["fp32", "int8", "int8"]
    assert "max_drop is at risk" in rows(aimed)["fragile"]["reason"]


def test_the_samples_that_gate_have_no_say_in_the_search(stages):
    for validation in (HELD_OUT, samples(300, seed=2)):
        classifier(stages, {"max_drop": 0.5}, validation=validation).lower("int8", "onnxruntime")
    [lowering] = [stage for stage in stages.ran if isinstance(stage, Lower)]
    assert lowering.audition.aim


def test_a_forecast_alone_rejects_nothing(stages):
    lowered = classifier(stages, {"max_drop": 0}, min_quantized_share=0.7).lower("int8", "onnxruntime")
    assert not lowered.info.rejection
    assert lowered.info.quantized_share == pytest.approx(0.75)


def test_int4_aims_at_a_function_with_the_calibration_labels(stages, tmp_path):
    (tmp_path / "own.py").write_text(
        "def error(outputs, labels):\n    return ((outputs['h3'] - labels) ** 2).mean()"
    )

    def data(seed):
        hidden = inputs = normal(100, 32, seed=seed)
        for layer in range(3):
            hidden = np.maximum(hidden @ weights(32, 32, seed=layer).T + weights(32, seed=layer), 0)
        return {"h0": inputs, "label": hidden}

    def share(max_drop):
        metric = {"function": f"{tmp_path}/own.py:error", "higher_is_better": False}
        options = {"data": {"labels": "label"}, "quality": {"metric": metric, "max_drop": max_drop}}
        subject = Subject(stages, mlp(), data(0), data(1), LOOSE, **options)
        return subject.lower("int4", "onnxruntime").info.quantized_share

    assert (share(1), share(1e-6)) == pytest.approx((1, 2 / 3))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_too_much_float_is_not_answered_with_more(stages, precision):
    lowered = Subject(stages, mlp(), {"h0": normal(50, 32)}, keep_float=("*",)).lower(precision)
    assert "Name fewer layers in `keep_float`" in lowered.info.rejection
