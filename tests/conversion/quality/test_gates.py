"""What a score does to a run: to a conversion, to a checkpoint, and to the release that is current."""

import json

import numpy as np
import pytest

import pipeline
from pipeline.runtime.manifest import read_manifest
from pipeline.store import open_store
from tests.support.fleet import ran, rtx, statuses
from tests.support.gpu import stand_in
from tests.support.scored import accuracy, add_digits, digits, fitted, hold_out, retrain

pytestmark = pytest.mark.usefixtures("in_process")
PIXELS, CLASSES = digits()[1]
GOOD, SHIFTED = fitted(), fitted()[:, [1, 2, 3, 0, *range(4, 10)]]
LOOSE = {"min_cosine": 0, "max_relative_error": 9, "max_signal_error": 0.99, "search": False}


def only(report):
    (row,) = report.variants
    return row


def lossy():
    """As good as GOOD in fp32. A large term that all classes share leaves fp16 few digits for the rest."""
    return GOOD + np.float32(24)


def test_the_row_and_the_manifest_have_the_score_and_a_second_run_does_nothing(fleet):
    add_digits(fleet, precisions=["fp32", "int8"], quality={"max_drop": 0.05, "min": 0.8})
    assert {"labels", "predict", "score"} <= {stage.stage for stage in fleet.plan().to_run}
    report = fleet.run()
    for row in report.variants:
        with pipeline.load(str(fleet.out / row.release)) as model:
            scores = np.concatenate([model({"x": lot})["y"] for lot in np.array_split(PIXELS, 20)])
        assert row.task_score == pytest.approx(np.mean(scores.argmax(1) == CLASSES), abs=0.003)
        assert row.reference_score == pytest.approx(accuracy(GOOD, PIXELS, CLASSES))
        assert row.task_drop_low < row.task_drop < row.task_drop_high and row.task_conclusive
        assert (row.task_metric, row.task_samples, row.task_samples_available) == ("accuracy", 997, 997)
        assert (row.limits["task_drop"], row.limits["task_score"]) == (0.05, 0.8)
        recorded = read_manifest(open_store(str(fleet.out)), row.release).quality
        assert (recorded.score, recorded.scored_on) == (row.task_score, row.validated_on)
    assert not fleet.plan().to_run
    again = fleet.run()
    assert not ran(again)
    assert {row.task_score for row in again.variants} == {row.task_score for row in report.variants}


def test_an_engine_that_never_ran_is_scored_by_its_graph_and_says_so(fleet):
    fleet.zoo["targets"] = {"ada": rtx("sm89")}
    add_digits(fleet, precisions=["fp16"])
    row = only(fleet.run())
    assert row.status == "built" and row.task_score > 0.85
    assert json.loads((fleet.out / row.release / "manifest.json").read_text())["quality"]["scored_on"] is None


def test_a_validated_engine_says_when_its_score_is_not_its_own(fleet, in_process, monkeypatch):
    fleet.zoo["targets"] = {"ada": rtx("sm89")}
    model = add_digits(fleet, quality={"samples": 100})
    stand_in(monkeypatch)
    in_process.has_gpu = True
    assert "emulated" not in str(only(fleet.run()).warnings)
    in_process.has_gpu = False
    model["quality"]["samples"] = 200
    row = only(fleet.run())
    assert (row.status, row.task_samples) == ("validated", 200) and "emulated on a CPU" in str(row.warnings)


def test_max_drop_rejects_what_the_tolerance_passed_and_a_new_limit_measures_nothing(fleet):
    fleet.zoo["targets"] = {"ada": rtx("sm89")}
    model = add_digits(fleet, lossy(), precisions=["fp16"], tolerance={"fp16": LOOSE})
    assert only(fleet.run()).task_drop > 0.02
    model["quality"] = {"max_drop": 0.01}
    assert "above `quality.max_drop` 0.01" in fleet.plan().problems["digits/ada/fp16"]
    row = only(report := fleet.run())
    assert (row.status, row.failed_stage, ran(report)) == ("rejected", "score", {})
    assert "emulated on a CPU" in row.error and "95% interval" in row.error and "`search: false`" in row.error
    assert "the very files that were rejected" in row.deployed_error
    log = (fleet.out / "runs" / report.run_id / row.log).read_text()
    assert "y, validation set: " in log and "Task score: " in log and "Rejected in score: " in log


def test_a_variant_is_held_to_min_as_well(fleet):
    fleet.zoo["targets"] = {"ada": rtx("sm89")}
    least = accuracy(lossy(), PIXELS, CLASSES) - 0.005
    add_digits(fleet, lossy(), precisions=["fp16"], tolerance={"fp16": LOOSE}, quality={"min": least})
    row = only(fleet.run())
    assert "below `quality.min`" in row.error and "wider precision" in row.error


def test_a_checkpoint_below_min_is_not_converted(fleet):
    add_digits(fleet, quality={"min": 0.99})
    row = only(report := fleet.run())
    assert (row.status, row.task_score, row.task_samples) == ("rejected", None, 997)
    assert row.reference_score < row.limits["reference_score"] and "the checkpoint itself" in row.error
    assert "lower" not in ran(report) and not fleet.current("digits/cpu/fp32")


def test_a_first_checkpoint_at_chance_is_refused_unless_min_allows_it(fleet):
    model = add_digits(fleet, np.random.default_rng(0).normal(size=(64, 10)).astype(np.float32))
    row = only(fleet.run())
    assert row.reference_score > 0.05 and "where an untrained model may have 0.1" in row.error
    model["quality"] = {"min": 0}
    assert fleet.run().ok


def test_by_default_a_bad_checkpoint_replaces_no_release_and_gets_in_through_no_new_variant(fleet):
    model = add_digits(fleet)
    fleet.run()
    good = fleet.current("digits/cpu/fp32")
    retrain(fleet, SHIFTED)
    model["precisions"] = ["fp32", "fp16"]
    report = fleet.run()
    assert set(statuses(report).values()) == {"rejected"} and not report.deployed_failing
    assert all("above `quality.max_drop_from_current` 0.05" in row.error for row in report.variants)
    assert ran(report)["predict"] == 1  # the manifest has the current release's score
    assert (fleet.current("digits/cpu/fp32"), fleet.current("digits/cpu/fp16")) == (good, None)
    assert not ran(fleet.run())
    model["quality"] = {"max_drop_from_current": 0.99}
    assert fleet.run().ok


def test_a_slightly_worse_checkpoint_passes_by_default_and_misses_a_tighter_limit(fleet):
    model = add_digits(fleet, quality={"max_drop_from_current": 0.001})
    fleet.run()
    assert 0.001 < accuracy(GOOD, PIXELS, CLASSES) - accuracy(fitted(400), PIXELS, CLASSES) < 0.05
    retrain(fleet, fitted(400))
    assert not fleet.run().ok
    del model["quality"]
    assert fleet.run().ok


def test_on_new_labelled_samples_the_current_release_is_scored_again(fleet):
    add_digits(fleet)
    fleet.run()
    harder = np.where(np.arange(997) % 3, CLASSES, (CLASSES + 5) % 10)
    hold_out(fleet, PIXELS, harder)
    retrain(fleet, fitted(790))
    row = only(fleet.run())
    assert row.ok and row.task_score < 0.65  # far below the score on record, and as good as that release

    weak = fitted(20)
    easier = ((PIXELS @ GOOD).argmax(1) == CLASSES) & (np.arange(997) < 900)
    hold_out(fleet, PIXELS[easier], CLASSES[easier])
    retrain(fleet, weak)
    assert accuracy(weak, PIXELS[easier], CLASSES[easier]) > row.task_score
    current = accuracy(fitted(790), PIXELS[easier], CLASSES[easier])
    assert f"where the current release has {current:.4g}" in only(fleet.run()).error


def test_a_release_from_before_the_labels_is_protected_and_gains_a_score_without_a_new_release(fleet):
    model = add_digits(fleet)
    labels = model["data"].pop("labels")
    model["data"]["columns"] = "x"
    first = only(fleet.run())
    assert (
        first.task_metric is None
        and "quality" not in (fleet.out / first.release / "manifest.json").read_text()
    )
    model["data"]["labels"] = labels
    retrain(fleet, SHIFTED)
    assert "where the current release has" in only(fleet.run()).error
    retrain(fleet, GOOD)
    assert only(fleet.run()).release == first.release
    retrain(fleet, fitted(20))
    assert ran(fleet.run())["predict"] == 1  # its later validation has the score


def test_a_current_release_that_cannot_be_scored_holds_back_its_successor(fleet):
    model = add_digits(fleet)
    model["data"] = {"validation": "holdout.npz", "columns": "x"}
    fleet.run()
    model["data"]["labels"] = "label"
    hold_out(fleet, PIXELS[:, :60], CLASSES)
    retrain(fleet, GOOD[:60])
    assert "does not take today's inputs" in only(fleet.run()).error
    assert fleet.run(accept_breaking=True).ok


def test_a_release_that_falls_below_min_on_todays_labels_is_said_to_be_deployed(fleet):
    model = add_digits(fleet, quality={"min": 0.8})
    fleet.run()
    hold_out(fleet, PIXELS, np.where(np.arange(997) % 2, CLASSES, 0))
    assert "on today's samples, accuracy 0.49" in only(fleet.run()).deployed_error
    retrain(fleet, SHIFTED)
    assert "on today's samples, accuracy 0.49" in only(fleet.run()).deployed_error
    model["source"] = "nowhere.onnx"
    assert not only(fleet.run()).deployed_error
    model["quality"]["min"] = 0.99
    assert "by the figures in its manifest" in only(fleet.run()).deployed_error


def test_too_few_samples_are_said_to_be_that(fleet):
    add_digits(fleet, quality={"max_drop": 0.01, "samples": 20})
    row = only(fleet.run())
    assert (row.ok, row.task_conclusive, row.task_samples, row.task_samples_available) == (
        True,
        False,
        20,
        997,
    )
    assert any("too few to tell" in text and "Raise `quality.samples`" in text for text in row.warnings)


def test_a_loss_is_gated_the_other_way_round(fleet):
    model = add_digits(fleet, quality={"metric": "log_loss", "max": 1})
    assert "above `quality.max` 1" in only(fleet.run()).error
    retrain(fleet, GOOD * 8)
    assert only(fleet.run()).task_higher_is_better is False
    del model["quality"]["max"]
    retrain(fleet, GOOD)
    assert "max_drop_from_current" in only(fleet.run()).error


def test_a_release_that_cannot_take_todays_inputs_still_has_its_recorded_score(fleet):
    add_digits(fleet)
    fleet.run()
    hold_out(fleet, PIXELS[:, :60], CLASSES)
    retrain(fleet, SHIFTED[:60])
    del fleet.models["digits"]["data"]["calibration"]
    assert "its own day's samples" in only(fleet.run(accept_breaking=True)).error


def test_a_rejection_does_not_advise_more_float_where_the_search_may_spare_none(fleet):
    tolerance = {"int8": {**LOOSE, "search": True, "min_quantized_share": 1}}
    add_digits(fleet, lossy(), precisions=["int8"], tolerance=tolerance, quality={"max_drop": 0.001})
    error = only(fleet.run()).error
    assert "Give calibration data that has labels too, lower `min_quantized_share`" in error
    assert "keep_float" not in error
    np.save(fleet.folder / "y.npy", CLASSES)
    fleet.models["digits"]["data"] |= {"labels": "y.npy", "columns": "x"}
    assert "Put labels in a column or subfolder of both" in only(fleet.run()).error
