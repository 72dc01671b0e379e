"""Each metric from a zoo's files to the report, against a score that is taken without convert-fleet."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser
from PIL import Image
from scipy import special, stats
from sklearn import metrics

from tests.support.clip import add_clip
from tests.support.encoder_decoders import save_text_model
from tests.support.fleet import ran
from tests.support.generation import VOCABULARY, byte_tokenizer
from tests.support.scored import DIMS, add_digits, digits, fitted, hold_out, retrain

pytestmark = pytest.mark.usefixtures("in_process")
PIXELS, CLASSES = digits()[1]
LOGITS = PIXELS @ (8 * fitted())
OWN = """
def recall_of(outputs, labels, positive, token):
    assert len(token) > 8, token
    return (outputs["y"].argmax(axis=1)[labels == positive] == positive).mean()
"""


def assert_scores(fleet, expected):
    report = fleet.run()
    assert report.ok, [row.error for row in report.variants]
    for row in report.variants:
        assert row.reference_score == pytest.approx(expected, abs=1e-5)
        assert row.task_score == pytest.approx(expected, abs=1e-5 if row.precision == "fp32" else 0.03)
        assert row.task_drop_low <= row.task_drop <= row.task_drop_high
    assert not ran(fleet.run())
    return report.variants


def add_graph(fleet, text, weights, **keys):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, fleet.folder / "net.onnx")
    fleet.models["net"] = {"name": "net", "source": "net.onnx", "dims": DIMS, **keys}


def write_lines(file, rows):
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("top5", lambda: metrics.top_k_accuracy_score(CLASSES, LOGITS, k=5)),
        ("f1", lambda: metrics.f1_score(CLASSES, LOGITS.argmax(1), average="macro")),
        ("auc", lambda: metrics.roc_auc_score(CLASSES, special.softmax(LOGITS, 1), multi_class="ovr")),
        ("log_loss", lambda: metrics.log_loss(CLASSES, special.softmax(LOGITS, 1))),
    ],
)
def test_of_classes(fleet, metric, expected):
    add_digits(fleet, 8 * fitted(), precisions=["int8"], quality={"metric": metric, "max_drop": 0.05})
    assert_scores(fleet, expected())


@pytest.mark.parametrize("metric", ["rmse", "spearman"])
def test_of_numbers(fleet, metric):
    weights = fitted(targets=digits()[0][1][:, None] + 0.5)
    add_digits(fleet, weights, precisions=["fp16"], quality=metric)
    hold_out(fleet, PIXELS, truth := CLASSES + 0.5)
    own = (PIXELS @ weights)[:, 0]
    expected = (
        metrics.root_mean_squared_error(truth, own) if metric == "rmse" else stats.spearmanr(truth, own)[0]
    )
    assert_scores(fleet, expected)


def test_of_the_users_own_whose_args_stay_secret(fleet):
    (fleet.folder / "scores.py").write_text(OWN)
    args = {"positive": 8, "token": "a-long-secret"}
    metric = {"function": "scores.py:recall_of", "args": args, "higher_is_better": True}
    add_digits(fleet, quality={"metric": metric})
    (row,) = assert_scores(fleet, metrics.recall_score(CLASSES == 8, LOGITS.argmax(1) == 8))
    assert row.task_metric == "recall_of"
    assert "a-long-secret" not in (fleet.out / row.release / "manifest.json").read_text()
    args["token"] = "hunter22"
    error = fleet.run().variants[0].error
    assert "recall_of failed" in error and "hunter22" not in error


def test_of_embeddings_without_labels(fleet):
    weights = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    model = add_digits(fleet, weights, precisions=["int8"], quality="retrieval_overlap")
    model["data"] = {"calibration": "train.npz", "validation": "holdout.npz", "columns": "x"}
    (row,) = fleet.run().variants
    assert row.ok and row.reference_score == 1 and 0.9 < row.task_score < 1, row.error
    retrain(fleet, weights[::-1].copy())
    assert fleet.run().ok


def test_of_masks_beside_their_images(fleet):
    """The class of a pixel is its brightest channel."""
    random, truths, found = np.random.default_rng(0), [], []
    for folder in ("images", "masks"):
        (fleet.folder / folder).mkdir()
    for number in range(12):
        found.append(random.integers(0, 3, (8, 12)))
        truths.append(np.where(random.random((8, 12)) < 0.2, 0, found[-1]))
        Image.fromarray((np.eye(3)[found[-1]] * 200).astype(np.uint8)).save(
            fleet.folder / f"images/{number}.png"
        )
        Image.fromarray(truths[-1].astype(np.uint8)).save(fleet.folder / f"masks/{number}.png")
    add_graph(
        fleet,
        "net (float[batch,3,8,12] x) => (float[batch,3,8,12] y) { y = Conv(x, w) }",
        {"w": np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1)},
        preprocess={"image_size": [8, 12]},
        data={"validation": "images", "labels": "masks/"},
        quality="mean_iou",
    )
    assert_scores(fleet, metrics.jaccard_score(np.ravel(truths), np.ravel(found), average="macro"))


def test_of_boxes(fleet):
    """It reads one box from each input. The surest half of them are right, so precision is 1 up to half."""
    rows = [
        {"x": [[0, 0, 10 + n, 10, 0.9 - n / 100, 1]], "truth": {"boxes": [box], "labels": [1]}}
        for n in range(20)
        for box in [[0, 0, 10 + n, 10] if n < 10 else [50, 50, 60, 60]]
    ]
    write_lines(fleet.folder / "boxes.jsonl", rows)
    add_graph(
        fleet,
        """net (float[batch,1,6] x) => (float[batch,1,4] boxes, float[batch,1] scores, int64[batch,1] labels)
        {
            boxes = Gather<axis=2>(x, corners)
            scores = Gather<axis=2>(x, score)
            kinds = Gather<axis=2>(x, kind)
            labels = Cast<to=7>(kinds)
        }""",
        {"corners": np.arange(4), "score": np.array(4), "kind": np.array(5)},
        data={"validation": "boxes.jsonl", "labels": "truth"},
        quality="map",
    )
    assert_scores(fleet, 51 / 101)


def test_of_tags_by_word(fleet):
    """It takes each word that starts with A for a name, and so misses Bob and finds April."""
    (tokenizer := byte_tokenizer()).save_pretrained(fleet.folder / "tokenizer")
    table = np.tile(np.float32([1, 0]), (VOCABULARY, 1))
    table[tokenizer.encode("A")[0]] = (0, 1)
    texts = {
        "Ann met Bob": "B-PER O B-PER",
        "in April": "O O",
        "so did Al": "O O B-PER",
        "ask Amy": "O B-PER",
    }
    write_lines(fleet.folder / "tags.jsonl", ({"text": k, "tags": v.split()} for k, v in texts.items()))
    add_graph(
        fleet,
        "net (int64[batch,n] input_ids) => (float[batch,n,2] logits) { logits = Gather(table, input_ids) }",
        {"table": table},
        dims={**DIMS, "n": [1, 8, 32]},
        preprocess={"tokenizer": "tokenizer"},
        data={"validation": "tags.jsonl", "labels": {"column": "tags", "classes": ["O", "B-PER"]}},
        quality="token_f1",
    )
    assert_scores(fleet, 2 * 3 / (4 + 4))


def test_the_current_release_is_scored_with_its_own_preprocessing(fleet):
    """The same weights behind a wrong `mean` are a worse model."""
    for number in range(20):
        (folder := fleet.folder / "photos" / ("green", "red")[number % 2]).mkdir(parents=True, exist_ok=True)
        colour = (100 + number, 50, 0) if number % 2 else (50, 100 + number, 0)
        Image.new("RGB", (4, 4), colour).save(folder / f"{number}.png")
    add_graph(
        fleet,
        "net (float[batch,3,4,4] x) => (float[batch,2] y) {m=ReduceMean<keepdims=0>(x, a) y=MatMul(m, w)}",
        {"a": np.array([2, 3]), "w": np.float32([[0, 1], [1, 0], [0, 0]])},
        preprocess={"image_size": 4, "mean": [0, 0, 0], "std": [1, 1, 1]},
        data={"validation": "photos", "labels": "folders"},
        quality={"min": 0},
    )
    assert_scores(fleet, 1)
    fleet.models["net"]["preprocess"]["mean"] = [0.9, 0, 0]
    assert "accuracy 0.5 where the current release has 1" in fleet.run().variants[0].error


@pytest.mark.slow
def test_of_what_an_encoder_decoder_writes(fleet):
    jiwer = pytest.importorskip("jiwer")
    model, tokenizer = (
        save_text_model(fleet.folder / "net", "bart", forced_eos_token_id=None),
        byte_tokenizer(),
    )
    texts = ["The fleet sails", "at dawn", "and nobody", "knows why at all"]
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    written = [
        tokenizer.decode(
            model.generate(torch.tensor([tokenizer.encode(text)]), max_length=64)[0], skip_special_tokens=True
        )
        for text in texts
    ]
    truths = [f"{text} and more" for text in written]
    write_lines(
        fleet.folder / "pairs.jsonl", ({"text": a, "said": b} for a, b in zip(texts, truths, strict=True))
    )
    data = {"validation": "pairs.jsonl", "labels": "said"}
    fleet.models["net"] = {"name": "net", "source": "net", "data": data, "quality": "wer"}
    assert_scores(
        fleet, jiwer.wer(*([" ".join(plain(text).split()) for text in each] for each in (truths, written)))
    )


@pytest.mark.slow
def test_of_two_towers(fleet):
    add_clip(fleet, quality={"metric": "retrieval_overlap", "min": 0.99})
    assert_scores(fleet, 1)
    assert {stage.graph for stage in fleet.run().stages if stage.stage == "score"} == {"text", "image"}
