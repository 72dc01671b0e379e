"""An exported graph reads its weights from the checkpoint wherever they lie there unchanged."""

import shutil

import onnx
import pytest
import torch
from safetensors.torch import save_file

from tests.support.models import assert_prepared_graph_matches, write_code, zoo_model
from tests.support.precision import mlp

CODE = """
    def net():
        return nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 64, bias=False))
"""
WEIGHT_BYTES = 64 * 64 * 4


def near_twins(dtype=torch.float32):
    """Two weights that differ only in their last row."""
    first = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    return {"0.weight": first, "2.weight": torch.cat([first[:-1], -first[-1:]])}


def model_of(tmp_path, source, **keys):
    architecture = {"factory": f"{write_code(tmp_path / 'nets.py', CODE)}:net"}
    return zoo_model(source, architecture=architecture, inputs={"input": {"shape": ["batch", 64]}}, **keys)


def stored_bytes(result):
    return sum(blob.size for blob in result.artifact.files.values() if not blob.origin)


def test_only_weights_that_loading_changed_are_stored_again(stages, tmp_path):
    save_file(near_twins(), tmp_path / "model.safetensors")
    torch.save({"state_dict": near_twins(), "epoch": 3}, tmp_path / "model.pt")
    torch.save(near_twins(torch.float16), tmp_path / "half.pt")
    for name, weights_stored in (("model.safetensors", 0), ("model.pt", 0), ("half.pt", 2)):
        prepared = stages.prepare(model_of(tmp_path, tmp_path / name))
        assert stored_bytes(prepared.exported) // WEIGHT_BYTES == weights_stored
        assert_prepared_graph_matches(stages, prepared)


def test_a_cached_graph_does_not_need_the_copy_that_it_was_made_from(stages, tmp_path):
    for folder in ("staging", "released"):
        (tmp_path / folder).mkdir()
        save_file(near_twins(), tmp_path / folder / "model.safetensors")
    stages.prepare(model_of(tmp_path, tmp_path / "staging/model.safetensors"))
    shutil.rmtree(tmp_path / "staging")
    shutil.rmtree(stages.root / "node/artifacts")
    (stages.root / "node/artifacts").mkdir()
    moved = model_of(tmp_path, tmp_path / "released/model.safetensors", skip_passes=["merge_duplicates"])
    assert_prepared_graph_matches(stages, stages.prepare(moved))
    assert [stage.name for stage in stages.ran].count("bind") == 1


@pytest.mark.parametrize("external", [False, True])
def test_an_onnx_sources_weights_stay_in_its_files(stages, tmp_path, external):
    (tmp_path / "source").mkdir()
    onnx.save(mlp(64), tmp_path / "source/net.onnx", save_as_external_data=external, location="net.data")
    prepared = stages.prepare(zoo_model(tmp_path / "source/net.onnx"))
    assert stored_bytes(prepared.exported) < WEIGHT_BYTES
    assert_prepared_graph_matches(stages, prepared)
