import subprocess
import sys

import pytest

from pipeline.conversion.engine.build_stage import Build
from pipeline.conversion.graph.export.export_stage import Export
from pipeline.conversion.graph.rewrite_stage import Rewrite
from pipeline.conversion.precision.calibrate.calibrate_stage import Calibrate
from pipeline.conversion.precision.search.quantize_stage import Quantize
from pipeline.scheduler.implementation import modules_behind


@pytest.mark.parametrize("stage", [Export, Rewrite, Calibrate, Quantize])
def test_an_edit_to_a_backend_reruns_nothing_that_backends_share(stage):
    words = ("vulkan", "tensorrt", "dialect", "backends")
    assert [name for name in modules_behind(stage) if any(word in name for word in words)] == []


def test_an_edit_to_a_pass_rebuilds_no_engine_whose_graph_is_the_same():
    assert [name for name in modules_behind(Build) if ".passes" in name or ".dialect" in name] == []


def test_the_names_of_all_passes_are_listed_without_pytorch_or_ray_and_only_when_asked_for():
    script = """
import sys
sys.modules.update(torch=None, ray=None)
from pipeline.conversion.engine.dialects import pass_names
assert "onnx_ir" not in sys.modules
print(*pass_names())
"""
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"fold_constants", "lower_conv1d", "spread_dilated_kernels", "fold_attention_bias"} < set(names)
    assert len(names) == len(set(names))
