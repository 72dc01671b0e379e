"""An ONNX graph to a serialized engine. The network is strongly typed: precision is all in the graph."""

import hashlib
import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from pipeline.conversion.engine.request import BuilderOptions, BuildRequest
from pipeline.conversion.engine.tensorrt.failures import builder_failure, parser_failure
from pipeline.conversion.engine.tensorrt.parsing import parse, scalars_of
from pipeline.conversion.engine.tensorrt.timing_cache import TimingCache
from pipeline.core.backends import Traits
from pipeline.core.errors import FleetError, ModelError
from pipeline.core.filenames import SCALARS_FILE
from pipeline.core.signature import POINTS, Signature
from pipeline.core.variants import BuiltFor
from pipeline.runtime.runners.protocol import PLUGINS_FOLDER
from pipeline.runtime.runners.tensorrt.library import get_logger, load_plugins, take_errors


def build_engine(traits: Traits, probed: BuiltFor, request: BuildRequest) -> BuiltFor:
    built_for: BuiltFor = {
        "compute_capability": request.compute_capability,
        "version_compatible": request.options.version_compatible,
        "hardware_compatible": request.options.hardware_compatible,
        **probed,
    }
    timing_cache_name = None
    if "gpu" in probed:  # kernels are timed on it
        tied_to = json.dumps([built_for, request.options.optimization_level], sort_keys=True)
        timing_cache_name = f"timing-{hashlib.sha256(tied_to.encode()).hexdigest()}"
    trt = importlib.import_module(traits.module)
    _build_plan(trt, request, request.out / traits.artifact, timing_cache_name)
    return built_for


def _build_plan(trt: ModuleType, request: BuildRequest, plan: Path, timing_cache_name: str | None) -> None:
    load_plugins(trt, request.out / PLUGINS_FOLDER)
    take_errors(trt)
    builder = _create_builder(trt)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config = builder.create_builder_config()
    _apply_options(trt, config, request.options)
    if hasattr(trt, "ComputeCapability"):
        _configure_rtx(trt, config, request)

    declared, scalars = _interface(request.graph)
    parser = trt.OnnxParser(network, get_logger(trt))  # it owns the weights until the build is over
    if not parse(parser, request.graph):
        raise parser_failure(parser, take_errors(trt), request.module_paths())
    _check_dtypes(trt, network, declared)
    _add_profiles(builder, config, network, request.signature)

    timings = None
    if request.shared is not None and timing_cache_name is not None:
        timings = TimingCache(config, request.shared, timing_cache_name)
        take_errors(trt)  # timings that do not fit are no cause of what follows
    serialized = builder.build_serialized_network(network, config)
    if serialized is None:
        raise builder_failure(take_errors(trt), request.module_paths())
    plan.write_bytes(serialized)
    if scalars:
        plan.with_name(SCALARS_FILE).write_text(json.dumps(scalars))
    if timings is not None:
        timings.save()


def _create_builder(trt: ModuleType) -> Any:
    try:
        return trt.Builder(get_logger(trt))
    except TypeError as failure:  # how the bindings report a null pointer
        raise FleetError(
            f"TensorRT's builder does not start: {take_errors(trt)}",
            "Check that this node's NVIDIA driver is new enough for the CUDA that TensorRT was built with.",
        ) from failure


def _apply_options(trt: ModuleType, config: Any, options: BuilderOptions) -> None:
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if options.hardware_compatible is not None:
        level = getattr(trt.HardwareCompatibilityLevel, options.hardware_compatible.upper(), None)
        if level is None:
            raise FleetError(
                f"TensorRT {trt.__version__} has no `hardware_compatible: {options.hardware_compatible}`",
                "Use a newer TensorRT, or remove the option.",
            )
        config.hardware_compatibility_level = level


def _configure_rtx(trt: ModuleType, config: Any, request: BuildRequest) -> None:
    """Only TensorRT-RTX can be told what to build for. TensorRT builds for the GPU that it sees."""
    if request.options.version_compatible or request.options.hardware_compatible:
        # It takes both settings, then fails on the first and ignores the second.
        raise FleetError(
            "TensorRT-RTX has neither `version_compatible` nor `hardware_compatible`",
            "Remove the option, or use `backend: tensorrt`.",
        )
    if request.compute_capability is None:
        return
    wanted = [f"sm{capability}" for capability in (request.compute_capability, *request.also_for)]
    offered = {name.lower(): value for name, value in trt.ComputeCapability.__members__.items()}
    if missing := [name for name in wanted if name not in offered]:
        choices = sorted((name for name in offered if name.startswith("sm")), key=lambda name: int(name[2:]))
        raise FleetError(
            f"TensorRT-RTX {trt.__version__} builds for {', '.join(choices)}, and not {missing[0]}",
            "Use `backend: tensorrt` for this GPU.",
        )
    config.num_compute_capabilities = len(wanted)
    for index, name in enumerate(wanted):
        if not config.set_compute_capability(offered[name], index):
            raise FleetError(f"TensorRT-RTX refuses {name}: {take_errors(trt)}")


def _interface(graph_file: Path) -> tuple[dict[str, np.dtype], list[str]]:
    """The type of each input and output, and the names of the scalars."""
    graph = onnx.load(graph_file, load_external_data=False).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    dtypes = {name: onnx.helper.tensor_dtype_to_np_dtype(code) for name, code in types.items() if code}
    return dtypes, scalars_of(graph)


def _check_dtypes(trt: ModuleType, network: Any, declared: dict[str, np.dtype]) -> None:
    """The parser narrows float64 without a word, and the engine would then misread its caller's buffers."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    for tensor in (*inputs, *outputs):
        wanted = declared.get(tensor.name)
        if wanted is not None and getattr(trt, wanted.name, None) != tensor.dtype:
            raise ModelError(
                f"'{tensor.name}' is {wanted}, which a TensorRT engine cannot take or return",
                "Use float32, float16, int64, int32, int8, uint8 or bool for the model's inputs and outputs.",
            )


def _add_profiles(builder: Any, config: Any, network: Any, signature: Signature) -> None:
    dynamic = []
    for tensor in (network.get_input(index) for index in range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise ModelError(
                f"The values of input '{tensor.name}' decide a shape, and a profile bounds only sizes",
                "Take that size from the shape of another input, or make it a constant of the model.",
            )
        if -1 in tuple(tensor.shape):
            dynamic.append(tensor.name)
    for index in range(len(signature.profiles) if dynamic else 0):
        profile = builder.create_optimization_profile()
        for name in dynamic:
            profile.set_shape(name, *(signature.shapes(point, index)[name] for point in POINTS))
        config.add_optimization_profile(profile)
