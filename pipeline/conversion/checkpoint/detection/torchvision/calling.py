"""Finding torchvision's detectors, without importing a library that the model does not use."""

import sys

from torch import nn

from pipeline.conversion.checkpoint.module.arguments import Call


def with_any_detectors(model: nn.Module, call: Call) -> Call:
    if "torchvision" not in sys.modules:
        return call
    from pipeline.conversion.checkpoint.detection.torchvision.standing_in import with_detectors

    return with_detectors(model, call)
