import shutil

import pytest
from tritonclient.grpc import model_config_pb2 as schema

from pipeline.core.errors import UsageError
from pipeline.core.signature import DimRange
from pipeline.store import open_store
from tests.support.backend_graphs import graph
from tests.support.releases import flip, linear
from tests.support.triton import config_in, ship


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "repository"


@pytest.fixture
def triton(out, repository):
    return lambda target="t": ship(out, repository, target=target)


def config_of(folder):
    return config_in((folder / "config.pbtxt").read_bytes())


def described(tensors):
    return [(each.name, schema.DataType.Name(each.data_type), list(each.dims)) for each in tensors]


def test_a_batched_graph(publish, triton, repository, out):
    text = """g (int64[batch, tokens] ids, float[batch] bias) => (float[n, tokens] values, bool[batch] flag) {
        values = Cast<to = 1>(ids)
        flag = Greater(bias, bias)
    }"""
    release = publish(graph(text), profiles=({"batch": DimRange(1, 4, 8), "tokens": DimRange(2, 3, 5)},))
    assert triton().exit_code == 0
    config = config_of(repository / "net")
    assert (config.name, config.platform, config.max_batch_size) == ("net", "onnxruntime_onnx", 8)
    assert described(config.input) == [("ids", "TYPE_INT64", [-1]), ("bias", "TYPE_FP32", [1])]
    assert described(config.output) == [("values", "TYPE_FP32", [-1]), ("flag", "TYPE_BOOL", [1])]
    assert [each.HasField("reshape") for each in (*config.input, *config.output)] == [
        False,
        True,
        False,
        True,
    ]
    assert (repository / "net/1/model.onnx").read_bytes() == (out / release / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("text", "least", "output_dims"),
    [
        ("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }", 1, [2, 3]),
        ("g (float[batch, 3] x) => (float[batch, 3] y) { y = Neg(x) }", 2, [-1, 3]),
        ("g (float[batch, 3] x) => (float[3, batch] y) { y = Transpose(x) }", 1, [3, -1]),
        ("g (float[batch, 3] x) => (float[m, 3] y) { y = Concat<axis = 0>(x, x) }", 1, [-1, 3]),
        ("g (float[batch, 3] x, float[3] b) => (float[batch, 3] y) { y = Add(x, b) }", 1, [-1, 3]),
        ("g (float[batch, 3] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }", 1, [1]),
    ],
)
def test_what_triton_must_not_batch(publish, triton, repository, text, least, output_dims):
    publish(graph(text), profiles=({"batch": DimRange(least, 4, 8)},))
    triton()
    config = config_of(repository / "net")
    assert (config.max_batch_size, config.output[0].dims) == (0, output_dims)
    assert not config.output[0].HasField("reshape")


def test_a_tensorrt_engine_with_two_profiles(publish, triton, repository):
    publish(backend="tensorrt", profiles=({"batch": DimRange(1, 2, 4)}, {"batch": DimRange(5, 16, 32)}))
    triton()
    config = config_of(repository / "net")
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 32)
    assert config.instance_group[0].profile == ["0", "1"]
    assert sorted(file.name for file in (repository / "net/1").iterdir()) == ["model.plan", "release.json"]


def test_a_tensors_name_stays_text(publish, triton, repository):
    model, name = linear(), 'é" }\nbackend: "python\\'
    model.graph.output[0].name = model.graph.node[0].output[0] = name
    publish(model)
    triton()
    assert config_of(repository / "net").output[0].name == name


def test_only_a_changed_model_gets_a_new_version_and_nothing_else_is_touched(publish, triton, repository):
    publish(name="same")
    publish(name="changes")
    triton()
    before = {file: file.stat().st_mtime_ns for file in repository.rglob("*") if file.is_file()}
    publish(name="same")  # another release of the same graph
    publish(linear(1), name="changes")
    assert triton().stdout.endswith("1 written, 1 unchanged.\n")
    versions = sorted(str(file.parent.relative_to(repository)) for file in repository.rglob("model.onnx"))
    assert versions == ["changes/1", "changes/2", "same/1"]
    assert {file: file.stat().st_mtime_ns for file in before} == before


def test_what_was_cut_off_or_deleted_is_mended(publish, triton, repository):
    publish()
    triton()
    (repository / "net/config.pbtxt").unlink()
    assert "net: version 1" in triton().stdout and config_of(repository / "net").name == "net"
    (repository / "net/1/release.json").unlink()
    assert "net: version 2" in triton().stdout


def test_a_users_edit_to_the_config_is_never_lost(publish, triton, repository):
    publish()
    triton()
    config = repository / "net/config.pbtxt"
    config.write_text(edited := config.read_text() + "dynamic_batching { }\n")
    publish(linear(1))
    triton()
    assert config.read_text() == edited
    publish(linear(1), profiles=({"batch": DimRange(1, 4, 64)},))
    assert "kept as config.pbtxt.before-3" in triton().stdout
    assert config_of(repository / "net").max_batch_size == 64
    assert (repository / "net/config.pbtxt.before-3").read_text() == edited


def test_a_damaged_release_is_not_shipped_and_the_others_are(publish, triton, repository, out):
    flip(out / publish(name="bad") / "model.onnx")
    publish(name="good")
    result = triton()
    assert result.exit_code == 1 and "model.onnx does not match" in result.stdout
    assert [folder.name for folder in repository.iterdir()] == ["good"]


def test_rtx_engines_and_unknown_targets_are_refused(publish, triton, repository):
    publish(backend="tensorrt-rtx")
    with pytest.raises(UsageError, match="cannot load a TensorRT-RTX engine"):
        triton()
    with pytest.raises(UsageError, match="It has t fp32"):
        triton("l4")
    assert not repository.exists()


def test_an_old_copy_of_a_models_folder_does_not_replace_that_model(publish, triton, repository, out):
    publish()
    shutil.copytree(out / "models/net", out / "models/net-backup")
    current = publish(linear(1))
    result = triton()
    assert result.exit_code == 1 and "is a release of net/t/fp32" in result.stdout
    (served,) = repository.rglob("model.onnx")
    assert served.read_bytes() == (out / current / "model.onnx").read_bytes()


@pytest.mark.parametrize("on_s3", [False, True])
def test_a_file_that_changed_and_kept_its_size_is_written_again(publish, out, repository, request, on_s3):
    store = open_store(f"s3://{request.getfixturevalue('minio').new_bucket()}" if on_s3 else repository)
    good = (out / publish() / "model.onnx").read_bytes()
    ship(out, store.uri())
    store.write("net/1/model.onnx", good)
    assert ship(out, store.uri()).stdout.startswith("unchanged")
    store.write("net/1/model.onnx", good[::-1])
    assert "version 1 are not those that were written" in ship(out, store.uri()).stdout
    assert store.read("net/2/model.onnx") == good


def test_a_config_that_keeps_triton_from_a_new_version_is_pointed_out(publish, triton, repository):
    publish()
    triton()
    with (repository / "net/config.pbtxt").open("a") as config:
        config.write("version_policy: { specific: { versions: [1] } }")
    publish(linear(1))
    assert "serves only the versions that `version_policy` names" in triton().stdout
