"""What the families share: the form of a saved model, and weights under which every layer matters."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

SAMPLES = 24


@dataclass
class Saved:
    module: nn.Module
    samples: dict[str, Tensor]
    keys: dict[str, Any]  # of the model in a zoo
    by_name: bool = False  # whether `forward` takes the samples by name


def enliven(module: nn.Module, samples: dict[str, Tensor], by_name: bool = False) -> None:
    """A fresh model hardly heeds its input, and has branches that are scaled to nothing and hide faults."""
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.normal_(std=layer.in_features**-0.5)
        for weight in module.parameters():
            if weight.is_floating_point() and weight.numel() and weight.abs().max() < 1e-3:
                weight.normal_(std=0.1)
        norms = [layer for layer in module.eval().modules() if getattr(layer, "track_running_stats", False)]
        for norm in norms:
            norm.train().momentum = 1.0
        if norms:
            module(**samples) if by_name else module(*samples.values())
    module.eval()
