"""Small modules, and shortcuts through the model code that need no stages."""

import textwrap

import numpy as np
import torch
from torch import nn

from pipeline.conversion.checkpoint.loading import load_network
from pipeline.conversion.checkpoint.source import Loading, Source
from pipeline.conversion.graph.export.tracing import trace
from pipeline.core.batches import read_batches
from pipeline.core.made_up import made_up_inputs
from pipeline.core.signature import DimRange, Signature, TensorSpec, dims_in
from pipeline.runtime.graph.storage import save_graph
from pipeline.runtime.runners.onnxruntime import Session
from pipeline.zoo.schema import Model


class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout())
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.body(x))


def trained(factory=Net, seed=0):
    """In eval mode, with no tensor at the value that it starts from."""
    torch.manual_seed(seed)
    module = factory()
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return module.eval()


def signature_of(dims=None, **shapes):
    """Each input is a shape, or a dtype and a shape. Dims range from 1 to 16 unless `dims` says otherwise."""
    typed = {
        name: shape if shape[:1] and shape[0] in np.sctypeDict else ("float32", *shape)
        for name, shape in shapes.items()
    }
    inputs = tuple(TensorSpec(name, dtype, tuple(shape)) for name, (dtype, *shape) in typed.items())
    names = dims_in(axis for spec in inputs for axis in spec.shape)
    return Signature(inputs, ({name: DimRange(*(dims or {}).get(name, (1, 4, 16))) for name in names},))


NET_SIGNATURE = signature_of(x=("batch", 4))


def loaded(folder, factory=Net, signature=NET_SIGNATURE, outputs=(), **loading):
    return load_network(Source(folder, factory, Loading(**loading)), signature, outputs)


def assert_same_weights(module, expected):
    torch.testing.assert_close(dict(module.state_dict()), dict(expected.state_dict()), rtol=0, atol=0)


def session_of(model, folder):
    save_graph(model, folder / "graph")
    return Session(folder / "graph")


def traced(network, signature, folder):
    return trace(network, signature, folder)


def assert_graph_matches(model, network, signature, folder):
    """At every corner, with the same names in the same order."""
    session = session_of(model, folder)
    for _, sizes in signature.cases():
        inputs = made_up_inputs(signature, sizes, seed=1)
        actual, expected = session(inputs), network.run(inputs)
        assert list(actual) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(actual[name], array, rtol=1e-4, atol=1e-5, strict=True)


def zoo_model(source, **keys):
    return Model(
        name="m", source=str(source), targets=("cpu",), tolerance={}, validation={"samples": 4}, **keys
    )


def write_code(file, text):
    file.write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(text))
    return file


def assert_prepared_graph_matches(stages, prepared):
    session = Session(stages.folder(prepared.rewritten))
    inputs, outputs = (
        read_batches(stages.folder(r) / "shapes") for r in (prepared.samples, prepared.reference)
    )
    for given, expected in zip(inputs, outputs, strict=True):
        actual = session(given.arrays)
        assert list(actual) == list(expected.arrays)
        for name, array in expected.arrays.items():
            np.testing.assert_allclose(actual[name], array, rtol=1e-3, atol=1e-4)
