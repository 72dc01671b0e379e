"""Each graph is compared, row by row, with what torchvision's own forward() returns."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.detection.ssd import SSD

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.graph.export.tracing import trace
from pipeline.conversion.graph.queries import nodes_of
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, Signature, TensorSpec
from pipeline.runtime.graph.storage import load_graph
from pipeline.runtime.runners.emulation import session_as_written
from tests.support import detectors
from tests.support.conversion import Conversion

pytestmark = pytest.mark.slow

ANY_SIZE = {"height": DimRange(30, 50, 90), "width": DimRange(30, 70, 90)}


def images(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def traced(model, folder, **sizes):
    spec = TensorSpec("images", "float32", ("batch", 3, *(sizes or (60, 80))))
    return trace(
        Network(model, ["images"]), Signature((spec,), ({"batch": DimRange(1, 2, 4), **sizes},)), folder
    )


def assert_same_detections(outputs, lists):
    assert any(len(found["labels"]) < outputs["labels"].shape[1] for found in lists)
    for image, found in enumerate(lists):
        count = len(found["labels"])
        assert count > 2
        assert found.keys() == outputs.keys()
        for name, rows in found.items():
            np.testing.assert_allclose(outputs[name][image, :count], rows.detach(), atol=1e-3, strict=True)
            assert (outputs[name][image, count:] == (-1 if name == "labels" else 0)).all()


class Wrapper(nn.Module):
    def __init__(self, detector, then=lambda found: found):
        super().__init__()
        self.detector, self.then = detector, then

    def forward(self, images):
        return self.then(self.detector(1 - images))


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(lambda: Wrapper(detectors.ssd()).eval(), ANY_SIZE), (detectors.retinanet, {}), (detectors.fcos, {})],
    ids=["wrapped ssd", "retinanet", "fcos"],
)
def test_a_one_stage_detector_gives_torchvisions_detections(make, sizes, tmp_path):
    model, batch = make(), images(3, 3, *((77, 41) if sizes else (60, 80)))
    outputs = session_as_written(traced(model, tmp_path, **sizes), tmp_path, 1)({"images": batch})
    assert_same_detections(outputs, model(torch.tensor(batch)))


@pytest.fixture(scope="module")
def rcnn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rcnn")
    torch.save(detectors.rcnn(masks=True, keypoints=True).state_dict(), folder / "rcnn.pt")
    np.savez(folder / "calibration.npz", images=images(16, 3, 60, 80, seed=1))
    np.savez(folder / "validation.npz", images=images(16, 3, 60, 80, seed=2))
    return Conversion(
        folder,
        "source: rcnn.pt",
        "architecture: {factory: 'tests.support.detectors:rcnn', args: {masks: true, keypoints: true}}",
        "inputs: {images: [batch, 3, 60, 80]}",
        "dims: {batch: {min: 1, opt: 2, max: 4}}",
        "data: {calibration: calibration.npz, validation: validation.npz}",
    )


def test_an_rcnn_gives_torchvisions_detections_masks_and_keypoints(rcnn, tmp_path):
    lowered, batch = rcnn.lower("onnxruntime", "fp32"), images(3, 3, 60, 80)
    outputs = session_as_written(load_graph(rcnn.stages.folder(lowered)), tmp_path, 1)({"images": batch})
    assert_same_detections(outputs, detectors.rcnn(masks=True, keypoints=True)(torch.tensor(batch)))
    assert not rcnn.misses(lowered, "fp32")


def test_in_fp16_the_layers_are_narrow_and_no_coordinate_is(rcnn):
    lowered = rcnn.lower("tensorrt", "fp16")
    assert {layer.dtype for layer in lowered.info.layers} == {"fp16"}
    steps = nodes_of(load_graph(rcnn.stages.folder(lowered)), "Exp", "Floor", "TopK", "Softmax", "Sub", "Div")
    inputs = [value for node in steps for value in node.inputs if value.dtype.is_floating_point()]
    assert sum(value.dtype.name != "FLOAT" for value in inputs) <= 4  # where the image is normalized
    assert not rcnn.misses(lowered, "fp16")
    assert rcnn.engine(lowered)


class OwnSteps(SSD):
    def postprocess_detections(self, *arguments):
        return [{"boxes": found["boxes"][:1]} for found in super().postprocess_detections(*arguments)]


def test_what_cannot_be_followed_is_refused_with_its_cause(tmp_path):
    with pytest.raises(ModelError, match="uses the results of its torchvision detector"):
        traced(Wrapper(detectors.ssd(), lambda found: found[0]["boxes"]).eval(), tmp_path)
    with pytest.raises(ModelError, match="other anchors for each size"):
        traced(detectors.fcos(), tmp_path, **ANY_SIZE)
    changed = detectors.ssd()
    changed.__class__ = OwnSteps
    with pytest.raises(ModelError, match=r"its own postprocess_detections\(\)"):
        traced(changed, tmp_path)
