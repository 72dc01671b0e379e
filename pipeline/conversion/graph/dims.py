"""Reasoning about sizes that are known only by name."""

import re
from collections.abc import Hashable

import onnx_ir as ir

from pipeline.conversion.graph.queries import constant, input_of, operand, producer

# A number, a name, or failing both the tensor and axis that it is the size of. Equal dims are equal sizes.
Dim = Hashable


def dims_of(value: ir.Value) -> list[Dim] | None:
    if value.shape is None:
        return None
    return [
        size if isinstance(size, int) else size.value or (value, axis)
        for axis, size in enumerate(value.shape)
    ]


def reshape_target(node: ir.Node) -> list[Dim] | None:
    """The dims that a Reshape asks for, with -1 where it leaves one to be worked out."""
    asked, result = listed_dims(operand(node, 1)), dims_of(node.outputs[0])
    if asked is None or 0 in asked:
        return result
    if result is None or len(result) != len(asked):
        return asked
    return [known if isinstance(known, int) else dim for dim, known in zip(asked, result, strict=True)]


def input_dims_in(dim: Dim, model: ir.Model) -> list[str]:
    """The dynamic dims of the model's inputs that this one is computed from."""
    names = {size for value in model.graph.inputs for size in dims_of(value) or () if isinstance(size, str)}
    return sorted(names & {dim, *re.findall(r"\w+", dim)}) if isinstance(dim, str) else []


def constant_size(dim: Dim) -> int | None:
    """A reshape can leave a constant spelt with symbols, as in (12 * batch) // batch."""
    if not isinstance(dim, str):
        return dim if isinstance(dim, int) else None
    formula = ir.SymbolicDim(dim)
    try:
        names = sorted(formula.free_symbols())
        sizes = {
            formula.evaluate({name: first + n for n, name in enumerate(names)}) for first in (3, 64, 997)
        }
    except ValueError:  # a name that is no formula
        return None
    return size if isinstance(size := sizes.pop(), int) and not sizes else None


def listed_dims(value: ir.Value) -> list[Dim] | None:
    """The contents of a tensor that is put together from shapes and constants."""
    if (array := constant(value)) is not None:
        return array.tolist() if array.ndim == 1 else None
    if node := producer(value, "Shape"):
        dims = dims_of(operand(node))
        return dims and dims[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    if (node := producer(value, "Slice")) and input_of(node, 4) is None:
        dims, start, end = listed_dims(operand(node)), constant(node.inputs[1]), constant(node.inputs[2])
        return None if dims is None or start is None or end is None else dims[start.item() : end.item()]
    if (node := producer(value, "Unsqueeze")) and (gather := producer(node.inputs[0], "Gather")):
        dims, index = listed_dims(operand(gather)), constant(gather.inputs[1])
        return None if dims is None or index is None or index.ndim else [dims[index.item()]]
    if node := producer(value, "Concat"):
        parts = [listed_dims(part) for part in node.inputs if part is not None]
        return None if None in parts else [dim for part in parts for dim in part or ()]
    return None
