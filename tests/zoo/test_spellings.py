"""Each way of writing a zoo gives the same result as the plain one."""

from pathlib import Path

import pytest

from pipeline.api import load_zoo
from tests.support.zoos import HEAD, load_model, write_zoo, zoo_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    text = zoo_text("data: données/été 1.npz")
    plain = load_zoo(write_zoo(tmp_path, text))
    (tmp_path / "zoo.yaml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert load_zoo(tmp_path / "zoo.yaml") == plain
    assert plain.models[0].data.calibration == str(tmp_path / "données" / "été 1.npz")


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("precisions: FP16", "precisions: [fp16]"),
        ("precisions: [float16, fp16, INT8, bfloat16]", "precisions: [fp16, int8, bf16]"),
        ("targets: cpu", "targets: [cpu]"),
        ("outputs: 0", "outputs: [0]"),
        ("keep_float: head.*", "keep_float: [head.*]"),
        ("tolerance: {fp32: {max_relative_error: 1e-3}}", "tolerance: {fp32: {max_relative_error: 0.001}}"),
        ("tolerance: {Float32: ~}", ""),
        ("key: ~", ""),
        ("calibration:", ""),
        ("calibration: {samples: 1e3, method: MSE}", "calibration: {samples: 1000, method: mse}"),
        ("calibration: {samples: '1_000'}", "calibration: {samples: 1000}"),
        ("trust_pickle: yes", "trust_pickle: true"),
        ("trust_pickle: no", ""),
        ("timeout: 1h30m", "timeout: 5400"),
        ("timeout: 1.5 hours", "timeout: 5400"),
        ("resources: {memory: 4Gi}", "resources: {memory: 4294967296}"),
        ("resources: {memory: 1.5 GB}", "resources: {memory: 1500000000}"),
        ("resources: {memory: 8GiB}", "resources: {memory: 8589934592}"),
        ("resources: {memory: 1e+9}", "resources: {memory: 1g}"),
        ("architecture: ./nets.py:Net", "architecture: {factory: 'nets.py:Net'}"),
        ("data: photos/", "data: {calibration: photos}"),
        ("data: S3://bucket/key", "data: s3://bucket/key"),
        ("data: file:///data/x.npz", "data: /data/x.npz"),
        ("inputs: {x: [2, 3]}", "inputs: {x: {dtype: torch.float, shape: ['2', 3]}}"),
        ("dims: {n: [1, 2, 3]}", "dims: [{n: {min: 1, opt: 2, max: 3}}]"),
        ("dims: {n: 4}", "dims: {n: {min: 4, opt: 4, max: 4}}"),
        ("preprocess: {image_size: 8, mean: 0.5}", "preprocess: {image_size: [8, 8], mean: [0.5]}"),
    ],
)
def test_spellings_of_a_models_keys(tmp_path, written, plain):
    assert load_model(tmp_path, written) == load_model(tmp_path, plain)


@pytest.mark.parametrize("gpu", ["sm89", "sm_89", "SM89", "8.9", "89", "'8.9'"])
def test_spellings_of_a_target(tmp_path, gpu):
    head = f"output: o\ntargets: {{3.10: {{backend: TensorRT_RTX, gpu: {gpu}, version: 1.10}}}}\n"
    zoo = load_zoo(write_zoo(tmp_path, zoo_text("targets: 3.10", head=head)))
    target = zoo.targets["3.10"]
    assert (target.backend, target.gpu, target.version) == ("tensorrt-rtx", "sm89", "1.10")


@pytest.mark.parametrize("name", ["no", "true", "3.10", "007", "1e3", "2024-01-01", "modèle v2"])
def test_a_name_stays_as_it_was_spelt(tmp_path, name):
    text = f"{HEAD}models:\n  - name: {name}\n    source: m.pt\n"
    assert load_zoo(write_zoo(tmp_path, text)).models[0].name == name


@pytest.mark.parametrize("models", ["{name: m, source: m.pt}", "{m: {source: m.pt}}"])
def test_models_need_not_be_a_list(tmp_path, models):
    assert load_zoo(write_zoo(tmp_path, f"{HEAD}models: {models}")).models == (load_model(tmp_path),)


def test_a_tilde_is_the_home_folder(tmp_path):
    assert load_model(tmp_path, "data: ~/my data").data.calibration == str(Path.home() / "my data")


def test_arguments_are_typed_as_in_yaml_1_2(tmp_path):
    arguments = "{a: no, b: 1e-3, c: '3', d: [1, 0x10, true], e: ~, f: 2024-01-01, g: {1: 010}, h: .5e3}"
    model = load_model(tmp_path, f"architecture: {{factory: 'a:b', args: {arguments}}}")
    expected = {
        "a": "no",
        "b": 0.001,
        "c": "3",
        "d": [1, 16, True],
        "e": None,
        "f": "2024-01-01",
        "g": {1: 10},
        "h": 500.0,
    }
    assert model.architecture.args == expected


def test_an_anchor_may_be_defined_again(tmp_path, recwarn):
    assert load_model(tmp_path, "key: *a", head=f"{HEAD}x-a: [&a first, &a second]\n").key == "second"
    assert not recwarn


def test_anchors_and_merge_keys(tmp_path):
    text = """
        x-base: &base {precisions: &both [fp32, fp16], timeout: 5, key: base}
        x-other: &other {timeout: 6, submodule: encoder}
        output: out
        targets: {cpu: onnxruntime}
        models:
          - &first {key: own, <<: [*base, *other], name: a, source: a.pt}
          - {<<: *first, name: b, precisions: *both}
    """
    first, second = load_zoo(write_zoo(tmp_path, text)).models
    assert (first.key, first.timeout, first.submodule) == ("own", 5, "encoder")
    assert second == first.model_copy(update={"name": "b"})
