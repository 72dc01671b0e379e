"""Small graphs, and running them, for the tests of the passes."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.conversion.engine.dialects import get_dialect
from pipeline.conversion.graph.passes.attention.empty_rows import zero_fully_masked_rows
from pipeline.conversion.graph.passes.convolutions import drop_stand_in_biases
from pipeline.runtime.runners.onnxruntime import Session


def parse(text, opset=20, **weights):
    """A graph in ONNX's text syntax, with `weights` as its initializers."""
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> g {text}'
    )
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items()
    )
    return ir.from_proto(proto)


def export(module, inputs, dynamic=None):
    """The unoptimized dynamo export. `dynamic` names each input's dynamic axes."""
    import torch

    program = torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        input_names=list(inputs),
        dynamic_shapes=dynamic and [dynamic.get(name) for name in inputs],
        opset_version=20,
        optimize=False,
        verbose=False,
    )
    drop_stand_in_biases(program.model)
    zero_fully_masked_rows(program.model)
    return copy(program.model)


def copy(model):
    return ir.from_proto(ir.to_proto(model))


def run(model, **inputs):
    """The outputs in graph order, with each node run as it is written."""
    session = Session(ir.to_proto(model).SerializeToString(), optimize=False)
    return list(session({name: np.asarray(array) for name, array in inputs.items()}).values())


def ops(model):
    return Counter(node.op_type for node in model.graph.all_nodes())


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def specialized(model, dialect, precision="fp32", skip=()):
    """A copy of a cleaned graph after the backend's passes, and their counts."""
    model, dialect = copy(model), get_dialect(dialect)
    counts = dialect.before_precision(model, precision, skip)
    return model, counts | dialect.after_precision(model, skip)
