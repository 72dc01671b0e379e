"""Each backend's builder. They are apart from the dialects, so that an edit to a pass rebuilds no engine."""

from pipeline.conversion.engine.request import BuildRequest
from pipeline.conversion.engine.tensorrt.build import build_engine
from pipeline.conversion.engine.vulkan.compiling import build_program
from pipeline.core.backends import TRAITS
from pipeline.core.variants import BackendName, BuiltFor
from pipeline.runtime.runners.registry import get_backend

_BUILDERS = {"tensorrt": build_engine, "vulkan": build_program}  # by dialect


def build(backend: BackendName, request: BuildRequest) -> BuiltFor:
    """Write the artifact of a backend that builds one, and return what it was built for."""
    traits = TRAITS[backend]
    return _BUILDERS[traits.dialect](traits, get_backend(backend).probe(), request)
