"""TorchScript files and torch.export archives: sources that bring their own code."""

import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.conversion.checkpoint.describing import describe
from pipeline.conversion.checkpoint.description import Overrides
from pipeline.conversion.checkpoint.source import Source
from pipeline.conversion.graph.names import module_path
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, TensorSpec
from tests.support.models import (
    NET_SIGNATURE,
    Net,
    assert_graph_matches,
    assert_same_weights,
    loaded,
    session_of,
    traced,
    trained,
)


class Branching(Net):
    def forward(self, x):
        y = self.head(self.body(x))
        if x.sum() > 0:
            y = -y
        return {"score": y}


def test_a_scripted_module_keeps_both_of_its_branches(tmp_path):
    module = trained(Branching)
    torch.jit.script(trained(Branching).train()).save(tmp_path / "model.pt")
    session = session_of(traced(loaded(tmp_path, None), NET_SIGNATURE, tmp_path), tmp_path)
    for x in (torch.ones(1, 4), -torch.ones(7, 4)):
        np.testing.assert_allclose(session({"x": x.numpy()})["score"], module(x)["score"].detach(), rtol=1e-4)


def test_a_traced_module_keeps_its_paths_and_its_batch(tmp_path):
    torch.jit.trace(trained(), torch.ones(2, 4)).save(tmp_path / "model.pt")
    network = loaded(tmp_path, None)
    model = traced(network, NET_SIGNATURE, tmp_path)
    assert_graph_matches(model, network, NET_SIGNATURE, tmp_path)
    assert [module_path(node) for node in model.graph if node.op_type == "Gemm"] == ["body.0", "head"]


def test_a_module_traced_in_training_mode_is_refused(tmp_path):
    torch.jit.trace(Net(), torch.ones(2, 4), check_trace=False).save(tmp_path / "model.pt")
    with pytest.raises(ModelError, match="training mode"):
        traced(loaded(tmp_path, None), NET_SIGNATURE, tmp_path)


def test_torchscript_that_writes_files_needs_trust(tmp_path):
    class Writer(nn.Module):
        def forward(self, x):
            torch.save(x, "written.pt")
            return x

    torch.jit.script(Writer()).save(tmp_path / "model.pt")
    with pytest.raises(ModelError, match=r"calls save.*trust_pickle"):
        loaded(tmp_path, None)


class WithOptions(Net):
    def forward(self, x, *, gain, shift):
        return {"score": super().forward(x) * gain + shift}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    file = tmp_path_factory.mktemp("exported") / "model.pt2"
    batch = {0: torch.export.Dim("n", max=64)}
    arguments = (torch.ones(3, 4),), {"gain": 2, "shift": torch.ones(3, 1)}
    dims = {"x": batch, "gain": None, "shift": batch}
    torch.export.save(torch.export.export(trained(WithOptions), *arguments, dynamic_shapes=dims), file)
    return file


def test_an_exported_program_describes_itself(archive, tmp_path):
    signature = describe(Source(archive.parent), Overrides(), tmp_path)
    assert signature.inputs == (
        TensorSpec("x", "float32", ("batch", 4)),
        TensorSpec("shift", "float32", ("batch", 1)),
    )
    assert signature.profiles == ({"batch": DimRange(1, 8, 64)},)
    network = loaded(archive.parent, None, signature)
    x, shift = torch.randn(5, 4), torch.randn(5, 1)
    expected = trained(WithOptions)(x, gain=2, shift=shift)["score"].detach()
    np.testing.assert_allclose(
        network.run({"x": x.numpy(), "shift": shift.numpy()})["score"], expected, rtol=1e-5
    )
    model = traced(network, signature, tmp_path)
    assert_graph_matches(model, network, signature, tmp_path)
    assert [module_path(node) for node in model.graph if node.op_type == "Gemm"] == ["body.0", "head"]


def test_an_exported_program_can_give_only_its_weights(archive):
    assert_same_weights(loaded(archive.parent, Net).model, trained(WithOptions))


def test_a_program_exported_in_training_mode_is_refused(tmp_path):
    torch.export.save(torch.export.export(Net(), (torch.ones(3, 4),)), tmp_path / "model.pt2")
    with pytest.raises(ModelError, match="training mode"):
        loaded(tmp_path, None)


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("model.json", '"expr_str": "', '"expr_str": "print(1) or '),
        ("model.json", '"guards_code": [', '"guards_code": ["print(1)", '),
        ("model.json", "torch.ops.aten.linear.default", "torch.load"),
        ("model.json", '"forward_arg_names": ["x"', f'"forward_arg_names": [{json.dumps("x=print(1)")}'),
        ("model_weights_config.json", '"use_pickle": false', '"use_pickle": true'),
        ("model.pt", "PK", "not a plain tensor"),
    ],
)
def test_an_archive_with_anything_but_a_graph_needs_trust(archive, tmp_path, member, old, new):
    with zipfile.ZipFile(archive) as original, zipfile.ZipFile(tmp_path / "model.pt2", "w") as changed:
        for name in original.namelist():
            content = original.read(name)
            if name.endswith(f"/{member}"):
                assert old.encode() in content
                content = content.replace(old.encode(), new.encode())
            changed.writestr(name, content)
    with pytest.raises(ModelError, match=r"could run any code.*trust_pickle"):
        loaded(tmp_path, None)
