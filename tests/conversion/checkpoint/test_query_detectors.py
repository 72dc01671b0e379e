"""transformers' detectors, against their own processors."""

import numpy as np
import pytest
import torch
import transformers as tf
from transformers.models.deformable_detr.modeling_deformable_detr import DeformableDetrEncoder

from pipeline.conversion.checkpoint.describing import describe
from pipeline.conversion.checkpoint.description import Overrides
from pipeline.conversion.checkpoint.detection.queries import decoding_of
from pipeline.conversion.checkpoint.loading import load_network
from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.source import Source
from pipeline.conversion.graph.export.stand_ins.open_sizes import open_sizes
from pipeline.conversion.graph.export.tracing import trace
from pipeline.core.signature import DimRange, Signature, TensorSpec
from pipeline.runtime.runners.emulation import session_as_written
from pipeline.zoo.schema import Input, Preprocess
from tests.support.conversion import Conversion
from tests.support.query_detectors import FAMILIES, photos, save_detector

FINAL = ["boxes", "scores", "labels"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_detections_are_the_processors_own(tmp_path, family):
    model, processor = save_detector(tmp_path / "model", family)
    signature = describe(Source(tmp_path / "model"), Overrides(), tmp_path / "assets")
    names = [spec.name for spec in signature.inputs]
    is_square, has_mask = family in ("rt-detr", "d-fine"), family not in ("rt-detr", "d-fine", "yolos")
    assert signature.inputs[0].shape[2:] == ((64, 64) if is_square else ("height", "width"))
    assert names == ["pixel_values", "pixel_mask"][: 1 + has_mask]

    images = (
        list(photos(2)) if has_mask else [*photos(1)] * 2
    )  # a wide one and a tall one, so both are padded
    inputs = processor(images, return_tensors="pt")
    sizes = [processor(image, return_tensors="pt")["pixel_values"].shape[2:] for image in images]
    with torch.no_grad():
        truths = processor.post_process_object_detection(model(**inputs), threshold=0, target_sizes=sizes)
    found = load_network(Source(tmp_path / "model"), signature).run({n: inputs[n].numpy() for n in names})
    assert list(found) == FINAL + ["logits", "pred_boxes"] * (not is_square)
    for image, truth in enumerate(truths):
        order = truth["scores"].argsort(descending=True, stable=True)
        for name in FINAL:
            np.testing.assert_allclose(found[name][image], truth[name][order], atol=1e-4, strict=True)


def test_the_default_sizes_are_those_that_the_processor_gives(tmp_path):
    save_detector(tmp_path / "model", "detr")
    tf.DetrImageProcessor().save_pretrained(tmp_path / "model")
    [dims] = describe(Source(tmp_path / "model"), Overrides(), tmp_path / "assets").profiles
    assert (dims["height"], dims["width"]) == (DimRange(333, 800, 1333), DimRange(333, 1066, 1333))


@pytest.mark.parametrize(
    "overrides",
    [
        Overrides(preprocess=Preprocess(image_size=(64, 64))),
        Overrides(inputs={"pixel_values": Input(dtype="float32", shape=("batch", 3, 64, 64))}),
    ],
)
def test_a_zoo_can_ask_for_a_square_and_the_raw_outputs(tmp_path, overrides):
    save_detector(tmp_path / "model", "detr")
    signature = describe(Source(tmp_path / "model"), overrides, tmp_path / "assets")
    assert [spec.shape for spec in signature.inputs] == [("batch", 3, 64, 64)]
    processor = tf.AutoImageProcessor.from_pretrained(tmp_path / "assets/preprocess")
    pixels = processor(next(photos(1)), return_tensors="np")["pixel_values"]
    assert pixels.shape == (1, 3, 64, 64)
    network = load_network(Source(tmp_path / "model"), signature, [0, 1, "last_hidden_state", "boxes"])
    assert list(network.run({"pixel_values": pixels})) == [
        "logits",
        "pred_boxes",
        "last_hidden_state",
        "boxes",
    ]


def test_a_processor_that_does_something_else_is_not_imitated():
    class Clipping(tf.DetrImageProcessor):
        def post_process_object_detection(self, *args, **kwargs):
            found = super().post_process_object_detection(*args, **kwargs)
            return [each | {"boxes": each["boxes"].clamp(min=0)} for each in found]

    assert [decoding_of(each) for each in (Clipping(), tf.ViTImageProcessor(), None)] == [None] * 3


def test_a_detector_converts_in_every_precision(tmp_path):
    save_detector(tmp_path / "model", "yolos")
    (tmp_path / "photos").mkdir()
    for number, photo in enumerate(photos(32)):
        photo.save(tmp_path / f"photos/{number}.png")
    keys = "source: model", "data: {calibration: photos}", "dims: {batch: [1, 2, 3]}"
    conversion = Conversion(tmp_path, *keys)
    for dialect, precision in (("onnxruntime", "int8"), ("tensorrt", "fp32"), ("tensorrt", "fp16")):
        lowered = conversion.lower(dialect, precision)
        assert conversion.misses(lowered, precision) == []
    assert conversion.metrics(lowered).outputs["boxes"].matched_share > 0.99
    assert conversion.engine(lowered)


def test_the_librarys_len_leaves_the_batch_open(tmp_path):
    model, _ = save_detector(tmp_path, "rt-detr")
    with open_sizes(model):
        program = torch.export.export(
            model, (torch.rand(2, 3, 64, 64),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
        )
    assert len(program.module()(torch.rand(3, 3, 64, 64)).logits) == 3


def test_a_grid_made_from_sizes_follows_them(tmp_path):
    class Grid(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = DeformableDetrEncoder(tf.DeformableDetrConfig(encoder_layers=0))

        def forward(self, x):
            sizes = [tuple(x.shape)]
            return self.encoder.get_reference_points(sizes, torch.ones(1, 1, 2), "cpu") * torch.as_tensor(
                sizes
            )

    network, sides = Network(Grid().eval(), ["x"]), dict.fromkeys("hw", DimRange(1, 4, 9))
    graph = trace(network, Signature((TensorSpec("x", "float32", ("h", "w")),), (sides,)), tmp_path)
    for shape in ((1, 9), (7, 3)):
        inputs = {"x": np.zeros(shape, np.float32)}
        answer = session_as_written(graph, tmp_path, 1)(inputs)
        np.testing.assert_allclose(answer["output"], network.run(inputs)["output"], rtol=1e-6)
