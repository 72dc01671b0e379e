"""Calling a model that is or holds a detector: unchanged when it runs, and by `detect` while it is traced."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.ssd import SSD
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

from pipeline.conversion.checkpoint.detection.torchvision.batched import blank, detect
from pipeline.conversion.checkpoint.detection.torchvision.boxes import Detections
from pipeline.conversion.checkpoint.module.arguments import Call
from pipeline.core.errors import ModelError

_DETECTORS = (SSD, RetinaNet, FCOS, GeneralizedRCNN)
# What `detect` does in its own way, and so cannot follow a change to.
_REPLACED: dict[str, tuple[type, tuple[str, ...]]] = {
    "transform": (
        GeneralizedRCNNTransform,
        ("forward", "normalize", "resize", "batch_images", "postprocess"),
    ),
    "rpn": (RegionProposalNetwork, ("forward", "filter_proposals")),
    "roi_heads": (RoIHeads, ("forward", "postprocess_detections")),
    "roi_heads.box_roi_pool": (MultiScaleRoIAlign, ("forward",)),
    "roi_heads.mask_roi_pool": (MultiScaleRoIAlign, ("forward",)),
    "roi_heads.keypoint_roi_pool": (MultiScaleRoIAlign, ("forward",)),
}
_ORDER = ("boxes", "scores", "labels")


class _Traced:
    """Takes the place of a detector's list, whose lengths a graph does not have."""

    def __init__(self, detections: Detections) -> None:
        self.detections = detections

    def _refuse(self, *_: Any) -> NoReturn:
        raise ModelError(
            "The model uses the results of its torchvision detector, whose sizes depend on the data",
            "Return them as they are, or convert only the detector with `submodule:`.",
        )

    __getitem__ = __iter__ = __len__ = _refuse


def with_detectors(model: nn.Module, call: Call) -> Call:
    """`call`, with what a detector returns as tensors of [batch, detection, ...]."""
    if not any(isinstance(layer, _DETECTORS) for layer in model.modules()):
        return call

    def padding_call(module: nn.Module, inputs: Mapping[str, Tensor]) -> Any:
        lengths: dict[int, int] = {}
        returned = []  # held, so that no other list gets the same id

        def standing_in(forward: Callable[..., Any]) -> Callable[..., Any]:
            def stand_in(detector: Any, images: Any, targets: Any = None) -> Any:
                changed = next(_changed_parts(detector), None)
                if torch.compiler.is_exporting():
                    if changed:
                        return _traced_as_written(forward, detector, images, changed)
                    return _Traced(
                        detect(detector, images if isinstance(images, Tensor) else torch.stack(images))
                    )
                returned.append(forward(detector, images, targets))
                if not changed:
                    lengths[id(returned[-1])] = getattr(detector, "roi_heads", detector).detections_per_img
                return returned[-1]

            return stand_in

        with ExitStack() as patches:
            for kind in _DETECTORS:
                patches.enter_context(mock.patch.object(kind, "forward", standing_in(kind.forward)))
            return _as_tensors(call(module, inputs), lengths)

    return padding_call


def _changed_parts(detector: Any) -> Iterator[str]:
    kind = next(kind for kind in _DETECTORS if isinstance(detector, kind))
    layers = dict(detector.named_modules(remove_duplicate=False))
    own = ("eager_outputs",) if kind is GeneralizedRCNN else ("eager_outputs", "postprocess_detections")
    for path, (stock, methods) in {"": (kind, own), **_REPLACED}.items():
        for name in methods if path in layers else ():
            if getattr(getattr(layers[path], name, None), "__func__", None) is not getattr(stock, name):
                yield f"{path}.{name}".lstrip(".")


def _traced_as_written(forward: Callable[..., Any], detector: Any, images: Any, changed: str) -> Any:
    """A detector may have been changed just so that it exports."""
    try:
        return forward(detector, images)
    except Exception as error:
        reason = str(error).partition("\n")[0]
    raise ModelError(
        f"The detector has its own {changed}(), and cannot be exported as it is written: {reason}",
        "Use torchvision's there. The backbone, the anchors and the heads may be your own.",
    )


def _as_tensors(result: Any, lengths: Mapping[int, int]) -> Any:
    if isinstance(result, _Traced):
        return result.detections
    if id(result) in lengths:
        names = dict.fromkeys((*_ORDER, *result[0]))
        return {name: _padded([found[name] for found in result], lengths[id(result)], name) for name in names}
    if type(result) is dict:
        return {key: _as_tensors(entry, lengths) for key, entry in result.items()}
    if type(result) in (list, tuple):
        return [_as_tensors(entry, lengths) for entry in result]
    return result


def _padded(images: list[Tensor], length: int, name: str) -> Tensor:
    def filled(rows: Tensor) -> Tensor:
        return functional.pad(rows, (0, 0) * (rows.dim() - 1) + (0, length - len(rows)), value=blank(name))

    return torch.stack([filled(rows) for rows in images])
