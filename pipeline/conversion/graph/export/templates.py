"""One graph for an architecture, to which each checkpoint's weights are bound.

A template is a graph whose weights are inputs, and a record of the module that it was traced from.
"""

from pathlib import Path

import msgspec
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.graph.export.size_assumptions import Doubt, Sizes, settle
from pipeline.conversion.graph.export.structure import shaped_by_loading, structure_of, weights_of
from pipeline.conversion.graph.export.tracing import capture, refuse_unsaved
from pipeline.core.signature import Signature
from pipeline.runtime.graph.storage import load_graph, save_graph

_RECORD_FILE = "template.json"


class NoTemplateError(Exception):
    """The model needs an export of its own. That is no failure."""


class _Record(msgspec.Struct, frozen=True):
    structure: dict[str, str]
    weights: dict[str, str]  # the module's name for each of the graph's weights
    doubted_sizes: list[Sizes]  # where to try the graph, once it has weights worth comparing


def write_template(network: Network, signature: Signature, folder: Path) -> None:
    """`network` needs no checkpoint: none of its weights is kept."""
    if reason := shaped_by_loading(network):
        raise NoTemplateError(reason)
    structure, own = structure_of(network), weights_of(network)
    names = {_identity(tensor): name for name, tensor in own.items()}
    paths = {network.users_path(name) for name, tensor in own.items() if tensor.numel()}
    model, doubts = capture(network, signature)
    weights = {}
    for label, value in list(model.graph.initializers.items()):
        raw = getattr(value.const_value, "raw", None)
        if isinstance(raw, torch.Tensor) and raw.numel() and _identity(raw) in names:
            weights[label] = names[_identity(raw)]
            model.graph.initializers.pop(label).const_value = None
            model.graph.inputs.append(value)
        elif label in paths:
            raise NoTemplateError(f"the exporter made a copy of {label}")
    save_graph(model, folder)
    record = _Record(structure, weights, [doubt.sizes for doubt in doubts])
    (folder / _RECORD_FILE).write_bytes(msgspec.json.encode(record))


def bind(template: Path, network: Network, signature: Signature, scratch: Path) -> ir.Model:
    """The graph that tracing `network` would give. Its weights share the module's memory."""
    record = msgspec.json.decode((template / _RECORD_FILE).read_bytes(), type=_Record)
    structure, own = structure_of(network), weights_of(network)
    if changed := {path for path, _ in structure.items() ^ record.structure.items()}:
        raise NoTemplateError(f"with its weights, {min(changed)} is not what the architecture builds")
    model = load_graph(template)
    for value in list(model.graph.inputs):
        if value.name in record.weights:
            model.graph.inputs.remove(value)
            value.const_value = TorchTensor(own[record.weights[value.name]].detach(), name=value.name)
            model.graph.register_initializer(value)
    refuse_unsaved(model, network)
    settle([Doubt(sizes) for sizes in record.doubted_sizes], model, network, signature, scratch)
    return model


def _identity(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
