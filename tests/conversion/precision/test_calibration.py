import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.conversion.precision.calibrate.calibration import calibrate
from pipeline.conversion.precision.calibrate.statistics import Distribution
from pipeline.conversion.precision.pieces import cut
from pipeline.conversion.precision.quantize.clipping import METHODS, clip_value
from pipeline.conversion.precision.quantize.formats import FP8, INT8
from pipeline.conversion.precision.rebatch import Rebatcher
from pipeline.conversion.precision.search.choosing import SchemeOptions, choose_scheme
from pipeline.conversion.precision.search.goal import Goal
from pipeline.conversion.precision.search.rehearsal import rehearse
from pipeline.core.batches import Batch
from pipeline.core.errors import ModelError
from pipeline.core.precisions import Kernels
from pipeline.core.signature import DimRange, Signature, TensorSpec
from pipeline.core.tolerance import Limits
from pipeline.runtime.runners.emulation import faithful_session
from pipeline.runtime.runners.onnxruntime import Session
from pipeline.zoo.schema import DEFAULT_TOLERANCES
from tests.support import graphs
from tests.support.precision import Subject, mlp, normal, parse, weights

GOAL = Goal(Limits(**DEFAULT_TOLERANCES["int8"]))


def rebatcher(shape=("batch", 32), least=1):
    profile = {"batch": DimRange(least, 8, 64), "time": DimRange(1, 4, 16)}
    return Rebatcher(Signature((TensorSpec("h0", "float32", shape),), (profile,)))


def batched(x, size, least=1):
    for start in range(0, len(x), size):
        rows = x[start : start + size]
        filled = np.resize(rows, (max(len(rows), least), *x.shape[1:]))
        yield Batch(str(start), {"h0": filled}, len(rows), len(filled))


def scales(x, size, method):
    model = ir.from_proto(mlp())
    statistics = calibrate(model, batched(x, size), rebatcher())
    options = SchemeOptions(INT8, Kernels(), method, 99.0, (), GOAL if method == "auto" else None)
    rehearsal = rehearse(
        Session(mlp().SerializeToString()), batched(x, size), (), rebatcher(), statistics.ranges
    )
    scheme, _ = choose_scheme(model, statistics, rehearsal, options)
    return {name: (float(n.input_scale), n.weight_scale.tolist()) for name, n in scheme.layers.items()}


@settings(max_examples=15)
@given(st.permutations(range(40)), st.integers(1, 40), st.sampled_from(["auto", *METHODS]))
def test_order_and_batching_change_no_scale(order, size, method):
    x = normal(40, 32) ** 3
    assert scales(x[order], size, method) == scales(x, 8, method)


@pytest.mark.parametrize("shape", [("batch", 32), (8, 32)])
def test_the_filler_of_a_short_last_batch_is_not_counted(shape):
    model, x = ir.from_proto(mlp()), normal(11, 32)
    exact = calibrate(model, batched(x, 11), rebatcher())
    filled = calibrate(model, batched(x, 8, least=8), rebatcher(shape, least=8))
    assert filled.ranges.samples == 11
    assert filled.ranges.multiply_accumulates["fc1"] == pytest.approx(11 * 32 * 32)
    for key, distribution in exact.distributions.items():
        assert distribution.counts.sum() == 11 * 32
        np.testing.assert_allclose(filled.distributions[key].counts, distribution.counts, atol=1e-9)
        np.testing.assert_array_equal(filled.distributions[key].mean, distribution.mean)


def test_ragged_samples_count_once_each_with_the_batch_on_any_axis():
    proto = parse(
        "(float[time,batch,32] h0) => (float[time,batch,32] y) { y = MatMul(h0, w) }", w=weights(32, 32)
    )
    batches = [Batch("", {"h0": normal(time, size, 32)}, size, size) for time, size in [(3, 5), (16, 7)]]
    statistics = calibrate(ir.from_proto(proto), batches, rebatcher(("time", "batch", 32), least=4))
    assert statistics.distributions["h0@-1"].counts.sum() == pytest.approx((3 * 5 + 16 * 7) * 32)


def test_a_large_set_is_split_and_merges_to_the_same_graph(stages, monkeypatch):
    subject = Subject(stages, mlp(), {"h0": normal(100, 32)}, {"h0": normal(20, 32)})
    whole = subject.lower("int8")
    monkeypatch.setattr("pipeline.conversion.precision.calibrate.steps._SAMPLES_IN_A_SHARD", 30)
    split = subject.lower("int8")
    assert [stage.shards for stage in stages.ran if stage.name == "calibrate"] == [1, 4, 4, 4, 4]
    assert split.artifact.digest == whole.artifact.digest
    assert split.info.calibration_samples == 100


def test_one_pass_serves_every_method_precision_and_target(stages):
    data = {"h0": normal(40, 32)}
    for method in ("auto", "max"):
        subject = Subject(stages, mlp(), data, settings={"method": method})
        for precision, dialect in [("fp16", "tensorrt"), ("int8", "tensorrt"), ("int8", "onnxruntime")]:
            subject.lower(precision, dialect)
    names = [stage.name for stage in stages.ran]
    assert (names.count("calibrate"), names.count("quantize")) == (1, 4)  # a CPU has a search of its own


@pytest.mark.parametrize("data", [None, {"h0": normal(1, 32)}, {"h0": normal(1, 32).repeat(40, 0)}])
def test_without_telling_data_only_fp32_is_proved(stages, data):
    subject = Subject(stages, mlp(), data)
    with pytest.raises(ModelError, match="int8 needs calibration data"):
        subject.lower("int8")
    for precision in ("fp16", "bf16"):
        with pytest.raises(ModelError, match="the one validation sample" if data else "what values h0 takes"):
            subject.lower(precision)
    assert not subject.missed(subject.lower("fp32"), "fp32")


@pytest.mark.parametrize("given", ["validation", "range"])
def test_fp16_is_proved_on_validation_data_or_within_a_stated_range(stages, given):
    squares = parse("(float[batch,32] x) => (float[batch,32] y) { s = Mul(x, x)\n y = Sqrt(s) }")
    pixels = {"x": np.abs(normal(64, 32)) * 700}
    stated = {"x": {"shape": ["batch", 32], "range": [0, 1500]}}
    options = {"validation": pixels} if given == "validation" else {"inputs": stated}
    subject = Subject(stages, squares, None, **options)
    run = faithful_session(stages.folder(subject.lower("fp16")), stages.root)
    np.testing.assert_allclose(run(pixels)["y"], pixels["x"], rtol=0.002)


def test_a_model_that_makes_nan_names_the_layer_that_gets_it():
    proto = parse(
        "(float[batch,32] h0) => (float[batch,32] y) { r = Sqrt(h0)\n y = MatMul(r, w) }", w=weights(32, 32)
    )
    with pytest.raises(ModelError, match="NaN or infinity to y"):
        calibrate(ir.from_proto(proto), batched(normal(4, 32), 4), rebatcher())


def test_each_method_clips_where_it_should():
    x = np.append(normal(1_000_000), np.float32(30))
    counts = Distribution.of(x[:, None], 1).counts
    assert clip_value(counts, "max", 0) == pytest.approx(30, rel=0.01)
    assert clip_value(counts, "percentile", 99) == pytest.approx(np.percentile(np.abs(x), 99), rel=0.01)
    assert 3 < clip_value(counts, "entropy", 0) < 6

    def error(clip):
        return np.mean((INT8.snap(x * (127 / clip)) * (clip / 127) - x) ** 2)

    assert error(clip_value(counts, "mse", 0)) < 1.02 * min(map(error, np.geomspace(2, 30, 20)))


@given(st.lists(st.floats(0, 2.0**100, width=32), min_size=1, max_size=4), st.sampled_from([INT8, FP8]))
def test_scales_are_positive_and_reach_their_peaks(peaks, number_format):
    scale = number_format.scale_for(np.array(peaks))
    assert (scale > 0).all() and np.isfinite(scale).all()
    assert (scale * number_format.limit >= np.array(peaks) * (1 - 1e-6)).all()


def test_sizes_that_pass_from_one_piece_to_another_keep_their_length():
    model = graphs.parse(
        """(float[n, 1, h, w] x) => (float[n, 1, h, w] y) <int64[2] size> {
            size = Shape<start=2>(x)
            small = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
            lead = Shape<end=2>(small)
            sizes = Concat<axis=0>(lead, size)
            y = Resize(small, , , sizes)
        }"""
    )
    nodes = list(model.graph)
    first, second = cut(model, [nodes[:2], nodes[2:]], threads=1)
    for shape in [(2, 1, 4, 6), (1, 1, 9, 5)]:
        x = graphs.floats(*shape)
        np.testing.assert_array_equal(second(first({"x": x}))["y"], graphs.run(model, x=x)[0])
