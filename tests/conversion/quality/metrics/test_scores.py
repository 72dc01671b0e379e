"""Each metric, reduced batch by batch, against its library on the whole arrays."""

import json
from typing import get_args

import numpy as np
import pytest
from scipy import special, stats
from seqeval import metrics as seqeval
from sklearn import metrics

from pipeline.conversion.quality.metrics.own import OwnMetric
from pipeline.conversion.quality.metrics.rows import load_rows, save_rows
from pipeline.conversion.quality.metrics.scoring import scorer_for
from pipeline.core.batches import Batch
from pipeline.core.errors import ModelError
from pipeline.core.task_metrics import METRICS, MetricName
from tests.support.scoring import classified, compare, reduced, score

approx = pytest.approx


def test_every_name_has_traits_and_a_scorer():
    assert set(METRICS) == set(get_args(MetricName))
    assert [name for name in METRICS if not scorer_for(name).higher_is_better] == ["log_loss", "rmse", "wer"]


@pytest.mark.parametrize("form", ["logits", "probabilities", "log probabilities", "one-hot labels"])
def test_classes(form):
    logits, labels = classified()
    chances, best = special.softmax(logits.astype(float), axis=1), logits.argmax(1)
    outputs = {"probabilities": chances, "log probabilities": np.log(chances)}.get(form, logits)
    given = np.eye(8)[labels] if form == "one-hot labels" else labels
    expected = {
        "accuracy": metrics.accuracy_score(labels, best),
        "top5": metrics.top_k_accuracy_score(labels, logits, k=5),
        "f1": metrics.f1_score(labels, best, average="macro"),
        "auc": metrics.roc_auc_score(labels, chances, multi_class="ovr"),
        "log_loss": metrics.log_loss(labels, chances),
    }
    assert {name: score(name, outputs.astype("f4"), given) for name in expected} == approx(expected)


@pytest.mark.parametrize("form", ["two logits", "one logit", "one probability", "no class axis"])
def test_two_classes(form):
    logits, labels = classified(classes=2)
    lead = logits[:, 1] - logits[:, 0]
    chance = special.expit(lead)
    outputs = {"two logits": logits, "one logit": lead[:, None], "one probability": chance[:, None]}
    expected = {
        "accuracy": metrics.accuracy_score(labels, lead > 0),
        "f1": metrics.f1_score(labels, lead > 0),
        "auc": metrics.roc_auc_score(labels, lead),
        "log_loss": metrics.log_loss(labels, chance),
    }
    assert {name: score(name, outputs.get(form, lead), labels) for name in expected} == approx(expected, 1e-5)


def test_several_classes_for_a_sample_whose_labels_stop_early():
    logits = classified(classes=4)[0]
    truth = (logits + classified(classes=4, seed=1)[0] > 1).astype(int)
    labels = [np.trim_zeros(row, "b") for row in truth]
    assert score("accuracy", logits, labels) == approx(metrics.accuracy_score(truth, logits > 0))
    assert score("f1", logits, labels) == approx(metrics.f1_score(truth, logits > 0, average="macro"))
    assert score("auc", logits, labels) == approx(metrics.roc_auc_score(truth, logits))


def test_a_model_that_gives_the_class_itself():
    logits, labels = classified()
    for name in ("accuracy", "f1"):
        assert score(name, logits.argmax(1), labels) == score(name, logits, labels)


def test_a_thousand_classes_leave_a_few_numbers():
    rows = reduced(scorer_for("top5"), *classified(classes=1000))
    assert sum(array.nbytes for array in rows[0].values()) < 40


def test_quantities():
    random = np.random.default_rng(0)
    labels = random.normal(size=50)
    outputs = (labels + random.normal(size=50) * np.arange(50))[:, None].astype("f4")
    assert score("rmse", outputs, labels) == approx(metrics.root_mean_squared_error(labels, outputs))
    assert score("spearman", outputs, labels) == approx(stats.spearmanr(outputs[:, 0], labels).statistic)
    assert score("spearman", outputs * 0, labels) == 0


def test_entities_are_counted_as_seqeval_counts_them(tmp_path):

    tags = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    (tmp_path / "labels.json").write_text(json.dumps(tags))
    logits, truth = classified(30 * 12, 5)
    logits, truth = logits.reshape(30, 12, 5), truth.reshape(30, 12)
    truth[:, [0, 4]] = -100
    labels = [row[: 6 + index % 7] for index, row in enumerate(truth)]
    counted = [np.flatnonzero(row >= 0) for row in labels]
    true, found = (
        [[tags[each] for each in row[places]] for row, places in zip(side, counted, strict=True)]
        for side in (truth, logits.argmax(2))
    )
    assert score("token_f1", logits, labels, assets=tmp_path) == approx(seqeval.f1_score(true, found))
    unnamed = metrics.f1_score(np.hstack(true), np.hstack(found), average="macro")
    assert score("token_f1", logits, labels) == approx(unnamed)


def test_an_answer_is_sought_only_in_the_passage():
    ids = np.array([[101, 7, 8, 102, 20, 21, 22, 23, 102, 0]] * 2)
    starts, ends = np.zeros((2, 2, 10), "f4")
    starts[:, [0, 1, 4, 9]], ends[:, [0, 2, 5, 9]] = [0, 9, 5, 9], [0, 9, 5, 9]
    starts[1, 0] = 20  # prefers no answer
    inputs, outputs = (
        {"input_ids": ids, "attention_mask": ids > 0},
        {"start_logits": starts, "end_logits": ends},
    )
    spans = np.array([[7, 7], [5, 7]])
    assert score("token_f1", outputs, [spans, spans], inputs) == approx(2 / 5)
    assert score("token_f1", outputs, [spans, np.zeros((0, 2), int)], inputs) == approx((2 / 5 + 1) / 2)


@pytest.mark.parametrize("channels_last", [False, True])
def test_mean_iou_of_maps_that_are_smaller_than_their_masks(channels_last):
    import torch

    random = np.random.default_rng(0)
    logits, masks = random.normal(size=(9, 3, 6, 8)).astype("f4"), random.integers(3, size=(9, 24, 32))
    masks[:, 0], masks[:, 1] = 255, -100
    best = torch.nn.functional.interpolate(torch.tensor(logits), (24, 32), mode="bilinear").argmax(1).numpy()
    expected = metrics.jaccard_score(masks[:, 2:].ravel(), best[:, 2:].ravel(), average="macro")
    assert score("mean_iou", np.moveaxis(logits, 1, 3) if channels_last else logits, masks) == approx(
        expected
    )
    assert score("mean_iou", best, masks) == approx(expected)


def test_mean_average_precision():
    labels = [np.array([[0, 0, 10, 10, 0], [20, 20, 30, 30, 3]], float)] * 9 + [np.zeros((0, 5))]
    boxes = np.array([[[0, 0, 10, 10], [20, 20, 30, 30], [0, 0, 0, 0]]] * 10, "f4")
    exact = {
        "boxes": boxes,
        "scores": np.tile([0.9, 0.8, 0], (10, 1)),
        "labels": np.tile([0, 3, -1], (10, 1)),
    }
    exact["scores"][9] = 0.1
    loose = exact | {"boxes": boxes - np.array([[0, 0, 0, 0], [0, 0, 0, 2.8], [0, 0, 0, 0]], "f4")}
    drop = compare("map", loose, exact, labels)
    # An IoU of 0.72 passes five of the ten thresholds, in one class of two.
    assert (drop.reference_score, drop.score) == approx((1, 0.75))
    assert drop.low < 0.25 < drop.high
    assert score("map", exact | {"scores": exact["scores"] * 0}, labels) == 0


def test_word_errors_are_counted_over_the_set_whatever_the_case_and_punctuation():
    scorer = scorer_for("wer")
    rows = scorer.reduce_texts(
        [" Hello,  world!", "", "a b x d e f g"], ["HELLO WORLD", "gone", "a b c d e f"]
    )
    assert scorer.score(rows) == approx(3 / 9)


def test_frames_are_read_as_ctc(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "L": 3, "<unk>": 4}))
    (tmp_path / "config.json").write_text('{"model_type": "wav2vec2"}')
    frames = np.eye(5, dtype="f4")[[[2, 2, 3, 0, 3, 1, 1, 2, 0]] * 2]
    assert score("wer", frames, ["all a", "al a"], assets=tmp_path) == 1 / 4


def test_retrieval_overlap():
    random = np.random.default_rng(0)
    reference = random.normal(size=(80, 16)).astype("f4")
    moved = reference + random.normal(size=(80, 16)).astype("f4") * 0.3
    ours, theirs = (metrics.pairwise.cosine_distances(each).argsort()[:, 1:11] for each in (moved, reference))
    expected = np.mean([len({*a} & {*b}) / 10 for a, b in zip(ours, theirs, strict=True)])
    drop = compare("retrieval_overlap", moved, reference, None)
    assert (drop.score, drop.reference_score) == approx((expected, 1))
    copies = np.repeat(reference[:4], 20, axis=0)
    assert compare("retrieval_overlap", copies + moved * 1e-3, copies, None).score == 1


def test_a_function_gets_the_whole_set_after_it_was_stored(tmp_path):
    logits, labels = classified()
    calls = []

    def median(outputs, labels):
        calls.append((outputs["output"].copy(), labels))
        outputs["output"][:] = 0
        return 1

    scorer = OwnMetric("median", function=median)
    ragged = [np.arange(label) for label in labels]
    for given in (labels.tolist(), ragged, [f"class {label}" for label in labels]):
        save_rows(tmp_path, reduced(scorer, logits, given))
        rows = load_rows(tmp_path)
        assert scorer.score(rows) == scorer.score(rows) == 1
        np.testing.assert_array_equal(calls[-1][0], logits)
        assert all(np.array_equal(*pair) for pair in zip(calls[-1][1], given, strict=True))


def test_a_batch_axis_that_is_not_the_first():
    logits, labels = classified(12, 5)
    scorer = scorer_for("accuracy")
    rows = scorer.reduce(Batch("", {}, 3, 3), {"y": logits.reshape(4, 3, 5)}, labels.reshape(4, 3).T)
    assert scorer.score(rows) == approx((logits.argmax(1) == labels).mean())


LOGITS, LABELS = classified(14, 4)


@pytest.mark.parametrize(
    ("metric", "outputs", "labels", "options", "message"),
    [
        ("accuracy", LOGITS, LABELS + 1, {}, "A label is 4, and the model has the classes 0 to 3"),
        ("accuracy", LOGITS, LABELS - 1, {}, "numbered from 0"),
        ("accuracy", LOGITS, LABELS + 0.5, {}, "rmse or spearman"),
        ("accuracy", LOGITS, LABELS, {"sorted_classes": 3}, "name 3 classes and the model has 4"),
        ("accuracy", LOGITS * np.nan, LABELS, {}, "has NaN or infinity"),
        ("accuracy", {"a": LOGITS, "b": LOGITS}, LABELS, {}, "returns a, b. Set `quality.output`"),
        ("accuracy", LOGITS, LABELS, {"output": "logit"}, "`quality.output` is logit"),
        ("accuracy", np.ones((14, 3, 4), "f4"), LABELS, {}, r"shape \[3, 4\]"),
        ("top5", LOGITS, LABELS, {}, "always 1"),
        ("auc", LOGITS, LABELS * 0, {}, "undefined on these 14 samples: all the labels are the same"),
        ("auc", LABELS, LABELS, {}, "needs scores"),
        ("rmse", LOGITS, LABELS, {}, r"output of shape \[4\] for each sample against a label of shape \[\]"),
        ("rmse", LOGITS[:, 0] - np.inf, LABELS, {}, "has NaN or infinity"),
        ("mean_iou", np.ones((14, 2, 5, 5), "f4"), np.full((14, 5, 5), 2), {}, "A mask has the class 2"),
        ("map", LOGITS, LABELS, {}, "needs the outputs boxes, scores and labels"),
        ("wer", np.ones((14, 3, 4), "f4"), ["a"] * 14, {}, "needs a CTC tokenizer"),
        ("retrieval_overlap", np.ones((14, 3, 4), "f4"), None, {}, "pooled embedding"),
    ],
)
def test_what_cannot_be_scored_is_refused(metric, outputs, labels, options, message):
    with pytest.raises(ModelError, match=message):
        score(metric, outputs, labels, **options)


def test_sorted_names_do_not_fit_a_detector_that_keeps_class_0_for_the_background():
    found = {"boxes": np.array([[[0.0, 0, 9, 9]]]), "scores": np.ones((1, 1)), "labels": np.array([[2]])}
    with pytest.raises(ModelError, match="nothing says which output is which"):
        score("map", found, [np.array([[0, 0, 9, 9, 1]])], sorted_classes=2)
