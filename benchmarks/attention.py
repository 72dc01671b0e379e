"""Latency on ONNX Runtime of the graph with fused attention, against that of the plain export.

The plain export is what `torch.onnx.export` writes by default: the same trace, after onnxscript's optimizer.
Both run on one thread with all of ONNX Runtime's own optimizations, and are timed in CPU time.
Exits 1 if a block is missed or a fused graph is slower.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from onnxscript import optimizer

from pipeline.conversion.engine.dialects import get_dialect
from pipeline.conversion.graph.passes.cleanup import clean_up
from pipeline.core.batches import Arrays
from pipeline.core.made_up import made_up_inputs
from pipeline.core.signature import Signature
from pipeline.runtime.graph.storage import load_graph, save_graph
from pipeline.runtime.runners.onnxruntime import Session
from pipeline.zoo.schema import Model
from tests.support.stages import LocalStages

_TEXT = {"batch": {"min": 1, "opt": 2, "max": 2}, "sequence": {"min": 32, "opt": 128, "max": 128}}
_ONE_OR_TWO = {"batch": {"min": 1, "opt": 1, "max": 2}}
# The source, its number of attention blocks, and its keys in a zoo.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 6, {"dims": [_TEXT]}),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 6, {"dims": [_TEXT]}),
    "vit": ("google/vit-base-patch16-224", 12, {"dims": [_ONE_OR_TWO]}),
    "gpt2": ("openai-community/gpt2", 12, {"dims": [_TEXT]}),
    "whisper": ("openai/whisper-tiny", 4, {"dims": [_ONE_OR_TWO], "submodule": "encoder"}),
}


def export(name: str, folder: Path) -> None:
    source, _, keys = MODELS[name]
    fields = {"name": name, "source": f"hf://{source}", "targets": ["cpu"], "tolerance": {}}
    model = Model.model_validate(fields | keys | {"validation": {"samples": 1}})
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        stages = LocalStages(scratch)
        prepared = stages.prepare(model)
        shutil.copytree(stages.folder(prepared.exported.artifact | prepared.signature), folder)


def open_both(exported: Path) -> tuple[Session, Session, int]:
    """The plain graph, the fused one, and the number of blocks that were fused."""
    with tempfile.TemporaryDirectory() as scratch:
        plain, fused = load_graph(exported), load_graph(exported)
        optimizer.optimize(plain)
        save_graph(plain, Path(scratch, "plain"))
        clean_up(fused)
        dialect = get_dialect("onnxruntime")
        blocks = dialect.before_precision(fused, "fp32")["fuse_attention"]
        dialect.after_precision(fused)
        save_graph(fused, Path(scratch, "fused"))
        return Session(Path(scratch, "plain")), Session(Path(scratch, "fused")), blocks


def race(plain: Session, fused: Session, inputs: Arrays, seconds: float) -> tuple[float, float, float]:
    """The median milliseconds of each, and the median ratio of runs made back to back."""
    for expected, actual in zip(plain(inputs).values(), fused(inputs).values(), strict=True):
        assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected)
    times: dict[Session, list[float]] = {plain: [], fused: []}
    end = time.process_time() + seconds
    while time.process_time() < end or len(times[plain]) < 5:
        for session in (plain, fused) if len(times[plain]) % 2 else (fused, plain):
            start = time.process_time()
            session(inputs)
            times[session].append(1000 * (time.process_time() - start))
    ratios = np.divide(times[fused], times[plain])
    return statistics.median(times[plain]), statistics.median(times[fused]), float(np.median(ratios))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; default: all")
    parser.add_argument("--work", type=Path, default=Path("build/bench-attention"), help="keeps the exports")
    parser.add_argument("--seconds", type=float, default=5, help="of CPU time for each row")
    options = parser.parse_args()

    print("| Model | Blocks fused | Input | Plain, ms | Fused, ms | Ratio |\n|---|---|---|---|---|---|")
    all_met = True
    for name in options.models or MODELS:
        folder, blocks = options.work / name, MODELS[name][1]
        if not folder.exists():
            export(name, folder)
        plain, fused, found = open_both(folder)
        signature = Signature.load(folder)
        for point in ("min", "opt") if "sequence" in signature.sizes("opt") else ("opt",):
            inputs = made_up_inputs(signature, signature.sizes(point), seed=0)
            plain_ms, fused_ms, ratio = race(plain, fused, inputs, options.seconds)
            shape = "×".join(map(str, next(iter(inputs.values())).shape))
            row = f"{name} | {found} of {blocks} | {shape} | {plain_ms:.1f} | {fused_ms:.1f} | {ratio:.3f}"
            print(f"| {row} |", flush=True)
            all_met &= found == blocks and ratio <= 1
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
