"""Running a graph piece by piece, so that inner tensors can be read, changed and let go of."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.conversion.graph.queries import name_of
from pipeline.core.batches import Arrays
from pipeline.runtime.graph.storage import let_go_of_read_weights
from pipeline.runtime.graph.wire import write_model
from pipeline.runtime.runners.onnxruntime import Session

# A larger table is read where it lies, instead of being copied into the session.
_LARGEST_EMBEDDED_TABLE = 1 << 20
_LARGEST_EMBEDDED_WEIGHT = 1 << 29


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """The node's inputs, and the values that its subgraphs take from outside."""
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            body = attribute.as_graph()
            inner = (value for inner_node in body for value in values_read(inner_node))
            yield from (value for value in inner if value.graph is not body)


class Piece:
    """Consecutive nodes as a model of their own. `fed` constants are given with each call."""

    def __init__(
        self,
        model: ir.Model,
        nodes: Sequence[ir.Node],
        outputs: Sequence[ir.Value],
        threads: int,
        fed: Collection[ir.Value] = (),
    ) -> None:
        self.nodes = nodes
        self.outputs = outputs
        made = {value for node in nodes for value in node.outputs}
        self._read = list(dict.fromkeys(v for node in nodes for v in values_read(node) if v not in made))
        self.inputs = [value for value in self._read if value.const_value is None or value in fed]
        self.live: set[str] = set()  # the names that are still needed once it has run; `cut` finds them
        self._model = model
        self._threads = threads
        self._tables: Arrays = {}
        self._session: Session | None = None

    def __call__(self, values: Arrays) -> Arrays:
        if not self.outputs:
            return {}
        if self._session is None:
            with tempfile.NamedTemporaryFile(suffix=".onnx") as file:  # given bytes, a session keeps them
                self._write(file, values)
                file.flush()
                self._session = Session(Path(file.name), self._threads, arena=False)
            let_go_of_read_weights()  # the session has its own copy
        return self._session({**values, **self._tables})

    def still_needed(self, values: Arrays) -> Arrays:
        return {name: array for name, array in values.items() if name in self.live}

    def _write(self, stream: IO[bytes], values: Arrays) -> None:
        proto = onnx.ModelProto(ir_version=self._model.ir_version)
        proto.opset_import.extend(
            onnx.helper.make_opsetid(*item) for item in self._model.opset_imports.items()
        )
        proto.functions.extend(ir.serde.serialize_function(f) for f in self._model.functions.values())
        graph = proto.graph
        graph.name = "piece"
        graph.node.extend(ir.serde.serialize_node(node) for node in self.nodes)
        graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in self.outputs)
        weights = {}
        for value in self._read:
            name = name_of(value)
            if value in self.inputs:
                graph.input.append(_describe(value, values[name]))
                continue
            assert value.const_value is not None
            array = value.const_value.numpy()
            is_table = all(node.op_type == "Gather" for node in value.consumers())
            if array.nbytes > (_LARGEST_EMBEDDED_TABLE if is_table else _LARGEST_EMBEDDED_WEIGHT):
                self._tables[name] = array
                graph.input.append(_describe(value, array))
            elif value.dtype == ir.DataType.STRING:
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            else:
                weights[name] = value.const_value
        write_model(stream, proto, weights)  # protobuf's own writer would copy each weight three times


def cut(
    model: ir.Model, runs: Sequence[Sequence[ir.Node]], threads: int, wanted: Collection[ir.Value] = ()
) -> list[Piece]:
    """A piece for each run of nodes. It gives what later pieces read, the graph's outputs, and `wanted`."""
    needed = set(model.graph.outputs)
    pieces = []
    for nodes in reversed(runs):
        outputs = [value for node in nodes for value in node.outputs if value in needed or value in wanted]
        pieces.append(Piece(model, nodes, outputs, threads))
        pieces[-1].live = set(map(name_of, needed))
        needed.update(pieces[-1].inputs)
    return pieces[::-1]


def _describe(value: ir.Value, example: np.ndarray) -> onnx.ValueInfoProto:
    """A tensor of data gets only its type and rank: a declared size may not hold for a part of a batch."""
    if not isinstance(example, np.ndarray):  # a sequence
        return ir.serde.serialize_value(value)
    element = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
    # ONNX Runtime joins a list of sizes whose length it is not told with another into an empty one.
    is_sizes = example.ndim == 1 and example.dtype.kind == "i" and value.shape == ir.Shape(example.shape)
    shape = example.shape if is_sizes else [None] * example.ndim
    return onnx.helper.make_tensor_value_info(name_of(value), element, shape)
