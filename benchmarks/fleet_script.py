"""What a careful user would write instead of using convert-fleet: fleet_script.py MODELS DATA OUT.

A process on each core takes one model at a time: load, export, fp16 and tuned int8 by ONNX Runtime's tools,
a comparison with PyTorch on held-out data and at three shapes, and an engine for each GPU.
"""

import inspect
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

os.environ.update(ORT_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
from fleet_models import ARCHITECTURES, COMPUTE_CAPABILITIES, DIMS, SPLITS, TEXT_KINDS, data_path

Batch = dict[str, np.ndarray]

_decoded: dict[str, list[list[Batch]]] = {}  # each worker decodes the data once for an architecture


def use_one_thread() -> None:
    """The pool fills the cores already, and ONNX Runtime's calibrator takes no options."""
    import onnxruntime

    class OneThread(onnxruntime.SessionOptions):
        def __init__(self) -> None:
            super().__init__()
            self.intra_op_num_threads = 1

    onnxruntime.SessionOptions = OneThread


def load(folder: Path, kind: str) -> Any:
    import torch

    if kind == "timm":
        import timm

        model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    else:
        import transformers

        auto = transformers.AutoModelForSequenceClassification if kind == "text" else transformers.AutoModel
        model = auto.from_pretrained(folder)

    class Wrapped(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            if kind == "timm":
                return (self.model(*inputs),)
            result = self.model(*inputs)
            if kind != "sentence":
                return result.to_tuple()
            mask = inputs[1].unsqueeze(-1).float()
            return (torch.nn.functional.normalize((result[0] * mask).sum(1) / mask.sum(1).clamp(min=1)),)

    return Wrapped().eval()


def decode(module: Any, folder: Path, kind: str, path: Path) -> list[Batch]:
    size = DIMS["batch"]["opt"]
    if kind in TEXT_KINDS:
        from transformers import AutoTokenizer

        options = {"padding": True, "truncation": True, "max_length": DIMS["sequence"]["max"]}
        tokenize = partial(AutoTokenizer.from_pretrained(folder), return_tensors="np", **options)
        texts = path.read_text().splitlines()
        batches = [tokenize(texts[start : start + size]) for start in range(0, len(texts), size)]
        taken = inspect.signature(module.model.forward).parameters
        names = [name for name in taken if name in batches[0]]
        return [{name: batch[name] for name in names} for batch in batches]
    from PIL import Image

    images = [Image.open(file).convert("RGB") for file in sorted(path.iterdir())]
    if kind == "timm":
        from timm.data import create_transform, resolve_model_data_config

        pixels = np.stack(list(map(create_transform(**resolve_model_data_config(module.model)), images)))
    else:
        from transformers import AutoImageProcessor

        pixels = AutoImageProcessor.from_pretrained(folder)(images, return_tensors="np")["pixel_values"]
    return [{"pixel_values": pixels[start : start + size]} for start in range(0, len(pixels), size)]


def shape_at(array: np.ndarray, point: str) -> tuple[int, ...]:
    return (DIMS["batch"][point], *((DIMS["sequence"][point],) if array.ndim == 2 else array.shape[1:]))


def quantize(graph: Path, out: Path, batches: list[Batch], is_transformer: bool) -> None:
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    remaining = iter(batches)

    class Reader(CalibrationDataReader):
        def get_next(self) -> Batch | None:
            return next(remaining, None)

    quantize_static(
        graph,
        out,
        Reader(),
        op_types_to_quantize=["MatMul", "Gemm"] if is_transformer else None,
        per_channel=True,
        activation_type=QuantType.QInt8,
        weight_type=QuantType.QInt8,
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": ["Conv", "MatMul", "Gemm"],
        },
    )


def worst_cosine(graph: Path, batches: list[Batch], expected: list[list[np.ndarray]]) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(graph, onnxruntime.SessionOptions())
    cosines = []
    for batch, outputs in zip(batches, expected, strict=True):
        for got, wanted in zip(session.run(None, batch), outputs, strict=True):
            cosines.append(np.vdot(got, wanted) / np.linalg.norm(got) / np.linalg.norm(wanted))
    return float(min(cosines))


def build(graph: Path, example: Batch, capability: int) -> bytes:
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        raise RuntimeError(f"{graph}: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, array in example.items():
        profile.set_shape(name, *(shape_at(array, point) for point in ("min", "opt", "max")))
    config.add_optimization_profile(profile)
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), 0)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise RuntimeError(f"{graph} does not build")
    return bytes(engine)


def convert(folder: Path, data: Path, out: Path) -> None:
    import onnx
    import torch
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    torch.set_num_threads(1)
    architecture = folder.name.partition("-")[0]
    kind = ARCHITECTURES[architecture][1]
    out = out / folder.name
    out.mkdir(parents=True, exist_ok=True)
    module = load(folder, kind)
    if architecture not in _decoded:
        _decoded[architecture] = [
            decode(module, folder, kind, data_path(data, kind, split)) for split in SPLITS
        ]
    calibration, validation = _decoded[architecture]
    example = validation[0]
    axes = dict.fromkeys((0, 1) if kind in TEXT_KINDS else (0,), torch.export.Dim.DYNAMIC)
    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, example.values())),
        out / "fp32.onnx",
        input_names=list(example),
        dynamic_shapes=((axes,) * len(example),),
        opset_version=20,
        external_data=False,
        verbose=False,
    )
    shapes = {tuple(shape_at(array, point) for array in example.values()) for point in ("min", "opt", "max")}
    corners = [
        {name: np.resize(example[name], shape) for name, shape in zip(example, corner, strict=True)}
        for corner in shapes
    ]
    batches = validation + corners
    with torch.no_grad():
        expected = [[y.numpy() for y in module(*map(torch.from_numpy, batch.values()))] for batch in batches]

    half = OnnxModel(convert_float_to_float16(onnx.load(out / "fp32.onnx"), keep_io_types=True))
    half.topological_sort()
    onnx.save(half.model, out / "fp16.onnx")
    quantize(out / "fp32.onnx", out / "int8.onnx", calibration, is_transformer=kind != "timm")
    cosines = {}
    for precision in ("fp16", "int8"):
        graph = out / f"{precision}.onnx"
        cosines[precision] = worst_cosine(graph, batches, expected)
        for capability in COMPUTE_CAPABILITIES:
            (out / f"{precision}-sm{capability}.plan").write_bytes(build(graph, example, capability))
    (out / "cosines.json").write_text(json.dumps(cosines))


if __name__ == "__main__":
    models, data, out = map(Path, sys.argv[1:])
    cores, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores, context, use_one_thread) as pool:
        list(pool.map(partial(convert, data=data, out=out), sorted(models.iterdir())))
