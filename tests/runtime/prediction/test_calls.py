"""However samples are grouped, each gets its own answer, and every call lies within a profile."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, OutputSpec, Signature, TensorSpec
from pipeline.runtime.prediction import calls as calling
from pipeline.runtime.prediction.calls import Calls, Row
from pipeline.runtime.preprocess.layout import Layout

OUTPUTS = (
    OutputSpec("total", shape=("batch", 1)),
    OutputSpec("each", shape=("batch", "length")),
    OutputSpec("states", shape=(2, "batch")),
)


def calls(*profiles, outputs=OUTPUTS, batch="batch"):
    """Each profile is its least and largest batch, and its largest length."""
    ranges = tuple({batch: DimRange(a, a, b), "length": DimRange(1, 1, n)} for a, b, n in profiles)
    signature = Signature((TensorSpec("x", "float64", (batch, "length")),), ranges, outputs)
    sizes = []

    def run(arrays):
        signature.require_validated({"x": (x := arrays["x"]).shape})
        sizes.append(len(x))
        made = {"total": x.sum(1, keepdims=True), "each": 2 * x, "states": np.stack([x[:, 0], x[:, -1]])}
        return made if outputs else {"total": made["total"], "each": made["each"]}

    return Calls(Layout(signature), run), sizes


def rows_of(values):
    return (Row({"x": value[None]}, {"length": len(value)}) for value in values)


bounds = st.tuples(st.integers(1, 5), st.integers(0, 4)).map(lambda b: (b[0], sum(b)))


@given(bounds, bounds, st.lists(st.integers(1, 4), min_size=1, max_size=30))
def test_each_row_gets_its_own_answer_in_order(short, long, lengths):
    values = [number + np.arange(length) / 8 for number, length in enumerate(lengths)]
    answers = calls((*short, 2), (*long, 4))[0].of_rows(rows_of(values))
    assert answers["total"].tolist() == [[value.sum()] for value in values]
    assert answers["states"].tolist() == [[value[0], value[-1]] for value in values]
    assert isinstance(answers["each"], list)
    assert [each.tolist() for each in answers["each"]] == [(2 * value).tolist() for value in values]


@given(bounds, bounds, st.integers(1, 40))
def test_arrays_of_any_number_of_rows_give_what_one_call_would(short, long, count):
    x = np.arange(2.0 * count).reshape(count, 2)
    answers = calls((*short, 2), (*long, 4))[0].of_arrays({"x": x})
    np.testing.assert_array_equal(answers["each"], 2 * x, strict=True)
    np.testing.assert_array_equal(answers["states"], x.T, strict=True)


def test_batches_are_as_large_as_the_profile_of_their_length_allows():
    graph, sizes = calls((1, 8, 2), (1, 2, 4))
    graph.of_rows(rows_of([np.ones(2), np.ones(4)] * 9))
    assert sorted(sizes) == [1, 1, 2, 2, 2, 2, 8]


def test_rows_that_wait_for_their_like_hold_little_memory(monkeypatch):
    monkeypatch.setattr(calling, "_WAITING_BYTES", 40)
    graph, sizes = calls((1, 100, 4))
    assert graph.of_rows(rows_of(np.arange(20.0).reshape(10, 2)))["states"][:, 0].tolist() == [
        *range(0, 20, 2)
    ]
    assert sizes == [3, 3, 3, 1]


def test_an_answer_loses_the_padding_of_its_row():
    answers = calls((1, 1, 4))[0].of_rows([Row({"x": np.array([[1.0, 2, 0]])}, {"length": 2})])
    assert answers["each"][0].tolist() == [2, 4]


def test_no_rows_give_empty_outputs():
    answers = calls((1, 1, 4))[0].of_rows([])
    assert answers["total"].shape == (0, 1) and answers["each"] == []
    assert calls((1, 1, 4))[0].of_arrays({"x": np.ones((0, 2))})["total"].shape == (0, 1)


def test_a_release_that_declares_no_outputs_is_read_by_their_shapes():
    answers = calls((2, 2, 4), outputs=())[0].of_rows(rows_of([np.ones(1), np.ones(3), np.ones(1)]))
    assert answers["total"].tolist() == [[1], [3], [1]] and [*map(len, answers["each"])] == [1, 3, 1]


def test_an_axis_that_may_be_time_is_not_split():
    with pytest.raises(ModelError, match="cannot take frames 5"):
        calls((1, 4, 4), batch="frames")[0].of_arrays({"x": np.ones((5, 2))})


def test_an_output_of_the_whole_batch_is_not_shared_out():
    graph, _ = calls((1, 2, 4), outputs=(OutputSpec("total", shape=(2, 1)),))
    with pytest.raises(ModelError, match=r"total is \[2, 1\] for a batch of 2, so it has no part for each"):
        graph.of_arrays({"x": np.ones((4, 2))})


def mixing(function, first="batch", **options):
    signature = Signature((TensorSpec("x", "float64", (first, 2)),), ({"batch": DimRange(1, 1, 8)},))
    return Calls(Layout(signature), lambda arrays: {"y": function(arrays["x"])}, **options)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(("first", "count"), [("batch", 9), (8, 5)])
@pytest.mark.parametrize("function", [lambda x: x.cumsum(0), lambda x: x - x.mean(0)])
def test_rows_that_depend_on_each_other_are_neither_split_nor_filled_up(function, first, count, is_quantized):
    graph = mixing(function, first, is_quantized=is_quantized)
    x = np.random.default_rng(0).normal(size=(9, 2))
    np.testing.assert_array_equal(graph.of_arrays({"x": x[:8]})["y"], function(x[:8]))
    graph.of_arrays({"x": np.zeros((count, 2))})  # which shows nothing
    with pytest.raises(ModelError, match="depends on the other rows"):
        graph.of_arrays({"x": x[:count]})


def test_rows_that_share_only_a_scale_are_split():
    def rounded(x):
        return (x / (step := np.abs(x).max() / 127)).round() * step

    x = np.random.default_rng(0).normal(size=(20, 2))
    np.testing.assert_allclose(mixing(rounded, is_quantized=True).of_arrays({"x": x})["y"], x, atol=0.02)


def test_that_rows_are_apart_is_tried_once():
    graph, sizes = calls((1, 2, 4))
    for _ in range(2):
        graph.of_arrays({"x": np.arange(6.0).reshape(3, 2)})
    assert sizes == [2, 2, 1, 2, 1]
