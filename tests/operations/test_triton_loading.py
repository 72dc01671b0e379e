"""Configs against the rules by which Triton's backends load a model and join its requests."""

import itertools
import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import pipeline
from pipeline.core.signature import DimRange
from pipeline.operations.triton.batching import largest_merge
from pipeline.runtime.sealed import seal, unseal
from tests.support.backend_graphs import graph, normal
from tests.support.triton import config_in, ship, tree

QUERIES_AND_DOCUMENTS = (
    {"batch": DimRange(1, 1, 8), "tokens": DimRange(4, 16, 64)},
    {"batch": DimRange(8, 32, 64), "tokens": DimRange(32, 128, 256)},
)
TOKENS = "g (float[batch, tokens] x) => (float[batch, tokens] y) { y = Neg(x) }"


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "repository"


def config_of(folder):
    return config_in((folder / "config.pbtxt").read_bytes())


def assert_onnx_runtime_backend_loads(folder):
    """It compares with an optimized session: outputs exactly, and inputs where the session has a size."""
    config, session = config_of(folder), onnxruntime.InferenceSession(folder / "1/model.onnx")
    for tensors, found in ((config.input, session.get_inputs()), (config.output, session.get_outputs())):
        shapes = {each.name: [dim if isinstance(dim, int) else -1 for dim in each.shape] for each in found}
        assert {each.name for each in tensors} == shapes.keys()
        for tensor in tensors:
            dims = list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)
            assert [-1] * bool(config.max_batch_size) + dims == (shapes[tensor.name] or [1])


@pytest.mark.filterwarnings("ignore::FutureWarning:torch", "ignore::UserWarning:torch")
def test_a_reflect_pad_before_a_conv_loads(tmp_path, repository, in_process):
    net = torch.nn.Sequential(torch.nn.ReflectionPad2d(1), torch.nn.Conv2d(3, 4, 3)).eval()
    torch.jit.trace(net, torch.zeros(2, 3, 8, 8)).save(tmp_path / "net.pt")
    (tmp_path / "zoo.yaml").write_text(
        """
        output: out
        targets: {t: {backend: onnxruntime}}
        models: [{name: net, source: net.pt, precisions: [fp32], inputs: {x: {shape: [batch, 3, 8, 8]}}}]
        """
    )
    assert [each.status for each in pipeline.run(tmp_path / "zoo.yaml").variants] == ["validated"]
    assert ship(tmp_path / "out", repository).exit_code == 0
    assert_onnx_runtime_backend_loads(repository / "net")
    config = config_of(repository / "net")
    assert config.max_batch_size > 1 and config.output[0].dims == [4, 8, 8]


def test_sizes_that_only_the_session_knows_are_written(publish, out, repository):
    text = "g (float[batch, 32] x) => (float[n, m] y) { y = MatMul(x, w) }"
    publish(graph(text, w=normal(32, 16)))
    ship(out, repository)
    assert_onnx_runtime_backend_loads(repository / "net")
    assert config_of(repository / "net").output[0].dims == [16]


def test_an_output_whose_rank_the_session_does_not_know_is_written_as_a_scalar(publish, out, repository):
    model = graph("g (float[batch, 1, 3] x) => (float[] y) { y = Squeeze(x) }")
    publish(model, profiles=({"batch": DimRange(2, 4, 8)},))
    ship(out, repository)
    assert_onnx_runtime_backend_loads(repository / "net")
    assert config_of(repository / "net").output[0].dims == [1]


def test_a_plan_is_not_batched_where_short_requests_would_outgrow_their_profile(publish, out, repository):
    publish(graph(TOKENS), backend="tensorrt", profiles=QUERIES_AND_DOCUMENTS)
    ship(out, repository)
    config = config_of(repository / "net")
    assert (config.max_batch_size, config.input[0].dims) == (0, [-1, -1])
    assert config.instance_group[0].profile == ["0", "1"]


def test_batching_is_on_exactly_where_every_merge_fits_a_profile():
    def bounds():
        low, high = sorted(draw.choices(range(1, 6), k=2))
        return DimRange(low, low, high)

    draw, outcomes = random.Random(0), set()
    for _ in range(2000):
        profiles = [{"batch": bounds(), "tokens": bounds()} for _ in range(draw.randint(1, 3))]
        taken = {
            shape
            for p in profiles
            for shape in itertools.product(*(range(each.min, each.max + 1) for each in p.values()))
        }
        top = max(batch for batch, _ in taken)
        is_safe = {batch for batch, _ in taken} == set(range(1, top + 1)) and all(
            (more, tokens) in taken for batch, tokens in taken for more in range(batch, top + 1)
        )
        assert largest_merge(profiles, "batch", ["tokens"]) == (top if is_safe else 0)
        outcomes.add((is_safe, len(profiles)))
    assert len(outcomes) == 6


@pytest.mark.parametrize(
    ("body", "largest"),
    [
        ("y = Softmax<axis = 1>(x)", 8),
        ("y = Softmax<axis = 0>(x)", 0),
        ("y = CumSum(x, zero)", 0),
        ("e = Exp(x) ones = Div(e, e) place = CumSum(ones, zero) y = Add(x, place)", 0),
    ],
)
def test_one_callers_rows_never_change_anothers_answer(publish, out, repository, body, largest):
    model = graph(f"g (float[batch, 3] x) => (float[batch, 3] y) {{ {body} }}", zero=np.int64(0))
    publish(model, backend="tensorrt")
    ship(out, repository)
    assert config_of(repository / "net").max_batch_size == largest


def test_a_plan_with_no_dynamic_input_names_no_profile(publish, out, repository):
    model = graph("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    publish(model, backend="tensorrt", profiles=QUERIES_AND_DOCUMENTS)
    ship(out, repository)
    assert not config_of(repository / "net").instance_group[0].profile


@pytest.mark.parametrize(
    ("text", "scalar"),
    [
        ("g (float[batch, 3] x, float s) => (float[batch, 3] y) { y = Mul(x, s) }", "s"),
        ("g (float[batch, 3] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }", "y"),
    ],
)
def test_a_scalar_is_served_with_one_axis(publish, out, repository, text, scalar):
    publish(graph(text), backend="tensorrt")
    publish(graph(text), name="plain")
    assert ship(out, repository).exit_code == 0
    assert_onnx_runtime_backend_loads(repository / "plain")
    config = config_of(repository / "net")
    [tensor] = [each for each in (*config.input, *config.output) if each.name == scalar]
    assert (config.max_batch_size, tensor.dims, tensor.HasField("reshape")) == (0, [1], False)


def test_an_earlier_plan_with_a_true_scalar_is_refused(publish, out, repository, monkeypatch):
    for module in ("build", "parsing"):
        monkeypatch.setattr(f"pipeline.conversion.engine.tensorrt.{module}.scalars_of", lambda graph: [])
    scaled = graph("g (float[batch, 3] x, float s) => (float[batch, 3] y) { y = Mul(x, s) }")
    publish({"text": graph(TOKENS.replace("tokens", "3")), "image": scaled}, backend="tensorrt")
    result = ship(out, repository)
    assert result.exit_code == 1 and "the input s is one" in result.stdout and "again" in result.stdout
    assert not list(repository.glob("net*"))


def test_a_config_from_before_these_rules_is_replaced_once(publish, out, repository):
    publish(graph(TOKENS), backend="tensorrt", profiles=QUERIES_AND_DOCUMENTS)
    ship(out, repository)
    config, file = repository / "net/config.pbtxt", repository / "net/1/release.json"
    right, record = config.read_text(), unseal(file.read_bytes(), "")
    config.write_text(old := right.replace("size: 0", "size: 64").replace("-1, -1", "-1"))
    file.write_bytes(seal({key: record[key] for key in ("release", "content")}))
    assert ship(out, repository).stdout.startswith("written      net: version 1")
    assert (config.read_text(), (repository / "net/config.pbtxt.before-upgrade").read_text()) == (right, old)
    before = tree(repository)
    assert ship(out, repository).stdout.startswith("unchanged") and tree(repository) == before


def test_a_source_from_the_newest_onnx_is_published_for_older_runtimes(tmp_path, repository, in_process):
    for name, operator in {"plain": "Relu", "new": "Swish"}.items():
        body = f"turned = Transpose(x) active = {operator}(turned) y = Transpose(active)"
        model = graph(f"g (float[batch, 3] x) => (float[batch, 3] y) {{ {body} }}", opset=25)
        model.ir_version = onnx.IR_VERSION
        onnx.save(model, tmp_path / f"{name}.onnx")
    (tmp_path / "zoo.yaml").write_text(
        """
        output: out
        targets: {t: {backend: onnxruntime}}
        models:
          - {name: plain, source: plain.onnx, precisions: [fp32]}
          - {name: new, source: new.onnx, precisions: [fp32]}
        """
    )
    pipeline.run(tmp_path / "zoo.yaml")
    said = ship(tmp_path / "out", repository).stdout
    for name, versions in {"plain": (10, 22), "new": (12, 24)}.items():
        model = onnx.load(repository / name / "1/model.onnx")
        onnx.checker.check_model(model, full_check=True)
        assert (model.ir_version, model.opset_import[0].version) == versions
    assert "new: Triton's ONNX Runtime must read IR version 12 and opset 24" in said
    assert said.count("warning") == 1
