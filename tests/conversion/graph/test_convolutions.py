from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call

from pipeline.conversion.engine.dialects import get_dialect
from pipeline.conversion.graph.passes.cleanup import clean_up
from pipeline.core.errors import ModelError
from pipeline.runtime.graph.storage import GRAPH_FILE, load_graph, save_graph
from tests.support.conversion import Conversion
from tests.support.graphs import export, floats, ops, parse, run, specialized

CHANNELS = 16


@dataclass(frozen=True)
class Config:
    rank: int
    transposed: bool = False
    kernel: int = 3
    stride: int = 1
    padding: int | str = 0
    mode: str = "zeros"
    dilation: int = 1
    groups: int = 1
    weight: str = "constant"
    bias: str = "constant"
    batch_norm: bool = False


@st.composite
def configs(draw):
    transposed, stride = draw(st.booleans()), draw(st.integers(1, 2))
    return Config(
        rank=draw(st.integers(1, 3)),
        transposed=transposed,
        kernel=draw(st.integers(1, 3)),
        stride=stride,
        padding=draw(st.sampled_from([0, 1] if transposed or stride > 1 else [0, 1, "same"])),
        mode="zeros" if transposed else draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
        dilation=draw(st.integers(1, 2)),
        groups=draw(st.sampled_from([1, 2, CHANNELS])),
        weight=draw(st.sampled_from(["constant", "computed"])),
        bias=draw(st.sampled_from(["constant", "absent", "computed"])),
        batch_norm=draw(st.booleans()),
    )


class Convolution(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = c = config
        kind = getattr(nn, f"Conv{'Transpose' * c.transposed}{c.rank}d")
        options = {"output_padding": c.stride - 1} if c.transposed else {"padding_mode": c.mode}
        options |= {"dilation": c.dilation, "groups": c.groups, "bias": c.bias != "absent"}
        self.conv = kind(CHANNELS, CHANNELS, c.kernel, c.stride, c.padding, **options)
        self.norm = nn.Identity()
        if c.batch_norm:
            self.norm = getattr(nn, f"BatchNorm{c.rank}d")(CHANNELS)
            self.norm.running_mean.normal_(std=0.1)
            self.norm.running_var.uniform_(0.5, 2)

    def forward(self, volume):
        names = [name for name in ("weight", "bias") if getattr(self.config, name) == "computed"]
        computed = {name: getattr(self.conv, name) * (2 + volume[0].mean()) for name in names}
        x = volume[(..., *[0] * (3 - self.config.rank))]
        return self.norm(functional_call(self.conv, computed, (x,)))


class SideBySide(nn.ModuleList):
    def forward(self, volume):
        return [layer(volume) for layer in self]


def volume(batch, length):
    return torch.tensor(floats(batch, CHANNELS, length, 6, 5))


def exported(configs):
    torch.manual_seed(0)
    module = SideBySide(map(Convolution, configs))
    return module, export(module, {"volume": volume(2, 8)}, {"volume": {0: "batch", 2: "length"}})


@settings(max_examples=3)
@given(st.lists(configs(), min_size=6, max_size=6, unique=True))
@pytest.mark.slow
def test_any_convolution_agrees_with_pytorch_in_the_form_for_tensorrt(configs):
    module, model = exported(configs)
    clean_up(model)
    lowered, counts = specialized(model, "tensorrt")

    layers = [node for node in lowered.graph if node.op_type.startswith("Conv")]
    assert all(len(node.inputs[0].shape) > 3 and ".conv/Conv" in node.name for node in layers)
    assert bool(counts["lower_conv1d"]) == any(config.rank == 1 for config in configs)
    assert ops(lowered)["BatchNormalization"] <= sum("computed" in (c.weight, c.bias) for c in configs)
    for x in (volume(1, 5), volume(3, 9)):
        for actual, expected in zip(run(lowered, volume=x), module(x), strict=True):
            np.testing.assert_allclose(actual, expected.detach(), atol=1e-4, strict=True)


EVERY_KIND = [
    *(Config(rank, stride=2, padding=1, dilation=2, groups=2, batch_norm=True) for rank in (1, 2, 3)),
    *(Config(rank, transposed=True, stride=2, padding=1, groups=2, bias="absent") for rank in (1, 2, 3)),
    Config(1, kernel=2, padding="same", mode="reflect", groups=CHANNELS),
    Config(2, padding="same", mode="circular", bias="computed"),
    Config(3, padding=1, mode="replicate", bias="absent"),
    Config(1, weight="computed", bias="computed"),
    Config(2, weight="computed", transposed=True, stride=2, dilation=2, bias="absent"),
    Config(1, transposed=True, stride=2, dilation=3),
    Config(3, weight="computed", groups=2),
]


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every_kind")
    save_graph(exported(EVERY_KIND)[1], folder)
    np.savez(folder / "samples.npz", volume=volume(24, 8))
    return Conversion(
        folder,
        f"source: {GRAPH_FILE}",
        "dims: {batch: {min: 1, opt: 2, max: 4}, length: {min: 6, opt: 8, max: 9}}",
        "data: {calibration: samples.npz}",
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_every_kind_of_convolution_builds_an_engine(every_kind, precision):
    lowered = every_kind.lower("tensorrt", precision)

    assert every_kind.misses(lowered, precision) == []
    assert len(every_kind.engine(lowered)) > 1000
    dtypes = {row.layer: row.dtype for row in lowered.info.layers}
    constant = [f"{index}.conv" for index, config in enumerate(EVERY_KIND) if config.weight == "constant"]
    assert {dtypes[name] for name in constant} == {precision}
    for node in load_graph(every_kind.stages.folder(lowered)).graph:
        if precision == "int8" and node.name.partition("/Conv")[0] in constant:
            assert [value.producer().op_type for value in node.inputs[:2]] == ["DequantizeLinear"] * 2


def test_a_weight_that_is_cut_from_a_dynamic_axis_builds_an_engine(tmp_path):
    class Correlation(nn.Module):
        def forward(self, x):
            return nn.functional.conv1d(x, x[:, :, :3].expand(4, 2, 3))

    length = torch.export.Dim("length", min=6)
    save_graph(export(Correlation(), {"x": torch.ones(1, 2, 8)}, {"x": {2: length}}), tmp_path)
    conversion = Conversion(tmp_path, f"source: {GRAPH_FILE}", "dims: {length: {min: 6, opt: 8, max: 9}}")
    lowered = conversion.lower("tensorrt", "fp32")

    assert lowered.info.passes["pin_kernel_shapes"] == 1
    assert conversion.misses(lowered, "fp32") == []
    assert len(conversion.engine(lowered)) > 1000


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.GELU())
        self.second = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"), nn.PReLU(4))
        self.last = nn.Sequential(nn.MaxPool1d(2), nn.ConvTranspose1d(8, 2, 2, 2))

    def forward(self, x):
        y = self.first(x)
        return self.last(torch.cat([self.second(y) + x, y], -2))


def test_unit_axes_cancel_between_neighbouring_convolutions():
    module = Residual()
    model = export(module, {"x": torch.ones(2, 4, 8)}, {"x": {0: "batch"}})
    clean_up(model)
    apart, _ = specialized(model, "tensorrt", skip=["cancel_unit_axes"])
    joined, counts = specialized(model, "tensorrt")

    assert counts["lower_conv1d"] == ops(apart)["Squeeze"] == 3
    assert ops(joined)["Unsqueeze"] == ops(joined)["Squeeze"] == 1
    x = torch.tensor(floats(3, 4, 8))
    for graph in (apart, joined):
        np.testing.assert_allclose(run(graph, x=x)[0], module(x).detach(), atol=1e-5)


def test_channels_that_only_look_dynamic_are_spelt_out():
    text = "(float[batch,4,8] x) => (float[batch,2,6] y) { r = Relu(x) y = Conv(r, w) }"
    model, x = parse(text, w=floats(2, 4, 3)), floats(3, 4, 8)
    clean_up(model)
    before = run(model, x=x)[0]
    model.graph[0].outputs[0].shape = ir.Shape(["batch", "2*((512*batch)//(256*batch))", 8])
    assert get_dialect("tensorrt").before_precision(model, "fp32")["pin_channels"] == 1
    np.testing.assert_allclose(run(model, x=x)[0], before, atol=1e-6)


def test_a_dynamic_channel_dim_is_refused_by_the_layers_name():
    text = '(float[1,bands,8] x) => (float[1,2,6] y) { r = Relu(x) ["/stem/conv/Conv"] y = Conv(r, w) }'
    model = parse(text, w=floats(2, 4, 3))
    clean_up(model)
    with pytest.raises(ModelError, match=r"convolution stem\.conv depend on the dynamic dim bands"):
        specialized(model, "tensorrt")
