import dataclasses
import functools
import types

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.graph.names import module_path
from pipeline.core.errors import ModelError
from tests.support.models import NET_SIGNATURE, assert_graph_matches, loaded, signature_of, traced, trained


def trace_function(forward, signature, folder):
    module = type("Module", (nn.Module,), {"forward": forward})().eval()
    network = Network(module, [spec.name for spec in signature.inputs])
    return traced(network, signature, folder), network


@dataclasses.dataclass
class Result:
    loss: torch.Tensor | None
    linear: torch.Tensor  # also the exporter's name for an inner value
    extra: dict


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        self.scale = nn.Parameter(torch.ones(4))  # also an input's name
        self.register_buffer("offset", torch.arange(4.0), persistent=False)

    def forward(self, x, labels=None, mask=None, scale=None, flip=None):
        y = torch.where(flip, -x, self.block(x)) * mask.unsqueeze(-1) * scale * self.scale + self.offset
        return Result(None, y, {"again": y, "x": x, "total": y.sum(1)})


def test_names_dims_and_odd_inputs_survive(tmp_path):
    signature = signature_of(
        {"batch": (1, 1, 8)},
        x=("float16", "batch", "steps", 4),
        mask=("bool", "batch", "steps"),
        scale=(),
        flip=("bool",),
    )
    torch.save(trained(Awkward).state_dict(), tmp_path / "model.pt")
    network = loaded(tmp_path, Awkward, signature)
    model = traced(network, signature, tmp_path)
    graph = model.graph
    assert {value.name: [str(dim) for dim in value.shape] for value in graph.inputs} == {
        "x": ["batch", "steps", "4"],
        "mask": ["batch", "steps"],
        "scale": [],
        "flip": [],
    }
    assert [value.name for value in graph.outputs] == ["linear", "extra.again", "extra.x", "extra.total"]
    assert [str(dim) for dim in graph.outputs[0].shape] == ["batch", "steps", "4"]
    assert {"block.0.weight", "block.0.bias", "offset"} <= graph.initializers.keys()
    assert [module_path(node) for node in graph if node.op_type == "MatMul"] == ["block.0"]
    assert model.opset_imports[""] == 20
    assert_graph_matches(model, network, signature, tmp_path)
    assert b"test_tracing.py" not in (tmp_path / "graph/model.onnx").read_bytes()


def test_a_submodule_keeps_the_paths_of_the_whole(tmp_path):
    torch.save(trained().state_dict(), tmp_path / "model.pt")
    graph = traced(loaded(tmp_path, submodule="body"), NET_SIGNATURE, tmp_path).graph
    assert "body.0.weight" in graph.initializers
    assert [module_path(node) for node in graph if node.op_type == "Gemm"] == ["body.0"]


def by_len(self, x):
    return x.view(len(x), 2, 2)


def by_constant(self, x):
    return x + torch.ones(4, 4)


def by_loop(self, x):
    return sum(x[row] for row in range(x.shape[0]))


@pytest.mark.parametrize(
    ("forward", "place"),
    [
        (by_len, r", at .*test_tracing\.py:\d+ \(`return x\.view"),
        (by_loop, ", at .*range"),
        (by_constant, r", at .*torch\.ones\(4, 4\)`\) in your code"),
    ],
)
def test_a_frozen_dim_is_an_error(tmp_path, forward, place):
    with pytest.raises(ModelError, match=f"fixes the dim batch of x at 4{place}"):
        trace_function(forward, NET_SIGNATURE, tmp_path)


@pytest.mark.parametrize("usual", [3, 5])
def test_dynamic_channels_name_the_convolution(tmp_path, usual):
    network = Network(nn.Sequential(nn.ReLU(), nn.Sequential(nn.Conv2d(3, 8, 3))).eval(), ["x"])
    signature = signature_of({"channels": (1, usual, 8)}, x=("batch", "channels", 8, 8))
    with pytest.raises(ModelError, match=r"convolution 1\.0 takes 3 channels"):
        traced(network, signature, tmp_path)


def test_control_flow_on_data_names_its_line(tmp_path):
    def forward(self, x):
        if x.sum() > 0:
            return x
        return -x

    with pytest.raises(
        ModelError, match=r"depends on its data, at .*test_tracing\.py:\d+ \(`if x\.sum\(\) > 0:`\)"
    ):
        trace_function(forward, NET_SIGNATURE, tmp_path)


def test_a_branch_on_a_size_is_caught_even_where_no_corner_takes_it(tmp_path):
    def forward(self, x):
        if x.shape[0] % 3 == 0:
            return x * 2
        return x + 1

    with pytest.raises(ModelError, match=r"`if x\.shape\[0\] % 3 == 0:`.*wrong at batch = 3"):
        trace_function(forward, NET_SIGNATURE, tmp_path)


def test_a_branch_on_a_size_that_changes_nothing_is_accepted(tmp_path):
    def forward(self, x):
        return x.mean(0) if x.shape[0] > 1 else x[0]

    assert_graph_matches(*trace_function(forward, NET_SIGNATURE, tmp_path), NET_SIGNATURE, tmp_path)


def test_an_operator_without_an_onnx_form_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"no ONNX form.*linalg_eig"):
        trace_function(lambda self, x: torch.linalg.eigh(x)[0], signature_of(x=(4, 4)), tmp_path)


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.saved = nn.Linear(4, 4)
        self.layers = [nn.Linear(4, 4)]  # not an nn.ModuleList, so in no checkpoint
        self.table = torch.arange(4.0)
        self.example_input_array = torch.randn(1, 4)

    def forward(self, x):
        return {"sound": self.saved(x) + self.table, "random": self.layers[0](x)}


def test_weights_that_no_checkpoint_holds_are_refused_if_an_output_needs_them(tmp_path):
    torch.save(trained(Forgetful).state_dict(), tmp_path / "model.pt")
    with pytest.raises(
        ModelError, match=r"depend on layers\.0\.bias, layers\.0\.weight, which the checkpoint"
    ):
        traced(loaded(tmp_path, Forgetful), NET_SIGNATURE, tmp_path)
    network = loaded(tmp_path, Forgetful, outputs=("sound",))
    assert_graph_matches(traced(network, NET_SIGNATURE, tmp_path), network, NET_SIGNATURE, tmp_path)


def test_a_weight_read_through_data_is_named(tmp_path):
    module = type("Old", (nn.Linear,), {"forward": lambda self, x: x @ self.weight.data})(4, 4).eval()
    with pytest.raises(ModelError, match=r"through `\.data`"):
        traced(Network(module, ["x"]), NET_SIGNATURE, tmp_path)


class Hiding(nn.Module):
    def __init__(self):
        super().__init__()
        noise = torch.randn(4)
        self.helper = types.SimpleNamespace(layer=nn.Linear(4, 4, bias=False))
        self.shift = lambda x: x + noise
        self.scale = functools.partial(torch.mul, other=torch.randn(4))
        self.table = np.random.default_rng().normal(size=4)

    def forward(self, x):
        return self.scale(self.shift(self.helper.layer(x))) + torch.from_numpy(self.table).float()


def test_random_values_are_found_wherever_the_module_keeps_them(tmp_path):
    torch.save({}, tmp_path / "model.pt")
    with pytest.raises(
        ModelError, match=r"helper\.layer\.weight, scale\.keywords\.other, shift\.noise, table,"
    ):
        traced(loaded(tmp_path, Hiding), NET_SIGNATURE, tmp_path)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(6, 5)

    def forward(self, x):
        steps, state = self.lstm(x)
        steps, last = self.gru(steps.transpose(0, 1))
        return steps.reshape(-1, 5), last, state


def test_recurrent_layers_keep_their_length_dynamic(tmp_path):
    signature = signature_of({"batch": (1, 2, 3)}, x=("batch", "steps", 4))
    network = Network(Recurrent().eval(), ["x"])
    assert_graph_matches(traced(network, signature, tmp_path), network, signature, tmp_path)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
        self.bias = nn.Parameter(torch.randn(2, 1, 1))

    def forward(self, x):
        is_padding = (torch.arange(x.shape[1]) >= 2).expand(x.shape[0], -1)
        heads = self.encoder(x, src_key_padding_mask=is_padding).unflatten(-1, (2, 2)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(
            heads, heads, heads, self.bias[None] * x[:, None, None, :, 0]
        )
        return mixed.transpose(1, 2).contiguous().view(x.shape)


def test_attention_with_padding_and_a_learned_bias(tmp_path):
    signature = signature_of({"batch": (1, 2, 3)}, x=("batch", "steps", 4))
    network = Network(Attending().eval(), ["x"])
    assert_graph_matches(traced(network, signature, tmp_path), network, signature, tmp_path)


def weighted_sum(self, mask, state, tokens):
    present = torch.cat([state, tokens], 1)
    return {"present": present, "total": (present * mask[..., None]).sum(1)}


@pytest.mark.parametrize("order", [("mask", "state", "tokens"), ("state", "tokens", "mask")])
def test_an_axis_that_is_a_sum_of_others_stays_one(tmp_path, order):
    shapes = {"mask": ("batch", "past + new"), "state": ("batch", "past", 4), "tokens": ("batch", "new", 4)}
    signature = signature_of(**{name: shapes[name] for name in order})
    model, network = trace_function(weighted_sum, signature, tmp_path)
    shown = {value.name: str(value.shape) for value in (*model.graph.inputs, *model.graph.outputs)}
    assert (shown["mask"], shown["present"]) == ("[batch,past + new]", "[batch,past + new,4]")
    assert_graph_matches(model, network, signature, tmp_path)
