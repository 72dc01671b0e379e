import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, Signature, TensorSpec
from tests.support.samples import FEATURES, Sampled, factory, features, signature


def _saved(file, **arrays):
    np.savez(file, **arrays)
    return file


def _as_set(rows):
    return {row.tobytes() for row in rows}


def test_with_no_data_validation_is_random_and_nothing_is_calibrated_on(tmp_path):
    sampled = Sampled(tmp_path, FEATURES, {})
    assert (sampled.info.validation_data, sampled.info.calibration_samples) == ("random", 0)
    assert len(_as_set(sampled.rows("x"))) == sampled.info.validation_samples == 32
    assert not sampled.result.artifact.subfolder("calibration").files
    assert {b.name: b.arrays["x"].shape[0] for b in sampled.batches("shapes")} == {
        "opt": 4,
        "min": 1,
        "max": 8,
    }
    assert Sampled(tmp_path, FEATURES, {}).result == sampled.result


@pytest.mark.parametrize(
    ("count", "expected"), [(1, (0, 1)), (2, (1, 1)), (20, (16, 4)), (27, (20, 7)), (99, (20, 10))]
)
def test_calibration_samples_are_held_out_for_validation(tmp_path, count, expected):
    data = {"calibration": _saved(tmp_path / "d.npz", x=features(count))}
    sampled = Sampled(tmp_path, FEATURES, data, calibration={"samples": 20}, validation={"samples": 10})
    assert sampled.info.validation_data == "held-out calibration"
    assert (sampled.info.calibration_samples, sampled.info.validation_samples) == expected
    if count > 1:
        assert not _as_set(sampled.rows("x")) & _as_set(sampled.rows("x", "calibration"))


def test_no_copy_of_a_held_out_sample_is_calibrated_on(tmp_path):
    sampled = Sampled(
        tmp_path, FEATURES, {"calibration": _saved(tmp_path / "d.npz", x=np.tile(features(4), (3, 1)))}
    )
    assert (sampled.info.overlap, sampled.info.calibration_samples) == (0, 9)


def test_overlap_is_reported(tmp_path):
    x = features(12)
    data = {
        "calibration": _saved(tmp_path / "c.npz", x=x[:8]),
        "validation": _saved(tmp_path / "v.npz", x=x[5:]),
    }
    (warning,) = Sampled(tmp_path, FEATURES, data).info.warnings
    assert "overlap: 3 of 7 validation samples" in warning


def test_the_order_of_the_data_changes_no_batch(tmp_path):
    forward, backward = (
        Sampled(tmp_path, FEATURES, {"calibration": _saved(tmp_path / "d.npz", x=features(30)[::step])})
        for step in (1, -1)
    )
    assert forward.result == backward.result


def test_a_fixed_batch_is_filled_with_repeats_that_do_not_count(tmp_path):
    sampled = Sampled(
        tmp_path, signature(("x", "float32", (4, 3))), _saved(tmp_path / "d.npz", x=features(6))
    )
    assert [(b.count, b.size, b.arrays["x"].shape) for b in sampled.batches()] == [
        (4, 4, (4, 3)),
        (2, 4, (4, 3)),
    ]
    np.testing.assert_array_equal(sampled.rows("x"), features(6))


@pytest.mark.parametrize(("scale", "counts"), [(2.0, [4, 1]), ([2.0, 3.0, 2.0, 2.0, 3.0], [3, 2])])
def test_samples_share_a_batch_only_if_they_share_its_scalars(tmp_path, scale, counts):
    scaled = signature(("x", "float32", ("batch", 3)), ("scale", "float32", ()))
    batches = Sampled(tmp_path, scaled, _saved(tmp_path / "d.npz", x=features(5), scale=scale)).batches()
    assert [batch.count for batch in batches] == counts
    assert (batches[0].arrays["scale"].shape, batches[0].arrays["scale"]) == ((), 2)


def test_the_batch_axis_need_not_be_first(tmp_path):
    x = np.arange(80, dtype=np.float32).reshape(8, 5, 2)
    batch, _ = Sampled(
        tmp_path, signature(("x", "float32", (5, "batch", 2))), _saved(tmp_path / "d.npz", x=x)
    ).batches()
    np.testing.assert_array_equal(batch.arrays["x"], x[:4].transpose(1, 0, 2))


def test_whole_calls_are_never_cut_or_stacked(tmp_path):
    inputs = (("x", "float32", ("nodes", 3)), ("edges", "int64", (2, "links")))
    graphs = signature(*inputs, nodes=(2, 5, 9), links=(1, 4, 9))
    entry = factory(tmp_path, "for n in (5, 7):\n    yield np.ones((n, 3)), np.full((2, n - 1), n - 1)")
    sampled = Sampled(tmp_path, graphs, {"validation": entry})
    assert [batch.arrays["x"].shape for batch in sampled.batches()] == [(5, 3), (7, 3)]
    assert all(b.arrays["edges"].max() < len(b.arrays["x"]) for b in sampled.batches("shapes"))


def test_the_rows_of_a_square_matrix_are_not_samples(tmp_path):
    square = signature(("x", "float32", ("n", "n")), n=(2, 3, 4))
    sampled = Sampled(tmp_path, square, _saved(tmp_path / "d.npz", x=features(6).reshape(2, 3, 3)))
    assert [batch.arrays["x"].shape for batch in sampled.batches()] == [(3, 3), (3, 3)]
    assert [batch.arrays["x"].shape for batch in sampled.batches("shapes")] == [(3, 3), (2, 2), (4, 4)]


def test_made_up_corners_exercise_the_mask(tmp_path):
    inputs = (("ids", "int64", ("batch", "n"), (1, 9)), ("attention_mask", "int64", ("batch", "n"), (1, 1)))
    corners = {
        b.name: b.arrays for b in Sampled(tmp_path, signature(*inputs, n=(1, 8, 16)), {}).batches("shapes")
    }
    assert corners["opt"]["attention_mask"].sum(axis=1).tolist() == [8, 8, 8, 6]
    assert corners["min"]["attention_mask"].tolist() == [[1]]


_RANGES = st.lists(st.integers(1, 6), min_size=3, max_size=3).map(lambda sizes: DimRange(*sorted(sizes)))


@settings(max_examples=30)
@given(st.lists(st.fixed_dictionaries({"batch": _RANGES, "n": _RANGES}), min_size=1, max_size=3), st.data())
def test_every_sample_arrives_once_in_a_batch_within_one_profile(tmp_path_factory, profiles, data):
    folder = tmp_path_factory.mktemp("profiles")
    allowed = [n for profile in profiles for n in range(profile["n"].min, profile["n"].max + 1)]
    lengths = data.draw(st.lists(st.sampled_from(allowed), min_size=1, max_size=12))
    ragged = Signature((TensorSpec("x", "int64", ("batch", "n")),), tuple(profiles))
    entry = factory(folder, f"return [np.full(n, i) for i, n in enumerate({lengths})]")
    sampled = Sampled(folder, ragged, {"validation": entry})
    assert sorted(row.tolist() for row in sampled.rows("x")) == [[i] * n for i, n in enumerate(lengths)]
    for size, n in (batch.arrays["x"].shape for batch in sampled.batches()):
        assert any(
            p["batch"].min <= size <= p["batch"].max and p["n"].min <= n <= p["n"].max for p in profiles
        )
    corners = [(batch.name, batch.arrays["x"].shape) for batch in sampled.batches("shapes")]
    assert corners == [(name, (sizes["batch"], sizes["n"])) for name, sizes in ragged.cases()]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("yield np.ones(3)\nyield {}['key']", r"make:samples raised KeyError at .*make\.py:4"),
        ("return {'x': np.ones((2, 3))}", "returned a dict, not samples"),
        ("yield np.ones(3), 7", r"sample 0: it has 2 unnamed values, and the model takes x"),
    ],
)
def test_a_bad_factory_is_named(tmp_path, body, message):
    with pytest.raises(ModelError, match=message):
        Sampled(tmp_path, FEATURES, {"validation": factory(tmp_path, body)})


def test_the_search_gets_corners_made_of_calibration_samples_alone(tmp_path):
    np.save(tmp_path / "x.npy", features(40))
    sampled = Sampled(tmp_path, FEATURES, {"calibration": tmp_path / "x.npy"})
    corners = sampled.batches("calibration-shapes")
    assert [(batch.name, batch.size) for batch in corners] == [("opt", 4), ("min", 1), ("max", 8)]
    calibrated = {row.tobytes() for row in sampled.rows("x", "calibration")}
    assert {row.tobytes() for row in sampled.rows("x", "calibration-shapes")} <= calibrated
