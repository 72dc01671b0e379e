"""torchvision's tasks, each as a state dict beside the builder of its architecture."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torchvision

from families.saved import SAMPLES, Saved, enliven

_IMAGES = {"images": (3, 64, 64)}
_CLASSES = {"num_classes": 5}
_OFFLINE = _CLASSES | {"weights_backbone": None}
_DETECTOR = _OFFLINE | {"min_size": 64, "max_size": 64}
_ONE_STAGE = {"topk_candidates": 20, "detections_per_img": 5, "score_thresh": 0.001}
_TWO_STAGES = {"rpn_pre_nms_top_n_test": 20, "rpn_post_nms_top_n_test": 8, "box_detections_per_img": 3}


@dataclass(frozen=True)
class Family:
    arguments: dict[str, Any] = field(default_factory=lambda: _CLASSES)
    inputs: dict[str, tuple[int, ...]] = field(default_factory=lambda: _IMAGES)


FAMILIES = {
    "resnet18": Family(),
    "mobilenet_v3_small": Family(),
    "shufflenet_v2_x0_5": Family(),
    "squeezenet1_1": Family(),
    "ssdlite320_mobilenet_v3_large": Family(_OFFLINE | _ONE_STAGE),
    "fasterrcnn_mobilenet_v3_large_320_fpn": Family(_DETECTOR | _TWO_STAGES),
    "retinanet_resnet50_fpn": Family(_DETECTOR | _ONE_STAGE),
    "fcos_resnet50_fpn": Family(_DETECTOR | _ONE_STAGE),
    "maskrcnn_resnet50_fpn": Family(_DETECTOR | _TWO_STAGES),
    "keypointrcnn_resnet50_fpn": Family(_DETECTOR | _TWO_STAGES | {"num_classes": 2}),
    "lraspp_mobilenet_v3_large": Family(_OFFLINE),
    "deeplabv3_mobilenet_v3_large": Family(_OFFLINE),
    "r3d_18": Family(inputs={"clips": (3, 4, 32, 32)}),
    "raft_small": Family({}, {"image1": (3, 128, 128), "image2": (3, 128, 128)}),
    "quantized_resnet18": Family(_CLASSES | {"quantize": True}),
}


def save(name: str, folder: Path) -> Saved:
    family, builder = FAMILIES[name], torchvision.models.get_model_builder(name)
    samples = {key: torch.rand(SAMPLES, *shape) for key, shape in family.inputs.items()}
    keys = {
        "source": str(folder / "model.pt"),
        "architecture": {"factory": f"{builder.__module__}:{builder.__name__}", "args": family.arguments},
        "inputs": {
            key: {"shape": ["batch", *shape], "range": [0, 1]} for key, shape in family.inputs.items()
        },
    }
    if family.arguments.get("quantize"):
        module = _calibrated(builder(**family.arguments | {"quantize": False}), samples)
        keys["precisions"] = ["int8"]
    else:
        module = builder(**family.arguments)
        if ".detection." in builder.__module__:
            _spread_scores(module)
        enliven(module, {key: values[:8] for key, values in samples.items()})
    folder.mkdir()
    torch.save(module.state_dict(), keys["source"])
    return Saved(module, samples, keys)


def _spread_scores(detector: torch.nn.Module) -> None:
    """torchvision starts its heads so that all scores are equal, and too low to be kept."""
    for name, layer in detector.named_modules():
        if isinstance(layer, torch.nn.Conv2d) and not name.startswith("backbone"):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            if layer.bias is not None:
                torch.nn.init.constant_(layer.bias, 1 if name.endswith("bbox_reg") else 0)
            if name.endswith(("bbox_pred", "bbox_reg")):
                layer.weight.data *= 0.1


def _calibrated(module: Any, samples: dict[str, torch.Tensor]) -> torch.nn.Module:
    enliven(module, samples)
    module.fuse_model()
    module.qconfig = torch.ao.quantization.get_default_qconfig("fbgemm")
    torch.ao.quantization.prepare(module, inplace=True)(*samples.values())
    return torch.ao.quantization.convert(module, inplace=True)
