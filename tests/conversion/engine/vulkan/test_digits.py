"""From a trained checkpoint to validated Vulkan releases, on Ray."""

import os
import subprocess
import sys

import numpy as np
import pytest

import pipeline

NETS = """
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU())
        self.block = nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 96), nn.GELU())
        self.head = nn.Linear(96, 10)

    def forward(self, pixels):
        features = self.stem(pixels / 16)
        return self.head(features + self.block(features))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Conv1d(8, 4, 3)

    def forward(self, pixels):
        return self.filters(pixels).relu()
"""

ZOO = """
output: out
targets:
  edge: {backend: vulkan}
defaults:
  inputs:
    pixels: {shape: [batch, 8, 8]}
  dims:
    batch: {min: 1, opt: 32, max: 512}
  data: {calibration: train.npz, validation: test.npz}
models:
  - name: digits
    source: digits.pt
    architecture: {factory: "digit_nets.py:Classifier"}
    precisions: [fp32, int8, fp16]
  - name: conv
    source: conv.pt
    architecture: {factory: "digit_nets.py:Convolutional"}
"""


def train(folder):
    """Returns the held-out images, their labels, and PyTorch's accuracy on them."""
    import torch
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    seen, held_out, seen_labels, labels = train_test_split(
        digits.images.astype(np.float32), digits.target, test_size=500, random_state=0
    )
    nets = {}
    exec(NETS, nets)
    torch.manual_seed(0)
    model = nets["Classifier"]()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.tensor(seen)), torch.tensor(seen_labels)).backward()
        optimizer.step()

    torch.save(model.eval().state_dict(), folder / "digits.pt")
    torch.save(nets["Convolutional"]().state_dict(), folder / "conv.pt")
    np.savez(folder / "train.npz", pixels=seen)
    np.savez(folder / "test.npz", pixels=held_out)
    return held_out, labels, np.mean(model(torch.tensor(held_out)).argmax(1).numpy() == labels)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    (folder / "digit_nets.py").write_text(NETS)
    (folder / "zoo.yaml").write_text(ZOO)
    return folder


@pytest.fixture(scope="module")
def trained(folder):
    return train(folder)


@pytest.fixture(scope="module")
def rows(vulkan, ray_cluster, folder, trained):
    report = pipeline.run(pipeline.load_zoo(folder / "zoo.yaml"), address=ray_cluster.address)
    return {(row.model, row.precision): row for row in report.variants}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_classifier_is_validated_and_keeps_its_accuracy(rows, folder, trained, vulkan, precision):
    row, (images, labels, pytorch_accuracy) = rows["digits", precision], trained
    assert row.status == "validated", row.error
    assert vulkan.name in row.validated_on
    assert row.latency_ms > 0

    (logits,) = pipeline.load(folder / "out" / row.release)({"pixels": images}).values()
    assert pytorch_accuracy > 0.95
    assert abs(np.mean(logits.argmax(1) == labels) - pytorch_accuracy) <= 0.01


def test_int8_is_really_quantized(rows):
    assert rows["digits", "int8"].quantized_share > 0.9
    assert rows["digits", "int8"].artifact_bytes < 0.5 * rows["digits", "fp32"].artifact_bytes


def test_another_precision_or_operator_fails_and_says_why(rows):
    assert rows["digits", "fp16"].status == rows["conv", "fp32"].status == "failed"
    assert "has no fp16" in rows["digits", "fp16"].error
    assert "Conv (filters)" in rows["conv", "fp32"].error
    assert rows["digits", "fp16"].failed_stage == rows["conv", "fp32"].failed_stage == "lower"


def test_verify_replays_the_releases_on_the_adapter(rows, folder, vulkan):
    command = [sys.executable, "-c", "from pipeline.cli import main; main()", "verify", folder / "out"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"COLUMNS": "400"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert vulkan.name in done.stdout
