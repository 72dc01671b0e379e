"""Backends by name. A runtime is imported only when its backend is asked for."""

from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError, import_extra
from pipeline.core.variants import BackendName, BuiltFor
from pipeline.runtime.runners.protocol import Backend


def get_backend(name: BackendName) -> Backend:
    """The backend, or a FleetError that names the extra to install."""
    traits = TRAITS[name]
    if traits.extra:
        runtime = import_extra(traits.module, traits.extra, f"The {name} backend")
    match traits.dialect:
        case "onnxruntime":
            from pipeline.runtime.runners.onnxruntime import OnnxRuntime

            return OnnxRuntime()
        case "tensorrt":
            from pipeline.runtime.runners.tensorrt.backend import TensorRt

            return TensorRt(traits, runtime)
        case "vulkan":
            from pipeline.runtime.runners.vulkan.backend import Vulkan

            return Vulkan(runtime.__version__)


def load_refusal(name: BackendName, built_for: BuiltFor) -> str | None:
    """Why this machine cannot load an artifact, a missing runtime included, or None if it can."""
    try:
        return get_backend(name).load_refusal(built_for)
    except FleetError as error:
        return str(error)
