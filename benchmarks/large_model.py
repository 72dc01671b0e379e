"""Peak memory of every stage for a model over 2 GB, against the size of its fp32 weights.

    python benchmarks/large_model.py [--gigabytes 2.2] [--precisions fp32 fp16 int8] [--targets cpu ada]

Each stage's figure is the peak resident memory of the process that ran it, with its libraries and the files
that it maps. Exits 1 if a variant fails or a stage needs more than three times the weights.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import pipeline

WIDTH = 4096
LIMIT = 3.0
TARGETS = {"cpu": {"backend": "onnxruntime"}, "ada": {"backend": "tensorrt-rtx", "gpu": "sm89"}}

NETS = """
from torch import nn


class Stack(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, features):
        for layer in self.layers:
            features = features + nn.functional.relu(layer(features)) / 8
        return features
"""


def write_checkpoint(file: Path, depth: int) -> None:
    from safetensors.numpy import save_file

    generator = np.random.default_rng(0)
    state = {}
    for layer in range(depth):
        for name, shape in (("weight", (WIDTH, WIDTH)), ("bias", (WIDTH,))):
            state[f"layers.{layer}.{name}"] = (generator.random(shape, np.float32) - 0.5) * (2 / WIDTH**0.5)
    save_file(state, file)


def write_zoo(folder: Path, depth: int, precisions: list[str], targets: list[str]) -> Path:
    (folder / "nets.py").write_text(NETS)
    for seed, split in enumerate(("calibration", "validation")):
        np.save(folder / f"{split}.npy", np.random.default_rng(seed).standard_normal((16, WIDTH), np.float32))
    model = {
        "name": "large",
        "source": "model.safetensors",
        "architecture": {"factory": "nets.py:Stack", "args": {"width": WIDTH, "depth": depth}},
        "inputs": {"features": {"shape": ["batch", WIDTH]}},
        "dims": {"batch": {"min": 1, "opt": 16, "max": 16}},
        "data": {"calibration": "calibration.npy", "validation": "validation.npy"},
        "precisions": precisions,
    }
    zoo = {"output": "out", "targets": {name: TARGETS[name] for name in targets}, "models": [model]}
    (folder / "zoo.yaml").write_text(json.dumps(zoo))
    return folder / "zoo.yaml"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gigabytes", type=float, default=2.2)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "fp16", "int8"])
    parser.add_argument("--targets", nargs="+", default=list(TARGETS), choices=TARGETS)
    options = parser.parse_args()
    depth = round(options.gigabytes * 1e9 / (4 * WIDTH * WIDTH))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["CONVERT_FLEET_NODE_CACHE"] = str(folder / "node")
        # In a process of its own, so that this one, the driver, never holds the model.
        writer = multiprocessing.Process(target=write_checkpoint, args=(folder / "model.safetensors", depth))
        writer.start()
        writer.join()
        weights = (folder / "model.safetensors").stat().st_size
        report = pipeline.run(
            pipeline.load_zoo(write_zoo(folder, depth, options.precisions, options.targets))
        )

    print(f"fp32 weights: {weights / 1e9:.2f} GB\n")
    print("| Stage | For | CPU s | Peak GB | Times the weights |\n|---|---|---|---|---|")
    measured = [row for row in report.stages if row.peak_rss_bytes]
    for row in measured:
        peak = row.peak_rss_bytes
        print(f"| {row.stage} | {row.subject} | {row.cpu_s:.0f} | {peak / 1e9:.2f} | {peak / weights:.2f} |")
    print()
    for variant in report.variants:
        print(variant.target, variant.precision, variant.status, variant.error or "")
    return 0 if report.ok and max(row.peak_rss_bytes for row in measured) <= LIMIT * weights else 1


if __name__ == "__main__":
    sys.exit(main())
