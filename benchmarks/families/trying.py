"""One saved model through convert-fleet, and through PyTorch's exporter and the builder alone."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import pipeline
from families.saved import Saved
from pipeline.reports.rows import VariantRow
from tests.support.fleet import InProcess

TARGETS = {"engine": {"backend": "tensorrt-rtx", "gpu": "sm89"}, "cpu": {"backend": "onnxruntime"}}
PEER = "plain"


@dataclass(frozen=True)
class Outcome:
    status: str  # passed, rejected (converted, but outside the tolerance) or failed
    cause: str = ""


def convert(
    saved: Saved, folder: Path, targets: Sequence[str], precisions: Sequence[str]
) -> Iterator[tuple[str, Outcome]]:
    """The outcome of each `target/precision`, with every tolerance at its default."""
    np.savez(folder / "samples.npz", **{name: values.numpy() for name, values in saved.samples.items()})
    model = {
        "name": "model",
        "dims": {"batch": [1, 2, 4]},
        "data": str(folder / "samples.npz"),
        "precisions": list(precisions),
    }
    zoo = {
        "output": str(folder / "out"),
        "targets": {name: TARGETS[name] for name in targets},
        "models": [model | saved.keys],
    }
    (folder / "zoo.yaml").write_text(json.dumps(zoo, indent=1))
    with patch("pipeline.fleet.run.RayExecutor", InProcess(folder / "node")):
        report = pipeline.run(folder / "zoo.yaml")
    for row in report.variants:
        yield f"{row.target}/{row.precision}", _outcome(row)


def _outcome(row: VariantRow) -> Outcome:
    if row.ok:
        return Outcome("passed")
    return Outcome("rejected" if row.status == "rejected" else "failed", f"{row.failed_stage}: {row.error}")


def export_and_build(saved: Saved, folder: Path) -> Outcome:
    """In fp32, with the same dynamic batch and no other dynamic size. Nothing checks its answers."""
    import tensorrt_rtx as trt

    example = {name: values[:2] for name, values in saved.samples.items()}
    sizes, batch = torch.export.ShapesCollection(), torch.export.Dim.DYNAMIC
    for values in example.values():
        sizes[values] = {0: batch}
    args, kwargs = ((), example) if saved.by_name else (tuple(example.values()), {})
    try:
        shapes = sizes.dynamic_shapes(saved.module, args, kwargs)
        torch.onnx.export(saved.module, args, folder / "plain.onnx", kwargs=kwargs, dynamic_shapes=shapes)
    except Exception as error:
        return Outcome("failed", f"export: {error.__cause__ or error}")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(folder / "plain.onnx")):
        return Outcome("failed", f"parse: {parser.get_error(0).desc()}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.shape[0] != -1:
            return Outcome("failed", "export: the batch became fixed")
        profile.set_shape(tensor.name, *((size, *tuple(tensor.shape)[1:]) for size in (1, 2, 4)))
    config.add_optimization_profile(profile)
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    is_built = builder.build_serialized_network(network, config) is not None
    return Outcome("passed") if is_built else Outcome("failed", "build: refused")
