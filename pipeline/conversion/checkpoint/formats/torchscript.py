"""TorchScript files, which only the older exporter can read."""

import re
import warnings
import zipfile
from pathlib import Path

import onnx_ir as ir
import torch

from pipeline.conversion.checkpoint.locating import TRUST_PICKLE, UPLOAD_AGAIN
from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.graph.names import MODULE_KEY, module_path
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature
from pipeline.core.wording import first_line
from pipeline.runtime.graph.storage import load_graph

# TorchScript runs no Python, but these of its operators reach files.
_FILE_OPERATORS = re.compile(rb"\b(save|from_file|save_to_file|PythonOp)\s*\(")
# The positions of an operator's training flag, and of the rate without which that flag does nothing.
_TRAINING_ARGUMENTS = {"aten::dropout": (2, 1), "aten::feature_dropout": (2, 1), "aten::batch_norm": (5, 6)}


def load(file: Path, trusted: bool) -> torch.jit.ScriptModule:
    if not trusted:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if name.endswith(".py") and (found := _FILE_OPERATORS.search(archive.read(name))):
                    raise ModelError(
                        f"{file} has code that calls {found[1].decode()}, which can read or write files",
                        TRUST_PICKLE,
                    )
    try:
        return torch.jit.load(file, map_location="cpu")
    except RuntimeError as error:
        raise ModelError(
            f"{file} cannot be loaded as TorchScript: {first_line(str(error))}", UPLOAD_AGAIN
        ) from error


def _refuse_training_mode(module: torch.jit.ScriptModule) -> None:
    """eval() cannot undo a trace made in training mode, where the flags are constants."""
    graph = module.inlined_graph  # its nodes are valid only while it is held
    for operator, (flag, rate) in _TRAINING_ARGUMENTS.items():
        for node in graph.findAllNodes(operator):
            arguments = [value.toIValue() for value in node.inputs()]
            if arguments[flag] is True and arguments[rate] != 0:
                raise ModelError(
                    f"The TorchScript module was traced in training mode ({operator})",
                    "Call eval() before torch.jit.trace, or set `architecture:` to use only its weights.",
                )


def export(
    network: Network, signature: Signature, example: tuple[torch.Tensor, ...], opset: int, scratch: Path
) -> ir.Model:
    """Scripted branches and loops stay in the graph: only the wrapper around them is traced."""
    if isinstance(network.model, torch.jit.ScriptModule):
        _refuse_training_mode(network.model)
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
        raise ModelError(
            f"The TorchScript exporter cannot convert the model: {first_line(str(error))}",
            "Set `architecture:`, so that only the file's weights are used.",
        ) from error
    model = load_graph(file.parent)
    for node in model.graph.all_nodes():
        if path := module_path(node):
            node.metadata_props[MODULE_KEY] = network.users_path(path.removeprefix("network").lstrip("."))
    return model


class _AsTuple(torch.nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.network(*tensors).values())
