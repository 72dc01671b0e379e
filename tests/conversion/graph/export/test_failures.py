import re

import pytest
import torch
import torchvision
from torch import nn

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.user_errors import summary
from pipeline.conversion.graph.export.first_difference import explain_batches
from pipeline.conversion.graph.export.size_assumptions import settle
from pipeline.conversion.graph.export.tracing import capture
from pipeline.core.errors import ModelError
from pipeline.runtime.graph.storage import save_graph
from tests.support.models import NET_SIGNATURE, signature_of


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network_of(function):
    return Network(nn.Sequential(nn.Linear(4, 4), Calling(function), nn.Tanh()).eval(), ["x"])


def failure(function, signature=NET_SIGNATURE):
    with pytest.raises(ModelError) as error:
        capture(network_of(function), signature)
    return error.value


def test_a_librarys_branch_is_named_as_the_librarys():
    error = failure(lambda x: torchvision.ops.masks_to_boxes(x[x[:, 0] > 0][:, None]))
    version = re.escape(torchvision.__version__)
    library = rf"torchvision/ops/boxes\.py:\d+ \(.*\) in the library torchvision {version}"
    assert re.search(
        rf"data, in module '1', at {library}, called from .*test_failures.*your code", error.cause
    )
    assert "`submodule:`" in error.remedy and "torch.where" not in error.remedy


def test_an_operator_without_an_onnx_form_has_its_line():
    def spectrum(x):
        return torch.linalg.eigh(x)[0]

    error = failure(spectrum, signature_of(x=(4, 4)))
    assert re.search(
        r"aten\._?linalg_eigh, in module '1', at .*test_failures\.py:\d+ .* in your code", error.cause
    )


def test_a_dim_that_a_library_fixes_is_not_for_the_user_to_rewrite():
    error = failure(lambda x: torchvision.ops.box_convert(x.T, "xywh", "xyxy"))
    assert re.search("fixes the dim batch .* in the library torchvision", error.cause)
    assert error.remedy.startswith("Give the dim one size")


def test_a_wrong_graph_names_the_operator_and_not_a_harmless_branch(tmp_path):
    def wave(x):
        if x.shape[0] % 3 == 0:
            x = x.clone()
        return torch.sin(x * 2) + 1

    network = network_of(wave)
    model, doubts = capture(network, NET_SIGNATURE)
    next(node for node in model.graph if node.op_type == "Sin").op_type = "Cos"
    save_graph(model, tmp_path / "wrong")
    blamed = r"first differs at `sin`, in module '1', at .*test_failures.py:\d+.*fault is the export's"
    inputs = network.made_up_inputs(NET_SIGNATURE, {"batch": 2})
    assert re.search(blamed, explain_batches(tmp_path / "wrong", network, [inputs], tmp_path))
    with pytest.raises(ModelError, match=f"exported graph is wrong at batch = 4. It {blamed}"):
        settle(doubts, model, network, NET_SIGNATURE, tmp_path)


def test_a_message_that_opens_a_list_keeps_its_first_item():
    assert summary(ValueError("These were found:\n  one\n  two")) == "ValueError: These were found: one"
