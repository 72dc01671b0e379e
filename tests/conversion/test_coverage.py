"""A quick part of `make bench-coverage`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODELS = ["transformers/mixtral", "timm/vit_base_patch16_224", "torchvision/squeezenet1_1"]


@pytest.mark.slow
def test_a_model_of_each_library_becomes_an_engine(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    options = ["--work", tmp_path, "--no-peer", "--precisions", "fp32", "--only", *MODELS]
    command = [sys.executable, ROOT / "benchmarks/coverage_sweep.py", *options]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert run.returncode == 0, run.stdout + run.stderr
    assert "| engine/fp32 | 1 of 1 | 1 of 1 | 1 of 1 | 3 of 3 | 0 | 0 |" in run.stdout
    for model in MODELS:
        assert json.loads((tmp_path / f"{model}.json").read_text())["cpu/fp32"]["status"] == "passed"
