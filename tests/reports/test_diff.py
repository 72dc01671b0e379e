import pytest

from pipeline.reports.diff import baseline_runs, compare, diff_lines
from pipeline.reports.run_files import write_run
from pipeline.reports.thresholds import Thresholds
from pipeline.store import open_store
from tests.support.reports import run, variant

FIGURES = {
    "relative_error": 0.04,
    "cosine": 0.999,
    "top1_agreement": 0.99,
    "artifact_bytes": 1000,
    "latency_ms": 10,
}


def changes(earlier, later):
    return {change.variant.model: change for change in compare(earlier, later, Thresholds()).changes}


def regressions(before, after):
    """From one release to the next."""
    return changes([run(variant(**before))], run(variant(**after, release="next")))["resnet"].regressions


@pytest.mark.parametrize(
    ("figure", "within", "past", "said"),
    [
        ("relative_error", 0.049, 0.051, "relative error 0.04 -> 0.051"),
        ("cosine", 0.998, 0.99, "cosine 0.99900 -> 0.99000"),
        ("top1_agreement", 0.98, 0.96, "top-1 agreement 99.0% -> 96.0%"),
        ("artifact_bytes", 1090, 1200, "size 1.0 kB -> 1.2 kB"),
        ("latency_ms", 12, 13, "latency 10 ms -> 13 ms"),
    ],
)
def test_a_figure_regresses_only_past_its_threshold(figure, within, past, said):
    def after(value):
        return regressions(FIGURES, FIGURES | {figure: value})

    assert after(within) == after(None) == []
    assert after(past) == [said]
    assert regressions(FIGURES | {figure: past}, FIGURES) == []


def test_a_release_that_is_timed_again_has_regressed_only_if_it_ran_on_something_else():
    before, after = (variant(latency_ms=ms, validated_on="onnxruntime 1") for ms in (10, 20))
    assert changes([run(before)], run(after)) == {}
    after.validated_on = "onnxruntime 2"
    assert changes([run(before)], run(after))["resnet"].regressions == [
        "latency 10 ms -> 20 ms (on onnxruntime 1, then onnxruntime 2)"
    ]


def test_rounding_and_jitter_are_not_regressions():
    before, after = {"relative_error": 1e-7, "latency_ms": 0.01}, {"relative_error": 9e-7, "latency_ms": 0.05}
    assert regressions(before, after) == []


def test_new_failures_regress_and_name_the_input_that_changed():
    inputs = {"source": "a", "data": "b"}
    failed = {"status": "failed", "failed_stage": "export", "error": "Bad key."}
    earlier = run(
        variant("breaks", inputs=inputs),
        variant("still", **failed),
        variant("heals", **failed),
        variant("gone"),
    )
    later = run(
        variant("breaks", inputs=inputs | {"source": "c"}, **failed),
        variant("still", **failed),
        variant("heals"),
        variant("new"),
        variant("stillborn", **failed),
    )
    diff = compare([earlier], later, Thresholds())
    assert [line.plain for line in diff_lines(diff)][:4] == [
        "regressed breaks/cpu/fp32  (changed: source)",
        "  was validated, now failed in export: Bad key.",
        "regressed stillborn/cpu/fp32",
        "  added, and failed in export: Bad key.",
    ]
    assert {change.variant.model: change.notes for change in diff.changes[2:]} == {
        "gone": ["removed"],
        "heals": ["was failed, now validated"],
        "new": ["added, validated"],
    }
    assert diff.unchanged == 1


@pytest.mark.parametrize(
    "partial",
    [run(variant("a"), only=("a*",)), run(variant("a"), variant("b", status="failed"), interrupted=True)],
)
def test_a_partial_run_makes_no_other_model_look_removed_added_or_broken(partial):
    whole = run(variant("a"), variant("b"))
    for diff in (compare([whole], partial, Thresholds()), compare([partial], whole, Thresholds())):
        assert (diff.changes, diff.unchanged, diff.not_compared) == ([], 1, 1)


def test_a_model_that_only_matches_and_is_gone_is_removed():
    found = changes([run(variant("a1"), variant("a2"), variant("b"))], run(variant("a1"), only=("a*",)))
    assert {model: change.notes for model, change in found.items()} == {"a2": ["removed"]}


def test_a_run_made_with_only_hides_no_regression_of_the_next_night(tmp_path):
    store = open_store(tmp_path)
    write_run(store, run(variant("b", status="failed"), run_id="0"))
    write_run(store, run(variant("a", status="failed"), variant("b"), run_id="1"))
    write_run(store, run(variant("a"), run_id="2", only=("a",)))
    write_run(store, tonight := run(variant("a"), variant("b", status="rejected"), run_id="3"))
    earlier = baseline_runs(store, "3")
    assert [each.run_id for each in earlier] == ["2", "1"]
    assert [(model, bool(change.regressions)) for model, change in changes(earlier, tonight).items()] == [
        ("b", True)
    ]


@pytest.mark.parametrize(
    ("metric", "is_higher_better", "within", "past"),
    [("accuracy", True, 0.895, 0), ("rmse", False, 0.905, 1.5)],
)
def test_a_task_score_that_got_worse_regresses(metric, is_higher_better, within, past):
    def scoring(score):
        return {"task_metric": metric, "task_score": score, "task_higher_is_better": is_higher_better}

    assert regressions(scoring(0.9), scoring(within)) == regressions(scoring(past), scoring(0.9)) == []
    assert regressions(scoring(0.9), scoring(past)) == [f"{metric} 0.9 -> {past}"]
    assert regressions(scoring(0.9), scoring(float("nan"))) == [f"{metric} 0.9 -> nan"]


@pytest.mark.parametrize(
    ("after", "said"),
    [
        ({"task_metric": "accuracy", "task_score": 0.5}, "accuracy 0.9 -> 0.5"),
        ({"task_metric": "f1", "task_score": 0.5, "release": "next"}, "accuracy 0.9 -> f1 0.5"),
        ({"release": "next"}, "accuracy 0.9 -> not scored"),
    ],
)
def test_a_score_of_the_same_release_or_of_another_metric_is_only_noted(after, said):
    old, new = variant(task_metric="accuracy", task_score=0.9), variant(**after)
    change = changes([run(old)], run(new))["resnet"]
    assert (change.regressions, change.notes[-1], change.before, change.after) == ([], said, old, new)


def test_a_variant_that_passes_again_is_compared_with_what_was_served_meanwhile(tmp_path):
    store, scoring = open_store(tmp_path), {"task_metric": "accuracy"}
    nights = [variant(task_score=0.5, **scoring), variant(task_score=0.87, **scoring)]
    for number, row in enumerate([*nights, variant(status="failed"), variant(status="rejected")]):
        write_run(store, run(row, run_id=str(number)))
    later = run(variant(task_score=0.61, release="next", **scoring), run_id="4")
    (change,) = compare(baseline_runs(store, "4"), later, Thresholds(), store).changes
    assert change.regressions == ["accuracy 0.87 -> 0.61"] and "was rejected, now" in change.notes[-1]
