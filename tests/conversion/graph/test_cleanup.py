import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx_ir.passes import common
from torch import nn

from pipeline.conversion.engine.dialects import get_dialect
from pipeline.conversion.graph.names import layer_name, module_path
from pipeline.conversion.graph.passes.cleanup import MIN_OPSET, clean_up
from pipeline.conversion.graph.passes.framework import run_passes
from pipeline.conversion.graph.passes.simplify import simplify
from pipeline.conversion.graph.queries import constant
from pipeline.conversion.graph.rewrite_stage import Rewrite
from pipeline.conversion.precision.layers import find_layers
from pipeline.core.errors import ModelError
from pipeline.runtime.graph.storage import GRAPH_FILE, load_graph, save_graph
from tests.support.graphs import copy, export, floats, ops, parse, run, specialized


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 128, 3))
        self.embedding = nn.Embedding(100, 128)
        self.head = nn.Linear(128, 100, bias=False)
        self.head.weight = self.embedding.weight
        self.stem[1].running_mean.normal_()
        self.stem[1].running_var.uniform_(0.5, 2)

    def forward(self, image, token):
        return self.head(self.normed(self.stem(image)).flatten(2).mT + self.embedding(token))


def inputs(batch):
    return {"image": torch.tensor(floats(batch, 3, 6, 6)), "token": torch.arange(batch)[:, None]}


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def exported(net):
    return export(net, inputs(2), {"image": {0: "batch"}, "token": {0: "batch"}})


def rewrite(stages, model, folder, skip=()):
    save_graph(model, folder)
    return stages.call(Rewrite(stages.add(folder), skip))


def test_rewrite_keeps_the_numbers_and_leaves_plain_named_layers(stages, tmp_path, net, exported):
    result = rewrite(stages, exported, tmp_path / "in")
    folder = stages.folder(result)
    model = load_graph(folder)

    onnx.checker.check_model(folder / GRAPH_FILE, full_check=True)
    for batch in (1, 5):
        np.testing.assert_allclose(run(model, **inputs(batch))[0], net(**inputs(batch)).detach(), atol=1e-4)
    layers = [node for node in model.graph if node.op_type in ("Conv", "MatMul")]
    assert [node.name for node in layers] == ["stem.0/Conv", "normed/Conv", "head/MatMul"]
    assert [module_path(node) for node in layers] == ["stem.0", "normed", "head"]
    assert all(constant(node.inputs[1]) is not None for node in layers)
    assert not {"BatchNormalization", "Constant"} & ops(model).keys()
    assert all(value.dtype and value.shape is not None for node in model.graph for value in node.outputs)
    assert result.info.passes["fold_batch_norm"] == 1


def test_where_the_code_lay_leaves_no_trace_in_the_result(stages, tmp_path, exported):
    moved = copy(exported)
    moved.doc_string = moved.graph.doc_string = moved.metadata_props["run"] = "trained in /home/someone/runs"
    for node in moved.graph:
        node.doc_string = node.metadata_props["pkg.torch.onnx.stack_trace"] = 'File "/home/someone/nets.py"'

    first, second = rewrite(stages, exported, tmp_path / "a"), rewrite(stages, moved, tmp_path / "b")

    assert len(stages.ran) == 2
    assert first.artifact.digest == second.artifact.digest
    assert __file__.encode() in (tmp_path / "a" / GRAPH_FILE).read_bytes()
    assert b".py" not in (stages.folder(first) / GRAPH_FILE).read_bytes()


@pytest.mark.parametrize(
    "skipped", ["fold_weight_transposes", "fold_constants", "simplify", "fold_batch_norm"]
)
def test_any_pass_can_be_switched_off(net, exported, skipped):
    model = copy(exported)
    counts = clean_up(model, [skipped])

    assert skipped not in counts
    assert skipped != "fold_batch_norm" or ops(model)["BatchNormalization"] == 1
    np.testing.assert_allclose(run(model, **inputs(3))[0], net(**inputs(3)).detach(), atol=1e-4)


def test_the_graph_runs_after_each_pass_of_a_replay(net, exported):
    model, seen = copy(exported), []
    for name in get_dialect("tensorrt").replay(model, "fp32"):
        seen.append(name)
        np.testing.assert_allclose(run(model, **inputs(3))[0], net(**inputs(3)).detach(), atol=1e-4)
    assert {"fold_constants", "fold_batch_norm"} <= set(seen)


def test_a_pass_that_adds_nodes_leaves_an_onnx_files_own_names_alone():
    model = parse(
        '(float[1,2,8] x) => (float[1,2,6] y) { ["front"] a = Conv(x, w) ["back"] y = Relu(a) }',
        w=floats(2, 2, 3),
    )
    clean_up(model)
    lowered, counts = specialized(model, "tensorrt")
    assert counts["lower_conv1d"] == 1
    assert {"front", "back"} < {node.name for node in lowered.graph}


def test_a_failure_names_the_pass_and_how_to_skip_it(exported):
    def fold_everything(model):
        raise KeyError("axis")

    with pytest.raises(
        ModelError, match=r"pass fold_everything failed.*axis.*skip_passes: \[fold_everything\]"
    ):
        run_passes(exported, [fold_everything])


def test_an_epsilon_is_not_taken_for_zero():
    text = "(float[2] x) => (float[2] y) { a = Add(x, eps) b = Mul(one, a) y = Div(x, b) }"
    model = parse(text, eps=np.float32(1e-12), one=np.float32(1))
    clean_up(model)

    assert ops(model) == {"Add": 1, "Div": 1}
    assert run(model, x=np.zeros(2, np.float32))[0].tolist() == [0, 0]


@pytest.mark.parametrize(
    "body",
    [
        'u = Sin(x) y = ScatterND<reduction = "add">(x, rows, u)',
        "u = Clip(x, low, high) y = Clip(u, zero)",
        "u = Clip(x, low, high) y = Relu(u)",
        "a = Max(x, low) b = Min(a, high) c = Max(x, high) d = Min(c, zero) y = Add(b, d)",
        "a = Flatten(x) b = Flatten<axis = 2>(x) c = Transpose(b) y = Add(a, c)",
    ],
)
def test_what_onnxscripts_rules_get_wrong_keeps_its_numbers(body):
    limits = {"low": np.float32(-2), "high": np.float32(-1), "zero": np.float32(0)}
    model = parse(f"(float[4,1,1] x) => (float[] y) {{ {body} }}", rows=np.arange(4)[:, None], **limits)
    expected = run(model, x=floats(4, 1, 1) * 3)
    clean_up(model)
    np.testing.assert_array_equal(run(model, x=floats(4, 1, 1) * 3), expected)


def test_an_old_file_is_upgraded_and_its_stale_shapes_are_not_trusted():
    text = """(float[n,4] x, float[4] b) => (float[n,4] y) <float[1,4] h> {
        ["/block/block.0/Add"] h = Add(x, b)
        s = Shape(h)
        u = Unsqueeze<axes = [0]>(h)
        y = Reshape(u, s)
    }"""
    model = parse(text, opset=11, b=floats(4))
    clean_up(model)

    assert model.opset_imports[""] == MIN_OPSET
    assert [value.name for value in model.graph.inputs] == ["x"]
    assert model.graph[0].name == "block.0/Add"
    np.testing.assert_allclose(run(model, x=floats(3, 4))[0], floats(3, 4) + floats(4))


def test_nodes_from_other_exporters_keep_their_names():
    model = parse("(float[2] x) => (float[2] y) { [dense_1] a = Exp(x) b = Sin(a) y = Sin(b) }")
    clean_up(model)
    assert [layer_name(node) for node in model.graph][:1] == ["dense_1"]
    assert len({node.name for node in model.graph}) == 3


NORM = {"g": floats(4), "b": floats(4, seed=1), "m": floats(4, seed=2), "v": floats(4) ** 2 + 0.1}


@pytest.mark.parametrize(
    ("layer", "x", "w"),
    [
        ("Conv<group = 2>(x, w)", (2, 4, 5), (4, 2, 3)),
        ("ConvTranspose<group = 2>(x, w, b)", (2, 6, 3, 3), (6, 2, 2, 2)),
        ("Gemm<beta = 0.5, alpha = 2.0>(x, w, b)", (2, 3), (3, 4)),
        ("Gemm<transB = 1>(x, w)", (2, 4), (4, 4)),
    ],
)
def test_batch_norm_folds_without_touching_a_layer_that_shares_the_weight(layer, x, w):
    text = f"""(float{list(x)} x) => (float[] y, float[] z) {{
        h = {layer} y = BatchNormalization(h, g, b, m, v) n = Neg(x) z = {layer.replace("(x", "(n")} }}"""
    model = parse(text, w=floats(*w), **NORM)
    expected = run(model, x=floats(*x))

    assert clean_up(model)["fold_batch_norm"] == 1
    np.testing.assert_allclose(run(model, x=floats(*x)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "folded"), [((1, 4, 1, 1), 2), ((4, 1, 1), 2), ((4,), 0), ((1, 1, 4, 1), 0)]
)
def test_frozen_batch_norm_folds_only_along_the_channels(shape, folded):
    text = "(float[1,4,4,4] x) => (float[1,4,4,4] y) { h = Conv(x, w) s = Mul(g, h) y = Add(s, b) }"
    model = parse(text, w=floats(4, 4, 1, 1), g=floats(*shape), b=floats(*shape, seed=1))
    expected = run(model, x=floats(1, 4, 4, 4))

    assert clean_up(model)["fold_batch_norm"] == folded
    np.testing.assert_allclose(run(model, x=floats(1, 4, 4, 4)), expected, atol=1e-4)


def test_outputs_that_are_inputs_constants_or_each_other_keep_their_names():
    text = """(float[2] x) => (float[2] same, float[2] a, float[2] b, float[3,2] fixed) {
        same = Mul(x, one) a = Exp(x) b = Exp(x) fixed = Transpose(w) }"""
    model = parse(text, one=np.float32(1), w=floats(2, 3))
    expected = run(model, x=floats(2))
    clean_up(model)

    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert [value.name for value in (*model.graph.inputs, *model.graph.outputs)] == [
        "x",
        "same",
        "a",
        "b",
        "fixed",
    ]
    for actual, wanted in zip(run(model, x=floats(2)), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(
    ("seen", "rows", "is_dropped"),
    [([True, True], 4, True), ([True, False], 4, False), ([True, True], 1, False)],
)
def test_a_mask_is_dropped_only_if_it_hides_nothing_and_broadcasts_nothing(seen, rows, is_dropped):
    model = parse(
        f"""(float[{rows},2] x, float[4,2] like) => (float[4,2] y) {{
            shape = Shape(like)\n keep = Expand(seen, shape)\n mask = Where(keep, zero, low)
            y = Add(x, mask)
        }}""",
        seen=np.array(seen),
        zero=np.float32(0),
        low=np.float32(-9),
    )
    inputs = {"x": floats(rows, 2), "like": floats(4, 2)}
    expected = run(model, **inputs)
    common.ShapeInferencePass()(model)
    run_passes(model, [simplify])
    assert ("Add" not in ops(model)) == is_dropped
    np.testing.assert_array_equal(run(model, **inputs), expected)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("moved = Add(n, shift)\n y = Mul(moved, gain)", 0),
        ("moved = Add(n, shift)\n y = Mul(moved, n)", 2),
        ("scaled = Mul(n, gain)\n y = Add(scaled, n)", 2),
        ("y = Mul(n, column)", 1),
    ],
)
def test_a_norm_takes_over_only_the_constants_that_all_its_readers_want(body, left):
    model = parse(
        f"(float[4,4] x) => (float[4,4] y) {{ n = LayerNormalization(x, gamma)\n {body} }}",
        **{name: floats(4, seed=seed) for seed, name in enumerate(("gamma", "shift", "gain"))},
        column=floats(4, 1),
    )
    expected = run(model, x=floats(4, 4))
    clean_up(model)
    get_dialect("onnxruntime").after_precision(model)
    assert ops(model)["Add"] + ops(model)["Mul"] == left
    np.testing.assert_allclose(run(model, x=floats(4, 4)), expected, atol=1e-5)


class Wide(nn.Module):
    """The exporter cuts both kinds of weight into pieces, which are past the size that onnxscript folds."""

    def __init__(self):
        super().__init__()
        self.lstm, self.cross = nn.LSTM(520, 520), nn.MultiheadAttention(520, 4)

    def forward(self, x):
        states = self.lstm(x)[0]
        return self.cross(x, states, states, need_weights=False)[0]


def test_the_weights_of_a_wide_lstm_and_of_cross_attention_become_constants():
    module, x = Wide().eval(), floats(3, 2, 520)
    model = export(module, {"x": torch.tensor(x)})
    clean_up(model)
    layers = find_layers(model.graph)
    assert len(layers) == 4 and all(layer.is_stored_lstm or not layer.obstacle() for layer in layers)
    stored = sum(constant(value).size for value in model.graph.initializers.values())
    assert stored < 1.01 * sum(weight.numel() for weight in module.parameters())
    np.testing.assert_allclose(run(model, x=x)[0], module(torch.tensor(x)).detach(), atol=1e-5)
