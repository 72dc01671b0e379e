"""TorchScript files, which only the older exporter can read."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir
import torch

from pipeline.errors import ModelError
from pipeline.models.files import UPLOAD_AGAIN
from pipeline.tensors.signature import Signature

if TYPE_CHECKING:
    from pipeline.models.network import Network

# TorchScript runs no Python, but these of its operators reach files.
_FILE_OPERATORS = re.compile(rb"\b(save|from_file|save_to_file|PythonOp)\s*\(")


def load(file: Path, trusted: bool) -> torch.jit.ScriptModule:
    if not trusted:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if name.endswith(".py") and (found := _FILE_OPERATORS.search(archive.read(name))):
                    raise ModelError(
                        f"{file} has code that calls {found[1].decode()}, which can read or write files",
                        "If you trust whoever wrote it, set `trust_pickle: true` on this model.",
                    )
    try:
        return torch.jit.load(file, map_location="cpu")
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"{file} cannot be loaded as TorchScript: {cause}", UPLOAD_AGAIN) from error


def export(
    network: "Network", signature: Signature, example: tuple[torch.Tensor, ...], opset: int, scratch: Path
) -> ir.Model:
    """Scripted branches and loops stay in the graph: only the wrapper around them is traced."""
    inputs = {spec.name: tensor.numpy() for spec, tensor in zip(signature.inputs, example, strict=True)}
    outputs = list(network.run(inputs))
    file = scratch / "script" / "model.onnx"
    file.parent.mkdir()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            torch.onnx.export(
                torch.jit.trace(_AsTuple(network), example, check_trace=False),
                example,
                str(file),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes={
                    spec.name: {axis: dim for axis, dim in enumerate(spec.shape) if isinstance(dim, str)}
                    for spec in signature.inputs
                },
                opset_version=opset,
                dynamo=False,
            )
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"The TorchScript exporter cannot convert the model: {cause}",
            "Set `architecture:`, so that only the file's weights are used.",
        ) from error
    return ir.load(file)


class _AsTuple(torch.nn.Module):
    def __init__(self, network: "Network") -> None:
        super().__init__()
        self.network = network
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.network(*tensors).values())
