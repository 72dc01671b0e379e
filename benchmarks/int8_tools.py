"""One quantizer, run once in a process of its own: int8_tools.py TOOL MODEL_FOLDER SAMPLES OUT THREADS.

Every tool reads the same ONNX file and the same batches, and writes OUT/model.onnx. A peer may run in another
environment, so each imports what it needs by itself.
"""

import json
import os
import pickle
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def ours(
    folder: Path,
    samples: Path,
    out: Path,
    threads: int,
    method: str = "auto",
    search: bool = True,
    backend: str = "tensorrt",
    precision: str = "int8",
) -> dict[str, Any]:
    """The recipe's own step: the calibrate, rehearse, quantize and lower stages."""
    from pipeline.conversion.precision.steps import lower
    from tests.support.stages import LocalStages

    model, prepared = pickle.loads((samples.parent / "prepared.pickle").read_bytes())
    tolerance = {precision: model.tolerance[precision].model_copy(update={"search": search})}
    calibration = model.calibration.model_copy(update={"method": method})
    model = model.model_copy(update={"tolerance": tolerance, "calibration": calibration})
    stages = LocalStages(folder / "stages", threads)
    lowered = stages.recipe(lower, model, prepared, backend, precision)
    for path, blob in lowered.artifact.files.items():
        stages.cache.download(blob, out / path)
    rejection = {"rejection": lowered.info.rejection} if lowered.info.rejection else {}
    return {"style": lowered.info.style, "share": lowered.info.quantized_share, **rejection}


def calibration_pass(folder: Path, samples: Path, out: Path, threads: int) -> dict[str, Any]:
    """The pass and plain inference, each with its loading, taking turns. The better of two rounds counts."""
    from pipeline.conversion.precision.calibrate.calibration import calibrate
    from pipeline.conversion.precision.rebatch import Rebatcher
    from pipeline.core.batches import read_batches
    from pipeline.core.signature import Signature
    from pipeline.runtime.graph.storage import load_graph
    from pipeline.runtime.runners.onnxruntime import Session

    def infer() -> None:
        session = Session(folder / "graph", threads)
        for batch in read_batches(samples):
            session(batch.arrays)

    def observe() -> None:
        rebatcher = Rebatcher(Signature.load(folder / "signature"))
        calibrate(load_graph(folder / "graph"), read_batches(samples), rebatcher, threads)

    seconds = {"inference_s": [], "calibration_s": []}
    for name, action in [("inference_s", infer), ("calibration_s", observe)] * 2:
        start = time.process_time()
        action()
        seconds[name].append(time.process_time() - start)
    return {name: min(values) for name, values in seconds.items()}


class Reader:
    """The batches, as both peers take them."""

    def __init__(self, samples: Path) -> None:
        self._files = sorted(samples.glob("*.safetensors"))
        self.rewind()

    def rewind(self) -> None:
        from safetensors.numpy import load_file

        self._batches: Iterator[dict] = map(load_file, self._files)

    def get_next(self) -> dict | None:
        return next(self._batches, None)

    def get_first(self) -> dict | None:
        return Reader(self._files[0].parent).get_next()


def onnxruntime(folder: Path, samples: Path, out: Path, threads: int, method: str) -> dict[str, Any]:
    """Tuned for TensorRT: symmetric scales, a float bias, and on transformers only MatMul and Gemm."""
    from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_static

    is_transformer = not folder.name.startswith("resnet")
    quantize_static(
        folder / "graph" / "model.onnx",
        out / "model.onnx",
        Reader(samples),
        op_types_to_quantize=["MatMul", "Gemm"] if is_transformer else None,
        per_channel=True,
        activation_type=QuantType.QInt8,
        weight_type=QuantType.QInt8,
        calibrate_method=CalibrationMethod[method],
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": ["Conv", "MatMul", "Gemm"],
        },
    )
    return {}


def modelopt(folder: Path, samples: Path, out: Path, threads: int, method: str) -> dict[str, Any]:
    from modelopt.onnx.quantization import quantize

    quantize(
        str(folder / "graph" / "model.onnx"),
        calibration_data_reader=Reader(samples),
        calibration_method=method,
        calibration_eps=["cpu"],
        output_path=str(out / "model.onnx"),
    )
    return {}


TOOLS = {
    "ours": ours,
    "ours-entropy": partial(ours, method="entropy", search=False),
    "calibration-pass": calibration_pass,
    "ort-minmax": partial(onnxruntime, method="MinMax"),
    "ort-percentile": partial(onnxruntime, method="Percentile"),
    "modelopt-max": partial(modelopt, method="max"),
    "modelopt-entropy": partial(modelopt, method="entropy"),
}

if __name__ == "__main__":
    tool, folder, samples, out, threads = sys.argv[1:]
    info = TOOLS[tool](Path(folder), Path(samples), Path(out), int(threads))
    (Path(out) / "info.json").write_text(json.dumps(info))
