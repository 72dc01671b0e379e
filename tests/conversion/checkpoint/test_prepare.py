"""The recipe, from a source's files to a graph and its reference outputs."""

import io
import json
import tarfile

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

from pipeline.conversion.checkpoint.formats import archives
from pipeline.conversion.checkpoint.steps import open_checkpoint
from pipeline.conversion.graph.export.export_stage import Exported
from pipeline.core.batches import read_batches
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, Signature
from tests.support.models import assert_prepared_graph_matches, write_code, zoo_model

CODE = """
    from layers import WIDTH

    class Ranker(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.linear = nn.Linear(WIDTH, classes)

        def forward(self, features):
            return self.linear(features)
"""


def pack(file, members):
    with tarfile.open(file, "w:gz") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                tar.addfile(member)
            else:
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return file


def test_the_models_archive_is_found_among_a_training_jobs_files(stages, tmp_path):
    job = tmp_path / "job"
    (job / "output").mkdir(parents=True)
    (job / "checkpoints").mkdir()
    pack(job / "output/model.tar.gz", {"model.pth": b"weights"})
    pack(job / "output/output.tar.gz", {"log.txt": b"log"})
    (job / "training_args.bin").write_text("x")
    opened = stages.recipe(open_checkpoint, zoo_model(job))
    assert (list(opened.source.files), opened.location) == (["model.pth"], f"{job}/output/model.tar.gz")
    (job / "checkpoints/epoch-1.pt").write_text("x")
    with pytest.raises(ModelError, match=r"both output/model\.tar\.gz and checkpoints/epoch-1\.pt"):
        stages.recipe(open_checkpoint, zoo_model(job))
    chosen = stages.recipe(open_checkpoint, zoo_model(job, key="checkpoints/epoch-1.pt"))
    assert "checkpoints/epoch-1.pt" in chosen.source.files


def test_a_factory_and_a_sagemaker_archive(stages, tmp_path):
    write_code(tmp_path / "layers.py", "WIDTH = 4")
    nets = write_code(tmp_path / "nets.py", CODE)
    weight, saved = torch.arange(12.0).reshape(3, 4), io.BytesIO()
    torch.save({"linear.weight": weight, "linear.bias": torch.zeros(3)}, saved)
    members = {"./model.pth": saved.getvalue(), "./._model.pth": b"x", "code/inference.py": b"pass"}
    model = zoo_model(
        pack(tmp_path / "model.tar.gz", members),
        architecture={"factory": f"{nets}:Ranker", "args": {"classes": 3}},
        inputs={"features": {"shape": ["batch", 4]}},
        dims={"batch": {"min": 1, "opt": 3, "max": 5}},
        outputs=["score"],
        logits=["score"],
    )
    prepared = stages.prepare(model)
    assert prepared.reference.info.logits == ["score"]
    assert prepared.exported.info == Exported()
    assert [output.name for output in prepared.declared.outputs] == ["score"]
    inputs, outputs = (
        read_batches(stages.folder(r) / "validation") for r in (prepared.samples, prepared.reference)
    )
    for given, got in zip(inputs, outputs, strict=True):
        assert (got.name, got.count, got.size) == (given.name, given.count, given.size)
        np.testing.assert_allclose(
            got.arrays["score"], given.arrays["features"] @ weight.T.numpy(), atol=1e-5
        )
    assert_prepared_graph_matches(stages, prepared)

    stages.ran.clear()
    write_code(tmp_path / "layers.py", "WIDTH = 5")
    with pytest.raises(ModelError, match=r"\[3, 4\] in the checkpoint and \[3, 5\] in the model"):
        stages.prepare(model)
    assert "unpack" not in [stage.name for stage in stages.ran]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"../outside.pt": b"x"}, "outside its folder"),
        ({"link": "..", "link/outside.pt": b"x"}, "has a link"),
        ({"a": b"x", "./a": b"y"}, "twice"),
        ({"zeros": bytes(1 << 20)}, "expands to over"),
        ({str(number): b"" for number in range(6)}, "more than 5 entries"),
    ],
)
def test_an_archive_stays_within_its_folder_and_limits(tmp_path, monkeypatch, members, message):
    monkeypatch.setattr("pipeline.conversion.checkpoint.locating.ALWAYS_ALLOWED_BYTES", 100_000)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 5)
    (tmp_path / "out").mkdir()
    with pytest.raises(ModelError, match=message):
        archives.unpack(pack(tmp_path / "model.tar.gz", members), tmp_path / "out")
    assert not (tmp_path / "outside.pt").exists()


def test_an_archive_may_not_name_an_absolute_path(tmp_path):
    with pytest.raises(ModelError, match="outside its folder"):
        archives.unpack(pack(tmp_path / "a.tgz", {str(tmp_path / "outside.pt"): b"x"}), tmp_path / "out")


@pytest.mark.parametrize("lost", [3, 500])
def test_a_cut_off_archive_is_called_that(tmp_path, lost):
    file = pack(tmp_path / "a.tgz", {"model.pt": np.random.default_rng(0).bytes(2000)})
    file.write_bytes(file.read_bytes()[:-lost])
    with pytest.raises(ModelError, match="cut off"):
        archives.unpack(file, tmp_path / "out")


def test_enclosing_folders_are_dropped(tmp_path):
    archives.unpack(pack(tmp_path / "a.tgz", {"m/m/config.json": b"{}", "m/m/m/x": b"x"}), tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["config.json", "m"]


def test_a_torch_file_named_tar_is_no_archive(tmp_path):
    torch.save({}, tmp_path / "checkpoint.pth.tar")
    assert not archives.is_tar(tmp_path / "checkpoint.pth.tar")


def write_onnx(file, batch="N", **options):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[{batch}, 64] x) => (float[{batch}, 8] y, float[{batch}, 8] z)
        {{ y = MatMul(x, w) z = Relu(y) }}
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((64, 8), 2, np.float32), "w"))
    onnx.save(model, file, **options)
    return file


def test_an_onnx_file_brings_its_external_data_along(stages, tmp_path):
    (tmp_path / "weights").mkdir()
    file = write_onnx(tmp_path / "net.onnx", save_as_external_data=True, location="weights/net.data")
    model = zoo_model(file, outputs=["z"], dims={"batch": {"min": 1, "opt": 2, "max": 3}})
    prepared, opened = stages.prepare(model), stages.recipe(open_checkpoint, model)
    assert set(opened.fetched.artifact.files) == {"net.onnx", "weights/net.data"}
    signature = Signature.load(stages.folder(prepared.signature))
    assert (signature.inputs[0].shape, signature.profiles) == (("batch", 64), ({"batch": DimRange(1, 2, 3)},))
    given, got = (
        next(read_batches(stages.folder(r) / "shapes")) for r in (prepared.samples, prepared.reference)
    )
    assert list(got.arrays) == ["z"]
    np.testing.assert_allclose(got.arrays["z"][:, 0], np.maximum(2 * given.arrays["x"].sum(1), 0), atol=1e-4)
    assert_prepared_graph_matches(stages, prepared)


@pytest.mark.parametrize(
    ("batch", "keys", "message"),
    [
        (1, {"dims": {"batch": {"min": 1, "opt": 2, "max": 3}}}, r"no such dim: it takes x \[1, 64\]"),
        (1, {"inputs": {"x": {"shape": ["batch", 64]}}}, "fixed in the graph"),
        ("N", {"inputs": {"image": {"shape": ["batch", 64]}}}, "takes x"),
        ("N", {"logits": ["scores"]}, "outputs are y, z"),
    ],
)
def test_a_zoo_that_contradicts_an_onnx_file_is_refused(stages, tmp_path, batch, keys, message):
    with pytest.raises(ModelError, match=message):
        stages.prepare(zoo_model(write_onnx(tmp_path / "net.onnx", batch), **keys))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
@pytest.mark.parametrize("name", ["net.onnx", "net.data"])
def test_a_broken_onnx_source_is_called_that(stages, tmp_path, name, damage, message):
    file = write_onnx(tmp_path / "net.onnx", save_as_external_data=True, location="net.data")
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(ModelError, match=f"{name}.*{message}"):
        stages.prepare(zoo_model(file))


def test_an_index_as_the_source_brings_its_shards_along(stages, tmp_path):
    (tmp_path / "model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "a.bin"}}))
    torch.save({"a": torch.ones(1)}, tmp_path / "a.bin")
    model = zoo_model(
        tmp_path / "model.bin.index.json",
        architecture={"factory": "torch.nn:Identity"},
        inputs={"x": {"shape": [1]}},
    )
    with pytest.raises(ModelError, match=r"not in the model: a \[1\]"):
        stages.prepare(model)


def test_a_reference_of_nothing_but_nan_is_refused(stages, tmp_path):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[N, 2] x) => (float[N, 2] y) { y = Sqrt(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    model = zoo_model(tmp_path / "net.onnx", inputs={"x": {"shape": ["batch", 2], "range": [-2, -1]}})
    with pytest.raises(ModelError, match="only NaN for y"):
        stages.prepare(model)
