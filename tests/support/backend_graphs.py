"""Small ONNX graphs for the backends' tests. They need only numpy and onnx."""

import numpy as np
import onnx
import onnx.parser

from pipeline.conversion.engine.request import BuildRequest
from pipeline.core.signature import DimRange, Signature, TensorSpec

ONE_PROFILE = ({"batch": DimRange(1, 4, 8)},)
TWO_PROFILES = ({"batch": DimRange(1, 2, 4)}, {"batch": DimRange(16, 16, 32)})


def graph(text, opset=20, **weights):
    """A model from ONNX's text syntax. A node `[a.b/Op]` belongs to the module `a.b`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    for node in model.graph.node:
        node.metadata_props.add(key="module_path", value=node.name.rpartition("/")[0])
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


WEIGHT, BIAS = normal(32, 16) / 4, normal(16)


def dense():
    return graph(
        """dense (float[batch, 32] x) => (float[batch, 16] y) {
            ["fc/Gemm"] h = Gemm(x, w, b)
            ["act/Relu"] y = Relu(h)
        }""",
        w=WEIGHT,
        b=BIAS,
    )


def dense_reference(x):
    return np.maximum(x @ WEIGHT + BIAS, 0)


def signature_of(model, profiles=ONE_PROFILE):
    def spec(value):
        tensor = value.type.tensor_type
        shape = tuple(dim.dim_param or dim.dim_value for dim in tensor.shape.dim)
        return TensorSpec(value.name, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape)

    return Signature(tuple(map(spec, model.graph.input)), profiles)


def request_for(model, folder, profiles=ONE_PROFILE, **fields):
    """A request to build into the folder, where the graph is saved too, as in a release."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    paths = {node.name: node.name.rpartition("/")[0] for node in model.graph.node}
    signature = signature_of(model, profiles)
    return BuildRequest(folder / "model.onnx", signature, folder, module_paths=lambda: paths, **fields)


class SharedInMemory(dict):
    read_shared = dict.get
    write_shared = dict.__setitem__
