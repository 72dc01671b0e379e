import shutil

import numpy as np
import pytest

import pipeline
from pipeline.core.errors import ModelError, UnschedulableError, UsageError
from pipeline.core.signature import DimRange
from pipeline.runtime.sealed import DamagedError
from tests.support.backend_graphs import graph, normal
from tests.support.gpu import stand_in
from tests.support.releases import Publisher, flip, linear
from tests.support.reports import command

X = normal(3, 32)


def assert_is_linear(model, seed=0):
    np.testing.assert_allclose(model({"x": X})["y"], X @ normal(32, 16, seed=seed), atol=1e-4)


def test_a_release_or_the_current_one_is_a_function_of_named_arrays(publish, out):
    first = out / publish()
    publish(linear(1))
    assert_is_linear(pipeline.load(first))
    with pipeline.load(first.parent) as current:
        assert_is_linear(current, seed=1)
        assert current({"x": X.tolist(), "unused": 0})["y"].dtype == np.float32
    with pytest.raises(ModelError, match="closed"):
        current({"x": X})


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({"id": [[1, 2]]}, "No array was given for ids"),
        (np.ones((1, 2)), "takes a dict"),
        ({"ids": [1, 2]}, r"shape \[2\], and the model takes \['batch', 2\]"),
        ({"ids": [[1.5, 2]]}, "int32, cannot hold"),
        ({"ids": [[2**40, 2]]}, "int32, cannot hold"),
        ({"ids": [["a", "b"]]}, "takes int32"),
    ],
)
def test_wrong_inputs_are_named(publish, out, inputs, said):
    release = publish(graph("g (int32[batch, 2] ids) => (int32[batch, 2] y) { y = Neg(ids) }"))
    with pytest.raises(ModelError, match=said):
        pipeline.load(out / release)(inputs)


@pytest.mark.filterwarnings("ignore:.*graph runs on the CPU")
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt-rtx"])
def test_a_call_must_fit_one_validated_profile(publish, out, monkeypatch, backend):
    text = "g (float[batch, n] a, float[batch, n] b) => (float[batch, n] y) { y = Add(a, b) }"
    many_short = {"batch": DimRange(1, 4, 8), "n": DimRange(2, 3, 4)}
    few_long = {"batch": DimRange(1, 1, 2), "n": DimRange(5, 8, 16)}
    release = publish(graph(text), backend=backend, profiles=(many_short, few_long))
    stand_in(monkeypatch, "NVIDIA A100:80")  # not the engine's GPU, so its graph runs
    model = pipeline.load(out / release)

    def call(shape, other=None):
        return model({"a": np.ones(shape), "b": np.ones(other or shape)})["y"]

    for shape in ((1, 2), (8, 4), (2, 16)):
        assert call(shape).tolist() == np.full(shape, 2).tolist()
    for shape in ((9, 4), (0, 4), (1, 1), (1, 17), (8, 16)):
        with pytest.raises(ModelError, match="for batch 1 to 8, n 2 to 4; or batch 1 to 2, n 5 to 16"):
            call(shape)
    with pytest.raises(ModelError, match="batch is 4 in a and 1 in b"):
        call((4, 3), (1, 3))


def test_nothing_unchecked_is_loaded(publish, out):
    release = out / publish()
    with pytest.raises(UsageError, match="neither manifest"):
        pipeline.load(out)
    (release / "notes.txt").touch()
    assert_is_linear(pipeline.load(release))
    (release / "plugins").mkdir()
    (release / "plugins/new.so").touch()
    flip(release / "model.onnx")
    with pytest.raises(DamagedError, match=r"(?s)model\.onnx does not match.*new\.so is not in the manifest"):
        pipeline.load(release)


def test_an_engine_runs_where_it_can_and_elsewhere_its_graph_does_with_a_warning(publish, out, monkeypatch):
    release = out / publish(backend="tensorrt-rtx")
    stand_in(monkeypatch, "NVIDIA L4:89")
    assert pipeline.load(release, strict=True).runs_on.startswith("tensorrt-rtx")
    stand_in(monkeypatch, "NVIDIA A100:80")
    with pytest.raises(UnschedulableError, match="built for sm89"):
        pipeline.load(release, strict=True)
    with pytest.warns(RuntimeWarning, match="graph runs on the CPU"):
        model = pipeline.load(release)
    assert model.runs_on.endswith("on CPU")
    assert_is_linear(model)


def test_every_tool_works_on_a_bucket(stages, minio):
    bucket = f"s3://{minio.new_bucket()}"
    publish = Publisher(stages, output := f"{bucket}/out")
    publish()
    second = publish(linear(1))
    assert command("verify", output).exit_code == 0
    variant = ("--target", "t", "--precision", "fp32")
    for said in ("written", "unchanged"):
        assert command("triton", output, *variant, "--to", f"{bucket}/triton").stdout.startswith(said)
    command("rollback", output, "net", *variant)
    assert_is_linear(pipeline.load(f"{output}/models/net/t/fp32"))
    publish.store.write(f"{second}/model.onnx", b"other")
    result = command("verify", f"{output}/{second}/")
    assert result.exit_code == 1 and f"{output}/{second}/model.onnx" in result.stdout


def test_a_release_in_another_variants_folder_is_not_loaded(publish, out):
    misplaced = shutil.copytree((out / publish()).parent, out / "models/net/t/int8")
    with pytest.raises(DamagedError, match="is a release of net/t/fp32"):
        pipeline.load(misplaced)
