import subprocess
import sys


def test_the_names_of_all_passes_are_listed_without_pytorch_or_ray_and_only_when_asked_for():
    script = """
import sys
sys.modules.update(torch=None, ray=None)
from pipeline.convert.engine.dialects import pass_names
assert "onnx_ir" not in sys.modules
print(*pass_names())
"""
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"fold_constants", "lower_conv1d", "spread_dilated_kernels", "fold_attention_bias"} < set(names)
    assert len(names) == len(set(names))
