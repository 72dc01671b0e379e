"""A quantization scheme: the layers to quantize and their numbers. Every dialect is written from it."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from pipeline.conversion.precision.quantize.formats import FORMATS, NumberFormat
from pipeline.conversion.precision.quantize.placement import why_none_can_be

_SCHEME_FILE = "scheme.json"


@dataclass(frozen=True)
class LayerScheme:
    """The layer computes `QDQ((x + offset) * multiplier) @ DQ(weight) + bias + correction`."""

    input_scale: np.ndarray | None  # None where each call takes the range of its own input
    weight: np.ndarray  # in the 8-bit format
    weight_scale: np.ndarray
    input_zero: np.ndarray | None = None  # the step that stands for zero, where the kernels take one
    skip_scale: np.ndarray | None = None  # for the other input of a residual Add
    skip_multiplier: np.ndarray | None = None  # the smoothing of that input, which its writers take over
    offset: np.ndarray | None = None  # for each input channel
    multiplier: np.ndarray | None = None  # for each input channel; `weight` is divided by it
    correction: np.ndarray | None = None  # for each output channel


@dataclass
class Scheme:
    """Layers go by their nodes' names."""

    format: NumberFormat
    layers: dict[str, LayerScheme] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # why a layer stays in float
    errors: dict[str, float] = field(default_factory=dict)  # of a layer's output, when it alone is quantized
    # These need no statistics, so they are rounded as the graph is written.
    recurrent: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)  # by the names of their constants

    @property
    def parts(self) -> list[str]:
        """All that it quantizes."""
        return [*self.layers, *self.recurrent, *self.tables]

    @property
    def rejection(self) -> str | None:
        """For a scheme that quantizes nothing."""
        text = why_none_can_be(self.format.name, self.reasons.values(), "Conv, Gemm or MatMul")
        return None if self.parts else text

    def leave_in_float(self, names: Collection[str], reason: str) -> None:
        self.reasons |= dict.fromkeys(names, reason)
        self.layers = {name: numbers for name, numbers in self.layers.items() if name not in names}
        self.recurrent = [name for name in self.recurrent if name not in names]
        self.tables = [name for name in self.tables if name not in names]

    def save(self, folder: Path) -> None:
        for position, layer in enumerate(self.layers.values()):
            parts = vars(layer) | {"weight": layer.weight.view(np.uint8)}
            arrays = {name: np.asarray(part, order="C") for name, part in parts.items() if part is not None}
            save_file(arrays, _layer_file(folder, position))
        index = vars(self) | {"format": self.format.name, "layers": list(self.layers)}
        (folder / _SCHEME_FILE).write_text(json.dumps(index))

    @classmethod
    def load(cls, folder: Path) -> "Scheme":
        index = json.loads((folder / _SCHEME_FILE).read_text())
        scheme = cls(**index | {"format": FORMATS[index["format"]], "layers": {}})
        for position, name in enumerate(index["layers"]):
            arrays = load_file(_layer_file(folder, position))
            arrays["weight"] = arrays["weight"].view(scheme.format.dtype.numpy())
            scheme.layers[name] = LayerScheme(arrays.pop("input_scale", None), **arrays)
        return scheme


def _layer_file(folder: Path, position: int) -> Path:
    return folder / f"{position:05d}.safetensors"
