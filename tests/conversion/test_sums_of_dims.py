"""A model that takes a past, new tokens and a mask over both: from the zoo to a call of its release."""

import numpy as np
import onnx
import pytest
import torch

import pipeline
from pipeline.conversion.checkpoint.describing import describe
from pipeline.conversion.checkpoint.description import Overrides
from pipeline.conversion.checkpoint.source import Source
from pipeline.core.errors import ModelError
from pipeline.core.signature import OutputSpec
from pipeline.zoo.schema import Dim
from tests.support.fleet import CPU, Fleet, ran, rtx, statuses, weights
from tests.support.models import write_code
from tests.support.samples import Sampled, signature

STEP = """
class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 16)

    def forward(self, tokens, state, mask):
        new = self.embed(tokens)
        present = torch.cat([state, new], 1)
        scores = (new @ present.mT / 4).masked_fill(mask[:, None] == 0, -1e4)
        return {"hidden": self.head(scores.softmax(-1) @ present), "present": present}
"""


def call(past, new, mask, batch=2):
    tokens = np.arange(batch * new).reshape(batch, new)
    return {"tokens": tokens, "state": weights(0, batch, past, 16), "mask": np.ones((batch, mask), np.int64)}


def test_the_sum_holds_from_the_zoo_to_a_call(tmp_path, in_process):
    fleet, code = Fleet(tmp_path, cpu=CPU, gpu=rtx("sm89")), {}
    exec(write_code(tmp_path / "step.py", STEP).read_text(), code)
    torch.manual_seed(0)
    torch.save((module := code["Step"]()).state_dict(), tmp_path / "step.pt")
    np.savez(tmp_path / "steps.npz", **call(5, 2, 7, batch=8))
    fleet.models["step"] = {
        "name": "step",
        "source": "step.pt",
        "architecture": "step.py:Step",
        "inputs": {
            "tokens": {"dtype": "int64", "shape": ["batch", "new"], "range": [0, 19]},
            "state": ["batch", "past", 16],
            "mask": {"dtype": "int64", "shape": ["batch", "past+new"]},
        },
        "dims": {"batch": [1, 2, 4], "past": [1, 6, 12], "new": [1, 2, 4]},
        "data": {"validation": "steps.npz"},
    }
    assert statuses(fleet.run()) == {"step/cpu/fp32": "validated", "step/gpu/fp32": "built"}
    assert not ran(fleet.run())

    with pipeline.load(fleet.out / "models/step/cpu/fp32") as release:
        assert release.manifest.graphs["model"].signature.outputs == (
            OutputSpec("hidden", "float32", ("batch", "new", 16)),
            OutputSpec("present", "float32", ("batch", "past + new", 16)),
        )
        inputs = call(9, 3, 12)
        expected = module(**{name: torch.tensor(array) for name, array in inputs.items()})
        np.testing.assert_allclose(release(inputs)["hidden"], expected["hidden"].detach(), atol=1e-5)
        with pytest.raises(ModelError, match=r"past \+ new is 12 in state and tokens and 11 in mask"):
            release(call(9, 3, 11))


def test_a_sample_that_breaks_the_sum_is_refused(tmp_path):
    shapes = {"tokens": ("batch", "new"), "state": ("batch", "past", 16), "mask": ("batch", "past + new")}
    takes = signature(
        *((name, "float32", shape) for name, shape in shapes.items()), past=(1, 5, 9), new=(1, 2, 3)
    )
    np.savez(tmp_path / "steps.npz", **call(5, 2, 8))
    with pytest.raises(ModelError, match=r"past \+ new is 8 in mask and 7 elsewhere"):
        Sampled(tmp_path, takes, tmp_path / "steps.npz")


@pytest.mark.parametrize(
    ("declared", "ranged", "expected"),
    [
        ("past + seq_len", {}, "past + sequence"),
        ("past + seq_len", {"sequence": Dim(min=1, opt=1, max=1)}, "past + 1"),
        ("past + 1", {"past + 1": Dim(min=2, opt=3, max=9)}, "past plus 1"),
        ("(past + 1)//2", {"mask_1": Dim(min=1, opt=2, max=4)}, "mask_1"),
    ],
)
def test_an_onnx_file_may_declare_a_sum(tmp_path, declared, ranged, expected):
    inputs = {"mask": ["batch", declared], "state": ["batch", "past"], "tokens": ["batch", "seq_len"]}
    values = [onnx.helper.make_tensor_value_info(name, 1, shape) for name, shape in inputs.items()]
    onnx.save(
        onnx.helper.make_model(onnx.helper.make_graph([], "g", values, values[:1])), tmp_path / "m.onnx"
    )
    dims = {"past": Dim(min=1, opt=2, max=8), "sequence": Dim(min=1, opt=2, max=4), **ranged}
    described = describe(Source(tmp_path), Overrides(dims=(dims,)), tmp_path / "assets")
    assert described.inputs[0].shape == ("batch", expected)
