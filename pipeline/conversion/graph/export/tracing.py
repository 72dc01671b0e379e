"""From a module to an ONNX graph that holds for every input and every size in the signature."""

import ast
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, OutputFixPass, RemoveUnusedNodesPass

from pipeline.conversion.checkpoint.detection.torchvision.loops import write_loops
from pipeline.conversion.checkpoint.formats import torchscript
from pipeline.conversion.checkpoint.module import private_api, quantized
from pipeline.conversion.checkpoint.module.factory import same
from pipeline.conversion.checkpoint.module.network import Network, without_fast_path
from pipeline.conversion.graph.export.dynamic_dims import (
    rename_dims,
    static_channels,
    symbol_names,
    traced_axes,
    tracing_sizes,
    watching_comparisons,
)
from pipeline.conversion.graph.export.failures import explain
from pipeline.conversion.graph.export.scaled_sizes import rounded_otherwise
from pipeline.conversion.graph.export.size_assumptions import Doubt, doubts, settle, watching_sizes
from pipeline.conversion.graph.export.stand_ins import recurrent, scatters
from pipeline.conversion.graph.export.stand_ins.end_tokens import last_end_tokens
from pipeline.conversion.graph.export.stand_ins.experts import dense_experts
from pipeline.conversion.graph.export.stand_ins.open_sizes import open_sizes
from pipeline.conversion.graph.export.stand_ins.standing_in import standing_in
from pipeline.conversion.graph.passes.attention.empty_rows import zero_fully_masked_rows
from pipeline.conversion.graph.passes.convolutions import drop_stand_in_biases
from pipeline.core.errors import ModelError
from pipeline.core.made_up import made_up_inputs
from pipeline.core.signature import Signature
from pipeline.core.wording import some_of

OPSET = 20  # the newest that TensorRT 10.0 parses

_SCOPES = "pkg.torch.onnx.name_scopes"


def trace(network: Network, signature: Signature, scratch: Path) -> ir.Model:
    """The graph's initializers share the module's memory, and have the names of its tensors."""
    if quantized.is_converted(network.model):
        return quantized.export(network, signature, _example(signature), OPSET, scratch)
    if isinstance(network.model, torch.jit.ScriptModule):
        return torchscript.export(network, signature, _example(signature), OPSET, scratch)
    quantized.freeze_fake_quantizers(network)
    model, open_doubts = capture(network, signature)
    settle(open_doubts, model, network, signature, scratch)
    return model


def capture(network: Network, signature: Signature) -> tuple[ir.Model, list[Doubt]]:
    """The dynamo exporter's graph, and the sizes at which it has yet to be shown right."""
    # With gradients, attention is traced with one memory layout and lowered with another, which breaks T5.
    network.requires_grad_(False)
    with (
        watching_sizes() as places,
        watching_comparisons() as compared,
        standing_in(network),
        without_fast_path(),
        static_channels(network),
        open_sizes(network),
        dense_experts(),
        last_end_tokens(network),
    ):
        program = _export(network, signature)
    model, traced = program.model, program.exported_program
    values = {node.name: node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")}
    inputs = [values[name] for name in traced.graph_signature.user_inputs]
    axes = traced_axes(inputs, signature)
    names = symbol_names(axes, signature, [*places.items(), *compared.items()])
    rename_dims(model, axes, signature)
    write_loops(model)
    drop_stand_in_biases(model)
    zero_fully_masked_rows(model)
    RemoveUnusedNodesPass()(model)
    _use_users_names(model, network, traced.call_spec.out_spec.context)
    # The exporter loses track of `weight.data`, and keeps a constant that has a shape and no values.
    if any(map(private_api.is_fake, tensors_of(model.graph.initializers.values()))):
        raise ModelError(
            "The model's forward() reads a weight through `.data`, which the exporter cannot follow",
            "Use the weight itself, or `.detach()`.",
        )
    refuse_unsaved(model, network)
    if not names:
        return model, []
    rounded = [Doubt(sizes, is_rounding=True) for sizes in rounded_otherwise(traced.graph, names, signature)]
    return model, [*doubts(inputs[0], names, places, signature), *rounded]


def refuse_unsaved(model: ir.Model, network: Network) -> None:
    """No output may depend on a tensor that still has its random start."""
    tensors = tensors_of(model.graph.initializers.values())
    used = [name for name, unsaved in network.unsaved().items() if any(same(unsaved, t) for t in tensors)]
    if used:
        raise ModelError(
            f"The model's outputs depend on {some_of(sorted(used), 5)}, which the checkpoint does not hold",
            "Make each a parameter or a persistent buffer (layers go in an nn.ModuleList) and save the model "
            "again, or leave out those outputs with `outputs:`.",
        )


def tensors_of(weights: Iterable[ir.Value]) -> list[torch.Tensor]:
    """The module's own tensors behind a graph's weights."""
    return [
        raw for value in weights if isinstance(raw := getattr(value.const_value, "raw", None), torch.Tensor)
    ]


def _example(signature: Signature) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, made_up_inputs(signature, tracing_sizes(signature)).values()))


def _export(network: Network, signature: Signature) -> Any:
    # AUTO never fails on a dim that the code fixes. `symbol_names` then says which it was, and where.
    dynamic = tuple(
        {axis: torch.export.Dim.AUTO for axis, dim in enumerate(spec.shape) if isinstance(dim, str)} or None
        for spec in signature.inputs
    )
    try:
        program = torch.onnx.export(
            network,
            _example(signature),
            dynamic_shapes=(dynamic,),
            opset_version=OPSET,
            custom_translation_table=recurrent.translations() | scatters.translations(),
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise explain(error, network) from error
    if private_api.is_draft(program):
        raise ModelError(
            "The exporter fell back to a draft, which follows one branch of the model's control flow",
            "Unset TORCH_ONNX_ENABLE_DRAFT_EXPORT.",
        )
    return program


def _use_users_names(model: ir.Model, network: Network, outputs: list[str]) -> None:
    """Remove what the wrapper added to names, and the exporter's notes, which hold local paths."""
    graph = model.graph
    OutputFixPass()(model)  # an input or a weight that is returned gets a node of its own
    weights = list(graph.initializers.values())
    graph.initializers.clear()
    names = [*network.input_names, *outputs, *(network.users_path(str(value.name)) for value in weights)]
    for position, value in enumerate((*graph.inputs, *graph.outputs, *weights)):
        value.name = names[position] + ("" if names.index(names[position]) == position else "_weight")
        value.metadata_props.clear()
    for value in weights:
        graph.register_initializer(value)
    NameFixPass()(model)
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        # The scopes are each enclosing module's path, and then the name of the traced operation.
        *scopes, operation = ast.literal_eval(node.metadata_props.get(_SCOPES, "['']"))
        paths = [network.users_path(scope) for scope in scopes]
        if isinstance(network.model, torch.fx.GraphModule) and not any(paths):
            paths = [_owner_of_weights(node)]
        node.metadata_props.clear()
        if scopes:
            node.metadata_props[_SCOPES] = repr([*dict.fromkeys(paths), operation])


def _owner_of_weights(node: ir.Node) -> str:
    """A flat graph has no modules left, but its weights still have their paths."""
    transposed = [other.inputs[0] for other in node.predecessors() if other.op_type == "Transpose"]
    weights = [value for value in (*node.inputs, *transposed) if value is not None and value.is_initializer()]
    return str(weights[0].name).rpartition(".")[0] if weights else ""
