"""The artifact: one safetensors file, with the weights as tensors and the steps as JSON in its metadata."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pipeline.core.errors import ModelError
from pipeline.runtime.runners.vulkan.tiling import PackedWeights

FORMAT_VERSION = 1
# The only key: safetensors writes several in an order that changes from run to run.
_METADATA_KEY = "convert-fleet/vulkan"
_ARRAYS = ("weight", "bias", "scale", "zero_point")

# A number, the name of an input's dynamic dim, or -1 for a size that is not known beforehand.
Dim = int | str


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    dtype: str
    shape: list[Dim]


class StepOptions(TypedDict, total=False):
    """Each operator has only those that it needs."""

    weights: str
    encoding: tuple[float, int]  # the scale and zero point of a Linear's input
    shape: list[Dim]
    axis: int
    axes: list[int]  # the first, and the one after the last
    keepdims: int
    epsilon: float
    numbers: list[float]


@dataclass(frozen=True)
class Step:
    op: str  # Linear, View, Concat, or the name of a formula or a row kernel
    inputs: list[str]
    output: str
    layer: str  # what to call it in an error
    options: StepOptions = field(default_factory=StepOptions)


@dataclass(frozen=True)
class Program:
    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]
    constants: dict[str, np.ndarray]  # float32
    weights: dict[str, PackedWeights]

    def save(self, path: Path) -> None:
        tensors = {f"constants/{name}": array for name, array in self.constants.items()}
        for name, weights in self.weights.items():
            tensors |= {f"weights/{name}/{part}": getattr(weights, part) for part in _ARRAYS}
        description = {
            "version": FORMAT_VERSION,
            "inputs": list(map(asdict, self.inputs)),
            "outputs": list(map(asdict, self.outputs)),
            "steps": list(map(asdict, self.steps)),
            "constants": list(self.constants),
            "weights": {name: [w.sizes, w.bias_sizes] for name, w in self.weights.items()},
        }
        tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
        save_file(tensors, path, metadata={_METADATA_KEY: json.dumps(description)})

    @classmethod
    def load(cls, path: Path) -> "Program":
        try:
            with safe_open(path, "numpy") as file:
                description = json.loads((file.metadata() or {})[_METADATA_KEY])
                if refusal := version_refusal(description["version"]):
                    raise ModelError(f"{path}: {refusal}")
                return cls(
                    inputs=[Port(**port) for port in description["inputs"]],
                    outputs=[Port(**port) for port in description["outputs"]],
                    steps=[Step(**step) for step in description["steps"]],
                    constants={
                        name: file.get_tensor(f"constants/{name}") for name in description["constants"]
                    },
                    weights={
                        name: _weights(file, name, *sizes) for name, sizes in description["weights"].items()
                    },
                )
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"{path} is not a Vulkan model of convert-fleet's ({type(error).__name__}: {error})",
                "Copy the release again, and check it with `convert-fleet verify`.",
            ) from error


def version_refusal(version: int) -> str | None:
    if version == FORMAT_VERSION:
        return None
    return (
        f"The model is in Vulkan format {version}, and this convert-fleet reads format {FORMAT_VERSION}. "
        "Use the version that built it, or build it again."
    )


def _weights(file: Any, name: str, sizes: list[int], bias_sizes: list[int] | None) -> PackedWeights:
    arrays = {part: file.get_tensor(f"weights/{name}/{part}") for part in _ARRAYS}
    return PackedWeights(
        sizes=tuple(sizes), bias_sizes=None if bias_sizes is None else tuple(bias_sizes), **arrays
    )
