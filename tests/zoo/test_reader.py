import pickle
from pathlib import Path

import pytest

from pipeline.api import load_zoo
from pipeline.core.errors import ZooError
from pipeline.zoo.reader import read_zoo
from pipeline.zoo.schema import Dim, Factory
from tests.support.zoos import HEAD, load_model, problems_of, write_zoo, zoo_text

FULL = """
    version: 1
    output: s3://ml/converted
    targets:
      l4:   {backend: tensorrt, gpu: L4, builder: {workspace: 2GiB}}
      ada:  {backend: tensorrt-rtx, gpu: sm89}
      cpu:  {backend: onnxruntime}
    defaults:
      targets: [ada, cpu]
      precisions: [fp16, int8]
    models:
      - name: resnet18
        source: hf://timm/resnet18.a1_in1k@main
        data: {calibration: s3://ml/photos/calib/, validation: s3://ml/photos/holdout/}
      - name: ranker-{match}
        source: s3://ml/checkpoints/ranker/*/model.pt
        architecture: {factory: "nets.py:Ranker", args: {width: 256}}
        inputs:
          features: {dtype: float32, shape: [batch, 128]}
        outputs: [score, 1]
        dims:
          batch: {min: 1, opt: 32, max: 256}
        data: {calibration: calib.npz, validation: {factory: "company.data:holdout"}}
        targets: [l4]
        tolerance:
          int8: {min_cosine: 0.995}
        timeout: 20m
"""


def test_plugins_are_located_like_any_other_file(tmp_path):
    target = "{backend: tensorrt, gpu: L4, builder: {plugins: [roi.so, 's3://ml/nms.so']}}"
    zoo = load_zoo(write_zoo(tmp_path, zoo_text(head=f"output: out\ntargets:\n  l4: {target}\n")))
    assert zoo.targets["l4"].builder.plugins == (str(tmp_path / "roi.so"), "s3://ml/nms.so")


def test_a_zoo_is_resolved(tmp_path):
    zoo = load_zoo(write_zoo(tmp_path, FULL))
    resnet, ranker = zoo.models
    assert zoo.targets["l4"].builder.workspace == 2 * 2**30
    assert (resnet.targets, ranker.targets) == (("ada", "cpu"), ("l4",))
    assert resnet.source == "hf://timm/resnet18.a1_in1k@main"
    assert (ranker.name, ranker.source) == ("ranker-{match}", "s3://ml/checkpoints/ranker/*/model.pt")
    assert ranker.architecture == Factory(factory=f"{tmp_path}/nets.py:Ranker", args={"width": 256})
    assert ranker.data.calibration == str(tmp_path / "calib.npz")
    assert ranker.data.validation.factory == "company.data:holdout"
    assert ranker.inputs["features"].shape == ("batch", 128)
    assert ranker.dims == ({"batch": Dim(min=1, opt=32, max=256)},)
    assert (ranker.outputs, ranker.timeout) == (("score", 1), 1200)
    limits = {name: (t.min_cosine, t.max_relative_error) for name, t in ranker.tolerance.items()}
    assert limits == {"fp16": (0.999, 0.05), "int8": (0.995, 0.15)}


def test_the_resolved_zoo_holds_nothing_of_the_parser(tmp_path):
    zoo = load_zoo(write_zoo(tmp_path, FULL))
    assert b"pipeline.zoo.text.tree" not in pickle.dumps(zoo)
    assert pickle.loads(pickle.dumps(zoo)) == zoo


def test_a_pattern_for_folders_keeps_its_slash(tmp_path):
    zoo = load_zoo(write_zoo(tmp_path, HEAD + "models: {'{match}': {source: runs/*/}}"))
    assert zoo.models[0].source == f"{tmp_path}/runs/*/"


def test_a_model_gets_every_target_in_fp32_by_default(tmp_path):
    model = load_model(tmp_path, head=HEAD + "  edge: vulkan\n")
    assert (model.targets, model.precisions, list(model.tolerance)) == (("cpu", "edge"), ("fp32",), ["fp32"])


def test_defaults_merge_key_by_key(tmp_path):
    defaults = """defaults:
      calibration: {method: mse, samples: 8}
      architecture: {factory: "a.py:A", args: {width: 1, depth: 2}}
      tolerance: {float16: {min_cosine: 0.5, max_relative_error: 0.5}}
      data: {calibration: c.npz}\n"""
    own = ("calibration: {samples: 4}", "tolerance: {FP16: {min_cosine: 0.6}}", "data: ~")
    model = load_model(tmp_path, *own, "architecture: {args: {width: 3}}", head=HEAD + defaults)
    assert (model.calibration.method, model.calibration.samples) == ("mse", 4)
    assert (model.tolerance["fp16"].min_cosine, model.tolerance["fp16"].max_relative_error) == (0.6, 0.5)
    assert model.architecture.args == {"width": 3, "depth": 2}
    assert model.data.calibration is None
    other = load_model(tmp_path, 'architecture: {factory: "b.py:B"}', head=HEAD + defaults)
    assert other.architecture.args == {}


def test_short_forms_merge_as_long_ones_do(tmp_path):
    head = HEAD + 'defaults: {data: s3://b/c, architecture: "a:A", preprocess: {image_size: 8}}\n'
    own = ("data: {validation: s3://b/v}", "architecture: {args: {width: 3}}", "preprocess: {sample_rate: 8}")
    model = load_model(tmp_path, *own, head=head)
    assert (model.data.calibration, model.data.validation) == ("s3://b/c", "s3://b/v")
    assert model.architecture == Factory(factory="a:A", args={"width": 3})
    assert (model.preprocess.image_size, model.preprocess.sample_rate) == (None, 8)
    assert load_model(tmp_path, "preprocess: {mean: 0.5}", head=head).preprocess.image_size == (8, 8)


def test_a_mean_for_pixels_up_to_255_is_refused(tmp_path):
    (problem,) = problems_of(tmp_path, zoo_text("preprocess: {mean: [123.7, 116.3, 103.5]}"))
    assert "Divide both by 255" in problem


def test_an_argument_that_only_looks_false_gets_a_warning(tmp_path):
    (tmp_path / "m.pt").touch()
    text = zoo_text('architecture: {factory: "a:A", args: {causal: no, bias: false, norm: none}}')
    (warning,) = load_zoo(write_zoo(tmp_path, text)).warnings
    assert "causal: no as text" in warning


def test_a_model_ignores_default_dims_that_it_lacks(tmp_path):
    head = HEAD + "defaults: {dims: {batch: [1, 2, 4], sequence: [1, 8, 16]}}\n"
    assert list(load_model(tmp_path, "inputs: {x: [batch, 3]}", head=head).dims[0]) == ["batch"]


@pytest.mark.parametrize("written", ["past + new", "past+new", "'past  +new'"])
def test_an_axis_may_be_a_sum_whose_terms_have_the_ranges(tmp_path, written):
    head = HEAD + "defaults: {dims: {past: [1, 8, 16], new: 1, other: 4}}\n"
    model = load_model(tmp_path, f"inputs: {{mask: [batch, {written}], x: [past, new]}}", head=head)
    assert model.inputs["mask"].shape == ("batch", "past + new")
    assert list(model.dims[0]) == ["past", "new"]


def test_a_sum_has_no_range_of_its_own(tmp_path):
    inputs = "inputs: {mask: [past + new], x: [past, new]}"
    (problem,) = problems_of(tmp_path, zoo_text(inputs, "dims: {past: 4}"))
    assert problem.startswith("zoo.yaml:8: the axis 'new' has no range")
    (problem,) = problems_of(tmp_path, zoo_text(inputs, "dims: {past: 4, new: 1, past + new: 5}"))
    assert problem.startswith("zoo.yaml:8: the range of 'past + new' follows from its terms")


def test_each_name_in_a_sum_is_an_axis_of_its_own_too(tmp_path):
    assert load_model(tmp_path, "inputs: {x: [batch, 1+batch]}").inputs["x"].shape == ("batch", "batch + 1")
    (problem,) = problems_of(tmp_path, zoo_text("inputs: {x: [batch + 1]}"))
    assert problem.startswith("zoo.yaml:7: 'batch' is only in sums")


def test_the_passes_are_asked_for_only_if_a_model_skips_one(tmp_path):
    assert read_zoo(write_zoo(tmp_path, zoo_text()), pytest.fail)[0].models[0].skip_passes == ()
    file = write_zoo(tmp_path, zoo_text("skip_passes: Fold-It"))
    assert read_zoo(file, lambda: ["fold_it"])[0].models[0].skip_passes == ("fold_it",)


def test_environment_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("COUNT", "7")
    monkeypatch.setenv("ODD", "a: {b} # c")
    monkeypatch.delenv("UNSET", raising=False)
    arguments = ["  args:", "    n: ${COUNT}", '    s: "${COUNT}"', "    odd: ${ODD}", "    kept: $${COUNT}"]
    model = load_model(tmp_path, "key: ${UNSET:-ema}", "architecture:", "  factory: a:b", *arguments)
    assert model.key == "ema"
    assert model.architecture.args == {"n": 7, "s": "7", "odd": "a: {b} # c", "kept": "${COUNT}"}


@pytest.mark.parametrize("value", [None, ""])
def test_a_missing_variable_is_one_problem(tmp_path, monkeypatch, value):
    monkeypatch.delenv("LIMIT", raising=False)
    if value is not None:
        monkeypatch.setenv("LIMIT", value)
    (problem,) = problems_of(tmp_path, zoo_text("timeout: ${LIMIT}"))
    assert problem.startswith("zoo.yaml:7: the environment variable LIMIT is")


def test_warnings(tmp_path):
    (tmp_path / "m.pt").touch()
    assert load_zoo(write_zoo(tmp_path, zoo_text())).warnings == ()
    (warning,) = load_zoo(write_zoo(tmp_path, zoo_text("precisions: int8"))).warnings
    assert "m has no calibration data, so int8 will fail" in warning
    same = zoo_text("data: {calibration: d.npz, validation: d.npz}")
    flattered, missing = load_zoo(write_zoo(tmp_path, same)).warnings
    assert "validated on its calibration data" in flattered
    assert "d.npz, which does not exist" in missing


def test_include_adds_models_and_targets_with_their_own_paths_and_defaults(tmp_path):
    write_zoo(tmp_path, "defaults: {precisions: fp16}\nmodels: [{name: a, source: a.pt}]", "teams/a.yaml")
    write_zoo(tmp_path, "- {name: b, source: ../b.pt}", "teams/b.yaml")
    write_zoo(tmp_path, "targets: {edge: vulkan}", "targets.yaml")
    head = HEAD + "include: [targets.yaml, teams/*.yaml]\ndefaults: {data: d.npz}\n"
    zoo = load_zoo(write_zoo(tmp_path, zoo_text(head=head)))
    found = [(m.name, str(Path(m.source).relative_to(tmp_path)), m.precisions) for m in zoo.models]
    assert found == [("m", "m.pt", ("fp32",)), ("a", "teams/a.pt", ("fp16",)), ("b", "b.pt", ("fp32",))]
    assert {m.data.calibration for m in zoo.models} == {str(tmp_path / "d.npz")}
    assert {m.targets for m in zoo.models} == {("cpu", "edge")}


def test_include_problems_name_their_own_file(tmp_path):
    write_zoo(tmp_path, "include: zoo.yaml\noutput: x\nmodels: [{name: M, source: a.pt}]", "a.yaml")
    write_zoo(tmp_path, "models: [", "broken.yaml")
    found = problems_of(tmp_path, zoo_text(head=HEAD + "include: [a.yaml, broken.yaml, gone.yaml]\n"))
    starts = [
        "a.yaml:1: zoo.yaml is already part of this zoo",
        "a.yaml:2: an included file cannot set output",
        "a.yaml:3: there is already a model named 'M' at zoo.yaml:6",
        "broken.yaml:1: this is not valid YAML",
        "zoo.yaml:4: gone.yaml cannot be read",
    ]
    assert [line[: len(start)] for line, start in zip(found, starts, strict=True)] == starts


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parents[2].glob("configs/*.yaml")), ids=lambda f: f.name
)
def test_the_example_zoos_load(file):
    zoo = load_zoo(file)
    assert zoo.models
    assert [warning for warning in zoo.warnings if ".py, which does not exist" in warning] == []


def test_the_signal_limit_cannot_be_cleared_or_admit_a_constant(tmp_path):
    cleared = load_model(tmp_path, "tolerance: {int8: {max_signal_error: ~}}")
    assert cleared.tolerance["int8"].max_signal_error == 0.4
    with pytest.raises(ZooError, match="Give a value below 1"):
        load_model(tmp_path, "tolerance: {int8: {max_signal_error: 1}}")
