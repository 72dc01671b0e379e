"""A detector's nodes that work with boxes and scores. fp16 rounds a coordinate of 1,000 to half a pixel."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from pipeline.conversion.graph.queries import is_float, name_of
from pipeline.conversion.precision.layers import find_layers
from pipeline.runtime.graph.operators import QUANTIZERS


def box_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """All between the layers and the detections, and what follows from that alone, as where to pool."""
    outputs = [(name_of(value).rpartition(".")[2], value) for value in graph.outputs]
    seeds = [value for node in graph if node.op_type == "RoiAlign" for value in node.inputs[1:2]]
    if any(name == "boxes" for name, _ in outputs):
        seeds += [value for name, value in outputs if name in ("boxes", "scores", "keypoints")]
    if not seeds:
        return set()
    layers = {layer.node for layer in find_layers(graph)}
    layers |= {node for node in graph if node.op_type in QUANTIZERS or node.domain}
    exact = _before(seeds, lambda node: node not in layers)
    features: set[ir.Value] = set(graph.inputs)

    def may_join(node: ir.Node) -> bool:
        return node not in exact and features.isdisjoint(node.outputs)

    for node in graph:
        if node in exact:
            continue
        if node in layers or any(value in features for value in filter(is_float, node.inputs)):
            features.update(node.outputs)
        elif exact.intersection(node.predecessors()):
            exact.update(_before(node.outputs, may_join))
    return exact


def _before(values: Iterable[ir.Value | None], belongs: Callable[[ir.Node], bool]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        node = value.producer() if value is not None else None
        if node is not None and node not in found and node.op_type != "Shape" and belongs(node):
            found.add(node)
            # A loop's body reads values from outside it.
            bodies = [
                one.as_graph() for one in node.attributes.values() if one.type == ir.AttributeType.GRAPH
            ]
            waiting += [*node.inputs, *(read for body in bodies for inner in body for read in inner.inputs)]
    return found
