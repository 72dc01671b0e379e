"""ONNX sources: the graph as it is, with the zoo's names for its dims and its choice of outputs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass, RemoveUnusedNodesPass

from pipeline.conversion.checkpoint.description import BATCH, SEQUENCE, Description, Overrides
from pipeline.conversion.checkpoint.formats.onnx_floats import widen
from pipeline.conversion.checkpoint.locating import (
    UPLOAD_AGAIN,
    find_checkpoint,
    inside_folder,
    refuse_placeholder,
)
from pipeline.conversion.checkpoint.module.outputs import named_outputs
from pipeline.conversion.checkpoint.source import Source
from pipeline.core.errors import ModelError
from pipeline.core.signature import Axis, Signature, TensorSpec, dims_in, is_sum, sum_of, terms_of
from pipeline.runtime.graph.storage import load_graph


def describe(source: Source, overrides: Overrides) -> Description:
    model = _read(find_checkpoint(source)[0])
    given = {name for dims in overrides.dims for name in dims}
    names: dict[str, str] = {}
    inputs = []
    for value in model.graph.inputs:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            if overrides.inputs:
                return Description()
            raise ModelError(f"The graph gives no shape for its input {value.name}", "Add `inputs:`.")
        shape: list[int | str] = []
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, int) and dim > 0:
                shape.append(dim)
            else:
                own = getattr(dim, "value", None) or (f"{value.name}_{axis}" if axis else BATCH)
                shape.append(names.setdefault(own, _usual_name(own, axis, given, names)))
        mask = (1, 1) if value.name == "attention_mask" else None
        inputs.append(TensorSpec(str(value.name), value.type.dtype.numpy().name, tuple(shape), mask))

    # A sum of the other dims follows their new names. Any other formula is a dim of its own.
    def named(axis: Axis, fallback: str) -> Axis:
        if axis in given or not is_sum(axis):
            return axis
        is_known = names.keys() >= set(dims_in([axis]))
        return sum_of([names.get(str(term), term) for term in terms_of(axis)]) if is_known else fallback

    return Description(
        tuple(
            replace(s, shape=tuple(named(a, f"{s.name}_{n}") for n, a in enumerate(s.shape))) for s in inputs
        )
    )


def _usual_name(own: str, axis: int, given: set[str], names: dict[str, str]) -> str:
    """Graphs say batch_size, N or s77. Unless `dims` uses that name, it gets the one that folders have."""
    usual = BATCH if axis == 0 else SEQUENCE if own.lower().startswith("seq") else own
    return own if own in given or is_sum(own) or usual in names.values() else usual


def external_files(file: Path) -> list[str]:
    """The files that hold the graph's large tensors, relative to its folder."""
    try:
        model = ir.load(file, format="protobuf")
    except Exception as error:
        raise ModelError(f"{file} is cut off, or is not an ONNX graph", UPLOAD_AGAIN) from error
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    tensors += [attribute.value for node in model.graph.all_nodes() for attribute in node.attributes.values()]
    return sorted({inside_folder(t.location, file) for t in tensors if isinstance(t, ir.ExternalTensor)})


def load(source: Source, signature: Signature, outputs: Sequence[str | int]) -> ir.Model:
    file, _ = find_checkpoint(source)
    model = _read(file)
    _apply_signature(model, signature, file)
    if outputs:
        kept = named_outputs({value.name: value for value in model.graph.outputs}, ir.Value, outputs)
        model.graph.outputs.clear()
        model.graph.outputs.extend(kept.values())
        RemoveUnusedNodesPass()(model)
    return model


def unused_weights(model: ir.Model) -> dict[str, int]:
    """The size of each float initializer that nothing reads. A lone number is a constant, not a weight."""
    return {
        name: tensor.size
        for name, value in model.graph.initializers.items()
        if not value.uses() and not value.is_graph_output()
        if (tensor := value.const_value) is not None and tensor.dtype.is_floating_point() and tensor.size > 1
    }


def _read(file: Path) -> ir.Model:
    refuse_placeholder(file)
    try:
        model = load_graph(file.parent, file.name)
    except ModelError:
        for name in external_files(file):
            refuse_placeholder(file.parent / name)
        raise
    if "" not in model.opset_imports:
        raise ModelError(f"{file} is cut off: it has no opset", UPLOAD_AGAIN)
    # Old exporters list every weight as an input too.
    RemoveInitializersFromInputsPass()(model)
    widen(model)
    return model


def _apply_signature(model: ir.Model, signature: Signature, file: Path) -> None:
    values = {str(value.name): value for value in model.graph.inputs}
    specs = {spec.name: spec for spec in signature.inputs}
    if values.keys() != specs.keys():
        raise ModelError(
            f"`inputs` has {', '.join(specs)}, but {file} takes {', '.join(values)}", "Correct or remove it."
        )
    renames: dict[str, int | str] = {}
    for name, value in values.items():
        spec = specs[name]
        own = list(value.shape) if value.shape is not None else [ir.SymbolicDim(None)] * len(spec.shape)
        dtype = value.dtype.numpy().name if value.dtype else None
        fits = len(own) == len(spec.shape) and all(
            not isinstance(dim, int) or dim <= 0 or dim == wanted
            for dim, wanted in zip(own, spec.shape, strict=True)
        )
        if not fits or dtype != spec.dtype:
            raise ModelError(
                f"`inputs` has {name} as {spec.dtype} {list(spec.shape)}, "
                f"but {file} takes {dtype} {value.shape}",
                "Correct or remove `inputs`. A size that is fixed in the graph needs a new export.",
            )
        for dim, wanted in zip(own, spec.shape, strict=True):
            if isinstance(dim, ir.SymbolicDim) and dim.value:
                renames[dim.value] = wanted
        value.shape = ir.Shape(spec.shape)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape([renames.get(str(dim), dim) for dim in value.shape])
