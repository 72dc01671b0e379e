import io
import math
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from pipeline.conversion.graph.passes.attention.bias import fold_attention_bias
from pipeline.conversion.graph.passes.cleanup import clean_up
from pipeline.conversion.graph.passes.framework import run_passes
from pipeline.conversion.graph.queries import constant
from tests.support.graphs import copy, export, floats, ops, parse, run, specialized

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

WIDTH = 12


@dataclass(frozen=True)
class Config:
    sdpa: bool = True
    cross: bool = False
    heads: int = 3
    mask: str | None = None
    scale: float | None = None
    past: bool = False
    rotated: bool = False
    biases: tuple[bool, bool, bool] = (True, True, True)


CONFIGS = st.builds(
    Config,
    sdpa=st.booleans(),
    cross=st.booleans(),
    heads=st.sampled_from([1, 3]),
    mask=st.sampled_from([None, "causal", "boolean", "additive"]),
    scale=st.sampled_from([None, 1.0, 0.3]),
    past=st.booleans(),
    rotated=st.booleans(),
    biases=st.tuples(*[st.booleans()] * 3),
)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias) for bias in config.biases)

    def split(self, x):
        return x.view(*x.shape[:2], self.config.heads, -1).transpose(1, 2)

    def forward(self, x, memory, past):
        config = self.config
        sources = (x, *[memory if config.cross else x] * 2)
        q, k, v = (self.split(layer(source)) for layer, source in zip(self.projections, sources, strict=True))
        if config.rotated:
            q, k = q.cos(), k.sin()
        if config.past:
            k, v = torch.cat([self.split(past), k], 2), torch.cat([self.split(-past), v], 2)
        keys = torch.cat([past, sources[1]], 1) if config.past else sources[1]
        marks = keys[:, None, None, :, 0]
        mask = {"boolean": marks >= marks[..., :1], "additive": marks}.get(config.mask)
        attend = functional.scaled_dot_product_attention if config.sdpa else eager_attention
        y = attend(q, k, v, mask, is_causal=config.mask == "causal", scale=config.scale)
        return y.transpose(1, 2).reshape(x.shape), *((k, v) if config.past else ())


def eager_attention(q, k, v, mask, is_causal, scale):
    scores = q @ k.mT
    scores = scores * scale if scale else scores / math.sqrt(q.shape[-1])
    if is_causal:
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else mask + scores
    return scores.softmax(-1) @ v


class SideBySide(nn.ModuleList):
    """An export costs about the same for one block as for several."""

    def forward(self, x, memory, past):
        return [output for block in self for output in block(x, memory, past)]


def inputs(batch, *lengths):
    names = ("x", "memory", "past")
    return {name: torch.tensor(floats(batch, n, WIDTH)) for name, n in zip(names, lengths, strict=True)}


def cleaned(blocks):
    torch.manual_seed(0)
    module = SideBySide(blocks)
    example = inputs(2, 5, 7, 4)
    model = export(module, example, {name: {0: "batch", 1: f"{name}_length"} for name in example})
    clean_up(model)
    return module, model


def assert_matches(model, module):
    for sizes in ((1, 1, 1, 1), (3, 6, 2, 9), (2, 1, 3, 4)):
        with torch.no_grad():
            expected = module(**inputs(*sizes))
        for actual, wanted in zip(run(model, **inputs(*sizes)), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5, strict=True)


def fused_nodes(model):
    return [node for node in model.graph if node.op_type == "MultiHeadAttention"]


@settings(max_examples=3)
@given(st.lists(CONFIGS, min_size=4, max_size=4, unique=True))
@pytest.mark.slow
def test_any_attention_is_fused_and_agrees_with_pytorch(configs):
    module, model = cleaned(map(Attention, configs))

    fused, counts = specialized(model, "onnxruntime")
    assert counts["fuse_attention"] == len(configs)
    assert_matches(fused, module)

    plain, _ = specialized(model, "tensorrt")
    assert {node.domain for node in plain.graph} == {""}
    for softmax in (node for node in plain.graph if node.op_type == "Softmax"):
        assert [node.op_type for node in softmax.successors()] == ["MatMul"]
    assert_matches(plain, module)


def test_causality_past_scale_and_biases_move_into_the_operator():
    configs = [
        Config(mask="causal", scale=0.3, biases=(True, False, True)),
        Config(past=True, mask="boolean"),
    ]
    module, model = cleaned(map(Attention, configs))
    fused, counts = specialized(model, "onnxruntime")
    causal, cached = fused_nodes(fused)

    assert counts["fold_attention_bias"] == 2
    assert causal.name == "0/MultiHeadAttention"
    assert causal.attributes.get_int("unidirectional") == 1
    assert causal.attributes.get_float("scale") == pytest.approx(0.3)
    query, _, value = (layer.bias for layer in module[0].projections)
    assert constant(causal.inputs[3]).tolist() == [*query.tolist(), *[0] * WIDTH, *value.tolist()]
    assert all(cached.inputs[5:8]) and all(present.is_graph_output() for present in cached.outputs[1:])
    assert all(node.inputs[i].producer().op_type == "MatMul" for node in (causal, cached) for i in range(3))
    assert_matches(fused, module)
    assert "fold_attention_bias" not in specialized(model, "onnxruntime", "bf16")[1]
    assert not fused_nodes(specialized(model, "onnxruntime", skip=["fuse_attention"])[0])


class Corners(nn.Module):
    def forward(self, x, memory, past):
        q, k, old = (tensor.unflatten(2, (3, 4)).transpose(1, 2) for tensor in (x, memory, past))
        keep = (x[:, None, :, :1] > 0) & (memory[:, None, None, :, 0] > -1)  # leaves some queries no key
        attend, wide = functional.scaled_dot_product_attention, torch.cat([k, -k], 3)
        scores = torch.einsum("bhid,bhjd->bhij", q.cos(), k)
        return [
            attend(q, k, k, keep),
            attend(q.sin(), k, k, torch.where(keep, 0.0, -math.inf)),
            (q * 50 @ k.mT).masked_fill(~keep, -1e9).softmax(-1) @ (k / 10),
            attend(q.tanh(), k.sin(), wide),
            attend(q, torch.cat([old, k], 2), torch.cat([torch.cat([old, old], 3), wide], 2)),
            torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), k),
        ]


@pytest.mark.slow
def test_fully_masked_rows_wider_values_and_einsum_agree_with_pytorch():
    module, model = cleaned([Corners()])
    fused, counts = specialized(model, "onnxruntime")

    assert counts["fuse_attention"] == 6
    assert_matches(model, module)
    assert_matches(fused, module)


class Stock(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.attention, self.need_weights = nn.MultiheadAttention(WIDTH, 3, batch_first=True), need_weights

    def forward(self, x, memory, past):
        padding = memory[..., 0] < memory[:, :1, 0]
        return self.attention(x, memory, memory, padding, self.need_weights)[:1]


class Unfusable(nn.Module):
    def forward(self, x, memory, past):
        q, k = x.unflatten(2, (3, 4)).transpose(1, 2), memory.unflatten(2, (3, 4)).transpose(1, 2)
        shown = (q @ k.mT).softmax(-1)
        return [
            (q @ k[:, :1].mT).softmax(-1) @ k[:, :1],  # one head of keys for all
            (q.sin() @ k.mT).softmax(-2) @ k,
            (q.cos() @ k.mT).masked_fill(k[..., 0].unsqueeze(2) > 0, -1).softmax(-1) @ k,
            shown @ k,
            shown,
        ]


@pytest.mark.slow
def test_the_stock_module_is_fused_and_look_alikes_are_not():
    module, model = cleaned([Stock(True), Stock(False), Unfusable()])
    fused, _ = specialized(model, "onnxruntime")

    assert [node.name.partition("/")[0] for node in fused_nodes(fused)] == ["0.attention", "1.attention"]
    assert_matches(fused, module)


@pytest.mark.parametrize(
    ("shape", "folds"),
    [((8,), True), ((), True), ((1,), True), ((1, 1, 8), True), ((5, 8), False), ((5, 1), False)],
)
@pytest.mark.parametrize("add", ["Add(x, b)", "Add(b, x)"])
def test_a_bias_folds_only_if_it_is_the_same_at_every_position(shape, folds, add):
    text = f"""(float[2,5,8] x) => (float[2,5,8] y) {{
        k = {add}
        y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1, scale = 0.7>(k, k, x) }}"""
    model = parse(text, b=floats(*shape))
    clean_up(model)
    before = copy(model)

    assert run_passes(model, [fold_attention_bias]) == {"fold_attention_bias": folds}
    assert ("Add" not in ops(model)) == folds
    np.testing.assert_allclose(run(model, x=floats(2, 5, 8)), run(before, x=floats(2, 5, 8)), atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "width", "folds"), [("float16", 8, 1), ("bfloat16", 8, 0), ("float", "n", 0)]
)
def test_a_bias_folds_only_in_fp32_and_fp16_at_a_static_width(dtype, width, folds):
    text = f"""({dtype}[2,5,{width}] x) => ({dtype}[2,5,{width}] y) <{dtype}[2,5,{width}] q> {{
        q = Add(x, b) y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, x, x) }}"""
    model = parse(text, b=np.ones(1, ir.DataType[dtype.upper()].numpy()))
    assert fold_attention_bias(model) == folds


def test_a_nan_guard_stays_where_the_mask_may_be_infinite():
    text = """(float[1,3,4] x, float[1,3,3] mask) => (float[1,3,4] y) {
        t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) m = Add(s, mask) p = Softmax(m)
        bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, x) }"""
    model = parse(text, zero=np.float32(0))
    clean_up(model)
    fused, _ = specialized(model, "onnxruntime")
    assert not run(fused, x=floats(1, 3, 4), mask=np.full((1, 3, 3), -np.inf, np.float32))[0].any()


def test_a_file_from_the_older_exporter_is_fused_too():
    class Older(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            heads = y.view(*y.shape[:2], 3, 4).transpose(1, 2)
            return (heads @ heads.transpose(2, 3) / 2).softmax(-1) @ heads

    module, file, x = Older(WIDTH, WIDTH), io.BytesIO(), inputs(3, 6, 1, 1)["x"]
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "length"}}}
    torch.onnx.export(module, (x[:2, :5],), file, opset_version=11, dynamo=False, **names)
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    clean_up(model)
    fused, counts = specialized(model, "onnxruntime")

    assert counts["fuse_attention"] == counts["fold_attention_bias"] == 1
    np.testing.assert_allclose(run(fused, x=x)[0], module(x).detach(), atol=1e-5)
