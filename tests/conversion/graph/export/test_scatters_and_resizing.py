import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.engine import builders
from pipeline.conversion.graph.export.tracing import trace
from pipeline.conversion.graph.passes.cleanup import clean_up
from pipeline.core.errors import ModelError
from tests.support.backend_graphs import request_for
from tests.support.graphs import copy, floats, run, specialized
from tests.support.models import signature_of


class Messages(nn.Module):
    def forward(self, x, to):
        sent, spread = x[to] * to[:, None].cos() + 1, to[:, None].expand(-1, 4)
        results = {
            f"{how}_{own}": x.scatter_reduce(0, spread, sent, how, include_self=own)
            for how, own in [("mean", False), ("prod", False)]
        }
        first, rest = x.split([1, x.shape[0] - 1])
        return results | {
            "index_add": torch.zeros_like(x).index_add_(0, to, sent, alpha=2),
            "index_put": x.index_put((to, to), sent[:, 0], accumulate=True),
            "index_reduce": x.index_reduce(0, to, sent, "amin", include_self=False),
            "fewer": x.scatter_add(0, spread[:, :2], sent),
            "whole_mean": x[:, 0].long().scatter_reduce(0, to, -to, "mean"),
            "split": rest - first,
        }


@pytest.mark.filterwarnings("ignore:index_reduce.. is in beta")
def test_scatters_with_repeated_indices_are_right_for_every_backend(tmp_path):
    signature = signature_of({"n": (4, 10, 30), "e": (2, 20, 60)}, x=("n", 4), to=("int64", "e"))
    network = Network(Messages().eval(), ["x", "to"])
    clean_up(model := copy(trace(network, signature, tmp_path)))
    inputs = {"x": floats(7, 4) * 3, "to": np.array([3, 0, 3, 1, 3, 0, 3, 3, 1])}
    expected = network.run(inputs)
    for dialect in ("onnxruntime", "tensorrt"):
        lowered = specialized(model, dialect)[0]
        for name, actual in zip(expected, run(lowered, **inputs), strict=True):
            np.testing.assert_allclose(actual, expected[name], rtol=1e-5, atol=1e-5, err_msg=name)
    request = request_for(ir.to_proto(lowered), tmp_path, signature.profiles, compute_capability=89)
    builders.build("tensorrt-rtx", request)


class Shrinking(nn.Module):
    def forward(self, x):
        forms = [("bilinear", (0.4, 1.05)), ("bicubic", (0.7, 1.5))]
        return [
            nn.functional.interpolate(x, scale_factor=by, mode=mode, antialias=True) for mode, by in forms
        ]


def test_antialiasing_keeps_a_factor_that_does_not_give_a_whole_size(tmp_path):
    signature = signature_of({"h": (8, 12, 30)}, x=(1, 2, "h", 9))
    network = Network(Shrinking().eval(), ["x"])
    clean_up(model := copy(trace(network, signature, tmp_path)))
    lowered = specialized(model, "tensorrt")[0]
    for height in (10, 13, 30):
        x = floats(1, 2, height, 9)
        for actual, expected in zip(run(lowered, x=x), network.run({"x": x}).values(), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)
    request = request_for(ir.to_proto(lowered), tmp_path, signature.profiles, compute_capability=89)
    builders.build("tensorrt-rtx", request)


def test_a_size_that_float32_rounds_otherwise_is_refused_though_the_corners_are_right(tmp_path):
    class Shrink(nn.Module):
        def forward(self, x):
            return nn.functional.interpolate(x, scale_factor=0.7)

    def traced(longest):
        return trace(Network(Shrink(), ["x"]), signature_of({"n": (4, 16, longest)}, x=(1, 1, "n")), tmp_path)

    traced(89)
    with pytest.raises(ModelError, match=r"wrong at n = 90.*whole numbers"):
        traced(100)
