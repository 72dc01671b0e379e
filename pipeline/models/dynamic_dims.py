"""Keeping dynamic dims dynamic, under the zoo's names."""

import re
from typing import Any

import onnx_ir as ir

from pipeline.errors import ModelError
from pipeline.tensors.signature import Signature


def tracing_sizes(signature: Signature) -> dict[str, int]:
    """Sizes near the optimum, but not 1, which the exporter takes for a dim that broadcasts."""
    sizes = signature.sizes("opt")
    return {name: size if size > 1 else _smallest_above_one(signature, name) for name, size in sizes.items()}


def _smallest_above_one(signature: Signature, name: str) -> int:
    return min((max(p[name].min, 2) for p in signature.profiles if p[name].max > 1), default=2)


def name_dims(model: ir.Model, signature: Signature, program: Any) -> None:
    """Replace the exporter's symbols with the zoo's names, and refuse a dim that is no longer free."""
    names: dict[str, str] = {}
    for spec, value in zip(signature.inputs, model.graph.inputs, strict=True):
        for name, dim in zip(spec.shape, value.shape or (), strict=True):
            if not isinstance(name, str):
                continue
            if isinstance(dim, int):
                raise ModelError(
                    f"The model fixes the dim {name} of {spec.name} at {dim}{_place(program, dim)}",
                    "Use tensor.shape in place of a constant, len() or int(), or give the dim one size.",
                )
            if (other := names.setdefault(str(dim), name)) != name:
                raise ModelError(
                    f"The model needs the dims {other} and {name} to be equal",
                    "Give both one name in `inputs`.",
                )
    _rename(model, names)


def _rename(model: ir.Model, names: dict[str, str]) -> None:
    def renamed(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int) or dim.value is None:
            return dim if isinstance(dim, int) else None
        return names.get(dim.value) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), dim.value)

    outputs = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *outputs):
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([renamed(dim) for dim in value.shape])


def _place(program: Any, size: int) -> str:
    return ""
