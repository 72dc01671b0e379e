import numpy as np
import pytest
import torch

from pipeline.conversion.checkpoint.module import quantized
from pipeline.conversion.graph.queries import constant
from pipeline.core.batches import read_batches
from pipeline.core.errors import ModelError
from pipeline.runtime.graph.storage import load_graph
from tests.support import quantized_nets
from tests.support.conversion import Conversion
from tests.support.graphs import ops

pytestmark = pytest.mark.filterwarnings("ignore")

INPUTS = ("inputs: {x: {shape: [batch, 4, 8], range: [-2, 2]}}", "dims: {batch: {min: 1, opt: 8, max: 16}}")


def from_checkpoint(folder, factory, *keys):
    """The factory's own weights and scales are random, and only the checkpoint's are right."""
    torch.manual_seed(1)
    module = getattr(quantized_nets, factory)().eval()
    torch.save(module.state_dict(), folder / "model.pt")
    architecture = f"architecture: {{factory: '{quantized_nets.__file__}:{factory}'}}"
    return module, Conversion(folder, "source: model.pt", architecture, *INPUTS, *keys)


def from_torchscript(folder, how):
    torch.manual_seed(1)
    module = quantized_nets.eager()
    script = (
        torch.jit.script(module) if how == "script" else torch.jit.trace(module, quantized_nets.samples(2))
    )
    script.save(folder / "model.pt")
    return module, Conversion(folder, "source: model.pt", *INPUTS)


@pytest.mark.parametrize(
    ("load", "form"),
    [
        (from_checkpoint, "eager"),
        (from_checkpoint, "fx"),
        (from_checkpoint, "qat"),
        (from_torchscript, "script"),
        (from_torchscript, "trace"),
    ],
)
def test_a_quantized_model_needs_no_calibration_and_builds_an_engine(tmp_path, load, form):
    module, conversion = load(tmp_path, form)
    stages, prepared = conversion.stages, conversion.prepared

    module.apply(torch.ao.quantization.disable_observer)
    given, reference = (
        next(read_batches(stages.folder(r) / "validation")) for r in (prepared.samples, prepared.reference)
    )
    np.testing.assert_array_equal(
        *reference.arrays.values(), module(torch.tensor(given.arrays["x"])).detach()
    )

    for dialect in ("onnxruntime", "tensorrt"):
        lowered = conversion.lower(dialect, "int8")
        assert conversion.misses(lowered, "int8") == []
        assert lowered.info.passes.get("make_weights_unsigned", 4) == 4
        assert (lowered.info.quantized_share, lowered.info.calibration_samples) == (1, 0)
        assert [row.layer for row in lowered.info.layers] == ["stem.0", "branch.0", "head.1", "head.3"]
    model = load_graph(stages.folder(lowered))
    assert [ops(model)[op] for op in ("BatchNormalization", "Unsqueeze", "Squeeze")] == [0, 1, 1]
    for node in model.graph:
        if node.op_type.endswith("uantizeLinear"):
            zero_point = constant(node.inputs[2])
            assert zero_point.dtype == np.int8 and not zero_point.any()
    assert len(conversion.engine(lowered)) > 1000


@pytest.mark.parametrize("factory", ["assorted", "functional"])
def test_less_common_operators_convert(tmp_path, factory):
    # A mean over noise would vary by less than one of the source's own steps, so each sample has a level.
    np.savez(tmp_path / "x.npz", x=quantized_nets.samples(64) / 2 + torch.linspace(0, 2, 64)[:, None, None])
    _, conversion = from_checkpoint(tmp_path, factory, "data: {validation: x.npz}")
    for dialect in ("onnxruntime", "tensorrt"):
        assert conversion.misses(conversion.lower(dialect, "int8"), "int8") == []


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize(
    ("factory", "cause"),
    [("wide", "layer 1 is quantized to torch.qint32"), ("dynamic", "layer head.1 is quantized dynamically")],
)
def test_other_kinds_of_quantization_are_refused_by_the_layers_name(tmp_path, factory, cause, scripted):
    with pytest.raises(ModelError, match=cause):
        if scripted:
            quantized.prepare(torch.jit.script(getattr(quantized_nets, factory)()))
        else:
            from_checkpoint(tmp_path, factory)


def test_a_branch_on_the_data_is_not_traced_into_one_side(tmp_path):
    with pytest.raises(ModelError, match=r"depends on its data, at .*quantized_nets.py:\d+.*x.sum\(\) > 0"):
        from_checkpoint(tmp_path, "branching")
