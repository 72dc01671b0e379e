import pytest

from pipeline.core.errors import FleetError
from pipeline.zoo.reader import read_zoo


def model_of(tmp_path, keys, defaults="", data="{validation: d.npz, labels: label}"):
    (tmp_path / "zoo.yaml").write_text(
        f"output: out\ntargets: {{cpu: onnxruntime}}\ndefaults: {{{defaults}}}\n"
        f"models: [{{name: m, source: m.onnx, data: {data}, {keys}}}]"
    )
    return read_zoo(tmp_path / "zoo.yaml", tuple)[0].models[0]


@pytest.mark.parametrize(
    ("written", "meant"),
    [("Top-5", "top5"), ("mAP", "map"), ("log loss", "log_loss"), ("mIoU", "mean_iou"), ("ROC-AUC", "auc")],
)
def test_a_bare_metric_in_any_spelling_keeps_the_limits_of_the_defaults(tmp_path, written, meant):
    quality = model_of(tmp_path, f"quality: {written}", "quality: {max_drop: 0.02}").quality
    assert (quality.metric, quality.max_drop) == (meant, 0.02)


def test_a_model_without_labels_can_clear_the_defaults(tmp_path):
    assert not model_of(tmp_path, "quality: ~", "quality: {min: 0.9}", "d.npz").is_scored
    assert model_of(tmp_path, "quality: retrieval_overlap", data="d.npz").is_scored


@pytest.mark.parametrize(
    ("quality", "data", "said"),
    [
        ("acuracy", None, "quality.metric: 'acuracy' is not known. Did you mean"),
        ("{min: 90}", None, "For 90%, write 0.9"),
        ("{max_drop: 1}", None, "For 1%, write 0.01"),
        ("{metric: wer, min: 0.1}", None, "a lower wer is better, so it takes no min. Give it max:"),
        ("{metric: 'own.py:f'}", None, "quality.metric.higher_is_better is missing"),
        ("{max_drop: 0.01}", "d.npz", "accuracy needs labels"),
        ("retrieval_overlap", "~", "needs real samples"),
        ("{metric: retrieval_overlap, max_drop_from_current: 0.1}", "d.npz", "does not score a checkpoint"),
    ],
)
def test_a_limit_that_could_not_hold_is_refused(tmp_path, quality, data, said):
    with pytest.raises(FleetError, match=said):
        model_of(tmp_path, f"quality: {quality}", **({"data": data} if data else {}))
