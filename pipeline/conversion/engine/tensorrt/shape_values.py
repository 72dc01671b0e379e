"""Shapes that depend on the values of a tensor, and not only on the sizes of the inputs."""

from collections.abc import Iterator

import onnx_ir as ir

from pipeline.conversion.graph.queries import is_op, name_of
from pipeline.runtime.graph.operators import has_subgraphs

# The inputs whose values decide the shape of the output.
_SIZES = {
    "BlackmanWindow": (0,), "ConstantOfShape": (0,), "Expand": (1,), "HammingWindow": (0,),
    "HannWindow": (0,), "OneHot": (1,), "Pad": (1,), "Range": (0, 1, 2), "Reshape": (1,), "Resize": (2, 3),
    "Slice": (1, 2, 3, 4), "Split": (1,), "Tile": (1,), "TopK": (1,),
}  # fmt: skip


def decided_by_values(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Each such node, and an input of the model whose values reach it."""
    origins = {value: name_of(value) for value in model.graph.inputs if not value.is_initializer()}
    for node in model.graph.all_nodes():
        reaching = {index: origins[value] for index, value in enumerate(node.inputs) if value in origins}
        if is_op(node, "CastLike"):  # it reads only the type of its second input
            reaching.pop(1, None)
        if not reaching or is_op(node, "Shape", "Size", "EyeLike") or has_subgraphs(node):
            continue
        origins.update(dict.fromkeys(node.outputs, next(iter(reaching.values()))))
        if not node.domain and (deciding := reaching.keys() & _SIZES.get(node.op_type, ())):
            yield node, reaching[min(deciding)]
